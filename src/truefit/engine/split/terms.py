"""The first rule: a loss that is a sum of reductions has each term weighted by its own denominator."""

import math
from typing import Any

import torch
from torch import Tensor

from truefit.core import randomness
from truefit.core.batch import Batch, Unsplittable
from truefit.core.state import Snapshot, modules_of
from truefit.engine.failures import is_out_of_memory
from truefit.engine.gradients import Gradients, no_gradient_error, parameters_under
from truefit.engine.objective import Objective, Outcome
from truefit.engine.split.counts import Counts
from truefit.engine.split.formula import STATE_THE_COUNT, Formula, Growth, Reduction, Solution, Tally, as_number
from truefit.engine.split.method import Method, Observer, Turns

Weights = dict[int, Tensor]


class ByTerms(Method):
    """Each piece goes backwards from its sums, with weights that only the last piece makes known.

    Until then the weights are estimates. If all are off by one factor, as they are with a single term, the gradients
    are rescaled. If not, the update is made again, and later ones count their denominators in a pass of their own.
    """

    name = "each term by its own denominator"

    def __init__(self, objective: Objective, *, tolerant: bool = False, trust_total: bool = False) -> None:
        super().__init__(objective, tolerant=tolerant)
        self._trust_total = trust_total
        self._growth: dict[Any, dict[int, set[Growth]]] = {}
        self._blind = False
        self.count_first = False

    def study(self, sample: Batch | None) -> None:
        self._blind = sample is None
        if sample is None:
            return
        tally, sizes = Tally(), []
        for batch in (sample, sample.take(slice(sample.rows - 1))):
            with randomness.aside(self.objective.device):
                formula = self._watch(batch, counts := self._counts())[1]
            tally.add(formula)
            sizes.append([node.size for node in formula.inputs if isinstance(node, Reduction)])
            if batch is sample and not self.tolerant and not tally.solve(None, test_linearity=True).linear:
                raise Unsplittable("the loss is not a sum of sums and means over the rows", _USE_LOSS)
            numbers = {index: as_number(given.value) for index, given in formula.givens().items()}
            counted = formula.unit_divisors() if counts.measured else set()
            branches = bool(formula.branches)
            del formula
        # The second batch is the first less one row. Only a sum over something that has lost its rows stays as large.
        if not self.tolerant and any(map(_ignores_rows, *sizes)):
            raise Unsplittable("the loss sums something that has been reduced over the rows already", _USE_LOSS)
        if counts.read:
            counted |= self._moved_by_counts(batch, tally.signature, numbers, branches)
        growth = tally.growth()
        for index in counted:
            growth[index] &= {Growth.COUNTED}
        for index, earlier in self._growth.get(tally.signature, {}).items():
            growth[index] &= earlier
        self._growth[tally.signature] = growth
        tally.require(growth)

    def backward(self, batch: Batch, pieces: list[Batch], gradients: Gradients, scale: float) -> float | None:
        start = Snapshot(modules_of(self.objective.task), self.objective.device)
        weights = None
        if self.count_first:
            weights = self._solve(pieces).weights
            start.restore()
        solution, done = self._sweep(pieces, gradients, scale, weights)
        if not done:
            self.count_first = True
            start.restore()
            gradients.clear()
            solution, done = self._sweep(pieces, gradients, scale, solution.weights)
        if not done:
            raise Unsplittable("the same rows gave other denominators when they were run again", _USE_GLOBAL_GENERATORS)
        return solution.loss

    def forward(self, batch: Batch, pieces: list[Batch], observe: Observer) -> float | None:
        return self._solve(pieces, observe).loss

    def growth_of(self, formula: Formula) -> dict[int, set[Growth]]:
        if formula.signature in self._growth:
            return self._growth[formula.signature]
        if self._blind or not formula.givens():
            return formula.assumed_growth()
        raise Unsplittable("the loss is computed in another way for a few rows than for a piece", STATE_THE_COUNT)

    def _moved_by_counts(
        self, batch: Batch, signature: Any, numbers: dict[int, float | None], branches: bool
    ) -> set[int]:
        """The Givens that change when the counts are falsified. On a few rows, `max(n, 1)` looks like a constant."""
        try:
            with randomness.aside(self.objective.device):
                skewed = self._watch(batch, self._counts(skewed=True))[1]
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return set()  # the code uses a count as a size, and noticed
        if skewed.signature != signature:
            if branches:  # the formula holds the test, and is compared with the whole batch's answer to it
                return set()
            raise Unsplittable("the loss is computed in another way when a count is larger", _KEEP_IN_TORCH)
        moved = {i: n for i, given in skewed.givens().items() if (n := as_number(given.value)) != numbers[i]}
        if not skewed.counts.issuperset(moved.values()):
            raise Unsplittable("the loss uses a number that Python works out from a count", _KEEP_IN_TORCH)
        return set(moved)

    def _counts(self, *, skewed: bool = False) -> Counts:
        return Counts(skewed=skewed)

    def _watch(self, piece: Batch, counts: Counts | None = None) -> tuple[Outcome, Formula]:
        outcome, formula = self.objective.watch(
            piece, tolerant=self.tolerant, trust_total=self._trust_total, counts=counts or self._counts()
        )
        if formula.mixed and not (self.tolerant and self.objective.task.loss is None):
            raise Unsplittable(formula.mixed, _USE_LOSS if self.objective.task.step else "")
        return outcome, formula

    def _solve(self, pieces: list[Batch], observe: Observer | None = None) -> Solution:
        tally, turns = Tally(), Turns(self.objective, tolerant=self.tolerant)
        for piece in pieces:
            with turns.of(piece):
                outcome, formula = self._watch(piece)
                tally.add(formula)
                growth = self.growth_of(formula)
                tally.require(growth)
            if observe is not None:
                observe(outcome, formula)
            del outcome, formula
        with self.objective.computing():
            return tally.solve(growth)

    def _sweep(
        self, pieces: list[Batch], gradients: Gradients, scale: float, weights: Weights | None
    ) -> tuple[Solution, bool]:
        """One forward and backward pass of each piece. False says that the weights it began with were wrong."""
        rows = sum(piece.rows for piece in pieces)
        tally, turns = Tally(), Turns(self.objective, tolerant=self.tolerant)
        used: Weights = {}
        idle: set[Tensor] = set()
        for piece in pieces:
            last = piece is pieces[-1]
            with turns.of(piece):
                formula = self._watch(piece)[1]
                tally.add(formula)
                growth = self.growth_of(formula)
                tally.require(growth)
            terms = {i: n for i, n in enumerate(formula.inputs) if isinstance(n, Reduction) and n.value.requires_grad}
            for index in [index for index, term in terms.items() if term.count == 0]:
                idle |= parameters_under(terms.pop(index).value)
            if last or (terms and weights is None):
                with self.objective.computing():
                    solution = tally.solve(growth, rows)
                weights = solution.weights
            if last:
                if solution.loss is None or not math.isfinite(solution.loss):
                    return solution, True
                if not solution.weights:
                    raise no_gradient_error()
                if (factor := _common_factor(used, solution.weights, formula)) is None:
                    return solution, False
                gradients.multiply(factor)
                # What does not depend on the rows, such as a penalty on the weights, goes backwards once.
                seeds = solution.weights
                sources = {i: n for i, n in enumerate(formula.inputs) if i in terms or not isinstance(n, Reduction)}
            else:
                for index, term in terms.items():
                    used.setdefault(index, _usable((weights or {}).get(index), term, bool(weights), rows))
                seeds, sources = used, dict(terms)
            nodes = [(node, seeds[index]) for index, node in sources.items() if index in seeds]
            gradients.add(
                [node.value for node, _ in nodes],
                [(seed * (scale * (getattr(node, "count", None) or 1))).to(node.value) for node, seed in nodes],
            )
            del formula, terms, sources, nodes
        gradients.finish(idle)
        return solution, True


