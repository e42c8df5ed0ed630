"""Counts that go through Python or back into the rows, where a few rows cannot tell them from constants."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.engine.test_refusals import assert_takes_split_calls
from tests.support import assert_trains_like_plain_loop, make_task, mlp, points, sequences, slow, tagger, token_loss
from truefit import Plan, Trainer, verify

# The rows that the Engine checks first have no positive, one, or only those.
LABELS = {"none": [0, 0, 0, 0, 1, 2, 1], "one": [1, 0, 0, 0, 2, 1, 0], "all": [1, 2, 1, 0, 0, 0, 1]}


def optional_term(losses, mask):
    return losses.mean() + losses[mask].mean() if mask.any() else losses.mean()


def guarded_division(losses, mask):
    count = mask.sum()
    return (losses * mask).sum() / count if count > 0 else losses.sum() * 0


def normalised_mask(losses, mask):
    weights = mask.double() + 0.1
    weights /= weights.mean()
    return (losses * weights).mean()


def balanced(losses, mask):
    return (losses / torch.bincount(mask.long(), minlength=2)[mask.long()]).sum()


SPELLINGS = {
    "max of an item": lambda losses, mask: losses.sum() / max(mask.sum().item(), 1),
    "max of an int": lambda losses, mask: (losses * mask).sum() / max(1, int(mask.sum())),
    "max of a tensor": lambda losses, mask: losses.sum() / max(1, mask.sum()),
    "or one": lambda losses, mask: losses.sum() / (mask.sum().item() or 1),
    "epsilon": lambda losses, mask: (losses * mask).sum() / (mask.sum().item() + 1e-3),
    "cap": lambda losses, mask: losses.sum() / min((mask >= 0).sum().item(), 6),
    "stated": lambda losses, mask: (losses.sum(), max(int(mask.sum()), 1)),
    "stated multiple": lambda losses, mask: ((losses * mask).sum(), 3 * int(mask.sum())),
    "length of the picked": lambda losses, mask: losses[mask].sum() / losses[mask].numel(),
    "dot product": lambda losses, mask: losses @ mask.double() / mask.sum(),
    "einsum": lambda losses, mask: torch.einsum("b,b->", losses, mask.double()) / mask.sum(),
    "optional term": optional_term,
    "guarded division": guarded_division,
    "normalised mask": normalised_mask,
    "balanced": balanced,
}


def task_of(spelling, labels):
    def step(model, batch):
        return spelling(F.cross_entropy(model(batch[0]), batch[1], reduction="none"), batch[1] > 0)

    labels = torch.tensor(labels + labels[::-1])
    data = [(x, y) for (x, _), y in zip(points(14), labels, strict=True)]
    return make_task(mlp(), data, data[:7], step=step)


@pytest.mark.parametrize("size", [slow(1), 3])
@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_count_is_that_of_the_whole_batch(name, labels, size):
    task = task_of(SPELLINGS[name], LABELS[labels])
    run = assert_trains_like_plain_loop(task, Plan(micro_batch=size), epochs=1)
    loss = task.step(task.model, torch.utils.data.default_collate(task.val_data))
    assert run.metrics["loss"] == pytest.approx((loss[0] / loss[1] if isinstance(loss, tuple) else loss).item())


def test_verify_passes_counts_through_python():
    report = verify(task_of(SPELLINGS["max of an item"], LABELS["one"]), Plan(micro_batch=2, recompute=True))
    assert report.ok, report


@pytest.mark.parametrize("labels", ["none", "one"])
def test_a_floor_under_the_length_of_the_picked(labels):
    task = task_of(lambda losses, mask: losses.sum() / max(len(losses[mask]), 1), LABELS[labels])
    assert_takes_split_calls(task, Plan(micro_batch=1))


def test_a_loop_over_the_classes_present():
    task = task_of(lambda losses, mask: sum(losses[mask == c].mean() for c in mask.unique().tolist()), LABELS["none"])
    assert_takes_split_calls(task, Plan(micro_batch=1), "`unique` at test_counts.py")


@pytest.mark.parametrize("count", [lambda y: (y > 0).sum().item(), lambda y: len(y[y > 0])])
def test_a_floor_under_a_count_inside_the_model(count):
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, x, y):
            return SimpleNamespace(loss=F.cross_entropy(self.net(x), y, reduction="sum") / max(count(y), 1))

    data = [{"x": x, "y": y} for (x, _), y in zip(points(7), LABELS["none"], strict=True)]
    assert_takes_split_calls(make_task(Detector(), data, loss=None), Plan(micro_batch=1))


def test_a_step_that_keeps_a_log_writes_it_once_for_each_update():
    sizes = []

    def step(model, batch):
        output = model(batch[0])
        sizes.append((len(output), (output.argmax(1) == batch[1]).sum().item()))
        return 0.5 * F.cross_entropy(output, batch[1])

    assert_takes_split_calls(make_task(data=points(21), step=step), Plan(micro_batch=4), "'sizes'", memory="8GB")
    assert sizes[6:] == sizes[:6]  # which the plain loop wrote


@pytest.mark.parametrize("batch_size", [3, 5])
def test_validation_with_a_count_through_python_is_that_of_the_whole_set(batch_size):
    def loss(output, target):
        return (output[:, 0].square() * (target != 1)).sum() / (target != 1).sum().item()

    task = make_task(mlp(), points(), points(), loss=loss, batch_size=batch_size)
    inputs, labels = torch.utils.data.default_collate(task.val_data)
    found = Trainer(progress=False, device="cpu").evaluate(task)["loss"]
    assert found == pytest.approx(loss(task.model(inputs), labels).item(), rel=1e-12)


@pytest.mark.parametrize("plan", [Plan(), Plan(micro_batch=2)])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_validation_of_a_loss_that_takes_two_passes_is_that_of_the_whole_set(batch_size, plan):
    def loss(output, target):
        return -(output.log_softmax(1)[range(len(target)), target] * (target > 0)).sum() / (target > 0).sum()

    task = make_task(mlp(), points(), points(11), loss=loss, batch_size=batch_size)
    inputs, labels = torch.utils.data.default_collate(task.val_data)
    found = Trainer(progress=False, device="cpu").evaluate(task, plan)["loss"]
    assert found == pytest.approx(loss(task.model(inputs), labels).item(), rel=1e-12)


def test_an_overflow_in_the_checks_pieces_is_no_refusal():
    def step(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum") / max((batch[1] > 0).sum().item(), 1)

    task = make_task(mlp(dtype=torch.float32), points(14, dtype=torch.float32), step=step)
    report = verify(task, Plan(micro_batch=3, precision="fp16"), steps=2)
    assert report.ok, report


@pytest.mark.parametrize("mixing", [0, 0.1])
def test_a_step_that_draws_its_targets_is_still_checked(mixing):
    def step(model, batch):
        hidden = torch.rand(batch[0].shape) < 0.15
        output = model(batch[0].masked_fill(hidden, 0))
        return token_loss(output * (1 + mixing * len(output)), batch[0].masked_fill(~hidden, -100))

    task = make_task(tagger(), sequences([1] * 7, length=30), step=step)
    if mixing:
        assert_takes_split_calls(task, Plan(micro_batch=3), "mixes rows")
    else:
        assert verify(task, Plan(micro_batch=3)).ok


def test_a_guard_that_never_trips_is_no_obstacle():
    class Guarded(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, x, y):
            output = self.net(x)
            loss = output.nan_to_num().sum() * 0 if output.isnan().any() else F.cross_entropy(output, y)
            return SimpleNamespace(loss=loss, logged=loss.item())

    data = [{"x": x, "y": y} for x, y in points()]
    assert_trains_like_plain_loop(make_task(Guarded(), data, loss=None), Plan(micro_batch=2))
