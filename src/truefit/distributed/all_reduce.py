"""The all-reduce of gradients, in buckets. Unlike under DDP, any rank may lack any gradient."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from truefit.distributed.world import Ranks, World

BUCKET = 16_000_000  # the most bytes that are copied together, to go in one collective
SMALLEST_BUCKET = 1_000_000
_FEWEST_BUCKETS = 8  # the last cannot overlap with the backward pass
_NONE, _SPARSE, _DENSE = 0, 1, 2


@dataclass
class Bucket:
    """Parameters of one dtype and owner, whose gradients are summed as one flat tensor.

    An element's place in it decides the order in which the ranks' values are added. So each parameter has its place
    whether it has a gradient or not, and the bits of a sum do not depend on when it is taken.
    """

    owner: int | None
    parameters: list[Tensor] = field(default_factory=list)
    nbytes: int = 0

    def take(self, wanted: Container[Tensor]) -> Tensor:
        """Moves the dense gradients of the `wanted` parameters into a flat tensor, and copies the sparse ones."""
        first = self.parameters[0]
        # 16-bit gradients add up in float32, as they do over micro-batches.
        dtype, own = torch.promote_types(first.dtype, torch.float32), first.grad
        if len(self.parameters) == 1 and own is not None and not own.is_sparse and own.dtype == dtype:
            flat, first.grad = own.contiguous().view(-1), None
            return flat
        flat = torch.zeros(sum(map(Tensor.numel, self.parameters)), dtype=dtype, device=first.device)
        for parameter, part in self._parts(flat):
            if parameter in wanted and parameter.grad is not None:
                part.add_(parameter.grad.to(dtype) if parameter.grad.is_sparse else parameter.grad)
                parameter.grad = parameter.grad if parameter.grad.is_sparse else None
        return flat

    def give(self, flat: Tensor, wanted: Container[Tensor]) -> None:
        """Each gets memory of its own, laid out like its parameter, as from autograd."""
        for parameter, part in self._parts(flat):
            if parameter in wanted:
                as_it_is = len(self.parameters) == 1 and part.dtype == parameter.dtype and parameter.is_contiguous()
                parameter.grad = part if as_it_is else torch.empty_like(parameter).copy_(part)

    def _parts(self, flat: Tensor) -> list[tuple[Tensor, Tensor]]:
        parts = flat.split([parameter.numel() for parameter in self.parameters])
        return [(parameter, part.view(parameter.shape)) for parameter, part in zip(self.parameters, parts, strict=True)]


def bucket_size(nbytes: float) -> float:
    """For so many bytes of gradients."""
    return min(max(nbytes / _FEWEST_BUCKETS, SMALLEST_BUCKET), BUCKET)


def buckets_of(parameters: Sequence[Tensor], owners: Sequence[int] | None = None) -> list[Bucket]:
    """From the last parameter to the first, which is roughly how a backward pass reaches them."""
    size = BUCKET if owners else bucket_size(sum(parameter.nbytes for parameter in parameters))
    buckets: list[Bucket] = []
    latest: dict[tuple[torch.dtype, torch.device, int | None], Bucket] = {}
    for position, parameter in reversed(list(enumerate(parameters))):
        key = parameter.dtype, parameter.device, owners[position] if owners else None
        if key not in latest or latest[key].nbytes + parameter.nbytes > size:
            latest[key] = Bucket(key[2])
            buckets.append(latest[key])
        latest[key].parameters.append(parameter)
        latest[key].nbytes += parameter.nbytes
    return buckets


@torch.no_grad()
def reduce_gradients(
    world: World,
    ranks: Ranks,
    parameters: Sequence[Tensor],
    owners: Sequence[int] | None = None,
    *,
    summed: Container[Tensor] = (),
) -> set[Tensor]:
    """Leaves the sums in `.grad`, which stays None where no rank has one. With `owners`, the other ranks get None.

    The `summed` parameters have theirs already. It returns all whose sum is dense.
    """
    if len(ranks) == 1 or not parameters:
        return set()
    own = torch.tensor([_NONE if p.grad is None else _SPARSE if p.grad.is_sparse else _DENSE for p in parameters])
    kinds = dict(zip(parameters, torch.stack(world.all_gather(own, ranks)).amax(0).tolist(), strict=True))
    for bucket in buckets_of(parameters, owners):
        keeps = bucket.owner in (None, world.rank)
        if due := {p for p in bucket.parameters if kinds[p] == _DENSE and p not in summed}:
            world.all_reduce(flat := bucket.take(due), ranks, into=bucket.owner)
            bucket.give(flat, due if keeps else ())
            del flat
        for parameter in bucket.parameters:
            if kinds[parameter] == _SPARSE:
                parts = [part for part in world.gather(parameter.grad, ranks) if part is not None]
                parameter.grad = sum(parts[1:], parts[0])
            if not keeps:
                parameter.grad = None
    return {parameter for parameter, kind in kinds.items() if kind == _DENSE}
