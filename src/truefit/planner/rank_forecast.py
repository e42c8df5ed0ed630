"""The memory and time of the ranks under a Plan, worked out from a model's Routes."""

import math
from dataclasses import dataclass, field, replace

import torch

from truefit.core.plan import Plan
from truefit.data.source import Source
from truefit.distributed.all_reduce import BUCKET, bucket_size
from truefit.distributed.layout import Layout
from truefit.distributed.local_weights import Originals
from truefit.distributed.route import Route, Segment
from truefit.engine.microbatch.splitter import rows_to_check
from truefit.memory import gauge, heap
from truefit.memory.footprint import Footprint
from truefit.memory.optimizer import OptimizerMemory, optimizer_memory
from truefit.planner.batch_shape import BatchShape
from truefit.planner.forecast import MARGIN, MARGIN_SHARE
from truefit.planner.rank_levers import Chunking
from truefit.planner.speed import rates_of
from truefit.task import Task, build_optimizer

# What a worker loads on a CPU after it has been measured: the kernels of the backward pass, and torch's pipelining.
_STILL_TO_LOAD = 45_000_000
_TEMPORARIES = 3  # tensors of the largest size that are alive beside those kept, as gradients and temporaries
_HOLES = 0.5  # of the activations
_BYTES_A_SECOND = {"cpu": 1e9}
_BYTES_A_SECOND_OTHERWISE = 5e10
_SECONDS_FOR_A_COLLECTIVE = 3e-4


@dataclass
class _StageWeights:
    """The parameters of one stage, on its fullest replica. The `fetched` ones are there besides, for a while."""

    weights: float = 0
    trained: float = 0
    largest: float = 0  # of the trained ones
    fetched: float = 0
    fetched_trained: float = 0
    all_weights: float = 0
    all_trained: float = 0
    tensors: int = 0
    segments: list[list[Segment]] = field(default_factory=list)  # for each Route


