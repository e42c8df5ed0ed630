import subprocess
import sys

import lightning
import pytest
import transformers
from lightning.pytorch import strategies

import truefit
from tests.attaching.test_attached_lightning import Plain, loader, make_trainer
from tests.attaching.test_attached_transformers import classifier
from truefit import ConfigError, Plan, attach


@pytest.mark.parametrize("thing", [object(), truefit.Trainer(), transformers.Trainer, Plain()], ids=lambda _: "")
def test_what_is_no_trainer(thing):
    with pytest.raises(ConfigError, match="takes a Trainer of transformers, TRL or Lightning"):
        attach(thing)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda trainer: setattr(trainer, "is_deepspeed_enabled", True), "DeepSpeed"),
        (lambda trainer: setattr(trainer, "is_fsdp_enabled", True), "FSDP"),
        (lambda trainer: setattr(trainer, "is_model_parallel", True), "device_map"),
        (lambda trainer: setattr(trainer.args, "_n_gpu", 2), "DataParallel"),
        (lambda trainer: setattr(trainer.args, "optim", "adalomo"), "adalomo"),
    ],
)
def test_what_transformers_does_otherwise(tmp_path, change, words):
    change(trainer := classifier(tmp_path, rows=1))
    before = set(vars(trainer))
    with pytest.raises(ConfigError, match=words):
        attach(trainer)
    assert set(vars(trainer)) == before


@pytest.mark.parametrize("version", ["4.57.1", "6.0.0.dev0"])
def test_another_version(tmp_path, monkeypatch, version):
    trainers = {"transformers": classifier(tmp_path, rows=1), "lightning": make_trainer(tmp_path)}
    for name, trainer in trainers.items():
        monkeypatch.setattr(sys.modules[name], "__version__", version)
        with pytest.raises(ConfigError, match=f"{name} {version}. Run pip install '{name}>="):
            attach(trainer)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"plan": Plan(precision="bf16")}, "precision='bf16'. Set the precision on the trainer"),
        ({"plan": Plan(replicas=2)}, "replicas=2"),
        ({"plan": Plan(exact=False)}, "exact=False"),
        ({"plan": Plan(offload=("optimizer",))}, "offloading the optimizer"),
        ({"plan": 8}, "must be a truefit.Plan"),
        ({"memory": "plenty"}, "memory"),
    ],
)
def test_bad_arguments(tmp_path, options, words):
    with pytest.raises(ConfigError, match=words):
        attach(make_trainer(tmp_path), **options)


def test_a_second_attach_waits_for_detach(tmp_path):
    handle = attach(trainer := make_trainer(tmp_path))
    with pytest.raises(ConfigError, match="attached already"):
        attach(trainer)
    handle.detach()
    assert attach(trainer, plan=Plan(micro_batch=2)).plan == Plan(micro_batch=2)


@pytest.mark.parametrize("kind", [strategies.DeepSpeedStrategy, strategies.FSDPStrategy])
def test_lightnings_sharding(tmp_path, monkeypatch, kind):
    trainer = make_trainer(tmp_path)
    monkeypatch.setattr(lightning.Trainer, "strategy", object.__new__(kind))  # a real one needs a GPU
    with pytest.raises(ConfigError, match=kind.__name__):
        attach(trainer)


def test_manual_optimization_is_refused_when_the_module_is_first_seen(tmp_path):
    module = Plain()
    module.automatic_optimization = False
    attach(trainer := make_trainer(tmp_path, gradient_clip_val=None))
    with pytest.raises(ConfigError, match="manual optimization"):
        trainer.fit(module, loader())
    assert trainer.global_step == 0


def test_a_step_with_a_backward_pass_of_its_own(tmp_path):
    class Adversarial(Plain):
        def training_step(self, batch, batch_idx):
            self.net(batch[0]).mean().backward()
            return self.net(batch[0]).square().mean()

    attach(trainer := make_trainer(tmp_path))
    with pytest.raises(ConfigError, match="changes .grad itself"):
        trainer.fit(Adversarial(), loader())


def test_a_training_step_that_would_bypass_the_budget(tmp_path):
    class Own(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            return model(**inputs).loss.detach()

    attach(trainer := classifier(tmp_path, Own, rows=32))
    with pytest.raises(ConfigError, match="does not call self.compute_loss"):
        trainer.train()


@pytest.mark.slow
def test_no_library_is_imported():
    libraries = {"transformers", "trl", "accelerate", "peft", "lightning", "pytorch_lightning"}
    code = f"import sys; from truefit import attach; sys.exit(bool({libraries} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
