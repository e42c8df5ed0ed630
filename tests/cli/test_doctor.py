"""Each check of `truefit doctor` passes here, and fails once the fault that it looks for is planted."""

import json
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from truefit import Plan, Trainer
from truefit.checkpoint.store import Store
from truefit.cli import doctor
from truefit.core import randomness
from truefit.offload.storage import Storage
from truefit.recipes.doctor import checks, report

CPU = torch.device("cpu")

WITH_TORCH_ALONE = """
import runpy, sys
sys.modules.update(dict.fromkeys(["pydantic", "yaml", "transformers", "PIL", "tensorboard", "platformdirs"]))
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and sys.exit(event))
runpy.run_module("truefit", run_name="__main__")
"""


@pytest.mark.slow
def test_all_pass_offline_with_no_extra_and_no_pydantic():
    command = [sys.executable, "-c", WITH_TORCH_ALONE, "doctor", "--device", "cpu", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(done.stdout)
    assert (found["ok"], found["device"], found["torch"]) == (True, "cpu", torch.__version__)
    assert found["free_memory"] > 0
    names = ["splitting", "checkpointing", "offloading", "bf16", "fp16", "budget", "out of memory", "resuming"]
    assert [(check["check"], check["result"]) for check in found["checks"]] == [(name, "ok") for name in names]


def test_a_failure_is_a_row_of_the_table_and_the_rest_still_run(monkeypatch, capsys):
    def broken(device):
        raise RuntimeError("no kernel | for\nthis")

    monkeypatch.setattr(report, "CHECKS", {"broken": broken, "checkpointing": checks.checkpointing})
    assert doctor.run(["--device", "cpu"]) == 1
    lines = capsys.readouterr().out.splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "|" in line]
    assert [row[:2] for row in rows[2:]] == [["broken", "FAILED"], ["checkpointing", "ok"]]
    assert rows[2][3:] == ["RuntimeError: no kernel / for this"]
    assert doctor.run(["--device", "cpu", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert found["ok"] is False
    assert "in broken" in found["checks"][0]["traceback"]


def fit_with(monkeypatch, change):
    """`change(trainer, plan)` returns the plan that is really run."""
    fit = Trainer.fit
    monkeypatch.setattr(Trainer, "fit", lambda trainer, task, plan: fit(trainer, task, change(trainer, plan)))


def gradients_off_by(share):
    def plant(monkeypatch):
        def change(trainer, plan):
            class Fault:
                def on_start(self, run):
                    run.optimizer.register_step_pre_hook(scale)

            trainer.callbacks.append(Fault())
            return plan

        def scale(optimizer, *_):
            for parameter in optimizer.param_groups[0]["params"]:
                parameter.grad *= 1 + share

        fit_with(monkeypatch, change)

    return plant


def plan_ignored(monkeypatch):
    fit_with(monkeypatch, lambda trainer, plan: Plan())


def precision_ignored(monkeypatch):
    fit_with(monkeypatch, lambda trainer, plan: replace(plan, precision=None))


def budget_ignored(monkeypatch):
    fit_with(monkeypatch, lambda trainer, plan: setattr(trainer, "memory", None) or Plan())


def generators_not_put_back(monkeypatch):
    monkeypatch.setattr(randomness.RandomState, "restore", lambda state: None)


def writes_lost(monkeypatch):
    write = Storage.write
    monkeypatch.setattr(Storage, "write", lambda self, *what: self.writes < 3 and write(self, *what))


def error_not_recognised(monkeypatch):
    monkeypatch.setattr("truefit.planner.replanning.is_out_of_memory", lambda error: False)


def checkpoint_not_found(monkeypatch):
    monkeypatch.setattr(Store, "latest", lambda store: None)


@pytest.mark.parametrize(
    ("check", "plant", "detail"),
    [
        ("splitting", gradients_off_by(0.001), "off the plain loop"),
        ("splitting", plan_ignored, "expected gradient accumulation"),
        ("checkpointing", gradients_off_by(0.001), "off the plain loop"),
        ("checkpointing", gradients_off_by(float("nan")), ""),
        ("checkpointing", generators_not_put_back, ""),
        ("offloading", plan_ignored, "stayed in memory"),
        ("offloading", writes_lost, "off the plain loop"),
        ("bf16", gradients_off_by(0.1), "off the plain loop"),
        ("bf16", precision_ignored, "it ran in float32"),
        ("fp16", gradients_off_by(0.03), "off the plain loop"),
        ("out of memory", error_not_recognised, "memory"),
        ("out of memory", gradients_off_by(0.001), "off the plain loop"),
        ("resuming", checkpoint_not_found, "off the plain loop"),
        ("resuming", generators_not_put_back, "off the plain loop"),
        pytest.param("budget", budget_ignored, "peak", marks=pytest.mark.slow),
    ],
)
def test_a_planted_fault_fails_its_check(monkeypatch, check, plant, detail):
    plant(monkeypatch)
    outcome = report.examine(check, CPU)
    assert outcome.result == "failed"
    assert detail in outcome.detail


def test_a_precision_that_the_device_lacks_is_skipped(monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_: nullcontext())  # which is what torch makes of it, with a warning
    assert report.examine("bf16", CPU).result == "skipped"
