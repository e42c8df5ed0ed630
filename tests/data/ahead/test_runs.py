"""`Plan(prefetch=True)` gives the batches of a run without it, whatever happens to the run."""

import itertools
import multiprocessing
import os
import random
import signal
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import IterableDataset, get_worker_info

from tests.data.ahead.toys import AHEAD, Made, assert_same, read, read_plainly
from tests.support import assert_trains_like_plain_loop, fit, make_task, mlp, points
from truefit import Callback, Plan, Task
from truefit.core.errors import TruefitWarning
from truefit.data import Mixup, forked
from truefit.data.source import Source


def noisy_task():
    def noisy(index):
        return rows[index][0] + torch.randn(4) + np.random.rand() + random.random(), rows[index][1]

    rows, mixup = points(46), Mixup(0.5)
    options = {"collate": mixup, "loss": mixup.loss, "batch_size": 4, "shuffle": True}
    return make_task(mlp(dropout=0.3), Made(noisy, 46), points(), **options)


@pytest.mark.parametrize("plan", [AHEAD, Plan(prefetch=True, micro_batch=3)], ids=str)
def test_it_trains_like_a_plain_loop(plan, taken):
    assert_trains_like_plain_loop(make_task(data=points(40)), plan)
    assert len(taken) == 10  # all but the first of each epoch


def test_augmented_data_gives_the_same_bits_over_resumes_and_changes_of_plan(tmp_path, taken):
    expected = fit(noisy_task(), Plan(), max_epochs=3).losses
    assert fit(noisy_task(), AHEAD, max_epochs=3).losses == expected
    assert len(taken) == 33
    for steps, plan in ((5, AHEAD), (15, AHEAD), (20, Plan()), (36, AHEAD)):
        run = fit(noisy_task(), plan, max_steps=steps, run_dir=tmp_path)
    assert run.losses == expected


def test_a_tighter_plan_in_mid_run_goes_on_with_the_same_data(taken):
    def train(plan):
        def fail_once(module, inputs):
            if next(calls) == 5:
                raise torch.OutOfMemoryError

        task, calls = noisy_task(), itertools.count()
        task.model.register_forward_pre_hook(fail_once)
        with pytest.warns(TruefitWarning, match="Out of memory"):
            return fit(task, plan)

    run = train(AHEAD)
    assert (run.plan, run.losses) == (Plan(micro_batch=2, prefetch=True), train(Plan()).losses)
    assert len(taken) == 10


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_end_of_the_fork_costs_only_time(number):
    class End(Callback):
        def on_update(self, run):
            if run.steps == 3:
                (fork,) = set(multiprocessing.active_children()) - before
                os.kill(fork.pid, number)

    before = set(multiprocessing.active_children())
    assert fit(noisy_task(), AHEAD, callbacks=[End()]).losses == fit(noisy_task()).losses


def test_sigterm_to_both_processes_saves(tmp_path):
    class Terminate(Callback):
        def on_update(self, run):
            if run.steps == 4:
                (fork,) = set(multiprocessing.active_children()) - before
                os.kill(fork.pid, signal.SIGTERM)
                signal.raise_signal(signal.SIGTERM)

    before = set(multiprocessing.active_children())
    with pytest.raises(SystemExit):
        fit(noisy_task(), AHEAD, run_dir=tmp_path, callbacks=[Terminate()])
    assert (tmp_path / "checkpoints" / "step-4").is_dir()
    assert fit(noisy_task(), AHEAD, run_dir=tmp_path).losses == fit(noisy_task()).losses


def test_an_error_in_the_data_comes_as_it_is_and_when_it_is_due():
    def sample(index):
        if index == 26:
            raise ConnectionError(7, "gone")
        return rows[index]

    class Count(Callback):
        def on_update(self, run):
            self.steps = run.steps

    rows = points(48)
    assert fit(make_task(data=Made(sample), batch_size=4), AHEAD, max_steps=6).steps == 6
    with pytest.raises(ConnectionError) as held:
        fit(make_task(data=Made(sample), batch_size=4), AHEAD, callbacks=[count := Count()])
    assert (held.value.args, held.traceback[-1].name, count.steps) == ((7, "gone"), "sample", 6)


def test_a_step_that_changes_the_data_set_is_followed():
    def train(plan):
        def step(model, batch):
            loss = F.cross_entropy(model(batch[0]), batch[1])
            scale[0] = loss.item()
            return loss

        scale, rows = [1.0], points(48)
        data = Made(lambda index: (rows[index][0] * scale[0], rows[index][1]))
        return fit(make_task(data=data, step=step, batch_size=4), plan, max_epochs=2).losses

    assert train(AHEAD) == train(Plan())


def test_a_data_set_cannot_tell_where_it_is_read(taken):
    assert torch.cat(read(Made(lambda index: get_worker_info() is None))).all()
    assert len(taken) == 11


def test_batches_of_any_size_and_layout_come_whole(taken):
    def collate(samples):
        image = torch.full((4, 2, 3, 3), samples[0]).contiguous(memory_format=torch.channels_last)
        large = torch.ones(400_000 if samples[0] == 24 else 0)
        return {"image": image, "large": large, "odd": torch.ones(3, dtype=torch.bool), "array": np.array(samples)}

    assert_same(read(Made(int), collate=collate), read_plainly(Made(int), collate=collate))
    assert len(taken) == 11


@pytest.mark.parametrize("leaf", [object(), lambda: None], ids=["no copy will do", "it cannot be sent"])
def test_a_batch_with_other_objects_is_loaded_in_process(leaf):
    assert all(batch[1] is leaf for batch in read(Made(int), collate=lambda samples: (torch.tensor(samples), leaf)))


def test_a_fork_that_hangs_is_given_up(monkeypatch):
    parent = os.getpid()
    monkeypatch.setattr(forked, "_LEAST_PATIENCE_SECONDS", 0.1)
    assert torch.cat(read(Made(lambda i: i if os.getpid() == parent else signal.pause()))).tolist() == list(range(48))


def test_an_iterable_and_a_daemons_data_are_loaded_in_process(taken, monkeypatch):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(48))

    assert_same(read(Stream()), read_plainly(Made(int)))
    monkeypatch.setattr(multiprocessing, "current_process", lambda: types.SimpleNamespace(daemon=True))
    assert_same(read(Made(int)), read_plainly(Made(int)))
    assert not taken


def test_ctrl_c_saves_and_leaves_no_process(tmp_path):
    class Interrupt(Callback):
        def on_update(self, run):
            if run.steps == 4:
                (fork,) = set(multiprocessing.active_children()) - before
                os.kill(fork.pid, signal.SIGINT)
                signal.raise_signal(signal.SIGINT)

    before = set(multiprocessing.active_children())
    with pytest.raises(KeyboardInterrupt):
        fit(noisy_task(), AHEAD, run_dir=tmp_path, callbacks=[Interrupt()])
    assert (tmp_path / "checkpoints" / "step-4").is_dir()


def test_the_fork_ends_by_itself_if_its_parent_is_killed():
    source = Source(Task(mlp(), Made(int), batch_size=4))
    loader = forked.ForkedLoader(source.reader, source.jobs(0), source.reader.fingerprint(), next(source.peek()), 0)
    loader._pipe.close()  # all that it sees of that
    assert os.waitid(os.P_PID, loader._process.pid, os.WEXITED | os.WNOWAIT).si_status == 0
    loader.close()
