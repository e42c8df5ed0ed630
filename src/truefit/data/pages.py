"""The memory that a fork stops sharing with its parent although neither changes any data."""

import gc
import itertools
import mmap
from collections.abc import Iterable
from typing import Any

import numpy as np


def copied_bytes(read: Iterable[Any]) -> int:
    """Reading an object writes its reference count, and a full collection writes to each object that it tracks."""
    return page_bytes(itertools.chain(read, gc.get_objects()))


def page_bytes(objects: Iterable[Any]) -> int:
    """The size of the pages on which the objects start. A write copies a whole page, but no more of an object."""
    return len(np.unique(np.fromiter(map(id, objects), np.uint64) // mmap.PAGESIZE)) * mmap.PAGESIZE
