"""Some of the graphs in a PyG batch, as the batch that they alone would have made.

PyG's own `to_data_list` trusts the notes from collation. If the batch has changed since, it drops what was added and
cuts the rest in the wrong places, with no error. Here every attribute is accounted for, or the batch is refused.
"""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truefit.core import tree
from truefit.core.errors import Unsplittable
from truefit.integrations.pyg import structure as pyg

_BEFORE_BATCHING = "Set or transform it on each graph, before the graphs are batched."
_PLAIN = (int, float, str, bytes, type(None))


def cut_graphs(batch: Any, picks: Sequence[int], path: str) -> Any:
    """`path` names the batch in a refusal."""
    micro_batch, real = copy.copy(batch), pyg.real_graphs(batch)
    cut = _Cut(batch, list(picks), path)
    pyg.note_seams(
        micro_batch, [cut.fill(store, number) for number, store in enumerate(micro_batch.stores)], len(picks)
    )
    for store in micro_batch.edge_stores:
        if "edge_index" in store and (kind := cut.edge_index_types.get(pyg.type_of(store))):
            store.edge_index = kind(store.edge_index, sparse_size=store.size())
    if real is not None:
        padding = [pick >= real for pick in picks]
        if padding != sorted(padding):
            raise Unsplittable(f"the padding graphs of {path} must stay behind the real ones")
        pyg.note_real_graphs(micro_batch, padding.count(False))
    return micro_batch


