"""`find_plan`."""

from contextlib import closing

import torch
from torch import nn

from truefit.core.arguments import flag, optional_whole_number, parse_memory
from truefit.core.devices import one_device, resolve_device
from truefit.core.plan import Plan
from truefit.core.recipe.steps import attached
from truefit.core.state import untouched
from truefit.core.task import Task, as_task
from truefit.data.source import Source
from truefit.engine.engine import Engine
from truefit.memory import gauge
from truefit.planner.choice import Choice
from truefit.planner.steward import Steward

_STEPS_OF_AN_ENDLESS_EPOCH = 1000


def find_plan(
    task: Task | nn.Module,
    memory: float | str | None = None,
    *,
    devices: int = 1,
    steps: int | None = None,
    precision: str | None = None,
    exact: bool = True,
    device: str | torch.device = "auto",
) -> Plan:
    """The Plan that is fastest over `steps` updates (default: an epoch) and stays inside `memory`.

    `memory` is bytes, or text such as "2GB"; the default is what is free. With `exact=False`, a model that mixes rows
    is split anyway if nothing else fits. It leaves no trace, and raises BudgetError if no plan fits.
    """
    one_device(devices)
    return explain_plan(task, memory, steps=steps, precision=precision, exact=exact, device=device).plan


def explain_plan(
    task: Task | nn.Module,
    memory: float | str | None = None,
    *,
    steps: int | None = None,
    precision: str | None = None,
    exact: bool = True,
    device: str | torch.device = "auto",
) -> Choice:
    """The same, with the memory breakdown and the plans that were considered."""
    task, device, base = as_task(task), resolve_device(device), Plan(precision=precision)
    budget, steps = parse_memory(memory) or gauge.capacity(device), optional_whole_number("steps", steps)
    train = Source(task)
    with untouched(task, device), attached(task):
        steward = Steward(Engine(task, base, device), budget, may_be_inexact=not flag("exact", exact))
        with closing(steward):
            steward.watch(train)
            if task.val_data is not None:
                steward.watch(Source(task, validation=True))
            return steward.choose(None, steps or train.length() or _STEPS_OF_AN_ENDLESS_EPOCH)
