"""The allocator's part in memory: what it keeps after tensors are freed."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

# glibc gives a block its own mapping, which goes back to the system when it is freed, from these sizes on.
LEAN_THRESHOLD = 128 * 1024
USUAL_THRESHOLD = 32 * 1024 * 1024  # where its self-adjusting threshold ends up
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def can_be_lean(device: torch.device) -> bool:
    return device.type == "cpu" and _glibc() is not None


def release(device: torch.device, *, collect: bool = False) -> None:
    """Hands what is free back to the system. `collect` also frees what only a cycle holds, as after an exception."""
    if collect:
        gc.collect()
    if device.type != "cpu":
        torch.accelerator.empty_cache()
    elif libc := _glibc():
        libc.malloc_trim(0)


@contextmanager
def lean(device: torch.device, on: bool = True) -> Iterator[None]:
    """Inside, resident memory follows the tensors that are alive. It costs a page fault for each 4 KiB allocated."""
    libc = _glibc()
    if not on or libc is None or device.type != "cpu":
        yield
        return
    libc.mallopt(_M_MMAP_THRESHOLD, LEAN_THRESHOLD)
    libc.mallopt(_M_TRIM_THRESHOLD, LEAN_THRESHOLD)
    libc.malloc_trim(0)
    plugs = _plug_holes(libc)
    try:
        yield
    finally:
        for plug in plugs:
            libc.free(plug)
        # glibc cannot be asked for its settings, nor be told to adjust them by itself again.
        libc.mallopt(_M_MMAP_THRESHOLD, _from_environment("MALLOC_MMAP_THRESHOLD_", USUAL_THRESHOLD))
        libc.mallopt(_M_TRIM_THRESHOLD, _from_environment("MALLOC_TRIM_THRESHOLD_", 2 * USUAL_THRESHOLD))


@contextmanager
def capped(device: torch.device, budget: int | None) -> Iterator[None]:
    """Inside, CUDA's allocator empties its cache, and then raises, rather than reserve more than the budget."""
    if budget is None or device.type != "cuda":
        yield
        return
    before = torch.cuda.get_per_process_memory_fraction(device)
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(before, budget / total), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


def _plug_holes(libc: ctypes.CDLL) -> list[int]:
    """Takes the heap's large free chunks without touching them. A tensor put there would stay resident once freed."""
    plugs: list[int] = []
    size = 2 * USUAL_THRESHOLD
    while size >= LEAN_THRESHOLD:
        block = libc.malloc(size)
        # A chunk of the heap borrows one word from its neighbour, and a mapping of its own cannot.
        if block and libc.malloc_usable_size(block) % (2 * ctypes.sizeof(ctypes.c_size_t)) and len(plugs) < 10_000:
            plugs.append(block)
        else:
            libc.free(block)
            size //= 2
    return plugs


def _from_environment(name: str, default: int) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdigit() else default


@cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.malloc.argtypes, libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    libc.malloc_usable_size.argtypes, libc.malloc_usable_size.restype = [ctypes.c_void_p], ctypes.c_size_t
    libc.free.argtypes, libc.free.restype = [ctypes.c_void_p], None
    return libc
