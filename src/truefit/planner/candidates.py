"""The plans that may be chosen, and the best of them by estimate."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from truefit.batches.batch import Batch
from truefit.core.errors import LeverFailed, PlanError, Unsplittable
from truefit.core.failures import is_about_shapes, is_out_of_memory
from truefit.core.plan import Plan
from truefit.core.structure import find_blocks
from truefit.engine.levers.bench import WORTH_A_CHANGE, Option
from truefit.engine.microbatch.grad_cache import GradCache
from truefit.engine.probe_runner import ProbeRunner
from truefit.engine.runner import Runner, retry
from truefit.memory import heap
from truefit.memory.footprint import Footprint
from truefit.planner import speed
from truefit.planner.forecast import Forecast
from truefit.planner.probes import trial

SECOND_FORWARD = 4 / 3
_MOST_RECOMPUTE_TRACES = 4
_WORTH_A_TRACE = 1 / 16  # of the blocks, which is 2% of an update


class Candidates:
    """`base` with each split, heap and number of recomputed blocks. Call it inside `untouched`.

    Attributes:
        options: those of the last search.
        levers: the names of those that every candidate has on.
        offload: what every candidate offloads.
        may_be_unchecked: whether single rows will do where two do not fit for the check.
        failed: the names of those that are not to be tried again.
        too_large: plans that ran out of memory, whatever the forecast says.
        refusal: why training batches cannot be split, once that is known.
        way: how they are split, once that is known.
    """

    def __init__(self, runner: Runner, forecast: Forecast, base: Plan) -> None:
        self._runner, self.forecast, self.base = runner, forecast, base
        self.options: dict[Plan, Option] = {}
        self.levers, self.failed, self.too_large = set[str](), set[str](), set[Plan]()
        self.refusal: Unsplittable | None = None
        self.offload: tuple[str, ...] = ()
        self.may_be_unchecked = True
        self.way, self.method_known, self.has_logs = "", False, False
        self._blocks = len(find_blocks(runner.task.model))
        self._heaps = (None, "pooled", "lean") if heap.is_adjustable(runner.device) else (None,)

    def search(self, batch: Batch | None) -> Option | None:
        while True:
            self.options.clear()
            best = self._best_of(list(self._shapes(unchecked=False)))
            if best is None and self.may_be_unchecked:
                best = self._best_of(list(self._shapes(unchecked=True)))
            if self.method_known or batch is None or best is None or not self.splits_training(best.plan):
                return best
            self.learn_method(batch, self.smallest_split())

    def search_with(self, lever: str, batch: Batch) -> Option | None:
        """The lever stays among `levers`."""
        self.levers.add(lever)
        blocks = self._blocks
        try:
            return self.search(batch)
        except Exception:  # if the lever is not the cause, the search without it fails too
            self.failed.add(lever)
            self._blocks = blocks
            return None

    def smallest_split(self) -> Plan:
        splits = (o.plan for o in self.options.values() if o.fits and self.splits_training(o.plan))
        return min(splits, key=lambda plan: plan.micro_batch or 0)

    def rescale(self, factor: float) -> None:
        self.options = {plan: replace(option, seconds=option.seconds * factor) for plan, option in self.options.items()}

    def learn_method(self, batch: Batch, plan: Plan, *, calls: bool = False) -> None:
        """Finds how the plan splits the batch, which may change its footprint, or that it cannot.

        `calls` says that another batch has needed split calls.
        """
        runner = ProbeRunner(self._runner, plan)
        if calls:
            runner.splitter.go_to_split_calls()
        try:
            with trial(runner), heap.set_to(runner.device, "lean"):
                splitter = retry(partial(runner.choose_way, batch, plan.micro_batch or batch.rows))
            self.forecast.split_calls, self.way = splitter.calls.split if splitter.calls else set(), splitter.way
            self._runner.checked_in_planning = splitter
            self.forecast.caches_gradients = splitter.calls is None and isinstance(splitter.method, GradCache)
        except Unsplittable as refusal:
            self.refusal = refusal.with_traceback(None)
        except Exception as error:
            if is_about_shapes(error):
                self.refusal = Unsplittable(f"the model or its loss fails on fewer rows ({error})")
            elif not is_out_of_memory(error):
                raise
        self.method_known, self.has_logs = True, bool(runner.objective.log_names)
        self.forecast.take_stock(sum(batch.sizes))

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
        batch_shape, cuts = self.forecast.largest(), []
        levers: dict[str, Any] = dict.fromkeys(self.levers, True)
        for size in self.sizes():
            cut = replace(self.base, micro_batch=size, offload=self.offload, **levers)
            if batch_shape.graphs is None or size is None or size >= batch_shape.rows:
                cuts.append(cut)
            else:
                cuts += [replace(cut, micro_nodes=n, micro_edges=e) for n, e in batch_shape.graphs.limits(size)]
        return cuts

    def sizes(self) -> list[int | None]:
        """Sizes that cut the batch into micro-batches nearly alike, each about two thirds of the one before."""
        batch_shapes = self.forecast.batch_shapes
        rows = self._training_rows() or max(batch_shape.rows for batch_shape in batch_shapes)
        sizes = {rows} if any(batch_shape.rows > rows for batch_shape in batch_shapes) else set()
        self.refusal = self.refusal or next((d.uncuttable for d in batch_shapes if d.uncuttable), None)
        if any(batch_shape.uncuttable for batch_shape in batch_shapes):
            return [None]
        if self.refusal is None or not self.base.exact:
            counts = {base << power for base in (2, 3) for power in range(rows.bit_length())}
            sizes |= {size for count in counts if (size := math.ceil(rows / count)) < rows}
        return [None, *sorted(sizes, reverse=True)]

    def _best_of(self, shapes: list[Plan]) -> Option | None:
        if not shapes:
            return None
        plain = [self.option(shape) for shape in shapes]
        best = fastest([option for option in plain if option.fits])
        # Recomputation costs time, so it is traced only if what does not fit is much faster than what does.
        hopeful = [o for o in plain if not o.fits and (best is None or o.seconds * 1.2 < best.seconds)]
        try:
            ends = [(option, self.option(replace(option.plan, recompute=True))) for option in hopeful if self._blocks]
        except LeverFailed:
            raise
        except PlanError:  # the model cannot be recomputed
            self._blocks = 0
            return best
        if ends := [(none, every) for none, every in ends if every.fits]:
            none, every = min(ends, key=lambda pair: self._seconds_between(*pair))
            # The fewest blocks may leave the heap so little room that recomputing them all is faster.
            return fastest([*filter(None, [best]), self._fewest_blocks(none.plan), every])
        return best

    def _share_between(self, over: Option, under: Option) -> float:
        """How far from one option to the other the budget is met, if memory falls evenly."""
        if over.footprint is None or under.footprint is None:
            return 0.5
        return (over.footprint.bound - self.forecast.budget) / max(over.footprint.bound - under.footprint.bound, 1)

    def _seconds_between(self, none: Option, every: Option) -> float:
        if none.footprint is None:
            return every.seconds
        return none.seconds + self._share_between(none, every) * (every.seconds - none.seconds)

    def _fewest_blocks(self, shape: Plan) -> Option:
        low, high = 0, self._blocks
        over, under = self.option(shape), self.option(replace(shape, recompute=True))
        if over.footprint is None and "weights" in shape.offload:  # few blocks could be spared, at a slow probe each
            return under
        for _ in range(_MOST_RECOMPUTE_TRACES):
            # Repeated blocks are alike, so this is usually right the first time, and then comes out as `high`.
            count = max(low + math.ceil(self._share_between(over, under) * (high - low)), low + 1)
            if high - count < _WORTH_A_TRACE * self._blocks:
                break
            option = self.option(replace(shape, recompute=count))
            if option.fits:
                high, under = count, option
            else:
                low, over = count, option
        return under

    def option(self, plan: Plan) -> Option:
        if plan not in self.options:
            footprint = self.forecast.footprint(plan)
            fits = footprint is not None and footprint.bound <= self.forecast.budget and plan not in self.too_large
            self.options[plan] = Option(plan, footprint, fits, self.seconds(plan, footprint))
        return self.options[plan]

    def seconds(self, plan: Plan, footprint: Footprint | None) -> float:
        batch_shape = self.forecast.largest()
        size = math.ceil(batch_shape.rows / math.ceil(batch_shape.rows / (plan.micro_batch or batch_shape.rows)))
        micro_batches, micro_batch = (
            (batch_shape.rows / size, size) if batch_shape.graphs is None else batch_shape.graphs.usual(plan)
        )
        if (trace := self.forecast.trace(batch_shape, plan, micro_batch)) is None:
            return 0.0
        pressure = footprint.returned / (footprint.allocator + footprint.returned or 1) if footprint else 0
        seconds = speed.estimate(trace, micro_batches, plan, self._runner.device, pressure)
        seconds += self.forecast.offloadable.seconds(plan, micro_batches, trace.offloaded[0]) if plan.offload else 0
        return seconds * (SECOND_FORWARD if micro_batches > 1 and self.forecast.runs_twice else 1)

    def leanest(self) -> list[Plan]:
        """The plans that take the least memory: first with the split checked, then unchecked."""
        cut = self._cuts()[-1]
        checks = (2, 1) if cut.micro_batch == 1 else (None,)
        recomputes = (False, True) if self._blocks else (False,)
        shape = replace(cut, heap=self._heaps[-1])
        return [replace(shape, check_rows=rows, recompute=recompute) for rows in checks for recompute in recomputes]

    def _training_rows(self) -> int:
        return max(
            (batch_shape.rows for batch_shape in self.forecast.batch_shapes if not batch_shape.validation), default=0
        )

    def splits_training(self, plan: Plan) -> bool:
        return plan.micro_batch is not None and plan.micro_batch < self._training_rows()


def fastest(options: list[Option]) -> Option | None:
    """The first of those that are about as fast as any. Of micro-batches, those that leave the heap room come first."""
    least = min((option.seconds for option in options), default=0)
    close = [option for option in options if option.seconds <= WORTH_A_CHANGE * least]
    if close and close[0].plan.micro_batch is not None:
        # Holes are hard to foresee, and a heap at its cap is watched and trimmed all the time.
        close.sort(key=fills_heap)
    return next(iter(close), None)


def fills_heap(option: Option) -> bool:
    return option.footprint is not None and option.footprint.returned > 0
