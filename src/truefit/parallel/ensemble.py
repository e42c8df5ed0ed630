"""A Crew of several processes: replicas of a pipeline of stages."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import xxhash
from torch import Tensor, nn

from truefit.core import randomness, torch_private, tree
from truefit.core.batch import Batch, Unsplittable
from truefit.core.errors import DataError
from truefit.core.plan import Plan
from truefit.core.share import Share, joined, portion
from truefit.core.state import identical
from truefit.parallel.batch_norm import JoinedStatistics
from truefit.parallel.changes import Before, Changes
from truefit.parallel.crew import Backward, Crew, Marks
from truefit.parallel.holdings import Holdings, flat_bytes, set_buffer
from truefit.parallel.lockstep import Lockstep
from truefit.parallel.relay import Relay
from truefit.parallel.route import Route
from truefit.parallel.shards import Shards
from truefit.parallel.sums import add_gradients
from truefit.parallel.sweep import ParcelTooLarge, Sweep
from truefit.parallel.team import Ranks, is_agreed

T = TypeVar("T")

_HEADER, _HEADER_FOR_A_BLOCK = 8192, 256
_SIZES_IN_A_DOUBLING = 8  # a schedule is built for one size of parcel, so nearby sizes are rounded up to one


class Ensemble(Crew):
    def __init__(self, model: nn.Module, holdings: Holdings, routes: Sequence[Route]) -> None:
        self.holdings, self.team, layout = holdings, holdings.team, holdings.layout
        self.rank, self.size = self.team.rank, self.team.size
        self.replica, self._stage = divmod(self.rank, layout.stages)
        self._model, self._layout, self._peers = model, layout, layout.peers(self._stage)
        pipelines = list(map(layout.pipeline, range(layout.replicas)))
        self.team.connect([*pipelines, *map(layout.peers, range(layout.stages)), *holdings.holders.values()])
        self._relay = Relay(model, layout, self._stage, self.team.device)
        self._lockstep = Lockstep(self.team, self._peers)
        self._statistics = JoinedStatistics(model, self._lockstep)
        self._shards = Shards(holdings, self._lockstep) if layout.owner else None
        self._pipeline = None
        if layout.stages > 1:
            from truefit.parallel.pipeline import Pipeline  # torch's pipelining takes a while to import

            self._pipeline = Pipeline(self.team, pipelines[self.replica])
        self._growth = [_growth(routes, calls) for calls in layout.crossing[:-1]]
        self._sweep: Sweep | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._statistics.installed(), self._shards.installed() if self._shards else nullcontext():
            yield

    def deal(self, batch: Batch, plan: Plan) -> list[Batch]:
        replicas = self._layout.replicas
        if batch.rows == 1 or replicas == 1:
            self.joins_statistics = False
            return [batch.take(slice(1))] if isinstance(batch, Share) else batch.pieces(plan)
        shares = [portion(batch.rows, replica, replicas) for replica in range(replicas)]
        if plan.limits_graphs:
            dealt = [batch.take(share).pieces(plan) for share in shares if share]
            self.joins_statistics = all(len(pieces) == 1 for pieces in dealt)
            return [piece for pieces in dealt for piece in pieces]
        size = plan.micro_batch or len(shares[0])
        self.joins_statistics = len(shares[0]) <= size
        return [batch.take(slice(at, min(at + size, share.stop))) for share in shares for at in share[::size]]

    def whole(self, batch: Batch, *, compare: bool = False) -> Batch:
        indices = getattr(batch, "indices", None)
        if isinstance(batch, Share):
            parts = self.team.gather(batch.data if batch.own else None, self._peers)
            batch = Batch(joined([part for part in parts if part is not None]), batch.samples)
        if compare and len(set(self.gather((indices, _digest(batch))))) > 1:
            raise DataError(
                "The processes have different batches. Each needs the same Task, with all of the data in the same "
                "order: truefit gives each replica its rows, so leave out DistributedSampler and any split by rank. "
                "A data set must draw from the global generators, or from a seeded one of its own."
            )
        return batch

    def sweep(
        self,
        pieces: list[Batch],
        visit: Callable[[Batch], T],
        collect: Callable[[T], Any] = lambda _: None,
        *,
        backward: Backward | None = None,
        tolerant: bool = False,
    ) -> None:
        hands = self._hands(len(pieces))
        hand = [(number, pieces[number]) for number in hands[self.replica]]
        with torch_private.modes_off():
            seed = self.gather(int(torch.randint(2**62, ())))[0]
            before = {name: buffer.clone() for name, buffer in self._model.named_buffers() if self._is_home(name)}
        sizes = self._parcel_sizes([piece for _, piece in hand])
        self._sweep = sweep = Sweep(
            self.team, self._relay, self._stage, self._peers, hand, sizes, seed, visit, backward, self._end_pass
        )
        statistics, slots = self._statistics, len(hands[0])
        statistics.active = self.joins_statistics and bool(statistics.modules)
        try:
            with randomness.aside(self.team.device), self._relay.applied(), ExitStack() as stack:
                if self._shards:
                    stack.enter_context(self._shards.sweeping())
                if self._pipeline:
                    self._pipeline.run(slots, sizes, sweep.forward, sweep.backward if backward else None)
                else:
                    for slot in range(slots):
                        sweep.forward(slot)
            with torch_private.modes_off():
                buffers = dict(self._model.named_buffers())
                changed = {name: buffers[name] for name in before if not identical(buffers.get(name), before[name])}
            reports = self.team.agree((sweep.results, changed), sweep.error)
        except ParcelTooLarge as error:
            self._growth[error.args[0]] *= 1.1 * error.args[1]
            raise
        finally:
            self._sweep, sweep.error, statistics.active = None, None, False
        if any(changed for _, changed in reports):
            self._align_buffers([reports[rank][1] for rank in self._peers], bool(hand) and not tolerant)
        results = {number: result for own, _ in reports for number, result in own.items()}
        del reports
        for number in range(len(pieces)):
            collect(results.pop(number))

    def run(self, batch: Batch, visit: Callable[[Batch], T], *, backward: Backward | None = None) -> T:
        results: list[T] = []
        self.sweep([batch], visit, results.append, backward=backward)
        return results[0]

    def pool(self, value: T) -> list[T]:
        assert self._sweep is not None
        return self._sweep.pool(value)

    def lead(self, work: Callable[[], T], *, changing: str | None = None) -> T:
        task, leader = self.holdings.task, self._layout.stages - 1

        def followed() -> tuple[T, Changes | None]:
            before = None if changing is None else Before(task, changing, "Do that in a callback with every_rank.")
            return work(), None if before is None else before.changes()

        if changing is not None:
            self.holdings.align()
        with self._shards.rest_lent() if self._shards and changing is None else nullcontext():
            result, changes = self.team.once(followed, leader)
        if changes is not None and self.rank != leader:
            changes.apply(task)
        return result

    def gather(self, value: T) -> list[T]:
        return self.team.gather(value)

    @contextmanager
    def watched_by(self, marks: Marks) -> Iterator[None]:
        self._relay.marks = self._statistics.marks = marks
        try:
            yield
        finally:
            self._relay.marks = self._statistics.marks = None

    def note_idle(self, parameters: Iterable[Tensor]) -> None:
        assert self._sweep is not None
        for leaf in set(self._sweep.received).intersection(parameters):
            leaf.grad = torch.zeros_like(leaf)

    @torch.no_grad()
    def combine(self, parameters: Iterable[Tensor]) -> None:
        if self._shards:
            self._shards.settle()
        circles: dict[Ranks, list[Tensor]] = defaultdict(list)
        for parameter in parameters:
            if parameter.requires_grad:
                circles[self.holdings.holders.get(parameter, self.team.everyone)].append(parameter)
        for ranks in sorted(circles):
            if self.rank in ranks:
                add_gradients(self.team, ranks, circles[ranks])

    def counts(self, parameter: Tensor) -> bool:
        return self.holdings.counts(parameter)

    def can_repeat_after(self, error: Exception) -> bool:
        return is_agreed(error)

    def _hands(self, pieces: int) -> list[range]:
        replicas = self._layout.replicas
        if pieces <= replicas and not self.joins_statistics:  # a check, which runs them in turn as the plan would
            return [range(pieces), *[range(0)] * (replicas - 1)]
        return [portion(pieces, replica, replicas) for replica in range(replicas)]

    def _parcel_sizes(self, pieces: list[Batch]) -> list[int]:
        largest = max((max(sum(piece.sizes), piece.rows) for piece in pieces if self._growth), default=0)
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
        self.team.agree(None, refusal)


def _growth(routes: Sequence[Route], crossing: Any) -> float:
    """The bytes that a stage sends for each byte of a piece."""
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
