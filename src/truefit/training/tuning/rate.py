"""The learning-rate sweep, and the curve that it gives."""

import math
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from truefit.core.arguments import positive_number, whole_number
from truefit.core.errors import ConfigError, NonFiniteError
from truefit.training.tuning.dry_run import DryRun

_SMOOTHING = 0.98


@dataclass
class RateCurve:
    """`results` has the lists "lr" and "loss". The loss is smoothed, and NaN from the first that was not finite."""

    mode: str = "exponential"
    results: dict[str, list[float]] = field(default_factory=lambda: {"lr": [], "loss": []})

    def suggestion(self, skip_begin: int = 10, skip_end: int = 1) -> float | None:
        """The rate at which the loss falls most from step to step, or None with under two finite points."""
        points = list(zip(self.results["lr"], self.results["loss"], strict=True))
        end = max(len(points) - whole_number("skip_end", skip_end, least=0), 0)
        points = [p for p in points[whole_number("skip_begin", skip_begin, least=0) : end] if math.isfinite(p[1])]
        if len(points) < 2:
            return None
        return points[int(np.gradient([loss for _, loss in points]).argmin())][0]

    def to_dict(self) -> dict[str, Any]:
        """For JSON, which has no NaN."""
        losses = [loss if math.isfinite(loss) else None for loss in self.results["loss"]]
        return {"suggestion": self.suggestion(), "lr": self.results["lr"], "loss": losses}

    def __str__(self) -> str:
        if (rate := self.suggestion()) is not None:
            return f"Suggested learning rate: {rate:.3g}"
        finite = sum(map(math.isfinite, self.results["loss"]))
        return (
            f"There are not enough points to suggest a learning rate: the sweep gave {finite} finite losses, and the "
            "first 10 and the last are left out. Start from a lower rate, or sweep over more steps."
        )


def rates_between(min_lr: Any, max_lr: Any, steps: Any, mode: Any) -> list[float]:
    low, high = positive_number("min_lr", min_lr), positive_number("max_lr", max_lr)
    steps = whole_number("num_training", steps)
    if not low < high < math.inf:
        raise ConfigError(f"max_lr must be finite and above min_lr={min_lr!r}, not {max_lr!r}.")
    if mode not in ("exponential", "linear"):
        raise ConfigError(f"The mode of lr_find could either be `exponential` or `linear`, not {mode!r}.")
    shares = [0, *(k / steps for k in range(2, steps + 1))]
    return [low + share * (high - low) if mode == "linear" else low * (high / low) ** share for share in shares]


def sweep(trial: DryRun, rates: Iterable[float], threshold: float | None, limit: int | None) -> dict[str, list[float]]:
    """One update at each rate, in every parameter group, until the smoothed loss is `threshold` times its best."""
    results: dict[str, list[float]] = {"lr": [], "loss": []}
    average, best = 0.0, math.inf
    with closing(trial.batches(limit)) as batches:
        for step, rate in enumerate(rates, 1):
            for group in trial.engine.optimizer.param_groups:
                group["lr"] = rate
            while (loss := _update(trial, next(batches))) is None:
                trial.skip()
            average = _SMOOTHING * average + (1 - _SMOOTHING) * loss
            smoothed = average / (1 - _SMOOTHING**step)
            results["lr"].append(rate)
            results["loss"].append(smoothed)
            if threshold is not None and step > 1 and smoothed > threshold * best:
                break
            best = min(best, smoothed)
    return results


def _update(trial: DryRun, batch: Any) -> float | None:
    engine = trial.engine
    try:
        loss = engine.update(batch)
    except NonFiniteError:  # a sweep is meant to go too far
        engine.runner.steps += 1
        return math.nan
    engine.gradients.clear()
    return loss
