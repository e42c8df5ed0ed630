"""Looking ahead in an iterable without taking anything from whoever reads it next.

One that can be put back as it was is read again. From any other, what was read waits on a Tape. The Tape hangs on
the iterable itself, since `find_plan`, `verify`, the tuner and `fit` share nothing else.
"""

import copy
import functools
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import GeneratorType
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from truefit.core.randomness import aside, derive_seed, seed_all
from truefit.core.reach import as_it_is, own_classes, reachable
from truefit.data.digests import same_data
from truefit.data.stream_state import StreamState
from truefit.data.tape import END, Tape
from truefit.task import Task, validation_sets

Opener = Callable[[], Iterator[Any]]

_TAPE = "_truefit_read_ahead"
_RECEIVERS = ("get_nowait", "recv", "poll")  # of queues, sockets and their like
_OF_DATASETS = "datasets.iterable_dataset"


class Stream:
    """An iterable data set. Its methods give functions that begin a pass, to be called with the generators seeded."""

    def __init__(self, dataset: Any, seed: int) -> None:
        self.dataset, self._seed = dataset, seed
        self.stateful = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self._repeats = _is_of_datasets(dataset)  # known to be so
        self._place: list[Any] = []  # its state, for as long as it may not say so itself
        self._beginning: list[Any] = []  # the state at which each validation starts
        self._before_validation: Callable[[], None] | None = None  # puts back one that has not ended

    @property
    def tape(self) -> Tape | None:
        return getattr(self.dataset, "__dict__", {}).get(_TAPE)

    def state(self) -> Any:
        """Its place after the samples that training has taken."""
        if self._place:
            return self._place[0]
        return tape.state if (tape := self.tape) and tape.is_ahead else self._own_state()

    def restore(self, state: Any, epoch: int) -> None:
        # Its `load_state_dict` may be unable to go back to a place that planning has passed.
        tape = self.tape
        if not (tape and self._suits(tape, epoch) and tape.spend_up_to(lambda held: same_data(held, state))):
            self._drop()
            self.dataset.load_state_dict(state)
        self._place = [copy.deepcopy(state)]

    def first_pass(self) -> Iterator[Any]:
        """Of one that `repeats`. It is not put back, so that a second pass shows what is left to chance."""
        return begin(_twin(self.dataset) if _is_of_datasets(self.dataset) else self.dataset, 0)

    def repeats(self) -> bool:
        """Whether it can be put back as it was. To find out, it may read a sample."""
        if not self._repeats and not self._usable_tape() and not _live_in(self.dataset):
            self._repeats = self._try_a_sample()
        return self._repeats

    @contextmanager
    def looked_at(self, epoch: int) -> Iterator[Opener]:
        """A Tape has one pass, which stands for every epoch."""
        if _is_of_datasets(self.dataset):
            yield lambda: begin(_twin(self.dataset), epoch)
        elif not self.tape and self.repeats():
            with ExitStack() as stack:
                stack.callback(as_it_is(self.dataset))
                yield lambda: _closed_by(stack, begin(self.dataset, epoch))
        else:
            tape = self._usable_tape() or self._new_tape(0)
            try:
                yield self._opener(tape, spend=False)
            finally:
                tape.note_generators(self.dataset)

    @contextmanager
    def trained_on(self, epoch: int, *, forked: bool) -> Iterator[Opener]:
        """With `forked`, a worker reads a copy of it."""
        self._place, tape = [], self._usable_tape()
        if tape and not self._suits(tape, epoch):
            self.give_back()
        elif not tape and not forked and not self._repeats and _live_in(self.dataset):
            self._new_tape(epoch)  # a module may have it counted in the middle of the pass
        tape = self.tape
        try:
            yield self._opener(tape, spend=True) if tape else functools.partial(begin, self.dataset, epoch)
        finally:
            if tape and forked and not tape.goes_on:
                self._drop()
            elif tape and not forked:
                self._end_pass(tape)

    @contextmanager
    def validated_on(self, *, forked: bool) -> Iterator[Opener]:
        """A validation may start again, so what cannot be read twice is spent only by `end_validation`."""
        if _is_of_datasets(self.dataset):
            yield functools.partial(begin, _twin(self.dataset), 0)
            return
        tape = self._usable_tape()
        if self.stateful and not self._beginning:
            self._beginning = [tape.state if tape else copy.deepcopy(self._own_state())]
        elif not tape:
            self.close()
        if not self.stateful and not tape:
            self._before_validation = self._before_validation or as_it_is(self.dataset)
            self._before_validation()
        if not tape and not forked and _live_in(self.dataset):
            tape = self._new_tape(0)
        try:
            yield self._opener(tape, spend=forked) if tape else functools.partial(begin, self.dataset, 0)
        finally:
            if tape and forked and not tape.goes_on:
                self._drop()

    def end_validation(self) -> None:
        self._before_validation = None
        if tape := self.tape:
            tape.spend_what_was_seen()
            if self.stateful or not (tape.goes_on and tape.has_samples):
                self._drop()

    def give_back(self) -> None:
        """Gives up what was read ahead, and asks the stream to go back to before it."""
        if tape := self.tape:
            self._drop()
            if self.stateful and tape.is_ahead:
                self.dataset.load_state_dict(copy.deepcopy(tape.state))

    def close(self) -> None:
        """Leaves a validation stream at its beginning."""
        if self._beginning and not self.tape:
            self.dataset.load_state_dict(copy.deepcopy(self._beginning[0]))

    def _try_a_sample(self) -> bool:
        dataset, state = self.dataset, copy.deepcopy(self._own_state())
        put_back, before = as_it_is(dataset), StreamState(dataset)
        tape = Tape((self._seed, 0), state, goes_on=False)
        with aside():
            seed_all(derive_seed(self._seed, "sample", 0, -1))
            samples = self._opener(tape, spend=False)()
            seed_all(derive_seed(self._seed, "sample", 0, 0))
            next(samples, END)
        if not _live_in(dataset):
            read_on = as_it_is(dataset)
            put_back()
            if not before.has_moved() and _alike(state, self._own_state()):
                del samples, tape  # a generator may write to the stream as it closes
                put_back()
                return True
            read_on()
        if not hasattr(dataset, "__dict__"):  # it has no place for a Tape
            return True
        tape.note_generators(dataset)
        vars(dataset)[_TAPE] = tape
        return False

    def _new_tape(self, epoch: int) -> Tape:
        tape = Tape((self._seed, epoch), copy.deepcopy(self._own_state()), goes_on=_goes_on(_live_in(self.dataset)))
        getattr(self.dataset, "__dict__", {})[_TAPE] = tape
        return tape

    def _usable_tape(self) -> Tape | None:
        if (tape := self.tape) and not tape.goes_on:
            if tape.is_ahead and not _alike(tape.newest, self._own_state()):  # the user has moved it since
                self._drop()
            elif tape.has_failed or tape.key[0] != self._seed:
                self.give_back()
        return self.tape

    def _suits(self, tape: Tape, epoch: int) -> bool:
        return tape.goes_on or tape.key == (self._seed, epoch)

    def _opener(self, tape: Tape, *, spend: bool) -> Opener:
        return lambda: tape.read(lambda: begin(self.dataset, tape.key[1]), self._own_state, spend=spend)

    def _end_pass(self, tape: Tape) -> None:
        self._place = [tape.state] if tape.is_ahead else []
        if not tape.goes_on:
            self.give_back()
        elif not tape.has_samples:
            self._drop()

    def _drop(self) -> None:
        getattr(self.dataset, "__dict__", {}).pop(_TAPE, None)

    def _own_state(self) -> Any:
        return self.dataset.state_dict() if self.stateful else None


