"""The nodes and edges of a graph by their type, and limits on them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from truefit.core.arguments import whole_number
from truefit.core.errors import ConfigError, DataError
from truefit.integrations.pyg import structure as pyg

# One number for every type of node or edge, or a number for each.
Limit = int | Mapping[Any, int]


class Part(NamedTuple):
    """The "nodes" or the "edges" of one type. A `Data` has one type, None."""

    kind: str
    type: Any

    def __str__(self) -> str:
        return self.kind if self.type is None else f"{self.kind} of type {self.type!r}"


def sizes_of(graph: Any, name: str) -> dict[Part, int]:
    """`name` says which graph it is, in an error."""
    if not pyg.is_graph(graph):
        raise DataError(f"{name} is a {type(graph).__name__}. Fixed-size batches take PyG's Data or HeteroData.")
    sizes = {Part("nodes", pyg.type_of(store)): store.num_nodes for store in graph.node_stores}
    for part, size in sizes.items():
        if size is None:
            raise DataError(f"{name} does not show how many {part} it has. Set its num_nodes.")
    return sizes | {Part("edges", pyg.type_of(store)): store.num_edges for store in graph.edge_stores}


def checked_limit(name: str, limit: Any, *, least: int) -> Limit:
    if isinstance(limit, Mapping):
        return {key: whole_number(f"{name}[{key!r}]", value, least=least) for key, value in limit.items()}
    return whole_number(name, limit, least=least)


def limit_for(part: Part, limit: Limit, name: str) -> int:
    if not isinstance(limit, Mapping):
        return limit
    if part.type not in limit:
        raise ConfigError(f"{name} has no entry for the graphs' {part}. Add one, or give one number for every type.")
    return limit[part.type]
