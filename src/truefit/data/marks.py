"""A few numbers about a few samples, by which a run that resumes can tell that its data has changed."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Iterator
from numbers import Number
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset
from xxhash import xxh3_64_hexdigest

from truefit.core import tree
from truefit.core.randomness import aside
from truefit.core.reach import as_it_is
from truefit.data.digests import can_digest, digest
from truefit.data.reading import draws_nothing
from truefit.data.source import Source
from truefit.data.streams import values_near
from truefit.integrations.pyg import structure as pyg

Mark = str | list[float]  # a hash, or a projection and a norm
Marks = dict[str, dict[str, Mark]]  # by sample, then by field

_SAMPLES, _STORED_SAMPLES = 32, 128  # that the user's code makes, and that lie ready
_SECONDS = 0.5
_LEAST_SAMPLES = 8  # however slow they are
_MOST_FIELDS, _MOST_VALUES, _MOST_BYTES = 8, 4096, 2**26
_ROUNDING = 1e-3  # another machine may resize or normalise a little differently
_SHARE = 0.25  # a rare augmentation from an unseeded generator may change a few samples, and not be seen to


class DataMarks:
    """Those of the training data, as it is at the start."""

    def __init__(self, source: Source) -> None:
        self._source, self._stored = source, source.indexed and draws_nothing(source.dataset)
        # Marks can be compared only if these are the same. Most are part of the identity, whose error says more.
        start = len(source.dataset) if source.indexed else _marks_of(source.stream.state())
        self._terms = repr((start, source.seed, source.batch_size, source.order_name()))
        self._marks: Marks = {}
        self._first_settings = self._settings()
        if source.indexed:
            self._marks = self._steady() | _of_whole_tensors(source.dataset)
        else:  # a look would take rows from some iterables, so it is told of those that training reads
            source.reader.on_sample = self._note

    def state_dict(self) -> dict[str, Any]:
        return {"terms": self._terms, "marks": self._marks, "settings": [self._first_settings, self._settings()]}

    def difference(self, saved: dict[str, Any]) -> str | None:
        """What shows that the saved run had other data, if anything does."""
        source, then = self._source, saved["marks"]
        first, last = saved["settings"]
        # A callback may have changed this very object during the run, as to make its images larger.
        comparable = saved["terms"] == self._terms and not first != last == self._first_settings
        if not source.indexed or not comparable:  # this start does not see the data as the first did
            source.reader.on_sample = None
            self._terms, self._marks, self._first_settings = saved["terms"], then, first
        if not comparable or not then:
            return None
        now = self._marks if source.indexed else self._steady() if source.stream.repeats() else {}
        compared, changed = Counter[str](), Counter[str]()
        for sample in then.keys() & now.keys():
            for field in then[sample].keys() & now[sample].keys():
                compared[field] += 1
                changed[field] += not _agree(then[sample][field], now[sample][field])
        for field in sorted(changed):
            if changed[field] and (self._stored or changed[field] >= _SHARE * compared[field]):
                share = f" in {changed[field]} of the {compared[field]} samples compared" if compared[field] > 1 else ""
                return f"{field} differs{share}"
        return None

    def _note(self, epoch: int, position: int, sample: Any) -> None:
        if epoch or position >= _SAMPLES or (position < 0 and self._settings() != self._first_settings):
            self._source.reader.on_sample = None  # a later start reads it before any callback has changed it
        elif position >= 0:
            self._marks[str(position)] = _marks_of(sample)

    def _settings(self) -> str:
        """A hash of the numbers and the kinds of objects that the data set holds."""
        values = [] if self._stored else values_near(self._source.dataset)
        kept = [value if type(value) in (bool, int, float, str) else type(value).__name__ for value in values]
        return xxh3_64_hexdigest(repr(kept).encode(errors="replace"))

    def _steady(self) -> Marks:
        """Of the fields that come out the same when read again. The others draw from a generator of their own."""
        if self._stored:
            return dict(self._read(_STORED_SAMPLES))
        put_back, deadline = as_it_is(self._source.dataset), time.monotonic() + _SECONDS
        try:
            first: Marks = {}
            for name, marks in self._read(_SAMPLES):
                first[name] = marks
                if len(first) >= _LEAST_SAMPLES and time.monotonic() > deadline:
                    break
            rounds = max(_LEAST_SAMPLES * 2 // max(len(first), 1), 1)
            again = [pair for _ in range(rounds) for pair in itertools.islice(self._read(_SAMPLES), len(first))]
        finally:
            put_back()
        if any(name not in first for name, _ in again):  # a sampler that is not seeded
            return {}
        unsteady = {field for name, marks in again for field, mark in first[name].items() if marks.get(field) != mark}
        return {name: {f: mark for f, mark in marks.items() if f not in unsteady} for name, marks in first.items()}

    def _read(self, count: int) -> Iterator[tuple[str, dict[str, Mark]]]:
        """With the seeds that the first epoch gives them, so a data set that caches keeps what it would have kept."""
        source, reader = self._source, self._source.reader
        if not source.indexed:
            for position, sample in enumerate(source.first_samples(count)):
                yield str(position), _marks_of(sample)
            return
        for position, index in source.spread_samples(count):
            with aside():
                reader.seed_sample(0, position)
                marks = _marks_of(source.dataset[index])
            yield f"{position}: {xxh3_64_hexdigest(repr(index).encode())}", marks


def _of_whole_tensors(dataset: Any) -> Marks:
    """Labels are small enough to be compared to the last."""
    tensors = enumerate(dataset.tensors if type(dataset) is TensorDataset else ())
    exact = {n: t for n, t in tensors if can_digest(t) and _is_exact(t) and t.nbytes <= _MOST_BYTES}
    return {"all": {f"train_data.tensors[{n}]": str(digest(t)[2]) for n, t in exact.items()}} if exact else {}


def _marks_of(sample: Any) -> dict[str, Mark]:
    return dict(itertools.islice(_fields(sample, "sample"), _MOST_FIELDS))


def _fields(value: Any, path: str) -> Iterator[tuple[str, Mark]]:
    """Objects of other kinds are passed over."""
    if pyg.is_graph(value):
        value = value.to_dict()
    if isinstance(value, str | PurePath):  # a folder may be moved
        yield path, xxh3_64_hexdigest(PurePath(value).name.encode(errors="replace"))
    elif isinstance(value, bytes):
        yield path, xxh3_64_hexdigest(value)
    elif (numbers := _numbers(value)) is not None:
        yield path, _mark(numbers)
    else:
        for key, child in tree.children(value) or ():
            yield from _fields(child, f"{path}[{key!r}]")


def _numbers(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        plain = value.layout == torch.strided and not (value.is_nested or value.is_quantized or value.is_meta)
        return _thinned(value.detach()).cpu() if plain else None
    row = type(value) is list and bool(value) and all(type(item) is type(value[0]) for item in value)
    if isinstance(value[0] if row else value, Number) or hasattr(value, "__array_interface__"):  # also PIL's images
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            wide = np.uint8 if array.dtype == np.uint8 else np.float64 if array.dtype.kind == "f" else np.int64
            return torch.from_numpy(_thinned(array).astype(wide))
    return None


def _thinned(array: Any) -> Any:
    flat = array.reshape(-1)
    return flat[:: (len(flat) // _MOST_VALUES) | 1]  # an odd step meets every channel and column of most images


def _is_exact(numbers: Tensor) -> bool:
    """Bytes are mostly pixels, which decoders round in their own ways."""
    return not (numbers.is_floating_point() or numbers.is_complex() or numbers.dtype == torch.uint8)


def _mark(numbers: Tensor) -> Mark:
    if _is_exact(numbers):
        return str(digest(numbers.long())[2])
    values = numbers.real.double().nan_to_num(0, 0, 0)
    # The projection of a difference on such a direction is about as long as the difference.
    direction = torch.arange(1, len(values) + 1, dtype=torch.float64, device="cpu").square().cos()
    return [float(values @ direction), float(values.norm())]


def _agree(a: Mark, b: Mark) -> bool:
    if isinstance(a, str) or isinstance(b, str):
        return a == b or type(a) is not type(b)
    return not math.dist(a, b) > _ROUNDING * max(a[1], b[1])
