"""Layers whose `train` does more than set a flag."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

from tests.distributed.layouts import SHARDS
from tests.support import assert_same_state, fit, make_task, points, sgd, traces_of
from truefit import Callback, Plan, PlanError, Trainer, find_plan, verify


class Folding(nn.Linear):
    """As loralib's layer."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.a, self.b = nn.Parameter(torch.randn(2, inputs) / 3), nn.Parameter(torch.randn(outputs, 2) / 3)
        self.weight.requires_grad, self.merged = False, False

    def train(self, mode=True):
        super().train(mode)
        if mode == self.merged:
            self.add(self.b @ self.a * (-1 if mode else 1))
            self.merged = not mode
        return self

    def add(self, update):
        self.weight.data += update

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.a.T @ self.b.T)


class Rebinding(Folding):
    def add(self, update):
        self.weight.data = self.weight.data + update


class Caching(nn.Linear):
    """As LeViT's attention, which cannot be evaluated unless `train(False)` has been called."""

    def train(self, mode=True):
        self.table = None if mode else self.weight.detach().tanh()
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, self.weight.tanh() if self.training else self.table, self.bias)


LAYERS = pytest.mark.parametrize("layer", [Folding, Rebinding, Caching])


def build(layer):
    torch.manual_seed(0)
    model = nn.Sequential(layer(4, 8), nn.BatchNorm1d(8), nn.Tanh(), layer(8, 3)).double()
    model[1].eval()
    return make_task(model, points(96), points(32, seed=2), batch_size=32)


def plain(task, epochs=2, freeze_after=None):
    model, losses = task.model, []
    optimizer = sgd([p for p in model.parameters() if p.requires_grad])
    for _ in range(epochs):
        for start in range(0, 96, 32):
            x, y = default_collate(task.train_data[start : start + 32])
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            optimizer.step()
            losses.append(loss.item())
            if len(losses) == freeze_after:
                model[0].eval()
        x, y = default_collate(task.val_data)
        validation = F.cross_entropy(model.eval()(x), y).item()
        model.train()
        model[1].eval()
        if freeze_after:
            model[0].eval()
    return model, losses, validation


@LAYERS
@pytest.mark.parametrize(
    ("plan", "memory", "tolerance"),
    [(Plan(), None, 0), (Plan(), "100GB", 0), (Plan(micro_batch=4), None, 1e-12), (None, "100GB", 1e-12)],
)
def test_training_goes_on_after_validation_as_in_a_plain_loop(layer, plan, memory, tolerance):
    model, losses, validation = plain(build(layer))
    run = fit(build(layer), plan, memory=memory, max_epochs=2)
    assert run.losses == pytest.approx(losses, rel=1e-12)
    assert run.metrics["loss"] == pytest.approx(validation, rel=1e-12)
    assert_same_state(run.model, model, tolerance)
    assert [module.training for module in run.model] == [True, False, True, True]


@LAYERS
@pytest.mark.parametrize("evaluating", [False, True])
@pytest.mark.parametrize(
    "rehearse",
    [
        lambda task: find_plan(task, "100GB", device="cpu"),
        lambda task: verify(task, Plan(recompute=True), device="cpu"),
        lambda task: Trainer(device="cpu", progress=False).tuner.lr_find(task, num_training=20),
    ],
    ids=["find_plan", "verify", "lr_find"],
)
def test_a_rehearsal_leaves_every_bit(layer, evaluating, rehearse):
    task, x = build(layer), default_collate(points(32))[0]
    if evaluating:
        task.model.eval()
    before, output = traces_of(task.model), task.model(x)
    rehearse(task)
    assert traces_of(task.model) == before
    assert torch.equal(task.model(x), output)


def test_evaluate_unfolds_again():
    task = build(Folding)
    expected = copy.deepcopy(task.model).eval().train()
    Trainer(device="cpu").evaluate(task)
    assert not task.model[0].merged
    assert_same_state(task.model, expected)


def test_a_lazy_model_is_given_its_shapes_and_trains():
    task = build(Folding)
    task.model.append(nn.LazyLinear(3, dtype=torch.float64))
    task.val_data, before = None, copy.deepcopy(task.model[0])
    fit(task)
    assert torch.equal(task.model[0].weight, before.weight)
    assert not torch.equal(task.model[0].a, before.a)


class Freeze(Callback):
    def on_update(self, run):
        if run.steps == 1:
            run.model[0].eval()


def test_a_layer_that_a_callback_folded_is_resumed_folded_once(tmp_path):
    model, losses, _ = plain(build(Folding), freeze_after=1)
    fit(build(Folding), max_steps=2, run_dir=tmp_path, callbacks=[Freeze()])
    run = fit(build(Folding), max_epochs=2, run_dir=tmp_path, callbacks=[Freeze()])
    assert run.losses == pytest.approx(losses, rel=1e-12)
    assert_same_state(run.model, model, 1e-12)


def test_a_frozen_module_with_two_parents_stays_frozen():
    norm = nn.BatchNorm1d(4).double().eval()
    model = nn.Sequential(nn.Sequential(norm).eval(), nn.Sequential(nn.Linear(4, 4).double(), norm))
    fit(make_task(model, points(32), points(32), batch_size=32), max_epochs=2)
    assert (norm.training, norm.num_batches_tracked) == (False, 0)


@pytest.mark.parametrize("layer", [Folding, Rebinding])
@pytest.mark.slow
def test_replicas_fold_and_unfold(layer):
    model, losses, _ = plain(build(layer))
    run = fit(build(layer), Plan(replicas=2), max_epochs=2)
    assert run.losses == pytest.approx(losses, rel=1e-10)
    assert_same_state(run.model, model, 1e-10)


@pytest.mark.parametrize("layer", [Folding, Caching])
def test_shards_refuse_a_layer_that_computes_as_it_switches(on_ranks, layer):
    def train():
        with pytest.raises(PlanError, match="computes with weights"):
            fit(build(layer), SHARDS)

    on_ranks(SHARDS, train)
