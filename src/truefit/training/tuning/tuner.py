"""The Tuner: the two finders, with the conventions of Lightning 1.6."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader

from truefit.core.arguments import flag, parse_memory, positive_number, whole_number
from truefit.core.errors import ConfigError, warn
from truefit.core.plan import Plan, as_plan
from truefit.data.source import Source
from truefit.integrations.lightning.reading import new_loaders
from truefit.integrations.lightning.run_info import RunInfo
from truefit.memory import heap
from truefit.offload.storage import Tier
from truefit.task import Task, attached
from truefit.training.inputs import Inputs
from truefit.training.limits import batch_limit
from truefit.training.tuning.batch_size import Trials, check_mode, search, training_samples
from truefit.training.tuning.dry_run import dry_run
from truefit.training.tuning.hyperparameter import Hyperparameter
from truefit.training.tuning.rate import RateCurve, rates_between, sweep


class _Trainer(Protocol):
    """What a Tuner reads of a Trainer."""

    memory: int | None
    offload_dir: Path | None
    device: torch.device
    limit_train_batches: int | float | None
    progress: bool
    _inputs: Inputs

    def _run_info(self, task: Task) -> RunInfo: ...


class Tuner:
    """Finds a batch size or a learning rate by training briefly, on the trainer's device and in its budget.

    `model` is a Task, or what `Task.of` takes. Apart from the setting that is asked for, no trace is left.
    """

    def __init__(self, trainer: _Trainer) -> None:
        self.trainer = trainer
        self._inputs, self._run_info = trainer._inputs, trainer._run_info

    def scale_batch_size(
        self,
        model: Any,
        datamodule: Any = None,
        mode: str = "power",
        steps_per_trial: int = 3,
        init_val: int = 2,
        max_trials: int = 25,
        batch_arg_name: str = "batch_size",
        plan: Plan | None = None,
    ) -> int:
        """The largest batch size that trains under `plan`. It is written wherever `batch_arg_name` is held.

        This changes what is learned. To fit a given batch size in memory, use `find_plan`.

        Args:
            mode: "power" doubles until memory runs out. "binsearch" then narrows the gap.
            max_trials: how many times the size may be doubled.
        """
        trainer, bisect = self.trainer, check_mode(mode) == "binsearch"
        first, increases = whole_number("init_val", init_val), whole_number("max_trials", max_trials, least=0)
        steps, plan = whole_number("steps_per_trial", steps_per_trial), Plan() if plan is None else as_plan(plan)
        if isinstance(datamodule, DataLoader):
            raise ConfigError(
                "The batch scaling feature cannot be used with dataloaders passed directly, which have no attribute "
                "to write. Build the loader in train_dataloader, or keep its batch size and let find_plan fit it."
            )
        task = self._inputs.take(model, datamodule)
        datamodule = self._inputs.datamodule
        setting = _batch_size_of(batch_arg_name, model, datamodule)
        trials = Trials(plan, steps, parse_memory(trainer.memory), trainer.device)

        def resized(size: int) -> Task:
            setting.write(size)
            return task if task is model else replace(task, **new_loaders(task.model, task.recipe, datamodule))

        def failure(size: int) -> str | None:
            tried = resized(size)
            cause = trials.failure(tried, self._run_info(tried))
            if cause is None and most is None and Source(tried).batch_size == size > (trials.samples or size):
                raise _DataEnded(trials.samples)
            other = f", though the loader gave batches of {trials.samples}" if trials.samples != size else ""
            self._say(f"Batch size {size} {f'fits{other}' if cause is None else 'does not fit'}.")
            return cause

        try:
            most = training_samples(task)
            try:
                size = search(failure, first, most, increases, bisect=bisect)
            except _DataEnded as end:
                (size,) = end.args
            self._inputs.task = resized(size)
        except BaseException:
            setting.put_back()
            raise
        heap.release(trainer.device)
        self._say(f"The batch size is now {size}.")
        return size

    def lr_find(
        self,
        model: Any,
        min_lr: float = 1e-8,
        max_lr: float = 1,
        num_training: int = 100,
        mode: str = "exponential",
        early_stop_threshold: float | None = 4.0,
        update_attr: bool = False,
        *,
        datamodule: Any = None,
        plan: Plan | None = None,
    ) -> RateCurve:
        """The loss over `num_training` updates at rising rates, with a suggestion. With no plan, it plans as `fit`.

        Args:
            mode: "exponential" or "linear".
            early_stop_threshold: it stops when the smoothed loss is so many times its best. None never stops.
            update_attr: whether the suggestion is written to the model's `lr`, or else `learning_rate`.
        """
        trainer, rates = self.trainer, rates_between(min_lr, max_lr, num_training, mode)
        threshold = early_stop_threshold
        threshold = None if threshold is None else positive_number("early_stop_threshold", threshold)
        task = self._inputs.take(model, datamodule)
        setting = _rate_of(task, self._inputs.datamodule) if flag("update_attr", update_attr) else None
        memory, tier = parse_memory(trainer.memory), Tier(trainer.device, trainer.offload_dir)
        with (
            dry_run(task, None if plan is None else as_plan(plan), tier, memory, self._run_info(task)) as trial,
            trial.engine.within(memory) as guard,
        ):
            limit = batch_limit(trainer.limit_train_batches, trial.source) or None
            guard.watch(trial.source, limit)
            with attached(task):
                self._say(guard.choose(plan, len(rates)).headline())
            curve = RateCurve(mode, sweep(trial, rates, threshold, limit))
        if (rate := curve.suggestion()) is None and setting is not None:
            warn(f"{curve} {setting.name} stays as it is.")
        elif rate is None:
            self._say("The sweep has too few finite losses for a suggestion.")
        elif setting is not None:
            setting.write(rate)
            self._say(f"{setting.name} is now {rate:.3g}.")
        return curve

    def _say(self, message: str) -> None:
        if self.trainer.progress:
            print(message, file=sys.stderr)


class _DataEnded(Exception):
    """Data of no stated length gave all its samples in one batch, and that batch trained."""


def _batch_size_of(name: str, model: Any, datamodule: Any) -> Hyperparameter:
    setting = Hyperparameter(name, model, datamodule)
    if not setting:
        raise ConfigError(
            f"Field {name} is not in the model, its hparams or the datamodule. Keep the batch size in such an "
            "attribute and build the loaders from it, or name it with batch_arg_name."
        )
    if setting.is_in_model_and_hparams:
        warn(
            f"Field `model.{name}` and `model.hparams.{name}` are mutually exclusive! "
            "Both are set to the size that is found. Keep one of them."
        )
    return setting


def _rate_of(task: Task, datamodule: Any) -> Hyperparameter:
    setting = Hyperparameter("lr", task.model, datamodule) or Hyperparameter("learning_rate", task.model, datamodule)
    if not setting:
        raise ConfigError(
            "update_attr needs an attribute `lr` or `learning_rate` in the model or its hparams. "
            "Add one, or take the rate from .suggestion()."
        )
    return setting
