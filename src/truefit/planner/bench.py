"""Trying a plan with a lever against the same plan without it."""

import math
import time
from collections.abc import Callable
from functools import partial

import torch

from truefit.batches.batch import Batch
from truefit.core import rounding, tf32
from truefit.core.copy_on_write import weights_guarded
from truefit.core.devices import PRECISIONS, synchronize
from truefit.core.plan import Plan
from truefit.engine.levers import levers_of
from truefit.engine.levers.bench import Option
from truefit.engine.microbatch.self_check import Sketches, errors_between, sketches_of
from truefit.engine.probe_runner import ProbeRunner
from truefit.engine.quiet import Quiet
from truefit.engine.repeated_blocks import RepeatedBlocks
from truefit.engine.runner import Runner, retry
from truefit.memory import heap
from truefit.memory.repeats import RUNS
from truefit.memory.trace import Trace
from truefit.planner import speed
from truefit.planner.candidates import Candidates
from truefit.planner.few_blocks import FewBlocks, worth_skipping
from truefit.planner.probes import trial

_WORTH_MEASURING_SECONDS = 0.5  # for the whole run
_SECONDS_FOR_A_TIMING = 0.02
_SECONDS_OF_UPDATES, _FEWEST_UPDATES = 0.2, 2
_MOST_PASSES, _ROUNDS, _MOST_ROUNDS = 20, 2, 5
_MAY_BE_NOISE = 1.25  # a gain up to which more rounds are timed
_CHECK_ROWS = 3


