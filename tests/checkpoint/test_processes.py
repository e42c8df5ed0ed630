"""Real processes, really killed. They are forked, which spares each the import of torch."""

import errno
import gc
import itertools
import os
import re
import shutil
import signal
import sys
import traceback
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.checkpoint.toys import assert_same, contents_of, files_in, frozen_base, mlp, saved_run, steps_in
from truefit.checkpoint.loading import load_weights
from truefit.checkpoint.store import Store
from truefit.core.errors import CheckpointError, TruefitWarning

fcntl = pytest.importorskip("fcntl")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]


def start(function):
    if child := os.fork():
        return child
    try:
        torch.set_num_threads(1)  # the parent's pool of threads did not come along
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_second_store_in_the_process_is_refused_until_the_first_is_done(tmp_path):
    with Store(tmp_path).locked():
        for _ in range(2):  # a refusal must not loosen the lock
            with pytest.raises(CheckpointError, match="in use by another run"), Store(tmp_path).locked():
                pass
    with Store(tmp_path).locked():
        pass


def test_the_plain_flock_of_release_0_1_counts_both_ways(tmp_path):
    with (tmp_path / ".lock").open("w") as file:
        with Store(tmp_path).locked(), pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        print("process 7 on elsewhere", file=file, flush=True)
        with pytest.raises(CheckpointError, match="process 7 on elsewhere"), Store(tmp_path).locked():
            pass


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP])
def test_a_file_system_without_locks_costs_a_warning(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.warns(TruefitWarning, match="has no locks"), Store(tmp_path).locked():
        pass


def test_the_lock_dies_with_its_process_though_a_worker_lives_on(tmp_path):
    (ready, say_ready), (released, release) = os.pipe(), os.pipe()

    def worker():
        os.write(say_ready, b"1")
        os.read(released, 1)

    def run():
        os.close(release)
        with Store(tmp_path).locked():
            files_in(tmp_path)  # opens and closes the lock's file, as a backup would
            start(worker)
            os.read(released, 1)

    holder = start(run)
    os.close(say_ready)
    try:
        assert os.read(ready, 1)
        with pytest.raises(CheckpointError, match=f"process {holder} "), Store(tmp_path).locked():
            pass
        os.kill(holder, signal.SIGKILL)
        assert exit_code(holder) == -signal.SIGKILL
        with Store(tmp_path).locked():
            pass
    finally:
        for descriptor in (ready, released, release):  # which ends the worker
            os.close(descriptor)


def die_before_change(number):
    """Kills this process just before that rename or removal."""
    changes = itertools.count()

    def hook(event, _):
        if event in ("os.rename", "os.rmdir") and next(changes) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


@pytest.mark.parametrize("step", [1, 2], ids=["same step", "next step"])
def test_a_kill_at_any_stage_of_a_save_leaves_the_old_or_the_new(tmp_path, step):
    _, _, weights = saved_run(tmp_path / "start", [1], model=frozen_base())
    new, outcomes = contents_of(frozen_base(1), is_new=True), []
    for number in itertools.count():
        run_dir = shutil.copytree(tmp_path / "start", tmp_path / str(number))
        store = Store(run_dir, keep_last=1)
        code = exit_code(start(lambda: (die_before_change(number), store.save(step, new))))  # noqa: B023
        assert code in (0, -signal.SIGKILL)
        load_weights(before_cleanup := mlp(2), run_dir)
        with store.locked():
            outcomes.append("is_new" in store.latest().restore(contents_of(model := frozen_base(2))))
        for found in (before_cleanup, model):
            assert_same(found.state_dict(), frozen_base(1).state_dict() if outcomes[-1] else weights[1])
        assert {path.name for path in run_dir.iterdir()} == {".lock", "checkpoints", "frozen"}
        assert len(list(run_dir.glob("frozen/*"))) == len(steps_in(run_dir))
        if code == 0:
            break
    assert outcomes == sorted(outcomes) and set(outcomes) == {False, True}


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of resident memory from /proc")
def test_saving_and_restoring_make_no_second_copy(tmp_path):
    def resident(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    def run():
        model = nn.Module()
        model.weight = nn.Parameter(torch.ones(4000, 4000).T)  # 64 MB, and not contiguous
        model.base = nn.Parameter(torch.ones(4000, 4000), requires_grad=False)
        contents = contents_of(model, torch.optim.SGD([model.weight]))
        contents.optimizer.state[model.weight]["momentum_buffer"] = torch.ones(4000, 4000)
        # The garbage of earlier tests came along with the fork. It must neither count as the peak nor make room.
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        Store(tmp_path).save(1, contents)
        model.base.data[0] = 0
        Store(tmp_path).latest().restore(contents)
        assert resident("VmHWM") - before < 40e6

    assert exit_code(start(run)) == 0
