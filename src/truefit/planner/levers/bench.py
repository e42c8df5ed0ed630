"""Trying a plan with a lever against the same plan without it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from truefit.batches.batch import Batch
from truefit.core import rounding
from truefit.core.plan import Plan
from truefit.core.state import weights_guarded
from truefit.engine.microbatch.self_check import Sketches, errors_between, sketches_of
from truefit.engine.quiet import Quiet
from truefit.engine.runner import Runner, retry
from truefit.memory import heap
from truefit.planner import speed
from truefit.planner.choice import Option
from truefit.planner.forecast import Forecast
from truefit.planner.probes import trial

_WORTH_MEASURING_SECONDS = 0.5  # for the whole run
_SECONDS_FOR_A_TIMING = 0.02
_MOST_PASSES, _ROUNDS, _MOST_ROUNDS = 20, 2, 5
_MAY_BE_NOISE = 1.25  # a gain up to which more rounds are timed
_SHARE_OF_THE_RUN = 0.1
_CHECK_ROWS = 3


@dataclass(frozen=True)
class Bench:
    """`batch` is one of the training data, and the run has `steps` updates."""

    runner: Runner
    forecast: Forecast
    batch: Batch
    steps: int

    def is_long(self, option: Option) -> bool:
        return self.steps * option.seconds >= _WORTH_MEASURING_SECONDS

    def can_afford_timing(self, option: Option, rounds: int = _ROUNDS) -> bool:
        share = self.batch.micro_batches(option.plan)[0].rows / self.batch.rows
        return 2 * rounds * (_passes(option) + 1) * share <= _SHARE_OF_THE_RUN * self.steps

    def gain(self, option: Option, plan: Plan) -> float:
        """How many times as fast the plan is. 0 if it does not fit, fails, or gives other gradients."""
        if not self.succeeds(lambda: self.forecast.fits(plan) and self._agree(option.plan, plan)):
            return 0
        times: list[float] = []
        for done in range(1, _MOST_ROUNDS + 1):
            for each in (option.plan, plan):
                times.append(speed.measure(self.runner, each, self.batch, _passes(option)) or math.inf)
            gain = min(times[::2]) / min(times[1::2])
            if done >= _ROUNDS and not (1 < gain < _MAY_BE_NOISE and self.can_afford_timing(option, done + 1)):
                break
        return gain if math.isfinite(gain) else 0  # one of them could not be timed

    def faster(self, option: Option, plan: Plan, gain: float) -> Option:
        return Option(plan, self.forecast.footprint(plan), True, option.seconds / gain, option.measured)

    def succeeds(self, attempt: Callable[[], bool]) -> bool:
        try:
            with trial(self.runner), heap.set_to(self.runner.device, "lean"):
                return attempt()
        except Exception:  # the code has run without the lever, so the lever is the cause
            return False

    def _agree(self, plain: Plan, plan: Plan) -> bool:
        micro_batch = self.batch.micro_batches(plain)[0]
        sample = (
            micro_batch.split(_CHECK_ROWS)[0]
            if not any(d.uncuttable for d in self.forecast.batch_shapes)
            else micro_batch
        )
        quiet = Quiet()

        def gradients(twin: Runner) -> Sketches:
            with trial(twin), weights_guarded(twin.task.model), quiet:
                twin.rehearse(sample, audit=False)
                return sketches_of(0.0, twin.gradients, twin.mesh)

        sketches = [retry(partial(gradients, self.runner.twin(each))) for each in (plain, plan)]
        # In another layout, the draws of a whole batch would fall on other elements.
        if quiet.silenced and plan.channels_last != plain.channels_last and micro_batch.rows == self.batch.rows:
            return False
        allowed = rounding.tolerance(rounding.coarsest_epsilon(quiet.dtypes))
        return max(errors_between(*sketches).values()) <= allowed


def _passes(option: Option) -> int:
    return min(max(round(_SECONDS_FOR_A_TIMING / option.seconds), 1), _MOST_PASSES)
