"""A `step` whose counts go through Python, or back into the rows, is exact if each micro-batch is told the batch's."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from truefit.batches.batch import Batch
from truefit.core.copy_on_write import weights_guarded
from truefit.core.errors import Unsplittable
from truefit.core.state import Snapshot, modules_of
from truefit.engine.gradients import Gradients
from truefit.engine.microbatch.accumulate import Accumulation
from truefit.engine.microbatch.method import Logs, Observer
from truefit.engine.objective import Objective, Outcome
from truefit.engine.tracing.counts import Counts, add_up
from truefit.engine.tracing.formula import Formula, Growth, Solution
from truefit.engine.tracing.watch import inside


class WholeCounts(Accumulation):
    """One pass adds up the counts. In the next they are constants, which leaves a sum of reductions."""

    name = "counts first, then each term by its own denominator"

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective)
        self._totals: dict[Hashable, Tensor] = {}
        self._study_rows = 0

    def study(self, sample: Batch | None) -> None:
        """The counts decide which way the code goes, so each batch is studied under its own."""
        if sample is None:
            raise Unsplittable("two rows do not fit in memory together")
        self._study_rows = sample.rows

    def backward(self, batch: Batch, micro_batches: list[Batch], gradients: Gradients, scale: float) -> Logs:
        self._count(batch, micro_batches)
        return super().backward(batch, micro_batches, gradients, scale)

    def forward(self, batch: Batch, micro_batches: list[Batch], observe: Observer) -> Solution:
        self._count(batch, micro_batches)
        return super().forward(batch, micro_batches, _WithoutFormulas(observe))

    def tells_counts(self) -> bool:
        return not inside(self.objective.task.model)

    def growth_of(self, formula: Formula) -> dict[int, set[Growth]]:
        # The count of `(total, count)` is the whole batch's already, if it does not change with the rows.
        growth = super().growth_of(formula)
        return {i: kinds - {Growth.DECLARED} if Growth.SAME in kinds else kinds for i, kinds in growth.items()}

    def _counts(self, *, skewed: bool = False) -> Counts:
        return Counts(self._totals, skewed=skewed)

    def _count(self, batch: Batch, micro_batches: list[Batch]) -> None:
        objective = self.objective
        start = Snapshot(modules_of(objective.task), objective.device)
        turns, counts = self.turns(), list[Counts]()

        def visit(micro_batch: Batch) -> Counts:
            with turns.of(micro_batch):
                objective.watch(micro_batch, tolerant=False, counts=(taken := Counts()))
            return taken

        objective.mesh.run_each(micro_batches, visit, counts.append)
        self._totals = add_up(counts)
        if not self._totals:
            raise Unsplittable("the step takes no count that is the same sum in every micro-batch")
        self.forget()
        with weights_guarded(objective.task.model):
            super().study(objective.mesh.whole(batch).take(slice(self._study_rows)))
        start.restore()


class _WithoutFormulas(Observer):
    """These formulas hold one batch's counts, so they do not add up over batches."""

    def __init__(self, observe: Observer) -> None:
        self._observe = observe

    def read(self, outcome: Outcome) -> Any:
        return self._observe.read(outcome)

    def add(self, reading: Any, formula: Formula | None) -> None:
        self._observe.add(reading, None)