class Bench:
    """`batch` is one of the training data, and the run has `steps` updates."""

    def __init__(self, runner: Runner, candidates: Candidates, batch: Batch, steps: int) -> None:
        self._runner, self._candidates, self.forecast = runner, candidates, candidates.forecast
        self.task, self.device, self.optimizer = runner.task, runner.device, runner.optimizer
        self.batch, self.steps, self.steps_itself = batch, steps, not runner.offloading.only_frozen
        # An accelerator would have to be waited for at each block.
        self._blocks = worth_skipping(runner.task.model) if runner.device.type == "cpu" else None

    def options(self) -> list[Option]:
        return list(self._candidates.options.values())

    def option(self, plan: Plan) -> Option:
        return self._candidates.option(plan)

    def search_with(self, lever: str) -> Option | None:
        return self._candidates.search_with(lever, self.batch)

    def trace(self, plan: Plan) -> Trace | None:
        """Of one micro-batch of the largest batch."""
        largest = self.forecast.largest()
        return self.forecast.trace(largest, plan, min(plan.micro_batch or largest.rows, largest.rows))

    def product_seconds(self, plan: Plan, least_flops: float) -> float:
        """What an update is estimated to spend in matrix products of that size or more."""
        trace, rows = self.trace(plan), self.forecast.largest().rows
        flops = trace.flops[trace.flops >= least_flops].sum() if trace else 0
        return flops * rows / min(plan.micro_batch or rows, rows) / speed.rates_of(self.device).flops

    def reshaped_seconds(self, option: Option, micro_batches: int, share: float) -> float:
        """In so many micro-batches, with a share of the bytes. Each has a fixed cost, and one for each byte."""
        plan, largest = option.plan, self.forecast.largest()
        traces = [self.forecast.trace(largest, plan, rows) for rows in (2, 3)]
        two, three = (speed.estimate(trace, 2, plan, self.device, 0) / 2 if trace else 0 for trace in traces)
        fixed, before = max(3 * two - 2 * three, 0), largest.rows / (plan.micro_batch or largest.rows)
        return micro_batches * fixed + share * (option.seconds - before * fixed)

    def is_long(self, option: Option) -> bool:
        return self.steps * option.seconds >= _WORTH_MEASURING_SECONDS

    def can_afford_timing(self, option: Option, rounds: int = _ROUNDS) -> bool:
        share = self.batch.micro_batches(option.plan)[0].rows / self.batch.rows
        if self._blocks is not None:
            share *= 1 - self._share_in(self._blocks) * (1 - RUNS / len(self._blocks))
        seconds = 2 * rounds * (_passes(option) + 1) * share * option.seconds
        return seconds <= speed.allowance(self.steps * option.seconds)

    def holds(self, option: Option, plan: Plan) -> bool:
        """Whether the plan fits, runs, and gives the option's gradients."""
        return self.succeeds(lambda: self.forecast.fits(plan) and self.agree(option.plan, plan))

    def gain(self, option: Option, plan: Plan) -> float:
        """How many times as fast the plan is. 0 if it does not fit, fails, or gives other gradients."""
        if not self.holds(option, plan):
            return 0
        times: list[float] = []
        for done in range(1, _MOST_ROUNDS + 1):
            for each in (option.plan, plan):
                times.append(speed.measure(self._runner, each, self.batch, _passes(option), self._blocks) or math.inf)
            gain = min(times[::2]) / min(times[1::2])
            if done >= _ROUNDS and not (1 < gain < _MAY_BE_NOISE and self.can_afford_timing(option, done + 1)):
                break
        return gain if math.isfinite(gain) else 0  # one of them could not be timed

    def time_updates(self, plain: Plan, plan: Plan) -> tuple[float, float, float] | None:
        """Seconds for a whole update under each, and for `plan`'s first. None if it fails or gives other gradients."""
        try:
            with heap.set_to(self.device, plan.heap):
                twins = ProbeRunner(self._runner, plain), ProbeRunner(self._runner, plan)
                with weights_guarded(self.task.model) as written:
                    expected = self._gradients(twins[0])
                    if written:  # what is guarded is not compiled
                        return None
                started = time.perf_counter()
                found = self._gradients(twins[1])
                first = time.perf_counter() - started
                # Code that is compiled anew as the run goes on would make its bits depend on where it was resumed.
                with torch.compiler.set_stance("fail_on_recompile"):
                    times = [self._update_seconds(twin) for twin in twins * 2]
        except Exception:  # the code has run without the lever, so the lever is the cause
            return None
        dtypes = [parameter.dtype for parameter in self._runner.gradients.parameters.values()]
        dtypes += [PRECISIONS[plan.precision]] if plan.precision else []
        epsilon = rounding.coarsest_epsilon(dtypes, tf32=tf32.may_run(self.device, self.task.model.modules()))
        agree = max(errors_between(expected, found).values()) <= rounding.tolerance(epsilon)
        return (min(times[::2]), min(times[1::2]), first) if agree else None

    def time_calls(self, *calls: Callable[[], object], rounds: int) -> list[float]:
        """The least seconds of each, as they take turns."""
        times = []
        for call in calls * rounds:
            start = time.perf_counter()
            call()
            synchronize(self.device)
            times.append(time.perf_counter() - start)
        return [min(times[number :: len(calls)]) for number in range(len(calls))]

    def faster(self, option: Option, plan: Plan, gain: float) -> Option:
        return Option(plan, self.forecast.footprint(plan), True, option.seconds / gain, option.measured)

    def succeeds(self, attempt: Callable[[], bool]) -> bool:
        try:
            with trial(self._runner), heap.set_to(self.device, "lean"):
                return attempt()
        except Exception:  # the code has run without the lever, so the lever is the cause
            return False

    def can_trim(self, plan: Plan) -> bool:
        return self.succeeds(partial(retry, partial(ProbeRunner(self._runner, plan).can_trim, self.batch)))

    def _share_in(self, blocks: RepeatedBlocks) -> float:
        """Of the weights, and so roughly of the time."""
        inside = sum(weight.numel() for block in blocks for weight in block.parameters())
        return min(inside / sum(weight.numel() for weight in self.task.model.parameters()), 1)

    def _gradients(self, twin: Runner) -> Sketches:
        """Of the whole batch, with its random numbers on."""
        with trial(twin):
            logs = retry(partial(twin.backward, self.batch))
            return sketches_of(logs.get("loss"), twin.gradients, twin.mesh)

    def _update_seconds(self, twin: Runner) -> float:
        """The passes follow each other with no state put back, as those of a run do."""
        times: list[float] = []
        twin.steps = 2  # the next is no update at which it checks itself
        twin.begin()
        with trial(twin):
            while len(times) < _FEWEST_UPDATES or sum(times) < _SECONDS_OF_UPDATES:
                times += self.time_calls(lambda: retry(partial(twin.backward, self.batch)), rounds=1)
        return min(times)

    def agree(self, plain: Plan, plan: Plan) -> bool:
        micro_batch = self.batch.micro_batches(plain)[0]
        uncuttable = any(batch_shape.uncuttable for batch_shape in self.forecast.batch_shapes)
        sample = micro_batch if uncuttable else micro_batch.split(_CHECK_ROWS)[0]
        quiet = Quiet()

        def gradients(twin: ProbeRunner) -> Sketches:
            with trial(twin), weights_guarded(twin.task.model), quiet:
                twin.rehearse(sample, audit=False, around_blocks=FewBlocks(self._blocks).skipped)
                return sketches_of(0.0, twin.gradients, twin.mesh)

        sketches = [retry(partial(gradients, ProbeRunner(self._runner, each))) for each in (plain, plan)]
        moves_draws = any(lever.moves_draws for lever in levers_of(plan) if lever not in levers_of(plain))
        if quiet.silenced and moves_draws and micro_batch.rows == self.batch.rows:
            return False
        allowed = rounding.tolerance(rounding.coarsest_epsilon(quiet.dtypes))
        return max(errors_between(*sketches).values()) <= allowed


def _passes(option: Option) -> int:
    return min(max(round(_SECONDS_FOR_A_TIMING / option.seconds), 1), _MOST_PASSES)
