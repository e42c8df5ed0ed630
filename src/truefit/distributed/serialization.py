"""Python values with tensors in them, as one flat tensor of bytes. Only the processes of one run exchange these."""

import io
import pickle
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from truefit.core.errors import WorkerError
from truefit.core.randomness import CPU

_ALIGNMENT = 64
_LENGTH = 8
_DEVICE = "device"


class Packed:
    """A value, ready to be written.

    Attributes:
        tensors: those in it, each once.
        size: the bytes that it takes.
    """

    def __init__(self, value: Any) -> None:
        description = io.BytesIO()
        pickler = _Pickler(description)
        pickler.dump(value)
        self.tensors = pickler.tensors
        forms = [(t.dtype, tuple(t.shape), _strides(t), t.device.type == "cpu", t.requires_grad) for t in self.tensors]
        self._header = pickle.dumps((forms, description.getvalue()))
        self.size = _aligned(_LENGTH + len(self._header)) + sum(_aligned(tensor.nbytes) for tensor in self.tensors)

    def write(self, size: int, device: torch.device = CPU) -> Tensor:
        flat = torch.empty(size, dtype=torch.uint8, device=device)
        start = bytearray(len(self._header).to_bytes(_LENGTH, "little") + self._header)
        flat[: len(start)] = torch.frombuffer(start, dtype=torch.uint8)
        at = _aligned(len(start))
        for tensor in self.tensors:
            _view(flat, at, tensor.dtype, tensor.shape, _strides(tensor)).copy_(tensor.detach())
            at += _aligned(tensor.nbytes)
        flat[at:] = 0
        return flat


def unpack(flat: Tensor, device: torch.device, revive: Callable[[Tensor, bool], Tensor] | None = None) -> Any:
    """`revive` is given a view of each tensor's values, in order, and whether it required a gradient."""
    length = int.from_bytes(flat[:_LENGTH].cpu().numpy().tobytes(), "little")
    forms, description = pickle.loads(flat[_LENGTH : _LENGTH + length].cpu().numpy().tobytes())
    tensors, at = [], _aligned(_LENGTH + length)
    for dtype, shape, strides, on_host, requires_grad in forms:
        view = _view(flat, at, dtype, shape, strides).to(CPU if on_host else device)
        tensors.append(revive(view, requires_grad) if revive else view.clone().requires_grad_(requires_grad))
        at += _aligned(view.nbytes)
    return _Unpickler(io.BytesIO(description), tensors, device).load()


def portable(error: BaseException, rank: int) -> bytes:
    """The exception, with where it happened as a note. One that cannot be rebuilt is sent as text."""
    text = "".join(traceback.format_exception(error)).rstrip()
    notes = getattr(error, "__notes__", [])
    if not any(note.startswith("On rank ") for note in notes) and not type(error).__module__.startswith("truefit."):
        notes = [*notes, f"On rank {rank}:\n{text}"]
    # By its parts, since pickle would call a constructor that may not take `args`.
    for parts in ((type(error), error.args, vars(error)), (type(error), (str(error),), {})):
        try:
            data = cloudpickle.dumps((*parts, notes))
            if str(rebuilt(data)) == str(error):
                return data
        except Exception:
            continue
    try:
        data = cloudpickle.dumps((error, None, {}, notes))
        rebuilt(data)
    except Exception:
        data = cloudpickle.dumps((WorkerError, (f"Rank {rank} raised:\n{text}",), {}, []))
    return data


def rebuilt(data: bytes) -> BaseException:
    error, args, attributes, notes = pickle.loads(data)
    if args is not None:
        try:
            error = error(*args)
        except Exception:
            error = error.__new__(error)
        error.args = args
    vars(error).update(attributes)
    if notes:
        error.__notes__ = notes
    return error


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self._numbers: dict[int, int] = {}

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
            if id(value) not in self._numbers:
                self._numbers[id(value)] = len(self.tensors)
                self.tensors.append(value)
            return self._numbers[id(value)]
        return _DEVICE if type(value) is torch.device and value.type != "cpu" else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: list[Tensor], device: torch.device) -> None:
        super().__init__(file)
        self._tensors, self._device = tensors, device

    def persistent_load(self, key: Any) -> Any:
        return self._device if key == _DEVICE else self._tensors[key]


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """Its own if it is dense, since the code that follows may rely on them."""
    return tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()


def _view(flat: Tensor, at: int, dtype: torch.dtype, shape: Any, strides: tuple[int, ...]) -> Tensor:
    values = flat[at : at + torch.Size(shape).numel() * dtype.itemsize].view(dtype)
    return values.as_strided(shape, strides)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
