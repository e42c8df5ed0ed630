"""When a run ends, and how much of the data an epoch takes."""

from dataclasses import dataclass
from functools import cache
from numbers import Integral, Real
from typing import Any

from truefit.core.errors import ConfigError
from truefit.data.source import Source
from truefit.integrations.lightning.run_info import RunInfo
from truefit.task import Task


@dataclass(frozen=True)
class Limits:
    """None is no limit. `epochs` and `steps` are never both None."""

    epochs: int | None
    steps: int | None
    train_batches: int | None
    validate_every: int | None = None

    def reached(self, epochs: int, steps: int) -> bool:
        return (self.epochs is not None and epochs >= self.epochs) or (self.steps is not None and steps >= self.steps)

    def total_steps(self, train: Source) -> int:
        """The updates in the run. It reads through data that has no length."""
        if self.epochs is None:
            return self.steps or 0
        most = min((limit for limit in (self.train_batches, self.steps) if limit is not None), default=None)
        varies = train.indexed and train.batch_size is None  # a batch sampler may pack each epoch in another way
        counts = (
            [train.count(epoch, most) for epoch in range(self.epochs)]
            if varies
            else [train.count(0, most)] * self.epochs
        )
        return sum(counts) if self.steps is None else min(sum(counts), self.steps)

    def stated_steps(self, train: Source) -> int | None:
        """The same without reading, or None."""
        lengths = [length for length in (train.length(), self.train_batches) if length is not None]
        by_epochs = self.epochs * min(lengths) if self.epochs is not None and lengths else None
        return min((total for total in (by_epochs, self.steps) if total is not None), default=None)


def run_length(task: Task, max_epochs: int | None, max_steps: int | None) -> tuple[int | None, int | None]:
    """The limits on epochs and steps. With none, the Task's own number of steps, or else one epoch."""
    if max_epochs is None and max_steps is None:
        return (1, None) if task.default_steps is None else (None, task.default_steps)
    return max_epochs, max_steps


def run_info_of(task: Task, epochs: int | None, steps: int | None, train_batches: int | float | None) -> RunInfo:
    """The run as a Lightning module is told of it. The data is counted only if it asks."""

    def total_steps() -> int:
        return Limits(epochs, steps, batch_limit(train_batches, source := Source(task))).total_steps(source)

    def epoch_batches() -> int:
        return (source := Source(task)).count(0, batch_limit(train_batches, source))

    return RunInfo(cache(total_steps), cache(epoch_batches), epochs, steps)


def check_batch_limit(name: str, limit: Any) -> int | float | None:
    is_count = isinstance(limit, Integral) and not isinstance(limit, bool) and int(limit) >= 0
    is_fraction = isinstance(limit, Real) and not isinstance(limit, Integral) and 0 <= float(limit) <= 1
    if limit is not None and not is_count and not is_fraction:
        raise ConfigError(f"{name} must be a number of batches, or a fraction from 0.0 to 1.0, not {limit!r}.")
    return limit


def batch_limit(limit: int | float | None, source: Source) -> int | None:
    if limit is None or isinstance(limit, Integral):
        return None if limit is None else int(limit)
    if limit in (0, 1):
        return None if limit else 0
    return max(int(limit * source.count(0)), 1)
