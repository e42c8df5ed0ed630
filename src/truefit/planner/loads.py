"""The memory and time of the ranks under a Plan, worked out from a model's Routes."""

import math
from dataclasses import dataclass, field, replace

import torch

from truefit.core.plan import Plan
from truefit.data.source import Source
from truefit.distributed.all_reduce import BUCKET
from truefit.distributed.layout import Layout
from truefit.distributed.local_weights import Originals
from truefit.distributed.route import Leg, Route
from truefit.engine.microbatch.splitter import rows_to_check
from truefit.memory import gauge, heap
from truefit.memory.footprint import Footprint
from truefit.memory.optimizer import OptimizerMemory, optimizer_memory
from truefit.planner.batch_shape import BatchShape
from truefit.planner.forecast import LOADER_WORKER, MARGIN, MARGIN_SHARE
from truefit.planner.speed import rates_of
from truefit.task import Task, build_optimizer

# What a worker loads on a CPU after it has been measured: the kernels of the backward pass, and torch's pipelining.
_STILL_TO_LOAD = 45_000_000
_PASSING = 3  # tensors of the largest size that are alive beside those kept, as gradients and temporaries
_HOLES = 0.5  # of the activations
_BYTES_A_SECOND = {"cpu": 1e9}
_BYTES_A_SECOND_OTHERWISE = 5e10
_SECONDS_FOR_A_COLLECTIVE = 3e-4


@dataclass
class _Holding:
    """The parameters of one stage, on its fullest replica. The `lent` ones are there besides, for a while."""

    weights: float = 0
    trained: float = 0
    largest: float = 0  # of the trained ones
    lent: float = 0
    lent_trained: float = 0
    all_weights: float = 0
    all_trained: float = 0
    tensors: int = 0
    legs: list[list[Leg]] = field(default_factory=list)  # for each Route