class ByRows(Method):
    """The last resort of `exact=False`: the mean of the pieces' losses, weighted by their rows."""

    name = "pieces weighted by their rows"

    def study(self, sample: Batch | None) -> None:
        """There is nothing to learn."""

    def backward(self, batch: Batch, pieces: list[Batch], gradients: Gradients, scale: float) -> float | None:
        rows, total = batch.rows, 0.0
        for piece in pieces:
            loss = self.objective.run(piece).loss()
            gradients.add([loss], [torch.full_like(loss, scale * piece.rows / rows)])
            total += loss.item() * piece.rows / rows
        gradients.finish()
        return total

    def forward(self, batch: Batch, pieces: list[Batch], observe: Observer) -> float | None:
        total = 0.0
        for piece in pieces:
            observe(outcome := self.objective.run(piece), None)
            total += outcome.loss().item() * piece.rows
        return total / batch.rows


_USE_LOSS = "If the model keeps rows apart, pass the loss as loss=...: any loss(output, target) can be split."
_KEEP_IN_TORCH = "Keep the count in a tensor, as in total / count.clamp(min=1)."
_USE_GLOBAL_GENERATORS = "Draw random numbers from torch's, NumPy's or Python's global generator."


def _ignores_rows(size: int | None, size_with_a_row_less: int | None) -> bool:
    return size is not None and size == size_with_a_row_less


def _usable(estimate: Tensor | None, term: Reduction, solved: bool, rows: int) -> Tensor:
    """A finite weight to go on with. Any will do, since it is corrected or found wrong at the end."""
    if estimate is None:
        return torch.full(term.value.shape, 0.0 if solved else 1 / rows, dtype=torch.float64)
    return torch.where(estimate.isfinite(), estimate, 1 / rows)


def _common_factor(used: Weights, true: Weights, formula: Formula) -> float | None:
    """The one number that turns all the weights used so far into the true ones, if there is one."""
    if not used:
        return 1.0
    estimates = torch.cat([weight.flatten() for weight in used.values()])
    targets = torch.cat([true.get(index, torch.zeros_like(weight)).flatten() for index, weight in used.items()])
    largest = estimates.abs().argmax()
    factor = float(targets[largest] / estimates[largest]) if estimates[largest] else 1.0
    epsilon = min(torch.finfo(formula.inputs[index].value.dtype).eps for index in used)
    return factor if torch.allclose(estimates * factor, targets, rtol=4 * epsilon + 1e-15, atol=0) else None
