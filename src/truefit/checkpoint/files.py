"""Files with checksums: writing them durably, and opening them only if they are as written."""

import errno
import os
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

import xxhash

from truefit.core.errors import CheckpointError

Blocks = Iterable[bytes | memoryview]

# Small enough to stay in the processor's cache between the read and the hash.
_READ_SIZE = 256 * 1024
# Smaller files are hashed at every use: it costs little, and they can be changed within one tick of the file clock.
_WORTH_REMEMBERING = 1024 * 1024
# What Windows says of a file that is open, or of a folder that holds one: access denied, and a sharing violation.
_IN_USE = (5, 32)
_SECONDS_FOR_READERS, _SECONDS_BETWEEN_TRIES = 60, 0.1
_SIGNS_OF_DAMAGE = {
    errno.ENOENT: "is missing",
    errno.ENOTDIR: "is missing",
    errno.ELOOP: "is a symbolic link",
    errno.EIO: "cannot be read from the disk",
}


class Damaged(CheckpointError):
    """A file is not as it was written."""


@dataclass(frozen=True)
class Digest:
    """The length of a file in bytes, and its XXH3-128 hash."""

    size: int
    checksum: str


def digest_of(blocks: Blocks) -> Digest:
    size, hasher = 0, xxhash.xxh3_128()
    for block in blocks:
        hasher.update(block)
        size += len(block)
    return Digest(size, hasher.hexdigest())


def sync_folder(folder: Path) -> None:
    """Makes the folder's list of names survive a power cut."""
    if sys.platform == "win32":  # a folder cannot be opened there, and NTFS journals its names
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot do it
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def is_in_use(error: OSError) -> bool:
    return getattr(error, "winerror", None) in _IN_USE


def rename(source: Path, target: Path) -> None:
    """Windows renames nothing that is open, and a virus scanner opens each new file. So this waits for readers."""
    deadline = time.monotonic() + _SECONDS_FOR_READERS
    while True:
        try:
            source.replace(target)
            return
        except OSError as error:
            if not is_in_use(error):
                raise
            if time.monotonic() > deadline:
                cause = "Another program has it open, or it is read-only"
                raise OSError(errno.EBUSY, cause, str(source), None, str(target)) from error
        time.sleep(_SECONDS_BETWEEN_TRIES)


def read_bytes(path: Path) -> bytes:
    with _damage_reported(path), _open_plain(path) as file:
        return file.read()


class Files:
    """Remembers the digests of large files, so that one that nobody has touched since is not read again."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], Digest] = {}

    def forget(self) -> None:
        self._known.clear()

    def write(self, path: Path, blocks: Blocks) -> Digest:
        with path.open("xb") as file:

            def written() -> Iterator[bytes | memoryview]:
                for block in blocks:
                    file.write(block)
                    yield block

            digest = digest_of(written())
            file.flush()
            os.fsync(file.fileno())
        self.remember(path, digest)
        return digest

    def remember(self, path: Path, digest: Digest) -> None:
        if digest.size >= _WORTH_REMEMBERING:
            self._known[_signature(path.stat())] = digest

    def open(self, path: Path, expected: Digest) -> BufferedReader:
        """The file, at its start. What is checked is the open file, so a later rename or removal cannot change it."""
        with _damage_reported(path):
            file = _open_plain(path)
            try:
                status = os.fstat(file.fileno())
                if status.st_size != expected.size:
                    raise Damaged(f"{path} has {status.st_size:,} bytes instead of {expected.size:,}")
                found = self._known.get(_signature(status)) or digest_of(_blocks_of(file))
                if found.size >= _WORTH_REMEMBERING:
                    self._known[_signature(status)] = found
                if found != expected:
                    raise Damaged(f"{path} does not match its checksum")
                file.seek(0)
            except BaseException:
                file.close()
                raise
        return file

    def damage(self, path: Path, expected: Digest) -> str | None:
        """What is wrong with the file, if anything."""
        try:
            self.open(path, expected).close()
        except Damaged as error:
            return str(error)
        return None


def _signature(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _blocks_of(file: BufferedReader) -> Iterator[memoryview]:
    buffer = memoryview(bytearray(_READ_SIZE))
    while count := file.readinto(buffer):
        yield buffer[:count]


def _open_plain(path: Path) -> BufferedReader:
    """A link could lead out of the run's folder, and a pipe would never end."""
    for part in (path.parent, path):
        if part.is_symlink():
            raise Damaged(f"{part} is a symbolic link")
    if not stat.S_ISREG(path.stat().st_mode):
        raise Damaged(f"{path} is not a plain file")
    return path.open("rb")


@contextmanager
def _damage_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _SIGNS_OF_DAMAGE:
            raise Damaged(f"{path} {_SIGNS_OF_DAMAGE[error.errno]}") from error
        # A missing permission says nothing about the file, and must not send the run back to an older checkpoint.
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Put that right and run again.") from error
