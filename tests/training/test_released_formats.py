"""A run folder of each released format must go on opening. The samples are never regenerated."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.optim.lr_scheduler import StepLR

from tests.support import assert_same_state, fit, make_task, mlp, plain_loop, points
from truefit import EarlyStopping, Plan, WeightAverage, load_weights
from truefit.memory import gauge


def task():
    model = mlp()
    model[0].requires_grad_(False)
    return make_task(
        model, points(), points(), batch_size=4, optimizer=torch.optim.AdamW, scheduler=lambda o: StepLR(o, 3)
    )


def train(run_dir, steps):
    callbacks = [EarlyStopping(), WeightAverage(0.0)]
    return fit(task(), Plan(micro_batch=3), max_steps=steps, run_dir=run_dir, callbacks=callbacks)


def test_a_run_of_format_1_goes_on(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(gauge, "used", lambda _: 300_000_000)  # a process that has grown since would plan again
    run_dir = shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "run")
    assert load_weights(mlp(), run_dir, "best") == 2
    model, losses = plain_loop(task(), 2)
    run = train(run_dir, 6)
    assert "Resuming from step 2" in capsys.readouterr().err
    assert "the one that this run was using" in (run_dir / "journal.jsonl").read_text()
    assert run.losses == pytest.approx(losses, rel=1e-9)
    assert_same_state(run.model, model, 1e-9)
