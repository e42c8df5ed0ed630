"""A Mesh of several processes: replicas of a pipeline of stages."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import xxhash
from torch import Tensor, nn

from truefit.batches.batch import Batch
from truefit.batches.share import Share, joined, portion
from truefit.core import randomness, torch_private, tree
from truefit.core.errors import DataError, Unsplittable
from truefit.core.plan import Plan
from truefit.core.state import identical
from truefit.distributed.all_reduce import add_gradients
from truefit.distributed.batch_norm import JoinedStatistics
from truefit.distributed.changes import Before, Changes
from truefit.distributed.local_weights import LocalWeights, flat_bytes, set_buffer
from truefit.distributed.lockstep import Lockstep
from truefit.distributed.mesh import Backward, Marks, Mesh
from truefit.distributed.rank_passes import RankPasses, StageOutputTooLarge
from truefit.distributed.route import Route
from truefit.distributed.shards import Shards
from truefit.distributed.stage import Stage
from truefit.distributed.world import Ranks, is_agreed

T = TypeVar("T")

_HEADER, _HEADER_FOR_A_BLOCK = 8192, 256
_SIZES_IN_A_DOUBLING = 8  # a schedule is built for one size of parcel, so nearby sizes are rounded up to one


class DistributedMesh(Mesh):
    def __init__(self, model: nn.Module, local_weights: LocalWeights, routes: Sequence[Route]) -> None:
        self.local_weights, self.world, layout = local_weights, local_weights.world, local_weights.layout
        self.rank, self.size = self.world.rank, self.world.size
        self.replica, self._stage = divmod(self.rank, layout.stages)
        self._model, self._layout, self._peers = model, layout, layout.peers(self._stage)
        pipelines = list(map(layout.pipeline, range(layout.replicas)))
        self.world.connect([*pipelines, *map(layout.peers, range(layout.stages)), *local_weights.holders.values()])
        self._stage_pass = Stage(model, layout, self._stage, self.world.device)
        self._lockstep = Lockstep(self.world, self._peers)
        self._statistics = JoinedStatistics(model, self._lockstep)
        self._shards = Shards(local_weights, self._lockstep) if layout.owner else None
        self._pipeline = None
        if layout.stages > 1:
            from truefit.distributed.pipeline import Pipeline  # torch's pipelining takes a while to import

            self._pipeline = Pipeline(self.world, pipelines[self.replica])
        self._growth = [_growth(routes, calls) for calls in layout.crossing[:-1]]
        self._passes: RankPasses | None = None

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
            dealt = [batch.take(share).micro_batches(plan) for share in shares if share]
            self.joins_statistics = all(len(micro_batches) == 1 for micro_batches in dealt)
            return [micro_batch for micro_batches in dealt for micro_batch in micro_batches]
        size = plan.micro_batch or len(shares[0])
        self.joins_statistics = len(shares[0]) <= size
        return [batch.take(slice(at, min(at + size, share.stop))) for share in shares for at in share[::size]]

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
        hands = self._hands(len(micro_batches))
        hand = [(number, micro_batches[number]) for number in hands[self.replica]]
        with torch_private.modes_off():
            seed = self.gather(int(torch.randint(2**62, ())))[0]
            before = {name: buffer.clone() for name, buffer in self._model.named_buffers() if self._is_home(name)}
        sizes = self._output_sizes([micro_batch for _, micro_batch in hand])
        self._passes = run_each = RankPasses(
            self.world, self._stage_pass, self._stage, self._peers, hand, sizes, seed, visit, backward, self._end_pass
        )
        statistics, slots = self._statistics, len(hands[0])
        statistics.active = self.joins_statistics and bool(statistics.modules)
        try:
            with randomness.aside(self.world.device), self._stage_pass.applied(), ExitStack() as stack:
                if self._shards:
                    stack.enter_context(self._shards.sweeping())
                if self._pipeline:
                    self._pipeline.run(slots, sizes, run_each.forward, run_each.backward if backward else None)
                else:
                    for slot in range(slots):
                        run_each.forward(slot)
            with torch_private.modes_off():
                buffers = dict(self._model.named_buffers())
                changed = {name: buffers[name] for name in before if not identical(buffers.get(name), before[name])}
            reports = self.world.agree((run_each.results, changed), run_each.error)
        except StageOutputTooLarge as error:
            self._growth[error.args[0]] *= 1.1 * error.args[1]
            raise
        finally:
            self._passes, run_each.error, statistics.active = None, None, False
        if any(changed for _, changed in reports):
            self._align_buffers([reports[rank][1] for rank in self._peers], bool(hand) and not tolerant)
        results = {number: result for own, _ in reports for number, result in own.items()}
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
            before = None if changing is None else Before(task, changing, "Do that in a callback with every_rank.")
            return work(), None if before is None else before.changes()

        if changing is not None:
            self.local_weights.align()
        with self._shards.rest_lent() if self._shards and changing is None else nullcontext():
            result, changes = self.world.once(followed, leader)
        if changes is not None and self.rank != leader:
            changes.apply(task)
        return result

    def gather(self, value: T) -> list[T]:
        return self.world.gather(value)

    @contextmanager
    def watched_by(self, marks: Marks) -> Iterator[None]:
        self._stage_pass.marks = self._statistics.marks = marks
        try:
            yield
        finally:
            self._stage_pass.marks = self._statistics.marks = None

    def note_idle(self, parameters: Iterable[Tensor]) -> None:
        assert self._passes is not None
        for leaf in set(self._passes.received).intersection(parameters):
            leaf.grad = torch.zeros_like(leaf)

    @torch.no_grad()
    def combine(self, parameters: Iterable[Tensor]) -> None:
        if self._shards:
            self._shards.settle()
        circles: dict[Ranks, list[Tensor]] = defaultdict(list)
        for parameter in parameters:
            if parameter.requires_grad:
                circles[self.local_weights.holders.get(parameter, self.world.everyone)].append(parameter)
        for ranks in sorted(circles):
            if self.rank in ranks:
                add_gradients(self.world, ranks, circles[ranks])

    def counts(self, parameter: Tensor) -> bool:
        return self.local_weights.counts(parameter)

    def can_repeat_after(self, error: Exception) -> bool:
        return is_agreed(error)

    def _hands(self, micro_batches: int) -> list[range]:
        replicas = self._layout.replicas
        if (
            micro_batches <= replicas and not self.joins_statistics
        ):  # a check, which runs them in turn as the plan would
            return [range(micro_batches), *[range(0)] * (replicas - 1)]
        return [portion(micro_batches, replica, replicas) for replica in range(replicas)]

    def _output_sizes(self, micro_batches: list[Batch]) -> list[int]:
        largest = max(
            (max(sum(micro_batch.sizes), micro_batch.rows) for micro_batch in micro_batches if self._growth), default=0
        )
        header = _HEADER + _HEADER_FOR_A_BLOCK * len(self._layout.blocks)
        exponents = (math.log2(header + growth * largest) * _SIZES_IN_A_DOUBLING for growth in self._growth)
        return [math.ceil(2 ** (math.ceil(exponent) / _SIZES_IN_A_DOUBLING) / 64) * 64 for exponent in exponents]

    def _end_pass(self, took_part: bool) -> None:
        if self._shards:
            self._shards.end_pass()
        if self._shards or self._statistics.active:
            self._lockstep.finish(took_part=took_part)

    def _is_home(self, buffer: str) -> bool:
        return len(self._peers) > 1 and (self._layout.stages == 1 or self._layout.home_of(buffer) == self._stage)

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


def _growth(routes: Sequence[Route], crossing: Any) -> float:
    """The bytes that a stage sends for each byte of a micro-batch."""
    sent = [sum(leg.outputs for leg in route.legs if leg.call in crossing) / route.nbytes for route in routes]
    return max(*sent, 1e-3)


def _digest(batch: Batch) -> tuple[int, int]:
    digest = xxhash.xxh3_64()
    with torch_private.modes_off():
        for leaf in tree.leaves(batch.data):
            for tensor in tree.tensors(leaf.to_dict() if hasattr(leaf, "to_dict") else leaf):
                if tensor.layout == torch.strided and not tensor.is_nested:
                    digest.update(flat_bytes(tensor.detach().cpu().contiguous()).numpy().data)
    return batch.rows, digest.intdigest()
