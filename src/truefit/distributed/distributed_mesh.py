"""The Mesh for several processes: data-parallel replicas, each a pipeline of one or more stages."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import xxhash
from torch import Tensor, nn

from truefit.batches.batch import Batch
from truefit.batches.padding import Padding
from truefit.batches.share import Share, joined, portion
from truefit.core import randomness, torch_private, tree
from truefit.core.errors import DataError, Unsplittable
from truefit.core.plan import Plan
from truefit.core.state import identical
from truefit.distributed.all_reduce import buckets_of, reduce_gradients
from truefit.distributed.batch_norm import SyncedStatistics
from truefit.distributed.changes import Changes, ChangeTracker
from truefit.distributed.coordinator import Coordinator
from truefit.distributed.local_weights import LocalWeights, flat_bytes, set_buffer
from truefit.distributed.mesh import Backward, Marks, Mesh
from truefit.distributed.overlap import Overlap, SentTooEarly
from truefit.distributed.rank_passes import RankPasses, StageOutputTooLarge
from truefit.distributed.route import Call, Route
from truefit.distributed.shards import Shards
from truefit.distributed.stage import Stage
from truefit.distributed.world import Ranks, is_agreed

T = TypeVar("T")

_HEADER, _HEADER_FOR_A_BLOCK = 8192, 256
_BISECTIONS = 5
_SIZES_IN_A_DOUBLING = 8  # a schedule is built for one size of activations, so nearby sizes are rounded up to one


class DistributedMesh(Mesh):
    def __init__(self, model: nn.Module, local_weights: LocalWeights, routes: Sequence[Route]) -> None:
        self.local_weights, self.world, layout = local_weights, local_weights.world, local_weights.layout
        self.rank, self.size = self.world.rank, self.world.size
        self.replica, stage = divmod(self.rank, layout.stages)
        self._model, self._layout, self._peers = model, layout, layout.peers(stage)
        pipelines = list(map(layout.pipeline, range(layout.replicas)))
        data_parallel = map(layout.peers, range(layout.stages))
        self.world.create_groups([*pipelines, *data_parallel, *local_weights.holders.values()])
        self._stage = Stage(model, layout, stage, self.world.device)
        self._coordinator = Coordinator(self.world, self._peers)
        self._statistics = SyncedStatistics(model, self._coordinator)
        self._shards = Shards(local_weights, self._coordinator) if layout.owner else None
        self._pipeline = None
        if layout.stages > 1:
            from truefit.distributed.pipeline import Pipeline  # torch's pipelining takes a while to import

            self._pipeline = Pipeline(self.world, pipelines[self.replica])
        self._output_ratios = [_output_ratio(routes, calls) for calls in layout.crossing[:-1]]
        self._passes: RankPasses | None = None
        self._overlap: Overlap | None = None
        self._may_overlap = layout.stages == 1 and not layout.owner
        # The parameters of the last `combine` and those with a dense sum, and those that the last passes have summed.
        self._combined, self._dense, self._summed = list[Tensor](), set[Tensor](), set[Tensor]()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._statistics.installed(), self._shards.installed() if self._shards else nullcontext():
            yield

    def split(self, batch: Batch, plan: Plan) -> list[Batch]:
        replicas = self._layout.replicas
        if batch.rows == 1 or replicas == 1:
            self.joins_statistics = False
            return [batch.take(slice(1))] if isinstance(batch, Share) else batch.micro_batches(plan)
        shares = [portion(batch.rows, replica, replicas) for replica in range(replicas)]
        if plan.limits_graphs:
            by_replica = [batch.take(share).micro_batches(plan) for share in shares if share]
            self.joins_statistics = all(len(micro_batches) == 1 for micro_batches in by_replica)
            return [micro_batch for micro_batches in by_replica for micro_batch in micro_batches]
        size = plan.micro_batch or len(shares[0])
        self.joins_statistics = len(shares[0]) <= size
        return [batch.take(slice(at, min(at + size, share.stop))) for share in shares for at in share[::size]]

    def split_trimmed(self, batch: Batch, padding: Padding, rows: int) -> list[Batch]:
        """As many for each replica, and as even in size as can be. They are dealt in turn, from the longest rows on."""
        replicas, cut = self._layout.replicas, padding.micro_batches(batch, rows)
        most, low, high = math.ceil(len(cut) / replicas) * replicas, 0.0, float(rows)
        for _ in range(_BISECTIONS if replicas > 1 else 0):
            if len(smaller := padding.micro_batches(batch, middle := (low + high) / 2)) <= most:
                cut, high = smaller, middle
            else:
                low = middle
        self.joins_statistics = len(cut) <= replicas > 1
        return [micro_batch for replica in range(replicas) for micro_batch in cut[replica::replicas]]

    def whole(self, batch: Batch, *, compare: bool = False) -> Batch:
        indices = getattr(batch, "indices", None)
        if isinstance(batch, Share):
            parts = self.world.gather(batch.data if batch.own else None, self._peers)
            batch = Batch(joined([part for part in parts if part is not None]), batch.samples)
        if compare and len(set(self.gather((indices, _digest(batch))))) > 1:
            raise DataError(
                "The processes have different batches. Each needs the same Task, with all of the data in the same "
                "order: truefit gives each replica its rows, so leave out DistributedSampler and any split by rank. "
                "A data set must draw from the global generators, or from a seeded one of its own."
            )
        return batch

    def run_each(
        self,
        micro_batches: list[Batch],
        visit: Callable[[Batch], T],
        collect: Callable[[T], Any] = lambda _: None,
        *,
        backward: Backward | None = None,
        tolerant: bool = False,
    ) -> None:
        assigned = self._assign(len(micro_batches))
        own = [(number, micro_batches[number]) for number in assigned[self.replica]]
        with torch_private.modes_off():
            seed = self.gather(int(torch.randint(2**62, ())))[0]
            before = {name: buffer.clone() for name, buffer in self._model.named_buffers() if self._owns_buffer(name)}
        sizes = self._output_sizes([micro_batch for _, micro_batch in own])
        self._passes = passes = RankPasses(
            self.world, self._stage, self._peers, own, sizes, seed, visit, backward, self._end_pass
        )
        statistics, slots = self._statistics, len(assigned[0])
        statistics.active = self.joins_statistics and bool(statistics.modules)
        self._summed = set()
        self._overlap = overlap = self._new_overlap() if backward and len(micro_batches) > 1 else None
        try:
            with randomness.aside(self.world.device), self._stage.applied(), ExitStack() as stack:
                if overlap:
                    stack.enter_context(overlap.hooks)
                if self._shards:
                    stack.enter_context(self._shards.active())
                if self._pipeline:
                    self._pipeline.run(slots, sizes, passes.forward, passes.backward if backward else None)
                else:
                    for slot in range(slots):
                        passes.forward(slot)
            if overlap:
                passes.error = overlap.finish(passes.error)
            with torch_private.modes_off():
                buffers = dict(self._model.named_buffers())
                changed = {name: buffers[name] for name in before if not identical(buffers.get(name), before[name])}
            reports = self.world.agree((passes.results, changed, overlap.report() if overlap else []), passes.error)
        except StageOutputTooLarge as error:
            self._output_ratios[error.args[0]] *= 1.1 * error.args[1]
            raise
        except SentTooEarly:
            self._may_overlap = False
            raise
        finally:
            self._passes, self._overlap, passes.error, statistics.active = None, None, None, False
        if overlap:
            self._summed = overlap.adopt([had for *_, had in reports])
        if any(changed for _, changed, _ in reports):
            self._align_buffers([reports[rank][1] for rank in self._peers], bool(own) and not tolerant)
        results = {number: result for found, *_ in reports for number, result in found.items()}
        del reports
        for number in range(len(micro_batches)):
            collect(results.pop(number))

    def run(self, batch: Batch, visit: Callable[[Batch], T], *, backward: Backward | None = None) -> T:
        results: list[T] = []
        self.run_each([batch], visit, results.append, backward=backward)
        return results[0]

    def pool(self, value: T) -> list[T]:
        assert self._passes is not None
        return self._passes.pool(value)

    def lead(self, work: Callable[[], T], *, changing: str | None = None) -> T:
        task, leader = self.local_weights.task, self._layout.stages - 1

        def followed() -> tuple[T, Changes | None]:
            if changing is None:
                return work(), None
            tracker = ChangeTracker(task, changing, "Do that in a callback with every_rank.")
            return work(), tracker.changes()

        if changing is not None:
            self.local_weights.align()
        with self._shards.root_unsharded() if self._shards and changing is None else nullcontext():
            result, changes = self.world.once(followed, leader)
        if changes is not None and self.rank != leader:
            changes.apply(task)
        return result

    def gather(self, value: T) -> list[T]:
        return self.world.gather(value)

    def each(self, work: Callable[[], object]) -> None:
        self.world.each(work)

    @contextmanager
    def watched_by(self, marks: Marks) -> Iterator[None]:
        self._stage.marks = self._statistics.marks = marks
        try:
            yield
        finally:
            self._stage.marks = self._statistics.marks = None

    def before_backward(self, nodes: Callable[[], Iterable[Any]]) -> None:
        if self._overlap and self._passes and self._passes.is_at_the_last:
            self._passes.pool_if_due()  # all replicas must start their collectives in one order
            self._overlap.watch(nodes())

    def note_hooks(self) -> None:
        if self._overlap:
            self._overlap.has_hooks = True

    def note_idle(self, parameters: Iterable[Tensor]) -> None:
        assert self._passes is not None
        for leaf in set(self._passes.received).intersection(parameters):
            leaf.grad = torch.zeros_like(leaf)

    @torch.no_grad()
    def combine(self, parameters: Iterable[Tensor]) -> None:
        if self._shards:
            self._shards.reduce_to_owners()
        groups: dict[Ranks, list[Tensor]] = defaultdict(list)
        summed, self._combined, self._dense, self._summed = self._summed, list(parameters), set(), set()
        for parameter in self._combined:
            if parameter.requires_grad:
                groups[self.local_weights.holders.get(parameter, self.world.all_ranks)].append(parameter)
        for ranks in sorted(groups):
            if self.rank in ranks:
                self._dense |= reduce_gradients(self.world, ranks, groups[ranks], summed=summed)

    def counts(self, parameter: Tensor) -> bool:
        return self.local_weights.counts(parameter)

    def can_repeat_after(self, error: Exception) -> bool:
        return is_agreed(error)

    def _new_overlap(self) -> Overlap | None:
        """For the buckets that were needed last time, so that no large table with a sparse gradient is sent whole.

        16-bit gradients are added up outside `.grad`, and BatchNorm's collectives would come between the buckets.
        """
        if not self._may_overlap or self._statistics.active:
            return None
        buckets = [
            bucket
            for bucket in buckets_of([parameter for parameter in self._combined if parameter.requires_grad])
            if bucket.parameters[0].element_size() > 2 and not self._dense.isdisjoint(bucket.parameters)
        ]
        return Overlap(self.world, self._peers, buckets) if buckets else None

    def _assign(self, count: int) -> list[range]:
        """The numbers of each replica's micro-batches."""
        replicas = self._layout.replicas
        if count <= replicas and not self.joins_statistics:  # a check, which runs them in turn as the plan would
            return [range(count), *[range(0)] * (replicas - 1)]
        return [portion(count, replica, replicas) for replica in range(replicas)]

    def _output_sizes(self, micro_batches: list[Batch]) -> list[int]:
        largest = max((max(sum(each.sizes), each.rows) for each in micro_batches if self._output_ratios), default=0)
        header = _HEADER + _HEADER_FOR_A_BLOCK * len(self._layout.blocks)
        exponents = (math.log2(header + ratio * largest) * _SIZES_IN_A_DOUBLING for ratio in self._output_ratios)
        return [math.ceil(2 ** (math.ceil(exponent) / _SIZES_IN_A_DOUBLING) / 64) * 64 for exponent in exponents]

    def _end_pass(self, took_part: bool) -> None:
        if self._shards:
            self._shards.end_pass()
        if self._shards or self._statistics.active:
            self._coordinator.finish(took_part=took_part)

    def _owns_buffer(self, buffer: str) -> bool:
        layout = self._layout
        return layout.replicas > 1 and (layout.stages == 1 or layout.stage_with(buffer) == self._stage.index)

    def _align_buffers(self, changes: list[dict[str, Tensor]], must_match: bool) -> None:
        """A replica with no rows takes over what the pass did to the buffers."""
        buffers, differing = dict(self._model.named_buffers()), []
        with torch_private.modes_off():
            for name, value in {name: value for own in reversed(changes) for name, value in own.items()}.items():
                if not identical(buffers.get(name), value):
                    differing.append(name)
                    set_buffer(self._model, name, value)
        refusal = None
        if differing and must_match:
            cause = f"the buffer {differing[0]!r} is updated from the rows that pass through"
            refusal = Unsplittable(cause, "Put that module in eval mode to freeze it.")
        self.world.agree(None, refusal)


def _output_ratio(routes: Sequence[Route], crossing: set[Call]) -> float:
    """The bytes that a stage sends for each byte of a micro-batch."""
    return max(*(route.bytes_of(crossing) / route.nbytes for route in routes), 1e-3)


def _digest(batch: Batch) -> tuple[int, int]:
    digest = xxhash.xxh3_64()
    with torch_private.modes_off():
        for leaf in tree.leaves(batch.data):
            for tensor in tree.tensors(leaf.to_dict() if hasattr(leaf, "to_dict") else leaf):
                if tensor.layout == torch.strided and not tensor.is_nested:
                    digest.update(flat_bytes(tensor.detach().cpu().contiguous()).numpy().data)
    return batch.rows, digest.intdigest()
