"""A fork of this process that loads the next batches.

A DataLoader's worker would not do: the data set can tell that it is in one, its death raises in the middle of an
update, and a batch that cannot be pickled hangs the run. Whatever goes wrong with this one, it just gives no batch.
"""

import gc
import io
import mmap
import multiprocessing
import os
import pickle
import signal
import stat
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truefit.batches.batch import Batch
from truefit.batches.uploads import pinned
from truefit.core.errors import TruefitWarning
from truefit.data.digests import is_dense, same_data
from truefit.data.fingerprint import Fingerprint
from truefit.data.reading import Job, Reader

_TRAY_BATCHES, _LEAST_TRAY = 8, 2**20  # pages that are never written take no memory
_ALIGNMENT = 64
_PATIENCE, _LEAST_PATIENCE_SECONDS = 20, 10  # a fork may have inherited a lock that nobody will release


class Delivery(NamedTuple):
    """`indices` are those that the fork's sampler drew, and `seconds` is how long loading took."""

    batch: Batch
    indices: list[Any]
    seconds: float


def can_fork() -> bool:
    """Elsewhere, system libraries do not survive it."""
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


class ForkedLoader:
    """It goes through its own copy of `jobs`, two batches ahead at most, and ends if loading changes any state.

    It loads its first batch twice, which shows state that the Fingerprint misses before anything depends on it.
    `like` is a batch of the usual size, and `seconds` what loading one takes.
    """

    def __init__(self, reader: Reader, jobs: Iterator[Job], state: Fingerprint, like: Batch, seconds: float) -> None:
        size = max(_TRAY_BATCHES * sum(like.sizes), _LEAST_TRAY)
        self._tray = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)  # shared, and holds one batch's tensors
        self._patience = max(_PATIENCE * seconds, _LEAST_PATIENCE_SECONDS)
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        arguments = (reader, jobs, state, theirs, self._tray)
        self._process = context.Process(target=_serve, args=arguments, name="truefit-loader", daemon=True)
        with theirs:
            self._process.start()

    def take(self, *, pin: bool = False) -> Delivery | None:
        """The next batch, or None if there will be no more."""
        try:
            if not self._pipe.poll(self._patience):
                return None
            delivery = _Unpacker(self._pipe.recv_bytes(), self._tray, pin).load()
        except Exception:  # the caller loads the batch itself, and so meets any error that is the user's
            return None
        with suppress(OSError):
            self._pipe.send_bytes(b"")  # the tray is free
        return delivery

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(reader: Reader, jobs: Iterator[Job], state: Fingerprint, pipe: Connection, tray: Tensor) -> None:
    try:
        _settle_in(pipe)
        for number, job in enumerate(jobs):
            earlier = None if number else reader[job]
            started = time.perf_counter()
            batch = reader[job]
            delivery = Delivery(batch, job.indices, time.perf_counter() - started)
            if earlier is not None and not same_data(earlier.data, batch.data):
                return
            del earlier, batch
            if state.has_moved():
                return
            if number:
                pipe.recv_bytes()
            _Packer(message := io.BytesIO(), tray).dump(delivery)
            pipe.send_bytes(message.getbuffer())
            del delivery, message
        pipe.recv_bytes()  # to end with that unread would reset the connection
    finally:
        os._exit(0)  # with no traceback, and none of the parent's clean-up


def _settle_in(pipe: Connection) -> None:
    gc.freeze()  # collecting the parent's objects would copy their pages, and run their finalizers
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)  # the parent's threads are not here
    warnings.simplefilter("ignore", TruefitWarning)  # the parent draws the same jobs, and gives those
    # An open file or connection has one position for both processes. Reading it here is made to fail instead.
    nothing = os.open(os.devnull, os.O_WRONLY)
    for number in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with suppress(OSError):
            if number > 2 and number != pipe.fileno() and not stat.S_ISCHR(os.fstat(number).st_mode):
                os.dup2(nothing, number)


class _Packer(pickle.Pickler):
    """Tensors go on the tray while it has room, in the layout that a copy of them would have."""

    def __init__(self, file: io.BytesIO, tray: Tensor) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._tray, self._end = tray, 0

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not Tensor or value.requires_grad or not is_dense(value):
            return None
        start, end = self._end, self._end + value.nbytes
        if not start < end <= len(self._tray):
            return None
        self._end = end + -end % _ALIGNMENT
        place = start, end, value.dtype, tuple(value.shape), torch.empty_like(value).stride()
        _view(self._tray, *place).copy_(value)
        return place


class _Unpacker(pickle.Unpickler):
    def __init__(self, message: bytes, tray: Tensor, pin: bool) -> None:
        super().__init__(io.BytesIO(message))
        self._tray, self._copy = tray, pinned if pin else torch.clone

    def persistent_load(self, place: Any) -> Tensor:
        return self._copy(_view(self._tray, *place))


def _view(tray: Tensor, start: int, end: int, dtype: torch.dtype, shape: Any, stride: Any) -> Tensor:
    return tray[start:end].view(dtype).as_strided(shape, stride)
