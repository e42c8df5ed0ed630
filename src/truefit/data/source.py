"""Batches that depend on the seed, the epoch and the position alone: not on workers, plans or restarts."""

import copy
import itertools
import math
import multiprocessing
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from truefit.batches.batch import Batch
from truefit.batches.share import portion
from truefit.batches.uploads import pinned
from truefit.core import tree
from truefit.core.errors import ConfigError, DataError, warn
from truefit.core.plan import Plan
from truefit.core.protocols import is_map_style
from truefit.core.randomness import aside, derive_seed
from truefit.core.state import identical
from truefit.data import graph_data, samplers
from truefit.data.reading import Job, Jobs, Reader, StreamReader, as_is, end_workers
from truefit.data.slicing import Slicer
from truefit.data.streams import Opener, Stream
from truefit.integrations.pyg import structure as pyg
from truefit.task import Task, validation_sets

_DEFAULT_BATCH_SIZE = 32
_FORKED_WORKER, _SPAWNED_WORKER = 40_000_000, 300_000_000
_WORKER_OPTIONS = ("worker_init_fn", "prefetch_factor", "multiprocessing_context", "timeout", "pin_memory")


class Source:
    """The training or validation data of a Task.

    Attributes:
        replica: this process's number among so many replicas, whose rows alone `batches` loads where it can.
        reader: loads and collates the samples of a batch.
        stream: keeps the place of an iterable, and what has been read ahead from it.
    """

    def __init__(self, task: Task, *, validation: bool = False) -> None:
        self.validation, self.replica = validation, (0, 1)
        self.name = "val_data" if validation else "train_data"
        given = task.val_data if validation else task.train_data
        data = graph_data.as_data_set(given, shuffle=not validation)
        loader = data if isinstance(data, DataLoader) else None
        # A subclass with an __iter__ of its own does work that its settings do not show.
        opaque = loader is not None and type(loader).__iter__ is not DataLoader.__iter__
        self.dataset: Any = data if loader is None or opaque else loader.dataset
        self.indexed = not opaque and is_map_style(self.dataset)
        self._loader = None if opaque else loader
        self.seed = derive_seed(task.seed, self.name)
        self._shuffle = False if validation and loader is None else None if validation else task.shuffle
        self.drop_last = self._loader is not None and self._loader.drop_last

        # None: the loader decides what a batch is, with a batch sampler or with items that are batches already.
        self.batch_size: int | None
        if loader is None:
            self.batch_size = task.batch_size or _own_batch_size(task.train_data) or _DEFAULT_BATCH_SIZE
        elif opaque or loader.batch_size is None:
            self.batch_size = None
        else:
            self.batch_size = loader.batch_size if validation else task.batch_size or loader.batch_size
        if not validation:
            self._refuse_what_cannot_apply(task, loader, opaque)

        ready_made = opaque or (loader is not None and loader.batch_sampler is None)
        collate: Callable[[Any], Any] | None
        if ready_made:
            collate = None if self._loader is None else self._loader.collate_fn
        elif loader is None:
            collate = task.collate or (_training_collate(task) if data is given else graph_data.only_graph)
        else:
            own = validation and loader.collate_fn is not default_collate
            collate = (None if own else task.collate) or graph_data.collate_of(loader)
        if not validation:
            graph_data.warn_if_padding_counts(task.model, collate)
        self.reader = Reader(
            self.name, self.dataset, collate, self.seed, ready_made=ready_made, batch_dim=task.batch_dim
        )
        self.stream = Stream(self.dataset, self.seed)
        self._compared = self._restored = False
        self._latest: Batch | None = None  # of an iterable
        self._jobs = Jobs()
        self._pool: DataLoader[Any] | None = None
        self._pins = False

    @cached_property
    def known_length(self) -> int | None:
        """The batches in every epoch, unless a sampler of the user's decides that, whose length may be wrong."""
        return self.length() if isinstance(self._order(0), range | torch.Tensor) else None

    @property
    def workers(self) -> int:
        """How many processes load the data. An iterable gets one at most, or its order would depend on them."""
        if self._loader is None or (self.reader.slicer is not None and self._loader.worker_init_fn is None):
            return 0  # slicing a batch is quicker than receiving it
        asked = self._loader.num_workers
        return asked if self.indexed else 0 if self.stateful else min(asked, 1)

    @property
    def worker_bytes(self) -> int:
        """What each holds of its own. One that is not forked, as on macOS and Windows, imports torch again."""
        context = getattr(self._loader, "multiprocessing_context", None)
        method = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
        forked = (method or multiprocessing.get_all_start_methods()[0]) == "fork"
        return _FORKED_WORKER if forked else _SPAWNED_WORKER

    @property
    def prefetched(self) -> int:
        """How many batches the workers keep ready."""
        return self.workers * (getattr(self._loader, "prefetch_factor", None) or 0)

    @property
    def stateful(self) -> bool:
        """Whether the data is an iterable that can save and restore its own place."""
        return not self.indexed and self.stream.stateful

    def length(self) -> int | None:
        """Batches in an epoch as the data states it, or None. An epoch still ends when the data does."""
        try:
            items = len(self._order(0) if self.indexed else self.dataset)
        except (TypeError, ValueError, NotImplementedError):  # the ways in which a sampler says that it has none
            return None
        return (math.floor if self.drop_last else math.ceil)(items / (self.batch_size or 1))

    def count(self, epoch: int, most: int | None = None) -> int:
        """Batches in an epoch, up to `most`. Where no length can be trusted, this reads through the epoch."""
        length = None if self.indexed and self.batch_size is None else self.length()
        if length is not None:
            return length if most is None else min(length, most)
        return sum(1 for _ in itertools.islice(self.jobs(epoch) if self.indexed else self.peek(epoch), most))

    def batches(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        """The batches of an epoch, from batch number `start`."""
        batches = self._batches(epoch, start)
        return self._pinned(batches) if self._pins else batches

    def follow(self, plan: Plan, device: torch.device) -> None:
        """Under `prefetch` batches are pinned, so that their uploads overlap the device's work."""
        self._pins = plan.prefetch and plan.processes == 1 and device.type == "cuda"

    def restore(self, state: Any, epoch: int) -> None:
        """Puts a stateful iterable back in its place."""
        self.stream.restore(state, epoch)
        self._restored = True

    def order_name(self) -> str:
        order = self._order(0) if self.indexed else None
        name = "as it is" if isinstance(order, range | None) else "shuffled" if torch.is_tensor(order) else None
        return (name or "a sampler's") + (", with drop_last" if self.drop_last else "")

    def is_last(self, batch: Batch, number: int) -> bool:
        """Whether the epoch is known to end with this batch, counted from 1, without reading on."""
        if self.batch_size is None:
            return False
        return (batch.samples or self.batch_size) < self.batch_size or (self.indexed and number == self.known_length)

    def peek(self, epoch: int = 0) -> Iterator[Batch]:
        """The batches of an epoch, with no workers, taking nothing from whoever reads an iterable next.

        A second reader could disturb an iterable that the run has begun on, so its latest batch stands for it.
        """
        if self.indexed:
            yield from map(self.load, self.jobs(epoch))
            return
        if self._latest is not None:
            yield self._latest
            return
        if not self._compared:
            self._compare_two_starts()
        with self.stream.looked_at(epoch) as begin:
            yield from self._pass(begin, epoch, 0)

    def first(self) -> Batch:
        for batch in self.peek():
            return batch
        raise self.no_batch_error(0)

    def spread_samples(self, count: int) -> list[tuple[int, Any]]:
        """The position and the index of some samples of the first epoch: from all over it, or a sampler's first."""
        order = self._order(0)
        if isinstance(order, range | torch.Tensor):
            positions = sorted({number * (len(order) - 1) // (count - 1) for number in range(count)})
            return [(position, int(order[position])) for position in positions]
        places = (place for job in self._jobs_in(order, 0, 0) for place in enumerate(job.indices, job.position))
        return list(itertools.islice(places, count))

    def first_samples(self, count: int) -> Iterator[Any]:
        """Of an iterable, as the first epoch has them. Whoever asks must put it back."""
        with aside():
            self.reader.seed_sample(0, -1)
            samples = self.stream.first_pass()
        for position in range(count):
            with aside():
                self.reader.seed_sample(0, position)
                sample = list(itertools.islice(samples, 1))
            if not sample:
                return
            yield sample[0]

    def no_batch_error(self, epoch: int) -> DataError:
        if epoch:
            return DataError(f"{self.name} gave no batch in epoch {epoch + 1}. Its __iter__ must start afresh.")
        if self.drop_last:
            return DataError(f"{self.name} has fewer than {self.batch_size} samples, and drop_last=True drops them.")
        return DataError(f"{self.name} is empty. Check the path, split or filter that built it.")

    def jobs(self, epoch: int, start: int = 0) -> Iterator[Job]:
        """Which samples make each batch of a map-style data set. It loads none of them."""
        yield from self._jobs_in(self._order(epoch), epoch, start)

    def load(self, job: Job) -> Batch:
        return self.reader[job]

    def close(self) -> None:
        """Ends the workers."""
        end_workers(getattr(self._pool, "_iterator", None))
        self._pool = self._latest = None
        self.stream.close()

    def _batches(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        if not self.indexed:
            yield from self._streamed(epoch, start)
        elif self.workers:
            self._jobs.pending = map(self._own_part, self.jobs(epoch, start))
            if self._pool is None:
                self._pool = self._through_workers(self.reader, sampler=self._jobs, persistent_workers=True)
            yield from self._pool
        elif self.reader.slicer is not None and self.replica[1] == 1:
            yield from self._sliced(self.reader.slicer, epoch, start)
        else:
            yield from map(self.load, map(self._own_part, self.jobs(epoch, start)))

    def _pinned(self, batches: Generator[Batch, None, None]) -> Generator[Batch, None, None]:
        def pin(batch: Batch) -> Batch:
            return replace(batch, data=tree.map_tensors(pinned, batch.data)) if self._pins else batch

        with closing(batches):
            yield from map(pin, batches)

    def _jobs_in(self, order: Any, epoch: int, start: int) -> Iterator[Job]:
        if isinstance(order, Sequence | torch.Tensor) and (size := self.batch_size) is not None:
            for position in self._positions(len(order), size, start):
                yield Job.of(epoch, position, size, order[position : position + size])
            return
        groups: Iterable[Any] = order.tolist() if isinstance(order, torch.Tensor) else order
        if self.batch_size is not None:
            groups = BatchSampler(groups, self.batch_size, self.drop_last)
        elif self.reader.ready_made:
            groups = ([index] for index in groups)
        position, counters = 0, samplers.counters(order) if epoch == 1 else {}
        for number, group in enumerate(samplers.drawn(groups, self.seed, epoch)):
            samplers.warn_if_it_counts_epochs(order, counters)
            if number >= start:
                yield Job(epoch, number, position, group)
            position += len(group)
        samplers.warn_if_it_counts_epochs(order, counters)

    def _positions(self, samples: int, size: int, start: int) -> range:
        return range(start * size, samples - samples % size if self.drop_last else samples, size)

    def _sliced(self, slicer: Slicer, epoch: int, start: int) -> Iterator[Batch]:
        """Views are safe here: the loop drops each batch after its update, and `Batch.on` copies it for the model."""
        order, size = self._order(epoch), self.batch_size
        if size is None or not isinstance(order, range | torch.Tensor):
            yield from map(self.load, self._jobs_in(order, epoch, start))
            return
        for position in self._positions(len(order), size, start):
            chosen = order[position : position + size]
            yield slicer.batch(chosen, view=True) or self.load(Job.of(epoch, position, size, chosen))

    def _own_part(self, job: Job) -> Job:
        if self.replica[1] == 1 or not self.reader.keeps_rows_apart:
            return job
        return job._replace(indices=list(job.indices), own=portion(len(job.indices), *self.replica))

    def _streamed(self, epoch: int, start: int) -> Iterator[Batch]:
        # A state from between two epochs may say "at the end", so that only the pass after it starts afresh.
        again, self._restored = self._restored and start == 0, False
        stream = self.stream
        forked = bool(self.workers) and (stream.tape is None or _can_fork())
        reading = stream.validated_on(forked=forked) if self.validation else stream.trained_on(epoch, forked=forked)
        with reading as begin:
            # Only a fork can go on with an iterator that is open.
            options = {"multiprocessing_context": "fork"} if stream.tape else {}
            one_pass = self._pass(begin, epoch, start)
            batches = iter(self._through_workers(one_pass, **options) if forked else one_pass)
            try:
                for batch in batches:
                    again, self._latest = False, batch
                    yield batch
            finally:
                end_workers(batches)
        if again:
            yield from self._streamed(epoch, start)

    def _compare_two_starts(self) -> None:
        """An iterable may keep its place where Python cannot see it, as in a folder of files or on a server."""
        self._compared = True
        starts = [tree.tensors(getattr(next(self.peek(), None), "data", None)) for _ in range(2)]
        if len(starts[0]) != len(starts[1]) or not all(map(identical, *starts)):
            warn(
                f"{self.name} starts with another batch each time it is read, so what planning reads ahead may be "
                "missed in training. Start afresh in __iter__, and draw from the global generators."
            )

    def _order(self, epoch: int) -> Any:
        """The epoch's indices, or its groups of indices: a sequence, or the user's sampler."""
        loader = self._loader
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "order", epoch))
        shuffle = self._shuffle is not False
        if loader is not None and loader.batch_size is None and loader.batch_sampler is not None:
            return samplers.for_epoch(loader.batch_sampler, epoch, generator, self.dataset)
        if loader is not None and self._shuffle is None:
            sampler: Any = loader.sampler
            usual = type(sampler) is SequentialSampler or (type(sampler) is RandomSampler and not sampler.replacement)
            if not usual or not len(sampler) == len(sampler.data_source) == len(self.dataset):
                return samplers.for_epoch(sampler, epoch, generator, self.dataset)
            shuffle = type(sampler) is RandomSampler
        return torch.randperm(len(self.dataset), generator=generator) if shuffle else range(len(self.dataset))

    def _pass(self, begin: Opener, epoch: int, start: int) -> StreamReader:
        size = self.batch_size or 1
        return StreamReader(self.reader, begin, size, self.drop_last, epoch, start, replay=not self.stateful)

    def _through_workers(self, dataset: Any, **options: Any) -> DataLoader[Any]:
        options = {name: getattr(self._loader, name) for name in _WORKER_OPTIONS} | options
        # With no generator of its own, a DataLoader would draw a seed from the model's.
        generator = torch.Generator().manual_seed(self.seed)
        return DataLoader(dataset, None, num_workers=self.workers, collate_fn=as_is, generator=generator, **options)

    def _refuse_what_cannot_apply(self, task: Task, loader: DataLoader[Any] | None, opaque: bool) -> None:
        if task.shuffle and not self.indexed and not opaque:
            raise ConfigError("shuffle=True cannot reorder an iterable. Shuffle inside it, and leave shuffle out.")
        if loader is None or self.batch_size is not None:
            return
        ready_made = opaque or loader.batch_sampler is None
        given = {
            "batch_size": task.batch_size not in (None, loader.batch_size),
            "shuffle": task.shuffle is not None and (opaque or not ready_made),
            "collate": task.collate is not None and ready_made,
        }
        for name, conflict in given.items():
            if conflict:
                raise ConfigError(f"train_data is a loader that forms its own batches. Leave {name} out of the Task.")


def _can_fork() -> bool:
    """Elsewhere, system libraries do not survive it."""
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def validation_sources(task: Task) -> dict[str, Source]:
    """By name. Each set is read as if it were the Task's only one."""
    sources = {}
    for name, data in validation_sets(task).items():
        alone = copy.copy(task)
        alone.val_data = data
        sources[name] = source = Source(alone, validation=True)
        source.name += f"[{name!r}]" if name else ""
    return sources


def _training_collate(task: Task) -> Callable[[Any], Any]:
    """Plain validation samples are collated as the training loader collates its own."""
    loader = task.train_data
    batching = isinstance(loader, DataLoader) and loader.batch_sampler is not None
    if not batching or graph_data.samples_from_a_graph(loader):
        return default_collate
    return getattr(loader.collate_fn, "for_validation", loader.collate_fn)


def _own_batch_size(data: Any) -> int | None:
    """To PyG, the `batch_size` of many graphs in one object is their number."""
    return None if pyg.is_graph(data) else getattr(data, "batch_size", None)
