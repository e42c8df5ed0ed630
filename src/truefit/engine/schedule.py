"""Stepping a Task's scheduler at the right moments, and taking it up again on a resume."""

import warnings
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from truefit.core.errors import ConfigError, warn
from truefit.core.task import Task, build_scheduler


class Schedule:
    def __init__(self, task: Task, optimizer: Optimizer, total_steps: Callable[[], int] | None) -> None:
        """With no `total_steps` there is no scheduler."""
        self._optimizer, self._each_update = optimizer, task.scheduler_interval == "update"
        self._total: int | None = None  # if the scheduler asked for it
        self._steps = 0

        def tell() -> int:
            assert total_steps is not None
            self._total = total_steps()
            return self._total

        self.scheduler: Any = build_scheduler(task, optimizer, tell) if total_steps else None
        if self._follows_validation() and task.val_data is None:
            raise ConfigError("ReduceLROnPlateau follows the validation loss. Give the Task val_data.")
        self._first_settings = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]

    def after_update(self) -> None:
        if self._each_update and not self._follows_validation():
            self._step()

    def after_epoch(self, metrics: dict[str, Any] | None) -> None:
        if not self._follows_validation():
            if not self._each_update:
                self._step()
        elif metrics is not None:
            # A schedule that waits for a figure to rise cannot mean the loss.
            others = [name for name in metrics if name != "loss"]
            self.scheduler.step(metrics[others[0] if self.scheduler.mode == "max" and others else "loss"])

    def state_dict(self) -> dict[str, Any]:
        state = self.scheduler.state_dict() if hasattr(self.scheduler, "state_dict") else None
        return {"state": state, "steps": self._steps, "total": self._total}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Call it after the optimizer's. A scheduler that has no state, or is now of another length, is replayed."""
        stretched = None not in (saved["total"], self._total) and saved["total"] != self._total
        if saved["state"] is not None and (not stretched or self._follows_validation()):
            self.scheduler.load_state_dict(saved["state"])
            self._steps = saved["steps"]
        elif self.scheduler is not None:
            for group, settings in zip(self._optimizer.param_groups, self._first_settings, strict=True):
                group.update(settings)
            with warnings.catch_warnings(action="ignore"):  # of steps with no step of the optimizer between
                for _ in range(min(saved["steps"], self._total or saved["steps"])):
                    self._step()
            if stretched:
                warn(f"The schedule was for {saved['total']} steps. The run goes on along one for {self._total}.")

    def _follows_validation(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau)

    def _step(self) -> None:
        if self.scheduler is not None:
            self.scheduler.step()
            self._steps += 1
