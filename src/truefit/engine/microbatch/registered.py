"""The loss terms that a model registers, for gradient caching."""

from typing import Any

from torch import Tensor

from truefit.core.errors import Unsplittable
from truefit.engine.tracing.formula import Formula, Growth, Reduction, Tally

_REMEDY = "Register a sum or a mean over the rows, in every forward pass."


class RegisteredTerms:
    """They do not go through the model's output, so they are weighted as in gradient accumulation, by their formula."""

    def __init__(self, *, tolerant: bool) -> None:
        self._tolerant = tolerant
        self._growth: dict[Any, dict[int, set[Growth]]] = {}
        self.begin()

    def learn_growth(self) -> None:
        """Notes which numbers grow with the rows, once batches of two sizes have been added."""
        self._growth[self._tally.signature] = self._tally.growth()

    def begin(self) -> None:
        self._tally, self._present = Tally(), set[bool]()
        self._assumed: dict[int, set[Growth]] = {}
        self._weights: dict[int, Tensor] = {}

    def add(self, formula: Formula | None) -> None:
        """One micro-batch of the first pass. None says that it registered nothing."""
        self._present.add(formula is not None)
        if len(self._present) > 1:
            raise Unsplittable("the model registers an adapter_loss for some rows and not for others", _REMEDY)
        if formula is not None:
            if formula.mixed and not self._tolerant:
                raise Unsplittable(f"in an adapter_loss, {formula.mixed}", _REMEDY)
            self._tally.add(formula)
            self._assumed = formula.assumed_growth()

    def solve(self) -> float:
        """What they add to the loss of the whole batch."""
        if self._tally.signature is None:
            return 0.0
        solution = self._tally.solve(self._growth.get(self._tally.signature, self._assumed))
        self._weights = solution.weights
        return float("nan") if solution.loss is None else solution.loss

    def seeds(self, formula: Formula | None, scale: float, *, last: bool) -> list[tuple[Tensor, Tensor]]:
        """What a micro-batch of the second pass goes backwards from. A term that ignores the rows goes once."""
        seeds = []
        for index, node in enumerate(formula.inputs if formula else ()):
            count = node.count if isinstance(node, Reduction) else None
            if index in self._weights and count != 0 and (last or isinstance(node, Reduction)):
                seeds.append((node.value, (self._weights[index] * (scale * (count or 1))).to(node.value)))
        return [(value, seed) for value, seed in seeds if value.requires_grad]
