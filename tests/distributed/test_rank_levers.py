"""Trimming and the chunked loss on several ranks."""

import dataclasses
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import truefit
from tests.distributed.layouts import REPLICAS, SHARDS, STAGES, TiedModel
from tests.engine.test_transformers import build
from tests.support import assert_same_state, assert_trains_like_plain_loop, fit, make_task, plain_loop, token_loss
from truefit import Callback, Plan, PlanError, TruefitWarning
from truefit.engine.head.logits import Projection
from truefit.planner import spread

BOTH = {"micro_batch": 8, "trim": True, "chunked_loss": True}


def padded(count, width=16, vocabulary=7):
    """One row in eight is full, and the others have up to five tokens."""
    generator, rows = torch.Generator().manual_seed(0), []
    for row in range(count):
        mask = torch.arange(width) < (2 + row % 4 if row % 8 else width)
        tokens = torch.randint(1, vocabulary, (width,), generator=generator) * mask
        rows.append((tokens, tokens.masked_fill(~mask, -100)))
    return rows


def padded_task(model=None, count=96, **options):
    model = model or TiedModel()
    data = padded(count, options.pop("width", 16), model.head.out_features)
    return make_task(model, data, **{"loss": token_loss, "batch_size": 32} | options)


class Passes(Callback):
    """The shapes that the embedding has been given in each update."""

    every_rank = True

    def __init__(self, model):
        self.updates, self._shapes = [], []
        model.embedding.register_forward_hook(self._note)

    def _note(self, module, inputs, output):
        self._shapes.append(tuple(inputs[0].shape))

    def on_update(self, run):
        self.updates.append(self._shapes)
        self._shapes = []


def no_logits():
    return mock.patch.object(Projection, "make", side_effect=AssertionError("the logits were made"))


@pytest.mark.parametrize("plan", [REPLICAS, SHARDS, STAGES], ids=["replicas", "shards", "stages"])
def test_neither_the_padding_nor_the_logits_are_computed(on_ranks, plan):
    """The fifth update has no check. The sixth has three rows."""
    plan = dataclasses.replace(plan, **BOTH)

    def train():
        task = padded_task(count=163, val_data=padded(9))
        expected, losses = plain_loop(task)
        with no_logits():
            run = fit(task, plan, callbacks=[passes := Passes(task.model)])
        assert_same_state(task.model, expected, 1e-9)
        assert run.losses == pytest.approx(losses, rel=1e-9)
        tokens, labels = torch.utils.data.default_collate(task.val_data)
        assert run.metrics["loss"] == pytest.approx(token_loss(expected(tokens), labels).item(), rel=1e-9)
        return passes.updates[4]

    shapes = on_ranks(plan, train)[: plan.replicas]
    tokens = [sum(rows * width for rows, width in own) for own in shapes]
    assert sum(rows for own in shapes for rows, _ in own) == 32
    assert sum(tokens) < 32 * 16 / 2
    assert max(tokens) < 1.3 * min(tokens)


def test_a_llama_resumes_to_the_bit(on_ranks, tmp_path):
    plan = Plan(replicas=2, **BOTH)

    def new_task():
        rows = [{"input_ids": x, "attention_mask": (x > 0).long(), "labels": y} for x, y in padded(96)]
        return make_task(build("llama"), rows, loss=None, batch_size=32)

    def train():
        with no_logits():
            assert_trains_like_plain_loop(straight := new_task(), plan, epochs=1, tolerance=2e-6)
        fit(new_task(), plan, max_steps=2, run_dir=tmp_path)
        fit(resumed := new_task(), plan, max_steps=3, run_dir=tmp_path)
        assert_same_state(resumed.model, straight.model)

    on_ranks(plan, train)


class ReadsPadding(TiedModel):
    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.head(self.blocks[1](self.blocks[0](x + x.mean(1, keepdim=True))))


class ReadsPaddingBackwards(TiedModel):
    """Only its gradient depends on the padding."""

    def forward(self, tokens):
        x = self.embedding(tokens)
        mean = x.mean(1, keepdim=True)
        return self.head(self.blocks[1](self.blocks[0](x + (mean - mean.detach()))))


class KeepsLogits(TiedModel):
    keeps = False

    def forward(self, tokens):
        logits = super().forward(tokens)
        if self.keeps and dist.get_rank() == 1:
            self.logits = logits
        return logits


class StartKeeping(Callback):
    every_rank = True

    def on_update(self, run):
        run.model.keeps = run.steps >= 2


def test_every_rank_refuses_a_lever_of_the_users_that_fails(on_ranks):
    def train():
        for kind in (ReadsPadding, ReadsPaddingBackwards):
            with pytest.raises(PlanError, match="padding cannot be trimmed: it changes the update"):
                fit(padded_task(kind()), Plan(replicas=2, micro_batch=8, trim=True))
        with pytest.raises(PlanError, match="the logits are read or kept"):
            fit(
                padded_task(KeepsLogits()),
                Plan(replicas=2, chunked_loss=True),
                memory="8GB",
                callbacks=[StartKeeping()],
            )

    on_ranks(REPLICAS, train)


def test_the_planner_trims_where_the_loss_allows_and_goes_on_if_the_gradient_does_not(on_ranks):
    def new_task(kind):
        return padded_task(kind(width=64), 64, width=256, batch_size=64)

    def train():
        assert not truefit.find_plan(new_task(ReadsPadding), devices=2).trim
        assert assert_trains_like_plain_loop(new_task(TiedModel), None, epochs=1, devices=2).plan.trim
        with pytest.warns(TruefitWarning, match="padding can no longer be trimmed"):
            assert not assert_trains_like_plain_loop(
                new_task(ReadsPaddingBackwards), None, epochs=1, devices=2
            ).plan.trim

    on_ranks(REPLICAS, train)


def test_the_planner_chunks_the_loss_to_save_memory_and_has_a_plan_for_when_that_fails(on_ranks):
    """The budget is nominal: only a micro-batch of at most two rows' logits is said to fit."""
    real = spread.Spreader._option

    def option(self, plan, layout):
        found = real(self, plan, layout)
        fits = (plan.chunked_loss and not plan.micro_batch) or ((plan.micro_batch or 3) <= 2 and plan.recompute)
        return dataclasses.replace(found, fits=bool(fits) and not plan.is_spread)

    def train():
        task = padded_task(KeepsLogits(vocabulary=1000), width=8)
        capped = dataclasses.replace(task, loss=lambda logits, labels: token_loss(logits.tanh(), labels))
        with mock.patch.object(spread.Spreader, "_option", option):
            assert not truefit.find_plan(capped, devices=2).chunked_loss
            with pytest.warns(TruefitWarning, match="no longer be taken in chunks.* at step 3"):
                options = {"devices": 2, "memory": "8GB", "callbacks": [StartKeeping()]}
                return assert_trains_like_plain_loop(task, None, epochs=1, **options).plan

    for plan in on_ranks(REPLICAS, train):
        assert (plan.chunked_loss, plan.micro_batch, plan.recompute) == (False, 2, True)


def test_the_forecast_leaves_out_the_logits(on_ranks):
    """Sixteen rows' logits take 512 MB, and a chunk of them 16 MB."""

    def needed(plan):
        with pytest.raises(truefit.BudgetError) as refusal:
            fit(padded_task(TiedModel(vocabulary=4000), 32, width=1000), plan, memory="10MB")
        return refusal.value.needed

    chunked, whole = on_ranks(REPLICAS, lambda: (needed(Plan(replicas=2, chunked_loss=True)), needed(REPLICAS)))[0]
    assert whole - chunked > 2 * 16 * 1000 * 4000 * 8
