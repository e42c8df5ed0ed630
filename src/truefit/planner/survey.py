"""Finding the largest batches in the data, with a bounded look at it."""

import itertools
import time
from collections.abc import Iterator

from truefit.batches.batch import Batch
from truefit.data.source import Source

_MOST_SAMPLES = 4096
_MOST_JOBS = 100_000
_SECONDS = 0.5
_UNIFORM_AFTER = 8


def survey(source: Source, limit: int | None = None) -> Iterator[Batch]:
    """Some batches of the first epoch, or of its first `limit`: the first, the last, and others spread between.

    It cannot see everything. A batch that turns out larger is planned for when it comes.
    """
    deadline, samples, shapes = time.monotonic() + _SECONDS, 0, set()
    for number, batch in enumerate(_spread(source, limit, deadline), 1):
        samples += batch.rows
        shapes.add(tuple(size / batch.rows for size in batch.sizes))
        yield batch
        del batch
        uniform = number >= _UNIFORM_AFTER and len(shapes) == 1 and source.indexed
        if number >= 2 and (uniform or samples >= _MOST_SAMPLES or time.monotonic() > deadline):
            return


def _spread(source: Source, limit: int | None, deadline: float) -> Iterator[Batch]:
    if not source.indexed:
        yield from itertools.islice(source.peek(), limit)
    elif source.batch_size is not None and source.known_length is not None:
        for number in _coarse_to_fine(source.count(0, limit)):
            yield from map(source.load, itertools.islice(source.jobs(0, number), 1))
    else:
        jobs = []
        for job in itertools.islice(source.jobs(0), min(limit or _MOST_JOBS, _MOST_JOBS)):  # a sampler may be endless
            jobs.append(job)
            if time.monotonic() > deadline - _SECONDS / 2:
                break
        yield from (source.load(jobs[number]) for number in _coarse_to_fine(len(jobs)))


def _coarse_to_fine(count: int) -> Iterator[int]:
    yield from sorted({0, count - 1} if count else ())
    stride = 1 << count.bit_length()
    while stride > 1:
        yield from range(stride // 2, count - 1, stride)
        stride //= 2
