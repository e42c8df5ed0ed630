"""The Engine keeps a budget in a loop that it does not own."""

import copy
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

from tests.planner.hungry import CPU, hungry, room_for
from tests.support import points
from truefit import Engine, TruefitWarning
from truefit.memory.gauge import PeakMeter
from truefit.planner.planner import Planner

pytestmark = pytest.mark.slow  # they fill real memory


def assert_same_gradients(model, plain, rtol=1e-9):
    found, expected = ([p.grad for p in each.parameters()] for each in (model, plain))
    torch.testing.assert_close(found, expected, rtol=rtol, atol=rtol / 100)


def test_it_plans_again_for_a_larger_batch_and_for_memory_taken_elsewhere():
    model, batches = hungry(), [default_collate(points(rows)) for rows in (8, 64, 64)]
    plain = copy.deepcopy(model)
    for inputs, labels in batches:
        F.cross_entropy(plain(inputs), labels).backward()
    budget = room_for(200e6)
    engine = Engine(model, loss=F.cross_entropy, memory=budget)
    with PeakMeter(CPU) as meter:
        engine.backward(batches[0])
        with pytest.warns(TruefitWarning, match="larger than any foreseen"):
            engine.backward(batches[1])
        size, ballast = engine.plan.micro_batch, torch.ones(30_000_000)
        with pytest.warns(TruefitWarning, match="Memory outside the Engine has grown"):
            engine.backward(batches[2])
    assert engine.plan.micro_batch < size and meter.peak <= budget and ballast.numel()
    assert_same_gradients(model, plain)


def test_a_larger_batch_is_planned_for_again_after_ctrl_c(monkeypatch):
    engine = Engine(hungry(), loss=F.cross_entropy, memory=(budget := room_for(200e6)))
    engine.backward(default_collate(points(8)))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Planner, "choose", lambda *_, **__: signal.raise_signal(signal.SIGINT))
        engine.backward(default_collate(points(64)))
    with PeakMeter(CPU) as meter, pytest.warns(TruefitWarning, match="larger than any foreseen"):
        engine.backward(default_collate(points(64)))
    assert meter.peak <= budget


def test_a_step_that_keeps_state_for_each_row_is_split_to_fit():
    def make_step(state):
        def step(lstm, inputs):
            outputs, last = lstm(inputs, tuple(state))
            state[:] = (part.detach() for part in last)
            return outputs[-1].square().mean()

        return step

    torch.manual_seed(0)
    model, inputs = nn.LSTM(8, 128), torch.randn(200, 128, 8)
    plain = copy.deepcopy(model)
    make_step([torch.ones(1, 128, 128)] * 2)(plain, inputs).backward()
    budget = room_for(190e6)
    engine = Engine(model, make_step([torch.ones(1, 128, 128)] * 2), memory=budget, batch_dim=1)
    with PeakMeter(CPU) as meter:
        engine.backward(inputs)
    assert engine.way.startswith("split calls") and meter.peak <= budget
    assert_same_gradients(model, plain, 1e-3)
