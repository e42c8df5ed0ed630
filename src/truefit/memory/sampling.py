"""Reading the process's memory from a thread, many times a second.

Each system call hands the interpreter to the training thread and takes it back, and each time the kernels' threads
wait for a core. So a sample is one call, on a file that stays open.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

_STATUS, _STATUS_BYTES = "/proc/self/status", 8192


@contextmanager
def resident_memory() -> Iterator[Callable[[], tuple[int, int]]]:
    """A function that gives the resident bytes, and their high-water mark, or 0 if the system keeps none."""

    def read() -> tuple[int, int]:
        if sys.platform == "linux" and file is not None:
            with suppress(OSError, IndexError):
                status = os.pread(file.fileno(), _STATUS_BYTES, 0)
                now, mark = (1024 * int(status.split(name)[1].split(None, 1)[0]) for name in (b"VmRSS:", b"VmHWM:"))
                return now, mark
        memory = psutil.Process().memory_info()
        return memory.rss, getattr(memory, "peak_wset", 0)  # which Windows keeps

    with ExitStack() as stack:
        file = None
        with suppress(OSError):
            file = stack.enter_context(Path(_STATUS).open("rb", buffering=0))
        yield read


@contextmanager
def repeated(name: str, sample: Callable[[], float]) -> Iterator[None]:
    """Inside, a thread of that name calls `sample`, which returns the seconds until the next call."""

    def repeat() -> None:
        while not running.acquire(timeout=sample()):
            pass

    running = threading.Lock()  # an Event waits in Python, at several times the cost
    thread = threading.Thread(target=repeat, name=name, daemon=True)
    running.acquire()
    thread.start()
    try:
        yield
    finally:
        running.release()
        thread.join()
