"""The journal says what really happened."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.planner.test_recovery import limit_rows
from tests.report.runs import events_in, fail_at, page_of
from tests.support import fit, make_task, mlp, points
from truefit import BudgetError, Callback, CheckpointError, Plan, TruefitWarning
from truefit.training.run_report.history import read_history

WAITING_JOB = """
import sys
from tests.support import fit, make_task
from truefit import Callback

class Wait(Callback):
    def on_update(self, run):
        if run.steps == 7:
            print("waiting", flush=True)
            sys.stdin.read()

fit(make_task(), max_steps=9, run_dir=sys.argv[1], checkpoint_every=4, callbacks=[Wait()])
"""


def courses(run_dir):
    return [(start.step, start.reached, start.outcome) for start in read_history(run_dir).starts]


def checks(run_dir, of):
    return [(check["step"], check["passed"]) for check in events_in(run_dir, "check") if check["of"] == of]


def test_a_run_that_is_live_then_killed_then_resumed(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WAITING_JOB, tmp_path], cwd=Path(__file__).parents[2], **pipes) as job:
        assert job.stdout.readline().strip() == b"waiting"
        assert courses(tmp_path) == [(0, 7, "running")]
        with pytest.raises(CheckpointError, match="in use"):
            fit(make_task(), run_dir=tmp_path)
        job.kill()
    assert courses(tmp_path) == [(0, 7, "killed")]
    for name in ("journal.jsonl", "metrics.jsonl"):  # as if it had been killed while writing
        with (tmp_path / name).open("a") as file:
            file.write('{"format": 1, "st')
    assert (courses(tmp_path), read_history(tmp_path).notes) == ([(0, 7, "killed")], [])
    fit(make_task(), max_steps=9, run_dir=tmp_path)
    assert courses(tmp_path) == [(0, 7, "killed"), (4, 9, "finished")]
    assert "3 updates since the checkpoint" in page_of(tmp_path)


def test_each_way_to_end(tmp_path):
    class Stop(Callback):
        def on_update(self, run):
            run.stop()

    fail_at(3, tmp_path, KeyboardInterrupt(), checkpoint_every=1)
    fail_at(2, tmp_path, ZeroDivisionError("in the loss"), checkpoint_every=1)
    fit(make_task(data=points(70)), run_dir=tmp_path, callbacks=[Stop()])
    with pytest.raises(BudgetError):
        fit(make_task(data=points(70)), run_dir=tmp_path, memory="1MB")
    assert courses(tmp_path) == [(0, 2, "interrupted"), (2, 3, "failed"), (3, 4, "stopped"), (4, 4, "failed")]
    page = page_of(tmp_path)
    assert "ZeroDivisionError: in the loss" in page
    assert "smallest budget" in page


def test_checks_are_those_at_powers_of_two_and_after_a_resume(tmp_path):
    for steps in (5, 9):
        fit(make_task(), Plan(micro_batch=2, recompute=True), max_steps=steps, run_dir=tmp_path)
    assert checks(tmp_path, "split") == checks(tmp_path, "recomputation") == [(n, True) for n in (1, 2, 4, 6, 8)]


def test_no_check_is_claimed_that_did_not_run(tmp_path):
    fit(make_task(), Plan(micro_batch=7), max_steps=2, run_dir=tmp_path / "whole")
    assert not events_in(tmp_path / "whole", "check")
    cases = {"unchecked": (mlp(), {"check_rows": 1}), "exact=False": (mlp(norm=True), {"exact": False})}
    for name, (model, options) in cases.items():
        with pytest.warns(TruefitWarning, match=name):
            fit(make_task(model, batch_size=4), Plan(micro_batch=2, **options), max_steps=2, run_dir=tmp_path / name)
        assert checks(tmp_path / name, "split") == [(1, False), (2, False)]
        assert "Not checked" in page_of(tmp_path / name)


def test_a_change_of_plan_has_its_step_and_cause(tmp_path):
    class Shrink(Callback):
        def on_update(self, run):
            if run.steps == 2:
                limit_rows(run.model, 4)

    with pytest.warns(TruefitWarning, match="Out of memory at step 3"):
        fit(make_task(data=points(28)), run_dir=tmp_path, callbacks=[Shrink()])
    assert [(plan["step"], plan["plan"]["micro_batch"]) for plan in events_in(tmp_path, "plan")] == [(0, None), (2, 4)]
    assert checks(tmp_path, "split") == [(3, True), (4, True)]
    assert "From update 3: micro-batches of 4 rows. Out of memory." in page_of(tmp_path)


def test_a_journal_that_cannot_be_written_costs_one_warning(tmp_path):
    (tmp_path / "journal.jsonl").mkdir()
    with pytest.warns(TruefitWarning, match="report will have gaps") as warned:
        assert fit(make_task(), max_steps=2, run_dir=tmp_path).steps == 2
    assert len(warned) == 1


@pytest.mark.posix
def test_a_look_at_the_lock_turns_no_run_away(tmp_path, monkeypatch):
    import fcntl

    with (tmp_path / ".lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        monkeypatch.setattr("time.sleep", lambda _: file.close())
        assert fit(make_task(), max_steps=1, run_dir=tmp_path).steps == 1


def test_a_journal_of_format_1_is_read(tmp_path):
    """The sample is never regenerated."""
    run_dir = shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "run")
    assert (courses(run_dir), read_history(run_dir).notes) == ([(0, 29, "killed"), (27, 66, "finished")], [])
    assert all(
        part in page_of(run_dir) for part in ("Micro-batches of 80 rows", "1, 2, 4, 8, 16, 28, 32, 64", "349 MB")
    )
