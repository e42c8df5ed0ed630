"""What a plan says of the disk, a disk that is too small or fills up, and kills."""

import errno
import os
import shutil
import signal
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.offload.test_same_bits import KINDS, task_of
from tests.support import assert_same_state, fit, plain_loop
from truefit import BudgetError, Callback, ConfigError, Plan, Trainer, TruefitWarning
from truefit.offload import scratch
from truefit.offload.blocks import File

PLAN = Plan(offload=KINDS)
STORED = ("weights", "gradients", "optimizer")


def test_the_plan_says_what_it_writes(monkeypatch, tmp_path, capsys):
    model = torch.nn.Sequential(torch.nn.Linear(4, 500), torch.nn.Linear(500, 500), torch.nn.Linear(500, 3))
    sizes, write = [], File.write
    monkeypatch.setattr(File, "write", lambda self, at, memory: (sizes.append(len(memory)), write(self, at, memory)))

    class LastUpdate(Callback):
        def on_update(self, run):
            self.written = sum(sizes)
            sizes.clear()

    Trainer(device="cpu", run_dir=tmp_path, callbacks=[last := LastUpdate()]).fit(task_of(model), Plan(offload=STORED))
    matrices = 4 * (4 * 500 + 500 * 500 + 500 * 3)
    assert last.written == 5 * matrices  # weights, two moments, and gradients before and after clipping
    said = " ".join(capsys.readouterr().err.split())
    assert "It needs 16 MB of disk, 12 MB of it for checkpoints, and writes 5 MB in an update." in said


def test_too_little_disk_is_refused_before_training(monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    task = task_of()
    task.model.register_forward_hook(lambda *_: pytest.fail("It has begun to train."))
    with pytest.raises(BudgetError, match="too little for this plan. It needs .* offload_dir"):
        fit(task, PLAN, offload_dir=tmp_path)


def test_terabytes_of_writing_are_warned_about():
    class Stops(Callback):
        def on_update(self, run):
            run.stop()

    with pytest.warns(TruefitWarning, match="TB, which wears an SSD"):
        fit(task_of(), PLAN, max_steps=10**10, callbacks=[Stops()])


def test_a_disk_that_fills_leaves_the_last_checkpoint_whole(monkeypatch, tmp_path):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    class Fills(Callback):
        def on_update(self, run):
            if run.steps == 2:
                monkeypatch.setattr(File, "_write", full)

    options = {"run_dir": tmp_path, "checkpoint_every": 1, "max_epochs": 2}
    with pytest.raises(BudgetError, match="the disk is full"):
        fit(task_of(), PLAN, callbacks=[Fills()], **options)
    monkeypatch.undo()
    expected, losses = plain_loop(task_of(), 2)
    task = task_of()
    assert fit(task, PLAN, **options).losses == losses
    assert_same_state(task.model, expected)


@pytest.mark.slow
@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_kill_between_two_tensors_of_a_step_resumes_to_the_same_bits(tmp_path):
    from tests.checkpoint.test_processes import exit_code, start

    def killed_at(count):
        def put_away(self, calls=iter(range(count, -1, -1))):  # noqa: B008
            real(self)
            if self.tier.is_caching and not next(calls):
                os.kill(os.getpid(), signal.SIGKILL)

        from truefit.offload.storage import Storage

        real, Storage.put_away = Storage.put_away, put_away
        fit(task_of(), PLAN, **options)

    options = {"run_dir": tmp_path, "checkpoint_every": 1, "max_epochs": 3}
    for count in (3, 17, 30):
        assert exit_code(start(lambda count=count: killed_at(count))) == -signal.SIGKILL
    assert list(tmp_path.glob("checkpoints/step-*")) and not list(tmp_path.glob("*offload*"))
    expected, losses = plain_loop(task_of(), 3)
    task = task_of()
    assert fit(task, PLAN, **options).losses == losses
    assert_same_state(task.model, expected)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
def test_the_default_folder_is_never_in_memory(monkeypatch, tmp_path):
    memory = scratch.Path("/dev/shm/run")
    if not scratch._is_in_memory(memory) or scratch._is_in_memory(tmp_path):
        pytest.skip("needs a disk, and a file system in memory")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert scratch.scratch_folder(None, tmp_path / "run") == tmp_path / "run"
    assert scratch.scratch_folder(None, memory) == scratch.scratch_folder(None, None) == tmp_path / "truefit"
    with pytest.warns(TruefitWarning, match="in memory"):
        assert scratch.scratch_folder(memory, None) == memory
    monkeypatch.setenv("XDG_CACHE_HOME", str(memory))
    with pytest.raises(ConfigError, match="no disk to offload to"):
        scratch.scratch_folder(None, memory)
