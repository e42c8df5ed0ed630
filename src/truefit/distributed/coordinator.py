"""Collectives in the middle of a pass, among replicas that may each take another path through the model.

A replica may skip a block, have no rows, or run out of memory. So the replicas all-gather their requests before every
collective, all take part in whatever any requests, and one that is done goes on serving until the others are.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truefit.core.errors import Unsplittable
from truefit.distributed.world import Ranks, World


class Op(enum.IntEnum):
    DONE = 0  # it has been through the pass
    NO_PART = 1  # it has no rows, or has failed
    ALL_REDUCE = 2
    FETCH_WEIGHTS = 3
    REDUCE_GRADIENTS = 4


class _Request(NamedTuple):
    op: int
    key: int = 0
    size: int = 0


class Coordinator:
    """`handlers` has what each replica does for an Op of the shards, given the request's key."""

    def __init__(self, world: World, peers: Ranks) -> None:
        self._world, self._peers = world, peers
        self.handlers: dict[int, Callable[[int], Any]] = {}

    def request(self, op: Op, key: int) -> Any:
        own = _Request(op, key)
        return self._serve(self._all_requests(own), own)

    def all_reduce(self, key: int, values: Tensor) -> Tensor:
        """The sum over the replicas that take part, all of which must ask for it. `values` are float64."""
        if not self._wait(_Request(Op.ALL_REDUCE, key, len(values)), values):
            raise Unsplittable(
                "the replicas do not pass through the same BatchNorm layers in the same order",
                "Put BatchNorm in eval mode to freeze its statistics, or use stages in place of replicas.",
            )
        return values

    def finish(self, *, took_part: bool) -> None:
        self._wait(_Request(Op.DONE if took_part else Op.NO_PART), None)

    def _wait(self, own: _Request, values: Tensor | None) -> bool:
        """Serves the others until all wait. True if those that take part wait for the same thing."""
        while True:
            requests = self._all_requests(own)
            if any(request.op in self.handlers for request in requests):
                self._serve(requests, None)
                continue
            sizes = [request.size for request in requests if request.op == Op.ALL_REDUCE]
            agreed = len([request for request in requests if request.op != Op.NO_PART]) == 1
            if sizes and agreed:
                zeros = torch.zeros(sizes[0], dtype=torch.float64, device=self._world.device)
                self._world.all_reduce(zeros if values is None else values, self._peers)
            if values is not None or not sizes:
                return agreed

    def _all_requests(self, own: _Request) -> list[_Request]:
        """Each once, in the same order on every replica."""
        return sorted({_Request(*each.tolist()) for each in self._world.all_gather(torch.tensor(own), self._peers)})

    def _serve(self, requests: list[_Request], own: _Request | None) -> Any:
        result = None
        for request in requests:
            if request.op in self.handlers:
                served = self.handlers[request.op](request.key)
                result = served if request == own else result
        return result
