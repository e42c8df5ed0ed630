"""The lock on a run's folder. It is the system's own, so it ends with its process, however that ends."""

import errno
import os
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from truefit.core.errors import CheckpointError, warn

_WAIT_SECONDS = 0.125  # `is_held` has the lock for a moment, which must not turn a run away


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Holds the lock. A forked loader worker does not inherit it."""
    # Were the file removed, two runs could lock two files of one name.
    lock = filelock.FileLock(path, _WAIT_SECONDS, preserve_lock_file=True, on_acquired=_write_holder)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise CheckpointError(
            f"{path.parent} is in use by another run ({_holder(path)}). Wait for it to end, or use another run_dir."
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
            raise
        warn(f"The file system of {path.parent} has no locks. Make sure that no other run uses this folder.")
    try:
        yield
    finally:
        lock.release()


def is_held(path: Path) -> bool | None:
    """Whether a living process has the lock. None if that cannot be found out."""
    try:
        with path.open("rb") as file:
            if sys.platform == "win32":
                if not filelock.lock_descriptor(file.fileno(), blocking=False):
                    return True
                filelock.unlock_descriptor(file.fileno())
            else:
                import fcntl

                # filelock has no shared lock, which alone needs no write access on NFS.
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    except OSError:
        return None
    return False


def _holder(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        file.seek(1)  # Windows lets nobody else read the first byte, which is the one that is locked
        if found := re.search(rb"\d+ on \S+", file.read(200)):
            return f"process {found[0].decode(errors='replace')}"
    return "another process"


def _write_holder(descriptor: int) -> None:
    with suppress(OSError):  # it serves only the message of a run that is turned away
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode())
