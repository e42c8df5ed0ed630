"""The Engine and the Reference add registered terms once. The right answer writes the penalty out by hand."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.adapters.toys import shake
from tests.support import (
    assert_same_state,
    fit,
    make_task,
    mlp,
    plain_loop,
    points,
    sequences,
    tagger,
    token_loss,
    traces_of,
)
from truefit import AdapterError, Plan, Trainer, TruefitWarning, adapters, verify
from truefit.adapters import AccessMixin, Bottleneck, ResidualAddAdapterStrategy

PLANS = [Plan(), Plan(recompute=True), Plan(micro_batch=3), Plan(micro_batch=3, recompute=True)]


def root_of_mean(output, target):
    return F.cross_entropy(output, target).sqrt()


def total_and_count(model, batch):
    return token_loss(model(batch[0]), batch[1], reduction="sum"), (batch[1] >= 0).sum()


def penalised(model, after, strength=0.3):
    adapters.add(model, "a", Bottleneck(2, after, strategy=ResidualAddAdapterStrategy(l2_lambda=strength)))
    return shake(model)


def by_hand(task):
    """The same task, with the strategy's term off and the step computing it."""
    model = copy.deepcopy(task.model)

    def step(model, batch):
        changes, hooks = [], []
        for module in model.modules():
            if isinstance(module, adapters.LinearAdapter):
                module.adapter_strategy.l2_lambda = 0
                hooks.append(module.register_forward_hook(lambda _, __, change: changes.append(change)))
        loss = task.loss(model(batch[0]), batch[1]) if task.loss else torch.div(*task.step(model, batch))
        for hook in hooks:
            hook.remove()
        return loss + sum(0.3 * change.square().sum() / len(change) for change in changes)

    return make_task(model, task.train_data, step=step)


def assert_trains_like(task, written_out, plan):
    model, losses = plain_loop(written_out)
    torch.testing.assert_close(fit(task, plan).losses, losses, rtol=1e-9, atol=1e-9)
    assert_same_state(task.model, model, 1e-9)
    assert AccessMixin.get_module_registry(task.model) == {}


TASKS = {
    "mean": lambda: make_task(penalised(mlp(), r"1|2\.0"), val_data=points(4)),
    "two passes": lambda: make_task(penalised(mlp(), r"1|2\.0"), loss=root_of_mean),
    "tokens": lambda: make_task(penalised(tagger(), r"1"), sequences([0, 0, 0, 5, 1, 6, 2, 3]), loss=token_loss),
    "count": lambda: make_task(penalised(tagger(), r"1"), sequences([0, 0, 0, 5, 1, 6, 2, 3]), step=total_and_count),
}


@pytest.mark.parametrize("plan", PLANS, ids=str)
@pytest.mark.parametrize("name", TASKS)
def test_the_l2_term_counts_once(name, plan):
    task = TASKS[name]()
    written_out = by_hand(task)
    task.model(task.train_data[0][0][None])  # a term left over from before is no part of any update
    assert_trains_like(task, written_out, plan)


@pytest.mark.parametrize("loss", [token_loss, lambda *pair: token_loss(*pair).sqrt()])
@pytest.mark.parametrize("plan", [Plan(), Plan(micro_batch=3)], ids=str)
def test_a_batch_with_no_target_is_still_skipped(plan, loss):
    task = make_task(penalised(tagger(), r"1"), sequences([1, 2, 3, 4, 5, 6, 1, 0, 0, 0, 0]), loss=loss)
    with pytest.warns(TruefitWarning, match="no target"):
        assert_trains_like(task, by_hand(task), plan)


class Registers(nn.Module, AccessMixin):
    def __init__(self, term):
        super().__init__()
        self.layers, self.term = mlp(), term

    def forward(self, x):
        self.register_accessible_tensor("adapter_loss", self.term(self, output := self.layers(x)))
        return output


@pytest.mark.parametrize("loss", [F.cross_entropy, root_of_mean])
@pytest.mark.parametrize(
    "term",
    [
        lambda model, output: output.square().sum() / 50,
        lambda model, output: output.square().sum() / len(output),
        lambda model, output: output.square().mean().sqrt(),
        lambda model, output: model.layers[0].weight.square().sum(),
    ],
)
def test_a_term_of_the_users_own_is_split_exactly(term, loss):
    def step(model, batch):
        return loss(output := model.layers(batch[0]), batch[1]) + term(model, output)

    task = make_task(Registers(term), loss=loss)
    assert_trains_like(task, make_task(task.model, step=step), Plan(micro_batch=3))


def test_verify_sees_the_term_on_both_sides_and_leaves_none():
    task = TASKS["two passes"]()
    before = traces_of(task.model)
    assert verify(task, Plan(micro_batch=3, recompute=True), steps=1).ok
    assert not AccessMixin.is_access_enabled(task.model)
    assert traces_of(task.model) == before and AccessMixin.get_module_registry(task.model) == {}


def test_validation_adds_no_term_and_an_error_leaves_none():
    task = make_task(Registers(lambda model, output: output.exp().mean()), val_data=points(4))
    x, y = map(torch.stack, zip(*task.val_data, strict=True))
    metrics = Trainer(progress=False, device="cpu").evaluate(task, Plan())
    assert metrics["loss"] == pytest.approx(F.cross_entropy(task.model.layers(x), y).item())
    assert AccessMixin.get_module_registry(task.model) == {}
    with pytest.raises(ZeroDivisionError):
        fit(make_task(task.model, loss=lambda output, target: 1 / 0), Plan())
    assert AccessMixin.get_module_registry(task.model) == {}
    with pytest.raises(AdapterError, match="no scalar"):
        fit(make_task(Registers(lambda model, output: output)), Plan())
