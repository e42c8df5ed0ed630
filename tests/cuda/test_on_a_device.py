"""Parity, the budget, fp16 and resuming on the best device there is, which may be the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parameters_to_vector

from tests.planner.hungry import hungry
from tests.support import (
    assert_same_state,
    assert_trains_like_plain_loop,
    fit,
    make_task,
    mlp,
    plain_loop,
    points,
    sequences,
    tagger,
    token_loss,
)
from truefit import BudgetError, Callback, Plan, verify
from truefit.batches.uploads import pinned, upload
from truefit.memory import gauge, heap


class Outputs(Callback):
    """The devices and dtypes that the model really computes in."""

    def __init__(self, model):
        self.seen = set()
        self._model = model

    def on_start(self, run):
        self._model.register_forward_hook(lambda _, __, output: self.seen.add((output.device, output.dtype)))


def float_task(**options):
    return make_task(mlp(dtype=torch.float32), points(dtype=torch.float32), **options)


@pytest.mark.parametrize("plan", [Plan(), Plan(micro_batch=2), Plan(micro_batch=3, recompute=True)], ids=str)
def test_padded_tokens_train_as_in_a_plain_loop_on_the_cpu(device, plan):
    task = make_task(tagger(), sequences([1, 6, 0, 3, 5, 2, 6, 4, 1]), loss=token_loss, clip_norm=0.1)
    assert_trains_like_plain_loop(task, plan, device=device, callbacks=[outputs := Outputs(task.model)])
    assert outputs.seen == {(device, torch.float64)}
    assert {parameter.device.type for parameter in task.model.parameters()} == {"cpu"}


@pytest.mark.parametrize("plan", [Plan(prefetch=True), Plan(prefetch=True, micro_batch=3)], ids=str)
def test_pinned_batches_train_as_in_a_plain_loop_on_the_cpu(device, plan):
    assert_trains_like_plain_loop(make_task(data=points(30)), plan, device=device)


def test_copies_that_overlap_arrive_whole_and_are_not_overwritten(cuda):
    device, sums = cuda, []
    busy = torch.ones(2048, 2048, device=device)
    for number in range(8):
        host = pinned(torch.full((2**20,), float(number), dtype=torch.float64))
        assert host.is_pinned()
        moved = upload(host, device)
        busy @ busy  # the next copy starts while this one is still to be read
        sums.append(moved.sum())
        del host, moved
    assert [total.item() for total in sums] == [number * 2**20 for number in range(8)]


def test_recomputation_draws_the_masks_of_the_first_pass(device):
    plain, recomputed = (
        fit(make_task(mlp(dropout=0.3, norm=True)), plan, max_epochs=2, device=device)
        for plan in (Plan(), Plan(recompute=True))
    )
    assert recomputed.losses == plain.losses
    assert_same_state(recomputed.model, plain.model)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_verify_passes_a_split_and_fails_one_that_mixes_rows(device, precision):
    report = verify(float_task(), Plan(micro_batch=3, precision=precision), device=device)
    assert report.ok, report
    mixing = make_task(mlp(norm=True, dtype=torch.float32), points(dtype=torch.float32))
    assert not verify(mixing, Plan(micro_batch=3, precision=precision), device=device).ok


def test_a_budget_that_a_plain_loop_exceeds_is_kept(device):
    task = make_task(hungry(), points(100), batch_size=100)  # a plain update holds 320 MB
    _, losses = plain_loop(task)
    fit(make_task(), memory=gauge.used(device) + 10**9, device=device)  # loads what a first run loads
    heap.release(device, collect=True)
    budget = gauge.used(device) + 150_000_000
    with pytest.raises(BudgetError):
        fit(task, Plan(), memory=budget, device=device)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    run = fit(task, memory=budget, device=device)
    assert run.losses == pytest.approx(losses, rel=1e-9)
    assert 0 < run.peak_memory <= budget
    if device.type == "cuda":
        assert torch.cuda.max_memory_reserved(device) <= budget
        assert torch.cuda.get_per_process_memory_fraction(device) == 1


@pytest.mark.parametrize("factor", [1e3, 1e-8], ids=["overflow", "underflow"])
@pytest.mark.parametrize("size", [None, 3])
def test_fp16_makes_the_updates_of_float32(device, factor, size):
    task = float_task(
        loss=lambda output, target: factor * F.cross_entropy(output, target),
        optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1 / factor),
    )
    start, expected = (parameters_to_vector(model.parameters()) for model in (task.model, plain_loop(task)[0]))
    run = fit(task, Plan(precision="fp16", micro_batch=size), device=device, callbacks=[outputs := Outputs(task.model)])
    assert (run.steps, outputs.seen) == (2, {(device, torch.float16)})
    assert (parameters_to_vector(task.model.parameters()) - expected).norm() < 2e-2 * (expected - start).norm()


@pytest.mark.parametrize("plan", [Plan(), Plan(micro_batch=3, precision="fp16")], ids=str)
def test_a_resumed_run_ends_on_the_same_bits(device, plan, tmp_path, capsys):
    def train(steps, run_dir):
        model = mlp(dropout=0.3, dtype=torch.float32)
        task = make_task(model, points(dtype=torch.float32), optimizer=torch.optim.AdamW, shuffle=True)
        return fit(task, plan, max_steps=steps, run_dir=run_dir, device=device)

    train(3, tmp_path)
    resumed, unbroken = train(6, tmp_path), train(6, None)
    assert "Resuming from step 3" in capsys.readouterr().err
    assert resumed.losses == unbroken.losses
    assert_same_state(resumed.model, unbroken.model)


def test_a_checkpoint_goes_from_the_device_to_the_cpu_and_back(device, tmp_path):
    for steps, place in ((1, device), (3, "cpu"), (6, device)):
        run = fit(make_task(optimizer=torch.optim.AdamW), max_steps=steps, run_dir=tmp_path, device=place)
    model, losses = plain_loop(make_task(optimizer=torch.optim.AdamW), 3)
    assert run.losses == pytest.approx(losses, rel=1e-9)
    assert_same_state(run.model, model, 1e-8)
