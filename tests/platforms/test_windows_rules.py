"""Runs with a run_dir under the rules of Windows: real ones there, and imposed ones elsewhere."""

import signal
import sys
import time

import pytest
from torch.optim import AdamW

from tests.checkpoint import toys
from tests.platforms import windows
from tests.support import assert_same_state, fit, make_task, mlp, plain_loop, points
from truefit import Callback, CheckpointError, load_weights
from truefit.checkpoint import files
from truefit.checkpoint.lock import is_held
from truefit.checkpoint.store import Store
from truefit.training.run_report.page import write_report


@pytest.fixture(autouse=True)
def _windows(monkeypatch):
    windows.impose(monkeypatch)


def task():
    model = mlp()
    model[0].requires_grad_(False)
    return make_task(model, points(64), batch_size=32, optimizer=AdamW)


def test_a_run_is_saved_resumed_loaded_and_reported(tmp_path):
    model, losses = plain_loop(task(), 3)
    fit(task(), max_steps=3, run_dir=tmp_path, checkpoint_every=1, keep_last=2)
    run = fit(task(), max_steps=6, run_dir=tmp_path, checkpoint_every=1, keep_last=2)
    step = load_weights(loaded := mlp(seed=1), tmp_path)
    assert (run.losses, toys.steps_in(tmp_path), step) == (losses, [5, 6], 6)
    assert_same_state(loaded, model)
    assert run.peak_memory > 50_000_000
    assert "AdamW" in write_report(tmp_path).read_text("utf-8")


def test_the_lock_turns_a_second_run_away_and_can_be_looked_at(tmp_path):
    with Store(tmp_path).locked():
        assert is_held(tmp_path / ".lock") is True
        with pytest.raises(CheckpointError, match=r"another run \(process \d+ on "):
            fit(task(), run_dir=tmp_path)
    assert is_held(tmp_path / ".lock") is False
    assert fit(task(), run_dir=tmp_path).steps == 2


def test_what_someone_is_reading_is_removed_by_a_later_save(tmp_path):
    store, _, _ = toys.saved_run(tmp_path, [1], model=toys.frozen_base(), keep_last=1)
    other = toys.contents_of(toys.frozen_base(1))
    with next(tmp_path.glob("frozen/*")).open("rb"):
        with (tmp_path / "checkpoints/step-1/weights.safetensors").open("rb"):
            store.save(2, other)
        store.save(3, other)
    store.save(4, other)
    assert (toys.steps_in(tmp_path), len(list(tmp_path.glob("frozen/*")))) == ([4], 1)
    assert {path.name for path in tmp_path.iterdir()} == {"checkpoints", "frozen"}


def test_a_save_waits_for_whoever_reads_the_checkpoint_that_it_replaces(tmp_path, monkeypatch):
    store, _, _ = toys.saved_run(tmp_path, [1])
    with (tmp_path / "checkpoints/step-1/weights.safetensors").open("rb") as file:
        monkeypatch.setattr(time, "sleep", lambda _: file.close())
        store.save(1, toys.contents_of(toys.mlp(1)))
        assert file.closed
    load_weights(loaded := toys.mlp(2), tmp_path)
    assert_same_state(loaded, toys.mlp(1))


def test_but_not_for_ever(tmp_path, monkeypatch):
    store, _, _ = toys.saved_run(tmp_path, [1])
    before = toys.files_in(tmp_path)
    monkeypatch.setattr(files, "_SECONDS_FOR_READERS", 0)
    with (
        (tmp_path / "checkpoints/step-1/weights.safetensors").open("rb"),
        pytest.raises(CheckpointError, match="Another program has it open.*step-1"),
    ):
        store.save(1, toys.contents_of(toys.mlp(1)))
    assert toys.files_in(tmp_path) == before


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows has Ctrl-Break")
def test_ctrl_break_saves_and_exits(tmp_path):
    class Break(Callback):
        def on_update(self, run):
            signal.raise_signal(signal.SIGBREAK)

    with pytest.raises(SystemExit) as end:
        fit(task(), run_dir=tmp_path, callbacks=[Break()])
    assert (end.value.code, toys.steps_in(tmp_path)) == (128 + signal.SIGBREAK, [1])
    assert signal.getsignal(signal.SIGBREAK) == signal.SIG_DFL
