"""A lock that ends with its process, however that ends."""

import errno
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from truefit.core.errors import CheckpointError, warn

_PATIENCE = (0.005, 0.02, 0.1)  # seconds between tries
_held: set[int] = set()


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Holds a lock on the file, which is never removed: two runs could then lock two files of one name.

    It is `flock`, which belongs to one open file. The other kind, `lockf`, would admit a second holder in the same
    process, and would end when anything there closed the file, such as a callback that copies the run's folder.
    """
    if sys.platform == "win32":
        raise CheckpointError("Checkpoints need Linux or macOS. On Windows, use WSL or leave out run_dir.")
    import fcntl

    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    _held.add(descriptor)
    process = os.getpid()
    try:
        try:
            _take(descriptor)
        except BlockingIOError:
            holder = os.read(descriptor, 200).decode(errors="replace").strip() or "another process"
            raise CheckpointError(
                f"{path.parent} is in use by another run ({holder}). Wait for it to end, or use another run_dir."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                raise
            warn(f"The file system of {path.parent} has no locks. Make sure that no other run uses this folder.")
        with suppress(OSError):  # only for the message above
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {process} on {socket.gethostname()}\n".encode())
        yield
    finally:
        if os.getpid() == process:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child forked a moment ago may not have let go yet
            _held.remove(descriptor)
            os.close(descriptor)


def is_held(path: Path) -> bool | None:
    """Whether a living process has the lock. None if that cannot be found out."""
    if sys.platform == "win32":
        return None
    import fcntl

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


def _take(descriptor: int) -> None:
    """`is_held` has the lock for a moment, which must not turn a run away."""
    import fcntl

    for seconds in _PATIENCE:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(seconds)
    return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _let_go_in_child() -> None:
    """A forked loader worker shares the open file, and would keep the lock alive after its parent was killed."""
    while _held:
        os.close(_held.pop())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_let_go_in_child)
