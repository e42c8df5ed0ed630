"""Early stopping, and an average of the weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from truefit.checkpoint.loading import find_checkpoint
from truefit.core.absent import is_absent
from truefit.core.arguments import whole_number
from truefit.core.errors import CheckpointError, ConfigError
from truefit.training.monitor import Monitor, require_validation
from truefit.training.run import Callback, Run


class EarlyStopping(Callback):
    """Stops after `patience` validations in a row that do not beat the best by more than `min_delta`."""

    def __init__(self, patience: int = 3, *, best: str = "min loss", min_delta: float = 0.0) -> None:
        if not isinstance(min_delta, int | float) or not min_delta >= 0:
            raise ConfigError(f"min_delta must be a number of 0 or more, not {min_delta!r}.")
        self._patience, self._monitor, self._min_delta = whole_number("patience", patience), Monitor(best), min_delta
        self._best, self._waited = math.inf, 0

    def on_start(self, run: Run) -> None:
        require_validation(run.task, "EarlyStopping")
        if run.steps == 0:
            self._best, self._waited = math.inf, 0
        if self._waited >= self._patience:
            run.stop()

    def on_validation_end(self, run: Run) -> None:
        score = self._monitor.score(run.metrics)
        self._best, self._waited = (
            (score, 0) if score < self._best - self._min_delta else (self._best, self._waited + 1)
        )
        if self._waited >= self._patience:
            run.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._waited = state["best"], state["waited"]


class WeightAverage(Callback):
    """An exponential moving average of the trained weights, which starts from those after the first update.

    Validation scores the average, and at the end the model holds it. Buffers are not averaged.
    """

    every_rank = True

    def __init__(self, decay: float = 0.999) -> None:
        if not isinstance(decay, int | float) or not 0 <= decay < 1:
            raise ConfigError(f"decay must be at least 0 and below 1, not {decay!r}.")
        self._decay = decay
        self._average: dict[str, Tensor] = {}

    @classmethod
    def load_weights(cls, model: nn.Module, run_dir: str | PathLike[str], which: str | int = "last") -> int:
        """Like `truefit.load_weights`, with the average in place of the weights that training goes on from."""
        checkpoint = find_checkpoint(run_dir, which)
        if (state := checkpoint.entry("callbacks").get(cls.__name__)) is None:
            raise CheckpointError(f"{checkpoint.path} holds no average: its run had no {cls.__name__} callback.")
        checkpoint.restore_model(model)
        _copy(state["average"], model)
        return checkpoint.step

    def on_start(self, run: Run) -> None:
        saved = self._average if run.steps else {}
        self._average = {}
        for name, weight in run.model.named_parameters():
            if weight.requires_grad and not is_absent(weight):
                # In 16 bits, a step of a thousandth would be rounded away.
                wide = torch.promote_types(weight.dtype, torch.float32)
                self._average[name] = saved.pop(name, weight.detach()).to(weight.device, wide, copy=True)

    def on_update(self, run: Run) -> None:
        share = 1 if run.steps == 1 else 1 - self._decay
        for name, average in self._average.items():
            average.lerp_(run.model.get_parameter(name).detach().to(average.dtype), share)

    @contextmanager
    def around_validation(self, run: Run) -> Iterator[None]:
        weights = {name: run.model.get_parameter(name) for name in self._average}
        trained = {name: weight.data for name, weight in weights.items()}
        try:
            for name, weight in weights.items():
                weight.data = self._average[name].to(weight.dtype)
            yield
        finally:
            for name, weight in weights.items():
                weight.data = trained[name]

    def on_end(self, run: Run) -> None:
        _copy(self._average, run.model)

    def state_dict(self) -> dict[str, Any]:
        return {"average": self._average}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._average = state["average"]


def _copy(average: dict[str, Tensor], model: nn.Module) -> None:
    for name, value in average.items():
        model.get_parameter(name).detach().copy_(value)
