"""The allocator's part in memory: what it keeps after tensors are freed."""

import ctypes
import gc
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from truefit.core.randomness import CPU
from truefit.memory import mps
from truefit.memory.sampling import repeated, resident_memory

# glibc gives a block its own mapping, which goes back to the system when it is freed, from these sizes on.
LEAN_THRESHOLD = 128 * 1024
USUAL_THRESHOLD = 32 * 1024 * 1024  # where its self-adjusting threshold ends up
THRESHOLDS = {"lean": LEAN_THRESHOLD, None: USUAL_THRESHOLD, "pooled": float("inf")}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_NEVER = 2**31 - 1

_FASTEST_GROWTH = 1e10  # bytes a second, at which a process can touch new pages
_SHORTEST_WAIT, _LONGEST_WAIT = 0.001, 0.1


def is_adjustable(device: torch.device) -> bool:
    return device.type == "cpu" and _glibc() is not None


def reserve(budget: int) -> int:
    """How far below a CPU's budget `capped` acts. It covers the growth until its thread next gets a turn."""
    return 30_000_000 + budget // 100


def release(device: torch.device, *, collect: bool = False) -> None:
    """Hands what is free back to the system. `collect` also frees what only a cycle holds, as after an exception."""
    if collect:
        gc.collect()
    if device.type == "mps":
        torch.mps.empty_cache()  # the general call asserts there before torch 2.13
    elif device.type != "cpu":
        torch.accelerator.empty_cache()
    elif libc := _glibc():
        libc.malloc_trim(0)


@contextmanager
def set_to(device: torch.device, kind: str | None) -> Iterator[None]:
    """Inside, the heap is of the kind that a Plan names.

    In a "lean" one, resident memory follows the tensors that are alive, at a page fault for each 4 KiB allocated.
    A "pooled" one keeps every freed block for the next tensor, so it faults only while it grows.
    """
    libc = _glibc()
    if kind is None or libc is None or device.type != "cpu":
        yield
        return
    plugs = []
    if kind == "lean":
        libc.mallopt(_M_MMAP_THRESHOLD, LEAN_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, LEAN_THRESHOLD)
        libc.malloc_trim(0)
        plugs = _plug_holes(libc)
    else:
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)
    try:
        yield
    finally:
        for plug in plugs:
            libc.free(plug)
        # glibc cannot be asked for its settings, nor be told to adjust them by itself again.
        libc.mallopt(_M_MMAP_MAX, _from_environment("MALLOC_MMAP_MAX_", 65536))
        libc.mallopt(_M_MMAP_THRESHOLD, _from_environment("MALLOC_MMAP_THRESHOLD_", USUAL_THRESHOLD))
        libc.mallopt(_M_TRIM_THRESHOLD, _from_environment("MALLOC_TRIM_THRESHOLD_", 2 * USUAL_THRESHOLD))
        libc.malloc_trim(0)


@contextmanager
def capped(
    device: torch.device, budget: int, elsewhere: int = 0, seen: Callable[[int, int], object] = lambda *_: None
) -> Iterator[None]:
    """Inside, the allocator hands back what is free rather than exceed the budget.

    `elsewhere` is the part of a CPU's budget that other processes take. A heap's thread tells `seen` the resident
    bytes and their high-water mark, whenever they may have come near the budget.
    """
    if device.type == "cuda":
        before = torch.cuda.get_per_process_memory_fraction(device)
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(before, budget / total), device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before, device)
    elif device.type == "mps":
        with mps.capped(budget):
            yield
    elif is_adjustable(device):
        ceiling = budget - elsewhere - reserve(budget)
        with resident_memory() as read, repeated("truefit-heap", _keeper(ceiling, read, seen)):
            yield
    else:
        yield


def _keeper(
    ceiling: int, read: Callable[[], tuple[int, int]], seen: Callable[[int, int], object]
) -> Callable[[], float]:
    """glibc cannot put an aligned block into a hole of just its size, so holes may come to exceed the tensors."""
    trimmed_to = 0

    def keep_below() -> float:
        nonlocal trimmed_to
        resident, mark = read()
        seen(resident, mark)
        if resident > max(ceiling, trimmed_to):
            release(CPU)
            resident = trimmed_to = read()[0]
        trimmed_to = min(trimmed_to, resident)
        return min(max((ceiling - resident) / _FASTEST_GROWTH, _SHORTEST_WAIT), _LONGEST_WAIT)

    return keep_below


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
