"""`find_plan`."""

from contextlib import closing

import torch
from torch import nn

from truefit.core import randomness
from truefit.core.arguments import flag, optional_whole_number, parse_memory, whole_number
from truefit.core.devices import resolve_device
from truefit.core.errors import warn
from truefit.core.modes import modes_tried
from truefit.core.plan import Plan
from truefit.core.state import modes_kept, modules_of, untouched
from truefit.core.weight_files import Stored, locate
from truefit.data.source import Source, validation_sources
from truefit.data.streams import ready_to_send
from truefit.distributed.launch import on_ranks, require_devices
from truefit.distributed.local_weights import Originals, buffers_on
from truefit.distributed.rank_context import is_in_group
from truefit.engine.offloading import weights_lent
from truefit.engine.ready_batches import ready_batches_explained
from truefit.engine.runner import Runner
from truefit.memory import gauge
from truefit.offload.storage import Tier
from truefit.planner.budget_guard import STEPS_IF_UNKNOWN, BudgetGuard
from truefit.planner.choice import Choice
from truefit.planner.spread import CANNOT_SPREAD, spread_plan
from truefit.task import Task, as_task, attached, build_optimizer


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

    `memory` is bytes, or text such as "2GB", for each of the `devices`; the default is what is free. With
    `exact=False`, a model that mixes rows is split anyway if nothing else fits. It leaves no trace, and
    raises BudgetError if no plan fits.
    """
    return _choice(task, memory, devices, steps, precision, exact, device, cached=memory is not None).plan


def explain_plan(
    task: Task | nn.Module,
    memory: float | str | None = None,
    *,
    devices: int = 1,
    steps: int | None = None,
    precision: str | None = None,
    exact: bool = True,
    device: str | torch.device = "auto",
) -> Choice:
    """The same, with the memory breakdown and the plans that were considered. It always searches."""
    return _choice(task, memory, devices, steps, precision, exact, device, cached=False)


def _choice(
    task: Task | nn.Module,
    memory: float | str | None,
    devices: int,
    steps: int | None,
    precision: str | None,
    exact: bool,
    device: str | torch.device,
    *,
    cached: bool,
) -> Choice:
    task, device, base = as_task(task), resolve_device(device), Plan(precision=precision)
    budget, steps = parse_memory(memory), optional_whole_number("steps", steps)
    train = Source(task)
    if whole_number("devices", devices) > 1:
        spread = Plan(precision=precision, exact=exact)
        # Here, where the model has its weights.
        with modes_tried(modules_of(task), [] if task.model.training else [task.model], training=True):
            if choice := _on_a_worker(task, devices, budget, spread, device):
                return choice
        warn(CANNOT_SPREAD)
    tier = Tier(device)
    with (
        ready_batches_explained(task, device),
        weights_lent(task, tier, budget, None),
        untouched(task, device) as follow,
        attached(task),
    ):
        runner = Runner(task, base, device, optimizer=follow(build_optimizer(task)), tier=tier)
        guard = BudgetGuard(runner, budget or gauge.capacity(device), may_be_inexact=not flag("exact", exact))
        guard.uses_cache = cached
        with closing(guard):
            guard.watch(train)
            for source in validation_sources(task).values():
                guard.watch(source)
            return guard.choose(None, steps or train.length() or STEPS_IF_UNKNOWN)


def _on_a_worker(task: Task, devices: int, memory: int | None, base: Plan, device: torch.device) -> Choice | None:
    """What a worker takes before it trains cannot be told from this process, which may hold much else."""

    def choose(stored: dict[str, Stored]) -> Choice | None:
        modules = modules_of(task)
        originals = Originals(task.model, stored, device)
        try:
            with buffers_on(task, device), modes_kept(modules), randomness.aside(device):
                sources = [Source(task), *validation_sources(task).values()]
                return spread_plan(task, originals, sources, devices, memory, base, device)
        finally:
            originals.put_back()

    if is_in_group():
        return choose(locate(task.model, task.weights))
    require_devices(device, devices)
    ready_to_send(task)
    return on_ranks(task, 1, device, lambda context: choose(context.stored))
