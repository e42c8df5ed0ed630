"""What a batch asks of memory, kept without keeping the batch."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truefit.batches.batch import Batch
from truefit.core import tree
from truefit.core.errors import Unsplittable
from truefit.planner.graph_shape import GraphShape

_ROWS, _UNCUTTABLE, _GRAPHS = range(3)
_COUNTABLE = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_COUNTABLE |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_AS_FULL = 1.02  # which the margin of a forecast covers


class BatchShape:
    """The shape of a batch, and enough of its rows to stand for it in a probe.

    Attributes:
        uncuttable: why no rows can be cut from it, if none can. Then the whole batch is kept.
        graphs: its nodes and edges, if its rows are graphs.
        held: the bytes that this object keeps alive.
        fill: for each part of the batch, the most that a row has of it beside padding.
    """

    def __init__(self, batch: Batch, *, validation: bool = False) -> None:
        self.rows, self.sizes, self.validation = batch.rows, _sizes(batch), validation
        self.uncuttable: Unsplittable | None = None
        self.graphs: GraphShape | None = None
        self._kind, self._kept = _ROWS, batch
        filled = _filled(batch)
        self.fill: list[int] = filled.amax(1).tolist()
        try:
            if batch.graph_sizes is not None:
                self.graphs = GraphShape(batch, batch.graph_sizes)
                self._kind, self._kept = _GRAPHS, Batch(None, 1)
            elif batch.rows > 1:
                # The fullest row has the most to compute. The emptiest makes the model build its padding masks.
                rows = filled.sum(0)
                self._kept = batch.take([int(rows.argmin()), *[int(rows.argmax())] * 3])
        except Unsplittable as refusal:
            self._kind, self.uncuttable = _UNCUTTABLE, refusal.with_traceback(None)
        if any(tensor.grad_fn for tensor in tree.tensors(self._kept.data)):  # it outlives the graph of its batch
            self._kept = replace(self._kept, data=tree.map_tensors(_detached, self._kept.data))
        self.held = self.graphs.held if self.graphs else sum(self._kept.sizes)

    @classmethod
    def of_shape(cls, shape: list[int], fill: list[int]) -> "BatchShape":
        """One that can tell what it covers, and has no rows to probe."""
        batch_shape = cls(Batch(None, 1))
        batch_shape.fill = fill
        validation, batch_shape._kind, batch_shape.rows, *batch_shape.sizes = shape
        batch_shape.validation, batch_shape.uncuttable = (
            bool(validation),
            Unsplittable("") if batch_shape._kind == _UNCUTTABLE else None,
        )
        return batch_shape

    def shape(self) -> list[int]:
        return [int(self.validation), self._kind, self.rows, *self.sizes]

    def can_absorb(self, other: "BatchShape") -> bool:
        """Batches of graphs all differ, and each epoch deals new ones. So one BatchShape stands for them all."""
        alike = self.validation == other.validation and len(self.sizes) == len(other.sizes)
        return alike and self.graphs is not None and other.graphs is not None and self.graphs.is_like(other.graphs)

    def absorb(self, other: "BatchShape") -> bool:
        """True says that it has to be probed again."""
        assert self.graphs is not None and other.graphs is not None
        changed = self.graphs.absorb(other.graphs)
        self.rows, self.sizes = max(self.rows, other.rows), list(map(max, self.sizes, other.sizes))
        self.held = self.graphs.held
        return changed

    def covers(self, batch: "Batch | BatchShape", *, validation: bool) -> bool:
        """A training batch covers a validation batch of its size too, which keeps no activations."""
        return self.validation <= validation and self.growth_to(batch) <= 1 + 1e-9

    def fill_growth_to(self, fill: list[int]) -> float:
        """How many times as full as any of these a row is, in the part where it is most so."""
        ratios = ((new + 1) / (old + 1) for old, new in zip(self.fill, fill, strict=False))
        return growth if (growth := max(ratios, default=1.0)) > _AS_FULL else 1.0

    @property
    def nbytes(self) -> int:
        return sum(self.sizes)

    def stand_in(self, rows: int) -> Batch:
        if self.graphs is not None:
            return self.graphs.stand_in(rows)
        if self.uncuttable or self.rows == 1:
            return self._kept
        return self._kept.take([0, *[1] * (rows - 1)])

    def growth_to(self, batch: "Batch | BatchShape") -> float:
        """How many times this one the other is at most, in its rows or in their width. Up to 1, it needs no more."""
        sizes = _sizes(batch) if isinstance(batch, Batch) else batch.sizes
        if len(sizes) != len(self.sizes):
            return float("inf")
        longer = batch.rows / self.rows
        ratios = [new / old if old else float("inf") for old, new in zip(self.sizes, sizes, strict=True) if new]
        larger = max(ratios, default=0.0)
        if self._kind != _ROWS:
            return larger if self.uncuttable else max(larger, longer)
        return max(longer, 1.0) * max(larger / longer, 1.0)


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _sizes(batch: Batch) -> list[int]:
    return batch.sizes if batch.graph_sizes is None else [*batch.sizes, *batch.graph_sizes.peaks]


def fill_of(batch: Batch) -> list[int]:
    return _filled(batch).amax(1).tolist()


def _filled(batch: Batch) -> Tensor:
    """For each part of the batch and each row, how many positions are not padding: by lengths, masks and values."""
    parts = [_as_tensor(part) for part in _parts(batch.data, batch.rows)] if batch.graph_sizes is None else []
    parts = [t for t in parts if t.layout == torch.strided and not t.is_nested and t.numel()]
    parts = [t.detach() for t in parts if t.shape[:1] == (batch.rows,) and t.dtype in _COUNTABLE]
    widest = max((side for t in parts for side in t.shape[1:]), default=0)
    counts = [torch.zeros(batch.rows or 1, dtype=torch.int64, device="cpu")]
    for part in parts:
        if part.ndim == 1 or part.numel() == batch.rows:
            if not part.is_floating_point():  # one that is beyond every width is no length
                lengths = part.flatten().cpu().long().clamp(min=0)
                counts.append(lengths * (lengths.max() <= max(widest, 1)))
        elif part.is_floating_point() or part.ndim > 3:
            counts.append(part.as_strided(part.shape[:2], part.stride()[:2]).count_nonzero(1).cpu())  # one feature
        else:  # tokens may be padded with any id
            flat = part.flatten(1)
            counts += [(flat > 0).count_nonzero(1).cpu(), (flat[:, 1:] != flat[:, :-1]).count_nonzero(1).cpu()]
    return torch.stack(counts)


def _parts(value: Any, rows: int) -> list[Any]:
    """Tensors, and lengths that come as a list or an array."""
    if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind == "i"):
        return [value]
    if type(value) in (list, tuple) and len(value) == rows and all(type(n) is int and abs(n) < 2**31 for n in value):
        return [value]
    return [part for _, child in tree.children(value) or () for part in _parts(child, rows)]


def _as_tensor(part: Any) -> Tensor:
    return part if isinstance(part, Tensor) else torch.tensor(list(map(int, part)), device="cpu")
