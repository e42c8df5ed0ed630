"""Samplers, streams and schedulers that keep state of their own, and runs that end badly."""

import functools
import itertools
import multiprocessing
import os
import random
import signal
import threading

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as lr
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler

from tests.planner.test_recovery import limit_rows
from tests.support import assert_same_state, fit, make_task, mlp, plain_loop, points
from tests.training.test_resume import Crash, Stateful, steps_in
from truefit import Callback, CheckpointError, DataError, Plan, Task, TensorBoard, TruefitWarning
from truefit.data.source import Source
from truefit.planner.survey import survey


def assert_resumes(build, run_dir, steps=9, **options):
    whole = fit(build(), max_steps=steps, **options)
    for limit in range(1, steps + 1):
        run = fit(build(), max_steps=limit, run_dir=run_dir, **options)
    assert (run.losses, run.lr) == (whole.losses, whole.lr)
    assert_same_state(run.model, whole.model)


class Buckets:
    def __init__(self, generator):
        self.buckets, self.generator = {"short": [0, 1, 2, 3], "long": [4, 5, 6, 7, 8, 9]}, generator

    def __iter__(self):
        for bucket in self.buckets.values():
            (self.generator or random).shuffle(bucket)
            yield from (bucket[start : start + 3] for start in range(0, len(bucket), 3))


@pytest.mark.parametrize("generator", [lambda: None, random.Random, np.random.default_rng, np.random.RandomState])
def test_a_sampler_that_shuffles_in_place(generator, tmp_path):
    def build():
        return make_task(data=DataLoader(points(), batch_sampler=Buckets(generator())), batch_size=None, shuffle=None)

    assert_resumes(build, tmp_path)
    source = Source(build())
    assert [job.indices for job in source.jobs(0)] != [job.indices for job in source.jobs(1)]


def test_a_loader_with_workers_a_sampler_and_a_limit(tmp_path):
    def build():
        loader = DataLoader(points(20), 3, sampler=SubsetRandomSampler(range(14)), drop_last=True, num_workers=1)
        return make_task(data=loader, batch_size=None, shuffle=None)

    assert_resumes(build, tmp_path, 5, limit_train_batches=2)


def test_a_sampler_that_counts_epochs_is_warned_about():
    class Counting:
        def __init__(self):
            self.epoch = 0

        def __iter__(self):
            self.epoch += 1
            return iter(random.Random(self.epoch).sample(range(10), 10))

    with pytest.warns(TruefitWarning, match="Counting counts its passes in 'epoch'.*set_epoch"):
        fit(make_task(data=DataLoader(points(), 7, sampler=Counting()), shuffle=None), max_epochs=2)


def test_the_survey_of_an_endless_sampler_is_bounded_by_the_clock(monkeypatch):
    draws, clock = itertools.count(), itertools.count()

    class Endless:
        def __iter__(self):
            return (draw % 10 for draw in draws)

    monkeypatch.setattr("truefit.planner.survey.time", type("Clock", (), {"monotonic": lambda: next(clock) / 100}))
    assert list(survey(Source(Task(mlp(), DataLoader(points(), 1, sampler=Endless())))))
    assert next(draws) <= 50


class Bookmarked(IterableDataset):
    """A loaded state applies to the next pass alone, as with torchdata's loaders."""

    def __init__(self):
        self.given = self.bookmark = 0

    def __iter__(self):
        self.given, self.bookmark = self.bookmark, 0
        for sample in points()[self.given :]:
            self.given += 1
            yield sample

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = self.bookmark = state["given"]


def test_a_stream_that_was_saved_at_its_end_starts_the_next_epoch(tmp_path):
    assert_resumes(lambda: make_task(data=Bookmarked(), batch_size=4), tmp_path)


class OwnIterator(IterableDataset):
    def __iter__(self):
        self.samples = iter(points())
        return self

    def __next__(self):
        return next(self.samples)


