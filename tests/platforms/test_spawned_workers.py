"""On macOS and Windows a loader's workers are not forked, and so import torch and the user's file again."""

import sys

import pytest
from torch.utils.data import DataLoader

from tests.planner.hungry import room_for
from tests.support import assert_same_state, fit, make_task, plain_loop, points
from truefit import BudgetError
from truefit.cli.inputs import load_task

SCRIPT = """
from torch.utils.data import DataLoader
from tests.support import make_task, points
class Rows(list): ...
task = make_task(data=DataLoader(Rows(points(64)), 32, num_workers=1, multiprocessing_context="spawn"), batch_size=32)
"""


@pytest.mark.slow
def test_a_file_with_a_dash_in_its_name_trains_through_one_inside_the_forecast(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my-job.py").write_text(SCRIPT)
    run = fit(load_task(f"{tmp_path / 'my-job.py'}:task"), memory=room_for(10**9))
    assert_same_state(run.model, plain_loop(make_task(data=points(64), batch_size=32))[0])
    assert run.peak_memory < run.expected_memory


def test_a_budget_with_no_room_for_them_is_refused():
    loader = DataLoader(points(64), 32, num_workers=2, multiprocessing_context="spawn")
    with pytest.raises(BudgetError):
        fit(make_task(data=loader, batch_size=32), memory=room_for(250_000_000))
