"""Out of memory in mid-run repeats the update under a tighter plan."""

import random
import weakref
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR

from tests.planner.hungry import room_for
from tests.support import assert_same_state, fit, make_task, mlp, plain_loop, points
from tests.training.test_trainer import Log
from truefit import BudgetError, Plan, TruefitWarning, find_plan


def limit_rows(module, most, *, backward=False):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def hook(module, inputs, output):
        if len(output) > most:
            output.register_hook(fail) if backward and output.requires_grad else fail()

    module.register_forward_hook(hook)


@pytest.mark.parametrize("backward", [False, True])
def test_it_settles_on_single_rows_and_counts_each_once(backward):
    task = make_task(data=points(16), batch_size=16)
    model, losses = plain_loop(task)
    limit_rows(task.model[1], 1, backward=backward)
    with pytest.warns(TruefitWarning, match="Out of memory at step 1|unchecked"):
        run = fit(task)
    assert (run.steps, run.plan.micro_batch, run.losses) == (1, 1, pytest.approx(losses, rel=1e-12))
    assert_same_state(task.model, model, 1e-12)


def test_the_schedule_keeps_its_length():
    task = make_task(data=points(64), batch_size=32, scheduler=lambda opt: LambdaLR(opt, lambda k: 1 - k / 6))
    model, _ = plain_loop(task, 3)
    task.scheduler = lambda opt, total_steps: LambdaLR(opt, lambda k: 1 - k / total_steps)
    limit_rows(task.model, 4)
    with pytest.warns(TruefitWarning, match="Out of memory"):
        fit(task, max_epochs=3, callbacks=[log := Log()])
    assert log.rates[:6] == pytest.approx([0.1 * (1 - k / 6) for k in range(6)])
    assert_same_state(task.model, model, 1e-12)


def test_batch_norm_is_recomputed_from_the_buffers_and_masks_of_before():
    task = make_task(mlp(norm=True, dropout=0.3))
    model, losses = plain_loop(task, 2)
    activations = []

    def fail_once(module, inputs, output):
        if len(activations) == 3:
            assert activations[2]() is None
        activations.append(weakref.ref(inputs[0]))
        if len(activations) == 3:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    task.model[3].register_forward_hook(fail_once)
    with pytest.warns(TruefitWarning, match="Out of memory at step 3"):
        run = fit(task, Plan(), max_epochs=2)
    assert (run.plan, run.losses) == (Plan(recompute=True), losses)
    assert_same_state(task.model, model)


def test_validation_that_runs_out_of_memory_starts_again():
    task = make_task(val_data=torch.utils.data.DataLoader(points(30), 30), metrics={"y": lambda out, y: y})
    limit_rows(task.model, 8)
    with pytest.warns(TruefitWarning, match="Out of memory"):
        assert fit(task).metrics["y"] == pytest.approx(sum(y.item() for _, y in points(30)) / 30)


def test_when_nothing_tighter_is_left():
    task = make_task(mlp(norm=True))
    limit_rows(task.model, 3)
    with pytest.warns(TruefitWarning), pytest.raises(BudgetError, match="no tighter plan.*BatchNorm"):
        fit(task)


def test_out_of_memory_in_a_probe_bounds_the_plan():
    task = make_task()
    limit_rows(task.model, 2)
    assert find_plan(task).micro_batch <= 2


@pytest.mark.parametrize("quiet_passes", [0, 2])
@pytest.mark.parametrize("draw", [random.random, np.random.rand, np.random.randn])
def test_a_repeated_update_draws_the_same_numbers_on_the_host(draw, quiet_passes):
    def draws(fail_at):
        drawn = []

        def hook(*_):  # what a step itself counts is put back when it is repeated
            drawn.append(draw() if len(drawn) >= quiet_passes else 0)
            if len(drawn) == fail_at:
                raise torch.OutOfMemoryError("CUDA out of memory")

        task = make_task(batch_size=1)
        task.model.register_forward_hook(hook)
        fit(task, Plan(), max_steps=4)
        return drawn

    plain = draws(None)
    with pytest.warns(TruefitWarning, match="Out of memory at step 3"):
        assert draws(3) == [*plain[:3], *plain[2:]]


def test_a_repeated_update_starts_from_the_state_that_the_step_had():
    def build():
        state = {"scale": 1.0}

        def step(model, batch):
            state["scale"] *= 0.5
            return state["scale"] * model(batch[0]).square().mean()

        return make_task(data=points(96), step=step, batch_size=32)

    (model, _), task = plain_loop(build()), build()
    passes = []

    def fail_once(*_):
        passes.append(None)
        if len(passes) == 3:
            raise torch.OutOfMemoryError("CUDA out of memory")

    task.model.register_forward_hook(fail_once)
    with pytest.warns(TruefitWarning, match="Out of memory at step 3"):
        fit(task, Plan())
    assert_same_state(task.model, model, 1e-12)


@pytest.mark.parametrize("room", [5e6, 1e9])
def test_planning_leaves_no_weight_bound_to_other_values(room):
    def step(model, batch):
        model.weight.data = model.weight.data.sign()
        return model(batch[0]).repeat(1, 10**6).square().mean()

    task = make_task(torch.nn.Linear(4, 3).double(), step=step)
    before = task.model.weight.detach().clone()
    with suppress(BudgetError):
        find_plan(task, room_for(room))
    assert torch.equal(task.model.weight, before)
