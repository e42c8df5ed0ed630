"""Loading ahead in a fork, for as long as that gives the batches which this process would load."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from truefit.batches.batch import Batch
from truefit.core.errors import warn
from truefit.data.digests import same_data
from truefit.data.fingerprint import Fingerprint
from truefit.data.forked import ForkedLoader
from truefit.data.reading import Job, Reader

_WORTH_A_FORK = 8  # batches
_MOST_FALSE_STARTS = 3


class LoadingAhead:
    """Each epoch has a fresh fork, and so has each change to the Fingerprint. A doubt is settled by loading here.

    Attributes:
        pin: whether the fork's tensors are put into pinned memory.
        before_fork: hands free memory back. The fork would keep a copy of each page that this process uses again.
        given_up: whether all batches are loaded here from now on.
    """

    def __init__(self, reader: Reader) -> None:
        self.pin = self.given_up = False
        self.before_fork: Callable[[], None] = lambda: None
        self._reader = reader
        self._fork: tuple[ForkedLoader, Fingerprint] | None = None
        self._taken = self._taken_at_fork = self._unchecked = self._false_starts = 0

    def load(self, job: Job, later: Iterator[Job]) -> Batch:
        """`later` are the epoch's other jobs. Only the fork draws them early, as a sampler may watch the training."""
        if self._fork is not None and (batch := self._from(*self._fork, job)) is not None:
            return batch
        self.pause()
        if self.given_up or self._false_starts >= _MOST_FALSE_STARTS:
            return self._reader[job]
        return self._load_and_fork(job, later)

    def pause(self) -> None:
        """Ends the fork. The next batch starts another."""
        if self._fork is not None:
            loader, self._fork = self._fork[0], None
            loader.close()

    def end_epoch(self) -> None:
        """What kept changing may have settled, so the next epoch has one more try."""
        self._false_starts = 0 if self._fork else min(self._false_starts, _MOST_FALSE_STARTS - 1)
        self.pause()

    def _load_and_fork(self, job: Job, later: Iterator[Job]) -> Batch:
        if (state := self._reader.fingerprint()) is None:
            self.given_up = True
            return self._reader[job]
        started = time.perf_counter()
        batch = self._reader[job]
        seconds = time.perf_counter() - started
        if not state.has_moved():  # it may just have set itself up
            self.before_fork()
            with suppress(OSError):  # the system has no room for a process
                self._fork = ForkedLoader(self._reader, later, state, batch, seconds), state
        self._false_starts += self._fork is None
        self._taken_at_fork, self._unchecked = self._taken, 0
        return batch

    def _from(self, loader: ForkedLoader, state: Fingerprint, job: Job) -> Batch | None:
        moved = state.has_moved()
        delivery = None if moved else loader.take(pin=self.pin)
        if delivery is None or not same_data(delivery.indices, job.indices):
            self.given_up = delivery is None and not moved
            self._false_starts = 0 if self._taken - self._taken_at_fork >= _WORTH_A_FORK else self._false_starts + 1
            return None
        self._taken += 1
        if self._taken & (self._taken - 1):
            self._unchecked += 1
            return delivery.batch
        return self._checked(job, delivery.batch)

    def _checked(self, job: Job, theirs: Batch) -> Batch:
        batch = self._reader[job]
        if not same_data(batch.data, theirs.data):
            self.given_up = True
            self.pause()
            if self._unchecked:
                warn(
                    f"{self._reader.name} has changed in a way that loading ahead cannot see, such as in a file, so up "
                    f"to {self._unchecked} of the batches before batch {job.number + 1} of epoch {job.epoch + 1} may "
                    "have been out of date. It is off from here on. To rule this out, use a plan without prefetch."
                )
        self._unchecked = 0
        return batch
