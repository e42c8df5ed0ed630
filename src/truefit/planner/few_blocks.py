"""A probe that runs four of each series of repeated blocks, and works out what the others take."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from truefit.core.torch_private import function_modes_off
from truefit.engine.repeated_blocks import RepeatedBlocks, Series, has_stock_hooks
from truefit.memory.repeats import RUNS, Repeat, with_repeats
from truefit.memory.trace import Trace

_FEWEST = 2 * RUNS


def worth_skipping(model: nn.Module) -> RepeatedBlocks | None:
    """A hook of the user's may keep something of each block, so those all run."""
    blocks = RepeatedBlocks(model, RUNS, has_stock_hooks)
    return blocks if len(blocks) >= _FEWEST else None


class FewBlocks:
    """For one pass. `now` reads counters, at the start of each block's forward pass and of its backward pass."""

    def __init__(self, blocks: RepeatedBlocks | None, now: Callable[[], tuple[Any, ...]] = tuple) -> None:
        self._blocks, self._now = blocks, now
        self._readings: dict[Series, tuple[list[tuple[Any, ...]], ...]] = defaultdict(lambda: ([], []))

    def skipped(self) -> AbstractContextManager[None]:
        return nullcontext() if self._blocks is None else self._blocks.skipped(self._note)

    def left_out(self) -> float:
        """How much further the first counter would have gone with all blocks."""
        return sum(
            series.skipped * (readings[-1][0] - readings[0][0]) / (len(readings) - 1)
            for series, both in self._readings.items()
            for readings in both
            if len(readings) > 1
        )

    def of_all(self, trace: Trace) -> Trace | None:
        """None if it cannot be told. The counters are those of operators, bytes of noise, and offloaded bytes."""
        repeats = []
        for series, (forwards, backwards) in self._readings.items():
            if series.skipped:
                starts, drawn, offloaded = zip(*forwards, strict=True)
                each = drawn[1] - drawn[0], offloaded[2] - offloaded[1]
                repeats.append(Repeat(series.skipped, starts, tuple(reading[0] for reading in backwards), *each))
        return with_repeats(trace, repeats)

    def _note(self, series: Series, hidden: Tensor) -> None:
        if series.forms:
            (forwards, backwards), now = self._readings[series], self._now
            forwards.append(now())
            with function_modes_off():
                if hidden.requires_grad:
                    hidden.register_hook(lambda _: backwards.append(now()))
