"""The lock on a run's folder. It is an `flock`, so it ends with its process, however that ends."""

import errno
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from truefit.core.errors import CheckpointError, warn

_WAIT_SECONDS = 0.125  # `is_held` has the lock for a moment, which must not turn a run away


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Holds the lock. A forked loader worker does not inherit it."""
    if sys.platform == "win32":
        raise CheckpointError("Checkpoints need Linux or macOS. On Windows, use WSL or leave out run_dir.")
    # Were the file removed, two runs could lock two files of one name.
    lock = FileLock(path, _WAIT_SECONDS, preserve_lock_file=True, on_acquired=_write_holder)
    try:
        lock.acquire()
    except Timeout:
        holder = path.read_bytes()[:200].decode(errors="replace").strip() or "another process"
        raise CheckpointError(
            f"{path.parent} is in use by another run ({holder}). Wait for it to end, or use another run_dir."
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
    if sys.platform == "win32":
        return None
    import fcntl

    # filelock has no shared lock, which alone needs no write access and does not look like a run to another reader.
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    except OSError:
        return None
    return False


def _write_holder(descriptor: int) -> None:
    with suppress(OSError):  # it serves only the message of a run that is turned away
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode())
