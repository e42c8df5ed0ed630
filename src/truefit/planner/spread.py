"""The search for a Plan on several devices. It runs in a worker, which never holds the whole model."""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import torch

from truefit.batches.batch import Batch
from truefit.batches.padding import Padding
from truefit.core.arguments import counted, format_bytes
from truefit.core.errors import BudgetError, PlanError, Unsplittable
from truefit.core.failures import is_about_shapes
from truefit.core.modes import modes_tried
from truefit.core.plan import Plan, describe
from truefit.core.state import modes_kept, modules_of
from truefit.core.structure import find_blocks
from truefit.data.source import Source
from truefit.distributed.allocation import allocation_of
from truefit.distributed.batch_norm import batch_norms
from truefit.distributed.layout import Layout, in_running_order
from truefit.distributed.local_weights import Originals
from truefit.distributed.mesh import Retry
from truefit.engine.head.layer import find_head
from truefit.engine.levers.bench import Option
from truefit.engine.levers.chunked_loss import FEWEST_CLASSES
from truefit.engine.microbatch.grad_cache import GradCache
from truefit.engine.microbatch.splitter import Splitter
from truefit.engine.microbatch.study import Room
from truefit.engine.objective import Objective
from truefit.engine.runner import retry
from truefit.memory import gauge, heap
from truefit.planner.batch_shape import BatchShape
from truefit.planner.choice import Choice
from truefit.planner.rank_forecast import RankForecast
from truefit.planner.rank_levers import find_chunking, harmless_padding
from truefit.planner.routing import Streamed, find_route
from truefit.planner.shortfall import over_budget, smallest_budget
from truefit.planner.survey import survey
from truefit.task import Task, attached

_WEIGHTS_OF_MEMORY = (0, 0.25, 0.5, 0.75, 1)  # against time, in balancing the stages
_WORTH_A_CHANGE = 1.03
_MOST_UNPADDED = 0.83  # of a batch, for trimming to repay its checks
CANNOT_SPREAD = (
    "The Task cannot be shared among these devices: its batches cannot be split, and its model cannot be cut into so "
    "many stages. One device is used."
)


def spread_plan(
    task: Task,
    originals: Originals,
    sources: list[Source],
    devices: int,
    memory: int | None,
    base: Plan,
    device: torch.device,
) -> Choice | None:
    """The fastest plan for so many devices, or None if there is none whatever the budget."""
    budget = memory or gauge.used(device) + gauge.free(device) // (devices if device.type == "cpu" else 1)
    return Spreader(task, originals, sources, budget, base, device).choose(devices, sources[0].first())


