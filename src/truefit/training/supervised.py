"""The Engine's updates and validations, repeated under a tighter plan when memory runs short."""

import itertools
from collections.abc import Iterator
from typing import Any

from truefit.batches.batch import Batch
from truefit.core.errors import BudgetError
from truefit.core.failures import is_out_of_memory
from truefit.data.source import Source
from truefit.engine.runner import Runner
from truefit.planner.budget_guard import BudgetGuard
from truefit.training.interrupts import Interrupts


class _PlanChanged(BaseException):
    """Starts a validation again. It is no Exception, so that the Evaluator does not try to explain it."""


def compute(engine: Runner, guard: BudgetGuard, batch: Batch) -> float | None:
    """`Runner.compute` puts buffers and random state back when it fails, so the batch can simply be run again."""
    guard.admit(batch)
    while True:
        try:
            return engine.compute(batch)
        except Exception as error:
            if not guard.can_recover_from(error):
                raise
            failure = _without_frames(error)
        guard.recover(failure, batch.rows)


def apply(engine: Runner) -> None:
    try:
        engine.apply()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise BudgetError(
            f"Out of memory in the optimizer at step {engine.steps + 1}, which no plan can help and which may have "
            "left some weights updated. Use an optimizer with less state, or train less of the model."
        ) from error


def evaluate(
    engine: Runner, guard: BudgetGuard, source: Source, limit: int | None, interrupts: Interrupts | None = None
) -> dict[str, Any]:
    rows, signals = 0, interrupts or Interrupts()

    def batches() -> Iterator[Batch]:
        nonlocal rows
        try:
            for batch in itertools.islice(source.batches(0), limit):
                signals.check()
                if guard.admit(batch, validation=True):
                    raise _PlanChanged
                rows = batch.rows
                yield batch
        except Exception:  # a worker that ends may also break the pipe in the middle of a batch
            signals.explain_failed_loading()
            raise
        if not rows:
            raise source.no_batch_error(0)

    while True:
        try:
            metrics = engine.evaluate(batches)
            source.stream.end_validation()
            return metrics
        except _PlanChanged:
            continue
        except Exception as error:
            if not rows or not guard.can_recover_from(error):
                raise
            failure = _without_frames(error)
        guard.recover(failure, rows, validation=True)


def _without_frames(error: Exception) -> Exception:
    """A traceback keeps the activations of the failed pass alive."""
    error.__context__ = error.__cause__ = None
    return error.with_traceback(None)
