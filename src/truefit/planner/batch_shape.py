"""What a batch asks of memory, kept without keeping the batch."""

from dataclasses import replace

import torch
from torch import Tensor

from truefit.batches.batch import Batch
from truefit.core import tree
from truefit.core.errors import Unsplittable
from truefit.planner.graph_shape import GraphShape

_ROWS, _UNCUTTABLE, _GRAPHS = range(3)


class BatchShape:
    """The shape of a batch, and enough of its rows to stand for it in a probe.

    Attributes:
        uncuttable: why no rows can be cut from it, if none can. Then the whole batch is kept.
        graphs: its nodes and edges, if its rows are graphs.
        held: the bytes that this object keeps alive.
    """

    def __init__(self, batch: Batch, *, validation: bool = False) -> None:
        self.rows, self.sizes, self.validation = batch.rows, _sizes(batch), validation
        self.uncuttable: Unsplittable | None = None
        self.graphs: GraphShape | None = None
        self._kind, self._kept = _ROWS, batch
        try:
            if batch.graph_sizes is not None:
                self.graphs = GraphShape(batch, batch.graph_sizes)
                self._kind, self._kept = _GRAPHS, Batch(None, 1)
            elif batch.rows > 1:
                # The fullest row has the most to compute. The emptiest makes the model build its padding masks.
                filled = _filled(batch)
                self._kept = batch.take([int(filled.argmin()), *[int(filled.argmax())] * 3])
        except Unsplittable as refusal:
            self._kind, self.uncuttable = _UNCUTTABLE, refusal.with_traceback(None)
        if any(tensor.grad_fn for tensor in tree.tensors(self._kept.data)):  # it outlives the graph of its batch
            self._kept = replace(self._kept, data=tree.map_tensors(_detached, self._kept.data))
        self.held = self.graphs.held if self.graphs else sum(self._kept.sizes)

    @classmethod
    def of_shape(cls, shape: list[int]) -> "BatchShape":
        """One that can tell what it covers, and has no rows to probe."""
        batch_shape = cls(Batch(None, 1))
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


def _filled(batch: Batch) -> Tensor:
    """For each row, how much of it is not padding, going by its masks, tokens and labels."""
    filled = torch.zeros(batch.rows)
    for tensor in tree.tensors(batch.data):
        discrete = not (tensor.is_floating_point() or tensor.is_complex())
        if discrete and tensor.layout == torch.strided and tensor.ndim > 1 and len(tensor) == batch.rows:
            filled += (tensor > 0).flatten(1).count_nonzero(1).cpu()
    return filled
