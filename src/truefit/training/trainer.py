"""The Trainer: its settings, and the order in which a run is set up."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from os import PathLike
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from truefit.adapters.inventory import base_can_be_rebuilt, has_adapters
from truefit.checkpoint.store import Store
from truefit.core import randomness
from truefit.core.arguments import flag, folder_path, optional_whole_number, parse_memory, whole_number
from truefit.core.devices import one_device, resolve_device
from truefit.core.errors import ConfigError, warn
from truefit.core.plan import Plan, as_plan
from truefit.core.recipe.course import Course, Position
from truefit.core.recipe.steps import attached, following
from truefit.core.state import gradients_aside, lazy_parameter, modes_kept, modules_of, placed
from truefit.core.task import Task, build_optimizer
from truefit.data.source import Source
from truefit.engine.demand import Demand
from truefit.engine.engine import Engine
from truefit.engine.objective import Objective
from truefit.memory.gauge import PeakMeter
from truefit.planner.steward import Steward
from truefit.training import supervised
from truefit.training.adapter_watch import AdapterWatch
from truefit.training.callbacks import EarlyStopping
from truefit.training.goal import Goal, require_validation
from truefit.training.inputs import Inputs, course_of, run_length
from truefit.training.interrupts import Interrupts
from truefit.training.limits import Limits, batch_limit, check_batch_limit
from truefit.training.logs import MetricsLog
from truefit.training.loop import Loop
from truefit.training.progress import Display
from truefit.training.run import Callback, Run
from truefit.training.saving import Saver, identity_of
from truefit.training.tuning.tuner import Tuner

_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]
_STEPS_IF_UNKNOWN = 1000


class Trainer:
    """Trains a Task inside a memory budget. It stops at the first limit reached; with none, after one epoch.

    Args:
        memory: bytes, or text such as "2GB". The default is what is free.
        device: "auto" takes the accelerator if there is one.
        run_dir: the folder for checkpoints and metrics.jsonl. A run that finds a checkpoint there resumes from it.
        checkpoint_every: updates between checkpoints. The default is about ten minutes.
        keep_last: how many of the latest checkpoints are kept.
        keep_best: how many of those with the best validation are kept too.
        best: what makes a validation the best, such as "max accuracy".
        validate_every: updates between validations, beside those after each epoch and at the end.
        limit_train_batches: how much of the data an epoch takes, as a count of batches or a fraction.
        limit_val_batches: the same for validation. 0 turns it off.
        auto_scale_batch_size: whether `tune` finds a batch size: False, True, "power" or "binsearch".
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
        run_dir: str | PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        keep_last: int = 3,
        keep_best: int = 1,
        best: str = "min loss",
        validate_every: int | None = None,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        callbacks: Iterable[Callback] = (),
        auto_scale_batch_size: bool | str = False,
        progress: bool = True,
    ) -> None:
        self.max_epochs = optional_whole_number("max_epochs", max_epochs, least=0)
        self.max_steps = optional_whole_number("max_steps", max_steps, least=0)
        self.memory = parse_memory(memory)
        self.device = resolve_device(device)
        one_device(devices)
        self.run_dir = None if run_dir is None else folder_path("run_dir", run_dir)
        self.checkpoint_every = optional_whole_number("checkpoint_every", checkpoint_every)
        if checkpoint_every is not None and run_dir is None:
            raise ConfigError("checkpoint_every has nowhere to save. Give the Trainer a run_dir.")
        self._keep = whole_number("keep_last", keep_last), whole_number("keep_best", keep_best, least=0)
        self._goal = Goal(best)
        self.validate_every = optional_whole_number("validate_every", validate_every)
        self.limit_train_batches = check_batch_limit("limit_train_batches", limit_train_batches)
        self.limit_val_batches = check_batch_limit("limit_val_batches", limit_val_batches)
        self.callbacks = _check_callbacks(callbacks)
        self.progress = flag("progress", progress)
        self.auto_scale_batch_size = auto_scale_batch_size
        self._run: Run | None = None
        self._inputs = Inputs()

    @property
    def current_epoch(self) -> int:
        return self._run.epoch if self._run else 0

    @property
    def global_step(self) -> int:
        return self._run.steps if self._run else 0

    @property
    def datamodule(self) -> Any:
        return self._inputs.datamodule

    @property
    def train_dataloader(self) -> DataLoader[Any] | None:
        """The training data that the trainer was last given, at the batch size that it now has."""
        return self._inputs.loader()

    @property
    def val_dataloaders(self) -> list[DataLoader[Any]]:
        return [] if (loader := self._inputs.loader(validation=True)) is None else [loader]

    @property
    def tuner(self) -> Tuner:
        return Tuner(self)

    def tune(
        self,
        model: Task | nn.Module,
        train_dataloaders: Any = None,
        datamodule: Any = None,
        scale_batch_size_kwargs: Mapping[str, Any] | None = None,
        lr_find_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Runs the batch-size finder if `auto_scale_batch_size` is set, then the rate finder if it has arguments.

        The result has "scale_batch_size" and "lr_find" for those that ran. A datamodule may come second.
        """
        if train_dataloaders is not None and datamodule is not None:
            raise ConfigError("tune takes train_dataloaders or a datamodule, not both.")
        data = datamodule if train_dataloaders is None else train_dataloaders
        found: dict[str, Any] = {}
        if self.auto_scale_batch_size:
            mode = "power" if self.auto_scale_batch_size is True else self.auto_scale_batch_size
            options = {"mode": mode, **(scale_batch_size_kwargs or {})}
            found["scale_batch_size"] = self.tuner.scale_batch_size(model, data, **options)
        if lr_find_kwargs is not None:
            found["lr_find"] = self.tuner.lr_find(model, datamodule=data, **lr_find_kwargs)
        if not found:
            self._inputs.take(model, data)
        return found

    def fit(self, task: Task | nn.Module, plan: Plan | None = None, *, datamodule: Any = None) -> Run:
        """Trains the model of a Task, or of what `Task.of` takes, in place. With no plan, it finds one."""
        task = self._inputs.take(task, datamodule)
        train, val = Source(task), self._validation_source(task)
        limits, course = self._limits(task, train, val), self._course(task)
        if self.validate_every is not None:
            require_validation(task, "validate_every")
        if val is None and task.val_data is not None and any(isinstance(c, EarlyStopping) for c in self.callbacks):
            warn("EarlyStopping will never stop this run: limit_val_batches=0 turns validation off.")
        with ExitStack() as stack:
            interrupts = stack.enter_context(Interrupts())
            stack.enter_context(following(task, course))
            meter = self._enter_device(stack, task, train)
            if not task.model.training:
                task.model.train()
            engine, saver = self._engine_and_saver(stack, task, train, limits)
            steward = self._steward(stack, engine, plan, {train: limits.train_batches, val: limits.val_batches})
            meter.count_workers = any(source.workers for source in (train, val) if source)
            run = self._run = Run(task, engine.optimizer, engine.plan, self.run_dir)
            display = stack.enter_context(closing(Display(self.progress, parse_memory(self.memory))))
            callbacks = [*self._own_callbacks(task), *self.callbacks]
            loop = Loop(run, engine, steward, train, val, limits, callbacks, display, meter, interrupts, saver)
            course.position = loop.position

            steps, saved = limits.stated_steps(train), saver.resume() if saver else None
            to_go = (_STEPS_IF_UNKNOWN if steps is None else steps) - (saved["engine"]["steps"] if saved else 0)
            with attached(task):
                choice = steward.choose(plan, to_go, saved and saved["steward"])
            if saved:
                loop.load_state_dict(saved)
                display.say(f"Resuming from step {run.steps}: {saved['path']}", always=True)
            del saved
            loop.start(stack)
            choice = steward.reconsider(choice) if self.callbacks else choice  # they may have taken memory
            run.expected_memory = choice.footprint.total if choice.footprint else None
            display.say(choice.headline())
            display.start(run, steps)
            if saver:
                interrupts.hold()
            loop.go()
        run.peak_memory = meter.peak
        display.finished(run)
        return run

    def evaluate(self, task: Task | nn.Module, plan: Plan | None = None, *, datamodule: Any = None) -> dict[str, Any]:
        """The loss and the metrics on the Task's validation data."""
        task = self._inputs.take(task, datamodule)
        if (val := self._validation_source(task)) is None:
            raise ConfigError("There is nothing to evaluate: the Task has no val_data, or limit_val_batches is 0.")
        limit = batch_limit(self.limit_val_batches, val)
        course = self._course(task)
        if self._run and self._run.model is task.model:
            course.position = partial(Position, self.current_epoch, 0, self.global_step)
        with following(task, course), ExitStack() as stack:
            self._enter_device(stack, task, val)
            stack.enter_context(gradients_aside(task.model.parameters()))
            engine = Engine.for_evaluation(task, Plan(), self.device)
            steward = self._steward(stack, engine, plan, {val: limit})
            steward.choose(plan, 0)
            return supervised.evaluate(engine, steward, val, limit)

    def _engine_and_saver(
        self, stack: ExitStack, task: Task, train: Source, limits: Limits
    ) -> tuple[Engine, Saver | None]:
        optimizer = build_optimizer(task)
        identity = identity_of(task, train, optimizer) if self.run_dir else {}
        engine = Engine(task, Plan(), self.device, lambda: limits.total_steps(train), optimizer)
        stack.callback(engine.gradients.clear)
        if self.run_dir is None:
            return engine, None
        keep_frozen = not base_can_be_rebuilt(task.model)
        store = Store(self.run_dir, keep_last=self._keep[0], keep_best=self._keep[1], keep_frozen=keep_frozen)
        stack.enter_context(store.locked())
        return engine, Saver(store, engine, identity, self.checkpoint_every, self._goal, self._keep[1])

    def _steward(
        self, stack: ExitStack, engine: Engine, plan: Plan | None, limits: dict[Source | None, int | None]
    ) -> Steward:
        if plan is not None:
            engine.use(as_plan(plan))
        steward = stack.enter_context(closing(Steward(engine, parse_memory(self.memory))))
        for source, limit in limits.items():
            if source is not None:
                steward.watch(stack.enter_context(closing(source)), limit or None)
        return steward

    def _own_callbacks(self, task: Task) -> Iterator[Callback]:
        if self.run_dir is not None:
            yield MetricsLog(self.run_dir / "metrics.jsonl")
        if has_adapters(task.model):
            yield AdapterWatch()

    def _validation_source(self, task: Task) -> Source | None:
        return None if task.val_data is None or self.limit_val_batches == 0 else Source(task, validation=True)

    def _course(self, task: Task) -> Course:
        return course_of(task, self.max_epochs, self.max_steps, self.limit_train_batches)

    def _limits(self, task: Task, train: Source, val: Source | None) -> Limits:
        epochs, steps = run_length(task, self.max_epochs, self.max_steps)
        val_batches = None if val is None else batch_limit(self.limit_val_batches, val)
        return Limits(epochs, steps, batch_limit(self.limit_train_batches, train), val_batches, self.validate_every)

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
