"""The safetensors format, a few megabytes at a time.

The safetensors library copies every tensor that is not contiguous or not on the CPU before it writes any, and maps
the file to read it. Either would break a memory budget.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from io import BufferedReader
from typing import Any

import torch
from torch import Tensor

from truefit.checkpoint.files import Damaged
from truefit.core.absent import Offloaded
from truefit.core.weight_files import DTYPE_CODES, memory_of

_CHUNK_SIZE = 4 * 1024 * 1024


def serialize(
    tensors: Mapping[str, Tensor],
    read: Callable[[Tensor], Tensor] = Tensor.detach,
    metadata: dict[str, str] | None = None,
) -> Iterator[bytes | memoryview]:
    """The file's bytes, which depend on neither order, device nor strides. A block is valid until the next one."""
    # The widest come first, so that each is aligned for a reader that maps the file.
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name in names:
        tensor = tensors[name]
        code = DTYPE_CODES.get(tensor.dtype)  # any other is stored as bytes
        shape = list(tensor.shape) if code else [*tensor.shape, tensor.itemsize]
        header[name] = {"dtype": code or "U8", "shape": shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    staging = _Staging()
    for name in names:
        for chunk in _chunks(read(tensors[name]).detach()):
            yield memory_of(chunk if _is_plain(chunk) else staging.like(chunk).copy_(chunk))


class TensorReader:
    """Reads from an open file, which stays the caller's to close."""

    def __init__(self, file: BufferedReader) -> None:
        self._file = file
        length = int.from_bytes(file.read(8), "little")
        self._header = json.loads(file.read(length))
        self._start = 8 + length
        self._staging = _Staging()

    def size(self, name: str) -> int:
        begin, end = self._header[name]["data_offsets"]
        return end - begin

    def fill(self, name: str, target: Tensor) -> None:
        """Overwrites the target, whatever its device and strides."""
        if self.size(name) != target.nbytes:
            raise Damaged(f"{name} is stored with {self.size(name):,} bytes instead of {target.nbytes:,}")
        self._file.seek(self._start + self._header[name]["data_offsets"][0])
        for chunk in _chunks(target.data):
            buffer = chunk if _is_plain(chunk) else self._staging.like(chunk)
            if self._file.readinto(memory_of(buffer)) != chunk.nbytes:
                raise Damaged(f"the file that holds {name} was cut while it was read")
            if buffer is not chunk:
                chunk.copy_(buffer)
        # Writing to the memory goes unseen by autograd, and by caches that watch the tensor's version.
        torch.autograd.graph.increment_version(target)


class _Staging:
    """One buffer for all the chunks that cannot be read or written where they are."""

    def __init__(self) -> None:
        self._bytes = torch.empty(_CHUNK_SIZE, dtype=torch.uint8, device="cpu")

    def like(self, chunk: Tensor) -> Tensor:
        return self._bytes[: chunk.nbytes].view(chunk.dtype).view(chunk.shape)


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Views that cover the tensor in row-major order."""
    if tensor.nbytes <= _CHUNK_SIZE:
        if tensor.numel():
            yield tensor
    elif rows := _CHUNK_SIZE // (math.prod(tensor.shape[1:]) * tensor.itemsize):
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _chunks(row)


def _is_plain(chunk: Tensor) -> bool:
    return (
        chunk.is_cpu
        and not isinstance(chunk, Offloaded)
        and chunk.is_contiguous()
        and not chunk.is_conj()
        and not chunk.is_neg()
    )
