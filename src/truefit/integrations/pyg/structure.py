"""PyTorch Geometric's graphs, known without importing it, and every use of its private names."""

import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from truefit.core import tree

_BOOKKEEPING = ("_mapping", "_slice_dict", "_inc_dict")


class Seams(NamedTuple):
    """What PyG noted when it joined the graphs, for each attribute of one store.

    Attributes:
        slices: where each graph's part starts, and where the last ends.
        offsets: what was added to each graph's part, as the nodes before it are to its `edge_index`.
        stated_nodes: each graph's `num_nodes`, if they state it.
    """

    slices: dict[str, Any]
    offsets: dict[str, Any]
    stated_nodes: list[int] | None


def is_loaded() -> bool:
    return "torch_geometric" in sys.modules


def is_graph(value: Any) -> bool:
    """A `Data` or `HeteroData`, or a batch of them. None can exist before PyG has been imported."""
    package = sys.modules.get("torch_geometric.data")
    return package is not None and isinstance(value, package.Data | package.HeteroData)


def is_batch(value: Any) -> bool:
    return is_graph(value) and isinstance(value, sys.modules["torch_geometric.data"].Batch)


def is_joined(value: Any) -> bool:
    """Whether it is a batch that knows where each of its graphs is, as `Batch.from_data_list` makes them."""
    return is_batch(value) and hasattr(value, "_slice_dict")


def is_stacked(value: Any) -> bool:
    """Whether it is a batch of dense graphs of one size, as `DenseDataLoader` makes them."""
    return is_batch(value) and not is_joined(value) and "edge_index" not in value


def graphs_in(value: Any) -> list[Any]:
    return [leaf for leaf in tree.leaves(value) if is_graph(leaf)] if is_loaded() else []


def mapped(function: Callable[[Any], Any], graph: Any) -> Any:
    """A copy of the graph, with the function applied to each attribute."""
    graph = copy.copy(graph)
    for store in graph.stores:
        store.update({name: function(value) for name, value in store.items()})
    return graph


def type_of(store: Any) -> Any:
    """The type of node or edge that a store holds. None for a `Data`, and for what a `HeteroData` has once."""
    return store._key


def seams(batch: Any, store: Any) -> Seams:
    key = type_of(store)
    slices, offsets = (notes if key is None else notes.get(key, {}) for notes in (batch._slice_dict, batch._inc_dict))
    return Seams(slices, offsets, vars(store).get("_num_nodes"))


def note_seams(batch: Any, by_store: list[Seams], graphs: int) -> None:
    """Makes a batch that was cut from another what `from_data_list` would have made of its graphs."""
    batch._slice_dict, batch._inc_dict, batch._num_graphs = {}, {}, graphs
    for store, (slices, offsets, stated_nodes) in zip(batch.stores, by_store, strict=True):
        key = type_of(store)
        batch._slice_dict |= slices if key is None else {key: slices}
        batch._inc_dict |= offsets if key is None else {key: offsets}
        if stated_nodes is not None:
            store._num_nodes, store.num_nodes = stated_nodes, sum(stated_nodes)


def hidden_tensors(store: Any) -> Iterator[str]:
    """The names of attributes that PyG does not list, since they start with an underscore."""
    return (name for name, value in vars(store).items() if name not in _BOOKKEEPING and tree.tensors(value))


def real_graphs(batch: Any) -> int | None:
    """How many graphs come before the padding, in a batch that has been padded to a fixed size."""
    return getattr(batch, "_real_graphs", None)


def note_real_graphs(batch: Any, count: int) -> None:
    batch._real_graphs = count
