"""Collectives in the middle of a pass, among replicas that may each take another course through the model.

A replica may skip a block, have no rows, or run out of memory. So each says what it wants before every collective,
all take part in whatever any wants, and one that is done goes on serving until the others are.
"""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truefit.core.errors import Unsplittable
from truefit.distributed.world import Ranks, World


class Want(enum.IntEnum):
    NOTHING = 0  # it has been through the pass
    NO_PART = 1  # it has no rows, or has failed
    SUM = 2
    WEIGHTS = 3
    HAND_IN = 4


class Lockstep:
    """Attributes:
    services: what each replica does for a Want, given its key.
    """

    def __init__(self, world: World, peers: Ranks) -> None:
        self._world, self._peers = world, peers
        self.services: dict[Want, Callable[[int], Any]] = {}

    def ask(self, want: Want, key: int) -> Any:
        own = (want, key, 0)
        return self._serve(self._round(own), own)

    def add_up(self, key: int, values: Tensor) -> Tensor:
        """The sum over the replicas that take part, all of which must ask for it. `values` are float64."""
        if not self._wait((Want.SUM, key, len(values)), values):
            raise Unsplittable(
                "the replicas do not pass through the same BatchNorm layers in the same order",
                "Put BatchNorm in eval mode to freeze its statistics, or use stages in place of replicas.",
            )
        return values

    def finish(self, *, took_part: bool) -> None:
        self._wait((Want.NOTHING if took_part else Want.NO_PART, 0, 0), None)

    def _wait(self, own: tuple[int, int, int], values: Tensor | None) -> bool:
        while True:
            wants = self._round(own)
            if any(want > Want.SUM for want, _, _ in wants):
                self._serve(wants, None)
                continue
            sums = [size for want, _, size in wants if want == Want.SUM]
            agreed = len({entry for entry in wants if entry[0] != Want.NO_PART}) == 1
            if sums and agreed:
                zeros = torch.zeros(sums[0], dtype=torch.float64, device=self._world.device)
                self._world.add_up(zeros if values is None else values, self._peers)
            if values is not None or not sums:
                return agreed

    def _round(self, own: tuple[int, int, int]) -> list[tuple[int, int, int]]:
        return sorted({tuple(wish.tolist()) for wish in self._world.exchange(torch.tensor(own), self._peers)})

    def _serve(self, wants: list[tuple[int, int, int]], own: tuple[int, int, int] | None) -> Any:
        result = None
        for entry in wants:
            if entry[0] > Want.SUM:
                served = self.services[Want(entry[0])](entry[1])
                result = served if entry == own else result
        return result
