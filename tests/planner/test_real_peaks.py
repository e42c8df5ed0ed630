"""Real memory, each job in a fresh process: budgets that depend on values, on sparse gradients, or are exceeded."""

import json
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.planner.hungry import CPU, room_for
from tests.support import fit, make_task, mlp, plain_loop, points
from truefit import Callback, Engine, Plan
from truefit.memory import gauge

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs the kernel's peak")]


def own_loop(task, memory):
    optimizer = task.optimizer(task.model.parameters())
    engine, losses = Engine(task.model, task.step, optimizer=optimizer, memory=memory), []
    for batch in DataLoader(task.train_data, task.batch_size):
        losses.append(engine.backward(batch).item())
        engine.step()
    return engine.plan, losses


def trainer(task, memory, plan=None, **options):
    run = fit(task, plan, memory=memory, **options)
    return run.plan, run.losses


def measured(run, build, room, **options):
    budget, task = room_for(room), build()
    Path("/proc/self/clear_refs").write_text("5")
    with warnings.catch_warnings(record=True, action="always") as caught, gauge.PeakMeter(CPU) as meter:
        plan, losses = run(task, budget, **options)
    return {"spare": budget - meter.peak, "plan": plan.to_json(), "losses": losses} | {
        "said": [str(warning.message) for warning in caught]
    }


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(4, 8), nn.Linear(8, 3)

    def forward(self, inputs, lengths):
        mask, states = torch.arange(16) < lengths[:, None], inputs.new_zeros(len(inputs), 16, 8)
        states[mask] = (self.first(inputs[mask])[..., None] * inputs.new_ones(10_000)).sin().mean(2)
        return self.head(states.sum(1))


def late_long_rows():
    """Those of the last batch take 400 MB."""
    torch.manual_seed(0)
    rows = [(torch.randn(16, 4), 16 if row >= 64 else 1, row % 3) for row in range(96)]
    return make_task(Masked(), rows, step=lambda model, b: F.cross_entropy(model(*b[:2]), b[2]), batch_size=32)


def unseen(scale=1):
    """Each row takes 8 MB that is in no tensor."""

    def step(model, batch):
        held = b"x" * (8_000_000 * scale * len(batch[0]))
        assert held.count(b"y") == 0
        return F.cross_entropy(model(batch[0]), batch[1])

    return make_task(mlp(), points(128), step=step, batch_size=32)


def sparse_table():
    """It takes 256 MB."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.EmbeddingBag(1_000_000, 64, sparse=True), nn.Linear(64, 3))
    return make_task(model, [(torch.randint(1_000_000, (20,)), row % 3) for row in range(64)], batch_size=32)


class Hoard(Callback):
    def on_update(self, run):
        if run.steps == 1:
            self.held = b"x" * 200_000_000
            time.sleep(0.5)


JOBS = {
    "values": lambda: [measured(run, late_long_rows, 200e6) for run in (trainer, own_loop)],
    "sparse": lambda: [measured(trainer, sparse_table, 400e6, plan=plan) for plan in (None, Plan(micro_batch=8))],
    "unseen": lambda: [measured(run, unseen, 150e6) for run in (trainer, own_loop)],
    "hoard": lambda: [measured(trainer, lambda: unseen(0), 100e6, callbacks=[Hoard()])],
}


def results_of(job):
    command = [sys.executable, "-m", "tests.planner.test_real_peaks", job]
    output = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize(("job", "build"), [("values", late_long_rows), ("sparse", sparse_table)])
def test_the_budget_holds(job, build):
    _, losses = plain_loop(build())
    for result in results_of(job):
        assert (result["spare"] >= 0, result["said"]) == (True, [])
        assert result["losses"] == pytest.approx(losses, rel=1e-5)
        assert not Plan.from_json(result["plan"]).offload


def test_a_run_that_exceeds_its_budget_says_so_and_tightens_its_plan():
    for result in results_of("unseen"):
        assert "over the budget of" in result["said"][0]
        assert "Going on with micro-batches" in result["said"][-1]
        assert Plan.from_json(result["plan"]).micro_batch * 8e6 < 150e6
        assert result["losses"] == pytest.approx(plain_loop(unseen(0))[1], rel=1e-12)


def test_a_run_that_no_plan_can_help_says_so_once_and_goes_on():
    (result,) = results_of("hoard")
    (said,) = result["said"]
    assert "no plan can stay within it" in said
    assert result["losses"] == pytest.approx(plain_loop(unseen(0))[1], rel=1e-12)


if __name__ == "__main__":
    print(json.dumps(JOBS[sys.argv[1]]()))
