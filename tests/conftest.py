import gc
import os
import signal
import sys
import uuid
from collections import Counter
from contextlib import closing

import pytest
import torch

from tests.distributed.ranks import Ranks


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "on_ranks" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.posix)
        if sys.platform == "win32" and item.get_closest_marker("posix"):
            item.add_marker(pytest.mark.skip(reason="needs a POSIX system"))
    yield
    # Long files go first, so that no core idles at the end. The simulated device's one test runs a whole folder.
    counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name != "test_simulated.py", -counts[item.path]))


def pytest_collection_finish():
    """The Engine collects garbage after running out of memory, which would walk all that the tests have imported."""
    gc.collect()
    gc.freeze()


def pytest_configure():
    """The tests compute in float64, which MPS lacks. On a Mac, `truefit doctor` checks the GPU."""
    os.environ["TRUEFIT_PLAN_CACHE"] = "off"  # for what outlives a test
    if sys.platform == "darwin":
        torch.mps.is_available = torch.backends.mps.is_available = lambda: False


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c():
    """A shell's background job ignores it, and so would the processes that it starts."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture(autouse=True)
def plan_cache(tmp_path_factory):
    """An empty one for each test, and for the processes that it starts."""
    folder = tmp_path_factory.getbasetemp() / "plans" / uuid.uuid4().hex
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRUEFIT_PLAN_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session")
def _groups(tmp_path_factory):
    with (
        closing(Ranks(2, tmp_path_factory.mktemp("two"))) as two,
        closing(Ranks(4, tmp_path_factory.mktemp("four"))) as four,
    ):
        yield {2: two, 4: four}


@pytest.fixture
def on_ranks(_groups):
    """Runs a function on every rank of a group of the plan's size."""
    return lambda plan, function: _groups[plan.processes].run(function)
