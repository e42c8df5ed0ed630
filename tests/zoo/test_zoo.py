"""Every model of the zoo, under each kind of plan, against a plain loop."""

import functools
import re
from pathlib import Path

import pytest

from tests.distributed.layouts import REPLICAS, STAGES
from tests.support import fit
from tests.zoo.case import without_dropout
from tests.zoo.comparison import PlainLoop
from tests.zoo.registry import ZOO
from truefit import Plan, PlanError

pytestmark = pytest.mark.slow  # 83 models

SETTINGS = {
    "whole": {"plan": Plan()},
    "micro-batches": {"plan": Plan(micro_batch=4)},
    "checkpointing": {"plan": Plan(recompute=True)},
    "ample budget": {"memory": "8GB"},
}


@functools.cache
def documented_ways():
    """So that no model takes a slower way unnoticed."""
    page = (Path(__file__).parents[2] / "docs" / "zoo.md").read_text("utf-8")
    return dict(re.findall(r"^\| (\w+) \| [^|]+ \| ([^|]+) \|", page, re.MULTILINE))


@functools.cache
def plain_loop(name):
    return PlainLoop(ZOO[name]())


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", ZOO)
def test_it_equals_a_plain_loop(name, setting):
    case = ZOO[name]
    try:
        run = fit(case(), **SETTINGS[setting])
    except PlanError:
        if case.batch_norm and setting == "micro-batches":
            return
        raise
    errors = plain_loop(name).errors_of(run)
    assert errors.within(case.tolerance), (errors, run.way)
    if setting == "micro-batches":
        assert run.way.split(",")[0] == documented_ways()[name]


@pytest.mark.parametrize("plan", [REPLICAS, STAGES], ids=["replicas", "stages"])
@pytest.mark.parametrize("name", [name for name, case in ZOO.items() if case.parallel])
def test_it_equals_a_plain_loop_on_two_ranks(on_ranks, name, plan):
    def train():
        from tests.zoo.registry import ZOO  # each rank imports it, so that no builder is pickled

        case = ZOO[name]
        return PlainLoop(without_dropout(case())).errors_of(fit(without_dropout(case()), plan))

    for errors in on_ranks(plan, train):
        assert errors.within(ZOO[name].tolerance), errors
