"""The step time and peak memory of a plain loop and of the Engine, each run by itself."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.optim import Optimizer

from truefit.batches.batch import Batch
from truefit.core.copy_on_write import weights_guarded
from truefit.core.devices import synchronize
from truefit.core.plan import Plan
from truefit.core.state import untouched
from truefit.data.source import Source
from truefit.engine.probe_runner import ProbeRunner
from truefit.memory import heap
from truefit.memory.disk_copy import DiskCopy
from truefit.memory.gauge import PeakMeter
from truefit.parity.reference import Reference
from truefit.parity.report import Cost
from truefit.parity.verification import endless_batches
from truefit.planner.probes import trial
from truefit.task import Task, attached, spare_optimizer, spare_scheduler
from truefit.training.task_engine import TaskEngine

_WARM_UP_STEPS = 3


def measure_costs(task: Task, plan: Plan, steps: int, device: torch.device) -> tuple[Cost, Cost]:
    """That of the plain loop, and that of the plan. Loading the data is not timed. It leaves no trace."""
    steps = max(steps, _WARM_UP_STEPS + 1)
    source = Source(task)
    total_steps = max(source.length() or 0, steps + 1)
    with _rehearsal(task, source, device) as optimizer:
        reference = Reference(task, plan.precision, device, optimizer, spare_scheduler(task, optimizer, total_steps))

        def plain_update(batch: Batch) -> None:
            if math.isfinite(reference.backward(batch)):
                reference.update()

        plain = _cost(plain_update, source, steps, device)
        optimizer.state.clear()
    with _rehearsal(task, source, device) as optimizer, heap.set_to(device, plan.heap):
        engine = TaskEngine(task, plan, device, optimizer)
        engine.schedule.scheduler = spare_scheduler(task, engine.optimizer, total_steps)
        return plain, _cost(engine.update, source, steps, device)


@contextmanager
def _rehearsal(task: Task, source: Source, device: torch.device) -> Iterator[Optimizer]:
    """Guarding each operator would be timed too, so one guarded pass finds out what a pass writes to."""
    with untouched(task, device) as follow, attached(task):
        engine = TaskEngine(task, Plan(), device, follow(spare_optimizer(task)))
        with trial(engine.runner), weights_guarded(task.model) as written:
            ProbeRunner(engine.runner, Plan()).rehearse(source.first(), backward=False)
        tensors = [*engine.gradients.parameters.values(), *written]
        before = DiskCopy({str(number): tensor for number, tensor in enumerate(tensors)})
        try:
            yield engine.optimizer
        finally:
            for number, tensor in enumerate(tensors):
                tensor.data.copy_(before[str(number)])


def _cost(update: Callable[[Batch], object], source: Source, steps: int, device: torch.device) -> Cost:
    seconds = []
    heap.release(device, collect=True)
    with PeakMeter(device) as meter:
        for batch in itertools.islice(endless_batches(source), steps):
            start = time.perf_counter()
            update(batch)
            synchronize(device)
            seconds.append(time.perf_counter() - start)
    return Cost(statistics.median(seconds[_WARM_UP_STEPS:]), meter.peak)
