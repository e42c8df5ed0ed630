"""`Plan(prefetch=True)` gives the batches of a run without it, whatever happens to the run."""

import itertools
import multiprocessing
import random
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import Dataset

from tests.support import assert_trains_like_plain_loop, fit, make_task, mlp, points
from truefit import Callback, Plan, TruefitWarning, find_plan
from truefit.data import Mixup

PREFETCH = Plan(prefetch=True)


class Made(Dataset):
    def __init__(self, make, length=48):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def noisy_task():
    def noisy(index):
        return rows[index][0] + torch.randn(4) + np.random.rand() + random.random(), rows[index][1]

    rows, mixup = points(46), Mixup(0.5)
    options = {"collate": mixup, "loss": mixup.loss, "batch_size": 4, "shuffle": True}
    return make_task(mlp(dropout=0.3), Made(noisy, 46), points(), **options)


@pytest.mark.parametrize("plan", [PREFETCH, Plan.from_json('{"prefetch": true, "micro_batch": 3}')], ids=str)
def test_it_trains_like_a_plain_loop(plan):
    assert assert_trains_like_plain_loop(make_task(data=points(40)), plan).plan == plan


def test_it_starts_no_process_and_points_to_workers_once(capsys):
    class Alone(Callback):
        def on_update(self, run):
            assert set(multiprocessing.active_children()) <= before

    before = set(multiprocessing.active_children())
    fit(noisy_task(), PREFETCH, max_epochs=2, progress=True, callbacks=[Alone()])
    assert capsys.readouterr().err.count("DataLoader with num_workers") == 1


def test_the_planner_leaves_it_off_for_slow_data():
    def waiting(index):
        time.sleep(0.002)
        return rows[index % 4]

    rows = points(4)
    assert not find_plan(make_task(data=Made(waiting, 2000), batch_size=2), "100GB", device="cpu").prefetch


def test_augmented_data_gives_the_same_bits_over_resumes_and_changes_of_plan(tmp_path):
    expected = fit(noisy_task(), Plan(), max_epochs=3).losses
    assert fit(noisy_task(), PREFETCH, max_epochs=3).losses == expected
    for steps, plan in ((5, PREFETCH), (15, PREFETCH), (20, Plan()), (36, PREFETCH)):
        run = fit(noisy_task(), plan, max_steps=steps, run_dir=tmp_path)
    assert run.losses == expected


def test_a_tighter_plan_in_mid_run_goes_on_with_the_same_data():
    def train(plan):
        def fail_once(module, inputs):
            if next(calls) == 5:
                raise torch.OutOfMemoryError

        task, calls = noisy_task(), itertools.count()
        task.model.register_forward_pre_hook(fail_once)
        with pytest.warns(TruefitWarning, match="Out of memory"):
            return fit(task, plan)

    run = train(PREFETCH)
    assert (run.plan, run.losses) == (Plan(micro_batch=2, prefetch=True), train(Plan()).losses)


def test_an_error_in_the_data_comes_as_it_is_and_when_it_is_due():
    def sample(index):
        if index == 26:
            raise ConnectionError(7, "gone")
        return rows[index]

    class Count(Callback):
        def on_update(self, run):
            self.steps = run.steps

    rows = points(48)
    assert fit(make_task(data=Made(sample), batch_size=4), PREFETCH, max_steps=6).steps == 6
    with pytest.raises(ConnectionError) as held:
        fit(make_task(data=Made(sample), batch_size=4), PREFETCH, callbacks=[count := Count()])
    assert (held.value.args, held.traceback[-1].name, count.steps) == ((7, "gone"), "sample", 6)


def test_a_change_to_the_data_set_is_in_the_very_next_batch():
    def step(model, batch):
        firsts.append(batch[0][0, 0].item())
        shift[0] += 100
        return F.cross_entropy(model(batch[0]), batch[1])

    shift, firsts = [0], []
    data = Made(lambda index: (torch.full((4,), index + shift[0], dtype=torch.float64), 0))
    fit(make_task(data=data, step=step, batch_size=4), PREFETCH)
    assert firsts == [104 * number for number in range(12)]
