"""What torch functions do to the rows of a batch of graphs. A row is a graph, with all its nodes and edges."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from truefit.core import tree
from truefit.engine.tracing import rows as rules
from truefit.engine.tracing.rows import Layout, Rows

_SCATTERS = ("scatter", "scatter_add", "scatter_reduce", "index_add", "index_reduce")
_LAYERS = ("torch_geometric.nn.", "torch_geometric.utils.")


def marks(graph: Any) -> Iterator[tuple[Tensor, Rows]]:
    """Nodes and edges run along the first dimension, except in an index. How many there are depends on the data."""
    for store in graph.stores:
        for name, value in store.items():
            for tensor in tree.tensors(value):
                if tensor.ndim:
                    first = tensor.ndim == 1 or not graph.__cat_dim__(name, tensor, store)
                    yield tensor, Rows(Layout.FIRST if first else Layout.UNKNOWN, picked=True)


def stated_sizes(graph: Any) -> Iterator[int]:
    """Those that code can read with no tensor."""
    return (store["num_nodes"] for store in graph.stores if isinstance(store.get("num_nodes"), int))


def sizes_shown_by(tensor: Tensor, mark: Any) -> tuple[int, ...]:
    """Those that add up over micro-batches. An index has its edges last, after a 2 that does not."""
    is_index = mark.layout is Layout.UNKNOWN and not tensor.is_floating_point()
    return (*(tensor.shape[-1:] if is_index else tensor.shape[:1]), tensor.numel())


def passes_messages(name: str, args: tuple[Any, ...], sources: list[tuple[Tensor, Rows]]) -> bool:
    """Whether the function gathers or scatters along the first dimension by an index that comes from the graphs."""
    if name == "getitem":
        return any(args[1] is tensor and tensor.ndim == 1 for tensor, _ in sources)
    if len(args) < 3 or not (name in _SCATTERS or name == "index_select") or not isinstance(dim := args[1], int):
        return False
    return dim % max(args[0].ndim, 1) == 0 and any(args[2] is tensor for tensor, _ in sources)


def stretches_one_row(name: str, is_loss: bool, sources: list[tuple[Tensor, Rows]]) -> bool:
    """Whether one row is broadcast over another number of them.

    Pooling with no `size` stops at the last graph that has something to pool. A micro-batch's last may not.
    """
    if not (is_loss or rules.is_elementwise(name)):
        return False
    lengths: dict[int, set[int]] = {}
    for tensor, mark in sources:
        if mark.layout is Layout.FIRST and tensor.ndim:
            lengths.setdefault(tensor.ndim, set()).add(len(tensor))
    return any(1 in found and len(found) > 1 for found in lengths.values())


def called_by_a_layer() -> bool:
    """Whether PyG's layers made the call that is being watched. They read sizes all the time, for shapes alone."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("truefit.", "torch.")):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith(_LAYERS)
