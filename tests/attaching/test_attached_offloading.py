"""Offloaded activations and frozen weights. The right answer is the library's own run, all in memory."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import truefit
from tests.attaching import test_attached_lightning as under_lightning
from tests.attaching import toys
from tests.attaching.test_attached_transformers import classifier
from tests.attaching.test_attached_trl import sft
from truefit import Plan
from truefit.core.absent import Offloaded

pytestmark = pytest.mark.slow
PLAN = Plan(micro_batch=16, offload=("weights", "activations"))


def offloaded(model):
    return [weight for weight in model.parameters() if isinstance(weight, Offloaded)]


def test_an_adapter_on_weights_that_stay_in_their_files(tmp_path):
    toys.llama().save_pretrained(tmp_path / "base")

    def trained(name, load, attached):
        model = load(transformers.AutoModelForCausalLM, tmp_path / "base")
        torch.manual_seed(0)
        run = toys.run(sft(tmp_path / name, model=model, adapter=True, rows=32, save_strategy="epoch"), attached)
        return run._replace(weights=load_file(tmp_path / name / "checkpoint-1/adapter_model.safetensors"))

    found = trained("ours", truefit.from_pretrained, {"plan": PLAN, "offload_dir": tmp_path})
    toys.assert_same(found, trained("plain", lambda kind, folder: kind.from_pretrained(folder), None))
    assert offloaded(found.trainer.model)


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, attention_mask, labels):
        return self.inner(input_ids, attention_mask, labels=labels)


@pytest.mark.parametrize("wrap", [lambda model: model, Wrapper], ids=["pretrained", "plain"])
def test_transformers_saves_a_model_with_a_frozen_part(tmp_path, wrap):
    def trained(name, attached):
        model = toys.bert()
        model.bert.encoder.requires_grad_(False)
        trainer = classifier(tmp_path / name, model=wrap(model), rows=32, save_strategy="epoch")
        handle = attached and truefit.attach(trainer, **attached)
        trainer.train()
        return model, handle, load_file(tmp_path / name / "checkpoint-1/model.safetensors")

    model, handle, found = trained("ours", {"plan": PLAN, "offload_dir": tmp_path})
    torch.testing.assert_close(found, trained("plain", None)[2])
    assert offloaded(model) and not any(weight.requires_grad for weight in offloaded(model))
    handle.detach()
    assert not offloaded(model)


def test_lightning_saves_a_module_with_a_frozen_part(tmp_path):
    def trained(attached):
        module, trainer = under_lightning.Plain(), under_lightning.make_trainer(tmp_path, max_epochs=1)
        module.net[1].requires_grad_(False)
        if attached:
            truefit.attach(trainer, **attached)
        trainer.fit(module, under_lightning.loader(), under_lightning.loader(40))
        trainer.save_checkpoint(tmp_path / "saved")
        return len(offloaded(module)), torch.load(tmp_path / "saved")["state_dict"]

    count, found = trained({"plan": PLAN, "offload_dir": tmp_path})
    torch.testing.assert_close(found, trained(None)[1])
    assert count == 1
