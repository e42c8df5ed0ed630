"""With `chunked_loss` the logits do not exist unless they are read, and the update is a plain loop's either way."""

from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import truefit
from tests.engine.test_transformers import build, padded_task
from tests.support import (
    assert_same_state,
    assert_trains_like_plain_loop,
    fit,
    make_task,
    plain_loop,
    sequences,
    tagger,
    token_loss,
    traces_of,
)
from truefit import Plan, PlanError, verify
from truefit.core.torch_private import TorchDispatchMode, operator_name
from truefit.engine.head import chunks

WHOLE, PIECES = Plan(chunked_loss=True), Plan(chunked_loss=True, micro_batch=3)
CLASSES, TARGETS = 11, (6, 1, 0, 4, 2, 6, 3, 5, 1, 2)


@pytest.fixture(autouse=True)
def chunks_of_four(monkeypatch):
    monkeypatch.setattr(chunks, "_FEWEST_ON_A_CPU", 4)
    monkeypatch.setattr(chunks, "_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(chunks, "_CLASSES_AT_ONCE", 4)


class Projections(TorchDispatchMode):
    """Counts the products that make logits in the usual way."""

    def __init__(self, classes=CLASSES):
        super().__init__()
        self.classes, self.count = classes, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.count += operator_name(op) in ("mm", "addmm", "bmm") and result.shape[-1] == self.classes
        return result


def task_with(loss, **options):
    return make_task(tagger(CLASSES), sequences(TARGETS, vocabulary=CLASSES), loss=loss, **options)


def makes_logits(task, plan, classes=CLASSES):
    with Projections(classes) as projections:
        fit(task, plan)
    return projections.count > 0


NOT_READ = {
    "flattened": token_loss,
    "summed": lambda z, y: token_loss(z, y, reduction="sum"),
    "smoothed": lambda z, y: token_loss(z, y, label_smoothing=0.2),
    "another index": lambda z, y: token_loss(z, y.clamp(min=0), ignore_index=0),
    "transposed": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "permuted": lambda z, y: nn.CrossEntropyLoss()(z.permute(1, 2, 0), y.T),
    "shifted": lambda z, y: F.cross_entropy(z[..., 1:, :].contiguous().view(-1, z.size(-1)), y[:, :-1].reshape(-1)),
    "strided": lambda z, y: token_loss(z[:, ::2].double(), y[:, ::2]),
    "masked": lambda z, y: F.cross_entropy(z[y >= 0], y[y >= 0]),
    "one position": lambda z, y: F.cross_entropy(z[:, 0], y[:, 0]),
    "twice": lambda z, y: token_loss(z, y) + 0.3 * token_loss(z[:, 1:], y[:, :-1]),
}
READ = {
    "capped": lambda z, y: token_loss(3 * (z / 3).tanh(), y),
    "some classes": lambda z, y: token_loss(z[..., :5], y.clamp(max=4)),
    "regrouped": lambda z, y: F.cross_entropy(z.reshape(len(z), CLASSES, -1), y),
    "over positions": lambda z, y: F.cross_entropy(z, y[:, :1].clamp(0, 5).expand(-1, CLASSES)),
    "class weights": lambda z, y: token_loss(z, y, weight=torch.arange(1.0, CLASSES + 1).double()),
    "soft labels": lambda z, y: F.cross_entropy(z.flatten(0, 1), F.one_hot(y.flatten() % CLASSES, CLASSES).double()),
    "a position twice": lambda z, y: token_loss(z[:, [0, 0, 1]], y[:, :3]),
    "unreduced": lambda z, y: (token_loss(z, y, reduction="none") ** 2).sum(),
    "and a penalty": lambda z, y: token_loss(z, y) + 0.1 * z.logsumexp(-1).square().mean(),
    "a root": lambda z, y: (token_loss(z, y) + z.square().mean()).sqrt(),
}


@pytest.mark.parametrize("plan", [WHOLE, PIECES])
@pytest.mark.parametrize("name", NOT_READ | READ)
def test_the_update_is_that_of_a_plain_loop(name, plan):
    task = task_with((NOT_READ | READ)[name])
    assert_trains_like_plain_loop(task, plan)
    assert makes_logits(task, WHOLE) == (name in READ)


@pytest.mark.slow
@pytest.mark.parametrize("plan", [WHOLE, Plan(chunked_loss=True, micro_batch=2, trim=True, recompute=True)])
@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "llama"])
def test_transformers(name, plan):
    task = padded_task(build(name))
    run = assert_trains_like_plain_loop(task, plan, epochs=1, tolerance=2e-6)
    whole = task.model.eval()(**torch.utils.data.default_collate(task.val_data)).loss
    assert run.metrics["loss"] == pytest.approx(whole.item(), rel=1e-5)
    assert not makes_logits(task, plan, 30)


