"""How long an update takes under a Plan: estimated from its trace, and measured where that repays the time."""

import time
from dataclasses import dataclass
from functools import partial

import torch

from truefit.batches.batch import Batch
from truefit.core.copy_on_write import weights_guarded
from truefit.core.devices import synchronize
from truefit.core.failures import is_about_shapes, is_out_of_memory
from truefit.core.plan import Plan
from truefit.engine.probe_runner import ProbeRunner
from truefit.engine.repeated_blocks import RepeatedBlocks
from truefit.engine.runner import Runner, retry
from truefit.memory import heap
from truefit.memory.trace import Trace
from truefit.planner.few_blocks import FewBlocks
from truefit.planner.probes import trial

_SHARE_OF_THE_RUN, _SHARE_OF_A_SHORT_RUN, _UNNOTICED_SECONDS = 0.02, 0.1, 3.0
_REFAULTED = 0.35  # of what is allocated, when the heap can keep no hole


@dataclass(frozen=True)
class _Rates:
    """Rough and fixed, so that the same Task gets the same Plan each time. Only their ratios rank plans."""

    operator: float  # seconds
    watched_operator: float
    flops: float  # a second
    bytes: float
    fresh_bytes: float  # in pages that the system must first hand out
    half_speed_flops: float  # a product of this size runs at half the rate


def rates_of(device: torch.device) -> _Rates:
    if device.type == "cpu":
        threads = torch.get_num_threads()
        return _Rates(8e-6, 2.5e-5, 8e10 * threads, 1.8e10 * threads**0.5, 2.3e9, 1e6 * threads)
    return _Rates(1e-5, 2e-5, 2e13, 8e11, float("inf"), 2e8)


def estimate(trace: Trace, micro_batches: float, plan: Plan, device: torch.device, pressure: float) -> float:
    """Seconds for so many passes like the trace. `pressure` is the share of its holes that the heap cannot keep."""
    rates, split = rates_of(device), micro_batches > 1
    fresh = trace.size[trace.size >= heap.THRESHOLDS[plan.heap]].sum()
    fresh += _REFAULTED * pressure * (trace.size.sum() - fresh)
    arithmetic = trace.flops.sum() + rates.half_speed_flops * (trace.flops > 0).sum()
    seconds = (
        len(trace.flops) * (rates.watched_operator if split else rates.operator)
        + arithmetic / rates.flops
        + (trace.traffic.sum() + 3 * split * trace.gradients[-1]) / rates.bytes
        + fresh / rates.fresh_bytes
    )
    return float(seconds * micro_batches)


def allowance(run: float) -> float:
    """The seconds that one comparison may take, in a run of so many."""
    return max(_SHARE_OF_THE_RUN * run, min(_SHARE_OF_A_SHORT_RUN * run, _UNNOTICED_SECONDS))


def measure(
    runner: Runner, plan: Plan, batch: Batch, passes: int, blocks: RepeatedBlocks | None = None
) -> float | None:
    """Seconds for the batch, from the fastest of some passes of one micro-batch. None if it runs out of memory.

    Of the `blocks`, a few are timed for all.
    """
    try:
        return retry(partial(_measure, ProbeRunner(runner, plan), batch, passes, blocks))
    except Exception as error:
        if is_about_shapes(error) and batch.is_split_by(plan):  # the step takes whole batches only
            return float("inf")
        if not is_out_of_memory(error):
            raise
    heap.release(runner.device, collect=True)
    return None


def _measure(runner: ProbeRunner, batch: Batch, passes: int, blocks: RepeatedBlocks | None) -> float:
    plan, micro_batches = runner.plan, batch.micro_batches(runner.plan)
    micro_batch, stretch = micro_batches[0], batch.rows / micro_batches[0].rows
    if batch.graph_sizes is not None:  # micro-batches of graphs differ, so one of the mean size stands for them
        micro_batch, stretch = (
            min(micro_batches, key=lambda p: abs(sum(p.sizes) * len(micro_batches) - sum(batch.sizes))),
            len(micro_batches),
        )
    split, times = micro_batch.rows < batch.rows, list[float]()
    heap.release(runner.device)
    with trial(runner), heap.set_to(runner.device, plan.heap):
        with weights_guarded(runner.task.model) as written:  # this pass only warms up
            runner.rehearse(micro_batch, watched=split, around_blocks=FewBlocks(blocks).skipped)
            unguarded = not written
        while unguarded and len(times) < passes:
            if not split:
                runner.gradients.clear()
            synchronize(runner.device)
            few, start = FewBlocks(blocks, lambda: (time.perf_counter(),)), time.perf_counter()
            runner.rehearse(micro_batch, watched=split, audit=False, around_blocks=few.skipped)
            synchronize(runner.device)
            times.append(time.perf_counter() - start + few.left_out())
    return min(times, default=float("inf")) * stretch
