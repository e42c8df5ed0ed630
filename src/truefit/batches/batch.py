"""The batch of one update, and how rows are cut from it."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Number
from statistics import multimode
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truefit.batches.uploads import upload
from truefit.core import tree
from truefit.core.errors import Unsplittable
from truefit.core.plan import Plan
from truefit.integrations.pyg import structure as pyg
from truefit.integrations.pyg.cutting import cut_graphs
from truefit.integrations.pyg.sizes import GraphSizes

_ARRAYS = (Tensor, np.ndarray)
_SHARED = (Number, str, bytes, type(None), np.generic, torch.dtype, torch.device)


@dataclass(frozen=True)
class Batch:
    """What `collate` returned, and how many samples it was given, if that is known."""

    data: Any
    samples: int | None = None
    # Where a micro-batch has lists of rows. Its length cannot tell: three rows may share a tuple such as (28, 28, 1).
    lists: frozenset[str] | None = None
    is_borrowed: bool = False  # cut from a BorrowedBatch

    @cached_property
    def rows(self) -> int:
        """The length of the batch; a graph is one row. It differs from `samples` if `collate` drops or adds some."""
        if self.lists is not None and self.samples is not None:
            return self.samples
        first = self.data[0] if type(self.data) in (list, tuple) and self.data else None
        if type(first) is Tensor and first.shape[:1] == (self.samples,):  # the usual case, in the path of every update
            return len(first)
        lengths = [len(array) for array in _arrays(self.data)]
        if self.samples is not None and (self.samples in lengths or _has_list(self.data, self.samples, "batch")):
            return self.samples
        graphs = [batch.num_graphs for batch in pyg.graphs_in(self.data) if pyg.is_joined(batch)]
        return next(iter([*graphs, *multimode(n for n in lengths if n > 1), *lengths]), self.samples or 1)

    @cached_property
    def graph_sizes(self) -> GraphSizes | None:
        """The nodes and edges in each row, if the rows are graphs that PyG has joined."""
        joined = [batch for batch in pyg.graphs_in(self.data) if pyg.is_joined(batch) and batch.num_graphs == self.rows]
        return GraphSizes.of(joined) if joined else None

    @cached_property
    def sizes(self) -> list[int]:
        """The bytes in each array."""
        found = []
        for leaf in tree.leaves(self.data):
            if not isinstance(leaf, _ARRAYS) and hasattr(leaf, "to_dict"):
                leaf = leaf.to_dict()
            found += [_bytes(array) for array in _arrays(leaf)]
        return found

    def take(self, rows: slice | Sequence[int]) -> "Batch":
        """Some of the rows. Arrays with one row for each, and lists with one item for each, are cut."""
        count = len(range(self.rows)[rows]) if isinstance(rows, slice) else len(rows)
        lists: set[str] = set()
        data = self._cut(self.data, rows if isinstance(rows, slice) else list(rows), "batch", lists)
        return Batch(data, count, frozenset(lists), self.is_borrowed)

    def split(self, size: int | None) -> list["Batch"]:
        if size is None or size >= self.rows:
            return [self]
        return [self.take(slice(start, start + size)) for start in range(0, self.rows, size)]

    def micro_batches(self, plan: Plan) -> list["Batch"]:
        """As the plan cuts it: by its rows, and by its nodes and edges if the plan limits those."""
        if not plan.limits_graphs or self.rows == 1:
            return self.split(plan.micro_batch)
        if self.graph_sizes is None:
            raise Unsplittable(
                "micro_nodes and micro_edges count the graphs in a PyG batch, and this batch has none to tell apart",
                "Leave them out.",
            )
        runs = self.graph_sizes.runs(plan)
        return [self.take(run) for run in runs] if runs[1:] else [self]

    def is_split_by(self, plan: Plan) -> bool:
        if plan.limits_graphs and self.graph_sizes is not None:
            return len(self.graph_sizes.runs(plan)) > 1
        return self.rows > (plan.micro_batch or self.rows)

    def on(self, device: torch.device) -> Any:
        """A copy of the data on the device. A step may change its input in place, and a batch may be run again."""
        copies: dict[int, Tensor] = {}

        def move(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                if id(leaf) not in copies:  # a tensor that is there twice stays one
                    copies[id(leaf)] = moved = leaf.clone() if leaf.device == device else upload(leaf, device)
                    if moved.requires_grad:
                        moved.retain_grad()
                return copies[id(leaf)]
            if isinstance(leaf, np.ndarray):
                return leaf.copy()
            if pyg.is_graph(leaf):
                return pyg.mapped(lambda value: tree.map_leaves(move, value), leaf)
            return copy.copy(leaf).to(device) if hasattr(leaf, "to") else leaf

        data = tree.map_leaves(move, self.data)
        copies.clear()  # `move` refers to itself, so they would live until the next collection
        return data

    def for_one_pass(self, device: torch.device) -> AbstractContextManager["Batch"]:
        """The batch for a step that runs once."""
        return nullcontext(self)

    def upstream(self) -> list[tuple[Tensor, Tensor]]:
        """The tensors that its own were detached from, each with the gradient that it is due."""
        return []

    def map_python_rows(self, function: Callable[[int, Any], Any]) -> Any:
        """A micro-batch's data, with the function applied to each row's number and values in lists, and to arrays."""

        def mapped(value: Any, path: str) -> Any:
            if path in (self.lists or ()):
                return type(value)(tree.map_leaves(partial(function, row), item) for row, item in enumerate(value))
            if isinstance(value, np.ndarray) and value.shape[:1] == (self.rows,):
                return function(0, value)
            pairs = tree.children(value)
            return value if pairs is None else tree.rebuild(value, [(k, mapped(v, f"{path}[{k!r}]")) for k, v in pairs])

        return mapped(self.data, "batch")

    def _cut(self, value: Any, rows: slice | list[int], path: str, lists: set[str]) -> Any:
        if isinstance(value, _ARRAYS):
            if value.ndim == 0:
                return value
            if isinstance(value, Tensor) and (value.layout != torch.strided or value.is_nested):
                raise Unsplittable(f"{path} is a sparse or nested tensor", "Make it dense in collate.")
            if len(value) == self.rows:
                return value[rows]
            if len(value) == 1:
                return value
            raise Unsplittable(
                f"{path} has shape {tuple(value.shape)}, whose first dimension is not the batch's {self.rows} rows",
                "State with batch_dim where its rows are: 1 for a time-first batch, or None for a part that all share.",
            )
        if pyg.is_graph(value):
            return self._cut_graphs(value, rows, path, lists)
        if _is_list_of_rows(value, self.rows, path) if self.lists is None else path in self.lists:
            lists.add(path)
            return type(value)(value[rows] if isinstance(rows, slice) else [value[row] for row in rows])
        if (pairs := tree.children(value)) is not None:
            cut = [(key, self._cut(child, rows, f"{path}[{key!r}]", lists)) for key, child in pairs]
            return tree.rebuild(value, cut)
        if isinstance(value, _SHARED):
            return value
        raise Unsplittable(
            f"{path} is a {type(value).__name__}, whose rows truefit cannot tell apart",
            "Have collate return tensors, in tuples, lists, mappings or dataclasses.",
        )

    def _cut_graphs(self, graphs: Any, rows: slice | list[int], path: str, lists: set[str]) -> Any:
        if pyg.is_stacked(graphs):
            micro_batch = copy.copy(graphs)
            return micro_batch.update(self._cut(graphs.to_dict(), rows, f"{path}.to_dict()", lists))
        if not pyg.is_joined(graphs):
            raise Unsplittable(
                f"{path} is one graph, whose nodes pass messages to each other",
                "Use recompute=True, or have the loader sample smaller graphs.",
            )
        if graphs.num_graphs != self.rows:
            raise Unsplittable(f"{path} has {graphs.num_graphs} graphs, not one for each of the {self.rows} rows")
        numbers = range(self.rows)
        return cut_graphs(graphs, numbers[rows] if isinstance(rows, slice) else [numbers[row] for row in rows], path)


def _arrays(value: Any) -> list[Any]:
    return [leaf for leaf in tree.leaves(value) if isinstance(leaf, _ARRAYS) and leaf.ndim]


def _bytes(array: Any) -> int:
    if isinstance(array, Tensor) and array.layout != torch.strided:
        return array.to_sparse_coo().coalesce().values().nbytes * (1 + 2 * array.ndim)  # with int64 indices
    return array.nbytes


def _is_list_of_rows(value: Any, rows: int, path: str) -> bool:
    """Whether a sequence holds one item for each row, like a list of strings, and not fields, like `(x, y)`."""
    if type(value) not in (list, tuple) or len(value) != rows:
        return False
    if any(pyg.is_joined(graphs) and graphs.num_graphs == rows for graphs in pyg.graphs_in(value)):
        return False
    if path == "batch" and rows <= 3 and any(isinstance(item, _ARRAYS) for item in value):
        return False
    arrays = _arrays(value)
    if arrays:
        return any(len(array) != rows for array in arrays)
    return not (path == "batch" and all(type(item) in (list, tuple) and len(item) == rows for item in value))


def _has_list(value: Any, rows: int, path: str) -> bool:
    if _is_list_of_rows(value, rows, path):
        return True
    return any(_has_list(child, rows, "") for _, child in tree.children(value) or ())
