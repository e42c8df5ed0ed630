"""A lever is a class, a line in the list, and a field of the Plan. Nothing else has to know of it."""

import time
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest
from torch import nn

from tests.planner.test_lever_choice import LONG, Cancel
from tests.support import assert_same_state, assert_trains_like_plain_loop, fit, make_task, mlp, plain_loop, points
from truefit import Callback, Plan, PlanError, TruefitWarning, find_plan
from truefit.core.errors import LeverFailed
from truefit.core.plan import describe
from truefit.engine.levers import LEVERS
from truefit.engine.levers.lever import Lever


class Napping(nn.Module):
    awake = False

    def __init__(self, factor=1.0):
        super().__init__()
        self.factor = factor

    def forward(self, inputs):
        time.sleep(0 if Napping.awake else 0.01)
        return inputs * self.factor if Napping.awake else inputs


class Coffee(Lever):
    name = "coffee"
    is_left = True

    @contextmanager
    def training_pass(self):
        if not self.is_left:
            raise LeverFailed("The coffee has run out.", self.name)
        Napping.awake = True
        try:
            yield
        finally:
            Napping.awake = False


@dataclass(frozen=True, kw_only=True)
class PlanWithCoffee(Plan):
    coffee: bool = field(default=False, metadata={"words": "with coffee"})


@pytest.fixture(autouse=True)
def listed(monkeypatch):
    for name in ("__init__", "__dataclass_fields__", "coffee"):  # as if the field were written in Plan
        monkeypatch.setattr(Plan, name, getattr(PlanWithCoffee, name), raising=False)
    LEVERS.append(Coffee)
    yield
    LEVERS.remove(Coffee)


def napping_task(factor=1.0):
    return make_task(nn.Sequential(mlp(), Napping(factor)), points(14))


def test_it_is_applied():
    task, awake = napping_task(), []
    task.model.register_forward_hook(lambda *_: awake.append(Napping.awake))
    assert_trains_like_plain_loop(task, Plan(coffee=True))
    assert (awake[0], awake[-1], Napping.awake) == (False, True, False)


def test_it_is_proposed_if_it_gains_and_leaves_the_gradients_the_same():
    assert "with coffee" in describe(find_plan(napping_task(), steps=LONG))
    assert not find_plan(napping_task(1.01), steps=LONG).coffee


def test_its_bytes_count_against_the_budget(monkeypatch):
    monkeypatch.setattr(Coffee, "pass_bytes", lambda trace, device: 30e9)
    assert not find_plan(napping_task(), "20GB", steps=LONG).coffee


def test_if_it_fails_a_found_plan_goes_on_without_it_and_a_given_one_is_refused(monkeypatch):
    class RunOut(Callback):
        def on_update(self, run):
            monkeypatch.setattr(Coffee, "is_left", False)

    model, _ = plain_loop(task := napping_task())
    with pytest.warns(TruefitWarning, match="coffee=True no longer works at step 2"), pytest.raises(TimeoutError):
        fit(task, memory="20GB", max_steps=LONG, callbacks=[RunOut(), Cancel(2)])
    assert_same_state(task.model, model, 1e-9)
    with pytest.raises(PlanError, match="The coffee has run out"):
        fit(task, Plan(coffee=True))
