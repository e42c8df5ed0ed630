"""The Run, and the Callback that is given it."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from truefit.core.plan import Plan
from truefit.task import Task


@dataclass(eq=False, repr=False)
class Run:
    """A run, in progress or finished.

    Attributes:
        steps: the updates so far.
        epoch: the epochs that are complete.
        losses: one for each update, from step 1, across restarts.
        lr: the rate of the last update, in the optimizer's first group.
        metrics: those of the last validation: "loss" and the Task's own, with "name/" before those of a named set.
        logs: of the last update: the numbers that the step returned or logged, "grad_norm" before clipping, and
            "seconds" from fetching its batch. A number of the step's with one of these names gets "terms/" before it.
        plan: the one in use, which may have been tightened since the start.
        way: how batches are split under it, such as "gradient accumulation", and why no faster way is taken.
        peak_memory: the most bytes in use since this start, counted as a budget is, on the fullest device.
        expected_memory: the peak that the planner predicted, if it was asked.
    """

    task: Task
    optimizer: Optimizer
    plan: Plan
    run_dir: Path | None = None
    steps: int = 0
    epoch: int = 0
    losses: list[float] = field(default_factory=list)
    lr: float | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    peak_memory: int = 0
    expected_memory: int | None = None
    stopping: bool = False
    way: str = ""
    logs: dict[str, float] = field(default_factory=dict)

    @property
    def model(self) -> nn.Module:
        return self.task.model

    def stop(self) -> None:
        """Ends training after the update in hand. The run is still validated and saved."""
        self.stopping = True

    def __repr__(self) -> str:
        loss = f", loss={self.losses[-1]:.4g}" if self.losses else ""
        return f"Run(steps={self.steps}{loss}, metrics={self.metrics}, plan={self.plan})"


def terms_of(run: Run) -> dict[str, float]:
    """The part of `run.logs` that the step has named."""
    return {name: value for name, value in run.logs.items() if name not in ("grad_norm", "seconds")}


class Callback:
    """Define the methods that you need. What `state_dict` returns is saved with each checkpoint.

    Attributes:
        every_rank: on several processes, whether each runs it on the weights that it holds, or rank 0 alone.
    """

    every_rank = False

    def on_start(self, run: Run) -> None:
        """Before the first update of this start. On a resume, `load_state_dict` has been called."""

    def on_epoch_start(self, run: Run) -> None:
        """Before an epoch's first batch is loaded, and not again if a run resumes inside it."""

    def on_epoch_end(self, run: Run) -> None:
        """After an epoch's validation and scheduler step. `run.epoch` counts it. One that is cut short has no end."""

    def on_update(self, run: Run) -> None:
        """After each update. The parameters still hold its gradients."""

    def on_validation_start(self, run: Run) -> None:
        """Before each validation."""

    def on_validation_end(self, run: Run) -> None:
        """After each validation, with its results in `run.metrics`."""

    def around_validation(self, run: Run) -> AbstractContextManager[Any]:
        """A context that validation and its two hooks run in, for a change that must be undone whatever happens."""
        return nullcontext()

    def on_end(self, run: Run) -> None:
        """After the last validation and checkpoint, unless the run failed or was interrupted."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Given what `state_dict` returned."""


class Hooks:
    """Calls a hook of each callback.

    Attributes:
        own: the callbacks that this process runs.
    """

    def __init__(self, callbacks: list[Callback]) -> None:
        self.own = callbacks

    def call(self, run: Run, hook: str) -> None:
        for callback in self.own:
            if (method := getattr(callback, hook, None)) is not None:
                method(run)
