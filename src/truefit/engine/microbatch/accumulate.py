"""Gradient accumulation: in a loss that is any function of sums over rows, each sum is weighted by its derivative."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truefit.batches.batch import Batch
from truefit.core import randomness
from truefit.core.devices import for_float64, on_host
from truefit.core.errors import Unsplittable, WorkerError
from truefit.core.failures import is_out_of_memory
from truefit.core.state import Snapshot, modules_of
from truefit.core.torch_private import makes_sparse_gradient
from truefit.distributed.mesh import Retry
from truefit.engine.device_asserts import checked_on_host
from truefit.engine.gradients import Gradients, no_gradient_error, nodes_under, parameters_under
from truefit.engine.microbatch.method import Logs, Method, Observer
from truefit.engine.objective import Objective, Outcome
from truefit.engine.tracing.counts import Counts
from truefit.engine.tracing.formula import (
    STATE_THE_COUNT,
    Formula,
    Given,
    Growth,
    Reduction,
    Solution,
    Tally,
    as_number,
)

Weights = dict[int, Tensor]


class Accumulation(Method):
    """Each micro-batch goes backwards from its sums, with weights that only the last micro-batch makes known.

    Until then the weights are estimates. If all are off by one factor, as they are with a single term, the gradients
    are rescaled. If not, the update is made again, and later ones count their denominators in a pass of their own.
    """

    name = "each term by its own denominator"

    def __init__(self, objective: Objective, *, tolerant: bool = False, trust_total: bool = False) -> None:
        super().__init__(objective, tolerant=tolerant)
        self._trust_total = trust_total
        self.growth: dict[Any, dict[int, set[Growth]]] = {}
        self._blind = self._buffers_rest = False
        self.count_first, self._recorder = False, randomness.Recorder()

    def study(self, sample: Batch | None) -> None:
        self._blind = sample is None
        if sample is None:
            return
        tally, sizes = Tally(), []
        for batch in (sample, sample.take(slice(sample.rows - 1))):
            formula, counts = self._look_at(batch)
            tally.add(formula)
            sizes.append([node.size for node in formula.inputs if isinstance(node, Reduction)])
            numbers = {index: as_number(given.value) for index, given in formula.givens().items()}
            counted = formula.unit_divisors() if counts.measured else set()
            branches = bool(formula.branches)
        # The second batch is the first less one row. Only a sum over something that has lost its rows stays as large.
        if not self.tolerant and any(map(_ignores_rows, *sizes)):
            raise Unsplittable("the loss sums something that has been reduced over the rows already", _USE_LOSS)
        if counts.read:
            counted |= self._moved_by_counts(batch, tally.signature, numbers, branches)
        growth = tally.growth()
        for index in counted:
            growth[index] &= {Growth.COUNTED}
        for index, earlier in self.growth.get(tally.signature, {}).items():
            growth[index] &= earlier
        self.growth[tally.signature] = growth
        tally.require(growth)

    def forget(self) -> None:
        self.growth = {}

    def backward(self, batch: Batch, micro_batches: list[Batch], gradients: Gradients, scale: float) -> Logs:
        start = Snapshot(modules_of(self.objective.task), self.objective.device, recorder=self._recorder)
        passes, weights = self._passes if self.objective.mesh.size == 1 else self._passes_on_ranks, None
        if self.count_first:
            weights = self._solve(micro_batches, Observer()).weights
            start.restore()
        solution, done = passes(micro_batches, gradients, scale, weights)
        if not done:
            self.count_first = True
            start.restore()
            gradients.clear()
            solution, done = passes(micro_batches, gradients, scale, solution.weights)
        if not done:
            raise Unsplittable("the same rows gave other denominators when they were run again", _USE_GLOBAL_GENERATORS)
        return solution.numbers()

    def forward(self, batch: Batch, micro_batches: list[Batch], observe: Observer) -> Solution:
        return self._solve(micro_batches, observe)

    def growth_of(self, formula: Formula) -> dict[int, set[Growth]]:
        if formula.signature in self.growth:
            return self.growth[formula.signature]
        if self._blind or not formula.givens():
            return formula.assumed_growth()
        raise Unsplittable("the loss is computed in another way for a few rows than for a micro-batch", STATE_THE_COUNT)

    def _moved_by_counts(
        self, batch: Batch, signature: Any, numbers: dict[int, float | None], branches: bool
    ) -> set[int]:
        """The Givens that change when the counts are falsified. On a few rows, `max(n, 1)` looks like a constant."""
        try:
            with checked_on_host(self.objective.device):
                skewed = self._look_at(batch, skewed=True)[0]
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, Retry | WorkerError):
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

    def _watch(self, micro_batch: Batch, counts: Counts | None = None) -> tuple[Outcome, Formula]:
        outcome, formula = self.objective.watch(
            micro_batch, tolerant=self.tolerant, trust_total=self._trust_total, counts=counts or self._counts()
        )
        if formula.mixed and not (self.tolerant and self.objective.task.loss is None):
            raise Unsplittable(formula.mixed, _USE_LOSS if self.objective.task.step else "")
        return outcome, formula

    def _look_at(self, batch: Batch, *, skewed: bool = False) -> tuple[Formula, Counts]:
        def visit(micro_batch: Batch) -> tuple[Formula, Counts]:
            return self._watch(micro_batch, counts := self._counts(skewed=skewed))[1].detached(), counts

        with randomness.aside(self.objective.device):
            return self.objective.mesh.run(batch, visit)

    def _add(self, tally: Tally, formula: Formula) -> dict[int, set[Growth]]:
        row = tally.rows
        try:
            tally.add(formula)
            tally.require(growth := self.growth_of(formula))
        except Unsplittable as refusal:
            refusal.row = row
            raise
        return growth

    def _solve(self, micro_batches: list[Batch], observe: Observer) -> Solution:
        tally, turns = Tally(), self.turns()
        growth: dict[int, set[Growth]] = {}

        def visit(micro_batch: Batch) -> tuple[Any, Formula]:
            with turns.of(micro_batch):
                outcome, formula = self._watch(micro_batch)
            return observe.read(outcome), formula.detached()

        def collect(result: tuple[Any, Formula]) -> None:
            growth.update(self._add(tally, result[1]))
            observe.add(*result)

        self.objective.mesh.run_each(micro_batches, visit, collect, tolerant=self.tolerant)
        with self.objective.computing():
            return tally.solve(growth)

    def _passes(
        self, micro_batches: list[Batch], gradients: Gradients, scale: float, weights: Weights | None
    ) -> tuple[Solution, bool]:
        """One forward and backward pass of each micro-batch. False says that the weights it began with were wrong."""
        rows = sum(micro_batch.rows for micro_batch in micro_batches)
        tally, turns = Tally(), self.turns(at_rest=self._buffers_rest)
        self._buffers_rest = False
        used: Weights = {}
        idle: set[Tensor] = set()
        for micro_batch in micro_batches:
            last = micro_batch is micro_batches[-1]
            with turns.of(micro_batch):
                formula = self._watch(micro_batch)[1]
            if last:
                self._buffers_rest = turns.finish() and self.objective.device.type != "cpu"
            growth = self._add(tally, formula)
            terms = {i: n for i, n in enumerate(formula.inputs) if isinstance(n, Reduction) and n.value.requires_grad}
            empty = [terms.pop(index) for index, term in list(terms.items()) if term.is_known_empty]
            idle.update(*(parameters_under(term.value) for term in empty))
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
                for index in terms.keys() - used.keys():
                    used[index] = _usable((weights or {}).get(index), terms[index], bool(weights), rows)
                seeds, sources = used, dict(terms)
            pairs = [(node, seeds[index]) for index, node in sources.items() if index in seeds]
            _go_back(gradients, pairs + _for_sparse_rows(empty), scale)
            del formula, terms, sources, pairs, empty
        gradients.finish(idle)
        return solution, True

    def _passes_on_ranks(
        self, micro_batches: list[Batch], gradients: Gradients, scale: float, weights: Weights | None
    ) -> tuple[Solution, bool]:
        """On several ranks no micro-batch is the last, so all take one estimate, from each replica's first."""
        mesh, rows = self.objective.mesh, sum(micro_batch.rows for micro_batch in micro_batches)
        turns = self.turns()
        idle: set[Tensor] = set()

        def solve(formulas: list[Formula]) -> Solution:
            tally = Tally()
            growths = [self._add(tally, formula) for formula in formulas]
            with self.objective.computing():
                return tally.solve(growths[-1], rows)

        def visit(micro_batch: Batch) -> tuple[Formula, Weights]:
            nonlocal weights
            with turns.of(micro_batch):
                formula = self._watch(micro_batch)[1]
            if weights is None:
                weights = solve(mesh.pool(formula.detached())).weights
            seeds, pairs = {}, []
            for index, node in enumerate(formula.inputs):
                if not getattr(node.value, "requires_grad", False) or (
                    isinstance(node, Given) and micro_batch is not micro_batches[-1]
                ):
                    continue
                if getattr(node, "count", None) != 0:
                    seeds[index] = _usable(weights.get(index), node, bool(weights), rows).cpu().double()
                    pairs.append((node, seeds[index]))
                elif mesh.joins_statistics:  # the rows of other replicas have gone through its BatchNorm
                    pairs.append((node, torch.zeros_like(node.value)))
                elif zeros := _for_sparse_rows([node]):
                    pairs += zeros
                else:
                    idle.update(unused := parameters_under(node.value))
                    mesh.note_idle(unused)
            _go_back(gradients, pairs, scale)
            return formula.detached(), seeds

        results: list[tuple[Formula, Weights]] = []
        mesh.run_each(micro_batches, visit, results.append, backward=gradients.add, tolerant=self.tolerant)
        solution = solve([formula for formula, _ in results])
        if solution.loss is None or not math.isfinite(solution.loss):
            return solution, True
        if not solution.weights:
            raise no_gradient_error()
        used = {index: seed for _, seeds in results for index, seed in seeds.items()}
        true = {index: weight.cpu().double() for index, weight in solution.weights.items()}
        if (factor := _common_factor(used, true, results[-1][0])) is None:
            return solution, False
        gradients.finish(idle.intersection(gradients.parameters.values()))
        gradients.multiply(factor)
        return solution, True


