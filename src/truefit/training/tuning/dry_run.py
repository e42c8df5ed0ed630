"""Real updates that are taken back afterwards."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from truefit.batches.batch import Batch
from truefit.core.errors import DataError
from truefit.core.optimizers import optimizers_in, set_mode, settings_kept
from truefit.core.plan import Plan
from truefit.core.state import gradients_aside, modules_of, untouched
from truefit.data.source import Source
from truefit.engine.offloading import weights_lent
from truefit.engine.ready_batches import ready_batches_explained
from truefit.integrations.lightning.run_info import Position, RunInfo
from truefit.memory.disk_copy import DiskCopy
from truefit.offload.storage import Tier
from truefit.task import Task, build_optimizer, following
from truefit.training.task_engine import TaskEngine

_MOST_SKIPPED = 1000


class DryRun:
    """An Engine with no scheduler, and the training batches, epoch after epoch."""

    def __init__(self, engine: TaskEngine, source: Source) -> None:
        self.engine, self.source = engine, source
        self._epoch = self._batch = self._skipped = 0

    def position(self) -> Position:
        return Position(self._epoch, self._batch, self.engine.steps)

    def batches(self, limit: int | None = None, *, full_only: bool = False) -> Generator[Batch, None, None]:
        """`limit` is the batches in an epoch. With `full_only`, a short last batch is left out."""
        source = self.source
        for self._epoch in itertools.count():
            self._batch = 0
            # An iterable keeps its place only when it is peeked at.
            stream: Any = source.batches(self._epoch) if source.indexed and not full_only else source.peek(self._epoch)
            with closing(stream):
                for batch in itertools.islice(stream, limit):
                    if not (full_only and self._batch and (batch.samples or 0) < (source.batch_size or 0)):
                        yield batch
                    del batch
                    self._batch += 1
            if not self._batch:
                raise source.no_batch_error(self._epoch)

    def skip(self) -> None:
        """Notes a batch with no target."""
        self._skipped += 1
        if self._skipped > _MOST_SKIPPED * (self.engine.steps + 1):
            raise DataError(f"{self._skipped} batches of train_data had no target. Check its labels.")


@contextmanager
def dry_run(task: Task, plan: Plan | None, tier: Tier, memory: int | None, run_info: RunInfo) -> Iterator[DryRun]:
    """Afterwards weights, buffers, gradients, modes and random state are as before. The copy waits on a DiskCopy."""
    run_info, device = replace(run_info), tier.device
    with (
        ready_batches_explained(task, device),
        weights_lent(task, tier, memory, plan),
        untouched(task, device) as follow,
        following(task, run_info),
        ExitStack() as stack,
    ):
        optimizer = follow(stack.enter_context(_trial_optimizer(task)))
        engine = TaskEngine(task, plan or Plan(), device, optimizer, tier=tier)
        others = (parameter for module in modules_of(task) for parameter in module.parameters(recurse=False))
        parameters = dict.fromkeys([*engine.gradients.parameters.values(), *others])
        weights = {str(number): parameter for number, parameter in enumerate(parameters)}
        stack.enter_context(gradients_aside(parameters))
        stack.callback(_put_back, weights, DiskCopy(weights))
        stack.callback(engine.gradients.clear)
        set_mode(optimizer, training=True)
        trial = DryRun(engine, stack.enter_context(closing(Source(task))))
        run_info.position = trial.position
        yield trial


def _put_back(weights: dict[str, Tensor], on_disk: DiskCopy) -> None:
    for name, parameter in weights.items():
        parameter.data.copy_(on_disk[name])


@contextmanager
def _trial_optimizer(task: Task) -> Iterator[Optimizer]:
    """A Task may hand back the user's own optimizer each time, whose state must stay as it is."""
    again, optimizer = optimizers_in(build_optimizer(task)), build_optimizer(task)
    users = [each for each in optimizers_in(optimizer) if each in again]
    with settings_kept(optimizers_in(optimizer)):
        for each in users:
            each.state = defaultdict(dict, {parameter: copy.deepcopy(held) for parameter, held in each.state.items()})
        try:
            yield optimizer
        finally:
            optimizer.state.clear()  # a scheduler may hold the optimizer in a cycle, into the next trial
