"""Data sets made of a function, and reading them with and without a fork."""

import itertools

import torch
from torch.utils.data import Dataset, default_collate

from tests.support import mlp
from truefit import Plan, Task
from truefit.core.randomness import CPU
from truefit.data.source import Source

AHEAD = Plan(prefetch=True)


class Made(Dataset):
    def __init__(self, make, length=48):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def read(data, change=lambda: None, *, at=(6,), epochs=1, **options):
    """`change` comes after so many batches. The seventh is the fork's sixth, which is not one of those checked."""
    source, found = Source(Task(mlp(), data, **{"batch_size": 4, "shuffle": False} | options)), []
    source.follow(AHEAD, CPU, lambda: None)
    try:
        for epoch in range(epochs):
            for batch in source.batches(epoch):
                found.append(batch.data)
                if len(found) in at:
                    change()
    finally:
        source.close()
    return found


def read_plainly(data, change=lambda: None, *, at=(6,), epochs=1, collate=default_collate):
    found = []
    for _, start in itertools.product(range(epochs), range(0, len(data), 4)):
        found.append(collate([data[index] for index in range(start, min(start + 4, len(data)))]))
        if len(found) in at:
            change()
    return found


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)
