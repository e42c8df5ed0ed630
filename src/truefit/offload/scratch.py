"""The one file that holds all that is offloaded to disk. It has no name, so no kill can leave it behind."""

import tempfile
import threading
import weakref
from collections import deque
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch

from truefit.core.errors import BudgetError, ConfigError, warn
from truefit.offload.blocks import File, FileBlock

_PAGE = 4096
_IN_MEMORY = ("tmpfs", "ramfs")


def scratch_folder(offload_dir: Path | None, run_dir: Path | None) -> Path:
    if offload_dir is not None:
        if _is_in_memory(offload_dir):
            warn(f"offload_dir={offload_dir} is on a file system in memory, so offloading to it frees none.")
        return offload_dir
    if run_dir is not None and not _is_in_memory(run_dir):
        return run_dir
    import platformdirs  # here, since `truefit doctor` must start without it

    if not _is_in_memory(folder := platformdirs.user_cache_path("truefit")):
        return folder
    raise ConfigError(f"There is no disk to offload to: {folder} is in memory. Set offload_dir to a folder on a disk.")


class Scratch(File):
    """Attributes:
    size: the bytes that it has taken of the disk. What is freed is used again, and goes back when it is closed.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self.size = folder, 0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file: Any = tempfile.TemporaryFile(buffering=0, prefix="truefit-offload-", dir=folder)  # noqa: SIM115
            super().__init__(file)
        except OSError as error:
            raise ConfigError(f"Cannot offload to {folder}: {error}. Set offload_dir to another folder.") from None
        self._gaps: list[tuple[int, int]] = []
        self._freed: deque[tuple[int, int]] = deque()  # a collection may add to it at any moment
        self._allocating = threading.Lock()

    def allocate(self, count: int, dtype: torch.dtype) -> FileBlock:
        size = -(-count * dtype.itemsize // _PAGE) * _PAGE
        with self._allocating:
            self._join_gaps()
            fitting = [(stop - start, n) for n, (start, stop) in enumerate(self._gaps) if stop - start >= size]
            if fitting:
                start, stop = self._gaps.pop(min(fitting)[1])
            else:
                start = self._gaps.pop()[0] if self._gaps and self._gaps[-1][1] == self.size else self.size
                stop = self.size = start + size
            if start + size < stop:
                self._freed.append((start + size, stop))
        block = FileBlock(self, start, dtype)
        weakref.finalize(block, self._freed.append, (start, start + size))
        return block

    def write(self, offset: int, memory: memoryview) -> None:
        try:
            super().write(offset, memory)
        except OSError as error:
            self._fail(error)

    def _fail(self, error: OSError) -> NoReturn:
        raise BudgetError(
            f"Cannot offload to {self._folder}: the disk is full or refuses to write ({error}). Checkpoints are "
            "untouched. Free some space, or set offload_dir to a folder on another disk, and run again."
        ) from error

    def _join_gaps(self) -> None:
        freed = [self._freed.popleft() for _ in range(len(self._freed))]
        joined: list[tuple[int, int]] = []
        for start, stop in sorted([*self._gaps, *freed]):
            joined.append((joined.pop()[0] if joined and joined[-1][1] == start else start, stop))
        self._gaps = joined


def _is_in_memory(folder: Path) -> bool:
    folder = folder.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in _IN_MEMORY
