"""A user's sampler, made to depend on the seed and the epoch alone."""

import copy
import itertools
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Sampler

from truefit.core.errors import warn
from truefit.core.randomness import aside, derive_seed, seed_all

_CONTAINERS = (list, dict, np.ndarray)
_COUNTER = re.compile("epoch|seed|pass|round", re.IGNORECASE)


def for_epoch(sampler: Any, epoch: int, generator: torch.Generator, dataset: Any) -> Any:
    """A copy that is set to the epoch, and shares with the original nothing that reading it is likely to change."""

    def own(value: Any) -> Any:
        if value is dataset:
            return value
        if isinstance(value, torch.Generator):
            return generator
        if isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
            seed = int(torch.randint(2**32, (), generator=generator))
            return np.random.default_rng(seed) if isinstance(value, np.random.Generator) else type(value)(seed)
        if isinstance(value, Sampler):
            return for_epoch(value, epoch, generator, dataset)
        # Lists of indices, and buckets of them, are often shuffled in place.
        if type(value) is list:
            return list(map(own, value)) if value and isinstance(value[0], (*_CONTAINERS, Sampler)) else value.copy()
        if isinstance(value, dict):
            copied = copy.copy(value)
            if isinstance(next(iter(value.values()), None), (*_CONTAINERS, Sampler)):
                copied.update({key: own(item) for key, item in value.items()})
            return copied
        return value.copy() if type(value) is np.ndarray and value.dtype.kind in "iu" else value

    if isinstance(sampler, IterableDataset | Sequence) or not hasattr(sampler, "__dict__"):
        return sampler
    sampler = copy.copy(sampler)
    for name, value in vars(sampler).items():
        vars(sampler)[name] = for_epoch(value, epoch, generator, dataset) if name == "sampler" else own(value)
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    return sampler


def drawn(groups: Iterable[Any], seed: int, epoch: int) -> Iterator[list[Any]]:
    """Reads a sampler lazily, since it may be endless, with the global generators seeded for each draw."""
    iterator = None
    for number in itertools.count():
        with aside():
            seed_all(derive_seed(seed, "sampler", epoch, number))
            iterator = iter(groups) if iterator is None else iterator
            group = next(iterator, None)
        if group is None:
            return
        yield list(group)


def counters(sampler: Any) -> dict[str, int]:
    """The numbers by which a sampler that cannot be told the epoch might be counting it."""
    found = {} if hasattr(sampler, "set_epoch") else getattr(sampler, "__dict__", {})
    return {name: value for name, value in found.items() if type(value) is int and _COUNTER.search(name)}


def warn_if_it_counts_epochs(sampler: Any, before: dict[str, int]) -> None:
    for name, value in list(before.items()):
        if getattr(sampler, name, None) == value + 1:
            before.clear()  # once is enough
            warn(
                f"{type(sampler).__name__} counts its passes in {name!r}, but each epoch reads a fresh copy of it, so "
                "that the run can be resumed. Give it a set_epoch(epoch) method, or every epoch may have one order."
            )
