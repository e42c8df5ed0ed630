"""The all-reduce of gradients, in buckets. Unlike under DDP, any rank may lack any gradient."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from truefit.distributed.world import Ranks, World

BUCKET = 16_000_000  # bytes that are copied together, to go in one collective
_NONE, _SPARSE, _DENSE = 0, 1, 2


def reduce_gradients(
    world: World, ranks: Ranks, parameters: Sequence[Tensor], owners: Sequence[int] | None = None
) -> None:
    """Leaves the sums in `.grad`, which stays None where no rank has one. With `owners`, the other ranks get None."""
    if len(ranks) == 1 or not parameters:
        return
    own = torch.tensor([_NONE if p.grad is None else _SPARSE if p.grad.is_sparse else _DENSE for p in parameters])
    kinds = torch.stack(world.all_gather(own, ranks)).amax(0).tolist()
    buckets: dict[tuple[torch.dtype, int | None], list[Tensor]] = defaultdict(list)
    sizes: dict[tuple[torch.dtype, int | None], int] = defaultdict(int)
    for position, (parameter, kind) in enumerate(zip(parameters, kinds, strict=True)):
        owner = None if owners is None else owners[position]
        if kind == _SPARSE:
            parts = [part for part in world.gather(parameter.grad, ranks) if part is not None]
            parameter.grad = sum(parts[1:], parts[0]) if owner in (None, world.rank) else None
        elif kind == _DENSE:
            # 16-bit gradients add up in float32, as they do over micro-batches.
            key = (torch.promote_types(parameter.dtype, torch.float32), owner)
            if buckets[key] and sizes[key] + parameter.nbytes > BUCKET:
                _reduce_bucket(world, ranks, buckets.pop(key), *key)
                sizes[key] = 0
            buckets[key].append(parameter)
            sizes[key] += parameter.nbytes
    for key, bucket in buckets.items():
        _reduce_bucket(world, ranks, bucket, *key)


def _reduce_bucket(world: World, ranks: Ranks, parameters: list[Tensor], dtype: torch.dtype, owner: int | None) -> None:
    for parameter in parameters:
        if parameter.grad is None or parameter.grad.is_sparse:
            zeros = torch.zeros_like(parameter)
            parameter.grad = zeros if parameter.grad is None else zeros.add_(parameter.grad)
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if in_place := len(gradients) == 1 and gradients[0].dtype == dtype and gradients[0].is_contiguous():
        flat = gradients[0].view(-1)
    else:
        flat = torch.cat([gradient.reshape(-1).to(dtype) for gradient in gradients])
    world.all_reduce(flat, ranks, into=owner)
    for parameter, gradient, total in zip(
        parameters, gradients, flat.split([g.numel() for g in gradients]), strict=True
    ):
        if owner not in (None, world.rank):
            parameter.grad = None
        elif not in_place:
            gradient.copy_(total.view(gradient.shape))
