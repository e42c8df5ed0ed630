"""The Trainer: its settings, and the order in which a run is set up."""

import copy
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
from truefit.core.arguments import flag, folder_path, optional_whole_number, parse_memory, positive_number, whole_number
from truefit.core.devices import resolve_device
from truefit.core.errors import ConfigError, PlanError, warn
from truefit.core.modes import modes_tried
from truefit.core.placement import Follow, placed
from truefit.core.plan import Plan, as_plan
from truefit.core.state import gradients_aside, lazy_parameter, modules_of
from truefit.data.marks import DataMarks
from truefit.data.source import Source
from truefit.data.streams import ready_to_send
from truefit.distributed.launch import TIMEOUT, on_ranks
from truefit.distributed.mesh import Mesh
from truefit.distributed.rank_context import RankContext
from truefit.engine.metrics import unsynced
from truefit.engine.objective import Objective
from truefit.engine.offloading import weights_lent
from truefit.engine.ready_batches import ready_batches_explained
from truefit.integrations.lightning.run_info import Position, RunInfo
from truefit.memory import heap
from truefit.memory.gauge import PeakMeter
from truefit.offload.storage import Tier
from truefit.planner.batch_shape import BatchShape
from truefit.planner.budget_guard import STEPS_IF_UNKNOWN, BudgetGuard
from truefit.planner.choice import Choice
from truefit.planner.disk import Checkpoints
from truefit.task import Task, attached, build_optimizer, following
from truefit.training.adapter_check import UnusedAdapterCheck
from truefit.training.callbacks import EarlyStopping
from truefit.training.inputs import Inputs
from truefit.training.journal import Journal
from truefit.training.launching import fit_on_ranks
from truefit.training.limits import Limits, batch_limit, check_batch_limit, run_info_of, run_length
from truefit.training.logs import MetricsLog
from truefit.training.loop import Loop
from truefit.training.monitor import Monitor, require_validation
from truefit.training.optimizers import rewound
from truefit.training.progress import Display
from truefit.training.run import Callback, Run
from truefit.training.run_report.files import METRICS
from truefit.training.saving import Saver, identity_of
from truefit.training.strategy import CannotSpread, DistributedStrategy, Strategy
from truefit.training.task_engine import TaskEngine
from truefit.training.tuning.tuner import Tuner
from truefit.training.validation import Validation

_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


