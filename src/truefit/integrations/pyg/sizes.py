"""How large each graph of a batch is, and which graphs go into a micro-batch together."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from truefit.core import tree
from truefit.core.plan import Plan
from truefit.integrations.pyg import structure as pyg

Counts = NDArray[np.int64]

NODES, EDGES = 0, 1
_NEGLIGIBLE = 16  # times smaller than the largest graph


@dataclass(frozen=True)
class GraphSizes:
    """A row for each graph: its nodes, its edges, and then the length of each of its attributes.

    Attributes:
        real: how many graphs come before any padding.
    """

    counts: Counts
    real: int

    @classmethod
    def of(cls, batches: list[Any]) -> Self:
        """Of PyG batches that stand side by side, as those of pairs of graphs do."""
        graphs = batches[0].num_graphs
        nodes, edges, columns = np.zeros(graphs, np.int64), np.zeros(graphs, np.int64), list[Counts]()
        for batch in batches:
            for store in sorted(batch.stores, key=lambda store: str(pyg.type_of(store))):
                slices = pyg.seams(batch, store).slices
                lengths = [
                    (name, np.diff(starts.cpu().numpy()))
                    for name in sorted(store)
                    for starts in tree.leaves(store[name] if name == "ptr" else slices.get(name))
                    if isinstance(starts, Tensor) and starts.shape == (graphs + 1,)
                ]
                columns += [length for _, length in lengths]
                edges += sum(length for name, length in lengths if name.startswith("edge_index"))
                of_nodes = ("ptr",) if "ptr" in store else ("x", "pos")  # a pair in one Data has x_s and x_t
                nodes += sum(length for name, length in lengths if name.split("_")[0] in of_nodes)
        real = pyg.real_graphs(batches[0])
        return cls(np.stack([nodes, edges, *columns], axis=1), graphs if real is None else real)

    def runs(self, plan: Plan) -> list[slice]:
        """Graphs in their order, as many to a micro-batch as the plan allows. One beyond its limits goes alone."""
        most = (plan.micro_batch or np.inf, plan.micro_nodes or np.inf, plan.micro_edges or np.inf)
        starts, graphs, nodes, edges = [0], 0, 0, 0
        for number, (more_nodes, more_edges) in enumerate(self.counts[:, :2].tolist()):
            graphs, nodes, edges = graphs + 1, nodes + more_nodes, edges + more_edges
            if graphs > 1 and (graphs > most[0] or nodes > most[1] or edges > most[2]):
                starts.append(number)
                graphs, nodes, edges = 1, more_nodes, more_edges
        return list(map(slice, starts, [*starts[1:], len(self.counts)]))

    def for_check(self, starts: list[int], rows: int, plan: Plan) -> list[list[int]]:
        """The runs of real graphs from these starts that are inside the plan's limits on nodes and edges.

        Each has its fullest graph last. The check leaves that one out to see what grows with the rows.
        """
        limits = (plan.micro_nodes or np.inf, plan.micro_edges or np.inf)
        runs = [range(start, start + rows) for start in starts if start + rows <= self.real]
        filled = (self.counts > 0).sum(1).tolist()
        return [sorted(run, key=filled.__getitem__) for run in runs if (self.counts[run, :2].sum(0) <= limits).all()]

    @property
    def uneven(self) -> bool:
        return len(set(self.counts[: self.real, NODES].tolist())) > 1

    @cached_property
    def peaks(self) -> list[int]:
        """What a micro-batch or a check needs beside the totals: the most nodes and edges in a graph, and the least."""
        return [*self.counts[:, :2].max(0).tolist(), int(self.smallest()[:2].sum())]

    def smallest(self) -> Counts:
        """The counts of the graph that `unequal_few` repeats. All that are small beside the largest count alike."""
        return np.maximum(self.counts[self.by_size()[0]], self.counts.max(0) // _NEGLIGIBLE)

    def by_size(self) -> list[int]:
        """The real graphs from the smallest on. Those that lack something which others have, such as edges, go last."""
        counts = self.counts[: self.real or None]
        return np.lexsort((counts[:, EDGES], counts[:, NODES], (counts == 0).sum(1))).tolist()

    def unequal_few(self, rows: int) -> list[int]:
        """A small graph repeated, after a larger one if there is any. However they are cut, one part's largest differs.

        That shows a model that depends on the largest graph in its batch, as one may that pads them all to that size.
        """
        small, *others = self.by_size()
        nodes = self.counts[:, NODES]
        larger = next((graph for graph in others if nodes[graph] > nodes[small]), others[0] if others else small)
        return [larger, *[small] * (rows - 1)]
