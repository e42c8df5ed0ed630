"""The planner loads ahead where that is measured to gain, fits, and can be followed."""

import mmap
import time
import types

import numpy as np
import pytest

from tests.data.ahead.toys import Made
from tests.support import make_task, points
from truefit.data import pages
from truefit.planner import forecast
from truefit.planner.levers import loading
from truefit.planner.search import explain_plan

ROWS = points(4)


def waiting(index):
    time.sleep(0.002)
    return ROWS[index % 4]


@pytest.fixture
def timings(monkeypatch):
    """The seconds of an update beside the fork, and alone. The work is done, but the clock is not asked."""

    def seconds(work, rounds):
        work()
        return found["alone" if work.__name__ == "update" else "beside"]

    found = {"beside": 0.01, "alone": 0.01}
    monkeypatch.setattr(loading, "_seconds", seconds)
    return found


def plan_for(make, memory="100GB"):
    return explain_plan(make_task(data=Made(make, 10**6), batch_size=2), memory, device="cpu")


def test_it_is_chosen_where_it_gains_and_its_memory_is_counted(timings):
    ahead = plan_for(waiting)
    timings["beside"] = 100
    plain = plan_for(waiting)
    assert (ahead.plan.prefetch, plain.plan.prefetch) == (True, False)
    assert ahead.footprint.data - plain.footprint.data >= forecast.LOADER_WORKER


def test_it_stays_off_if_the_fork_does_not_fit(timings, monkeypatch):
    monkeypatch.setattr(forecast, "LOADER_WORKER", 10**12)
    assert not plan_for(waiting).plan.prefetch


def test_it_stays_off_if_the_pages_of_the_datas_objects_do_not_fit_twice(timings, monkeypatch):
    monkeypatch.setattr(pages, "gc", types.SimpleNamespace(get_objects=list))
    files = tuple(b"x" * mmap.PAGESIZE + bytes([index % 256]) for index in range(60_000_000 // mmap.PAGESIZE))
    light = plan_for(waiting)
    memory = light.footprint.bound + 30_000_000

    def reading(index):
        return files[index % 4] and waiting(index)

    heavy = plan_for(reading)
    assert heavy.footprint.data - light.footprint.data == pytest.approx(len(files) * mmap.PAGESIZE, rel=0.05)
    assert (plan_for(waiting, memory).plan.prefetch, plan_for(reading, memory).plan.prefetch) == (True, False)


def test_the_pages_that_a_collection_writes_to_are_counted():
    lists = [[] for _ in range(50_000)]
    assert pages.copied_bytes(()) >= len({id(each) // mmap.PAGESIZE for each in lists}) * mmap.PAGESIZE


def test_it_stays_off_for_data_that_counts_or_cannot_be_followed(timings):
    seen, tokens = [], np.zeros(1_100_000)
    assert not plan_for(lambda index: seen.append(index) or waiting(index)).plan.prefetch
    assert not plan_for(lambda index: waiting(index + int(tokens[0]))).plan.prefetch
