"""What a batch asks of memory, kept without keeping the batch."""

import torch
from torch import Tensor

from truefit.core import tree
from truefit.core.batch import Batch, Unsplittable


class Demand:
    """The shape of a batch, and enough of its rows to stand for it in a probe.

    Attributes:
        uncuttable: why no rows can be cut from it, if none can. Then the whole batch is kept.
        held: the bytes that this object keeps alive.
    """

    def __init__(self, batch: Batch, *, validation: bool = False) -> None:
        self.rows, self.sizes, self.validation = batch.rows, batch.sizes, validation
        self.uncuttable: Unsplittable | None = None
        try:
            # The fullest row has the most to compute. The emptiest makes the model build its padding masks.
            filled = _filled(batch)
            self._kept = batch.take([int(filled.argmin()), *[int(filled.argmax())] * 3]) if batch.rows > 1 else batch
        except Unsplittable as refusal:
            self._kept, self.uncuttable = batch, refusal.with_traceback(None)
        self.held = sum(self._kept.sizes)

    @classmethod
    def of_shape(cls, shape: list[int]) -> "Demand":
        """One that can tell what it covers, and has no rows to probe."""
        demand = cls(Batch(None, 1))
        validation, uncuttable, demand.rows, *demand.sizes = shape
        demand.validation, demand.uncuttable = bool(validation), Unsplittable("") if uncuttable else None
        return demand

    def shape(self) -> list[int]:
        return [int(self.validation), int(self.uncuttable is not None), self.rows, *self.sizes]

    def covers(self, batch: "Batch | Demand", *, validation: bool) -> bool:
        """A training batch covers a validation batch of its size too, which keeps no activations."""
        return self.validation <= validation and self.growth_to(batch) <= 1 + 1e-9

    @property
    def nbytes(self) -> int:
        return sum(self.sizes)

    def stand_in(self, rows: int) -> Batch:
        if self.uncuttable or self.rows == 1:
            return self._kept
        return self._kept.take([0, *[1] * (rows - 1)])

    def growth_to(self, batch: "Batch | Demand") -> float:
        """How many times this one the other is at most, in its rows or in their width. Up to 1, it needs no more."""
        if len(batch.sizes) != len(self.sizes):
            return float("inf")
        longer = batch.rows / self.rows
        ratios = [new / old if old else float("inf") for old, new in zip(self.sizes, batch.sizes, strict=True) if new]
        larger = max(ratios, default=0.0)
        if self.uncuttable:
            return larger
        return max(longer, 1.0) * max(larger / longer, 1.0)


def _filled(batch: Batch) -> Tensor:
    """For each row, how much of it is not padding, going by its masks, tokens and labels."""
    filled = torch.zeros(batch.rows)
    for tensor in tree.tensors(batch.data):
        discrete = not (tensor.is_floating_point() or tensor.is_complex())
        if discrete and tensor.layout == torch.strided and tensor.ndim > 1 and len(tensor) == batch.rows:
            filled += (tensor > 0).flatten(1).count_nonzero(1).cpu()
    return filled