class _Cut:
    def __init__(self, batch: Any, picks: list[int], path: str) -> None:
        self._batch, self._picks, self._path = batch, picks, path
        self._index = torch.tensor(picks, dtype=torch.long)
        self._is_run = bool(picks) and picks == list(range(picks[0], picks[0] + len(picks)))
        self._graphs: int = batch.num_graphs
        self.edge_index_types: dict[Any, type] = {}

    def fill(self, target: Any, number: int) -> pyg.Seams:
        """Cuts each attribute of one store into `target`."""
        store = self._batch.stores[number]
        slices, offsets, stated = pyg.seams(self._batch, store)
        key = pyg.type_of(store)
        path = self._path if key is None else f"{self._path}[{key!r}]"
        for name in pyg.hidden_tensors(store):
            raise _added(f"{path}.{name}")
        if stated is not None and store.get("num_nodes") != sum(stated):
            raise _changed(f"{path}.num_nodes")
        seams = pyg.Seams({}, {}, None if stated is None else [stated[pick] for pick in self._picks])
        vectors = _assignment_vectors(store, slices)
        for name, (pointer, starts) in vectors.items():
            target[name], target[pointer] = self._assignment(store[name], starts, f"{path}.{name}")
        for name, value in store.items():
            if name in vectors or any(name == pointer for pointer, _ in vectors.values()):
                continue
            if name == "edge_index" and type(value).__name__ == "EdgeIndex":
                self.edge_index_types[key], value = type(value), value.as_tensor()
            if name in slices:
                parts = self._value(name, value, slices[name], offsets[name], number, f"{path}.{name}")
                target[name], seams.slices[name], seams.offsets[name] = parts
            elif not (isinstance(value, _PLAIN) or getattr(value, "ndim", None) == 0):
                raise _added(f"{path}.{name}")
        return seams

    def _value(self, name: str, value: Any, slices: Any, offsets: Any, store: int, path: str) -> tuple[Any, Any, Any]:
        """The cut value, with its own slices and offsets."""
        if isinstance(slices, Tensor) and isinstance(value, Tensor):
            return self._tensor(name, value, slices, offsets, store, path)
        if isinstance(slices, Tensor):
            if not isinstance(value, list | tuple):
                raise Unsplittable(f"{path} is a {type(value).__name__}, which truefit cannot cut", "Make it a tensor.")
            if offsets is not None or len(value) != self._graphs:
                raise _changed(path)
            return [value[pick] for pick in self._picks], torch.arange(len(self._picks) + 1), None
        keys = [key for key, _ in tree.children(slices) or ()]
        if keys != [key for key, _ in tree.children(value) or ()]:
            raise _changed(path)
        named = isinstance(slices, Mapping)
        parts = [
            self._value(key if named else name, value[key], slices[key], offsets[key], store, f"{path}[{key!r}]")
            for key in keys
        ]
        cut, starts, added = (
            tree.rebuild(slices, [(key, part[which]) for key, part in zip(keys, parts, strict=True)])
            for which in range(3)
        )
        return cut, starts, added

    def _tensor(
        self, name: str, value: Tensor, slices: Tensor, offsets: Tensor | None, store: int, path: str
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        if type(value) is not Tensor or value.layout != torch.strided or value.is_nested:
            raise Unsplittable(
                f"{path} is a sparse or special tensor", "Use a plain one, such as edge_index for an adjacency matrix."
            )
        dim = (self._batch.__cat_dim__(name, value, self._batch.stores[store]) or 0) if value.ndim > 1 else 0
        if not value.ndim or value.shape[dim] != slices[-1]:
            raise _changed(path)
        part, lengths = self._parts(value, slices, dim)
        if offsets is None:
            return part, _starts(lengths), None
        widths = torch.cat([offsets.diff(dim=0), torch.zeros_like(offsets[:1])])
        if self._graphs - 1 in self._picks[:-1]:  # PyG does not note what the last graph would add to a next one
            last = self._last_graph
            own = value.narrow(dim, int(slices[-2]), int(slices[-1] - slices[-2]))
            own = own - offsets[-1].to(own.device) if offsets.any() else own
            widths[-1] = torch.as_tensor(last.__inc__(name, own, last.stores[store])).reshape(offsets.shape[1:])
        old, widths = offsets[self._index], widths[self._index]
        new = widths.cumsum(0) - widths
        if offsets.any() or new.any():
            local = part - _spread(old, lengths, part, dim)
            unbounded = _spread(self._index == self._graphs - 1, lengths, part, dim)
            inside = (local >= 0) & (unbounded | (local < _spread(widths, lengths, part, dim)))
            if part.is_floating_point() or not inside.all():
                raise Unsplittable(
                    f"{path} points outside its own graph",
                    f"{_BEFORE_BATCHING} If it is no index, rename it: PyG shifts whatever has 'index' in its name.",
                )
            part = (local + _spread(new, lengths, part, dim)).to(value.dtype)
        return part, _starts(lengths), new

    def _assignment(self, vector: Any, starts: Tensor, path: str) -> tuple[Tensor, Tensor]:
        """The number of the graph that each node belongs to, and where each graph starts."""
        if not isinstance(vector, Tensor) or starts.shape != (self._graphs + 1,) or vector.shape != (int(starts[-1]),):
            raise _changed(path)
        part, lengths = self._parts(vector, starts.cpu(), 0)
        if not torch.equal(part, self._index.repeat_interleave(lengths).to(part)):
            raise _changed(path)
        return torch.arange(len(lengths)).repeat_interleave(lengths).to(part), _starts(lengths).to(part.device)

    def _parts(self, value: Tensor, slices: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """The parts of the picked graphs, joined, and their lengths."""
        starts, lengths = slices[self._index], slices.diff()[self._index]
        if self._is_run:
            return value.narrow(dim, int(starts[0]), int(lengths.sum())), lengths
        positions = torch.arange(int(lengths.sum())) + (starts - _starts(lengths)[:-1]).repeat_interleave(lengths)
        return value.index_select(dim, positions.to(value.device)), lengths

    @cached_property
    def _last_graph(self) -> Any:
        return cut_graphs(self._batch, [self._graphs - 1], self._path)


def _assignment_vectors(store: Any, slices: dict[str, Any]) -> dict[str, tuple[str, Tensor]]:
    """`batch` and those of `follow_batch`, each with the name and the value of its pointers."""
    pairs = {"batch": "ptr"} | {f"{name}_batch": f"{name}_ptr" for name in slices}
    return {
        name: (pointer, store[pointer])
        for name, pointer in pairs.items()
        if name in store and pointer not in slices and isinstance(store.get(pointer), Tensor)
    }


def _starts(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0))


def _spread(by_graph: Tensor, lengths: Tensor, like: Tensor, dim: int) -> Tensor:
    """Each graph's value for each of its elements along `dim`. A bipartite edge has one for either end."""
    shape = (len(by_graph), *[1] * (like.ndim + 1 - by_graph.ndim), *by_graph.shape[1:])
    return by_graph.reshape(shape).repeat_interleave(lengths, 0).transpose(0, dim % like.ndim + 1)[0].to(like.device)


def _added(path: str) -> Unsplittable:
    return Unsplittable(f"{path} was added after the graphs were batched, so no part is any graph's", _BEFORE_BATCHING)


def _changed(path: str) -> Unsplittable:
    return Unsplittable(f"{path} has changed its form since the graphs were batched", _BEFORE_BATCHING)
