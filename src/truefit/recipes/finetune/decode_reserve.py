"""A reserve in a CPU's budget for decoding large pictures, which takes memory that no plan can see."""

import mmap
from pathlib import Path

import numpy as np
from PIL import Image

from truefit.core.arguments import format_bytes
from truefit.core.devices import resolve_device
from truefit.core.errors import BudgetError
from truefit.core.randomness import CPU
from truefit.memory import gauge, heap
from truefit.recipes.finetune.picture_data import PictureData
from truefit.recipes.finetune.pictures import memory_to_decode, open_picture
from truefit.recipes.finetune.settings import Settings
from truefit.recipes.finetune.wording import say

_WITHIN_THE_MARGIN = 20_000_000  # of a plan


class DecodeReserve:
    """Holds the memory that the largest picture takes, and lets go of it only while a large one is opened.

    The planner so counts it as the process's own, in each plan and in the smallest budget that it names.
    """

    def __init__(self, data: PictureData, settings: Settings) -> None:
        self._side, size, budget = data.side, data.decode_memory, settings.memory
        self._held: mmap.mmap | None = None
        if budget is None or size <= _WITHIN_THE_MARGIN or resolve_device(settings.device).type != "cpu":
            return
        if (needed := gauge.used(CPU) + size) > budget:
            raise BudgetError(
                f"Opening the largest picture takes {format_bytes(size)}, and so {format_bytes(needed)} before any "
                f"training. Raise --memory from {format_bytes(budget)}, or make the large pictures smaller."
            )
        say(f"{format_bytes(size)} of --memory are kept for opening the largest picture.")
        self._held = _resident(size)

    def open(self, path: Path) -> Image.Image:
        if self._held is None or memory_to_decode(path, self._side) <= _WITHIN_THE_MARGIN:
            return open_picture(path, self._side)
        size = len(self._held)
        self._held.close()
        try:
            return open_picture(path, self._side)
        finally:
            heap.release(CPU)
            self._held = _resident(size)


def _resident(size: int) -> mmap.mmap:
    """A mapping of its own goes back to the system when it is closed, whatever the heap does."""
    pages = mmap.mmap(-1, size)
    np.frombuffer(pages, np.uint8)[:: mmap.PAGESIZE] = 1
    return pages
