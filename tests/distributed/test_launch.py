"""Workers of our own, and those of torchrun: starting them, and how they end."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from tests.distributed.layouts import REPLICAS, SHARDS, STAGES
from tests.support import assert_same_state, fit, make_task, mlp, plain_loop, points
from truefit import Callback, ConfigError, Plan, PlanError, Trainer, WorkerError, find_plan, verify
from truefit.cli.inputs import load_task

pytestmark = [pytest.mark.slow, pytest.mark.posix]  # real processes

ROOT = Path(__file__).parents[2]
SCRIPT = """
import os, sys, torch, truefit
from tests.support import *

class Announce(truefit.Callback):
    def on_update(self, run):
        print("step", run.steps, flush=True)

task = make_task(data=points(15), loss=lambda output, target: F.cross_entropy(output, target))
expected, _ = plain_loop(task, 2)
trainer = truefit.Trainer(max_epochs=int(sys.argv[1]), run_dir=sys.argv[2], callbacks=[Announce()], device="cpu")
trainer.fit(task, truefit.Plan(layers_per_stage=(1, 1), micro_batch=3))
assert_same_state(task.model, expected, 1e-10)
"""


@pytest.fixture(autouse=True)
def leaves_nothing(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("TMPDIR", str(scratch))
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before
    assert not list(scratch.glob("truefit-*"))


def start(tmp_path, epochs, *launcher):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, *launcher, script, str(epochs), tmp_path / "run"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_the_users_own_model_and_callbacks_have_the_results(capsys):
    class Recorder(Callback):
        def __init__(self, steps):
            self.steps = steps

        def on_update(self, run):
            self.steps.append(run.steps)
            self.model, self.lock = run.model, threading.Lock()
            self.listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}
            print("update")
            warnings.warn("from a worker", UserWarning, stacklevel=1)

    task, steps = make_task(mlp(norm=True), points(12), points(5)), []
    task.model[0].bias.register_hook(lambda gradient: gradient * 0)
    (twin := make_task(mlp(norm=True), points(12))).model[0].bias.requires_grad = False
    expected, losses = plain_loop(twin)
    with pytest.warns(UserWarning, match="from a worker"):
        run = fit(task, Plan(replicas=2, shard=True), callbacks=[recorder := Recorder(steps)], progress=True)
    assert_same_state(task.model, expected, 1e-10)
    assert run.losses == pytest.approx(losses, rel=1e-10)
    assert (steps, recorder.model, run.model) == ([1, 2], task.model, task.model)
    assert recorder.listening in ({"127.0.0.1"}, {"::1"})
    output = capsys.readouterr()
    assert output.out == "update\nupdate\n"
    assert output.err.count("Plan: 2 sharded replicas") == 1


def test_find_plan_and_verify_leave_the_model_alone():
    task = make_task(data=points(14))
    plan = find_plan(task, devices=2)
    assert plan.processes == 2
    assert (report := verify(task, plan)), report
    assert_same_state(task.model, mlp())


def test_the_command_keeps_a_files_globals_and_returns_parameters_outside_the_model(tmp_path):
    (file := tmp_path / "my-train.py").write_text(
        "from tests.support import *\n"
        "model, scale = mlp(), torch.ones(3, dtype=torch.float64, requires_grad=True)\n"
        "def loss(output, target):\n"
        "    return F.cross_entropy(output * scale, target) + sum(p.square().sum() for p in model.parameters())\n"
        "task = make_task(model, loss=loss, optimizer=lambda parameters: sgd([*parameters, scale]))\n"
    )
    results = []
    for plan in (Plan(), REPLICAS):
        run = fit(task := load_task(f"{file}:task"), plan)
        results.append((task.model.state_dict(), run.optimizer.param_groups[0]["params"][-1]))
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-10)


class Broken(Exception):
    def __init__(self, row, *, why):
        super().__init__(f"row {row}: {why}")
        self.row = row


def failing_task(failure):
    """It fails on rank 1 in the third update."""
    task, steps = make_task(data=points(21)), []

    class Steps(Callback):
        every_rank = True

        def on_update(self, run):
            steps.append(run.steps)

    def hook(*_):
        if len(steps) == 2 and dist.get_rank() == 1:
            failure()

    task.model[2][0].register_forward_hook(hook)
    return task, [Steps()]


def test_the_users_own_exception_comes_back_with_the_weights_so_far():
    def fail():
        raise Broken(7, why="bad")

    task, callbacks = failing_task(fail)
    with pytest.raises(Broken, match="row 7: bad") as caught:
        fit(task, STAGES, callbacks=callbacks)
    assert caught.value.row == 7
    assert "On rank 1" in caught.value.__notes__[0]
    assert 'raise Broken(7, why="bad")' in caught.value.__notes__[0]
    assert_same_state(task.model, plain_loop(make_task(data=points(21)[:14]))[0], 1e-10)


def test_a_worker_that_dies_is_named():
    task, callbacks = failing_task(lambda: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(WorkerError, match="Rank 1 was killed by SIGKILL"):
        fit(task, SHARDS, callbacks=callbacks)
    assert_same_state(task.model, mlp())


def test_a_worker_that_hangs_is_named_after_the_time_out():
    task, callbacks = failing_task(lambda: time.sleep(600))
    with pytest.raises(WorkerError, match="Rank 1 hung: it gave no answer in 8 s"):
        fit(task, REPLICAS, callbacks=callbacks, worker_timeout=8)


def test_what_cannot_be_launched_is_refused_at_once():
    lock = threading.Lock()
    with pytest.raises(ConfigError, match="cannot be sent to the worker processes"):
        fit(make_task(step=lambda model, batch: lock and model(batch[0]).sum()), REPLICAS)
    with pytest.raises(PlanError, match="needs 4 devices, and the Trainer has devices=2"):
        Trainer(devices=2).fit(make_task(), Plan(replicas=4))
    task = make_task()
    task.model[2][0].weight = torch.nn.Parameter(task.model[1][0].weight.data)
    with pytest.raises(PlanError, match="two parameters in one memory"):
        fit(task, REPLICAS)


def test_killing_the_launcher_ends_its_workers(tmp_path):
    with start(tmp_path, 10**6) as launcher:
        assert launcher.stdout.readline() == "step 1\n"
        workers = psutil.Process(launcher.pid).children()
        launcher.kill()
    assert len(workers) == 2
    deadline = time.monotonic() + 30
    while (alive := [w for w in workers if w.is_running() and _status(w) != "zombie"]) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not alive


def _status(process):
    try:
        return process.status()
    except psutil.NoSuchProcess:
        return "zombie"


def test_a_script_with_no_main_guard_saves_on_sigterm(tmp_path):
    with start(tmp_path, 10**6) as launcher:
        assert launcher.stdout.readline() == "step 1\n"
        launcher.terminate()
        errors = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 128 + signal.SIGTERM, errors
    (saved,) = (tmp_path / "run" / "checkpoints").glob("step-*")
    assert errors.count(f"Saved step {saved.name.removeprefix('step-')}.") == 1


def test_under_torchrun(tmp_path):
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    with start(tmp_path, 2, "-m", "torch.distributed.run", *options) as launcher:
        output, errors = launcher.communicate(timeout=120)
    assert launcher.returncode == 0, errors
    assert output.splitlines() == [f"step {step}" for step in range(1, 7)]
