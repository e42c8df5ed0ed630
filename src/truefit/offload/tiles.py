"""The operators that can work on a large offloaded tensor one tile at a time. Any other reads it whole."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from truefit.core import torch_private, tree
from truefit.core.absent import Offloaded
from truefit.offload.storage import TILE, WHOLE

aten = torch.ops.aten

_ELEMENTWISE = ("copy_", "zero_", "fill_", "clone", "_to_copy")
_LIST_REDUCTIONS = ("_foreach_norm", "_foreach_max", "_foreach_powsum")
_REDUCTIONS = ("sum", "linalg_vector_norm", "all", "any", "amax", "amin")
_PRODUCTS = (aten.mm.default, aten.mm.out, aten.addmm.default, aten.addmm.out, aten.addmm_.default)


def is_large(tensor: Any) -> bool:
    """Whether it stretches over too much of its storage to read that at once, as even a column may."""
    return isinstance(tensor, Offloaded) and tensor.backing.count > WHOLE and reach_of(tensor) > WHOLE


def reach_of(tensor: Tensor) -> int:
    """The elements from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def works_in_tiles(op: Any) -> bool:
    """Whether it does so with no plain tensor of the full size as its result."""
    name = torch_private.operator_name(op)
    return _is_elementwise(op, name) or name in (*_REDUCTIONS, "_foreach_norm")


def _is_elementwise(op: Any, name: str) -> bool:
    is_listed = name.startswith(("_foreach_", "_fused_adam", "_fused_sgd")) and name not in _LIST_REDUCTIONS
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return (torch.Tag.pointwise in op.tags or name in _ELEMENTWISE or is_listed) and not is_random


