"""The one size of every batch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from truefit.core.arguments import whole_number
from truefit.core.errors import DataError
from truefit.graphs.sizes import Limit, Part, checked_limit, limit_for, sizes_of

_GRAPHS = "num_graphs, of which one is padding,"


@dataclass(frozen=True, init=False)
class FixedSizeOptions:
    """The nodes, edges and graphs in each batch, padding included.

    For `HeteroData`, one number holds for each type of node or edge, and a mapping gives each type its own.

    Attributes:
        num_edges: by default as many as there are pairs of different nodes, n(n-1).
        num_graphs: at least 2, since one graph is padding.
    """

    num_nodes: Limit
    num_edges: Limit
    num_graphs: int

    def __init__(self, num_nodes: Limit, num_edges: Limit | None = None, num_graphs: int = 2) -> None:
        nodes = checked_limit("num_nodes", num_nodes, least=1)
        total = sum(nodes.values()) if isinstance(nodes, Mapping) else nodes
        edges = total * (total - 1) if num_edges is None else checked_limit("num_edges", num_edges, least=0)
        vars(self).update(num_nodes=nodes, num_edges=edges, num_graphs=whole_number(_GRAPHS, num_graphs, least=2))

    @classmethod
    def from_dataset(cls, dataset: Iterable[Any], batch_size: int) -> Self:
        """Room for any `batch_size - 1` of the graphs, and a padding graph of at least one node and one edge."""
        real = whole_number("batch_size, of which one graph is padding,", batch_size, least=2) - 1
        largest: dict[Part, int] = {}
        for number, graph in enumerate(dataset):
            for part, size in sizes_of(graph, f"Graph {number} of the data set").items():
                largest[part] = max(size, largest.get(part, 0))
        if not largest:
            raise DataError("The data set is empty, so there is no largest graph to size the batches by.")
        nodes, edges = (
            {part.type: size * real + 1 for part, size in largest.items() if part.kind == kind}
            for kind in ("nodes", "edges")
        )
        return cls(nodes.get(None, nodes), edges.get(None, edges), batch_size)

    def size_of(self, part: Part) -> int:
        return limit_for(part, self.num_nodes if part.kind == "nodes" else self.num_edges, f"num_{part.kind}")
