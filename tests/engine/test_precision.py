import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import assert_same_state, fit, make_task, mlp, plain_loop, points
from truefit import NonFiniteError, Plan


def float_task(**options):
    return make_task(mlp(dtype=torch.float32), points(dtype=torch.float32), **options)


def change(model, start):
    return nn.utils.parameters_to_vector(model.parameters()).float() - start.float()


@pytest.mark.parametrize("recompute", [False, True])
def test_bf16_is_bit_identical_to_autocast(recompute):
    task = float_task()
    model, losses = plain_loop(task, 2, autocast=torch.bfloat16)
    assert fit(task, Plan(precision="bf16", recompute=recompute), max_epochs=2).losses == losses
    assert_same_state(task.model, model)


@pytest.mark.parametrize("size", [None, 2])
def test_an_fp16_overflow_repeats_the_update(size):
    task = float_task(loss=lambda out, y: 1000 * F.cross_entropy(out, y), optimizer=lambda p: torch.optim.SGD(p, 1e-4))
    start = nn.utils.parameters_to_vector(task.model.parameters())
    expected = change(plain_loop(task)[0], start)
    assert fit(task, Plan(precision="fp16", micro_batch=size)).steps == 2
    assert (change(task.model, start) - expected).norm() < 1e-2 * expected.norm()


def test_fp16_keeps_gradients_that_would_vanish_unscaled():
    task = float_task(loss=lambda out, y: 1e-8 * F.cross_entropy(out, y), optimizer=lambda p: torch.optim.SGD(p, 1e7))
    start = nn.utils.parameters_to_vector(task.model.parameters())
    expected = change(plain_loop(task)[0], start)
    fit(task, Plan(precision="fp16", micro_batch=3))
    assert (change(task.model, start) - expected).norm() < 2e-2 * expected.norm()


def test_late_pieces_of_a_bf16_model_are_not_rounded_away():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.zeros_(model.weight)
    data = [(torch.ones(1, dtype=torch.bfloat16), 0)] * 512
    fit(make_task(model, data, loss=lambda out, _: out.sum(), batch_size=512), Plan(micro_batch=1))
    assert model.weight.item() == pytest.approx(-0.1 * 512, rel=1e-2)


@pytest.mark.parametrize("plan", [Plan(), Plan(micro_batch=1), Plan(recompute=True), Plan(precision="fp16")])
def test_a_nan_stops_the_run_before_the_weights_change(plan):
    task = float_task(batch_size=4)
    good = copy.deepcopy(task)
    task.train_data[5] = (torch.full((4,), torch.nan), task.train_data[5][1])
    fit(good, plan, max_steps=1)
    with pytest.raises(NonFiniteError, match="at step 2"):
        fit(task, plan)
    assert_same_state(task.model, good.model)


@pytest.mark.parametrize("plan", [Plan(), Plan(micro_batch=2), Plan(precision="fp16")])
def test_a_gradient_that_is_not_finite_is_named(plan):
    task = float_task(loss=lambda out, y: (out - out.detach()).abs().sqrt().mean())
    with pytest.raises(NonFiniteError, match=r"gradient of '0\.weight' is not finite at step 1"):
        fit(task, plan)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [8, 100_000])
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan, 3e38])
def test_one_element_decides_and_a_large_one_is_finite(value, width, dtype):
    model = nn.Sequential(nn.Linear(4, width), nn.Linear(width, 3)).to(dtype)
    model[1].weight.register_hook(lambda gradient: gradient.index_fill(1, torch.tensor([5]), value))
    task = make_task(model, points(7, dtype=dtype))
    with nullcontext() if value == 3e38 else pytest.raises(NonFiniteError, match=r"'1\.weight'"):
        assert fit(task, Plan()).steps == 1
