"""How much memory is in use, how much there is, and the most that was used."""

import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import psutil
import torch

from truefit.core.arguments import format_bytes
from truefit.core.errors import warn
from truefit.memory import mps
from truefit.memory.sampling import repeated, resident_memory

_SAMPLE_SECONDS = 0.01
_SLOW_SAMPLE_SECONDS = 0.1  # each sample takes the interpreter from training for a moment
_WORKER_SAMPLE_SECONDS = 1.0  # reading a process's share of common pages walks its page tables
_CUDA_LIBRARIES = 500_000_000  # kernels and handles that load on first use, outside torch's allocator
# For cgroup v2 and v1: the folder, the limit, the usage, and the entry of memory.stat that the kernel can reclaim.
_CGROUPS = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def used(device: torch.device) -> int:
    """What a budget bounds: this process's resident memory on a CPU, reserved memory on an accelerator."""
    if device.type == "cpu":
        return psutil.Process().memory_info().rss
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    return torch.accelerator.memory_reserved(device)


def held(device: torch.device) -> int:
    """So much of that as is not kept for reuse, as far as can be told without handing anything back."""
    if device.type == "mps":
        return torch.mps.current_allocated_memory()
    return used(device) if device.type == "cpu" else torch.accelerator.memory_allocated(device)


def free(device: torch.device) -> int:
    if device.type == "cpu":
        return min([psutil.virtual_memory().available, *container_room()])
    if device.type == "mps":
        return max(mps.most() - used(device), 0)
    room, total = torch.accelerator.get_memory_info(device)
    if device.type != "cuda":
        return room
    allowed = int(torch.cuda.get_per_process_memory_fraction(device) * total) - used(device)
    return max(min(room - min(_CUDA_LIBRARIES, room // 2), allowed), 0)


def capacity(device: torch.device) -> int:
    """The most that `used` can become."""
    return used(device) + free(device)


def budget(memory: int | None, device: torch.device) -> int:
    """What was asked for, or else all there is. An accelerator cannot swap, so there it is never more than that."""
    most = capacity(device)
    if memory is not None and memory > most and device.type != "cpu":
        asked, left = format_bytes(memory), format_bytes(most)
        warn(f"The budget of {asked} is more than is free on {device}. Going on with {left}.")
        return most
    return memory or most


def container_room(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> list[int]:
    """What is left under each limit on this process's control group and on those above it."""
    try:
        groups = dict(line.split(":", 2)[1:] for line in membership.read_text().splitlines())
    except (OSError, ValueError):
        return []
    rooms = []
    for controller, limit, usage, reclaimable in _CGROUPS:
        group = Path(groups.get(controller, "/").lstrip("/"))
        for folder in (root / controller / part for part in (group, *group.parents)):
            with suppress(OSError, ValueError):  # no such group here, or a limit of "max"
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                taken = int((folder / usage).read_text()) - int(stat.get(reclaimable, 0))
                rooms.append(max(int((folder / limit).read_text()) - taken, 0))
    return rooms


class PeakMeter:
    """The most memory in use while it is entered, with the child processes that start meanwhile.

    The system's own high-water mark is exact, but it is the user's too, so it is never reset. It counts once it has
    risen. Below that, a thread takes samples.

    Attributes:
        earlier: the high-water mark when it was entered.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._process = psutil.Process()
        self._earlier_children = set(self._process.children())
        self.peak = self.earlier = self._workers = 0
        self._workers_due = 0.0
        self.count_workers = False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._resident = stack.enter_context(resident_memory())
            self._mark, self._exact = self._read()[1], False
            self.earlier = self._mark
            self._sample()
            stack.callback(self._sample)
            stack.enter_context(repeated("truefit-memory", self._sample))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _sample(self) -> float:
        """Returns the seconds until the next is due."""
        now, mark = self._read()
        if mark > self._mark:
            now, self._mark, self._exact = max(now, mark), mark, True
        if self.count_workers and self._device.type == "cpu" and time.monotonic() >= self._workers_due:
            workers = set(self._process.children()) - self._earlier_children
            self._workers = sum(_share(worker, alone=len(workers) == 1) for worker in workers)
            self._workers_due = time.monotonic() + _WORKER_SAMPLE_SECONDS
        self.peak = max(self.peak, now + self._workers)
        # An accelerator's allocator keeps what it has reserved, so rare samples miss little.
        return _SLOW_SAMPLE_SECONDS if self._exact or self._device.type not in ("cpu", "mps") else _SAMPLE_SECONDS

    def _read(self) -> tuple[int, int]:
        """What is in use, and the high-water mark, or 0 if the system keeps none."""
        if self._device.type not in ("cpu", "mps"):
            stats = torch.accelerator.memory_stats(self._device)
            return stats.get("reserved_bytes.all.current", 0), stats.get("reserved_bytes.all.peak", 0)
        return self._resident() if self._device.type == "cpu" else (used(self._device), 0)


def _share(worker: psutil.Process, *, alone: bool) -> int:
    """A forked worker's resident memory is mostly its parent's pages again. One that is alone shares no others."""
    with suppress(psutil.Error):
        try:
            memory = worker.memory_full_info()
        except psutil.AccessDenied:  # as on macOS, whose workers are not forked
            return worker.memory_info().rss
        return memory.uss if alone else getattr(memory, "pss", memory.uss)
    return 0
