"""The callbacks that --log asks for."""

from collections.abc import Mapping
from importlib import import_module
from numbers import Real
from typing import Any
from uuid import uuid4

from truefit.core.errors import ConfigError
from truefit.recipes.finetune.settings import Settings
from truefit.recipes.finetune.wording import cause_of
from truefit.training.logs import TensorBoard
from truefit.training.run import Callback, Run


def loggers_of(settings: Settings) -> list[Callback]:
    return [TensorBoard() if name == "tensorboard" else WeightsAndBiases(settings) for name in settings.log]


class WeightsAndBiases(Callback):
    """The account, project and mode come from wandb's own settings. A run that resumes goes on under its id."""

    def __init__(self, settings: Settings) -> None:
        try:
            self._wandb = import_module("wandb")
        except ImportError:
            raise ConfigError("--log wandb needs Weights & Biases. Run: pip install wandb") from None
        self._settings, self._id = settings, uuid4().hex
        self._run: Any = None

    def on_start(self, run: Run) -> None:
        config, out = self._settings.model_dump(mode="json"), self._settings.out.absolute()
        try:
            self._run = self._wandb.init(
                dir=out, name=out.name, id=self._id, resume="allow", config=config, reinit="create_new"
            )
        except self._wandb.Error as error:
            raise ConfigError(
                f"Weights & Biases cannot start: {cause_of(error)}. Run `wandb login`, or set WANDB_MODE=offline."
            ) from None
        self._run.define_metric("*", step_metric="step")  # its own count cannot go back to a checkpoint

    def on_update(self, run: Run) -> None:
        self._write(run, "train", run.logs | {"loss": run.losses[-1], "lr": run.lr, "peak_memory": run.peak_memory})

    def on_validation_end(self, run: Run) -> None:
        self._write(run, "validation", run.metrics)

    def state_dict(self) -> dict[str, Any]:
        return {"id": self._id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._id = state["id"]

    def close(self) -> None:
        if self._run is not None:
            self._run.finish()

    def _write(self, run: Run, group: str, values: Mapping[str, Any]) -> None:
        numbers = {f"{group}/{name}": value for name, value in values.items() if isinstance(value, Real)}
        self._run.log({"step": run.steps, **numbers})
