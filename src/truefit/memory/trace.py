"""The record of one pass through a model, and its extension to other numbers of rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Positions = NDArray[np.int64]
Amounts = NDArray[np.float64]

GROWING = ("size", "flops", "traffic", "output", "drawn", "offloaded")


@dataclass(frozen=True)
class Trace:
    """Time is counted in operators.

    Attributes:
        born: for each allocation, the operator that made it.
        freed: the first operator that ran without it.
        size: its bytes.
        flops: for each operator, the arithmetic in its matrix products.
        traffic: the bytes that it read and wrote.
        gradients: the bytes of the parameters' gradients that were complete before it, and last, at the end.
        output: the bytes in the model's output, as an array of one.
        drawn: the bytes in which its noise would wait, and those of the largest draw that cannot be made in parts.
        offloaded: the bytes of the activations that were offloaded, as an array of one.
        loss_span: the operators from the model's output to its gradient.
    """

    born: Positions
    freed: Positions
    size: Amounts
    flops: Amounts
    traffic: Amounts
    gradients: Amounts
    output: Amounts
    drawn: Amounts
    offloaded: Amounts
    loss_span: tuple[int, int]

    def live(self, below: float = np.inf) -> Amounts:
        """The bytes alive during each operator and at the end, in allocations smaller than `below`."""
        size, length = np.where(self.size < below, self.size, 0), len(self.flops) + 2
        change = np.bincount(self.born, size, length) - np.bincount(self.freed, size, length)
        return np.cumsum(change, dtype=np.float64)[:-1]

    def peak(self) -> float:
        return float(self.live().max())

    def same_operators(self, other: "Trace") -> bool:
        return len(self.flops) == len(other.flops) and np.array_equal(self.born, other.born)

    def scaled(self, factor: float) -> "Trace":
        return replace(self, **{name: getattr(self, name) * factor for name in GROWING})


def extend(traces: Mapping[int, Trace], rows: int) -> Trace:
    """The trace for any number of rows, from those for a few.

    Each allocation is followed by itself: the peak of a few rows is often in another place than that of many.
    """
    if rows in traces:
        return traces[rows]
    most = max(traces)
    alike = [count for count in sorted(traces) if traces[count].same_operators(traces[most])][-3:]
    if len(alike) == 1:
        # The code takes another path for each size. Proportion overstates what does not grow, which is safe.
        return traces[most].scaled(rows / most)
    fitted: dict[str, Any] = {name: _fit(alike, [getattr(traces[n], name) for n in alike], rows) for name in GROWING}
    return replace(traces[most], **fitted)


def _fit(counts: list[int], amounts: list[Amounts], rows: int) -> Amounts:
    slope = np.maximum((amounts[-1] - amounts[0]) / (counts[-1] - counts[0]), 0)
    line = amounts[-1] + slope * (rows - counts[-1])
    if len(counts) == 3:
        # Rows paired with rows grow with the square. A slight bend is a rounded size, which must not be magnified.
        bend = amounts[0] + slope * (counts[1] - counts[0]) - amounts[1]
        curve = bend / ((counts[1] - counts[0]) * (counts[2] - counts[1])) * (rows - counts[0]) * (rows - counts[2])
        line += np.where(bend > 0.02 * amounts[2], curve, 0)
    return np.maximum(line, 0)
