"""What the planner, the checkpoints and the Trainer know of adapters."""

import re

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import assert_same_state, fit, make_task, mlp, points
from truefit import BudgetError, CheckpointError, TruefitWarning, adapters, find_plan
from truefit.core.arguments import parse_memory
from truefit.core.structure import find_blocks
from truefit.planner.search import explain_plan


def wide(width=300, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(4, width), nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, 3)
    ).double()


def adapted(model, **options):
    adapters.add(model, "a", adapters.LoRA(**options))
    return make_task(model, optimizer=torch.optim.AdamW)


def test_the_frozen_base_takes_no_gradient_or_optimizer_memory():
    footprint = explain_plan(adapted(wide()), "100GB").footprint
    trained = 8 * 8 * (304 + 600 + 600 + 303)
    assert footprint.optimizer == 2 * trained
    assert footprint.gradients <= trained


def test_an_adapter_changes_no_block():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), *mlp()[1:3])
    before = list(find_blocks(model))
    adapted(model)
    assert list(find_blocks(model)) == before == ["2", "3"]


def test_a_budget_error_says_what_lora_would_need():
    model = wide(2000)
    with pytest.raises(BudgetError, match=r"LoRA of rank 8 would train 96,056 of") as error:
        find_plan(make_task(model, optimizer=torch.optim.AdamW), "1MB")
    needed = parse_memory(re.search(r"in a budget of about (.*?B):", str(error.value))[1])
    assert needed < error.value.needed - 8 * 2000 * 2000  # gradients and state are offloaded, but for one at a time
    assert fit(adapted(model), memory=needed).peak_memory <= needed


def test_a_checkpoint_holds_the_adapter_and_a_fingerprint_of_the_base(tmp_path):
    whole = fit(adapted(wide(), train=["3"]), max_steps=4)
    fit(adapted(wide(), train=["3"]), max_steps=2, run_dir=tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) < 8 * 300 * 300
    with pytest.raises(CheckpointError, match="frozen"):
        fit(adapted(wide(seed=1), train=["3"]), max_steps=4, run_dir=tmp_path)
    model = wide()
    nn.init.normal_(model[3].weight)  # a new head is another at each start
    assert_same_state(fit(adapted(model, train=["3"]), max_steps=4, run_dir=tmp_path).model, whole.model)


def test_a_peft_model_with_a_new_head_resumes(tmp_path):
    def task(head_seed):
        model = wide(8)
        wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=["1"], modules_to_save=["3"]))
        nn.init.normal_(model[3].original_module.weight, generator=torch.Generator().manual_seed(head_seed))
        return make_task(wrapped)

    fit(task(0), max_steps=2, run_dir=tmp_path)
    assert fit(task(1), max_steps=4, run_dir=tmp_path).losses == fit(task(0), max_steps=4).losses


def test_a_lora_that_the_model_passes_by_is_warned_about():
    class Sly(nn.Module):
        def __init__(self):
            super().__init__()
            self.called, self.read = nn.Linear(4, 4), nn.Linear(4, 3)

        def forward(self, inputs):
            layer = self.read
            return F.linear(self.called(inputs), layer.weight)

    task = adapted(Sly())
    task.train_data = points(dtype=torch.float32)
    with pytest.warns(TruefitWarning, match="LoRA on read got no gradient"):
        fit(task)
