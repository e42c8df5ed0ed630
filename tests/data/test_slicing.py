import multiprocessing

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
    random_split,
)

from tests.support import fit, make_task, mlp, plain_loop, points
from truefit import Plan, Task
from truefit.data.source import Source


def tensors():
    rows = torch.arange(12 * 6.0).view(12, 6)
    return TensorDataset(rows, torch.arange(12), rows > 20)


class Reversed(Subset):
    def __getitem__(self, index):
        return super().__getitem__(len(self) - 1 - index)

    def __getitems__(self, indices):
        return [self[index] for index in indices]


DATA = {
    "whole": tensors,
    "transposed": lambda: TensorDataset(torch.rand(5, 12).T),
    "channels last": lambda: TensorDataset(torch.rand(12, 3, 3, 2).permute(0, 3, 1, 2)),
    "one channel, last": lambda: TensorDataset(torch.rand(12, 3, 3, 1).permute(0, 3, 1, 2)),
    "split": lambda: random_split(tensors(), [7, 5])[0],
    "nested": lambda: Subset(random_split(tensors(), [9, 3])[0], range(1, 8)),
    "a run": lambda: Subset(Subset(tensors(), range(2, 12)), range(1, 8)),
    "every other": lambda: Subset(tensors(), range(11, 0, -2)),
    "by a tensor": lambda: Subset(Subset(tensors(), torch.randperm(12)), torch.tensor([3, 3, 9, 0, -1])),
    "by an array": lambda: Subset(tensors(), np.array([5, 1, 7, 2, 2], dtype=np.uint8)),
    "from the end": lambda: Subset(tensors(), range(-3, 3)),
    "by groups": lambda: Subset(tensors(), [[0, 1], [4, 2], [3, 3]]),
    "a subclass": lambda: Reversed(tensors(), range(7)),
    "joined": lambda: ConcatDataset([tensors(), Subset(tensors(), [4, 1])]),
}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("name", DATA)
def test_a_batch_is_what_default_collate_makes(name, shuffle):
    data = DATA[name]()
    order = Source(Task(mlp(), list(range(len(data))), batch_size=4, shuffle=shuffle)).batches(1)
    expected = [default_collate([data[index] for index in batch.data.tolist()]) for batch in order]
    source = Source(Task(mlp(), data, batch_size=4, shuffle=shuffle))
    for batches in (source.batches(1), source.peek(1)):
        found = [batch.data for batch in batches]
        assert {type(batch) for batch in found} == {list}
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)


def test_rows_beyond_the_tensors_are_an_error():
    with pytest.raises(IndexError):
        list(Source(Task(mlp(), Subset(tensors(), range(10, 14)), shuffle=False)).batches(0))


def test_replaced_tensors_and_indices_are_seen_at_once():
    data = Subset(TensorDataset(torch.arange(6)), range(6))
    batches = Source(Task(mlp(), data, batch_size=2, shuffle=False)).batches(0)
    assert next(batches).data[0].tolist() == [0, 1]
    data.dataset.tensors = (torch.arange(6) * 10,)
    assert next(batches).data[0].tolist() == [20, 30]
    data.indices = [5, 4, 3, 2, 1, 0]
    assert next(batches).data[0].tolist() == [10, 0]


@pytest.mark.parametrize("plan", [Plan(), Plan(micro_batch=3)], ids=str)
def test_a_step_that_writes_to_its_batch_leaves_the_data_alone(plan):
    def step(model, batch):
        return F.cross_entropy(model(batch[0].mul_(2)), batch[1])

    data = TensorDataset(*default_collate(points()))
    _, losses = plain_loop(make_task(step=step), 2)
    run = fit(make_task(data=data, val_data=data, step=step), plan, max_epochs=2)
    assert run.losses == pytest.approx(losses, rel=1e-9)
    assert torch.equal(data.tensors[0], default_collate(points())[0])


def add_one(worker):
    get_worker_info().dataset.dataset.tensors[0].add_(1)


def own_collate(samples):
    return default_collate(samples)


def test_workers_start_only_where_they_could_be_noticed():
    def read(**options):
        before = set(multiprocessing.active_children())
        source = Source(Task(mlp(), DataLoader(TensorDataset(torch.arange(3)), 3, num_workers=1, **options)))
        try:
            (batch,) = source.batches(0)
            return batch.data[0].tolist(), source.workers, len(set(multiprocessing.active_children()) - before)
        finally:
            source.close()

    assert read() == ([0, 1, 2], 0, 0)
    assert read(worker_init_fn=add_one) == ([1, 2, 3], 1, 1)
    assert read(collate_fn=own_collate) == ([0, 1, 2], 1, 1)
