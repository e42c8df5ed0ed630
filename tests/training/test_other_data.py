"""A run must not resume on other data, and must resume on the same data however that is made."""

import random
import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler, TensorDataset, default_collate

from tests.data.test_streams import Once, collate, hub
from tests.support import assert_same_state, fit, make_task, plain_loop, points
from truefit import Callback, CheckpointError, Plan

ROWS = points(640)


class Made(Dataset):
    def __init__(self, rows, change=lambda x: x):
        self.rows, self.change = rows, change

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.change(self.rows[index][0]), self.rows[index][1]


class Streamed(IterableDataset):
    def __init__(self, rows, change=lambda x: x):
        self.rows, self.change = rows, change

    def __iter__(self):
        return ((self.change(x), y) for x, y in self.rows)


def tensors(rows):
    return TensorDataset(*default_collate(rows))


def sampled(rows):
    return DataLoader(Made(rows), 32, sampler=SubsetRandomSampler(range(len(rows))))


def train(data, run_dir, steps, plan=None, **options):
    task = make_task(data=data, **{"batch_size": 32, "shuffle": None, "collate": collate} | options)
    return fit(task, plan, max_steps=steps, run_dir=run_dir)


CHANGES = {
    "reversed": ROWS[::-1],
    "labels": [(x, (y + 1) % 3) for x, y in ROWS],
    "scaled": [(x * 1.1, y) for x, y in ROWS],
}


@pytest.mark.parametrize("kind", [list, tensors, Made, sampled, Streamed, hub])
@pytest.mark.parametrize("change", CHANGES)
def test_other_data_is_refused(kind, change, tmp_path):
    train(kind(ROWS), tmp_path, 12)
    train(kind(ROWS), tmp_path, 25)  # into the next epoch, and from a start that did not see the first rows
    with pytest.raises(CheckpointError, match="other train_data"):
        train(kind(CHANGES[change]), tmp_path, 30)
    assert train(kind(ROWS), tmp_path, 30).losses == train(kind(ROWS), None, 30).losses


def test_one_label_in_a_tensor_is_noticed(tmp_path):
    train(tensors(ROWS), tmp_path, 2, shuffle=False)
    (data := tensors(ROWS)).tensors[1][1] += 1
    with pytest.raises(CheckpointError, match=r"tensors\[1\] differs"):
        train(data, tmp_path, 4, shuffle=False)


def own_generator(chance):
    generator = random.Random()
    return lambda x: -x if generator.random() < chance else x


AUGMENTATIONS = {
    "seeded": lambda: lambda x: x + torch.rand(()) + np.random.rand() + random.random(),
    "unseeded": lambda: lambda x: x + np.random.default_rng().random(),
    "own generator": lambda: own_generator(0.5),
    "rare": lambda: own_generator(0.02),
}


@pytest.mark.parametrize("kind", [Made, Streamed])
@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_augmentation_is_not_other_data_and_hides_no_labels(kind, name, tmp_path):
    for steps in range(1, 6):
        assert train(kind(ROWS, AUGMENTATIONS[name]()), tmp_path, steps).steps == steps
    with pytest.raises(CheckpointError, match=r"sample\[1\]"):
        train(kind(CHANGES["labels"], AUGMENTATIONS[name]()), tmp_path, 9)


class Caching(Made):
    def __init__(self):
        super().__init__(ROWS)
        self.inputs, self.done = default_collate(ROWS)[0], np.zeros(len(ROWS), bool)

    def __getitem__(self, index):
        if not self.done[index]:
            self.inputs[index] += torch.rand(())
            self.done[index] = True
        return self.inputs[index], self.rows[index][1]


class Drawing(Made):
    def __init__(self):
        super().__init__(ROWS)
        self.generator = torch.Generator().manual_seed(0)

    def __getitem__(self, index):
        return self.rows[index][0] + torch.rand((), generator=self.generator), self.rows[index][1]


@pytest.mark.parametrize("build", [Caching, Drawing, lambda: Once(ROWS)])
def test_the_look_changes_no_update(build, tmp_path):
    assert train(build(), tmp_path, 20).losses == train(build(), None, 20).losses


def test_a_cache_may_be_full_or_empty(tmp_path):
    train(data := Caching(), tmp_path, 21)
    train(data, tmp_path, 22)
    assert train(Caching(), tmp_path, 23).steps == 23


@pytest.mark.parametrize("kind", [Made, Streamed])
@pytest.mark.parametrize("hook", ["on_start", "on_update"])
def test_a_callback_may_change_the_data_set(kind, hook, tmp_path):
    class Scale:
        factor = 1

        def __call__(self, x):
            return x * self.factor

    def grow(_, run):
        run.task.train_data.change.factor = 2

    used, callback = kind(ROWS, Scale()), type("Grow", (Callback,), {hook: grow})()
    for steps, data in enumerate([used, used, kind(ROWS, Scale())], 1):
        task = make_task(data=data, batch_size=32, shuffle=None)
        assert fit(task, max_steps=steps, run_dir=tmp_path, callbacks=[callback]).steps == steps


def test_a_moved_folder_and_other_rounding_are_the_same_data(tmp_path):
    def files(folder, noise):
        return [{"x": x + noise, "y": y, "path": f"{folder}/{n}.png"} for n, (x, y) in enumerate(ROWS)]

    def pair(samples):
        return default_collate([(sample["x"], sample["y"]) for sample in samples])

    train(files("/here", 0), tmp_path / "a", 2, collate=pair)
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert train(files("/else/where", 1e-6), tmp_path / "b", 4, collate=pair).steps == 4


@pytest.mark.slow
def test_workers_plans_and_replicas_see_the_same_data(tmp_path):
    for steps, (workers, plan) in enumerate([(0, None), (1, Plan(micro_batch=4)), (0, Plan(replicas=2)), (0, None)], 1):
        run = train(DataLoader(Made(ROWS[:128]), 32, num_workers=workers), tmp_path, steps, plan)
    assert_same_state(run.model, plain_loop(make_task(data=ROWS[:128], batch_size=32))[0], 1e-12)
