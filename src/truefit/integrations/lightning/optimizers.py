"""`configure_optimizers`, taken apart into a Task's optimizer and scheduler."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from truefit.core.errors import CheckpointError, ConfigError
from truefit.core.state import Attributes
from truefit.integrations.lightning.run_info import Position
from truefit.integrations.lightning.steps import Recipe

# Schedulers are made with their optimizer and asked for later. They wait on it, so that nothing here keeps it alive.
_WAITING = "_truefit_schedulers"


class _Scheduled(NamedTuple):
    scheduler: Any
    interval: str
    monitor: str | None  # for ReduceLROnPlateau alone


class Optimization:
    """Calls `configure_optimizers` once to see its form, and again for each optimizer that is built."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        before = Attributes([recipe.module])
        try:
            self._forms = [entry._replace(scheduler=None) for entry in self._configure()[1]]
        finally:
            before.restore()

    def task_arguments(self) -> dict[str, Any]:
        if not self._forms:
            return {"optimizer": self._optimizer}
        # A schedule that asks for `total_steps` is fitted anew when a resumed run is made longer.
        scheduler = self._scheduler_of_length if self._recipe.trainer.length_was_read else self._scheduler
        interval = "update" if self._forms[0].interval == "step" else "epoch"
        return {"optimizer": self._optimizer, "scheduler": scheduler, "scheduler_interval": interval}

    def _optimizer(self, _: Any) -> Optimizer:
        recipe = self._recipe
        if not recipe.has_run:
            recipe.run_info.position = Position
        optimizer, scheduled = self._configure()
        if scheduled:
            vars(optimizer)[_WAITING] = scheduled, [group["lr"] for group in optimizer.param_groups]
            for group in optimizer.param_groups:  # as it is before a scheduler is built
                group["lr"] = group.get("initial_lr", group["lr"])
        recipe.trainer.note(optimizer, [entry.scheduler for entry in scheduled])
        if not recipe.has_run:
            self._count_steps(optimizer)
        return optimizer

    def _scheduler(self, optimizer: Optimizer) -> "Schedulers":
        scheduled, rates = vars(optimizer).pop(_WAITING, ([], []))
        for group, rate in zip(optimizer.param_groups, rates, strict=False):
            group["lr"] = rate
        kind = PlateauSchedulers if self._forms[0].monitor else Schedulers
        return kind(self._recipe, optimizer, scheduled)

    def _scheduler_of_length(self, optimizer: Optimizer, total_steps: int) -> "Schedulers":
        return self._scheduler(optimizer)

    def _configure(self) -> tuple[Optimizer, list[_Scheduled]]:
        with self._recipe.attached():
            return _taken_apart(self._recipe.module.configure_optimizers())

    def _count_steps(self, optimizer: Optimizer) -> None:
        """With no Trainer to say where the run stands, as in `verify`, the optimizer's own steps do."""
        run_info, steps, length = self._recipe.run_info, itertools.count(1), 0
        with suppress(TypeError):
            length = len(self._recipe.trainer.train_dataloader)

        def count(*_: Any) -> None:
            made = next(steps)
            epoch, batch = divmod(made, length or made + 1)
            run_info.position = lambda: Position(epoch, batch, made)

        optimizer.register_step_post_hook(count)