class Trainer:
    """Trains a Task inside a memory budget. It stops at the first limit reached; with none, after one epoch.

    Args:
        memory: bytes, or text such as "2GB". The default is what is free.
        device: "auto" takes the accelerator if there is one.
        devices: how many a plan that is found may use, each with a process of its own. `memory` holds for each.
        run_dir: the folder for checkpoints and logs. A run that finds a checkpoint there resumes from it.
        checkpoint_every: updates between checkpoints. The default is about ten minutes.
        keep_last: how many of the latest checkpoints are kept.
        keep_best: how many of those with the best validation are kept too.
        best: what makes a validation the best, such as "max accuracy".
        validate_every: updates between validations, beside those after each epoch and at the end.
        limit_train_batches: how much of the data an epoch takes, as a count of batches or a fraction.
        limit_val_batches: the same for each validation set. 0 turns it off.
        auto_scale_batch_size: whether `tune` finds a batch size: False, True, "power" or "binsearch".
        progress: whether the plan and the progress are shown on stderr.
        worker_timeout: the seconds that one process waits for another, before that is taken to have hung.
        offload_dir: the folder for what the plan offloads. The default is `run_dir`, or else the user's cache folder.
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
        worker_timeout: float = TIMEOUT,
        offload_dir: str | PathLike[str] | None = None,
    ) -> None:
        self.max_epochs = optional_whole_number("max_epochs", max_epochs, least=0)
        self.max_steps = optional_whole_number("max_steps", max_steps, least=0)
        self.memory = parse_memory(memory)
        self.device = resolve_device(device)
        self.devices = whole_number("devices", devices)
        self.worker_timeout = positive_number("worker_timeout", worker_timeout)
        self.run_dir = None if run_dir is None else folder_path("run_dir", run_dir)
        self.offload_dir = None if offload_dir is None else folder_path("offload_dir", offload_dir)
        self.checkpoint_every = optional_whole_number("checkpoint_every", checkpoint_every)
        if checkpoint_every is not None and run_dir is None:
            raise ConfigError("checkpoint_every has nowhere to save. Give the Trainer a run_dir.")
        self._keep = whole_number("keep_last", keep_last), whole_number("keep_best", keep_best, least=0)
        self._monitor = Monitor(best)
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
        return self._inputs.train_loader()

    @property
    def val_dataloaders(self) -> list[DataLoader[Any]]:
        return self._inputs.validation_loaders()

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
        if self.validate_every is not None:
            require_validation(task, "validate_every")
        stops_early = any(isinstance(callback, EarlyStopping) for callback in self.callbacks)
        if self.limit_val_batches == 0 and task.val_data is not None and stops_early:
            warn("EarlyStopping will never stop this run: limit_val_batches=0 turns validation off.")
        if not task.model.training:  # here, since a worker starts without the weights that `train` may unfold
            task.model.train()
        if (processes := self._processes(plan)) > 1:
            worker = self._for_workers(task)
            try:
                self._run = fit_on_ranks(
                    task,
                    processes,
                    self.device,
                    self.worker_timeout,
                    self.callbacks,
                    lambda context: worker._fit(task, worker._strategy(context, plan)),
                    saves=self.run_dir is not None,
                )
                return self._run
            except CannotSpread as cause:
                warn(str(cause))
        return self._fit(task, Strategy(self.device, plan))

    def evaluate(self, task: Task | nn.Module, plan: Plan | None = None, *, datamodule: Any = None) -> dict[str, Any]:
        """The loss and the metrics on the Task's validation data."""
        task = self._inputs.take(task, datamodule)
        if task.val_data is None or self.limit_val_batches == 0:
            raise ConfigError("There is nothing to evaluate: the Task has no val_data, or limit_val_batches is 0.")
        trained = self._run is not None and self._run.model is task.model
        position = Position(self.current_epoch, 0, self.global_step) if trained else None
        if (processes := self._processes(plan)) > 1:
            worker = self._for_workers(task)
            try:
                return on_ranks(
                    task,
                    processes,
                    self.device,
                    lambda context: worker._evaluate(task, worker._strategy(context, plan), position),
                    timeout=self.worker_timeout,
                )
            except CannotSpread as cause:
                warn(str(cause))
        return self._evaluate(task, Strategy(self.device, plan), position)

    def _fit(self, task: Task, strategy: Strategy) -> Run:
        """Each stage leaves on the stack what undoes it, so that happens however the run ends."""
        with ready_batches_explained(task, strategy.device), ExitStack() as stack:
            loop, journal = self._build_loop(stack, task, strategy)
            choice = self._resume_and_plan(stack, loop, journal, strategy)
            if loop.engine.mesh.size > 1:
                stack.enter_context(unsynced([task.metrics, *self.callbacks]))
            loop.start(stack)
            if self.callbacks:  # they may have taken memory
                choice = loop.guard.reconsider()
            journal.note_plan(choice)
            loop.run.expected_memory = choice.footprint.total if choice.footprint else None
            loop.display.say(choice.headline())
            loop.fit()
        if self.memory is not None:  # nothing keeps the heap below it any more, and an export may follow
            heap.release(strategy.device)
        loop.run.peak_memory = max(loop.run.peak_memory, loop.meter.peak)
        loop.guard.report_peak(loop.run.peak_memory)
        loop.display.finished(loop.run, loop.meter.earlier)
        return loop.run

    def _build_loop(self, stack: ExitStack, task: Task, strategy: Strategy) -> tuple[Loop, Journal]:
        # The data, and how much of it the run takes.
        train, val = Source(task), Validation(task, self.limit_val_batches)
        epochs, steps = run_length(task, self.max_epochs, self.max_steps)
        limits = Limits(epochs, steps, batch_limit(self.limit_train_batches, train), self.validate_every)
        batches = {train: limits.train_batches} | val.limits

        # The model goes to its device, or to its ranks.
        interrupts = stack.enter_context(strategy.interrupts())
        stack.enter_context(following(task, run_info := self._run_info(task)))
        tier = Tier(strategy.device, self.offload_dir, self.run_dir)
        meter, mesh, plan, follow = self._enter_device(stack, task, strategy, list(batches), tier)
        meter.count_workers = any(source.workers for source in batches)

        # The optimizer is described for checkpoints before the Engine builds a scheduler, which changes its rate.
        optimizer, identity = follow(build_optimizer(task)), {}
        if self.run_dir is not None:
            stack.enter_context(rewound(task, optimizer, self.run_dir))
            identity = identity_of(task, train, optimizer)
        total_steps = partial(limits.total_steps, train)
        engine = TaskEngine(task, plan, strategy.device, optimizer, total_steps=total_steps, mesh=mesh, tier=tier)
        stack.callback(engine.gradients.clear)
        saver = self._saver(stack, strategy, engine, identity, train)
        guard = self._guard(stack, engine, batches)
        if self.run_dir is not None:
            kept = self._keep[0] + self._keep[1] * bool(val)
            guard.checkpoints = Checkpoints(self.run_dir, kept, not base_can_be_rebuilt(task.model))

        # All that is told of the run.
        run = self._run = Run(task, optimizer, engine.plan, self.run_dir)
        display = stack.enter_context(closing(Display(self.progress, parse_memory(self.memory), mesh.rank)))
        journal = Journal(run, engine)
        guard.on_change = journal.note_plan
        hooks = strategy.hooks([*self._own_callbacks(task), journal, *self.callbacks])

        loop = Loop(run, engine, guard, train, val, limits, hooks, display, meter, interrupts, saver)
        run_info.position = loop.position
        return loop, journal

    def _resume_and_plan(self, stack: ExitStack, loop: Loop, journal: Journal, strategy: Strategy) -> Choice:
        """Weights and optimizer come first, since a plan is sized around them. The rest of the state needs the plan."""
        saved = None
        if loop.saver:
            with loop.display.phase("Reading the last checkpoint, if there is one"), loop.guard.loading() as room:
                saved = loop.saver.resume(room)
        steps, done = loop.limits.stated_steps(loop.train), saved["engine"]["steps"] if saved else 0
        stack.enter_context(journal.recording(done, steps, loop.train.batch_size, parse_memory(self.memory)))
        to_go = (STEPS_IF_UNKNOWN if steps is None else steps) - done
        with attached(loop.run.task), loop.display.phase("Planning"):
            choice = strategy.adopt(loop.guard, to_go, saved and saved["steward"])
        if saved:
            loop.load_state_dict(saved)
            loop.display.say(f"Resuming from step {loop.run.steps}: {saved['path']}", always=True)
        return choice

    def _evaluate(self, task: Task, strategy: Strategy, position: Position | None) -> dict[str, Any]:
        val, run_info = Validation(task, self.limit_val_batches), self._run_info(task)
        if position is not None:
            run_info.position = lambda: position
        with ready_batches_explained(task, strategy.device), following(task, run_info), ExitStack() as stack:
            tier = Tier(strategy.device, self.offload_dir, self.run_dir)
            _, mesh, plan, _ = self._enter_device(stack, task, strategy, list(val.limits), tier)
            stack.enter_context(gradients_aside(task.model.parameters()))
            engine = TaskEngine(task, plan, strategy.device, mesh=mesh, tier=tier)
            guard = self._guard(stack, engine, val.limits)
            display = Display(self.progress, None, mesh.rank)
            with display.phase("Planning"):
                strategy.adopt(guard, 0)
            return val.run(engine, display)

    def _processes(self, plan: Plan | None) -> int:
        if plan is None:
            return self.devices
        if as_plan(plan).processes > self.devices > 1:
            raise PlanError(f"{plan} needs {plan.processes} devices, and the Trainer has devices={self.devices}.")
        return plan.processes

    def _for_workers(self, task: Task) -> "Trainer":
        """With nothing of earlier runs, which would be sent along."""
        ready_to_send(task)
        trainer = copy.copy(self)
        trainer._run, trainer._inputs = None, Inputs()
        return trainer

    def _strategy(self, context: RankContext, plan: Plan | None) -> Strategy:
        return DistributedStrategy(context.world.device, plan, context, parse_memory(self.memory), self.run_dir)

    def _saver(
        self, stack: ExitStack, strategy: Strategy, engine: TaskEngine, identity: dict[str, Any], train: Source
    ) -> Saver | None:
        if self.run_dir is None:
            return None
        keep_frozen = not base_can_be_rebuilt(engine.task.model)
        store = Store(self.run_dir, keep_last=self._keep[0], keep_best=self._keep[1], keep_frozen=keep_frozen)
        strategy.lock(stack, store)
        return strategy.saver(
            store, engine, identity, DataMarks(train), self.checkpoint_every, self._monitor, self._keep[1]
        )

    def _guard(self, stack: ExitStack, engine: TaskEngine, limits: dict[Source, int | None]) -> BudgetGuard:
        guard = stack.enter_context(engine.within(parse_memory(self.memory)))
        for source, limit in limits.items():
            guard.watch(stack.enter_context(closing(source)), limit or None)
        return guard

    def _own_callbacks(self, task: Task) -> Iterator[Callback]:
        if self.run_dir is not None:
            yield MetricsLog(self.run_dir / METRICS)
        if has_adapters(task.model):
            yield UnusedAdapterCheck()

    def _run_info(self, task: Task) -> RunInfo:
        return run_info_of(task, *run_length(task, self.max_epochs, self.max_steps), self.limit_train_batches)

    def _enter_device(
        self, stack: ExitStack, task: Task, strategy: Strategy, sources: list[Source], tier: Tier
    ) -> tuple[PeakMeter, Mesh, Plan, Follow]:
        """Until the stack is closed, the model is on the device, and nothing draws from the user's generators."""
        meter = stack.enter_context(PeakMeter(strategy.device))
        stack.enter_context(randomness.aside(strategy.device))
        mesh, plan = strategy.join(stack, task, sources)
        stack.enter_context(weights_lent(task, tier, self.memory, strategy.plan))
        follow = stack.enter_context(placed(task, strategy.device))
        randomness.seed_all(task.seed, strategy.device)
        if lazy_parameter(task.model):
            with modes_tried(modules_of(task), [task.model], training=False), torch.no_grad():
                Objective(task, strategy.device, None).run(BatchShape(sources[0].first()).stand_in(2))
        return meter, mesh, plan, follow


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
