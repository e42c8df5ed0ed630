"""What a `loss` or a metric compares when the batch is a graph: the model's output, and `.y`."""

from typing import Any

from torch import Tensor

from truefit.core import tree
from truefit.core.errors import DataError
from truefit.integrations.pyg import structure as pyg

_USE_STEP = "Give the Task step=lambda model, batch: ... instead"


def target_of(graph: Any) -> Any:
    """Its `.y`, without the padding of a fixed-size batch, or the neighbours that were sampled around seed nodes."""
    store = _labelled_store(graph)
    counted = _counted(graph, store)
    return store.y if counted is None else store.y[:counted]


def scored(output: Any, graph: Any) -> Any:
    """The part of the model's output that `target_of` has labels for. What is no graph leaves it as it is."""
    if not pyg.is_graph(graph) or (counted := _counted(graph, store := _labelled_store(graph))) is None:
        return output
    return tree.map_tensors(lambda part: part[:counted] if part.shape[:1] == store.y.shape[:1] else part, output)


def refuse_hidden_labels(graph: Any) -> None:
    """A `loss` gets all of `.y`. Where a mask holds some of it back, training on it would go unnoticed."""
    store = _labelled_store(graph)
    if "train_mask" in store and not _is_sampled(store):
        raise DataError(
            "loss would train on every label in .y, and this graph has a train_mask. "
            f"{_USE_STEP}, and take model(batch)[batch.train_mask] there."
        )
    if any("input_id" in edges and not _is_sampled(edges) for edges in graph.edge_stores):
        raise DataError(f"loss takes .y, and this batch was sampled around edges. {_USE_STEP}, with its edge_label.")


def _labelled_store(graph: Any) -> Any:
    stores = [store for store in graph.stores if "y" in store]
    stores = [store for store in stores if _is_sampled(store)] or stores
    if len(stores) == 1 or (stores and pyg.type_of(stores[0]) is None):
        return stores[0]
    found = f"one for each of {', '.join(repr(pyg.type_of(store)) for store in stores)}" if stores else "none"
    raise DataError(
        f"loss and metrics take a graph's .y as their target, and this one has {found}. Set it on each graph. "
        "A step=lambda model, batch: ... can compute any loss without it."
    )


def _is_sampled(store: Any) -> bool:
    return "input_id" in store and "batch_size" in store


def _counted(graph: Any, store: Any) -> int | None:
    """How many labels count, if not all do. They come first."""
    if not isinstance(store.y, Tensor):
        return None
    if (real := pyg.real_graphs(graph)) is not None:
        return int(pyg.seams(graph, store).slices["y"][real])
    return store["batch_size"] if _is_sampled(store) else None