class MeanOfLosses(Method):
    """The last resort of `exact=False`: the mean of the micro-batches' losses, weighted by their rows."""

    name = "micro-batches weighted by their rows"

    def study(self, sample: Batch | None) -> None:
        """There is nothing to learn."""

    def backward(self, batch: Batch, micro_batches: list[Batch], gradients: Gradients, scale: float) -> Logs:
        def visit(micro_batch: Batch) -> float:
            loss = self.objective.run(micro_batch).loss()
            gradients.add([loss], [torch.full_like(loss, scale * micro_batch.rows / batch.rows)])
            return loss.item() * micro_batch.rows

        totals: list[float] = []
        self.objective.mesh.run_each(micro_batches, visit, totals.append, backward=gradients.add, tolerant=True)
        gradients.finish()
        return {"loss": sum(totals) / batch.rows}

    def forward(self, batch: Batch, micro_batches: list[Batch], observe: Observer) -> Solution:
        def visit(micro_batch: Batch) -> tuple[Any, float]:
            outcome = self.objective.run(micro_batch)
            return observe.read(outcome), outcome.loss().item() * micro_batch.rows

        def collect(result: tuple[Any, float]) -> None:
            observe.add(result[0], None)
            totals.append(result[1])

        totals: list[float] = []
        self.objective.mesh.run_each(micro_batches, visit, collect, tolerant=True)
        return Solution(sum(totals) / batch.rows, {})