class Schedulers:
    """The module's schedulers as one. Their functions may read `self.trainer` whenever they are stepped."""

    def __init__(self, recipe: Recipe, optimizer: Optimizer, scheduled: list[_Scheduled]) -> None:
        self.optimizer, self._recipe, self._scheduled = optimizer, recipe, scheduled

    def step(self, *_: Any, **__: Any) -> None:
        with self._recipe.attached():
            for scheduler, _interval, monitor in self._scheduled:
                scheduler.step(*([self._watched(monitor)] if monitor else []))

    def state_dict(self) -> dict[str, Any]:
        return {"kinds": self._kinds(), "states": [entry.scheduler.state_dict() for entry in self._scheduled]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["kinds"] != self._kinds():
            raise CheckpointError(
                f"The checkpoint was trained with {state_dict['kinds']}, and configure_optimizers now returns "
                f"{self._kinds()}. Put the scheduler back, or start in a new run_dir."
            )
        for entry, state in zip(self._scheduled, state_dict["states"], strict=True):
            entry.scheduler.load_state_dict(state)

    def _kinds(self) -> str:
        return " and ".join(type(entry.scheduler).__name__ for entry in self._scheduled)

    def _watched(self, monitor: str) -> Any:
        metrics = self._recipe.run_info.position().metrics
        if monitor not in metrics:
            raise ConfigError(
                f"ReduceLROnPlateau monitors {monitor!r}, and the validation has {', '.join(metrics)}. "
                "Log that name in validation_step, or monitor one of these."
            )
        return metrics[monitor]


class PlateauSchedulers(Schedulers, ReduceLROnPlateau):
    """By its class it is stepped after each epoch's validation. Each scheduler picks its own figure."""

    mode = "min"


def _taken_apart(found: Any) -> tuple[Optimizer, list[_Scheduled]]:
    optimizers: list[Any] = []
    schedulers: Sequence[Any] = []
    monitor = None
    parts = list(found) if isinstance(found, list | tuple) else [found]
    if len(parts) == 2 and isinstance(parts[0], list | tuple):
        optimizers, schedulers = list(parts[0]), parts[1] if isinstance(parts[1], list | tuple) else [parts[1]]
    else:
        for part in parts:
            config = part if isinstance(part, Mapping) else {"optimizer": part}
            if unknown := config.keys() - {"optimizer", "lr_scheduler", "monitor"}:
                raise ConfigError(
                    f"configure_optimizers returned a dict with {', '.join(sorted(unknown))}, which would be ignored. "
                    'Its keys are "optimizer", "lr_scheduler" and "monitor".'
                )
            optimizers.append(config.get("optimizer"))
            schedulers = [*schedulers, *([config["lr_scheduler"]] if config.get("lr_scheduler") else [])]
            monitor = config.get("monitor")
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise ConfigError(
            f"configure_optimizers returned {', '.join(type(part).__name__ for part in parts) or 'nothing'}. Return an "
            'optimizer, ([optimizer], [scheduler]), or {"optimizer": optimizer, "lr_scheduler": scheduler}.'
        )
    if len(optimizers) > 1:
        raise ConfigError(
            f"configure_optimizers returned {len(optimizers)} optimizers, and truefit trains with one optimizer. "
            "For several rates, give one optimizer several parameter groups."
        )
    scheduled = [_scheduled(scheduler, monitor) for scheduler in schedulers]
    if len({(entry.interval, entry.monitor is None) for entry in scheduled}) > 1:
        raise ConfigError(
            "configure_optimizers returned schedulers that step at different moments. Give them one interval, "
            "or join them with SequentialLR."
        )
    return optimizers[0], scheduled


def _scheduled(given: Any, monitor: str | None) -> _Scheduled:
    config = given if isinstance(given, Mapping) else {"scheduler": given}
    scheduler, interval = config.get("scheduler"), config.get("interval", "epoch")
    if not all(hasattr(scheduler, method) for method in ("step", "state_dict", "load_state_dict")):
        raise ConfigError(
            f"configure_optimizers returned {type(scheduler).__name__} as a scheduler. Give one with step, state_dict "
            'and load_state_dict, alone or as {"scheduler": scheduler, "interval": "step"}.'
        )
    plateau = config.get("reduce_on_plateau", isinstance(scheduler, ReduceLROnPlateau))
    if interval not in (intervals := ("epoch",) if plateau else ("step", "epoch")):
        raise ConfigError(f"The interval of {type(scheduler).__name__} is {interval!r}. Use {' or '.join(intervals)}.")
    if config.get("frequency", 1) != 1:
        raise ConfigError(
            f"The scheduler has frequency={config['frequency']}, and truefit steps it at every interval. "
            "Leave frequency out, and stretch the schedule itself."
        )
    return _Scheduled(scheduler, interval, (config.get("monitor") or monitor or "loss") if plateau else None)
