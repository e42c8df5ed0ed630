"""The search for the fastest Plan in a budget."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from truefit.batches.batch import Batch
from truefit.core.arguments import format_bytes
from truefit.core.errors import CannotChunk, PlanError, Unsplittable
from truefit.core.failures import is_about_shapes, is_out_of_memory
from truefit.core.plan import Plan
from truefit.core.structure import find_blocks
from truefit.engine.microbatch.grad_cache import GradCache
from truefit.engine.runner import Runner, retry
from truefit.memory import heap
from truefit.memory.footprint import Footprint
from truefit.planner import speed
from truefit.planner.choice import Choice, Option
from truefit.planner.forecast import Forecast
from truefit.planner.levers import with_levers
from truefit.planner.levers.bench import Bench
from truefit.planner.levers.chunking import gain_from_chunks, has_a_wide_head
from truefit.planner.levers.products import may_gain_from_onednn
from truefit.planner.probes import trial
from truefit.planner.shortfall import budget_error

_WORTH_A_CHANGE = 1.07  # a smaller gain is within the error of an estimate, and of a measurement
_WORTH_CHUNKING = 1.03
_MOST_RECOMPUTE_TRACES = 4
_SECOND_FORWARD = 4 / 3
_MOST_HOLES = 4  # times those that are expected
_PLANNING_SHARE = 0.1
_WORTH_TIMING_SECONDS = 0.1  # for an update
_MOST_TIMED, _TIMING_ROUNDS, _CONTENDER = 4, 3, 1.35


class Planner:
    """Searches among the plans that share `base`'s precision. Call it inside `untouched`.

    Attributes:
        refusal: why training batches cannot be split, once that is known.
        way: how they are split, once that is known.
        may_chunk: False once the loss has failed in chunks.
    """

    def __init__(self, runner: Runner, forecast: Forecast, base: Plan, *, may_be_inexact: bool = False) -> None:
        self.refusal: Unsplittable | None = None
        self.way = ""
        self._runner, self._forecast = runner, forecast
        self._base, self._may_be_inexact = base, may_be_inexact
        self._blocks = len(find_blocks(runner.task.model))
        self._heaps = (None, "pooled", "lean") if heap.is_adjustable(runner.device) else (None,)
        self._method_known, self._has_logs, self._steps = False, False, 0
        self.may_chunk, self._chunked, self._onednn = True, False, False
        self._options: dict[Plan, Option] = {}
        self._too_large: set[Plan] = set()  # they ran out of memory, whatever the forecast says

    def choose(self, batch: Batch | None, steps: int = 0, *, started: float | None = None) -> Choice:
        """`batch` is one of the training data. The time spent from `started` is kept to a tenth of `steps` updates."""
        started = started or time.monotonic()
        self._steps = steps or self._steps  # a plan made in mid-run is for the same run
        bench = None if batch is None else Bench(self._runner, self._forecast, batch, self._steps)
        self._chunked &= self.may_chunk
        self._onednn = False
        best = self._search(batch)
        if bench is not None and self.may_chunk and not self._chunked and has_a_wide_head(bench):
            best = self._with_chunks(bench, best)
        if best is None and batch is not None and not self._method_known:
            # The smallest budget must not count on a split that would be refused. Single rows show most causes.
            single = self._leanest()[-1]
            if self._splits_training(single) and self._forecast.footprint_beyond_budget(single):
                self.learn_method(batch, single)
        if best is None and self._forecast.split_calls and self._has_logs and self._runner.keeps_logs:
            self._runner.keeps_logs, self._method_known, self._forecast.split_calls = False, False, set()
            best = self._search(batch)  # the logs may be all that needs split calls
        if best is None and (self.refusal or self._forecast.split_calls) and self._may_be_inexact and self._base.exact:
            self._forecast.split_calls = set()
            self._base, self._method_known = replace(self._base, exact=False), False
            best = self._search(batch)
        if best is None:
            leanest = self._leanest()
            if bench is not None and self.may_chunk and has_a_wide_head(bench):
                chunked = [replace(plan, chunked_loss=not plan.chunked_loss) for plan in leanest]
                with suppress(Exception):  # the model runs without chunks, so they are the cause
                    leanest += [plan for plan in chunked if self._forecast.footprint_beyond_budget(plan)]
            raise budget_error(self._runner.task.model, self._forecast, leanest, self.refusal)
        if bench is not None and may_gain_from_onednn(bench, best):
            best = self._with_onednn(bench, best)
        if bench is not None:
            best = self._timed(best, bench.batch, started + _PLANNING_SHARE * steps * best.seconds)
            best = with_levers(bench, best, list(self._options.values()))
            self._options[best.plan] = best
        plan = self._limited(best)
        considered = tuple(replace(o, plan=plan) if o.plan == best.plan else o for o in self._options.values())
        way = f" It takes {self.way}." if self.way and self._splits_training(plan) else ""
        return Choice(plan, self._reason(best) + way, self._forecast.budget, best.footprint, considered)

    def learn_method(self, batch: Batch, plan: Plan, *, calls: bool = False) -> None:
        """Finds how the plan splits the batch, which may change its footprint, or that it cannot.

        `calls` says that another batch has needed split calls.
        """
        runner = self._runner.twin(plan)
        if calls:
            runner.splitter.go_to_split_calls()
        try:
            with trial(runner), heap.set_to(runner.device, "lean"):
                splitter = retry(partial(runner.choose_way, batch, plan.micro_batch or batch.rows))
            self._forecast.split_calls, self.way = splitter.calls.split if splitter.calls else set(), splitter.way
            self._forecast.caches_gradients = splitter.calls is None and isinstance(splitter.method, GradCache)
        except Unsplittable as refusal:
            self.refusal = refusal.with_traceback(None)
        except Exception as error:
            if is_about_shapes(error):
                self.refusal = Unsplittable(f"the model or its loss fails on fewer rows ({error})")
            elif not is_out_of_memory(error):
                raise
        self._method_known, self._has_logs = True, bool(runner.objective.log_names)
        self._forecast.take_stock(sum(batch.sizes))

    def _with_chunks(self, bench: Bench, best: Option | None) -> Option | None:
        """The best plan with the loss in chunks, if that is faster, or alone fits with its split checked."""
        needed = best is None or best.plan.check_rows == 1
        gain = 0 if best is None or needed else gain_from_chunks(bench, best)
        if not needed and gain * _WORTH_A_CHANGE < 1:
            return best
        self._chunked, blocks = True, self._blocks
        try:
            found = self._search(bench.batch)
        except Exception:  # if the chunks are not the cause, the search without them fails too
            found, self.may_chunk, self._blocks = None, False, blocks
        if found is not None:
            if best is None or (needed and found.plan.check_rows != 1):
                return found
            same_split = self._option(replace(best.plan, chunked_loss=True))
            if gain * same_split.seconds > _WORTH_CHUNKING * found.seconds:
                return found
        self._chunked = False
        return self._search(bench.batch)

    def _with_onednn(self, bench: Bench, best: Option) -> Option:
        """Its kernels take memory, so the plan that is best with them may have smaller micro-batches."""
        self._onednn = True
        found = self._search(bench.batch)
        if found is not None and found.plan.check_rows == best.plan.check_rows:
            gain = bench.gain(replace(found, plan=replace(found.plan, onednn=False)), found.plan)
            if gain * best.seconds > _WORTH_A_CHANGE * found.seconds:
                self._options = {
                    plan: replace(option, seconds=option.seconds / gain) for plan, option in self._options.items()
                }
                return self._options[found.plan]
        self._onednn = False
        return self._search(bench.batch) or best

    def _search(self, batch: Batch | None) -> Option | None:
        while True:
            self._options.clear()
            best = self._best_of(list(self._shapes(unchecked=False)))
            best = best or self._best_of(list(self._shapes(unchecked=True)))
            splits = [o.plan for o in self._options.values() if o.fits and self._splits_training(o.plan)]
            if self._method_known or batch is None or best is None or not self._splits_training(best.plan):
                return best
            self.learn_method(batch, min(splits, key=lambda plan: plan.micro_batch or 0))

    def _shapes(self, *, unchecked: bool) -> Iterator[Plan]:
        """The plans without recomputation, from the plainest on."""
        for cut in self._cuts():
            size = cut.micro_batch
            # The check may need more than a micro-batch: of one or two rows, or of one large graph.
            small = cut.limits_graphs or (size is not None and size <= 2)
            checks: tuple[int | None, ...] = (None, 2) if small else (None,)
            if unchecked:
                checks = (1,) if size == 1 else ()
            for check_rows in checks:
                # A pooled heap is never slower than the usual one, which has its place in the plain plan alone.
                for kind in self._heaps if size is None else self._heaps[-2:]:
                    yield replace(cut, check_rows=check_rows, heap=kind)

    def _cuts(self) -> list[Plan]:
        """The ways to cut a batch, from none to the smallest micro-batches. Graphs have limits of their own."""
        batch_shape, cuts = self._forecast.largest(), []
        for size in self._sizes():
            cut = replace(self._base, micro_batch=size, chunked_loss=self._chunked, onednn=self._onednn)
            if batch_shape.graphs is None or size is None or size >= batch_shape.rows:
                cuts.append(cut)
            else:
                cuts += [replace(cut, micro_nodes=n, micro_edges=e) for n, e in batch_shape.graphs.limits(size)]
        return cuts

    def _sizes(self) -> list[int | None]:
        """Sizes that cut the batch into micro-batches nearly alike, each about two thirds of the one before."""
        batch_shapes = self._forecast.batch_shapes
        rows = self._training_rows() or max(batch_shape.rows for batch_shape in batch_shapes)
        sizes = {rows} if any(batch_shape.rows > rows for batch_shape in batch_shapes) else set()
        self.refusal = self.refusal or next((d.uncuttable for d in batch_shapes if d.uncuttable), None)
        if any(batch_shape.uncuttable for batch_shape in batch_shapes):
            return [None]
        if self.refusal is None or not self._base.exact:
            counts = {base << power for base in (2, 3) for power in range(rows.bit_length())}
            sizes |= {size for count in counts if (size := math.ceil(rows / count)) < rows}
        return [None, *sorted(sizes, reverse=True)]

    def _best_of(self, shapes: list[Plan]) -> Option | None:
        if not shapes:
            return None
        plain = [self._option(shape) for shape in shapes]
        best = _fastest([option for option in plain if option.fits])
        # Recomputation costs time, so it is traced only if what does not fit is much faster than what does.
        hopeful = [o for o in plain if not o.fits and (best is None or o.seconds * 1.2 < best.seconds)]
        try:
            ends = [(option, self._option(replace(option.plan, recompute=True))) for option in hopeful if self._blocks]
        except CannotChunk:
            raise
        except PlanError:  # the model cannot be recomputed
            self._blocks = 0
            return best
        if ends := [(none, every) for none, every in ends if every.fits]:
            none, every = min(ends, key=lambda pair: self._seconds_between(*pair))
            # The fewest blocks may leave the heap so little room that recomputing them all is faster.
            return _fastest([*filter(None, [best]), self._fewest_blocks(none.plan), every])
        return best

    def _share_between(self, over: Option, under: Option) -> float:
        """How far from one option to the other the budget is met, if memory falls evenly."""
        if over.footprint is None or under.footprint is None:
            return 0.5
        return (over.footprint.bound - self._forecast.budget) / max(over.footprint.bound - under.footprint.bound, 1)

    def _seconds_between(self, none: Option, every: Option) -> float:
        if none.footprint is None:
            return every.seconds
        return none.seconds + self._share_between(none, every) * (every.seconds - none.seconds)

    def _fewest_blocks(self, shape: Plan) -> Option:
        low, high = 0, self._blocks
        over, under = self._option(shape), self._option(replace(shape, recompute=True))
        for _ in range(_MOST_RECOMPUTE_TRACES):
            if high - low <= 1:
                break
            count = min(max(low + math.ceil(self._share_between(over, under) * (high - low)), low + 1), high - 1)
            option = self._option(replace(shape, recompute=count))
            if option.fits:
                high, under = count, option
            else:
                low, over = count, option
        return under

    def _option(self, plan: Plan) -> Option:
        if plan not in self._options:
            footprint = self._forecast.footprint(plan)
            fits = footprint is not None and footprint.bound <= self._forecast.budget and plan not in self._too_large
            self._options[plan] = Option(plan, footprint, fits, self._seconds(plan, footprint))
        return self._options[plan]

    def _seconds(self, plan: Plan, footprint: Footprint | None) -> float:
        batch_shape = self._forecast.largest()
        size = math.ceil(batch_shape.rows / math.ceil(batch_shape.rows / (plan.micro_batch or batch_shape.rows)))
        micro_batches, micro_batch = (
            (batch_shape.rows / size, size) if batch_shape.graphs is None else batch_shape.graphs.usual(plan)
        )
        if (trace := self._forecast.trace(batch_shape, plan, micro_batch)) is None:
            return 0.0
        pressure = footprint.returned / (footprint.allocator + footprint.returned or 1) if footprint else 0
        seconds = speed.estimate(trace, micro_batches, plan, self._runner.device, pressure)
        return seconds * (_SECOND_FORWARD if micro_batches > 1 and self._forecast.runs_twice else 1)

    def _timed(self, best: Option, batch: Batch, deadline: float) -> Option:
        """Measures the closest rivals of the best estimate, if the run is long enough to repay that."""
        if best.seconds < _WORTH_TIMING_SECONDS or time.monotonic() + 4 * best.seconds > deadline:
            return best
        if not self._method_known and self._sizes()[1:]:
            best = self._with_method_known(best, batch)
        rivals = {(best.plan.micro_batch, best.plan.recompute): best}
        for option in sorted(self._options.values(), key=lambda option: option.seconds):
            if option.plan.micro_batch is not None and _fills_heap(option) and not _fills_heap(best):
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
                self._too_large.add(option.plan)
                return self._timed(found, batch, deadline) if (found := self._search(batch)) else best
            seconds *= _SECOND_FORWARD if share < 1 and self._forecast.runs_twice else 1
            # One micro-batch does not fill the heap, so what the next ones lose by its cap is estimated.
            seconds *= option.seconds / (self._seconds(option.plan, None) or option.seconds)
            times[option.plan] = min(seconds, times.get(option.plan, math.inf))
        if times.get(best.plan, math.inf) == math.inf:
            return best
        scale = times[best.plan] / best.seconds
        for plan, option in self._options.items():
            self._options[plan] = replace(
                option, seconds=times.get(plan, option.seconds * scale), measured=plan in times
            )
        return _fastest([self._options[plan] for plan in times]) or best

    def _with_method_known(self, best: Option, batch: Batch) -> Option:
        with suppress(ValueError):
            splits = (o.plan for o in self._options.values() if o.fits and self._splits_training(o.plan))
            self.learn_method(batch, min(splits, key=lambda plan: plan.micro_batch or 0))
        return self._search(batch) or best

    def _limited(self, option: Option) -> Plan:
        """The plan with the budget in it, if its heap could grow that far. It then keeps it under any Trainer."""
        footprint, budget = option.footprint, self._forecast.budget
        if footprint is None or not heap.is_adjustable(self._runner.device):
            return option.plan
        holes = footprint.allocator + footprint.returned
        return (
            replace(option.plan, heap_limit=budget) if footprint.bound + _MOST_HOLES * holes > budget else option.plan
        )

    def _leanest(self) -> list[Plan]:
        """The plans that take the least memory: first with the split checked, then unchecked."""
        cut = self._cuts()[-1]
        checks = (2, 1) if cut.micro_batch == 1 else (None,)
        recomputes = (False, True) if self._blocks else (False,)
        shape = replace(cut, heap=self._heaps[-1])
        return [replace(shape, check_rows=rows, recompute=recompute) for rows in checks for recompute in recomputes]

    def _training_rows(self) -> int:
        return max(
            (batch_shape.rows for batch_shape in self._forecast.batch_shapes if not batch_shape.validation), default=0
        )

    def _splits_training(self, plan: Plan) -> bool:
        return plan.micro_batch is not None and plan.micro_batch < self._training_rows()

    def _reason(self, best: Option) -> str:
        searched, plain = self._base in self._options, self._option(self._base)
        if best.plan == plain.plan:
            return "Whole batches fit, and no other plan is clearly faster."
        need = "more than the budget"
        if plain.footprint is not None:
            size = plain.footprint.total + plain.footprint.returned
            if plain.fits and size <= self._forecast.budget:
                if not searched:  # its time is not on the scale of those that were measured
                    return "A plain loop would fit too, but take longer."
                if plain.seconds < _WORTH_A_CHANGE * best.seconds:
                    return "A plain loop would fit too, and take a little longer."
                return f"A plain loop would fit too, but take about {plain.seconds / best.seconds:.2f} times as long."
            need = f"about {format_bytes(size)}{'' if size > self._forecast.budget else ', too near the budget'}"
        whole = f" Batches stay whole, since {self.refusal.cause}." if self.refusal and best.plan.exact else ""
        return f"A plain loop would take {need}; this is the fastest plan that fits.{whole}"


def _fastest(options: list[Option]) -> Option | None:
    """The first of those that are about as fast as any. Of micro-batches, those that leave the heap room come first."""
    least = min((option.seconds for option in options), default=0)
    close = [option for option in options if option.seconds <= _WORTH_A_CHANGE * least]
    if close and close[0].plan.micro_batch is not None:
        # Holes are hard to foresee, and a heap at its cap is watched and trimmed all the time.
        close.sort(key=_fills_heap)
    return next(iter(close), None)


def _fills_heap(option: Option) -> bool:
    return option.footprint is not None and option.footprint.returned > 0
