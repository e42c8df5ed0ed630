"""Tighter plans for a run that is out of memory, whatever the forecast said."""

import math
from dataclasses import dataclass, replace

from truefit.core.errors import BudgetError, Unsplittable
from truefit.core.plan import Plan, describe


@dataclass
class Fallback:
    """It halves the micro-batches for as long as they can be split, and then recomputes every block."""

    before_split: Plan | None = None  # the plan before the first halving
    refusal: Unsplittable | None = None
    whole_rows: int = 0  # of the batches that the refusal is about

    def tighter(self, plan: Plan, rows: int, validation: bool, error: Exception) -> Plan:
        size = min(plan.micro_batch or rows, math.ceil(rows / plan.replicas))
        if validation and size > self.whole_rows > 0:  # micro-batches as large as a training batch leave that whole
            return replace(plan, micro_batch=max(math.ceil(size / 2), self.whole_rows))
        if size > 1 and self.refusal is None:
            self.before_split = self.before_split or plan
            return replace(plan, micro_batch=math.ceil(size / 2))
        return self.recomputed(plan, error)

    def recomputed(self, plan: Plan, error: Exception) -> Plan:
        if plan.recompute is True:
            whole = f" Batches stay whole, since {self.refusal.cause}." if self.refusal else ""
            raise BudgetError(
                f"Out of memory with {describe(plan)}, and there is no tighter plan.{whole} Use shorter or smaller "
                "samples, train less of the model, or give it more memory."
            ) from error
        return replace(plan, recompute=True)
