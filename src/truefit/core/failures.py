"""Telling kinds of failure apart in the exceptions that torch raises."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|std::bad_alloc|Invalid buffer size"
    r"|CU[A-Z]+_(STATUS_)?ALLOC_FAILED|CUDNN_STATUS_\w+_ALLOCATION_FAILED",
    re.IGNORECASE,
)
_SHAPE = re.compile(
    r"shape|\bsizes?\b|batch_size|dimension|out of (range|bounds)|more than 1 value|indices in 'edge", re.IGNORECASE
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))


@contextmanager
def unless_out_of_memory() -> Iterator[None]:
    """For what is left out if it does not fit."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise


def is_about_shapes(error: BaseException) -> bool:
    """Whether code may have failed only because it got fewer rows than it was written for."""
    return type(error) in (RuntimeError, ValueError, IndexError) and bool(_SHAPE.search(str(error)))
