import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, WeightedRandomSampler

from tests.support import mlp
from truefit import ConfigError, Task
from truefit.data.source import Source


def noise():
    return random.random() + np.random.rand() + torch.rand(()).item()


class Noisy(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index + noise() / 3


class Stream(IterableDataset):
    def __iter__(self):
        return (index + noise() / 3 for index in range(10))


def read(data, epoch=0, start=0, **options):
    source = Source(Task(mlp(), data, **options))
    try:
        return [torch.as_tensor(batch.data).tolist() for batch in source.batches(epoch, start)]
    finally:
        source.close()


def test_unshuffled_order_keeps_the_short_last_batch():
    assert read(list(range(5)), batch_size=2, shuffle=False) == [[0, 1], [2, 3], [4]]


def test_the_order_depends_on_seed_and_epoch_alone():
    first = read(list(range(20)))
    torch.manual_seed(123)
    assert read(list(range(20))) == first
    assert sorted(first[0]) == list(range(20)) != first[0]
    assert first != read(list(range(20)), epoch=1)
    assert first != read(list(range(20)), seed=1)


def test_tensors_are_sliced_in_the_order_of_any_other_data_set():
    sliced = Source(Task(mlp(), TensorDataset(torch.arange(9)), batch_size=4)).batches(0)
    assert [batch.data[0].tolist() for batch in sliced] == read(list(range(9)), batch_size=4)


def collate(samples):
    return torch.tensor(samples) + noise()


@pytest.mark.parametrize("data", [Noisy(), Stream()])
def test_augmentation_depends_on_neither_workers_nor_the_start(data):
    alone = read(data, batch_size=4, shuffle=False, collate=collate)
    assert read(DataLoader(data, 4, num_workers=2, collate_fn=collate)) == alone
    assert read(data, start=1, batch_size=4, shuffle=False, collate=collate) == alone[1:]
    assert read(data, epoch=1, batch_size=4, shuffle=False, collate=collate) != alone
    assert len({value % 1 for batch in alone for value in batch}) == 10


def test_loading_draws_nothing_from_the_models_generators():
    task = Task(mlp(), DataLoader(Noisy(), 4, shuffle=True))
    before = (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2])
    assert len(list(Source(task).batches(0))) == 3
    assert (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]) == before


def test_a_loaders_settings_are_honoured():
    numbers = list(range(7))
    assert read(DataLoader(numbers, 3, drop_last=True)) == [[0, 1, 2], [3, 4, 5]]
    assert read(DataLoader(numbers, 2, sampler=[6, 1, 3])) == [[6, 1], [3]]
    assert read(DataLoader(numbers, batch_sampler=[[5], [0, 2, 4]])) == [[5], [0, 2, 4]]
    assert read(DataLoader(numbers, 4, collate_fn=lambda samples: [sum(samples)])) == [[6], [15]]
    assert read(DataLoader(numbers, 2), batch_size=5) == [[0, 1, 2, 3, 4], [5, 6]]
    assert read(DataLoader([torch.ones(2), torch.zeros(1)], batch_size=None)) == [[1, 1], [0]]


def test_a_random_sampler_is_seeded_by_the_epoch():
    loader = DataLoader(list(range(50)), 10, sampler=WeightedRandomSampler([0] * 25 + [1] * 25, 10))
    assert read(loader) == read(loader) != read(loader, epoch=1)
    assert min(read(loader)[0]) >= 25


def test_an_iterable_cannot_be_shuffled():
    with pytest.raises(ConfigError, match="shuffle=True"):
        read(Stream(), shuffle=True)
