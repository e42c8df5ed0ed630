"""The Trainer: its settings, and the order in which a run is set up."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from typing import Any

import torch

from truefit.core import randomness
from truefit.core.arguments import flag, optional_whole_number, parse_memory
from truefit.core.devices import one_device, resolve_device
from truefit.core.errors import ConfigError, warn
from truefit.core.plan import Plan, as_plan
from truefit.core.state import gradients_aside, lazy_parameter, modes_kept, modules_of, placed
from truefit.core.task import Task, as_task
from truefit.data.source import Source
from truefit.engine.demand import Demand
from truefit.engine.engine import Engine
from truefit.engine.objective import Objective
from truefit.memory.gauge import PeakMeter
from truefit.planner.choice import Choice
from truefit.planner.steward import Steward
from truefit.training import supervised
from truefit.training.limits import Limits, batch_limit, check_batch_limit
from truefit.training.loop import Loop
from truefit.training.progress import Display
from truefit.training.run import Callback, Run

_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]
_STEPS_IF_UNKNOWN = 1000


class Trainer:
    """Trains a Task inside a memory budget. It stops at the first limit reached; with none, after one epoch.

    Args:
        memory: bytes, or text such as "2GB". The default is what is free.
        device: "auto" takes the accelerator if there is one.
        limit_train_batches: how much of the data an epoch takes, as a count of batches or a fraction.
        limit_val_batches: the same for validation. 0 turns it off.
        progress: whether the plan and the progress are shown on stderr.
    """

    def __init__(
        self,
        *,
        max_epochs: int | None = None,
        max_steps: int | None = None,
        memory: float | str | None = None,
        device: str | torch.device = "auto",
        devices: int = 1,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        callbacks: Iterable[Callback] = (),
        progress: bool = True,
    ) -> None:
        self.max_epochs = optional_whole_number("max_epochs", max_epochs, least=0)
        self.max_steps = optional_whole_number("max_steps", max_steps, least=0)
        self.memory = parse_memory(memory)
        self.device = resolve_device(device)
        one_device(devices)
        self.limit_train_batches = check_batch_limit("limit_train_batches", limit_train_batches)
        self.limit_val_batches = check_batch_limit("limit_val_batches", limit_val_batches)
        self.callbacks = _check_callbacks(callbacks)
        self.progress = flag("progress", progress)
        self._run: Run | None = None

    @property
    def current_epoch(self) -> int:
        return self._run.epoch if self._run else 0

    @property
    def global_step(self) -> int:
        return self._run.steps if self._run else 0

    def fit(self, task: Task, plan: Plan | None = None) -> Run:
        """Trains the Task's own model in place. With no plan, it finds one."""
        task = as_task(task)
        train, val = Source(task), self._validation_source(task)
        limits = self._limits(train, val)
        with ExitStack() as stack:
            meter = self._enter_device(stack, task, train)
            if not task.model.training:
                task.model.train()
            engine = Engine(
                task, Plan() if plan is None else as_plan(plan), self.device, lambda: limits.total_steps(train)
            )
            stack.callback(engine.gradients.clear)
            run = self._run = Run(task, engine.optimizer, engine.plan)
            display = stack.enter_context(closing(Display(self.progress, parse_memory(self.memory))))
            steward = stack.enter_context(closing(Steward(engine, parse_memory(self.memory))))
            for source, limit in ((train, limits.train_batches), (val, limits.val_batches)):
                if source is not None:
                    steward.watch(stack.enter_context(closing(source)), limit or None)
                    meter.count_workers |= source.workers > 0
            steps = limits.stated_steps(train)
            choice = _choose(steward, plan, train, steps)
            run.expected_memory = choice.footprint.total if choice.footprint else None
            display.say(choice.headline())
            display.start(run, steps)
            Loop(run, engine, steward, train, val, limits, self.callbacks, display, meter).go()
        run.peak_memory = meter.peak
        display.finished(run)
        return run

    def evaluate(self, task: Task, plan: Plan | None = None) -> dict[str, Any]:
        """The loss and the metrics on the Task's validation data."""
        task = as_task(task)
        if (val := self._validation_source(task)) is None:
            raise ConfigError("There is nothing to evaluate: the Task has no val_data, or limit_val_batches is 0.")
        limit = batch_limit(self.limit_val_batches, val)
        with ExitStack() as stack:
            self._enter_device(stack, task, val)
            engine = Engine.for_evaluation(task, Plan() if plan is None else as_plan(plan), self.device)
            stack.enter_context(gradients_aside(task.model.parameters()))
            steward = stack.enter_context(closing(Steward(engine, parse_memory(self.memory))))
            steward.watch(stack.enter_context(closing(val)), limit)
            _choose(steward, plan, val, 0)
            return supervised.evaluate(engine, steward, val, limit)

    def _validation_source(self, task: Task) -> Source | None:
        return None if task.val_data is None or self.limit_val_batches == 0 else Source(task, validation=True)

    def _limits(self, train: Source, val: Source | None) -> Limits:
        epochs = 1 if self.max_epochs is None and self.max_steps is None else self.max_epochs
        val_batches = None if val is None else batch_limit(self.limit_val_batches, val)
        return Limits(epochs, self.max_steps, batch_limit(self.limit_train_batches, train), val_batches)

    def _enter_device(self, stack: ExitStack, task: Task, source: Source) -> PeakMeter:
        """Until the stack is closed, the model is on the device, and nothing draws from the user's generators."""
        meter = stack.enter_context(PeakMeter(self.device))
        stack.enter_context(randomness.aside(self.device))
        stack.enter_context(placed(task, self.device))
        randomness.seed_all(task.seed, self.device)
        if lazy_parameter(task.model):
            with modes_kept(modules_of(task)), torch.no_grad():
                task.model.eval()
                Objective(task, self.device, None).run(Demand(source.first()).stand_in(2))
        return meter


def _choose(steward: Steward, plan: Plan | None, source: Source, steps: int | None) -> Choice:
    if plan is not None:
        return steward.accept(plan)
    if not steward.has_stated_budget and steward.plain_is_sure(source.first()):
        return Choice(Plan(), "A plain loop fits in what is free.")
    return steward.plan(_STEPS_IF_UNKNOWN if steps is None else steps)


def _check_callbacks(callbacks: Any) -> list[Callback]:
    given = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for callback in given:
        if isinstance(callback, type) or not (
            isinstance(callback, Callback) or any(hasattr(callback, h) for h in _HOOKS)
        ):
            raise ConfigError(f"callbacks holds {callback!r}. Pass instances of subclasses of truefit.Callback.")
        for name in dir(type(callback)):
            if name.startswith("on_") and name not in _HOOKS:
                warn(f"{type(callback).__name__}.{name} is never called. The hooks are {', '.join(_HOOKS)}.")
    return given