@pytest.mark.parametrize("stream", [OwnIterator, Bookmarked])
def test_planning_in_mid_run_leaves_the_stream_alone(stream):
    source, seen = Source(Task(mlp(), stream(), batch_size=4)), []
    for epoch in range(2):
        for batch in source.batches(epoch):
            seen += batch.data[0].tolist()
            assert list(survey(source))
            assert len(seen) <= 20
    assert seen == [x.tolist() for x, _ in points()] * 2


def test_a_validation_stream_that_is_cut_short_starts_afresh():
    task = make_task(val_data=DataLoader(Stateful(30), 20), metrics={"y": lambda out, y: y})
    limit_rows(task.model, 10)
    with pytest.warns(TruefitWarning, match="Out of memory"):
        assert fit(task).metrics["y"] == pytest.approx(sum(y.item() for _, y in points(30)) / 30)


def test_validation_is_still_split_when_training_cannot_be():
    task = make_task(mlp(norm=True), val_data=DataLoader(points(30), 30))
    model, _ = plain_loop(task)
    failures = [torch.OutOfMemoryError("out of memory")]

    def fail_once(*_):
        if failures:
            raise failures.pop()

    task.model.register_forward_pre_hook(fail_once)
    limit_rows(task.model, 7)
    with pytest.warns(TruefitWarning, match="Out of memory"):
        assert fit(task, Plan()).plan == Plan(micro_batch=7, recompute=True)
    assert_same_state(task.model, model)


class HoldsAFunction(lr.LRScheduler):
    def __init__(self, optimizer):
        self.curve = lambda step: 1 / (1 + step)
        super().__init__(optimizer)

    def get_lr(self):
        return [base * self.curve(self.last_epoch) for base in self.base_lrs]


