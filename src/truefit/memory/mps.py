"""The limit of the allocator for Apple's GPUs, which torch lets one set but not read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

# A tensor from 10 MiB on that fits in no heap gets a new one of 1 GiB, all of which counts against the limit.
_LARGE_TENSOR, _LARGE_HEAP, _SMALL_HEAPS = 10 * 2**20, 2**30, 40 * 2**20
_TORCH_DEFAULT = 1.7

_fraction: ContextVar[float] = ContextVar("fraction")


def most() -> int:
    """What Metal recommends, or the limit if that is lower."""
    return int(min(_in_force() or 1, 1) * torch.mps.recommended_max_memory())


def unused_heap(largest: float) -> int:
    """What may lie unused in the newest heaps, if the largest tensor has so many bytes."""
    return _SMALL_HEAPS + _LARGE_HEAP * bool(largest >= _LARGE_TENSOR)


@contextmanager
def capped(budget: int) -> Iterator[None]:
    """Afterwards the limit is that of an enclosing call, or else the one that the process started with."""
    before = _in_force()
    fraction = min(before or 2.0, budget / torch.mps.recommended_max_memory())
    torch.mps.set_per_process_memory_fraction(fraction)
    token = _fraction.set(fraction)
    try:
        yield
    finally:
        _fraction.reset(token)
        torch.mps.set_per_process_memory_fraction(before)


def _in_force() -> float:
    """As a fraction of what Metal recommends. 0 is no limit."""
    return _fraction.get(float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO", _TORCH_DEFAULT) or 0))
