"""The places where a flat run of numbers can wait: a file, the host's memory, or a formula."""

import json
import math
import os
import sys
import threading
import weakref
from functools import cached_property
from io import FileIO
from pathlib import Path

import torch
from torch import Tensor
from xxhash import xxh3_128

from truefit.core.errors import CheckpointError, ConfigError
from truefit.core.weight_files import DTYPE_CODES, memory_of

_CHUNK = 2**21  # bytes that are converted at a time, so that they stay in the processor's cache
_ADVICE = 2**20  # Linux reads no further ahead for one piece of advice
_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}


class Block:
    """Positions count elements. `sources` are the user's files that its values come from."""

    sources: tuple["SourceFile", ...] = ()

    def read(self, start: int, out: Tensor) -> None:
        """Fills a flat tensor of any dtype, on any device."""
        raise NotImplementedError

    def write(self, start: int, values: Tensor) -> None:
        raise NotImplementedError

    def read_ahead(self, start: int, stop: int) -> None:
        """Says what is likely to be read next."""


class Zeros(Block):
    def read(self, start: int, out: Tensor) -> None:
        out.zero_()


class File:
    """Reads and writes name their place, since a forked loader shares the file's position."""

    def __init__(self, file: FileIO) -> None:
        self._file, self._lock = file, threading.Lock()
        weakref.finalize(self, file.close)

    def read(self, offset: int, memory: memoryview) -> None:
        while memory:
            if not (done := self._read(offset, memory)):
                raise EOFError
            offset, memory = offset + done, memory[done:]

    def write(self, offset: int, memory: memoryview) -> None:
        while memory:
            done = self._write(offset, memory)
            offset, memory = offset + done, memory[done:]

    def read_ahead(self, start: int, stop: int) -> None:
        """The system reads into its page cache while we compute."""
        if sys.platform == "linux":
            for offset in range(start, stop, _ADVICE):
                os.posix_fadvise(self._file.fileno(), offset, min(_ADVICE, stop - offset), os.POSIX_FADV_WILLNEED)

    def _read(self, offset: int, memory: memoryview) -> int:
        if sys.platform != "win32":
            return os.preadv(self._file.fileno(), [memory], offset)
        with self._lock:  # Windows, which does not fork
            self._file.seek(offset)
            return self._file.readinto(memory) or 0

    def _write(self, offset: int, memory: memoryview) -> int:
        if sys.platform != "win32":
            return os.pwrite(self._file.fileno(), memory, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.write(memory) or 0


class SourceFile(File):
    """A safetensors file of the user's, which is only read."""

    def __init__(self, path: Path) -> None:
        super().__init__(FileIO(path))
        self.path = path.absolute()
        self._stamp = self._stamp_now()

    def tensors(self) -> dict[str, tuple["FileBlock", list[int]]]:
        """Those of a dtype that can be read here, each with its shape."""
        self.read(0, memoryview(length := bytearray(8)))
        self.read(8, memoryview(header := bytearray(int.from_bytes(length, "little"))))
        entries = {name: entry for name, entry in json.loads(header).items() if name != "__metadata__"}
        return {
            name: (FileBlock(self, 8 + len(header) + entry["data_offsets"][0], _DTYPES[entry["dtype"]]), entry["shape"])
            for name, entry in entries.items()
            if entry["dtype"] in _DTYPES and math.prod(entry["shape"])
        }

    def read(self, offset: int, memory: memoryview) -> None:
        try:
            super().read(offset, memory)
        finally:
            if self._stamp_now() != self._stamp:
                raise CheckpointError(
                    f"{self.path} has changed since the model was loaded, and its weights are read from there as they "
                    "are needed. Put the file back as it was, and load the model again."
                ) from None

    @cached_property
    def digest(self) -> str:
        digest, buffer, size = xxh3_128(), memoryview(bytearray(_CHUNK)), self.path.stat().st_size
        for offset in range(0, size, _CHUNK):
            self.read(offset, part := buffer[: size - offset])
            digest.update(part)
        return digest.hexdigest()

    def require_apart_from(self, folder: Path) -> None:
        if folder.is_dir() and folder.samefile(self.path.parent):
            raise ConfigError(f"The model reads its weights from {self.path}. Save it to another folder.")

    def _stamp_now(self) -> tuple[int, ...] | None:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns


class FileBlock(Block):
    def __init__(self, file: File, offset: int, dtype: torch.dtype) -> None:
        self.file, self._offset, self.dtype = file, offset, dtype
        self.sources = (file,) if isinstance(file, SourceFile) else ()

    def read(self, start: int, out: Tensor) -> None:
        if out.is_cpu and out.dtype == self.dtype:
            self.file.read(self._at(start), memory_of(out))
            return
        staging = torch.empty(min(_CHUNK // self.dtype.itemsize, len(out)), dtype=self.dtype, device="cpu")
        for done in range(0, len(out), len(staging)):
            part = staging[: len(out) - done]
            self.file.read(self._at(start + done), memory_of(part))
            out[done : done + len(part)].copy_(part)

    def write(self, start: int, values: Tensor) -> None:
        for part in [values] if values.is_cpu else values.split(_CHUNK):
            on_host = part.cpu()
            self.file.write(self._at(start), memory_of(on_host))
            start += len(part)

    def read_ahead(self, start: int, stop: int) -> None:
        self.file.read_ahead(self._at(start), self._at(stop))

    def _at(self, position: int) -> int:
        return self._offset + position * self.dtype.itemsize


class HostBlock(Block):
    """The host's memory, below an accelerator that has no streams."""

    def __init__(self, count: int, dtype: torch.dtype, *, pinned: bool = False) -> None:
        self.dtype, self._values = dtype, torch.empty(count, dtype=dtype, device="cpu", pin_memory=pinned)

    def read(self, start: int, out: Tensor) -> None:
        out.copy_(self._values[start : start + len(out)])

    def write(self, start: int, values: Tensor) -> None:
        self._values[start : start + len(values)].copy_(values)


class PinnedBlock(HostBlock):
    """Below CUDA. The host runs ahead of the GPU, so a copy on the side stream overlaps the kernels before it.

    All blocks share that stream, which keeps their reads and writes in order.
    """

    def __init__(self, count: int, dtype: torch.dtype, stream: torch.cuda.Stream) -> None:
        super().__init__(count, dtype, pinned=True)
        self._stream = stream

    def read(self, start: int, out: Tensor) -> None:
        if out.device != self._stream.device:
            self._stream.synchronize()
            super().read(start, out)
            return
        main = torch.cuda.current_stream(out.device)
        with torch.cuda.stream(self._stream):  # not straight into `out`, whose memory a kernel may still be using
            arrived = self._values[start : start + len(out)].to(out.device, non_blocking=True)
        main.wait_stream(self._stream)
        arrived.record_stream(main)
        out.copy_(arrived)

    def write(self, start: int, values: Tensor) -> None:
        if values.device != self._stream.device:
            self._stream.synchronize()
            super().write(start, values)
            return
        leaving = values.clone()  # a later kernel may change the original
        self._stream.wait_stream(torch.cuda.current_stream(values.device))
        with torch.cuda.stream(self._stream):
            self._values[start : start + len(values)].copy_(leaving, non_blocking=True)
        leaving.record_stream(self._stream)
