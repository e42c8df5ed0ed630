"""PyG's graphs and loaders as a Task's data, with no `collate`."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, default_collate

from truefit.core import tree
from truefit.core.errors import warn
from truefit.integrations.pyg import structure as pyg

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def as_data_set(data: Any, *, shuffle: bool) -> Any:
    """One graph is a data set of one. A list of PyG's batches is batched already."""
    if pyg.is_graph(data):
        return data if pyg.is_joined(data) else [data]
    if isinstance(data, list | tuple) and pyg.is_batch(data[0]):
        return DataLoader(data, batch_size=None, shuffle=shuffle)  # type: ignore[arg-type]
    return data


def only_graph(samples: list[Any]) -> Any:
    """The collate function for a single graph, which needs no copy and stays what its owner made it."""
    return samples[0]


def collate_with_graphs(samples: list[Any]) -> Any:
    """torch's default, with graphs joined as PyG's loader joins them, also inside tuples and mappings."""
    first = samples[0]
    if pyg.is_graph(first):
        return sys.modules["torch_geometric.data"].Batch.from_data_list(samples)
    if not pyg.graphs_in(first):
        return default_collate(samples)
    fields = [dict(tree.children(sample) or ()) for sample in samples]
    return tree.rebuild(first, [(key, collate_with_graphs([field[key] for field in fields])) for key in fields[0]])


def collate_of(loader: DataLoader[Any]) -> Callable[[Any], Any]:
    """PyG's sampling loaders may leave it to their iterator to look up the features of what they have sampled."""
    if getattr(loader, "filter_per_worker", True):
        return loader.collate_fn
    return partial(_sampled_and_filled, loader)


def samples_from_a_graph(loader: DataLoader[Any]) -> bool:
    """Whether its collate function turns numbers into parts of its own graph, and so is of no use for other data."""
    own = getattr(loader.collate_fn, "__self__", loader.collate_fn) is loader
    return own and any(kind.__module__.startswith("torch_geometric.") for kind in type(loader).__mro__)


def warn_if_padding_counts(model: nn.Module, collate: Any) -> None:
    if not getattr(collate, "pads_graphs", False):
        return
    for name, module in model.named_modules():
        if isinstance(module, _BATCH_NORMS) and (module.training or not model.training):
            warn(
                f"BatchNorm in {name!r} takes its statistics from padding too, unless it is given the real nodes "
                "alone, so padding changes what is learned. Use LayerNorm or GraphNorm."
            )
            return


def _sampled_and_filled(loader: Any, indices: Any) -> Any:
    return loader.filter_fn(loader.collate_fn(indices))
