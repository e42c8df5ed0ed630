"""The trace of a batch of graphs, from the traces of a few small ones.

An allocation has a row for each node, or each edge, or each graph, or is padded to the largest graph. Probes of
unequal graphs show which, and it is then extended by that count alone.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from truefit.integrations.pyg.sizes import EDGES, NODES, GraphSizes
from truefit.memory.trace import GROWING, Amounts, Trace

_EXACT, _ABOUT_AS_GOOD = 1e-9, 0.02
_BASIC = 3  # the first counts: one, nodes and edges
_PADDED = 4  # the last


class Load(NamedTuple):
    """What goes through the model at once. `totals` are sums of the columns of a GraphSizes."""

    graphs: float
    most_nodes: float
    totals: Amounts

    @classmethod
    def of(cls, sizes: GraphSizes) -> "Load":
        return cls(len(sizes.counts), sizes.counts[:, NODES].max(), sizes.counts.sum(0, dtype=np.float64))

    def reaches(self, other: "Load") -> bool:
        as_many = self.graphs >= other.graphs and self.most_nodes >= other.most_nodes
        return bool(as_many and (self.totals[:2] >= other.totals[:2]).all())

    def counts(self) -> Amounts:
        """What an allocation may be in proportion to."""
        nodes, edges, dense = self.totals[NODES], self.totals[EDGES], self.graphs * self.most_nodes
        linear = (1, nodes, edges, nodes + edges, self.graphs, self.graphs + 1, *self.totals[2:])
        return np.array([*linear, dense, dense + 1, dense * self.most_nodes, nodes * nodes], dtype=np.float64)


class GraphTraces:
    """The traces of some probes, and the loads that are known not to fit."""

    def __init__(self) -> None:
        self.probes: list[tuple[Load, Trace]] = []
        self.too_large: list[Load] = []

    def add(self, load: Load, trace: Trace) -> None:
        self.probes.append((load, trace))
        vars(self).pop("_fitted", None)

    @property
    def conclusive(self) -> bool:
        return bool(self.probes) and not self.too_large

    def of(self, load: Load) -> Trace | None:
        if not self.probes or any(map(load.reaches, self.too_large)):
            return None
        largest, rates = self._fitted
        counts = load.counts()[:, None]
        amounts: dict[str, Any] = {name: (rate * counts).max(0) for name, rate in rates.items()}
        return replace(largest, **amounts)

    @cached_property
    def _fitted(self) -> tuple[Trace, dict[str, Amounts]]:
        largest = max((trace for _, trace in self.probes), key=Trace.peak)
        alike = [(load, trace) for load, trace in self.probes if trace.same_operators(largest)]
        counts = np.stack([load.counts() for load, _ in alike])
        return largest, {name: _rates(counts, np.stack([getattr(t, name) for _, t in alike])) for name in GROWING}


def _rates(counts: Amounts, amounts: Amounts) -> Amounts:
    """For each count and allocation, the amount for one of that count, or 0 if the allocation does not follow it.

    Where the probes cannot tell two counts apart, both stay, and the larger result is taken.
    """
    rates = amounts.sum(0) / np.maximum(counts.sum(0), 1)[:, None]
    errors = np.abs(np.log((counts[:, :, None] * rates + 1) / (amounts[:, None, :] + 1))).max(0)
    unseen = np.ptp(counts, axis=0) == 0
    unseen[:_BASIC] = False
    errors[unseen] = np.inf
    # Padding and squares extend to far more, so they need clear evidence.
    linear = errors[:-_PADDED].min(0)
    errors[-_PADDED:] = np.where(errors[-_PADDED:] < linear / 2 - _EXACT, errors[-_PADDED:], np.inf)
    least = errors.min(0)
    follows: NDArray[np.bool_] = errors <= least + np.where(least > _EXACT, _ABOUT_AS_GOOD, _EXACT)
    follows[1:_BASIC] |= least > _ABOUT_AS_GOOD  # its size depends on values, as after a mask
    return rates * follows
