import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import StepLR

from tests.support import make_task, mlp, points, sequences, tagger, token_loss, traces_of
from truefit import Plan, TruefitWarning, verify
from truefit.core.state import Buffers
from truefit.engine.gradients import Gradients
from truefit.memory import gauge
from truefit.training.task_engine import TaskEngine


def float_task(**options):
    model = mlp(dropout=0.2, dtype=torch.float32, norm=options.pop("norm", False))
    options = {"optimizer": torch.optim.AdamW, "scheduler": lambda opt: StepLR(opt, 1), "clip_norm": 0.2} | options
    return make_task(model, points(dtype=torch.float32), **options)


@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
@pytest.mark.parametrize("options", [{}, {"micro_batch": 2}, {"recompute": True}, {"micro_batch": 1, "recompute": 1}])
def test_exact_plans_pass_and_leave_no_trace(options, precision):
    task = float_task()
    task.model.eval()
    task.model[0].weight.grad = torch.ones(8, 4)
    before = traces_of(task.model)
    report = verify(task, Plan(precision=precision, **options))
    assert report.ok, report
    assert {(c.step, c.kind) for c in report.comparisons} == {
        (step, kind) for step in (1, 2, 3) for kind in ("loss", "gradient", "weight")
    }
    assert "Dropout" not in str(report)
    assert traces_of(task.model) == before


def test_an_optimizer_of_the_users_own_is_not_stepped():
    task = float_task(scheduler=None)
    optimizer = torch.optim.Adam(task.model.parameters())
    task.optimizer = lambda _: optimizer
    assert verify(task, Plan(micro_batch=2)).ok
    assert not optimizer.state


def test_no_trace_after_an_error():
    def loss(output, target):
        if len(target) == 3:
            raise KeyError("the second batch")
        return F.cross_entropy(output, target)

    task = float_task(loss=loss, norm=True)
    before = traces_of(task.model)
    with pytest.raises(KeyError):
        verify(task, Plan(recompute=True))
    assert traces_of(task.model) == before


def test_a_refused_plan_is_not_ok():
    report = verify(float_task(norm=True), Plan(micro_batch=2))
    assert not report.ok
    assert "BatchNorm" in str(report)


def test_an_inexact_split_is_a_mismatch():
    with pytest.warns(TruefitWarning, match="exact=False"):
        report = verify(float_task(norm=True), Plan(micro_batch=4, exact=False))
    assert not report.ok
    assert "the gradient of '0.weight' at step 1" in str(report)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["ok"] is False


def after(monkeypatch, owner, name, fault):
    original = getattr(owner, name)

    def faulty(self, *args, **kwargs):
        result = original(self, *args, **kwargs)
        fault(self)
        return result

    monkeypatch.setattr(owner, name, faulty)


FAULTS = {
    "a gradient off by 0.1%": (
        TaskEngine,
        "backward",
        lambda e: e.task.model[3].weight.grad.mul_(1.001),
        "of '3.weight'",
    ),
    "a lost gradient": (TaskEngine, "backward", lambda e: setattr(e.task.model[0].bias, "grad", None), "of '0.bias'"),
    "a buffer updated twice": (
        TaskEngine,
        "backward",
        lambda e: e.task.model[1][1].num_batches_tracked.add_(1),
        "buffer",
    ),
    "a second scheduler step": (
        TaskEngine,
        "apply",
        lambda e: e.schedule.scheduler.step(),
        "weight '0.weight' at step 2",
    ),
    "a second clipping": (Gradients, "clip", lambda g: g.multiply(0.5), "weight '0.weight' at step 1"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found(name, monkeypatch):
    *fault, text = FAULTS[name]
    task = float_task(norm=True, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1))
    assert verify(task, Plan(recompute=True)).ok
    after(monkeypatch, *fault)
    report = verify(task, Plan(recompute=True))
    assert not report.ok
    assert text in str(report)


def test_recomputation_that_spoils_buffers_is_found(monkeypatch):
    monkeypatch.setattr(Buffers, "lent", lambda self: torch.enable_grad())
    assert "the buffer '1.1.running_mean'" in str(verify(float_task(norm=True), Plan(recompute=True)))


def test_a_batch_with_no_target_is_passed_over():
    report = verify(make_task(tagger(), sequences([0, 0, 3, 1]), loss=token_loss, batch_size=2), Plan(micro_batch=1))
    assert report.ok
    assert "no target" in str(report)


def test_fewer_rows_when_the_plain_batch_does_not_fit():
    class Wide(nn.Linear):
        def forward(self, inputs):
            rows.append(len(inputs))
            return super().forward(inputs)[:, :, None].expand(-1, -1, 400_000).sin().mean(2)

    rows = []
    task = make_task(Wide(4, 3).double(), points(400), batch_size=400)
    verify(make_task(), Plan(), memory="100GB")
    report = verify(task, Plan(micro_batch=50), steps=1, memory=gauge.used(torch.device("cpu")) + 250e6)
    assert report.ok, report
    assert f"{max(rows)} of its 400 rows" in str(report)
    assert 2 <= max(rows) < 26


@pytest.mark.parametrize("plan", [Plan(recompute=True), Plan(micro_batch=2)])
def test_float64_is_compared_as_float64(plan):
    assert max(comparison.tolerance for comparison in verify(make_task(), plan).comparisons) <= 1e-9


def test_a_long_sum_of_like_terms_is_not_taken_for_mixing():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()) for _ in range(5)]
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3)
    )
    data = [(torch.randn(3, 96, 96), row % 3) for row in range(7)]
    report = verify(make_task(model, data), Plan(micro_batch=5), steps=1)
    assert report.ok, report
