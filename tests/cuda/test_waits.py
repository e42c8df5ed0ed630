"""The host does not wait for the device between micro-batches, and the update is exact all the same."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

from tests.cuda.support import counting_waits, error_of_the_update, plain_updates
from tests.support import assert_same_state, fit, make_task, mlp, points, sequences, tagger, token_loss
from truefit import Plan
from truefit.batches.batch import Batch
from truefit.core.devices import for_float64
from truefit.task import build_optimizer
from truefit.training.task_engine import TaskEngine

EMPTY_AT_BOTH_ENDS = [0] * 4 + [1, 6, 0, 3, 5, 2, 6, 4] + [0] * 4 + [2, 5, 1, 6] * 3 + [0] * 4


def frozen_norms():
    model = nn.Sequential(mlp(outputs=8), *(nn.BatchNorm1d(8).double() for _ in range(50)))
    model[1:].eval()
    return make_task(model, points(32), batch_size=32)


def padded_tokens(**options):
    return make_task(
        tagger(), sequences(EMPTY_AT_BOTH_ENDS), loss=lambda *pair: token_loss(*pair, **options), batch_size=32
    )


def two_terms():
    def loss(logits, labels):
        return F.cross_entropy(logits.transpose(1, 2), labels) + 0.1 * logits.square().mean()

    return make_task(tagger(), sequences(EMPTY_AT_BOTH_ENDS), loss=loss, batch_size=32)


@pytest.mark.parametrize("size", [None, 16, 2])
@pytest.mark.parametrize("build", [frozen_norms, padded_tokens])
def test_an_update_waits_at_most_three_times_beside_reading_its_loss(accelerator, build, size):
    task = build()
    task.model.to(accelerator)
    engine, batch = (
        TaskEngine(task, Plan(micro_batch=size), accelerator, build_optimizer(task)),
        Batch(default_collate(task.train_data)),
    )
    for _ in range(2):  # at these it checks itself
        engine.update(batch)
    with counting_waits(accelerator) as waits:
        engine.update(batch)
    assert 1 <= waits[0] <= 4


@pytest.mark.parametrize(
    "build",
    [padded_tokens, lambda: padded_tokens(label_smoothing=0.1), two_terms],
    ids=["plain", "smoothed", "two terms"],
)
@pytest.mark.parametrize("size", [4, 1])
def test_micro_batches_with_no_target_add_nothing(accelerator, build, size):
    task = build()
    start, (model, losses) = copy.deepcopy(task.model), plain_updates(task, accelerator, epochs=3)
    run = fit(task, Plan(micro_batch=size), max_epochs=3, device=accelerator)
    assert run.losses == pytest.approx(losses, rel=1e-9)
    assert error_of_the_update(task.model, model, start) < 1e-9


def test_a_batch_with_no_target_is_skipped(accelerator):
    task = make_task(tagger(), sequences([3] * 64 + [0] * 32), loss=token_loss, batch_size=32)
    with pytest.warns(UserWarning, match="no target"):
        assert fit(task, Plan(micro_batch=4), device=accelerator).steps == 2


def test_validation_counts_each_target_once(accelerator):
    task = padded_tokens()
    task.val_data, task.metrics = task.train_data * 2, {"entropy": token_loss}
    tokens, labels = default_collate(task.val_data)
    expected = token_loss(task.model(tokens), labels).item()
    found = fit(task, Plan(micro_batch=4), max_steps=0, device=accelerator).metrics
    assert found == pytest.approx({"loss": expected, "entropy": expected}, rel=1e-9)


class Waking(nn.Module):
    """Its buffer rests until the inputs are large. It then counts the calls, takes a row, or flips to and fro."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.layers = kind, mlp()
        self.register_buffer("state", torch.ones((), dtype=torch.float64))

    def forward(self, inputs):
        if inputs[0, 0] > 50:
            self.state.data.copy_({"count": self.state + 1, "row": inputs[0, 1], "flip": -self.state}[self.kind])
        return self.layers(inputs) * (1 if self.kind == "row" else self.state)


def waking(kind):
    data = [(inputs + 100 * (64 <= row < 96), label) for row, (inputs, label) in enumerate(points(96))]
    return make_task(Waking(kind), data, batch_size=32)


@pytest.mark.parametrize("kind", ["count", "flip", "row"])
def test_a_buffer_that_first_moves_between_two_checks_moves_once(accelerator, kind):
    model, _ = plain_updates(waking(kind), accelerator)
    assert_same_state(fit(waking(kind), Plan(micro_batch=4), device=accelerator).model, model, 1e-9)


def test_a_device_without_float64_adds_up_on_the_host(accelerator):
    if accelerator.type != "sim":
        pytest.skip("only the simulated device can do without")
    from tests.cuda.simulated import no_float64

    task = padded_tokens()
    task.model.float().register_buffer("unused", torch.ones(3))
    start, (model, _) = copy.deepcopy(task.model), plain_updates(task, accelerator, epochs=3)
    no_float64.value = 1
    for_float64.cache_clear()
    try:
        fit(task, Plan(micro_batch=4), max_epochs=3, device=accelerator)
    finally:
        no_float64.value = 0
        for_float64.cache_clear()
    assert error_of_the_update(task.model, model, start) < 1e-4
