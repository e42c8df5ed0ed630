"""Loading and collating the samples of one batch, with the generators seeded from its place in the data."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from truefit.batches.batch import Batch
from truefit.batches.batch_dim import BatchDim, rows_first
from truefit.batches.share import Share
from truefit.core import tree
from truefit.core.errors import ConfigError, DataError
from truefit.core.randomness import aside, derive_seed, seed_all
from truefit.core.reach import generators_in
from truefit.data.graph_data import collate_with_graphs
from truefit.data.mixup import unmixed
from truefit.data.slicing import Slicer, can_slice

AS_READY_BATCHES = "Pass DataLoader({}, batch_size=None), and give the Task no batch_size."
_END = object()
_MOST_PARTS = 64  # looking at more would cost more than seeding does
_STORES = frozenset({list, tuple, range, Tensor, np.ndarray, np.memmap, TensorDataset})


class Job(NamedTuple):
    epoch: int
    number: int  # of the batch in its epoch
    position: int  # of its first sample
    indices: list[Any]
    own: range | None = None  # the only rows that are to be loaded

    @classmethod
    def of(cls, epoch: int, position: int, size: int, chosen: Any) -> "Job":
        """One of an epoch's batches of `size`."""
        return cls(epoch, position // size, position, chosen.tolist() if isinstance(chosen, Tensor) else list(chosen))


class Jobs:
    """The sampler of the worker pool, which outlives the epochs."""

    def __init__(self) -> None:
        self.pending: Iterator[Job] = iter(())

    def __iter__(self) -> Iterator[Job]:
        return self.pending


def as_is(batch: Any) -> Any:
    return batch


def end_workers(iterator: Any) -> None:
    """torch ends them when a loader's iterator is collected, which a traceback can put off for good."""
    getattr(iterator, "_shutdown_workers", lambda: None)()


class Reader(Dataset[Batch]):
    """Turns a Job into a Batch, in this process or in a loader's worker."""

    def __init__(
        self,
        name: str,
        dataset: Any,
        collate: Callable[[Any], Any] | None,
        seed: int,
        *,
        ready_made: bool,
        batch_dim: BatchDim,
    ) -> None:
        self.name, self.dataset, self.ready_made = name, dataset, ready_made
        self._collate, self._seed, self._batch_dim = collate, seed, batch_dim
        # Told of an iterable's samples, by epoch and position. Position -1, with no sample, comes before each pass.
        self.on_sample: Callable[[int, int, Any], None] | None = None
        self._holds_graphs: bool | None = None
        self._stacks = collate is default_collate and not ready_made
        if self._stacks and batch_dim != 0:
            raise ConfigError(
                f"batch_dim={batch_dim!r} says where collate puts the rows, and the samples of {name} are stacked with "
                "the rows first. Give the Task a collate, such as pad_sequence, or a DataLoader of ready batches."
            )
        self.slicer = Slicer(dataset) if self._stacks and can_slice(dataset) else None

    @cached_property
    def keeps_rows_apart(self) -> bool:
        """Whether some of a batch's rows can be made without the others. A generator of its own would repeat."""
        return self._stacks and not generators_in(self.dataset)

    def __getitem__(self, job: Job) -> Batch:
        if (own := job.own) is not None and not self._holds_graphs:
            part, rows = None, own or range(self._holds_graphs is None)  # with none of its own, it looks at one
            if rows:
                part = self[Job(job.epoch, job.number, job.position + rows.start, job.indices[rows.start : rows.stop])]
                self._holds_graphs = part.graph_sizes is not None
            if not self._holds_graphs:  # graphs are cut by the sizes of them all
                return Share(part.data if part and own else None, len(job.indices), own=own, indices=repr(job.indices))
        if self.slicer is not None and (batch := self.slicer.batch(job.indices)) is not None:
            return batch
        dataset = self.dataset
        if draws_nothing(dataset):  # seeding takes longer than reading such a sample
            with nullcontext() if self._stacks else aside():
                return self.collate([dataset[index] for index in job.indices], job.epoch, job.number)
        with aside():
            samples = []
            for position, index in enumerate(job.indices, job.position):
                self.seed_sample(job.epoch, position)
                samples.append(dataset[index])
            return self.collate(samples, job.epoch, job.number)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"on_sample": None}  # a worker has nobody to tell

    def seed_sample(self, epoch: int, position: int) -> None:
        seed_all(derive_seed(self._seed, "sample", epoch, position))

    def collate(self, samples: list[Any], epoch: int, number: int) -> Batch:
        if self._stacks:
            try:
                return Batch(collate_with_graphs(samples), len(samples))
            except (RuntimeError, TypeError, KeyError) as error:
                way_out = "Give the Task a collate function that pads or converts them."
                if all(map(may_be_a_batch, samples)):
                    way_out = (
                        f"Is {self.name} made of ready batches? {AS_READY_BATCHES.format(self.name)} "
                        f"Or are they samples, such as sequences? {way_out}"
                    )
                raise DataError(
                    f"The samples of batch {number + 1} of {self.name} cannot be stacked: {error}\n{way_out}"
                ) from None
        seed_all(derive_seed(self._seed, "collate", epoch, number))
        given = samples[0] if self.ready_made else samples
        with unmixed() if self.name == "val_data" else nullcontext():
            data = self._collate(given) if self._collate else given
        return Batch(rows_first(data, self._batch_dim), None if self.ready_made else len(samples))


class StreamReader(IterableDataset[Batch]):
    """One epoch of an iterable, from batch number `start`.

    `begin` starts the pass. With `replay` it reads its way there; otherwise the iterable is there already.
    """

    def __init__(
        self,
        reader: Reader,
        begin: Callable[[], Iterator[Any]],
        size: int,
        drop_last: bool,
        epoch: int,
        start: int,
        *,
        replay: bool,
    ) -> None:
        self._reader, self._begin, self._size, self._drop_last = reader, begin, size, drop_last
        self._epoch, self._start, self._replay = epoch, start, replay

    def __iter__(self) -> Iterator[Batch]:
        reader, epoch = self._reader, self._epoch
        if reader.on_sample is not None:
            reader.on_sample(epoch, -1, None)
        with aside():
            reader.seed_sample(epoch, -1)
            stream = self._begin()
        for number in itertools.count(0 if self._replay else self._start):
            with aside():
                samples = list(self._samples(stream, number))
                if not samples or (self._drop_last and len(samples) < self._size):
                    return
                batch = reader.collate(samples, epoch, number) if number >= self._start else None
            short = len(samples) < self._size
            del samples
            if batch is not None:
                yield batch
            if short:
                return

    def _samples(self, stream: Iterator[Any], number: int) -> Iterator[Any]:
        for position in range(number * self._size, (number + 1) * self._size):
            self._reader.seed_sample(self._epoch, position)
            if (sample := next(stream, _END)) is _END:
                return
            if self._reader.on_sample is not None:
                self._reader.on_sample(self._epoch, position, sample)
            yield sample


def may_be_a_batch(sample: Any) -> bool:
    """Whether its arrays have the same number of rows, and some row is more than a number."""
    arrays = [leaf for leaf in tree.leaves(sample) if isinstance(leaf, Tensor | np.ndarray)]
    return any(array.ndim > 1 for array in arrays) and len({array.shape[:1] for array in arrays}) == 1


def draws_nothing(dataset: Any) -> bool:
    """Whether reading it runs no code of the user's."""
    if type(dataset) is Subset:
        return type(dataset.indices) in _STORES and draws_nothing(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return len(dataset.datasets) <= _MOST_PARTS and all(map(draws_nothing, dataset.datasets))
    return type(dataset) in _STORES
