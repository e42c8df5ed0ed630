"""The values of an offloaded tensor and its views, and the tier in which they wait."""

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Self

import psutil
import torch
from torch import Tensor

from truefit.offload.blocks import Block, HostBlock, PinnedBlock, SourceFile
from truefit.offload.scratch import Scratch, scratch_folder

WHOLE = 2**24  # elements. A larger tensor is used in tiles, which may change the rounding of a sum
TILE = 2**22
CACHED = 4  # tensors: a weight, its gradient and two moments
_HOST_RESERVE = 0.25  # of the host's memory, which is left for all else


class Tier:
    """The level below `device`: the disk for a CPU or a Mac, and otherwise the host's memory and then the disk.

    Attributes:
        most_read: the most bytes that one operator has read beside the `buffer`, which no probe sees.
        written: the bytes that have gone to the tier.
    """

    def __init__(self, device: torch.device, offload_dir: Path | None = None, run_dir: Path | None = None) -> None:
        self.device, self._folders = device, (offload_dir, run_dir)
        self.most_read = self.written = 0
        self._scratch: Scratch | None = None
        self._buffers: list[Tensor] = []
        self._cache: OrderedDict[int, weakref.ref[Storage]] | None = None
        self._last_read: tuple[int, weakref.ref[Storage]] | None = None

    @cached_property
    def folder(self) -> Path:
        return scratch_folder(*self._folders)

    @property
    def disk_size(self) -> int:
        return self._scratch.size if self._scratch else 0

    @property
    def is_caching(self) -> bool:
        return self._cache is not None

    def host_room(self) -> float:
        if self.device.type in ("cpu", "mps"):
            return 0
        memory = psutil.virtual_memory()
        return max(memory.available - _HOST_RESERVE * memory.total, 0)

    def allocate(self, count: int, dtype: torch.dtype) -> Block:
        if count * dtype.itemsize < self.host_room():
            return PinnedBlock(count, dtype, self._stream) if self.device.type == "cuda" else HostBlock(count, dtype)
        self._scratch = self._scratch or Scratch(self.folder)
        return self._scratch.allocate(count, dtype)

    @contextmanager
    def buffer(self, count: int, dtype: torch.dtype, device: torch.device) -> Iterator[Tensor]:
        """On a CPU, new memory costs more in page faults than reading into it does, so it is used again."""
        if device.type != "cpu" or count > WHOLE:
            yield torch.empty(count, dtype=dtype, device=device)
            return
        size, memory = count * dtype.itemsize, self._buffers.pop() if self._buffers else None
        if memory is None or len(memory) < size:
            del memory
            with torch.inference_mode(False):
                memory = torch.empty(size, dtype=torch.uint8, device="cpu")
        yield memory[:size].view(dtype)
        self._buffers = [memory]

    def release(self) -> None:
        self._buffers = []

    @contextmanager
    def caching(self) -> Iterator[None]:
        """Inside, the last few tensors stay in memory, so an optimizer reads and writes each of its own once."""
        self.release()
        self._cache = cache = OrderedDict[int, weakref.ref[Storage]]()
        try:
            yield
        finally:
            self._cache = None
            for storage in filter(None, (reference() for reference in cache.values())):
                storage.put_away()

    def cache(self, storage: "Storage") -> None:
        assert self._cache is not None
        self._cache.pop(storage.number, None)
        for number in [number for number, reference in self._cache.items() if reference() is None]:
            del self._cache[number]
        while len(self._cache) >= CACHED:
            if oldest := self._cache.popitem(last=False)[1]():
                oldest.put_away()
        self._cache[storage.number] = weakref.ref(storage)

    def note_read(self, storage: "Storage") -> int:
        """Passes repeat, so what followed this tensor is noted for the next. It returns the one before's number."""
        earlier, last = self._last_read or (0, lambda: None)
        if (previous := last()) is storage:
            return earlier
        if previous is not None:
            previous.note_follower(earlier, storage)
        self._last_read = previous.number if previous else 0, weakref.ref(storage)
        return self._last_read[0]

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)


