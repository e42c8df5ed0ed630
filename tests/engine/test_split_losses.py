"""A batch in micro-batches has the loss and the gradient of the whole."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import (
    assert_trains_like_plain_loop,
    fit,
    make_task,
    mlp,
    plain_loop,
    points,
    sequences,
    tagger,
    token_loss,
)
from truefit import Plan, TruefitWarning

WEIGHTS = torch.tensor([0.2, 1.0, 5.0], dtype=torch.float64)


def contrastive(output, target):
    return F.cross_entropy(output @ output.roll(1, 1).T, torch.arange(len(output)))


def dice(output, target):
    scores, truth = output.softmax(1), F.one_hot(target, 3)
    return 1 - 2 * (scores * truth).sum() / (scores.square().sum() + truth.sum())


SUMS_OF_REDUCTIONS = {
    "mean": F.cross_entropy,
    "class weights": lambda out, y: F.cross_entropy(out, y, weight=WEIGHTS),
    "module": nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1),
    "ignored class": lambda out, y: F.cross_entropy(out, y, ignore_index=1),
    "sum": lambda out, y: F.cross_entropy(out, y, reduction="sum"),
    "sum over len": lambda out, y: F.cross_entropy(out, y, reduction="sum") / len(y),
    "times inverse len": lambda out, y: (1 / len(y)) * out.square().sum(),
    "sum over a constant": lambda out, y: out.square().sum() / 3,
    "batchmean": lambda out, y: F.kl_div(out.log_softmax(1), F.one_hot(y, 3).double(), reduction="batchmean"),
    "soft targets": lambda out, y: F.cross_entropy(out, F.one_hot(y, 3).double() * 0.9),
    "binary": lambda out, y: F.binary_cross_entropy_with_logits(out, F.one_hot(y, 3).double(), pos_weight=WEIGHTS),
    "picked rows": lambda out, y: out[y != 0].square().mean(),
    "clamped count": lambda out, y: (out[:, 0] * (y == 2)).sum() / (y == 2).sum().clamp(min=1),
    "count through Python": lambda out, y: (out[:, 0] * (y != 1)).sum() / (y != 1).sum().item(),
    "three denominators": lambda out, y: (
        F.cross_entropy(out, y, weight=WEIGHTS) + 0.3 * out.abs().mean() + 0.01 * out.square().sum()
    ),
    "mean of means": lambda out, y: out.square().mean(0).mean(),
}
OTHER_LOSSES = {
    "contrastive": contrastive,
    "dice": dice,
    "root of a mean": lambda out, y: (out[:, 0] - y).square().mean().sqrt(),
    "variance": lambda out, y: F.cross_entropy(out, y) - out.var(0).sum(),
    "centred": lambda out, y: (out - out.mean(0)).square().mean(),
    "hardest rows": lambda out, y: F.cross_entropy(out, y, reduction="none").topk(2).values.mean(),
    "product of means": lambda out, y: out[:, 0].mean() * out[:, 1].mean(),
    "largest": lambda out, y: out.max(),
    "neighbours": lambda out, y: (out[1:] - out[:-1]).square().sum(),
}


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("name", [*SUMS_OF_REDUCTIONS, *OTHER_LOSSES])
def test_any_loss_of_output_and_target(name, size):
    loss = (SUMS_OF_REDUCTIONS | OTHER_LOSSES)[name]
    assert_trains_like_plain_loop(make_task(data=points(12), loss=loss), Plan(micro_batch=size))


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("name", SUMS_OF_REDUCTIONS)
def test_a_step_that_is_a_sum_of_reductions(name, size):
    task = make_task(data=points(12), step=lambda model, batch: SUMS_OF_REDUCTIONS[name](model(batch[0]), batch[1]))
    assert_trains_like_plain_loop(task, Plan(micro_batch=size))


def test_a_penalty_on_the_weights_counts_once():
    def step(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]) + 0.1 * sum(p.square().sum() for p in model.parameters())

    assert_trains_like_plain_loop(make_task(step=step), Plan(micro_batch=2))


@pytest.mark.parametrize("count", [lambda y: (y >= 0).sum(), lambda y: int((y >= 0).sum())])
def test_total_and_count(count):
    def step(model, batch):
        return token_loss(model(batch[0]), batch[1], reduction="sum"), count(batch[1])

    assert_trains_like_plain_loop(
        make_task(tagger(), sequences([6, 1, 0, 0, 3, 2, 5, 4]), step=step), Plan(micro_batch=2)
    )


def test_a_masked_mean_whose_first_batches_happen_to_be_even():
    def loss(logits, labels):
        mask = labels >= 0
        return (token_loss(logits, labels, reduction="none") * mask.flatten()).sum() / mask.sum()

    data = sequences([3] * 8 + [6, 1, 2, 5] + [3] * 4 + [1, 1, 6, 6])
    assert_trains_like_plain_loop(make_task(tagger(), data, loss=loss, batch_size=4), Plan(micro_batch=2))


@pytest.mark.parametrize("targets", [[0, 0, 3, 5, 1, 2], [3, 5, 0, 0, 1, 2], [3, 5, 1, 2, 0, 0], [0, 0, 0, 0, 0, 1]])
def test_a_piece_with_no_target_adds_nothing(targets):
    assert_trains_like_plain_loop(make_task(tagger(), sequences(targets), loss=token_loss), Plan(micro_batch=2))


@pytest.mark.parametrize("plan", [Plan(), Plan(micro_batch=1), Plan(recompute=True)])
def test_a_batch_with_no_target_is_no_step(plan):
    task = make_task(tagger(), sequences([2, 3, 0, 0, 1, 4]), loss=token_loss, batch_size=2)
    with pytest.warns(TruefitWarning, match="no target") as caught:
        run = assert_trains_like_plain_loop(task, plan)
    assert (run.steps, len(caught)) == (4, 1)


def test_long_and_short_sequences_are_weighted_by_their_tokens():
    task = make_task(tagger(), sequences([10, 100], length=100), loss=token_loss)
    sums = [token_loss(task.model(x[None]), y[None], reduction="sum").item() for x, y in task.train_data]
    run = assert_trains_like_plain_loop(task, Plan(micro_batch=1), epochs=1)
    assert run.losses == pytest.approx([sum(sums) / 110], rel=1e-12)


def test_a_short_last_batch_is_divided_by_its_own_size():
    run = assert_trains_like_plain_loop(make_task(batch_size=4), Plan(micro_batch=1), epochs=1)
    assert run.steps == 3


def test_tokens_are_counted_after_the_label_shift():
    def step(model, batch):
        return token_loss(model(batch[0])[:, :-1], batch[1][:, 1:])

    task = make_task(tagger(), sequences([5, 5, 5, 3], length=5), step=step)
    total = sum(token_loss(task.model(x[None, :-1]), y[None, 1:], reduction="sum").item() for x, y in task.train_data)
    run = assert_trains_like_plain_loop(task, Plan(micro_batch=1), epochs=1)
    assert run.losses == pytest.approx([total / 14], rel=1e-12)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_clipping_happens_once_on_the_whole_gradient(precision):
    data = [(10 * x, y) for x, y in points(8, dtype=torch.float32)]
    task = make_task(mlp(dtype=torch.float32), data, batch_size=8, clip_norm=0.1)
    before = nn.utils.parameters_to_vector(task.model.parameters())
    expected = nn.utils.parameters_to_vector(plain_loop(task)[0].parameters())
    fit(task, Plan(micro_batch=2, precision=precision))
    after = nn.utils.parameters_to_vector(task.model.parameters())
    assert ((after - before) / 0.1).norm().item() == pytest.approx(0.1, abs=1e-5)
    assert (after - expected).norm() < (1e-2 if precision else 1e-4) * (expected - before).norm()


def test_two_passes_use_the_same_dropout_masks_twice():
    assert_trains_like_plain_loop(make_task(mlp(dropout=0.5), points(6), loss=contrastive), Plan(micro_batch=2))


def test_nested_batches_are_cut_by_rows():
    def collate(samples):
        inputs, labels = torch.utils.data.default_collate(samples)
        return {"pair": (inputs, {"y": labels}), "names": ["row"] * len(samples), "scale": 0.5}

    def step(model, batch):
        assert len(batch["names"]) == len(batch["pair"][0])
        return batch["scale"] * F.cross_entropy(model(batch["pair"][0]), batch["pair"][1]["y"])

    assert_trains_like_plain_loop(make_task(step=step, collate=collate), Plan(micro_batch=2))


def test_a_parameter_that_only_some_pieces_use():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.common, self.rare, self.never = (nn.Linear(4, 3).double() for _ in range(3))

        def forward(self, inputs):
            output, chosen = self.common(inputs), inputs[:, 0] > 0.8
            if chosen.any():
                output = output + chosen[:, None] * self.rare(inputs)
            return output

    task = make_task(Routed(), points(14), optimizer=lambda params: torch.optim.AdamW(params, weight_decay=0.5))
    assert_trains_like_plain_loop(task, Plan(micro_batch=2))