SCHEDULERS = {
    "lambda": lambda o: lr.LambdaLR(o, functools.partial(pow, 0.9)),
    "multiplicative": lambda o: lr.MultiplicativeLR(o, lambda _: 0.9),
    "sequential": lambda o: lr.SequentialLR(o, [lr.LinearLR(o, total_iters=2), lr.CosineAnnealingLR(o, 5)], [2]),
    "chained": lambda o: lr.ChainedScheduler([lr.MultiStepLR(o, [2, 4]), lr.ExponentialLR(o, 0.9)]),
    "cyclic": lambda o: lr.CyclicLR(o, 0.01, 0.1, 2, mode="triangular2"),
    "one cycle": lambda o: lr.OneCycleLR(o, 0.1, 10),
    "restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 2, 2),
    "swa": lambda o: torch.optim.swa_utils.SWALR(o, 0.01, 3),
    "holds a function": HoldsAFunction,
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_kind_of_scheduler(name, tmp_path):
    for limit in (1, 2, 3, 6):
        run = fit(make_task(scheduler=SCHEDULERS[name]), max_steps=limit, run_dir=tmp_path)
    assert_same_state(run.model, plain_loop(make_task(scheduler=SCHEDULERS[name]), 3)[0])


def test_a_scheduler_with_new_settings_is_followed(tmp_path):
    fit(make_task(scheduler=lambda o: lr.CosineAnnealingLR(o, 4)), max_steps=4, run_dir=tmp_path)
    with pytest.warns(TruefitWarning, match="T_max"):
        run = fit(make_task(scheduler=lambda o: lr.CosineAnnealingLR(o, 8)), max_steps=7, run_dir=tmp_path)
    assert run.lr == pytest.approx(0.05 * (1 + np.cos(np.pi * 6 / 8)))


def test_a_start_with_too_low_a_limit_says_so_and_costs_no_step_of_the_schedule(tmp_path):
    def build():
        return make_task(val_data=points(), scheduler=lambda o, total_steps: lr.LinearLR(o, 1, 0, total_steps))

    with pytest.raises(ConnectionError):
        fit(build(), max_steps=10, run_dir=tmp_path, checkpoint_every=1, callbacks=[Crash(6)])
    with pytest.warns(TruefitWarning) as caught:
        assert fit(build(), max_steps=2, run_dir=tmp_path).steps == 5
    assert any("step 5 is past" in str(warning.message) for warning in caught)
    with pytest.warns(TruefitWarning, match="schedule"):
        assert fit(build(), max_steps=10, run_dir=tmp_path).losses == fit(build(), max_steps=10).losses


def test_another_ranking_or_drop_last_is_refused(tmp_path):
    fit(make_task(val_data=points()), run_dir=tmp_path)
    with pytest.raises(CheckpointError, match="best='min loss'"):
        fit(make_task(val_data=points()), run_dir=tmp_path, best="max loss")
    with pytest.raises(CheckpointError, match="drop_last"):
        fit(make_task(data=DataLoader(points(), 7, drop_last=True)), run_dir=tmp_path)


def test_a_state_that_cannot_be_saved_is_refused_before_training(tmp_path):
    class Unsavable(Callback):
        def state_dict(self):
            return {"thing": object()}

    with pytest.raises(CheckpointError, match="Unsavable.*thing"):
        fit(make_task(), run_dir=tmp_path, callbacks=[Unsavable(), Crash(1)])


def test_a_signal_saves_though_stderr_is_a_closed_pipe(tmp_path):
    class Signal(Callback):
        def on_update(self, run):
            (reader, writer), stderr = os.pipe(), os.dup(2)
            os.close(reader)
            os.dup2(writer, 2)
            try:
                signal.raise_signal(signal.SIGINT)
            finally:
                os.dup2(stderr, 2)
                os.close(stderr)
                os.close(writer)

    with pytest.raises(KeyboardInterrupt):
        fit(make_task(), run_dir=tmp_path, callbacks=[Signal()])
    assert steps_in(tmp_path) == [1]


class Broken(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        raise ConnectionError


class BrokenStream(IterableDataset):
    def __iter__(self):
        raise ConnectionError


@pytest.mark.parametrize("data", [Broken, BrokenStream])
def test_a_failed_run_leaves_no_worker(data):
    before = set(multiprocessing.active_children())
    with pytest.raises(ConnectionError) as held:
        fit(make_task(data=DataLoader(data(), 7, num_workers=1)))
    assert held.traceback
    assert set(multiprocessing.active_children()) <= before


def test_a_failed_run_leaves_no_writer_thread(tmp_path):
    pytest.importorskip("tensorboard")
    before = set(threading.enumerate())
    with pytest.raises(ConnectionError):
        fit(make_task(), callbacks=[TensorBoard(tmp_path), Crash(1)])
    assert set(threading.enumerate()) <= before


def test_no_batches_at_all_is_blamed_on_the_limit():
    with pytest.raises(DataError, match="limit_train_batches is 0"):
        fit(make_task(), max_steps=1, limit_train_batches=0)


def test_a_loader_with_no_length_lends_its_collate_to_validation():
    task = make_task(data=DataLoader(OwnIterator(), 7), val_data=points())
    model, _ = plain_loop(make_task())
    assert "loss" in fit(task).metrics
    assert_same_state(task.model, model)


def test_a_mode_that_a_callback_has_set_is_kept(tmp_path):
    class Freeze(Callback):
        def on_update(self, run):
            if run.steps == 2:
                run.model[1].eval()

    assert_resumes(lambda: make_task(mlp(norm=True)), tmp_path, 5, callbacks=[Freeze()])


def test_a_state_that_has_become_empty_is_restored(tmp_path):
    class Chores(Callback):
        def __init__(self):
            self.left = {"warm up": 1}

        def on_update(self, run):
            self.left = {}

        def state_dict(self):
            return self.left

        def load_state_dict(self, state):
            self.left = state

    for chores in (Chores(), Chores()):
        fit(make_task(), run_dir=tmp_path, callbacks=[chores])
        assert chores.left == {}


def test_an_epoch_that_closes_first_after_a_resume_steps_its_scheduler_quietly(tmp_path):
    def build():
        return make_task(data=OwnIterator(), batch_size=5, scheduler=SCHEDULERS["chained"], scheduler_interval="epoch")

    assert_resumes(build, tmp_path, 5)
