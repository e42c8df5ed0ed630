"""A card that has less than was asked for, and what is left on it afterwards."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.cuda.support import only_free
from tests.planner.hungry import hungry
from tests.support import assert_same_state, fit, make_task, mlp, plain_loop, points
from truefit import BudgetError, Callback, Plan, Trainer, TruefitWarning, find_plan, verify
from truefit.core.failures import is_out_of_memory
from truefit.planner import speed


@pytest.fixture
def warm(accelerator):
    """With the workspaces that a first update leaves."""
    fit(make_task(), device=accelerator)
    return accelerator


def large_task():
    return make_task(hungry(), points(200), batch_size=100)  # a plain update holds 320 MB


def test_a_budget_beyond_what_is_free_is_lowered_to_that(warm):
    _, losses = plain_loop(large_task())
    with only_free(warm, 200_000_000) as held, pytest.warns(TruefitWarning, match="8.00 GB is more than") as warnings:
        run = fit(large_task(), memory="8GB", device=warm)
    assert len(warnings) == 1
    assert run.peak_memory <= held + 200_000_000
    assert run.losses == pytest.approx(losses, rel=1e-9)


def test_running_out_of_memory_in_mid_run_halves_the_micro_batch(warm):
    model, _ = plain_loop(task := large_task())
    with only_free(warm, 200_000_000), pytest.warns(TruefitWarning, match="Out of memory at step 1"):
        run = fit(task, Plan(), device=warm)
    assert run.plan.micro_batch < 100
    assert_same_state(task.model, model, 1e-9)


def test_a_plan_that_runs_out_of_memory_while_it_is_timed_is_not_chosen(warm, monkeypatch):
    def hidden_workspace(layer, inputs):
        if len(inputs[0]) > 50:
            torch.empty(10**15, dtype=torch.uint8, device=inputs[0].device)

    estimate = speed.estimate
    monkeypatch.setattr(speed, "estimate", lambda *arguments: 1 + estimate(*arguments))  # long enough to be timed
    task = large_task()
    task.model[0].register_forward_pre_hook(hidden_workspace)
    assert find_plan(task, "2GB", steps=1000, device=warm).micro_batch <= 50


def test_the_smallest_budget_that_an_error_names_works(warm):
    task = make_task(hungry(width=250_000), points(32), batch_size=32)
    _, losses = plain_loop(task)
    with pytest.raises(BudgetError) as error:
        fit(task, memory="1MB", device=warm)
    needed = error.value.needed
    del error
    gc.collect()
    with pytest.warns(TruefitWarning, match="unchecked"):
        run = fit(task, memory=needed, device=warm)
    assert run.peak_memory <= needed
    assert run.losses == pytest.approx(losses, rel=1e-9)


def test_weights_that_exceed_the_card_under_a_plain_plan_are_named_and_stay_at_home(warm):
    model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(3)))
    with only_free(warm, 100_000_000), pytest.raises(BudgetError, match="The weights take 201 MB"):
        fit(make_task(model), Plan(), device=warm)
    assert all(parameter.is_cpu for parameter in model.parameters())


@pytest.mark.parametrize(
    "message",
    [
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "Invalid buffer size: 36.00 GB",
    ],
)
def test_each_library_has_its_own_words_for_running_out(message):
    assert is_out_of_memory(RuntimeError(message))


def with_an_outside_parameter():
    scales = nn.Parameter(torch.ones(3, dtype=torch.float64))
    task = make_task(
        mlp(),
        points(64),
        loss=lambda output, target: F.cross_entropy(output * scales, target),
        optimizer=lambda parameters: torch.optim.AdamW([*parameters, scales], 0.01),
        batch_size=32,
    )
    return task, scales


def test_the_optimizer_goes_to_the_device_and_back_with_the_model(accelerator):
    class Places(Callback):
        def on_update(self, run):
            self.seen = {state["exp_avg"].device for state in run.optimizer.state.values()}

    (task, scales), (plain_task, plain_scales) = with_an_outside_parameter(), with_an_outside_parameter()
    model, _ = plain_loop(plain_task, 2)
    run = fit(task, Plan(micro_batch=8), max_epochs=2, device=accelerator, callbacks=[places := Places()])
    assert places.seen == {accelerator}
    assert all(value.is_cpu for state in run.optimizer.state.values() for value in state.values())
    torch.testing.assert_close(scales, plain_scales, rtol=1e-7, atol=0)
    assert_same_state(task.model, model, 1e-7)


def test_an_optimizer_that_has_stepped_on_the_host_goes_on_on_the_device(accelerator):
    def train(devices):
        task = make_task(mlp(), points(32), batch_size=32)
        optimizer = torch.optim.AdamW(task.model.parameters(), 0.01)
        task.optimizer = lambda _: optimizer
        return [fit(task, device=device) for device in devices][-1].model

    model, _ = plain_loop(
        make_task(mlp(), points(32), batch_size=32, optimizer=lambda p: torch.optim.AdamW(p, 0.01)), 3
    )
    assert_same_state(train(["cpu", accelerator, "cpu"]), model, 1e-7)


@pytest.mark.parametrize(
    "rehearse",
    [
        lambda task, device: verify(task, Plan(micro_batch=8), device=device).ok,
        lambda task, device: find_plan(task, "1GB", device=device),
        lambda task, device: Trainer(device=device).tuner.lr_find(task, num_training=5),
    ],
    ids=["verify", "find_plan", "lr_find"],
)
def test_so_it_does_for_a_rehearsal(accelerator, rehearse):
    task, scales = with_an_outside_parameter()
    assert rehearse(task, accelerator)
    assert scales.tolist() == [1, 1, 1]
    assert scales.is_cpu