def run(op: Any, name: str, large: Offloaded, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """NotImplemented says that it cannot."""
    given = torch_private.arguments_by_name(op, args, kwargs)
    if op in _PRODUCTS:
        return _product(op, given)
    if op is aten.bmm.default and large is args[1] and large.stride(0) == 0:  # one matrix for the whole batch
        return torch.mm(args[0].flatten(0, 1), large[0]).unflatten(0, args[0].shape[:2])
    if op is aten.embedding.default and large is args[0]:
        return _rows(large, args[1])
    if op is aten.index_select.default and large is args[0] and args[1] == 0 and args[2].ndim == 1:
        return _rows(large, args[2])
    if op is aten.equal.default and args[0].shape == args[1].shape:
        return all(op(*(t.narrow(*tile) for t in args)) for tile in tiles_of(large))
    if name == "_foreach_norm":
        return [torch.linalg.vector_norm(large, given["ord"], dtype=given["dtype"])]
    if name in _REDUCTIONS and large is args[0] and "out" not in given and given.get("ord", 2) > 0:
        return _reduced(op, name, large, given, args, kwargs)
    if _is_elementwise(op, name):
        return _elementwise(op, large, args, kwargs)
    return NotImplemented


def tiles_of(tensor: Tensor) -> Iterator[tuple[int, int, int]]:
    """The arguments of `narrow`, along the dimension in which each tile is one stretch of memory."""
    dim = max((dim for dim, size in enumerate(tensor.shape) if size > 1), key=tensor.stride, default=0)
    size = tensor.shape[dim]
    step = max(TILE // max(tensor.stride(dim), 1), 1)
    for start in range(0, size, step):
        yield dim, start, min(step, size - start)


def gathered(tensor: Tensor) -> Tensor:
    """A plain copy of a view that is spread over much of its storage."""
    result = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    for tile in tiles_of(tensor):
        result.narrow(*tile).copy_(tensor.narrow(*tile))
    return result


def _product(op: Any, given: dict[str, Any]) -> Any:
    is_added = "mat1" in given
    left, right = given["mat1" if is_added else "self"], given["mat2"]
    out = given["self"] if op is aten.addmm_.default else given.get("out")
    shape, beta, alpha = (len(left), right.shape[1]), given.get("beta", 0), given.get("alpha", 1)
    if left.shape[1] != len(right) or left.dtype != right.dtype or (out is not None and out.shape != shape):
        return NotImplemented
    if sum(map(is_large, (left, right, out))) != 1 or (isinstance(out, Offloaded) and not is_large(out)):
        return NotImplemented
    if out is None:
        out = torch.empty(shape, dtype=left.dtype, device=left.device)
    for rows, columns, part in _parts(left, right, out):
        part = part if alpha == 1 else part.mul_(alpha)
        out[rows, columns].copy_(part.add_(given["self"].expand(shape)[rows, columns], alpha=beta) if beta else part)
    return out


def _parts(left: Tensor, right: Tensor, out: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Of the product, each with its place. One of the three is large."""
    large, whole, total = next(filter(is_large, (left, right, out))), slice(None), None
    for dim, start, length in tiles_of(large):
        tile = slice(start, start + length)
        if dim == 0 and large is not right:
            yield tile, whole, torch.mm(left[tile], right)
        elif dim == 1 and large is not left:
            yield whole, tile, torch.mm(left, right[:, tile])
        else:  # 16-bit products add up in float32
            part = torch.mm(left[:, tile], right[tile])
            total = part.to(torch.promote_types(part.dtype, torch.float32)) if total is None else total.add_(part)
    if total is not None:
        yield whole, whole, total


def _rows(table: Offloaded, indices: Tensor) -> Any:
    if not table.is_contiguous() or table.dtype != table.backing.dtype:
        return NotImplemented
    wanted, places = indices.unique(return_inverse=True)
    rows, width = wanted.tolist(), table.stride(0)
    if rows and not 0 <= rows[0] <= rows[-1] < len(table):
        raise IndexError("index out of range in self")
    found = torch.empty(len(rows), width, dtype=table.dtype, device=table.device)
    for row, target in zip(rows, found, strict=True):
        start = int(table.storage_offset()) + row * width
        target.copy_(table.backing.read(start, start + width, target))
    return found.index_select(0, places.flatten()).view(*indices.shape, *table.shape[1:])


def _reduced(op: Any, name: str, large: Tensor, given: dict[str, Any], args: Any, kwargs: dict[str, Any]) -> Any:
    tiles, dims = list(tiles_of(large)), given.get("dim")
    dims = [dim % large.ndim for dim in ([dims] if isinstance(dims, int) else dims or range(large.ndim))]
    parts = (op(large.narrow(*tile), *args[1:], **kwargs) for tile in tiles)
    if (dim := tiles[0][0]) not in dims:
        return torch.cat(list(parts), dim if given["keepdim"] else dim - sum(other < dim for other in dims))
    stacked = torch.stack(list(parts))
    return torch.linalg.vector_norm(stacked, given["ord"], 0) if "ord" in given else getattr(torch, name)(stacked, 0)


def _elementwise(op: Any, large: Offloaded, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors = tree.tensors((args, kwargs))
    if any(tensor.layout != torch.strided for tensor in tensors):
        return NotImplemented
    if torch.broadcast_shapes(*(tensor.shape for tensor in tensors)) != large.shape:
        return NotImplemented
    if len({next(tiles_of(tensor))[0] - tensor.ndim for tensor in tensors if is_large(tensor)}) > 1:
        return NotImplemented  # each tile of one would cross all those of the other
    written = tree.tensors(list(torch_private.written_arguments(op, args, kwargs)))
    for target in (tensor for tensor in written if isinstance(tensor, Offloaded)):
        users = [t for t in tensors if isinstance(t, Offloaded) and t.backing is target.backing]
        if len({(t.shape, t.stride(), t.storage_offset()) for t in users}) > 1:
            return NotImplemented  # a later tile would read what an earlier one has written
    results: Any = None
    for dim, start, length in tiles_of(large):

        def narrowed(tensor: Tensor, dim: int = dim - large.ndim, start: int = start, length: int = length) -> Tensor:
            return tensor.narrow(dim, start, length) if tensor.ndim >= -dim and tensor.shape[dim] > 1 else tensor

        part_args, part_kwargs = tree.map_tensors(narrowed, (args, kwargs))
        part = op(*part_args, **part_kwargs)
        if written:
            continue
        if results is None:
            results = tree.map_tensors(lambda like: _result_like(large, like), part)
        for result, tile in zip(tree.tensors(results), tree.tensors(part), strict=True):
            result.narrow(dim, start, length).copy_(tile)
    return results if not written else None if part is None else written[0] if len(written) == 1 else tuple(written)


def _result_like(large: Offloaded, tile: Tensor) -> Tensor:
    order = sorted(range(tile.ndim), key=lambda dim: (tile.stride()[dim], large.stride()[dim]), reverse=True)
    form = torch.empty_permuted(large.shape, order, dtype=tile.dtype, device="meta")
    if form.numel() > WHOLE and tile.device == large.device and next(tiles_of(form))[0] == next(tiles_of(large))[0]:
        return large.zeros(form)
    return torch.empty_like(form, device=tile.device)
