"""What a step returns or logs beside its loss has the value of the whole batch, under every plan."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch.utils.data import DataLoader, default_collate

from tests.lightning_modules.modules import Lit
from tests.support import assert_same_state, fit, make_task, mlp, points
from truefit import Callback, Plan, TruefitWarning, verify

PLANS = [Plan(), Plan(micro_batch=5), Plan(micro_batch=5, recompute=True)]
DATA = points(64)


class Kept(Callback):
    def __init__(self):
        self.logs = []

    def on_update(self, run):
        self.logs.append({name: value for name, value in run.logs.items() if name != "seconds"})
        assert run.logs["seconds"] > 0


def terms(logits, y):
    penalty = logits.square().mean()
    accuracy = (logits.argmax(1) == y).double().mean()
    return {"loss": F.cross_entropy(logits, y, ignore_index=0) + penalty, "penalty": penalty, "accuracy": accuracy}


def step(model, batch):
    return terms(model(batch[0]), batch[1])


def with_a_maximum(model, batch):
    logits = model(batch[0])
    return terms(logits, batch[1]) | {"largest": logits.max()}


def by_hand(model, step):
    model, logs = copy.deepcopy(model), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in (default_collate(DATA[:32]), default_collate(DATA[32:])):
        optimizer.zero_grad()
        found = step(model, batch)
        found.pop("loss").backward()
        norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
        logs.append({name: pytest.approx(value.item()) for name, value in (found | {"grad_norm": norm}).items()})
        optimizer.step()
    return model, logs


@pytest.mark.parametrize("plan", PLANS, ids=str)
@pytest.mark.parametrize("step", [step, with_a_maximum])
def test_a_step_returns_named_terms(plan, step):
    task, kept = make_task(mlp(), DATA, DATA, step=step, batch_size=32), Kept()
    model, logs = by_hand(task.model, step)
    assert verify(task, plan).ok
    run = fit(task, plan, callbacks=[kept])
    assert kept.logs == logs
    assert_same_state(task.model, model, 1e-9)
    assert run.metrics["loss"] == pytest.approx(step(model, default_collate(DATA))["loss"].item())


class Logging(Lit):
    def __init__(self, *, in_forward=False):
        super().__init__()
        self.in_forward, self.f1 = in_forward, torchmetrics.F1Score("multiclass", num_classes=3, average="macro")

    def forward(self, inputs):
        logits = self.net(inputs)
        if self.in_forward and self.training:
            self.log("largest", logits.max())
        return logits

    def training_step(self, batch):
        found = terms(logits := self(batch[0]), batch[1])
        self.f1(logits, batch[1])
        self.log("f1", self.f1)
        self.log_dict({"penalty": found["penalty"], "accuracy": found["accuracy"]})
        return found["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return DataLoader(DATA, batch_size=32)


def as_logging_does(in_forward):
    def step(model, batch):
        logits = model(batch[0])
        f1 = torchmetrics.functional.f1_score(logits, batch[1], "multiclass", num_classes=3, average="macro")
        return terms(logits, batch[1]) | {"f1": f1} | ({"largest": logits.max()} if in_forward else {})

    return step


@pytest.mark.parametrize("plan", PLANS, ids=str)
@pytest.mark.parametrize("in_forward", [False, True])
def test_what_a_lightning_module_logs_is_kept(plan, in_forward):
    module, kept = Logging(in_forward=in_forward), Kept()
    model, logs = by_hand(module.net, as_logging_does(in_forward))
    run = fit(module, plan, callbacks=[kept])
    assert not plan.micro_batch or run.way.startswith("split calls" if in_forward else "gradient accumulation")
    assert kept.logs == logs
    assert_same_state(module.net, model, 1e-9)


@pytest.mark.parametrize("plan", [Plan(replicas=2), Plan(layers_per_stage=(1, 1), micro_batch=8)], ids=str)
def test_named_terms_on_several_ranks(plan, on_ranks):
    def job():
        found = []
        for own in (step, with_a_maximum):
            task, kept = make_task(mlp(), DATA, step=own, batch_size=32), Kept()
            kept.every_rank = True
            with warnings.catch_warnings(record=True, action="always") as caught:
                fit(task, plan, callbacks=[kept])
            found.append((kept.logs, [str(w.message) for w in caught if w.category is TruefitWarning]))
        return found

    (logs, silent), (left, warned) = on_ranks(plan, job)[-1]
    expected = by_hand(mlp(), step)[1]
    assert logs == expected and not silent
    assert left == [{"grad_norm": each["grad_norm"]} for each in expected]
    assert "logs (accuracy, largest, penalty) are left out" in warned[0]
