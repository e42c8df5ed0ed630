import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    "name", ["small", "b16_cifar10", "b16_imagenet1k", "b16_in1k_pretrain", "b16_in1k_pretrain_lamb"]
)
def test_each_recipe_trains_the_small_model_on_one_device(name, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    example = runpy.run_path(str(EXAMPLES / "pretrain_vit.py"))
    config = ({"small": example["SMALL"]} | example["PUBLISHED"])[name]
    plan = replace(config.plan, layers_per_stage=None)
    config = replace(config, model=example["SMALL"].model, plan=plan, steps=3)
    data = TensorDataset(torch.linspace(-1, 1, 28 * 28).view(1, 1, 28, 28), torch.tensor([4]))
    first, second, third = example["train"](config, data, data).losses
    assert first == second > third  # warm-up starts at a rate of 0
