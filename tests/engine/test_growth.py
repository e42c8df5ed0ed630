"""Work that must grow no faster than the job. It is counted, never timed."""

import dataclasses
import gc
import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from tests.support import assert_trains_like_plain_loop, fit, make_task, mlp, points
from truefit import Callback, Plan
from truefit.batches.batch import Batch
from truefit.core.torch_private import TorchDispatchMode
from truefit.memory import ledger
from truefit.training.task_engine import TaskEngine

CPU = torch.device("cpu")


class Remembers(nn.Linear):
    """Like a transformer's block with a cache of keys and values. It reads the first and the last of them."""

    def forward(self, inputs, cache):
        cache.keys.append(super().forward(inputs).tanh())
        return inputs + cache.keys[-1] * cache.keys[0]


class Cached(nn.Module):
    def __init__(self, layers, block=Remembers):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(block(4, 4, dtype=torch.float64) for _ in range(layers))
        self.passes = 0

    def forward(self, inputs):
        self.passes += 1
        cache = SimpleNamespace(keys=[], passes=self.passes)
        for block in self.blocks:
            inputs = block(inputs, cache)
        return inputs


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        return op(*args, **(kwargs or {}))


def batch_of(rows):
    return Batch(torch.utils.data.default_collate(points(rows)), rows)


@pytest.mark.parametrize("plan", [Plan(), Plan(recompute=True), Plan(micro_batch=3, recompute=True)], ids=repr)
def test_the_operators_of_a_checked_update_grow_with_the_layers_and_no_faster(plan):
    def operators(layers):
        with Counting() as counting:
            TaskEngine(make_task(Cached(layers)), plan, CPU).backward(batch_of(6))
        return counting.count

    few, more, most = map(operators, (4, 8, 12))
    assert most - more == more - few


@pytest.mark.parametrize("recompute", [2, True])
def test_blocks_that_share_a_cache_are_recomputed_to_the_bit(recompute):
    assert_trains_like_plain_loop(make_task(Cached(4)), Plan(recompute=recompute), tolerance=0)


@pytest.mark.parametrize("change", [lambda key: key.mul_(2), lambda key: key.data.mul_(2)], ids=["seen", "unseen"])
def test_a_block_that_changes_an_early_entry_of_the_cache(change):
    class Changes(nn.Linear):
        def forward(self, inputs, cache):
            cache.keys.append(super().forward(inputs) + 1)
            if len(cache.keys) == 4:
                change(cache.keys[0])
            return inputs + (cache.keys[-1] + cache.keys[0]).tanh()

    assert_trains_like_plain_loop(make_task(Cached(4, Changes)), Plan(recompute=True), tolerance=0)


def test_an_unseen_change_is_noticed_when_the_first_block_to_get_the_entry_is_never_recomputed():
    class Changes(nn.Linear):
        def forward(self, inputs, cache):
            cache.keys.append(inputs if cache.keys else super().forward(inputs) + 1)
            if len(cache.keys) < 3:
                return inputs
            cache.keys[0].data.mul_(1 + 1e-13)  # too little for the comparison of outputs
            return (super().forward(inputs) + cache.keys[0]).tanh()

    assert_trains_like_plain_loop(make_task(Cached(3, Changes)), Plan(recompute=True), tolerance=0)


@pytest.mark.parametrize("start", [0, 2], ids=["audited", "later"])
def test_a_block_that_gives_an_early_entry_of_the_cache_other_memory(start):
    class Assigns(nn.Linear):
        def forward(self, inputs, cache):
            cache.keys.append(super().forward(inputs) + 1)
            if len(cache.keys) == 5 and cache.passes > start:
                cache.keys[0].data = cache.keys[0].data * 2
            return inputs + (cache.keys[-1] + cache.keys[0]).tanh()

    assert_trains_like_plain_loop(make_task(Cached(5, Assigns)), Plan(recompute=True), tolerance=0)


def test_a_leak_of_what_is_made_from_the_cache_counts_once():
    penalties = []

    class Leaks(Remembers):
        def forward(self, inputs, cache):
            if len(cache.keys) == 3:
                penalties.append(cache.keys[0].square().mean())
            return super().forward(inputs, cache)

    def step(model, batch):
        loss = nn.functional.cross_entropy(model(batch[0]), batch[1]) + sum(penalties)
        penalties.clear()
        return loss

    assert_trains_like_plain_loop(make_task(Cached(4, Leaks), step=step), Plan(recompute=True), tolerance=0)


def test_a_cache_is_freed_with_its_update_and_needs_no_collector():
    model, keys = Cached(4), []
    model.blocks[-1].register_forward_hook(
        lambda _, a, __: keys.extend(weakref.ref(k.untyped_storage()) for k in a[1].keys)
    )
    engine = TaskEngine(make_task(model), Plan(recompute=True), CPU)
    engine.update(batch_of(6))  # the first imports what keeps frames alive
    keys.clear()
    gc.disable()
    try:
        engine.update(batch_of(6))
        assert keys and not any(key() for key in keys)
    finally:
        gc.enable()


def test_a_probe_near_its_limit_works_out_each_kind_of_call_once(monkeypatch):
    asked, cost = [], ledger._cost
    monkeypatch.setattr(ledger, "_cost", lambda op, *rest: asked.append(op) or cost(op, *rest))
    values = torch.ones(1000)
    with ledger.Ledger(limit=30_000):
        for _ in range(50):
            values = values * 2
        with pytest.raises(ledger.OverLimit):
            values[:, None] * values  # the same operator, on other shapes
    assert len(asked) <= 3


@pytest.mark.parametrize("plan", [Plan(), Plan(micro_batch=3, recompute=True)], ids=repr)
@pytest.mark.slow
def test_a_run_keeps_no_object_for_an_update_a_validation_or_a_save(plan, tmp_path):
    counts = []

    class Census(Callback):
        def on_update(self, run):
            if run.steps in (19, 79, 139):
                gc.collect()
                counts.append(Counter(type(each).__qualname__ for each in gc.get_objects()))

    task = make_task(mlp(dropout=0.1), points(14), points(7))
    fit(task, plan, max_steps=140, memory="64GB", run_dir=tmp_path, checkpoint_every=4, callbacks=[Census()])
    gained = (counts[1] - counts[0]) & (counts[2] - counts[1])  # Python's own caches fill once
    assert {kind: count for kind, count in gained.items() if count >= 10} == {}


def test_a_probe_that_takes_the_short_way_for_views_writes_the_same_trace(monkeypatch):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def trace():
        with (book := ledger.Ledger()).following(layer, layer.parameters()):
            layer(torch.ones(3, 5, 8))[1:, 0].sum().backward()
        return dataclasses.asdict(book.trace())

    short = trace()
    monkeypatch.setattr(ledger, "PURE_VIEWS", ())
    np.testing.assert_equal(short, trace())
