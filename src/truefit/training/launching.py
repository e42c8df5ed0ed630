"""A Trainer's run on several processes, as the process that calls it sees it."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from truefit.checkpoint.loading import find_checkpoint
from truefit.core.errors import CheckpointError, warn
from truefit.core.modes import adopt_modes
from truefit.core.optimizers import copy_of, settings_of
from truefit.core.plan import Plan
from truefit.core.state import modules_of
from truefit.distributed.launch import on_ranks
from truefit.distributed.rank_context import RankContext, is_in_group
from truefit.distributed.shipping import Known
from truefit.task import Task, build_optimizer, outside_parameters
from truefit.training.interrupts import Interrupted, Interrupts
from truefit.training.run import Callback, Run

_NOT_SENT_BACK = ("task", "optimizer")


def fit_on_ranks(
    task: Task,
    processes: int,
    device: torch.device,
    timeout: float,
    callbacks: Sequence[Callback],
    fit: Callable[[RankContext], Run],
    *,
    saves: bool,
) -> Run:
    """Afterwards the model, the callbacks and the Run are as if this process had been rank 0."""
    if is_in_group():
        return on_ranks(task, processes, device, fit, timeout=timeout)

    def work(context: RankContext) -> Any:
        run = fit(context)
        figures = {field.name: getattr(run, field.name) for field in fields(run) if field.name not in _NOT_SENT_BACK}
        modes = [module.training for module in modules_of(task)]
        outside = [parameter.detach() for parameter in outside_parameters(task, run.optimizer)]
        return (
            figures,
            settings_of(run.optimizer),
            modes,
            outside,
            [_attributes(callback, Known(task), run) for callback in callbacks],
        )

    with Interrupts() as interrupts:
        interrupts.defer(saves=saves)
        try:
            figures, settings, modes, outside, attributes = on_ranks(
                task, processes, device, work, timeout=timeout, trains=True, pending_signal=lambda: interrupts.pending
            )
        except (KeyboardInterrupt, SystemExit):
            if interrupts.pending is None or interrupts.delivered:
                raise
            raise Interrupted from None  # the workers have stopped for the signal, which now takes effect here
    optimizer = build_optimizer(task)
    if not callable(task.optimizer) and optimizer.state:
        warn(
            "The workers have trained copies of the optimizer, so its state is now older than the weights. "
            "To train further, resume from a run_dir, or build a new optimizer."
        )
    # A ready one stays as it was built, so that the same Task resumes.
    run = Run(task, optimizer if callable(task.optimizer) else copy_of(optimizer, task.model.modules()), **figures)
    for parameter, values in zip(outside_parameters(task, run.optimizer), outside, strict=True):
        parameter.data.copy_(values)
    for group, own in zip(run.optimizer.param_groups, settings, strict=False):
        group.update(own)
    modules = modules_of(task)[: len(modes)]
    adopt_modes(modules, modes[: len(modules)])
    for callback, own in zip(callbacks, attributes, strict=True):
        _set_attributes(
            callback, {name: run if data is None else Known(task).loads(data) for name, data in own.items()}
        )
    return run


def saved_plan(run_dir: Path | None, budget: int | None, processes: int) -> Plan | None:
    """The plan that the run in this folder had found for the same budget and devices."""
    with suppress(CheckpointError), warnings.catch_warnings(action="ignore"):  # resuming says what is wrong
        if run_dir is not None:
            saved = find_checkpoint(run_dir, "last").entry("steward")
            if (
                saved["request"][:2] == [None, budget]
                and (plan := Plan.from_json(saved["plan"])).processes == processes
            ):
                return plan
    return None


def _attributes(callback: Callback, known: Known, run: Run) -> dict[str, bytes | None]:
    """Those that hold data and can be sent. None stands for the Run."""
    found: dict[str, bytes | None] = {}
    for name, value in getattr(callback, "__dict__", {}).items():
        if not inspect.isroutine(value) and not (getattr(callback, "every_rank", False) and run.plan.is_spread):
            with suppress(Exception):  # such as an open file
                found[name] = None if value is run else known.dumps(value)
    return found


def _set_attributes(callback: Callback, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        own = vars(callback).get(name)
        # In place, since the user may hold the list or dict that the callback was given.
        if isinstance(own, list) and isinstance(value, list):
            own[:] = list(value)
        elif isinstance(own, dict) and isinstance(value, dict) and own is not value:
            own.clear()
            own.update(value)
        else:
            vars(callback)[name] = value
