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


class _Remote:
    """A tensor that stays on its rank until rank 0 asks for it."""

    def __init__(self, rank: int, number: int, tensor: Tensor) -> None:
        self.place, self.shape, self.dtype, self.device = (rank, number), tensor.shape, tensor.dtype, tensor.device


def on_rank_zero(world: World, values: dict[str, Any], job: Callable[[dict[str, Any], Read], T]) -> T:
    """Rank 0's job is given all ranks' `values`, with their dicts merged. All get its result or its error.

    Large tensors of other ranks are absent in it, and the function that it is given too reads their values.
    """
    tensors: list[Tensor] = []

    def reference(tensor: Tensor) -> Any:
        if tensor.layout != torch.strided or tensor.nbytes <= _SMALL:
            return tensor
        tensors.append(tensor)
        return _Remote(world.rank, len(tensors) - 1, tensor)

    parts = world.gather(None if world.rank == 0 else tree.map_tensors(reference, values))
    if world.rank != 0:
        while (request := _broadcast_request(world, (0, 0)))[0]:
            if request[0] == world.rank:
                world.send(flat_bytes(tensors[request[1]].detach().contiguous()), 0)
        return world.agree(None)[0]  # type: ignore[return-value]

    remote: dict[Tensor, _Remote] = {}

    def stand_in(leaf: Any) -> Any:
        if isinstance(leaf, _Remote):
            remote[tensor := absent(leaf.shape, leaf.dtype, leaf.device)] = leaf
            return tensor
        return leaf

    def read(tensor: Tensor) -> Tensor:
        if tensor not in remote:
            return tensor
        received = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        world.receive(flat_bytes(received), _broadcast_request(world, remote[tensor].place)[0])
        return received

    def work() -> T:
        merged = values
        for part in parts[1:]:
            merged = _merged(merged, tree.map_leaves(stand_in, part))
        try:
            return job(merged, read)
        finally:
            _broadcast_request(world, (0, 0))

    return world.once(work)


def _broadcast_request(world: World, place: tuple[int, int]) -> list[int]:
    """Which rank is to send which tensor. Rank 0 stands for the end."""
    request = torch.tensor(place)
    world.broadcast(request, 0)
    return request.tolist()


def _merged(first: Any, second: Any) -> Any:
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return first
    return second | {key: _merged(value, second.get(key)) for key, value in first.items()}
