"""A Task's validation sets, and their metrics under one set of names."""

from typing import Any

from truefit.data.source import validation_sources
from truefit.task import Task
from truefit.training.interrupts import Interrupts
from truefit.training.limits import batch_limit
from truefit.training.progress import Display
from truefit.training.task_engine import TaskEngine


class Validation:
    """It is false if there is nothing to validate on.

    Attributes:
        limits: the batches that are taken of each set.
    """

    def __init__(self, task: Task, limit: int | float | None) -> None:
        self._sources = {} if limit == 0 else validation_sources(task)
        self.limits = {source: batch_limit(limit, source) for source in self._sources.values()}

    def __bool__(self) -> bool:
        return bool(self._sources)

    def run(self, engine: TaskEngine, display: Display, interrupts: Interrupts | None = None) -> dict[str, Any]:
        """A named set's metrics are "name/metric". "loss" is the first set's, so that defaults have one to follow."""
        metrics: dict[str, Any] = {}
        for name, source in self._sources.items():
            limit = self.limits[source]
            total = min(filter(None, (limit, source.length())), default=None)
            with display.phase(f"Validating on {name}" if name else "Validating", total) as on_batch:
                own = engine.evaluate(source, limit, interrupts, on_batch)
            metrics.setdefault("loss", own["loss"])
            metrics |= {f"{name}/{key}" if name else key: value for key, value in own.items()}
        return metrics