class RankForecast:
    """With `caches_gradients`, every rank holds all outputs of a batch at once.

    Without a `chunking`, the chunked loss is taken to save nothing.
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
        self.chunking: Chunking | None = None
        self._parameters = dict(task.model.named_parameters())
        self._sources, self._routes, self._device = sources, routes, device
        self._training = any(not batch_shape.validation for batch_shape, _ in routes)
        self._trained = sum(p.nbytes for p in self._parameters.values() if p.requires_grad and self._training)
        self._optimizer = optimizer_memory(build_optimizer(task)) if self._training else OptimizerMemory(0, 0)
        heap.release(device)
        self._runtime = max(gauge.used(device) - originals.resident, 0) + _STILL_TO_LOAD * (device.type == "cpu")
        self._by_layout: dict[Layout, list[_StageWeights]] = {}

    def of_blocks(self, blocks: list[str]) -> tuple[list[float], list[float]]:
        """Each block's share of the work and of the weights' memory, with the code before it, and after the last."""
        route, positions = self._routes[0][1], {name: position for position, name in enumerate(blocks)}
        work, read = [0.0] * len(blocks), [set[str]() for _ in blocks]
        for segment in route.segments:
            position = positions[segment.call.block] if segment.call else -1
            work[position] += segment.work
            read[position] |= {origin.of for origin in segment.reads if isinstance(origin.of, str)}
        state = 2 + self._optimizer.state / (self._trained or 1)
        sizes = {name: p.nbytes * (state if p.requires_grad else 1) for name, p in self._parameters.items()}
        memory = [sum(sizes[name] for name in names) for names in read]
        return [w / (sum(work) or 1) for w in work], [m / (sum(memory) or 1) for m in memory]

    def footprint(self, plan: Plan, layout: Layout, budget: int) -> Footprint:
        """That of the fullest rank."""
        stages = (self._footprint(plan, layout, stage, budget) for stage in range(layout.stages))
        return max(stages, key=lambda footprint: footprint.bound)

    def seconds(self, plan: Plan, layout: Layout, unpadded: float = 1) -> float:
        """`unpadded` is the share of a batch that trimming leaves."""
        rates, (batch_shape, route) = rates_of(self._device), self._routes[0]
        size, padded = _micro_batches(plan, batch_shape)
        micro_batches = math.ceil(padded * unpadded)
        scale = size / route.rows * padded * unpadded / micro_batches
        bandwidth = _BYTES_A_SECOND.get(self._device.type, _BYTES_A_SECOND_OTHERWISE)
        passes, stage_seconds, after = 3 + bool(plan.recompute) + self.caches_gradients, [], []
        for stage, held in enumerate(self._of_stages(layout)):
            segments = self._segments(plan, layout, stage, 0)
            seconds = passes * sum(
                segment.work * scale / rates.flops + segment.operators * rates.watched_operator for segment in segments
            )
            seconds += (2 * held.all_weights + 3 * held.all_trained) / rates.bytes
            seconds += 2 * scale * route.bytes_of(layout.crossing[stage]) / bandwidth
            if plan.heap == "lean":
                seconds += passes * scale * sum(sum(segment.kept) for segment in segments) / rates.fresh_bytes
            if layout.owner:
                seconds += (2 * held.all_weights + held.all_trained) / bandwidth
                seconds += 2 * held.tensors * _SECONDS_FOR_A_COLLECTIVE
            stage_seconds.append(seconds)
            after.append(2 * held.all_trained / bandwidth if plan.replicas > 1 and not layout.owner else 0)
        return sum(stage_seconds) + (micro_batches - 1) * max(stage_seconds) + max(after)

    def _footprint(self, plan: Plan, layout: Layout, stage: int, budget: int) -> Footprint:
        held = self._of_stages(layout)[stage]
        share = held.trained / (self._trained or 1)
        activations = max(self._activations(plan, layout, stage, number) for number in range(len(self._routes)))
        temporary = self._optimizer.temporary
        stepping = min(temporary, max(temporary * share, _TEMPORARIES * held.largest))
        adding = 2 * min(BUCKET, held.trained) if plan.replicas > 1 else 0
        sending = bucket_size(held.trained) if plan.replicas > 1 and not plan.is_spread else 0
        narrow = any(p.element_size() == 2 and p.requires_grad for p in self._parameters.values())
        batch = max(batch_shape.nbytes for batch_shape, _ in self._routes) if self._device.type == "cpu" else 0
        workers = sum(s.workers * (s.worker_bytes + 2 * batch) + s.prefetched * batch for s in self._sources)
        footprint = Footprint(
            runtime=self._runtime,
            weights=round(held.weights + held.fetched),
            gradients=round((held.trained + held.fetched_trained) * (3 if narrow else 1)),
            optimizer=round(self._optimizer.state * share),
            activations=round(max(activations + max(held.largest, sending), stepping, adding)),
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
        (batch_shape, route), segments = self._routes[number], self._segments(plan, layout, stage, number)
        size, micro_batches = _micro_batches(plan, batch_shape)
        blocks = list(layout.blocks)[: None if plan.recompute is True else plan.recompute]
        replayed = [segment for segment in segments if segment.call and segment.call.block in blocks]
        # A checkpointed block keeps its inputs in place of its inside.
        kept = sum(sum(each.kept) for each in segments) + sum(each.inputs - each.kept[1] for each in replayed)
        temporary = _TEMPORARIES * max((segment.largest for segment in segments), default=0)
        temporary += max((segment.kept[1] for segment in replayed), default=0)
        if batch_shape.validation:
            kept, temporary = 0, 2 * temporary
        peak = (min(micro_batches, layout.stages - stage) * kept + temporary) * size
        if size < batch_shape.rows:
            peak = max(peak, (kept + temporary) * min(batch_shape.rows, rows_to_check(size, plan.check_rows)))
        edges = layout.crossing[max(stage - 1, 0) : stage + 1]
        sent = sum(map(route.bytes_of, edges))
        outputs = 4 * route.segments[-1].largest * batch_shape.rows if self.caches_gradients else 0
        workspace = 0
        if plan.chunked_loss and self.chunking and stage == layout.stages - 1:
            workspace = self.chunking.workspace
            if self.chunking.validates_whole:  # a training batch stands for the validation batches of its size
                peak = max(peak, 2 * _TEMPORARIES * route.segments[-1].largest * size)
        return (peak + (2 * micro_batches + layout.stages) * sent * size + outputs) / route.rows + workspace

    def _segments(self, plan: Plan, layout: Layout, stage: int, number: int) -> list[Segment]:
        segments = self._of_stages(layout)[stage].segments[number]
        if plan.chunked_loss and self.chunking and stage == layout.stages - 1:
            return [*segments[:-1], self.chunking.last_segments[number]]
        return segments

    def _of_stages(self, layout: Layout) -> list[_StageWeights]:
        if layout not in self._by_layout:
            self._by_layout[layout] = [self._stage_weights(layout, stage) for stage in range(layout.stages)]
        return self._by_layout[layout]

    def _stage_weights(self, layout: Layout, stage: int) -> _StageWeights:
        def sizes(names: list[str]) -> tuple[int, int]:
            own = [self._parameters[name] for name in names]
            return sum(p.nbytes for p in own), sum(p.nbytes for p in own if p.requires_grad and self._training)

        def is_here(segment: Segment) -> bool:
            return stage == (layout.stage_of[segment.call.block] if segment.call else layout.stages - 1)

        names = [name for name in self._parameters if stage in layout.needed_on[name]]
        segments = [list(filter(is_here, route.segments)) for _, route in self._routes]
        held = _StageWeights(segments=segments, tensors=len(names))
        held.all_weights, held.all_trained = sizes(names)
        held.largest = max((sizes([name])[1] for name in names), default=0)
        replicas = range(layout.replicas if layout.owner else 1)
        shares = (sizes([name for name in names if layout.owner.get(name, replica) == replica]) for replica in replicas)
        held.weights, held.trained = max(shares, key=lambda pair: pair[0] + 3 * pair[1])
        if layout.owner:
            rest = sizes([name for name in names if name not in layout.fetched_with])
            block = max(sizes([name for name in names if layout.fetched_with.get(name) == b]) for b in layout.blocks)
            held.fetched, held.fetched_trained = (whole + 2 * part for whole, part in zip(rest, block, strict=True))
        return held


def _micro_batches(plan: Plan, batch_shape: BatchShape) -> tuple[int, int]:
    """The rows of a micro-batch, and how many a replica has."""
    share = math.ceil(batch_shape.rows / plan.replicas)
    size = min(plan.micro_batch or share, share)
    return size, math.ceil(share / size)