class Storage:
    """A flat run of numbers. It starts with a block that it never writes to, and gets its own at the first write.

    So a copy or a cast costs nothing, and a source file is safe.

    Attributes:
        number: storages are numbered as they are made.
        writes: how often it has been written to, through any view.
        is_gradient: whether the Engine made it for one, so that no check takes it for the model's state.
    """

    _numbers = itertools.count(1)

    def __init__(self, block: Block, count: int, dtype: torch.dtype, device: torch.device, tier: Tier) -> None:
        self.count, self.dtype, self.device, self.tier = count, dtype, device, tier
        self.number, self.writes, self.is_gradient = next(self._numbers), 0, False
        self._shared, self._casts = block, list[torch.dtype]()  # the dtypes that its values go through, before `dtype`
        self._own: Block | None = None
        self._filled = 0  # the elements, from the first, that are in its own block
        self._held: Tensor | None = None
        self._is_dirty = self._is_borrowed = False
        self._followers: dict[int, weakref.ref[Storage]] = {}

    @classmethod
    def borrowing(cls, flat: Tensor, tier: Tier) -> Self:
        """One that stays in the memory of a plain tensor, and so shares its changes."""
        storage = cls(Block(), len(flat), flat.dtype, flat.device, tier)
        storage._held, storage._is_borrowed = flat, True
        return storage

    @property
    def sources(self) -> tuple[SourceFile, ...]:
        """The user's files that it is read from."""
        return self._shared.sources

    @property
    def is_in_memory(self) -> bool:
        return self._is_borrowed

    def keep_in_memory(self) -> Tensor:
        """From now on it borrows the memory of the flat tensor that this returns."""
        if self._held is None:
            with torch.inference_mode(False):
                self._held = self._fill(0, self._empty(self.count))
        self._is_borrowed, self._shared, self._own = True, Block(), None
        return self._held

    def read(self, start: int, stop: int, buffer: Tensor | None = None) -> Tensor:
        """The result may be the `buffer`. Whoever changes it must `write` it."""
        if self._is_cached():
            self.tier.cache(self)
            if self._held is None:
                self._held = self._fill(0, self._empty(self.count))
        if self._held is not None:
            return self._held[start:stop]
        return self._fill(start, self._empty(stop - start) if buffer is None else buffer)

    def write(self, start: int, values: Tensor) -> None:
        """`values` is flat. It must not be changed afterwards."""
        self.writes += 1
        if self._is_cached() and len(values) == self.count and values.device == self.device:
            self.tier.cache(self)
            self._held = values
        elif self._held is None:
            self._store(start, values)
            return
        elif (target := self._held[start : start + len(values)]).data_ptr() != values.data_ptr():
            target.copy_(values)
        self._is_dirty = True

    def put_away(self) -> None:
        if self._held is not None and not self._is_borrowed:
            if self._is_dirty:
                self._store(0, self._held)
            self._held, self._is_dirty = None, False

    def copy(self, dtype: torch.dtype, device: torch.device) -> "Storage":
        copy = Storage(Block(), self.count, dtype, device, self.tier)
        copy.adopt(self)
        return copy

    def adopt(self, other: "Storage") -> None:
        """Takes on the values of one that is as long."""
        if self._is_borrowed or other._is_borrowed:
            for start in range(0, self.count, TILE):
                tile = other.read(start, min(start + TILE, self.count))
                self.write(start, tile.to(self.device, self.dtype, copy=True))
            return
        other.put_away()
        if other._own is not None:
            other._complete(other.count)
            other._shared, other._casts, other._own, other._filled = other._own, [], None, 0
        stored = getattr(other._shared, "dtype", None)
        loses_nothing = not other._casts and stored and torch.promote_types(stored, other.dtype) == other.dtype
        casts = other._casts if other.dtype == self.dtype or loses_nothing else [*other._casts, other.dtype]
        self.start_from(other._shared, casts)

    def start_from(self, block: Block, casts: list[torch.dtype] | None = None) -> None:
        self._shared, self._casts, self._own, self._filled = block, casts or [], None, 0
        self._held, self._is_dirty = None, False
        self.writes += 1

    def note_follower(self, earlier: int, follower: "Storage") -> None:
        if len(self._followers) > 2 * CACHED:
            self._followers.clear()
        self._followers[earlier] = weakref.ref(follower)

    def _is_cached(self) -> bool:
        return self.tier.is_caching and self.count <= WHOLE and not self._is_borrowed

    def _empty(self, count: int) -> Tensor:
        return torch.empty(count, dtype=self.dtype, device=self.device)

    def _fill(self, start: int, out: Tensor) -> Tensor:
        if len(out) >= min(self.count, TILE // 4):  # not for a row of a table
            self._read_ahead(start + len(out))
        own = min(max(self._filled - start, 0), len(out))
        if own and self._own is not None:
            self._own.read(start, out[:own])
        if own < len(out):
            self._read_shared(start + own, out[own:])
        return out

    def _read_shared(self, start: int, out: Tensor) -> None:
        values = torch.empty_like(out, dtype=self._casts[0]) if self._casts else out
        self._shared.read(start, values)
        for dtype in self._casts[1:]:
            values = values.to(dtype)
        if values is not out:
            out.copy_(values)

    def _read_ahead(self, stop: int) -> None:
        earlier = self.tier.note_read(self)
        ahead: Storage | None = self
        if stop == self.count:
            ahead, stop = self._followers.get(earlier, lambda: None)(), 0
        if ahead is not None:
            block = ahead._own if ahead._own is not None and stop < ahead._filled else ahead._shared
            block.read_ahead(stop, min(stop + (TILE if ahead.count > WHOLE else WHOLE), ahead.count))

    def _store(self, start: int, values: Tensor) -> None:
        self._complete(start)
        assert self._own is not None
        self._own.write(start, values)
        self.tier.written += values.nbytes
        self._filled = max(self._filled, start + len(values))
        if self._filled == self.count:
            self._shared, self._casts = Block(), []

    def _complete(self, stop: int) -> None:
        """Its own block then has all up to there. Writes mostly come in order, and so nothing is copied."""
        self._own = self._own or self.tier.allocate(self.count, self.dtype)
        while self._filled < stop:
            values = self._empty(min(TILE, stop - self._filled))
            self._read_shared(self._filled, values)
            self._own.write(self._filled, values)
            self._filled += len(values)
