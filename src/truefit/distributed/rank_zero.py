"""Work that rank 0 does on tensors from all ranks, of which it gets one at a time."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from truefit.core import tree
from truefit.core.absent import absent
from truefit.distributed.local_weights import flat_bytes
from truefit.distributed.world import World

T = TypeVar("T")
Read = Callable[[Tensor], Tensor]

_SMALL = 256  # bytes that are sent at once


class _Ticket:
    def __init__(self, rank: int, number: int, tensor: Tensor) -> None:
        self.place, self.shape, self.dtype, self.device = (rank, number), tensor.shape, tensor.dtype, tensor.device


def on_rank_zero(world: World, offered: dict[str, Any], job: Callable[[dict[str, Any], Read], T]) -> T:
    """Rank 0's job is given what all ranks offer, with their dicts merged. All get its result or its error.

    Large tensors of other ranks are absent in it, and the function that it is given too reads their values.
    """
    tensors: list[Tensor] = []

    def ticket(tensor: Tensor) -> Any:
        if tensor.layout != torch.strided or tensor.nbytes <= _SMALL:
            return tensor
        tensors.append(tensor)
        return _Ticket(world.rank, len(tensors) - 1, tensor)

    offers = world.gather(None if world.rank == 0 else tree.map_tensors(ticket, offered))
    if world.rank != 0:
        while (order := _order(world, (0, 0)))[0]:
            if order[0] == world.rank:
                world.send(flat_bytes(tensors[order[1]].detach().contiguous()), 0)
        return world.agree(None)[0]  # type: ignore[return-value]

    tickets: dict[Tensor, _Ticket] = {}

    def stand_in(leaf: Any) -> Any:
        if isinstance(leaf, _Ticket):
            tickets[tensor := absent(leaf.shape, leaf.dtype, leaf.device)] = leaf
            return tensor
        return leaf

    def read(tensor: Tensor) -> Tensor:
        if tensor not in tickets:
            return tensor
        values = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        world.receive(flat_bytes(values), _order(world, tickets[tensor].place)[0])
        return values

    def work() -> T:
        merged = offered
        for offer in offers[1:]:
            merged = _merged(merged, tree.map_leaves(stand_in, offer))
        try:
            return job(merged, read)
        finally:
            _order(world, (0, 0))

    return world.once(work)


def _order(world: World, place: tuple[int, int]) -> list[int]:
    """Which rank is to send which tensor. Rank 0 stands for the end."""
    order = torch.tensor(place)
    world.broadcast(order, 0)
    return order.tolist()


def _merged(first: Any, second: Any) -> Any:
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return first
    return second | {key: _merged(value, second.get(key)) for key, value in first.items()}
