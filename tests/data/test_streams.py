"""Whatever reads ahead in a stream, the run gets the rows that a plain loop would."""

import copy
import io
import itertools
import queue
import random
import tracemalloc
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.optim.lr_scheduler import LinearLR
from torch.utils.data import DataLoader, IterableDataset, default_collate

from tests.planner.test_recovery import limit_rows
from tests.support import assert_same_state, fit, make_task, mlp, plain_loop, points
from tests.training.test_resume import Crash
from truefit import Plan, Trainer, TruefitWarning, find_plan, verify
from truefit.data.source import Source

pytestmark = pytest.mark.slow  # loader workers and replicas

BUDGET = "100GB"


def hub(rows):
    table = datasets.Dataset.from_dict({"x": [x.tolist() for x, _ in rows], "y": [int(y) for _, y in rows]})
    return table.to_iterable_dataset()


def collate(samples):
    if isinstance(samples[0], dict):
        return torch.tensor([s["x"] for s in samples], dtype=torch.float64), torch.tensor([s["y"] for s in samples])
    return default_collate(samples)


class Wrapped(IterableDataset):
    def __init__(self, rows):
        self.inner = hub(rows)

    def __iter__(self):
        return iter(self.inner)

    def set_epoch(self, epoch):
        self.inner.set_epoch(epoch)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Counted(IterableDataset):
    def __init__(self, rows):
        self.rows, self.place = rows, SimpleNamespace(given=0)

    def __iter__(self):
        while self.place.given < len(self.rows):
            self.place.given += 1
            yield self.rows[self.place.given - 1]
        self.place.given = 0

    def state_dict(self):
        return {"given": self.place.given}

    def load_state_dict(self, state):
        self.place.given = state["given"]


class Lines(IterableDataset):
    def __init__(self, rows):
        self.rows, self.file = rows, io.StringIO("".join(f"{n}\n" for n in range(len(rows))))

    def __iter__(self):
        self.file.seek(0)
        return (self.rows[int(line)] for line in self.file)


class Once(IterableDataset):
    def __init__(self, rows):
        self.rows = iter(rows)

    def __iter__(self):
        while chunk := list(itertools.islice(self.rows, 16)):  # a second reader would take rows that it never yields
            yield from chunk


class ForwardOnly(IterableDataset):
    def __init__(self, rows):
        self.rows, self.given = iter(rows), 0

    def __iter__(self):
        for row in self.rows:
            self.given += 1
            yield row

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        list(itertools.islice(self, max(state["given"] - self.given, 0)))


class Popped(IterableDataset):
    def __init__(self, rows):
        self.rows = list(rows)

    def __iter__(self):
        while self.rows:
            yield self.rows.pop(0)


class Queued(IterableDataset):
    def __init__(self, rows):
        self.queue = queue.SimpleQueue()
        for row in rows:
            self.queue.put(row)

    def __iter__(self):
        while not self.queue.empty():
            yield self.queue.get()


def closure(rows):
    rest = (row for row in rows)
    return type("Closure", (IterableDataset,), {"__iter__": lambda self: (row for row in rest)})()


REPEATING = [hub, Wrapped, Counted, Lines]
SINGLE = [Once, ForwardOnly, Popped, Queued, closure]
every_kind = pytest.mark.parametrize("kind", REPEATING + SINGLE)


def task_on(data, val=None, **options):
    return make_task(mlp(), data, val, **{"batch_size": 32, "collate": collate} | options)


def assert_plain(run, rows, epochs=1, **options):
    model, losses = plain_loop(task_on(rows, **options), epochs)
    assert run.losses == pytest.approx(losses, rel=1e-10)
    assert_same_state(run.model, model, 1e-10)


def epochs_of(kind):
    return 2 if kind in REPEATING else 1


@pytest.mark.parametrize("count", [24, 6400])
def test_a_budget_takes_no_rows_from_a_stream_of_datasets(count):
    run = fit(task_on(hub(points(count)), batch_size=8), Plan(), memory=BUDGET)
    assert run.steps == count // 8
    assert_plain(run, points(count), batch_size=8)


@every_kind
@pytest.mark.parametrize("surveyed", [64, 4096])
def test_a_budget_takes_no_rows(kind, surveyed, monkeypatch):
    monkeypatch.setattr("truefit.planner.survey._MOST_SAMPLES", surveyed)
    run = fit(task_on(kind(points(200)), kind(points(70))), memory=BUDGET, max_epochs=epochs_of(kind))
    assert_plain(run, points(200), epochs_of(kind))
    x, y = default_collate(points(70))
    assert run.metrics["loss"] == pytest.approx(F.cross_entropy(run.model(x), y).item())


