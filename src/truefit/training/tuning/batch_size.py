"""The search for the largest batch that trains, and one trial of it."""

import itertools
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import torch
from torch.utils.data import DataLoader

from truefit.batches.batch import Batch
from truefit.core import randomness
from truefit.core.arguments import format_bytes
from truefit.core.errors import BudgetError, ConfigError, TruefitWarning
from truefit.core.failures import is_out_of_memory
from truefit.core.plan import Plan
from truefit.data.source import Source
from truefit.integrations.lightning.run_info import RunInfo
from truefit.memory import gauge, heap
from truefit.offload.storage import Tier
from truefit.planner.budget_guard import BudgetGuard
from truefit.planner.forecast import is_surely_small
from truefit.task import Task, attached
from truefit.training.tuning.dry_run import DryRun, dry_run

_COPIES_WHILE_LOADING = 2  # the samples, and the batch made of them


def check_mode(mode: Any) -> str:
    if mode not in ("power", "binsearch"):
        raise ConfigError(f"The mode of scale_batch_size could either be `power` or `binsearch`, not {mode!r}.")
    return mode


def search(failure: Callable[[int], str | None], first: int, most: int | None, increases: int, *, bisect: bool) -> int:
    """The largest size found that has no `failure`. It doubles from `first` up to `most`, or halves if that fails."""
    good, bad = min(first, most or first), None
    while (cause := failure(good)) is not None:
        if good == 1:
            raise BudgetError(
                f"Even a batch of 1 runs out of memory: {cause}\n"
                "Try plan=Plan(recompute=True), smaller samples, or more memory."
            )
        good, bad = good // 2, good
    while bad is None and increases and good != most:
        size, increases = min(2 * good, most or 2 * good), increases - 1
        good, bad = (size, None) if failure(size) is None else (good, size)
    while bisect and bad is not None and bad - good > 1:
        size = (good + bad) // 2
        good, bad = (size, bad) if failure(size) is None else (good, size)
    return good


def training_samples(task: Task) -> int | None:
    """How many samples an epoch has, if the data says so."""
    data = task.train_data
    if isinstance(data, DataLoader):
        data = data.sampler if Source(task).indexed and data.batch_size and task.shuffle is None else data.dataset
    with suppress(TypeError):
        return len(data)
    return None


class Trials:
    """Trains for a few steps, unless the forecast says that they would not fit: Linux kills, and does not raise.

    Attributes:
        samples: those in the first batch of the last trial, if that is known.
    """

    def __init__(self, plan: Plan, steps: int, memory: int | None, device: torch.device) -> None:
        self._plan, self._steps, self._device = plan, steps, device
        self._stated, self._budget = memory is not None, memory or gauge.capacity(device)
        self._sample_bytes: float | None = None
        self.samples: int | None = None

    def failure(self, task: Task, run_info: RunInfo) -> str | None:
        """Why the Task's batch size is out of memory, or None. Any other error is raised."""
        self.samples = None
        heap.release(self._device)
        with dry_run(task, self._plan, Tier(self._device), self._budget, run_info) as trial:
            try:
                self.samples = self._train(trial)
                return None
            except BudgetError as error:
                return str(error)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                cause = str(error) or type(error).__name__
            # The error's frames are gone now, so the failed pass is freed before the weights are put back.
            heap.release(self._device, collect=True)
            return cause

    def _train(self, trial: DryRun) -> int:
        engine, source = trial.engine, trial.source
        self._check_room_to_load(source)
        first = source.first()
        samples = first.samples or first.rows
        self._sample_bytes = sum(first.sizes) / samples
        sure = not self._stated and is_surely_small(engine.task.model, first, self._budget)
        del first
        with closing(BudgetGuard(engine.runner, None if sure else self._budget)) as guard:
            guard.watch(source)
            with attached(engine.task):
                guard.choose(self._plan, self._steps)
            with gauge.PeakMeter(self._device) as meter, closing(trial.batches(full_only=True)) as batches:
                while engine.steps < self._steps:
                    self._update(trial, guard, next(batches))
        if meter.peak > self._budget:
            raise BudgetError(f"It took {format_bytes(meter.peak)} of {format_bytes(self._budget)}.")
        return samples

    def _update(self, trial: DryRun, guard: BudgetGuard, batch: Batch) -> None:
        with attached(trial.engine.task), warnings.catch_warnings(action="ignore", category=TruefitWarning):
            if guard.admit(batch):
                raise BudgetError(f"A batch of {format_bytes(sum(batch.sizes))} would need a tighter plan.")
        if trial.engine.update(batch) is None:
            trial.skip()
        trial.engine.gradients.clear()

    def _check_room_to_load(self, source: Source) -> None:
        """The forecast needs a batch to look at, and that alone may be too much."""
        if self._sample_bytes is None and source.indexed and source.batch_size:
            with randomness.aside():
                for job in itertools.islice(source.jobs(0), 1):
                    self._sample_bytes = sum(Batch(source.dataset[job.indices[0]]).sizes)
        need = _COPIES_WHILE_LOADING * (self._sample_bytes or 0) * (source.batch_size or 0)
        on_host = self._device.type == "cpu"
        room = self._budget - gauge.used(self._device) if on_host else gauge.free(randomness.CPU)
        if need > room > 0:
            raise BudgetError(f"Loading the batch takes {format_bytes(need)}, and {format_bytes(room)} is left.")
