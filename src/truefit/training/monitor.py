"""Which validation is the better one."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from truefit.core.errors import ConfigError
from truefit.task import Task


class Monitor:
    """From text such as "min loss" or "max accuracy"."""

    def __init__(self, text: str) -> None:
        direction, _, self.metric = text.partition(" ") if isinstance(text, str) else ("", "", "")
        if direction not in ("min", "max") or not self.metric:
            raise ConfigError(f'best must be like "min loss" or "max accuracy", not {text!r}.')
        self.text = text
        self._sign = 1 if direction == "min" else -1

    def score(self, metrics: Mapping[str, Any]) -> float:
        """Lower is better, and NaN is worst."""
        value = metrics.get(self.metric)
        if not isinstance(value, Real):
            numbers = ", ".join(name for name, found in metrics.items() if isinstance(found, Real))
            raise ConfigError(f"best names {self.metric!r}, which is no number of the validation. It has {numbers}.")
        return math.inf if math.isnan(value) else self._sign * float(value)


def require_validation(task: Task, user: str) -> None:
    if task.val_data is None:
        raise ConfigError(f"{user} needs validation. Give the Task val_data.")
