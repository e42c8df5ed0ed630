"""Choosing the fastest Plan in a budget: by estimate, then by timing, then with levers."""

import math
import time
from contextlib import suppress
from dataclasses import replace

from truefit.batches.batch import Batch
from truefit.core.arguments import format_bytes
from truefit.core.errors import PlanError
from truefit.core.plan import Plan
from truefit.engine.levers import LEVERS
from truefit.engine.levers.bench import WORTH_A_CHANGE, Option
from truefit.engine.levers.lever import Lever
from truefit.engine.runner import Runner
from truefit.memory import heap
from truefit.planner import speed
from truefit.planner.bench import Bench
from truefit.planner.candidates import SECOND_FORWARD, Candidates, fastest, fills_heap
from truefit.planner.choice import Choice
from truefit.planner.forecast import Forecast
from truefit.planner.shortfall import budget_error

_MOST_HOLES = 4  # times those that are expected
_WORTH_FEWER_READS = 0.15  # of an update
_ROOM_TO_PROBE = 60_000_000  # reading weights in, a first pass and the operator that ends it take memory too
_WORTH_TIMING_SECONDS = 0.1  # for an update
_MOST_TIMED, _TIMING_ROUNDS, _CONTENDER = 4, 3, 1.35


class Planner:
    """Chooses among the plans that share `base`'s precision. Call it inside `untouched`."""

    def __init__(self, runner: Runner, forecast: Forecast, base: Plan, *, may_be_inexact: bool = False) -> None:
        self._runner, self.forecast, self.candidates = runner, forecast, Candidates(runner, forecast, base)
        self._may_be_inexact, self._steps = may_be_inexact, 0

    def choose(self, batch: Batch | None, steps: int = 0, *, started: float | None = None) -> Choice:
        """`batch` is one of the training data. Timing, from `started`, stops where `steps` updates do not repay it."""
        started, candidates = started or time.monotonic(), self.candidates
        self._steps = steps or self._steps  # a plan made in mid-run is for the same run
        bench = None if batch is None else Bench(self._runner, candidates, batch, self._steps)
        candidates.levers &= {lever.name for lever in LEVERS if lever.saves_memory} - candidates.failed
        if (best := self._with_least_offloaded(bench) or self._with_concessions(batch)) is None:
            raise budget_error(self._runner.task.model, self.forecast, self._leanest(bench), candidates.refusal)
        if bench:
            for lever in LEVERS:
                if lever.takes_memory and self._may_try(lever, bench):
                    best = self._searched_with(lever, bench, best) or best
            best = self._timed(best, bench.batch, started + speed.allowance(steps * best.seconds))
            best = self._with_other_levers(bench, best) if bench.is_long(best) else best
            candidates.options[best.plan] = best
        plan = self._limited(best)
        considered = tuple(replace(o, plan=plan) if o.plan == best.plan else o for o in candidates.options.values())
        way = f" It takes {candidates.way}." if candidates.way and candidates.splits_training(plan) else ""
        return Choice(plan, self._reason(best) + way, self.forecast.budget, best.footprint, considered)

    def resume_from(self, plan: Plan, steps: int) -> None:
        """Later choices start as if this one had been made here."""
        self._steps = steps or self._steps
        self.candidates.levers = {lever.name for lever in LEVERS if lever.saves_memory and getattr(plan, lever.name)}

    def _with_least_offloaded(self, bench: Bench | None) -> Option | None:
        """An unchecked split comes last. Where nothing fits, the candidates are left with all that is worth it out."""
        forecast, choices, failed = self.forecast, self.forecast.offloadable.choices(), -math.inf
        self.candidates.may_be_unchecked = False
        for kinds in choices:
            loads = "weights" not in kinds and forecast.offloadable.offloaded_weights() > _ROOM_TO_PROBE
            floor, saving = forecast.floor(kinds) + _ROOM_TO_PROBE * loads, forecast.offloadable.saving(kinds)
            if len(choices) == 1 or (floor <= forecast.budget and saving > failed):
                if best := self._with_or_without_activations(bench, kinds):
                    return best
                failed = saving
        self.candidates.may_be_unchecked, most = True, max(choices, key=len)
        self.candidates.levers.clear()  # on very few rows, one may take more than it saves
        best = self._with_or_without_activations(bench, most)
        self.candidates.offload = best.plan.offload if best else most
        return best

    def _with_or_without_activations(self, bench: Bench | None, kinds: tuple[str, ...]) -> Option | None:
        best, failed = self._search(bench, kinds), self.candidates.failed
        if bench is None or "activations" in failed or (best and not self._waits_for_the_tier(best)):
            return best
        try:
            other = self._search(bench, (*kinds, "activations"))
        except PlanError:  # the model has run without that, so it is the cause
            other = None
            failed.add("activations")
        return other if best is None or (other and other.seconds < best.seconds) else self._search(bench, kinds)

    def _search(self, bench: Bench | None, kinds: tuple[str, ...]) -> Option | None:
        """Where even the weights do not fit, probes are slow, and it starts with all levers that save memory."""
        candidates = self.candidates
        self.forecast.settle(kinds)
        candidates.offload = kinds
        untried = [each for each in LEVERS if each.saves_memory and each.name not in candidates.levers]
        best = None if untried and "weights" in kinds else candidates.search(bench.batch if bench else None)
        searched, keep = not untried or "weights" not in kinds, "weights" in kinds and not candidates.may_be_unchecked
        for lever in untried:
            if bench and self._may_try(lever, bench):
                best, searched = self._searched_with(lever, bench, best, keep=keep), True
        return best if searched else candidates.search(bench.batch if bench else None)

    def _waits_for_the_tier(self, option: Option) -> bool:
        """Weights are read for each micro-batch, so few large ones with offloaded activations may be faster."""
        micro_batches = self.forecast.largest().rows / (option.plan.micro_batch or math.inf)
        waiting = [self.forecast.offloadable.seconds(option.plan, count, 0) for count in (micro_batches, 1)]
        return waiting[0] - waiting[1] > _WORTH_FEWER_READS * option.seconds

    def _may_try(self, lever: type[Lever], bench: Bench) -> bool:
        is_possible = lever.works_offloaded or not self.candidates.offload
        return is_possible and lever.name not in self.candidates.failed and lever.suits(bench)

    def _searched_with(
        self, lever: type[Lever], bench: Bench, best: Option | None, *, keep: bool = False
    ) -> Option | None:
        """The best plan with a lever that changes what fits, if that gains or alone fits.

        With `keep` it stays on though nothing fits, unless it fails.
        """
        candidates = self.candidates
        if best is None:
            if (found := bench.search_with(lever.name)) or (keep and lever.name not in candidates.failed):
                return found
        elif found := lever.propose(bench, best):
            if found.seconds != (estimate := candidates.option(found.plan).seconds):
                candidates.rescale(found.seconds / estimate)  # its gain holds for them all
            return candidates.option(found.plan)
        if lever.name not in candidates.levers:  # it has made no search
            return best
        candidates.levers.remove(lever.name)
        return candidates.search(bench.batch)

    def _with_other_levers(self, bench: Bench, best: Option) -> Option:
        before: dict[str, Option] = {}
        for lever in LEVERS:
            if not (lever.saves_memory or lever.takes_memory) and self._may_try(lever, bench):
                before[lever.name] = start = before.get(lever.rival, best)
                if (found := lever.propose(bench, start)) and (start is best or found.seconds < best.seconds):
                    best = found
        return best

    def _with_concessions(self, batch: Batch | None) -> Option | None:
        """Where nothing fits, it gives up the step's logs, and then exactness if it may."""
        candidates, forecast, best = self.candidates, self.forecast, None
        if batch is not None and not candidates.method_known:
            # The smallest budget must not count on a split that would be refused. Single rows show most causes.
            single = candidates.leanest()[-1]
            if candidates.splits_training(single) and forecast.footprint_beyond_budget(single):
                candidates.learn_method(batch, single)
        if forecast.split_calls and candidates.has_logs and self._runner.keeps_logs:
            self._runner.keeps_logs, candidates.method_known, forecast.split_calls = False, False, set()
            best = candidates.search(batch)  # the logs may be all that needs split calls
        if not best and (candidates.refusal or forecast.split_calls) and self._may_be_inexact and candidates.base.exact:
            candidates.base = replace(candidates.base, exact=False)
            candidates.method_known, forecast.split_calls = False, set()
            best = candidates.search(batch)
        return best

    def _leanest(self, bench: Bench | None) -> list[Plan]:
        """With and without each lever that saves memory, and offloaded activations."""
        plans = self.candidates.leanest()
        for lever in LEVERS:
            if bench and lever.saves_memory and self._may_try(lever, bench):
                others = [lever.switched(plan, lever.name not in self.candidates.levers) for plan in plans]
                with suppress(Exception):  # the model runs without the lever, so that is the cause
                    plans += [plan for plan in others if self.forecast.footprint_beyond_budget(plan)]
        if bench and "activations" not in self.candidates.failed:
            others = [replace(plan, offload=(*plan.offload, "activations")) for plan in plans]
            with suppress(PlanError):
                plans += [plan for plan in others if self.forecast.footprint_beyond_budget(plan)]
        return plans

    def _timed(self, best: Option, batch: Batch, deadline: float) -> Option:
        """Measures the closest rivals of the best estimate, if the run is long enough to repay that."""
        if best.seconds < _WORTH_TIMING_SECONDS or time.monotonic() + 4 * best.seconds > deadline:
            return best
        candidates = self.candidates
        if not candidates.method_known and candidates.sizes()[1:]:
            with suppress(ValueError):  # no split fits
                candidates.learn_method(batch, candidates.smallest_split())
            best = candidates.search(batch) or best
        rivals = {(best.plan.micro_batch, best.plan.recompute): best}
        for option in sorted(candidates.options.values(), key=lambda option: option.seconds):
            if option.plan.micro_batch is not None and fills_heap(option) and not fills_heap(best):
                continue  # one micro-batch would not show what the cap costs
            if option.fits and option.seconds < _CONTENDER * best.seconds and len(rivals) < _MOST_TIMED:
                rivals.setdefault((option.plan.micro_batch, option.plan.recompute), option)
        times: dict[Plan, float] = {}
        for option in [*rivals.values()] * _TIMING_ROUNDS if len(rivals) > 1 else ():
            share = min((option.plan.micro_batch or batch.rows) / batch.rows, 1)
            passes = 1 if share > 0.2 else 2
            if time.monotonic() + (passes + 1) * share * times.get(option.plan, option.seconds) > deadline:
                break
            if (seconds := speed.measure(self._runner, option.plan, batch, passes)) is None:
                candidates.too_large.add(option.plan)
                return self._timed(found, batch, deadline) if (found := candidates.search(batch)) else best
            seconds *= SECOND_FORWARD if share < 1 and self.forecast.runs_twice else 1
            # One micro-batch does not fill the heap, so what the next ones lose by its cap is estimated.
            seconds *= option.seconds / (candidates.seconds(option.plan, None) or option.seconds)
            times[option.plan] = min(seconds, times.get(option.plan, math.inf))
        if times.get(best.plan, math.inf) == math.inf:
            return best
        candidates.rescale(times[best.plan] / best.seconds)
        for plan, seconds in times.items():
            candidates.options[plan] = replace(candidates.options[plan], seconds=seconds, measured=True)
        return fastest([candidates.options[plan] for plan in times]) or best

    def _limited(self, option: Option) -> Plan:
        """The plan with the budget in it, if its heap could grow that far. It then keeps it under any Trainer."""
        footprint, budget = option.footprint, self.forecast.budget
        if footprint is None or not heap.is_adjustable(self._runner.device):
            return option.plan
        holes = footprint.allocator + footprint.returned
        return (
            replace(option.plan, heap_limit=budget) if footprint.bound + _MOST_HOLES * holes > budget else option.plan
        )

    def _reason(self, best: Option) -> str:
        candidates = self.candidates
        if set(best.plan.offload) - {"activations"}:  # a plain pass cannot even be probed
            floor = self.forecast.floor(())
            need = f"over {format_bytes(floor)}" if floor > self.forecast.budget else "more than the budget"
            return f"A plain loop would take {need}; this offloads what it must."
        searched, plain = candidates.base in candidates.options, candidates.option(candidates.base)
        if best.plan == plain.plan:
            return "Whole batches fit, and no other plan is clearly faster."
        need = "more than the budget"
        if plain.footprint is not None:
            size = plain.footprint.total + plain.footprint.returned
            if plain.fits and size <= self.forecast.budget:
                if not searched:  # its time is not on the scale of those that were measured
                    return "A plain loop would fit too, but take longer."
                if plain.seconds < WORTH_A_CHANGE * best.seconds:
                    return "A plain loop would fit too, and take a little longer."
                return f"A plain loop would fit too, but take about {plain.seconds / best.seconds:.2f} times as long."
            need = f"about {format_bytes(size)}{'' if size > self.forecast.budget else ', too near the budget'}"
        refusal = candidates.refusal
        whole = f" Batches stay whole, since {refusal.cause}." if refusal and best.plan.exact else ""
        return f"A plain loop would take {need}; this is the fastest plan that fits.{whole}"