_USE_LOSS = "If the model keeps rows apart, pass the loss as loss=...: any loss(output, target) can be split."
_KEEP_IN_TORCH = "Keep the count in a tensor, as in total / count.clamp(min=1)."
_USE_GLOBAL_GENERATORS = "Draw random numbers from torch's, NumPy's or Python's global generator."


def _ignores_rows(size: int | None, size_with_a_row_less: int | None) -> bool:
    return size is not None and size == size_with_a_row_less


def _go_back(gradients: Gradients, weighted: list[tuple[Reduction | Given, Tensor]], scale: float) -> None:
    sums = [node.value for node, _ in weighted]
    seeds = [(weight * (scale * getattr(node, "elements", 1))).to(node.value) for node, weight in weighted]
    if sums:
        torch.autograd.backward(sums, seeds, retain_graph=gradients.follow(sums))
    gradients.widen()


def _for_sparse_rows(empty: Sequence[Reduction | Given]) -> list[tuple[Reduction | Given, Tensor]]:
    """The terms with no target that go backwards all the same, with a weight of 0.

    A sparse gradient lists the rows that they have looked up, and SparseAdam moves just those that are listed.
    """
    weighted = []
    for term in empty:
        if any(map(makes_sparse_gradient, nodes := nodes_under(term.value))):
            weighted.append((term, torch.zeros_like(term.value)))
            for node in nodes:
                if node.name().startswith("NllLoss"):  # class weights that add up to 0 give 0/0
                    node.register_hook(lambda gradients, _: (gradients[0].nan_to_num(), *gradients[1:]))
    return weighted


def _usable(estimate: Tensor | None, term: Reduction | Given, solved: bool, rows: int) -> Tensor:
    """A finite weight to go on with. Any will do, since it is corrected or found wrong at the end."""
    if estimate is None:
        return torch.full(
            term.value.shape, 0.0 if solved else 1 / rows, dtype=torch.float64, device=for_float64(term.value.device)
        )
    return torch.where(estimate.isfinite(), estimate, 1 / rows)


def _common_factor(used: Weights, true: Weights, formula: Formula) -> float | None:
    """The one number that turns all the weights used so far into the true ones, if there is one."""
    if not used:
        return 1.0
    weights = [*used.values(), *(true.get(index, torch.zeros_like(weight)) for index, weight in used.items())]
    numbers = [number for weight in on_host(weights) for number in weight.flatten().tolist()]
    pairs = list(zip(numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :], strict=True))
    estimate, target = max(pairs, key=lambda pair: abs(pair[0]))
    factor = target / estimate if estimate else 1.0
    allowed = 4 * min(torch.finfo(formula.inputs[index].value.dtype).eps for index in used) + 1e-15
    return factor if all(math.isclose(a * factor, b, rel_tol=allowed) for a, b in pairs) else None
