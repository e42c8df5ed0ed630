"""Padding a batch of graphs to a fixed size."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from truefit.core import tree
from truefit.core.arguments import flag
from truefit.core.errors import ConfigError, DataError
from truefit.graphs.options import FixedSizeOptions
from truefit.graphs.sizes import Part, sizes_of
from truefit.integrations.pyg import structure as pyg

Sizes = dict[Part, int]

_LEVELS = ("nodes", "edges", "graphs")


class FixedSizeCollater:
    """A collate function that appends padding graphs, so that every batch has the shapes of `fixed_size_options`.

    They share the spare nodes and edges evenly, are filled with 0, and have no edge to a real node. A Task's `loss`
    and `metrics` leave them out. A `step` does that itself, with the masks.

    Args:
        add_masks_to_batch: adds `graphs_mask`, `nodes_mask` and `edges_mask`, which are True where real.
        follow_batch: as for PyG's `DataLoader`.
        exclude_keys: as for PyG's `DataLoader`.
        levels: attribute → "nodes", "edges" or "graphs", for one whose length may not tell what it has a value for.
    """

    pads_graphs = True

    def __init__(
        self,
        fixed_size_options: FixedSizeOptions,
        add_masks_to_batch: bool = False,
        *,
        follow_batch: Sequence[str] = (),
        exclude_keys: Sequence[str] = (),
        levels: Mapping[str, str] | None = None,
    ) -> None:
        _batch_class()
        if not isinstance(fixed_size_options, FixedSizeOptions):
            raise ConfigError(f"FixedSizeCollater takes FixedSizeOptions, not {type(fixed_size_options).__name__}.")
        self._options, self._masks = fixed_size_options, flag("add_masks_to_batch", add_masks_to_batch)
        self._follow, self._exclude, self._levels = list(follow_batch or ()), list(exclude_keys or ()), levels or {}
        for name, level in self._levels.items():
            if level not in _LEVELS:
                raise ConfigError(f'levels[{name!r}] must be "nodes", "edges" or "graphs", not {level!r}.')

    def __call__(self, graphs: Sequence[Any]) -> Any:
        return self._joined(graphs, must_fit=True)

    def for_validation(self, graphs: Sequence[Any]) -> Any:
        """For graphs that no sampler has packed. Validation is not compiled, so what does not fit stays unpadded."""
        return self._joined(graphs, must_fit=False)

    def _joined(self, graphs: Sequence[Any], *, must_fit: bool) -> Any:
        if not len(graphs):
            raise DataError("FixedSizeCollater was given no graph.")
        sizes = [sizes_of(graph, f"Sample {number} of the batch") for number, graph in enumerate(graphs)]
        for number, size in enumerate(sizes):
            if different := size.keys() ^ sizes[0].keys():
                raise DataError(f"Only one of samples 0 and {number} has {different.pop()}. Give all the same types.")
        try:
            shares = self._shares(sizes)
        except DataError:
            if must_fit:
                raise
            shares = []
        parts = self._parts_of_attributes(graphs, sizes)
        everything = [
            self._marked(copy.copy(graph), size, real=True) for graph, size in zip(graphs, sizes, strict=True)
        ]
        everything += [self._marked(_padding(graphs[0], parts, share), share, real=False) for share in shares]
        batch = _batch_class().from_data_list(everything, self._follow, self._exclude)
        pyg.note_real_graphs(batch, len(graphs))
        return batch

    def _shares(self, sizes: list[Sizes]) -> list[Sizes]:
        """The size of each padding graph. The last get what does not divide: pooling counts graphs up to a node."""
        count = self._options.num_graphs - len(sizes)
        if count < 0:
            raise DataError(
                f"The batch has {len(sizes)} graphs, and num_graphs={self._options.num_graphs} includes one for "
                f"padding. Use a batch size of {self._options.num_graphs - 1}, or raise num_graphs."
            )
        totals = Counter[Part]()
        for size in sizes:
            totals.update(size)
        spare = {part: self._options.size_of(part) - total for part, total in totals.items()}
        for part, free in spare.items():
            if free < 0:
                raise DataError(
                    f"The batch has {totals[part]} {part}, and room for {totals[part] + free}. Raise num_{part.kind}, "
                    "or form the batches with a StreamPackingSampler."
                )
            if free and not count:
                raise DataError(
                    f"The batch has all {len(sizes)} graphs of num_graphs, so none is left to take its {free} spare "
                    f"{part}. Use a batch size of {len(sizes) - 1}, or raise num_graphs."
                )
        shares: list[Sizes] = [{} for _ in range(count)]
        for part, free in spare.items():
            ends = [Part("nodes", part.type and part.type[end]) for end in (0, -1)] if part.kind == "edges" else []
            takers = min([count, *(spare[end] for end in ends)])  # an edge needs a node at either end
            if free and not takers:
                raise DataError(f"The batch has no spare node for its {free} spare {part} to end at. Raise num_nodes.")
            for place, share in enumerate(reversed(shares)):
                share[part] = free // takers + (place < free % takers) if place < takers else 0
        return shares

    def _parts_of_attributes(self, graphs: Sequence[Any], sizes: list[Sizes]) -> dict[tuple[Any, str], Part | None]:
        """For each attribute of each store, what it has one value for. None is the graph."""
        parts: dict[tuple[Any, str], Part | None] = {}
        for store in graphs[0].stores:
            key = pyg.type_of(store)
            for name in set(store).difference(self._exclude):
                values = [(graph if key is None else graph[key])[name] for graph in graphs]
                parts[key, name] = self._part_of(name, values, graphs[0], store, sizes)
        return parts

    def _part_of(self, name: str, values: list[Any], graph: Any, store: Any, sizes: list[Sizes]) -> Part | None:
        first, key = values[0], pyg.type_of(store)
        if not isinstance(first, Tensor) and not tree.tensors(first):
            return None
        fits: dict[str, Part | None] = {}
        if isinstance(first, Tensor) and first.layout == torch.strided:
            dim = graph.__cat_dim__(name, first, store)
            if dim is None or not first.ndim:
                return None
            lengths = [value.shape[dim] for value in values]
            for part in (Part("nodes", key), Part("edges", key)):
                if lengths == [size.get(part) for size in sizes]:
                    fits[part.kind] = part
            if len(set(lengths)) == 1:
                fits["graphs"] = None
            named = "edges" if "edge" in name else "nodes" if "node" in name or name in ("x", "pos") else None
            guesses = (named, "graphs" if lengths[0] == 1 and key is None else None, *_LEVELS)
            for level in (self._levels[name],) if name in self._levels else guesses:
                if level in fits:
                    return fits[level]
        raise DataError(
            f"{name!r} cannot be padded: it is no dense tensor with a value for each of the "
            f"{self._levels.get(name, 'nodes, edges or graphs')}. Make it one, or name it in exclude_keys."
        )

    def _marked(self, graph: Any, size: Sizes, *, real: bool) -> Any:
        for part, count in size.items():
            store = graph if part.type is None else graph[part.type]
            if part.kind == "nodes" and ("num_nodes" in store or not ("x" in store or "pos" in store)):
                store.num_nodes = count
            if self._masks:
                store[f"{part.kind}_mask"] = torch.full((count,), real)
        if self._masks:
            graph.graphs_mask = torch.tensor([real])
        return graph


def _padding(model: Any, parts: dict[tuple[Any, str], Part | None], size: Sizes) -> Any:
    """A graph of zeros with the attributes of `model`. Its edges are loops at its first node."""
    graph = copy.copy(model)
    for store in graph.stores:
        key = pyg.type_of(store)
        for name, value in list(store.items()):
            if (key, name) not in parts:
                del store[name]
            elif isinstance(value, Tensor):
                shape = list(value.shape)
                if (part := parts[key, name]) is not None:
                    shape[graph.__cat_dim__(name, value, store)] = size[part]
                store[name] = torch.zeros(shape, dtype=value.dtype, device=value.device)
            elif isinstance(value, int | float | str):
                store[name] = type(value)()
    return graph


def _batch_class() -> Any:
    try:
        return import_module("torch_geometric.data").Batch
    except ImportError:
        raise ConfigError('PyTorch Geometric is not installed. Run: pip install "truefit[graph]"') from None
