"""What cannot be accumulated takes a slower way, and what saves nothing is refused before a weight changes."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.engine.test_split_losses import OTHER_LOSSES
from tests.support import assert_same_state, assert_trains_like_plain_loop, fit, make_task, mlp, points
from truefit import Plan, PlanError, TruefitWarning


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.function = nn.Linear(4, 8).double(), nn.Linear(8, 3).double(), function

    def forward(self, inputs):
        return self.last(self.function(self.first(inputs)).tanh())


MIXERS = {
    "centring": lambda h: h - h.mean(0),
    "faint centring": lambda h: h - 1e-6 * h.mean(0),
    "detached scale": lambda h: h / h.detach().abs().max(),
    "attention over rows": lambda h: (h @ h.T).softmax(1) @ h,
    "the row before": lambda h: h + h.roll(1, 0),
    "the first row": lambda h: h + h[0],
    "the number of rows": lambda h: h * len(h),
    "the place of a row": lambda h: h + torch.arange(len(h))[:, None],
    "a shuffle": lambda h: h + h[torch.randperm(len(h))],
    "through NumPy": lambda h: h * float(h.detach().numpy().std()),
    "the gradient alone": lambda h: h + h.flip(0) - h.flip(0).detach(),
    "functional BatchNorm": lambda h: F.batch_norm(h, None, None, training=True),
}


def assert_refused(task, plan, match):
    before = copy.deepcopy(task.model)
    with pytest.raises(PlanError, match=match):
        fit(task, plan)
    assert_same_state(task.model, before)


def assert_takes_split_calls(task, plan, cause="", **options):
    run = assert_trains_like_plain_loop(task, plan, **options)
    assert re.match(f"split calls, since .*{cause}", run.way), run.way


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("name", MIXERS)
def test_a_model_that_mixes_rows_by_its_own_code(name, size):
    assert_takes_split_calls(make_task(Between(MIXERS[name])), Plan(micro_batch=size))


@pytest.mark.parametrize("loss", [F.cross_entropy, OTHER_LOSSES["dice"]])
@pytest.mark.parametrize("recompute", [False, True])
def test_float64_is_checked_as_float64(loss, recompute):
    task = make_task(Between(lambda h: h * (1 + 1e-6 * len(h))), loss=loss)
    assert_takes_split_calls(task, Plan(micro_batch=2, recompute=recompute))


def test_batch_norm_is_named():
    assert_refused(make_task(mlp(norm=True)), Plan(micro_batch=2), r"BatchNorm in '1\.1'.*recompute=True")


def test_batch_norm_in_eval_mode_is_split():
    model = mlp(norm=True)
    model[1][1].eval(), model[2][1].eval()
    assert_trains_like_plain_loop(make_task(model), Plan(micro_batch=2))


@pytest.mark.parametrize("name", OTHER_LOSSES)
def test_a_step_that_is_no_sum_of_reductions(name):
    task = make_task(step=lambda model, batch: OTHER_LOSSES[name](model(batch[0]), batch[1]))
    assert_trains_like_plain_loop(task, Plan(micro_batch=4))


def test_mixing_that_starts_late():
    model = Between(lambda h: h - h.mean(0) if h.abs().max() > 100 else h)
    data = points(8) + [(1000 * x, y) for x, y in points(4)]
    assert_takes_split_calls(make_task(model, data, batch_size=4), Plan(micro_batch=2), "into Python", epochs=1)


def test_a_tensor_without_the_rows_first():
    def collate(samples):
        inputs, labels = torch.utils.data.default_collate(samples)
        return {"y": labels, "x": inputs.T}

    task = make_task(collate=collate, step=lambda model, batch: F.cross_entropy(model(batch["x"].T), batch["y"]))
    assert_takes_split_calls(task, Plan(micro_batch=2), r"batch\['x'\] has shape \(4, 7\)")


def test_exact_false_splits_with_a_warning():
    task = make_task(mlp(norm=True), points(8), batch_size=8)
    expected = copy.deepcopy(task.model)
    inputs, labels = torch.utils.data.default_collate(task.train_data)
    loss = F.cross_entropy(torch.cat([expected(micro_batch) for micro_batch in inputs.split(4)]), labels)
    with pytest.warns(TruefitWarning, match="exact=False"):
        run = fit(task, Plan(micro_batch=4, exact=False))
    assert run.losses == pytest.approx([loss.item()], rel=1e-12)


def test_an_exception_from_the_users_code_arrives_as_it_is():
    def step(model, batch):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        fit(make_task(step=step), Plan(micro_batch=2))
