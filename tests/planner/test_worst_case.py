"""Memory that depends on a batch's values is forecast for the most that its shapes allow."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.data import default_collate

from tests.planner.hungry import CPU
from tests.support import make_task
from truefit import BudgetError, Plan
from truefit.batches.batch import Batch
from truefit.engine.runner import Runner
from truefit.memory import gauge
from truefit.memory.ledger import Ledger
from truefit.planner.budget_guard import BudgetGuard
from truefit.planner.forecast import Forecast

ROWS, LENGTH, WIDTH = 32, 24, 64


class Model(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.cell, self.table = way, nn.GRU(4, WIDTH, batch_first=True), nn.Embedding(ROWS * LENGTH, 4)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 8 * WIDTH), nn.Tanh()) for _ in range(4))

    def forward(self, inputs, lengths, ids):
        return self.way(self, inputs, lengths, torch.arange(LENGTH) < lengths[:, None], ids).sin().mean()


def packed(model, inputs, lengths, mask, ids):
    rows = pack_padded_sequence(inputs, lengths.tolist(), batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(model.cell(rows)[0], batch_first=True)[0]


def put_back(model, inputs, lengths, mask, ids):
    result = inputs.new_zeros(*mask.shape, 8 * WIDTH)
    result[mask] = model.experts[0](inputs[mask])
    return result


def two_branches(model, inputs, lengths, mask, ids):
    return inputs[~mask].sum() + model.experts[0](inputs[mask])


def routed(model, inputs, lengths, mask, ids):
    tokens, chosen = inputs.flatten(0, 1), (ids % 4 * ~mask).flatten()
    return sum(expert(tokens[chosen == number]).square().sum() for number, expert in enumerate(model.experts))


def layer_drop(model, inputs, lengths, mask, ids):
    return inputs.sum() + sum(layer(inputs).sum() for layer in model.experts if torch.rand(()) > model.drop)


def cut(model, inputs, lengths, mask, ids):
    return model.experts[0](inputs[:, : lengths.max()])


def counted(model, inputs, lengths, mask, ids):
    return model.experts[0](inputs[mask]) * torch.ones(int(lengths.sum()), 1)


def masked(model, inputs, lengths, mask, ids):
    return model.experts[0](inputs[mask])


def nonzero(model, inputs, lengths, mask, ids):
    return model.experts[0](inputs[mask.nonzero(as_tuple=True)])


def masked_select(model, inputs, lengths, mask, ids):
    return model.experts[0](model.table(ids).masked_select(mask[..., None]).view(-1, 4))


def unique(model, inputs, lengths, mask, ids):
    return model.experts[0](model.table(torch.where(mask, ids, ROWS * LENGTH - 1).unique()))


def rows_of(length):
    ids = torch.arange(ROWS * LENGTH).view(ROWS, LENGTH)
    return [(torch.ones(LENGTH, 4), length, row) for row in ids]


def runner_of(way):
    task = make_task(Model(way), rows_of(2), step=lambda model, batch: model(*batch), batch_size=ROWS)
    return Runner(task, Plan(), CPU, task.optimizer(task.model.parameters()))


def plain_peak(model, length):
    with Ledger() as ledger:
        model(*default_collate(rows_of(length))).backward()
    return ledger.trace().peak()


def batch_of(length):
    return Batch(default_collate(rows_of(length)), ROWS)


@pytest.mark.parametrize(
    "way", [packed, masked, nonzero, masked_select, put_back, two_branches, routed, unique, layer_drop]
)
def test_short_rows_tell_what_the_longest_take(way):
    runner = runner_of(way)
    runner.task.model.drop = 0.9
    forecast = Forecast(runner, 10**11)
    forecast.see(batch_of(2), validation=False)
    footprint = forecast.footprint(Plan())
    runner.task.model.drop = 0
    assert 0.98 < (footprint.activations + footprint.gradients) / plain_peak(runner.task.model, LENGTH) < 1.7
    assert way is packed or not forecast.reads_values  # a GRU reads the size of its first step


@pytest.mark.parametrize("way", [cut, counted])
def test_code_that_reads_lengths_is_sized_for_the_fullest_batch_of_the_survey(way):
    forecast = Forecast(runner := runner_of(way), 10**11)
    for length in (2, LENGTH, 3):
        forecast.see(batch_of(length), validation=False)
    assert len(forecast.batch_shapes) == 1
    assert forecast.footprint(Plan()).activations > 0.95 * plain_peak(runner.task.model, LENGTH)


@pytest.mark.parametrize(("way", "is_sized_again"), [(cut, True), (counted, True), (masked, False)])
@pytest.mark.parametrize("resumed", [False, True])
def test_a_fuller_batch_is_sized_when_it_comes(way, is_sized_again, resumed):
    guard = BudgetGuard(runner_of(way), 10**11)
    with guard.in_force(batch_of(3)):
        guard.choose(None, 1)
    if resumed:
        saved, guard = guard.state_dict() | {"resident": 10**11}, BudgetGuard(runner_of(way), 10**11)
        guard.choose(None, 1, saved)
    sized = []
    for length in (2, 3, LENGTH, LENGTH - 1):
        with guard.in_force(batch_of(length)):
            guard.admit(batch_of(length))
        sized.append(len(guard.state_dict()["largest"]) - 1)
    assert sized == [0, 0, is_sized_again, is_sized_again]


def test_a_worst_case_that_does_not_fit_is_refused_only_when_it_comes(monkeypatch):
    def across_rows(model, inputs, lengths, mask, ids):
        return (model.table.weight[0, 0] * inputs[mask][..., None] * inputs.new_ones(5000)).cumsum(0)

    monkeypatch.setattr(gauge, "used", lambda device: 0)
    guard = BudgetGuard(runner_of(across_rows), 100_000_000)  # the longest rows take 61 MB for each tensor
    guard._allocator.cap = lambda *_, **__: None  # this process holds more than that
    with guard.in_force(batch_of(2)):
        assert guard.choose(None, 1).plan.micro_batch is None
    with pytest.raises(BudgetError, match="No plan fits"), guard.in_force(batch_of(LENGTH)):
        guard.admit(batch_of(LENGTH))
