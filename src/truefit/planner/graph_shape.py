"""What batches of graphs ask of memory: their nodes and edges, whichever graphs those belong to."""

import math
from dataclasses import replace

import numpy as np

from truefit.batches.batch import Batch
from truefit.core.plan import Plan
from truefit.core.randomness import CPU
from truefit.integrations.pyg.sizes import EDGES, NODES, GraphSizes
from truefit.memory.graph_trace import Load


class GraphShape:
    """The most that any number of graphs from one batch have together, over all the batches that it has absorbed.

    Attributes:
        small: batches of one, two and three small graphs, for probes.
        large: a batch with the graph that has the most nodes, and one with the graph that has the most edges.
    """

    def __init__(self, batch: Batch, sizes: GraphSizes) -> None:
        counts = sizes.counts
        self._typical = sizes
        self._top = np.sort(counts, axis=0)[::-1].cumsum(0, dtype=np.float64)
        self._least = sizes.smallest()
        # The most of each column, and last of graphs, that comes with one node and with one edge.
        columns = np.column_stack([counts, np.ones(len(counts))])
        with np.errstate(divide="ignore", invalid="ignore"):
            self._per = np.stack([np.fmax.reduce(columns / counts[:, [k]], initial=0) for k in (NODES, EDGES)])
        self._padded = batch if sizes.real < batch.rows else None
        if batch.rows == 1:
            self.small, self.large = list[Batch](), [batch, batch]
            return
        order = sizes.by_size()
        small, middle = order[0], order[len(order) // 2]
        if counts[middle, NODES] == counts[small, NODES]:
            middle = sizes.unequal_few(2)[0]
        self.small = [_copied(batch, picks) for picks in ([small], [small, middle], [small, small, middle])]
        most = [int(counts[:, kind].argmax()) for kind in (NODES, EDGES)]
        pairs = {graph: _copied(batch, [small, graph]) for graph in most}
        self.small, self.large = self.small[: batch.rows], [pairs[graph] for graph in most]

    @property
    def probes(self) -> list[Batch]:
        return list({id(batch): batch for batch in (*self.small, *self.large)}.values())

    @property
    def held(self) -> int:
        return sum(sum(batch.sizes) for batch in (*self.probes, *filter(None, [self._padded])))

    def stand_in(self, graphs: int) -> Batch:
        """For code that is written for one size of batch."""
        return self._padded or self.probes[-1].take([-1] * graphs)

    def is_like(self, other: "GraphShape") -> bool:
        return self._top.shape[1] == other._top.shape[1]

    def absorb(self, other: "GraphShape") -> bool:
        """True says that the probes have changed."""
        before = [id(probe) for probe in self.probes]
        self.small = max(self.small, other.small, key=len)
        self.large = [(other if other._top[0, k] > self._top[0, k] else self).large[k] for k in (NODES, EDGES)]
        self._typical = max(self._typical, other._typical, key=lambda sizes: sizes.counts[:, :2].sum())
        rows = np.arange(max(len(self._top), len(other._top)))
        self._top = np.maximum(*(top[np.minimum(rows, len(top) - 1)] for top in (self._top, other._top)))
        self._least, self._per = np.maximum(self._least, other._least), np.maximum(self._per, other._per)
        return before != [id(probe) for probe in self.probes]

    def most(self, graphs: int, plan: Plan | None = None) -> Load:
        """The largest micro-batch of so many graphs, inside the plan's limits on nodes and edges."""
        graphs = min(graphs, len(self._top))
        bounds = np.append(self._top[graphs - 1], graphs)
        for kind, limit in enumerate((plan.micro_nodes, plan.micro_edges) if plan else ()):
            if limit is not None:
                bounds = np.minimum(bounds, self._per[kind] * max(limit, self._top[0, kind]))
        return Load(math.ceil(bounds[-1]), self._top[0, NODES], bounds[:-1])

    def checked(self, graphs: int, plan: Plan) -> Load:
        """What the Engine's check runs: a run of graphs that the plan allows, or small ones and a larger one."""
        run = self.most(graphs, plan)
        return Load(graphs, run.most_nodes, np.maximum(run.totals, self._top[0] + (graphs - 1) * self._least))

    def usual(self, plan: Plan) -> tuple[int, Load]:
        """How many micro-batches the plan makes of a batch, and their mean."""
        runs = self._typical.runs(plan)
        whole, most_nodes = Load.of(self._typical), [self._typical.counts[run, NODES].max() for run in runs]
        return len(runs), Load(whole.graphs / len(runs), float(np.mean(most_nodes)), whole.totals / len(runs))

    def limits(self, graphs: int) -> list[tuple[int, int]]:
        """Nodes and edges for so many graphs: room for the largest of them, or for their share of a batch.

        Micro-batches that keep such limits fit however later epochs deal the graphs out.
        """
        largest = self._top[min(graphs, len(self._top)) - 1, :2]
        share = np.clip(self._top[-1, :2] * graphs / len(self._top), self._top[0, :2], largest)
        return list(dict.fromkeys((max(math.ceil(n), 1), max(math.ceil(e), 1)) for n, e in (largest, share)))


def _copied(batch: Batch, picks: list[int]) -> Batch:
    """A view would keep the whole batch alive."""
    micro_batch = batch.take(sorted(picks))
    return replace(micro_batch, data=micro_batch.on(CPU))