def test_unreduced_losses_need_no_logits_under_a_frozen_head():
    task = task_with(READ["unreduced"])
    task.model[-1].requires_grad_(False)
    assert_trains_like_plain_loop(task, PIECES)
    assert not makes_logits(task, PIECES)


@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
@pytest.mark.parametrize("micro_batch", [None, 3])
def test_verify_in_each_precision(precision, micro_batch):
    task = task_with(NOT_READ["smoothed"])
    task.model.float()
    plan = Plan(chunked_loss=True, precision=precision, micro_batch=micro_batch)
    assert (report := verify(task, plan)), report
    assert makes_logits(task, plan) == (precision == "fp16")


def changed_through_a_view(z, y):
    flat, copied = z.flatten(0, 1), z[:, 1:].contiguous()
    z[..., 0] -= 2
    z /= 2
    return F.cross_entropy(flat, y.flatten()) + token_loss(copied, y[:, :-1])


def first_read_without_a_gradient(z, y):
    with torch.no_grad():
        z.argmax(-1)
    return token_loss(z, y)


def hooked(z, y):
    z.register_hook(lambda gradient: 2 * gradient)
    return token_loss(z, y)


def backwards_twice(z, y):
    loss = token_loss(z, y)
    loss.backward(retain_graph=True)
    return loss


def mask_changed_later(z, y):
    picked = z[mask := y >= 0]
    mask.data.fill_(True)
    return token_loss(z, y) * len(picked.detach()) / len(y[y >= 0])


def guarded_against_no_target(z, y):
    return token_loss(z, y) + token_loss(z, torch.full_like(y, -100)).nan_to_num()


@pytest.mark.parametrize(
    "loss",
    [changed_through_a_view, first_read_without_a_gradient, hooked, mask_changed_later, guarded_against_no_target],
)
def test_logits_behave_as_if_they_had_been_computed(loss):
    assert_trains_like_plain_loop(task_with(loss), WHOLE)


def test_a_second_backward_pass():
    chunked, plain = task_with(backwards_twice), task_with(backwards_twice)
    fit(chunked, WHOLE), fit(plain, Plan())
    assert_same_state(chunked.model, plain.model, 1e-12)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_head_inside_the_users_own_checkpoint(reentrant):
    def step(model, batch):
        return token_loss(checkpoint(model[-1], model[:-1](batch[0]), use_reentrant=reentrant), batch[1])

    assert_trains_like_plain_loop(make_task(tagger(CLASSES), sequences(TARGETS), step=step), WHOLE)


def test_logits_that_are_kept_are_those_from_before_the_update():
    kept = []

    def loss(z, y):
        kept.append(z)
        return token_loss(z, y)

    plain_loop(task := task_with(loss))
    fit(task, WHOLE)
    torch.testing.assert_close([z.clone() for z in kept[2:]], kept[:2])


def test_a_batch_with_no_target_is_skipped():
    task = make_task(tagger(), sequences((0, 0, 3, 2)), loss=token_loss, batch_size=2)
    with pytest.warns(truefit.TruefitWarning, match="no target"):
        assert_trains_like_plain_loop(task, WHOLE, epochs=1)


def test_metrics_get_real_logits():
    rows, metrics = sequences(TARGETS), {"best": lambda z, _: z.amax((1, 2))}
    run = fit(task := make_task(tagger(), rows, rows, loss=token_loss, metrics=metrics), PIECES)
    logits = task.model(torch.stack([tokens for tokens, _ in rows]))
    assert run.metrics["best"] == pytest.approx(logits.amax((1, 2)).mean().item())


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda _, x: 2 * x)
    backward = staticmethod(lambda _, gradient: 2 * gradient)


