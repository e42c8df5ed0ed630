"""Copies to a CUDA device that overlap the work which is already queued there."""

import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor

from truefit.core.torch_private import in_dispatch_mode

# Memory that the user has pinned may be written to while a copy is under way. Nothing writes to these.
_PINNED: weakref.WeakSet[Any] = weakref.WeakSet()


def pinned(tensor: Tensor) -> Tensor:
    """A copy in page-locked memory, if it is a plain tensor on the host."""
    if not _is_plain(tensor) or not tensor.numel() or tensor.untyped_storage() in _PINNED:
        return tensor
    try:
        copy = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    except RuntimeError:  # there is no more that can be locked
        return tensor.clone()
    _PINNED.add(copy.untyped_storage())
    return copy


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`. From `pinned` memory the host does not wait, and the copy has a stream of its own."""
    ours = _PINNED and device.type == "cuda" and _is_plain(tensor) and tensor.untyped_storage() in _PINNED
    if not ours or in_dispatch_mode():
        # Pageable memory has been read by the time that the call returns.
        return tensor.to(
            device, non_blocking=device.type not in ("cpu", "mps") and _is_plain(tensor) and not tensor.is_pinned()
        )
    computing, copying = torch.cuda.current_stream(device), _side_stream(device)
    with torch.cuda.stream(copying):
        # torch keeps the pinned block from reuse until the copy is done.
        moved = tensor.to(device, non_blocking=True)
    computing.wait_event(copying.record_event())
    # The block is the side stream's, whose next copy could otherwise overwrite it while the model still reads it.
    moved.record_stream(computing)
    return moved


def _is_plain(tensor: Tensor) -> bool:
    dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return dense and tensor.is_cpu and not tensor.requires_grad and not tensor.is_quantized


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
