"""Stepping a Task's scheduler at the right moments, and taking it up again on a resume."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from truefit.checkpoint.encoding import can_encode
from truefit.core.errors import ConfigError, warn
from truefit.core.optimizers import schedulers_in
from truefit.task import Task, build_scheduler


class Schedule:
    def __init__(self, task: Task, optimizer: Optimizer, total_steps: Callable[[], int] | None) -> None:
        """With no `total_steps` there is no scheduler."""
        self._optimizer, self._each_update = optimizer, task.scheduler_interval == "update"
        self._total: int | None = None  # if the scheduler asked for it
        self._steps = 0

        def tell() -> int:
            assert total_steps is not None
            self._total = total_steps() if self._total is None else self._total
            return self._total

        self.scheduler: Any = build_scheduler(task, optimizer, tell) if total_steps else None
        if self._follows_validation() and task.val_data is None:
            raise ConfigError("ReduceLROnPlateau follows the validation loss. Give the Task val_data.")
        # Copied, since a rate that is a tensor is changed in place.
        self._first_settings = [
            {key: copy.deepcopy(value) if key == "lr" else value for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]
        # A module's own schedulers may follow validation, and check a saved state themselves.
        self._replayable = task.recipe is None and not self._follows_validation()
        built = self._state() if task.recipe is None else {}
        self._built = {str(key): repr(value) for key, value in built.items() if can_encode(value)}

    def after_update(self) -> None:
        if self._each_update:
            self._step()

    def after_epoch(self, metrics: dict[str, Any] | None) -> None:
        if not self._each_update:
            with warnings.catch_warnings():  # after a resume, the optimizer's steps were another process's
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                self._step()
        for scheduler in schedulers_in(self.scheduler):
            if isinstance(scheduler, ReduceLROnPlateau) and metrics is not None:
                # A schedule that waits for a figure to rise cannot mean a loss.
                others = [name for name in metrics if name.rpartition("/")[2] != "loss"]
                scheduler.step(metrics[others[0] if scheduler.mode == "max" and others else "loss"])

    def state_dict(self) -> dict[str, Any]:
        state = self._state()
        kept = state and (not self._replayable or can_encode(state))
        return {"state": state if kept else None, "steps": self._steps, "total": self._total, "built": self._built}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Call it after the optimizer's. A scheduler with no saved state, or now built otherwise, is replayed."""
        stretched = None not in (saved["total"], self._total) and saved["total"] != self._total
        changed = [key for key, then in saved["built"].items() if self._built.get(key, then) != then]
        if saved["state"] is not None and (not (stretched or changed) or self._follows_validation()):
            now = self._state()
            self.scheduler.load_state_dict(saved["state"] | {key: now[key] for key in changed})
        elif self.scheduler is not None:
            for group, settings in zip(self._optimizer.param_groups, self._first_settings, strict=True):
                group.update(settings)
            with warnings.catch_warnings(action="ignore"):  # of steps with no step of the optimizer between
                for _ in range(min(saved["steps"], self._total or saved["steps"])):
                    self._step()
        self._steps = saved["steps"]
        if stretched and not self._follows_validation():
            warn(f"The schedule was for {saved['total']} steps. The run goes on along one for {self._total}.")
        elif changed:
            warn(f"The scheduler's {', '.join(changed)} has changed. The run goes on along the new schedule.")

    def _state(self) -> dict[str, Any]:
        state = self.scheduler.state_dict() if hasattr(self.scheduler, "state_dict") else None
        return state if isinstance(state, dict) else {}

    def _follows_validation(self) -> bool:
        return any(isinstance(each, ReduceLROnPlateau) for each in schedulers_in(self.scheduler))

    def _step(self) -> None:
        if self.scheduler is not None and not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()
            self._steps += 1