def hooked_afterwards(model, batch):
    loss = token_loss(logits := model(batch[0]), batch[1])
    logits.register_hook(lambda gradient: 2 * gradient)
    return loss


def with_a_gradient_penalty(model, batch):
    loss = token_loss(model(batch[0]), batch[1])
    return loss + torch.autograd.grad(loss, model[1].weight, create_graph=True)[0].square().sum()


def input_changed(model, batch):
    logits = model[-1](hidden := model[:-1](batch[0]) * 1)
    hidden += 1
    return token_loss(logits, batch[1])


def weight_swapped(model, batch):
    before = (weight := model[-1].weight).data.clone()
    weight.data.copy_(before.sign())
    logits = model(batch[0])
    weight.data.copy_(before)
    return token_loss(logits, batch[1])


def weight_rebound(model, batch):
    before = (weight := model[-1].weight).data
    weight.data = before.sign()
    logits = model(batch[0])
    weight.data = before
    return token_loss(logits, batch[1])


def scripted(model, batch):
    best = torch.jit.CompilationUnit("def best(z):\n    return z.argmax(-1)\n").best
    return token_loss(logits := model(batch[0]), batch[1]) / (1 + best(logits).sum())


def refusal_caught(model, batch):
    loss = token_loss(logits := model(batch[0]), batch[1])
    with suppress(Exception):
        loss = loss + torch.as_tensor(logits, dtype=torch.float32).sum()
    return loss


REFUSED = {
    "is changed in place": weight_swapped,
    "weight is changed": weight_rebound,
    "a script": scripted,
    "a constructor": refusal_caught,
    "custom autograd.Function": lambda model, batch: token_loss(Doubled.apply(model(batch[0])), batch[1]),
    "gradient of the logits": hooked_afterwards,
    "gradient of the loss's gradient": with_a_gradient_penalty,
    "changed in place": input_changed,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_needs_the_logits_to_have_existed_is_refused(cause):
    task = make_task(tagger(), sequences(TARGETS), step=REFUSED[cause])
    task.model[-1].requires_grad_(False)
    before = traces_of(task.model)
    with pytest.raises(PlanError, match=f"cannot be taken in chunks: .*{cause}"):
        fit(task, WHOLE)
    assert traces_of(task.model) == before


def test_logits_that_are_read_are_refused_under_a_budget_and_else_warned_of(monkeypatch):
    monkeypatch.setattr("truefit.engine.head.logits._WORTH_A_WARNING", 1)
    with pytest.raises(PlanError, match="no room for them"):
        fit(task_with(READ["capped"]), WHOLE, memory="20GB")
    with pytest.warns(truefit.TruefitWarning, match="saves no memory"):
        assert_trains_like_plain_loop(task_with(READ["capped"]), WHOLE)


def test_a_validation_batch_that_was_not_foreseen_is_sized_outside_the_chunks():
    class Grow(truefit.Callback):
        def on_update(self, run):
            rows[:] = sequences([3] * len(rows), 2000, CLASSES)

    rows = sequences(TARGETS, vocabulary=CLASSES)
    task = make_task(tagger(CLASSES), list(rows), rows, loss=token_loss)
    run = fit(task, WHOLE, memory="20GB", callbacks=[Grow()])
    tokens, labels = torch.utils.data.default_collate(rows)
    assert run.metrics["loss"] == pytest.approx(token_loss(task.model(tokens), labels).item())


def test_what_it_needs_is_named():
    task = make_task(nn.Sequential(nn.Embedding(7, 7)).double(), sequences(TARGETS), loss=token_loss)
    with pytest.raises(PlanError, match=r"needs an nn\.Linear"):
        fit(task, WHOLE)


def test_it_resumes_to_the_same_bits(tmp_path):
    stopped, straight = task_with(token_loss), task_with(token_loss)
    fit(task_with(token_loss), PIECES, max_steps=2, run_dir=tmp_path)
    fit(stopped, PIECES, max_steps=5, run_dir=tmp_path), fit(straight, PIECES, max_steps=5)
    assert_same_state(stopped.model, straight.model)