class Loads:
    """Attributes:
    two_passes: whether every rank holds all outputs of a batch at once.
    """

    def __init__(
        self,
        task: Task,
        originals: Originals,
        sources: list[Source],
        routes: list[tuple[BatchShape, Route]],
        device: torch.device,
    ) -> None:
        self.caches_gradients = False
        self._parameters = dict(task.model.named_parameters())
        self._sources, self._routes, self._device = sources, routes, device
        self._training = any(not batch_shape.validation for batch_shape, _ in routes)
        self._trained = sum(p.nbytes for p in self._parameters.values() if p.requires_grad and self._training)
        self._optimizer = optimizer_memory(build_optimizer(task)) if self._training else OptimizerMemory(0, 0)
        heap.release(device)
        self._runtime = max(gauge.used(device) - originals.resident, 0) + _STILL_TO_LOAD * (device.type == "cpu")
        self._local_weights: dict[Layout, list[_Holding]] = {}

    def of_blocks(self, blocks: list[str]) -> tuple[list[float], list[float]]:
        """Each block's share of the work and of the weights' memory, with the code before it, and after the last."""
        route, positions = self._routes[0][1], {name: position for position, name in enumerate(blocks)}
        work, read = [0.0] * len(blocks), [set[str]() for _ in blocks]
        for leg in route.legs:
            position = positions[leg.call.block] if leg.call else -1
            work[position] += leg.work
            read[position] |= {origin.of for origin in leg.reads if isinstance(origin.of, str)}
        state = 2 + self._optimizer.state / (self._trained or 1)
        sizes = {name: p.nbytes * (state if p.requires_grad else 1) for name, p in self._parameters.items()}
        memory = [sum(sizes[name] for name in names) for names in read]
        return [w / (sum(work) or 1) for w in work], [m / (sum(memory) or 1) for m in memory]

    def footprint(self, plan: Plan, layout: Layout, budget: int) -> Footprint:
        """That of the fullest rank."""
        stages = (self._footprint(plan, layout, stage, budget) for stage in range(layout.stages))
        return max(stages, key=lambda footprint: footprint.bound)

    def seconds(self, plan: Plan, layout: Layout) -> float:
        rates, (batch_shape, route) = rates_of(self._device), self._routes[0]
        size, micro_batches = _micro_batches(plan, batch_shape)
        serialization = _BYTES_A_SECOND.get(self._device.type, _BYTES_A_SECOND_OTHERWISE)
        passes, turns, after = 3 + bool(plan.recompute) + self.caches_gradients, [], []
        for stage, holding in enumerate(self._of_stages(layout)):
            legs, scale = holding.legs[0], size / route.rows
            seconds = passes * sum(
                leg.work * scale / rates.flops + leg.operators * rates.watched_operator for leg in legs
            )
            seconds += (2 * holding.all_weights + 3 * holding.all_trained) / rates.bytes
            seconds += (
                2 * scale * sum(leg.outputs for leg in route.legs if leg.call in layout.crossing[stage]) / serialization
            )
            if plan.heap == "lean":
                seconds += passes * scale * sum(sum(leg.kept) for leg in legs) / rates.fresh_bytes
            if layout.owner:
                seconds += (2 * holding.all_weights + holding.all_trained) / serialization
                seconds += 2 * holding.tensors * _SECONDS_FOR_A_COLLECTIVE
            turns.append(seconds)
            after.append(2 * holding.all_trained / serialization if plan.replicas > 1 and not layout.owner else 0)
        return sum(turns) + (micro_batches - 1) * max(turns) + max(after)

    def _footprint(self, plan: Plan, layout: Layout, stage: int, budget: int) -> Footprint:
        holding = self._of_stages(layout)[stage]
        share = holding.trained / (self._trained or 1)
        activations = max(self._activations(plan, layout, stage, number) for number in range(len(self._routes)))
        temporary = self._optimizer.temporary
        stepping = min(temporary, max(temporary * share, _PASSING * holding.largest))
        adding = 2 * min(BUCKET, holding.trained) if plan.replicas > 1 else 0
        narrow = any(p.element_size() == 2 and p.requires_grad for p in self._parameters.values())
        batch = max(batch_shape.nbytes for batch_shape, _ in self._routes) if self._device.type == "cpu" else 0
        workers = sum(s.workers * (LOADER_WORKER + 2 * batch) + s.prefetched * batch for s in self._sources)
        footprint = Footprint(
            runtime=self._runtime,
            weights=round(holding.weights + holding.lent),
            gradients=round((holding.trained + holding.lent_trained) * (3 if narrow else 1)),
            optimizer=round(self._optimizer.state * share),
            activations=round(max(activations + holding.largest, stepping, adding)),
            data=3 * batch + workers,  # at a check, the replicas' rows are put together
            allocator=0,
            returned=0,
            bound=0,
        )
        holes = 0 if plan.heap == "lean" else round(_HOLES * footprint.activations)
        bound = round(footprint.total * (1 + MARGIN_SHARE)) + MARGIN
        bound += min(holes, heap.reserve(budget)) if heap.is_adjustable(self._device) else holes
        kept = min(holes, max(budget - bound, 0))
        return replace(footprint, allocator=kept, returned=holes - kept, bound=bound)

    def _activations(self, plan: Plan, layout: Layout, stage: int, number: int) -> float:
        (batch_shape, route), legs = self._routes[number], self._of_stages(layout)[stage].legs[number]
        size, micro_batches = _micro_batches(plan, batch_shape)
        blocks = list(layout.blocks)[: None if plan.recompute is True else plan.recompute]
        again = [leg.call is not None and leg.call.block in blocks for leg in legs]
        kept = sum(leg.kept[0] + (leg.inputs if own else leg.kept[1]) for leg, own in zip(legs, again, strict=True))
        passing = _PASSING * max((leg.largest for leg in legs), default=0)
        passing += max((leg.kept[1] for leg, own in zip(legs, again, strict=True) if own), default=0)
        if batch_shape.validation:
            kept, passing = 0, 2 * passing
        peak = (min(micro_batches, layout.stages - stage) * kept + passing) * size
        if size < batch_shape.rows:
            peak = max(peak, (kept + passing) * min(batch_shape.rows, rows_to_check(size, plan.check_rows)))
        edges = layout.crossing[max(stage - 1, 0) : stage + 1]
        handed_on = sum(leg.outputs for leg in route.legs for calls in edges if leg.call in calls)
        outputs = 4 * route.legs[-1].largest * batch_shape.rows if self.caches_gradients else 0
        return (peak + (2 * micro_batches + layout.stages) * handed_on * size + outputs) / route.rows

    def _of_stages(self, layout: Layout) -> list[_Holding]:
        if layout not in self._local_weights:
            self._local_weights[layout] = [self._holding(layout, stage) for stage in range(layout.stages)]
        return self._local_weights[layout]

    def _holding(self, layout: Layout, stage: int) -> _Holding:
        def sizes(names: list[str]) -> tuple[int, int]:
            own = [self._parameters[name] for name in names]
            return sum(p.nbytes for p in own), sum(p.nbytes for p in own if p.requires_grad and self._training)

        def is_here(leg: Leg) -> bool:
            return stage == (layout.stage_of[leg.call.block] if leg.call else layout.stages - 1)

        names = [name for name in self._parameters if stage in layout.needed_on[name]]
        holding = _Holding(legs=[list(filter(is_here, route.legs)) for _, route in self._routes], tensors=len(names))
        holding.all_weights, holding.all_trained = sizes(names)
        holding.largest = max((sizes([name])[1] for name in names), default=0)
        replicas = range(layout.replicas if layout.owner else 1)
        shares = (sizes([name for name in names if layout.owner.get(name, replica) == replica]) for replica in replicas)
        holding.weights, holding.trained = max(shares, key=lambda pair: pair[0] + 3 * pair[1])
        if layout.owner:
            rest = sizes([name for name in names if name not in layout.lent_with])
            block = max(sizes([name for name in names if layout.lent_with.get(name) == b]) for b in layout.blocks)
            holding.lent, holding.lent_trained = (whole + 2 * part for whole, part in zip(rest, block, strict=True))
        return holding


def _micro_batches(plan: Plan, batch_shape: BatchShape) -> tuple[int, int]:
    """The rows of a micro-batch, and how many a replica has."""
    share = math.ceil(batch_shape.rows / plan.replicas)
    size = min(plan.micro_batch or share, share)
    return size, math.ceil(share / size)
