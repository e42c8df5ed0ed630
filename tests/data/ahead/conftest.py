import multiprocessing
import sys

import pytest

from truefit.data import forked


@pytest.fixture(autouse=True)
def no_process_is_left():
    if sys.platform != "linux":
        pytest.skip("batches are loaded ahead on Linux alone")
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


@pytest.fixture
def taken(monkeypatch):
    """The batches that have come from a fork."""
    take, found = forked.ForkedLoader.take, []

    def counting(self, **options):
        if (delivery := take(self, **options)) is not None:
            found.append(delivery)
        return delivery

    monkeypatch.setattr(forked.ForkedLoader, "take", counting)
    return found