class Spreader:
    def __init__(
        self, task: Task, originals: Originals, sources: list[Source], budget: int, base: Plan, device: torch.device
    ) -> None:
        """`base` has the precision, and says whether the update must be exact."""
        self._task, self._originals, self._budget, self._base, self._device = task, originals, budget, base, device
        self._objective = Objective(task, device, base.precision)
        self._shapes: list[BatchShape] = []
        with heap.set_to(device, "lean"), attached(task):
            for source in sources:
                for batch in survey(source):
                    self._add(BatchShape(batch, validation=source.validation))
            if not self._shapes:
                raise sources[0].no_batch_error(0)
            self._routes = [find_route(self._objective, originals, shape)[0] for shape in self._shapes]
        routes = list(zip(self._shapes, self._routes, strict=True))
        self._forecast = RankForecast(task, originals, sources, routes, device)
        self._blocks = in_running_order(list(find_blocks(task.model)), self._routes)
        self._padding: Padding | None = None

    def accept(self, plan: Plan) -> Choice:
        """The user's plan, unless it would exceed the budget."""
        layout = Layout(self._task.model, plan, self._routes)
        if plan.chunked_loss:
            self._find_chunking()
        option = self._option(plan, layout)
        if not option.fits and not (option := self._option(replace(plan, heap="lean"), layout)).fits:
            raise over_budget(plan, option.footprint, self._budget)
        return Choice(option.plan, "It was given.", self._budget, option.footprint)

    def choose(self, devices: int, first: Batch) -> Choice | None:
        """The fastest plan that fits. None if the Task cannot be shared among so many devices at all."""
        refusal = joined_refusal = self._refusal(first)
        if refusal and (norms := batch_norms(self._task.model)):
            with modes_tried(norms, norms, training=False):
                joined_refusal = self._refusal(first)
        head = find_head(self._task.model)
        if head is not None and head.out_features >= FEWEST_CLASSES and not self._forecast.caches_gradients:
            self._find_chunking()
        self._unpadded = cache(partial(_share_left, None if refusal else self._padding, first))
        options = list(self._options(devices, first.rows, micro_batches=not refusal, replicas=not joined_refusal))
        if not any(option.fits for option, _ in options) and refusal and not self._base.exact:
            inexact = self._options(devices, first.rows, micro_batches=True, replicas=True)
            options += [(replace(o, plan=replace(o.plan, exact=False)), layout) for o, layout in inexact]
        if not options:
            return None
        fitting = [(option, layout) for option, layout in options if option.fits]
        if not fitting:
            raise self._shortfall(devices, [option for option, _ in options], refusal)
        least = min(option.seconds for option, _ in fitting)
        best, layout = next(pair for pair in fitting if pair[0].seconds <= _WORTH_A_CHANGE * least)
        plan = replace(best.plan, heap_limit=self._budget) if heap.is_adjustable(self._device) else best.plan
        whole = f" Batches are not cut into micro-batches, since {refusal.cause}." if refusal and plan.exact else ""
        return Choice(
            plan,
            f"Of the plans for {counted(devices, 'device')} that fit, this is estimated to be the fastest.{whole}",
            self._budget,
            best.footprint,
            tuple(replace(option, plan=plan) if option is best else option for option, _ in options),
            allocation_of(self._task.model, plan, layout),
        )

    def _add(self, shape: BatchShape) -> None:
        if not any(known.covers(shape, validation=shape.validation) for known in self._shapes):
            kept = [known for known in self._shapes if not shape.covers(known, validation=known.validation)]
            self._shapes = [*kept, shape]

    def _find_chunking(self) -> None:
        with heap.set_to(self._device, "lean"), attached(self._task):
            routes = list(zip(self._shapes, self._routes, strict=True))
            self._forecast.chunking = find_chunking(self._objective, self._originals, routes)

    def _refusal(self, batch: Batch) -> Unsplittable | None:
        """What forward passes show. The Engine's own check compares gradients too."""
        splitter = Splitter(self._objective, replace(self._base, exact=True, replicas=2), Room(self._device))

        def attempt() -> None:
            try:
                splitter.check_if_due(batch, batch.split(min(2, batch.rows - 1)), None)
            except Exception as error:
                splitter.recover(error)
                raise Retry from None

        if batch.rows == 1:
            return None
        try:
            with torch.no_grad(), modes_kept(modules_of(self._task)), attached(self._task), Streamed(self._originals):
                retry(attempt)
                self._padding = harmless_padding(splitter.method, batch)
        except Unsplittable as refusal:
            return refusal.with_traceback(None)
        except Exception as error:
            if not is_about_shapes(error):
                raise
            return Unsplittable(f"the model or its loss fails on fewer rows ({error})")
        self._forecast.caches_gradients = isinstance(splitter.method, GradCache)
        return None

    def _options(
        self, devices: int, rows: int, *, micro_batches: bool, replicas: bool
    ) -> Iterator[tuple[Option, Layout]]:
        """From the plainest on."""
        heaps = ("pooled", "lean") if heap.is_adjustable(self._device) else (None,)
        chunks = (False, True) if self._forecast.chunking else (False,)
        for stages in range(1, min(devices, len(self._blocks)) + 1):
            count, rest = divmod(devices, stages)
            if rest or (count > 1 and not replicas):
                continue
            sizes = sorted(_sizes(math.ceil(rows / count)), reverse=True) if micro_batches else []
            for layers, shard in itertools.product(self._partitions(stages), (False, True)[: 1 + (count > 1)]):
                arranged = replace(self._base, layers_per_stage=layers, replicas=count, shard=shard, exact=True)
                with suppress(PlanError):  # the model cannot be cut there
                    layout = Layout(self._task.model, arranged, self._routes)
                    for chunked, recompute, size, kind in itertools.product(
                        chunks, (False, True), (None, *sizes), heaps
                    ):
                        plan = replace(arranged, micro_batch=size, recompute=recompute, heap=kind, chunked_loss=chunked)
                        yield (option := self._option(plan, layout)), layout
                        if size and (unpadded := self._unpadded(size)) <= _MOST_UNPADDED:
                            seconds = self._forecast.seconds(plan, layout, unpadded)
                            yield replace(option, plan=replace(plan, trim=True), seconds=seconds), layout

    def _partitions(self, stages: int) -> list[tuple[int, ...] | None]:
        if stages == 1:
            return [None]
        work, memory = self._forecast.of_blocks(self._blocks)
        mixes = (
            [(1 - share) * w + share * m for w, m in zip(work, memory, strict=True)] for share in _WEIGHTS_OF_MEMORY
        )
        return list(dict.fromkeys(balanced(costs, stages) for costs in mixes))

    def _option(self, plan: Plan, layout: Layout) -> Option:
        footprint = self._forecast.footprint(plan, layout, self._budget)
        return Option(plan, footprint, footprint.bound <= self._budget, self._forecast.seconds(plan, layout))

    def _shortfall(self, devices: int, options: list[Option], refusal: Unsplittable | None) -> BudgetError:
        footprint, plan = min(((o.footprint, o.plan) for o in options if o.footprint), key=lambda pair: pair[0].bound)
        needed = smallest_budget(footprint)
        whole = (
            f"- Smaller micro-batches, which are ruled out because {refusal.cause}. {refusal.remedy}\n"
            if refusal
            else ""
        )
        return BudgetError(
            f"No plan fits in {format_bytes(self._budget)} on each of {counted(devices, 'device')}. The smallest "
            f"budget that works is {format_bytes(needed)}, with {describe(plan)}. The fullest device then holds:\n"
            f"{footprint}\nWhat would help:\n{whole}- More devices, or adapters in place of training every weight.",
            needed,
        )


def _sizes(share: int) -> set[int]:
    """Of the micro-batches that a replica's rows might be cut into."""
    cuts = {base << power for base in (2, 3) for power in range(share.bit_length())}
    return {math.ceil(share / cut) for cut in cuts} - {share}


def _share_left(padding: Padding | None, batch: Batch, size: int) -> float:
    """Of the batch, in trimmed micro-batches."""
    return sum(sum(each.sizes) for each in padding.micro_batches(batch, size)) / sum(batch.sizes) if padding else 1


def balanced(costs: list[float], parts: int) -> tuple[int, ...]:
    """The lengths of so many runs that cover the costs, such that the largest sum is least."""
    sums = [0.0, *itertools.accumulate(costs)]
    best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0.0, ())}  # by how many costs the runs so far cover
    for part in range(parts):
        best = {
            end: min(
                (max(worst, sums[end] - sums[start]), (*lengths, end - start))
                for start, (worst, lengths) in best.items()
                if start < end
            )
            for end in range(part + 1, len(costs) + 1)
        }
    return best[len(costs)][1]