@every_kind
def test_what_comes_before_fit_takes_no_rows(kind):
    task, trainer = task_on(kind(points(200))), Trainer(progress=False, device="cpu")
    assert verify(task, Plan(micro_batch=4), device="cpu").ok
    find_plan(task, BUDGET, device="cpu")
    trainer.tuner.lr_find(task, num_training=20)
    assert_plain(fit(task, max_epochs=epochs_of(kind)), points(200), epochs_of(kind))


@every_kind
def test_counting_for_a_scheduler_takes_no_rows(kind):
    run = fit(task_on(kind(points(200)), scheduler=lambda o, total_steps: LinearLR(o, 1, 0, total_steps)))
    assert_plain(run, points(200), scheduler=lambda o: LinearLR(o, 1, 0, 7))


@every_kind
@pytest.mark.parametrize("crash", [False, True])
def test_every_start_plans_again_and_takes_no_rows(kind, crash, tmp_path):
    def start(step, **options):  # another budget, so that the saved plan does not answer
        options |= {"memory": f"{100 + step}GB", "max_epochs": epochs_of(kind), "run_dir": tmp_path}
        return fit(task_on(kind(points(100))), Plan(), **options)

    for step in range(1, 4 * epochs_of(kind)):
        if crash:
            with pytest.raises(ConnectionError):
                start(step, checkpoint_every=1, callbacks=[Crash(step + 1)])
        else:
            start(step, max_steps=step)
    assert_plain(start(0), points(100), epochs_of(kind))


@pytest.mark.parametrize("kind", [Once, ForwardOnly, Popped, Queued, Counted])
def test_epochs_that_are_cut_short_go_on_where_the_last_stopped(kind):
    verify(task := task_on(kind(points(192))), Plan(), steps=5, device="cpu")
    assert_plain(fit(task, memory=BUDGET, max_epochs=3, limit_train_batches=2), points(192))


@pytest.mark.parametrize("kind", [Once, Lines, Popped])
def test_a_loaders_worker_gets_the_rows_that_planning_read(kind, monkeypatch):
    monkeypatch.setattr("truefit.planner.survey._MOST_SAMPLES", 64)
    task = task_on(DataLoader(kind(points(200)), 32, num_workers=1))
    assert_plain(fit(task, Plan(), memory=BUDGET, max_epochs=2), points(200), 2)


@every_kind
def test_a_validation_that_starts_again_has_all_its_rows(kind):
    task = task_on(points(4), kind(points(70)), metrics={"y": lambda out, y: y})
    limit_rows(task.model, 10)
    with pytest.warns(TruefitWarning, match="Out of memory"):
        assert fit(task, Plan()).metrics["y"] == pytest.approx(sum(y.item() for _, y in points(70)) / 70)


@pytest.mark.parametrize("kind", REPEATING)
def test_a_validation_stream_serves_one_call_after_another(kind):
    task = task_on(points(32), kind(points(70)))
    if kind is hub:
        next(iter(task.val_data))
    run = fit(task, memory=BUDGET, max_epochs=2)
    assert Trainer(device="cpu").evaluate(task) == pytest.approx(run.metrics)


def test_a_streams_own_generator_and_count_of_passes_are_put_back():
    class Shuffled(IterableDataset):
        def __init__(self):
            self.generator, self.passes = random.Random(0), 0

        def __iter__(self):
            self.passes += 1
            return ((x * self.passes, y) for x, y in self.generator.sample(points(96), 96))

    stream = Shuffled()
    assert_plain(fit(task_on(Shuffled()), memory=BUDGET, max_epochs=2), [*stream, *stream])


def test_augmentation_is_that_of_a_run_with_no_budget():
    def build():
        return task_on(Once((x + torch.rand(()) + random.random(), y) for x, y in points(200)))

    assert fit(build(), Plan(), memory=BUDGET).losses == fit(build(), Plan()).losses


def test_a_copy_of_a_stream_has_what_was_read_ahead():
    find_plan(task_on(stream := ForwardOnly(points(100))), BUDGET, device="cpu")
    assert_plain(fit(task_on(copy.deepcopy(stream))), points(100))


@pytest.mark.parametrize("kind", [hub, Counted, ForwardOnly])
def test_replicas_get_the_rows_that_planning_read(kind):
    verify(task := task_on(kind(points(128))), Plan(), steps=2, device="cpu")
    assert_plain(fit(task, Plan(replicas=2), memory=BUDGET), points(128))


def test_what_is_read_ahead_does_not_wait_in_memory():
    source = Source(make_task(data=Once(np.full(10_000, n) for n in range(1000)), batch_size=4))
    tracemalloc.start()
    try:
        assert source.count(0) == 250
        assert tracemalloc.get_traced_memory()[1] < 8e6  # of 80 MB
    finally:
        tracemalloc.stop()
    assert [row for batch in source.batches(0) for row in batch.data[:, 0].tolist()] == list(range(1000))
