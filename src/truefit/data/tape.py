"""Samples that were read ahead from a stream that cannot be read again, kept for whoever reads it next."""

import copy
import io
import pickle
import tempfile
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import cloudpickle
from torch import Tensor

from truefit.core.absent import is_dense
from truefit.core.reach import generators_now

END = object()
_HEADER = 8


class _Record(NamedTuple):
    samples: list[Any]  # one, or none at the end of the pass
    state: Any  # the stream's, after it


class Tape:
    """One pass over a stream: the records that wait in a temporary file, and the open iterator that follows them.

    Attributes:
        key: the seed and the epoch under which it was begun.
        goes_on: whether a new pass over this stream would go on where this one stops.
        state: the stream's own, as it was after the last sample that was spent.
        newest: the same, after the last sample that was read.
    """

    def __init__(self, key: tuple[int, int], state: Any, *, goes_on: bool) -> None:
        self.key, self.state, self.newest, self.goes_on = key, state, state, goes_on
        # With no buffer, so that a loader's worker can go on with it after a fork.
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._head = self._end = 0
        self._seen = (0, state)  # how far the latest reader got
        self._unpicklable: dict[int, _Record] = {}
        self._live: Iterator[Any] | None = None
        self._ended = False
        self._generators_back: Callable[[], None] = lambda: None

    def __reduce__(self) -> Any:
        """The open iterator cannot be copied, so the records are of use only to a copy of a stream that goes on."""
        if not self.goes_on:
            return types.NoneType, ()
        records = [record for record, _ in self._records()]
        return Tape._of, (self.key, self.state, records)

    @classmethod
    def _of(cls, key: tuple[int, int], state: Any, records: list[_Record]) -> Self:
        tape = cls(key, state, goes_on=True)
        for record in records:
            tape._append(record)
        return tape

    @property
    def is_ahead(self) -> bool:
        return self._head < self._end

    @property
    def has_samples(self) -> bool:
        return any(record.samples for record, _ in self._records())

    def read(self, begin: Callable[[], Iterator[Any]], state: Callable[[], Any], *, spend: bool) -> Iterator[Any]:
        """The samples that are not yet spent, then the rest of the pass. Those that it does not spend, it records."""
        self._generators_back()
        self._generators_back = lambda: None
        if self._live is None and not self._ended:
            self._live = begin()
        return self._samples(state, spend)

    def note_generators(self, stream: Any) -> None:
        """Whoever has looked ahead may put the stream's generators back, but the open iterator is past that."""
        self._generators_back = generators_now(stream)

    def spend_what_was_seen(self) -> None:
        self._head, self.state = self._seen

    def spend_up_to(self, is_there: Callable[[Any], bool]) -> bool:
        """Goes to the first state for which `is_there` holds, if it has one."""
        if is_there(self.state):
            return True
        for record, after in self._records():
            if is_there(record.state):
                self._head, self.state = after, record.state
                return True
        return False

    def _samples(self, state: Callable[[], Any], spend: bool) -> Iterator[Any]:
        offset = self._head
        while offset < self._end or not self._ended:
            if offset < self._end:
                record, offset = self._load(offset)
            elif spend:
                record = _Record(self._next(), None)
            else:
                self._append(record := _Record(self._next(), copy.deepcopy(state())))
                offset = self._end
            self._seen = offset, record.state
            if spend:
                self.spend_what_was_seen()
            if not record.samples:
                return
            yield record.samples[0]

    def _next(self) -> list[Any]:
        live, self._live = self._live, None  # a generator that has raised would seem to be at its end
        assert live is not None
        sample = next(live, END)
        self._live, self._ended = live, sample is END
        return [] if self._ended else [sample]

    @property
    def has_failed(self) -> bool:
        return self._live is None and not self._ended

    def _append(self, record: _Record) -> None:
        buffer = io.BytesIO()
        try:
            _Pickler(buffer).dump(record)
            data = buffer.getvalue()
        except (TypeError, RuntimeError, pickle.PicklingError):  # such as a sample that holds an open file
            self._unpicklable[self._end], data = record, b""
        self._file.seek(self._end)
        rest = memoryview(len(data).to_bytes(_HEADER) + data)
        while rest:
            rest = rest[self._file.write(rest) :]
        self._end, self.newest, self._ended = self._end + _HEADER + len(data), record.state, not record.samples

    def _load(self, offset: int) -> tuple[_Record, int]:
        self._file.seek(offset)
        size = int.from_bytes(self._file.read(_HEADER))
        return pickle.loads(self._file.read(size)) if size else self._unpicklable[offset], offset + _HEADER + size

    def _records(self) -> Iterator[tuple[_Record, int]]:
        offset = self._head
        while offset < self._end:
            record, offset = self._load(offset)
            yield record, offset


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # A row would take the whole tensor with it.
        if type(value) is Tensor and is_dense(value) and value.untyped_storage().nbytes() > value.nbytes:
            return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)