def begin(dataset: Any, epoch: int) -> Iterator[Any]:
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    return iter(dataset)


def ready_to_send(task: Task) -> None:
    """Before the Task is copied to other processes, where no open iterator can follow."""
    for data in (task.train_data, *validation_sets(task).values()):
        for dataset in (data, data.dataset) if isinstance(data, DataLoader) else (data,):
            if (tape := (stream := Stream(dataset, 0)).tape) and not tape.goes_on:
                stream.give_back()


def _closed_by(stack: ExitStack, samples: Iterator[Any]) -> Iterator[Any]:
    if isinstance(samples, GeneratorType):
        stack.callback(samples.close)
    return samples


def _alike(a: Any, b: Any) -> bool:
    """States that cannot be compared count as equal."""
    return same_data(a, b) or not same_data(a, a)


def values_near(dataset: Any) -> list[Any]:
    """What a data set and the methods of its class reach in a few steps."""
    roots = [dataset, *(dict(vars(kind)) for kind in own_classes(dataset))]
    return [slot.get() for slot in reachable(roots).values()]


def _live_in(dataset: Any) -> list[Any]:
    """The iterators, open files, queues and connections that it reaches. Their place cannot be put back."""

    def is_live(value: Any) -> bool:
        if isinstance(value, io.IOBase):
            return not value.closed and value.readable()
        return isinstance(value, Iterator) or any(hasattr(type(value), name) for name in _RECEIVERS)

    return [value for value in values_near(dataset) if value is not dataset and is_live(value)]


def _goes_on(live: list[Any]) -> bool:
    """A pass may well start with a seek."""
    return any(not (isinstance(value, io.IOBase) and value.seekable()) for value in live)


def _is_of_datasets(value: Any) -> bool:
    """Whether it is Hugging Face's. Its state tells where the last pass stopped, not where the next one starts."""
    module = sys.modules.get(_OF_DATASETS)
    return module is not None and isinstance(value, module.IterableDataset)


def _twin(value: Any) -> Any:
    """A copy of such a stream and of its stages, which keep its state and its epoch, but not of its rows."""
    if isinstance(value, Tensor) and value.ndim == 0:
        return value.clone()
    if type(value) is list:
        return list(map(_twin, value))
    if not any(kind.__module__ == _OF_DATASETS for kind in type(value).__mro__):
        return value
    twin = object.__new__(type(value))  # `copy.copy` would share its `__dict__`
    vars(twin).update({name: _twin(part) for name, part in vars(value).items()})
    return twin
