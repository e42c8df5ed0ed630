"""Sums over rows that carry no gradient, such as `mask.sum()`.

Code takes them into Python, where `max(n, 1)` and `if n > 0` cannot be watched. It can be told other values, though:
false ones show what depends on a count, and those of the whole batch make it compute what the whole batch would.
"""

from collections import Counter
from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from truefit.engine.tracing.formula import Reduction, Sum

_SKEW = 1009  # beyond the floors and caps that code puts on a count


class Counts:
    """The counts of one micro-batch. Those in `told` are replaced, and with `skewed` the others are falsified.

    Attributes:
        taken: those taken outside the model, by the place in the code.
        values: the numbers that were read into Python, and that add up over micro-batches.
        read: whether Python has seen any sum, or a comparison of one.
        measured: whether Python has seen how many rows a mask picked.
    """

    def __init__(self, told: Mapping[Hashable, Tensor] | None = None, *, skewed: bool = False) -> None:
        self.taken: dict[Hashable, Reduction] = {}
        self.values: set[float] = set()
        self.read = self.measured = False
        self._told, self._skewed = told or {}, skewed
        self._visits: Counter[Hashable] = Counter()

    def answer(self, result: Tensor, count: float | Tensor | None, place: str | None) -> bool:
        """May change the result. True says that it is now the whole batch's. Inside the model there is no `place`."""
        if place is not None:
            self._visits[place] += 1
            key = (place, self._visits[place], result.shape)
            if key in self._told:
                result.copy_(self._told[key])
                return True
            self.taken[key] = Reduction(result.clone(), count, None, None)
        if self._skewed and count is None and result.numel() == 1 and result.dtype != torch.bool:
            result.add_(_SKEW)
        return False


def add_up(micro_batches: list[Counts]) -> dict[Hashable, Tensor]:
    """The whole batch's value of each count that every micro-batch has taken."""
    totals = {}
    for key, first in micro_batches[0].taken.items():
        if all(key in micro_batch.taken for micro_batch in micro_batches):
            whole = Sum(first)
            for micro_batch in micro_batches:
                whole.add(micro_batch.taken[key])
            totals[key] = whole.finish(whole.total, 1)
    return totals
