"""Cutting the arguments of a module's call along their rows, and joining what the parts return."""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truefit.core import tree
from truefit.core.absent import is_dense
from truefit.engine.microbatch.masks import memory_order
from truefit.integrations.pyg import structure as pyg

Dims = tuple[int | None, ...]  # for each tensor, the dimension of its rows, or None if all rows share it

_OBJECT_DEPTH, _MOST_DIMS = 3, 8


class CannotJoin(Exception):
    """The parts have returned things of different forms."""


@dataclass
class Arguments:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __post_init__(self) -> None:
        self.tensors = tree.tensors((self.args, self.kwargs))

    def form(self) -> Hashable:
        """Equal for calls that differ in the lengths of their rows alone."""
        first = self.tensors[0].shape[:2] if self.tensors else ()
        same = list(map(id, self.tensors))

        def form_of(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                may_be_a_dim = isinstance(leaf, int) and abs(leaf) <= _MOST_DIMS
                return leaf if may_be_a_dim or isinstance(leaf, str | None) else type(leaf)
            if not is_dense(leaf):
                return type(leaf)
            sizes = tuple(size == 1 for size in leaf.shape)
            return sizes, leaf.shape[:1] == first[:1], leaf.dtype, leaf.requires_grad, same.index(id(leaf))

        return tuple(self.kwargs), tuple(map(form_of, tree.leaves((self.args, self.kwargs))))

    def ways_to_cut(self, batch_rows: int) -> list[Dims]:
        """Guesses at where the rows are. Any will do that the Tracker shows to keep them apart."""
        leaves = list(tree.leaves((self.args, self.kwargs)))
        if any(isinstance(leaf, np.ndarray) or pyg.is_graph(leaf) for leaf in leaves):
            return []
        if not all(map(is_dense, self.tensors)):
            return []
        own = [tensor for tensor in self.tensors if tensor.ndim and not isinstance(tensor, nn.Parameter)]
        ways: list[Dims] = []
        for dim in sorted(range(min(own[0].ndim, 2)), key=lambda d: own[0].shape[d] != batch_rows) if own else ():
            rows = own[0].shape[dim]
            if dim == 1 and rows != batch_rows:
                continue

            def dim_of(tensor: Tensor, order: Sequence[int], rows: int = rows) -> int | None:
                found = (d for d in order if tensor.shape[d : d + 1] == (rows,))
                return None if isinstance(tensor, nn.Parameter) else next(found, None)

            for order, least in (((dim, 1 - dim), 1), ((1 - dim, dim), 1), ((dim, 1 - dim), 2), ((), 1)):
                others = (dim_of(t, order) if t.ndim >= least else None for t in self.tensors)
                ways.append(tuple(dim if t is own[0] else d for t, d in zip(self.tensors, others, strict=True)))
        # A tensor that is given twice is cut once.
        ways = [
            way for way in ways if len({*zip(map(id, self.tensors), way, strict=True)}) == len({*map(id, self.tensors)})
        ]
        return [way for way in dict.fromkeys(ways) if not _has_list((self.args, self.kwargs), self.rows(way))]

    def rows(self, dims: Dims) -> int:
        """0 if the tensors do not agree."""
        sizes = {tensor.shape[dim] for tensor, dim in zip(self.tensors, dims, strict=True) if dim is not None}
        return sizes.pop() if len(sizes) == 1 else 0

    def parts(self, dims: Dims, sizes: Sequence[int]) -> Iterator[list[Tensor]]:
        """Copies, since the step may change an argument in place before its part is run again."""
        distinct = {id(t): t.split(list(sizes), d) for t, d in zip(self.tensors, dims, strict=True) if d is not None}
        for number in range(len(sizes)):
            copies = {key: views[number].clone() for key, views in distinct.items()}
            yield [copies.get(id(tensor), tensor) for tensor in self.tensors]

    def sample(self, dims: Dims, start: int, rows: int) -> list[Tensor]:
        """Some rows, with no tie to the step's graph."""
        made: dict[int, Tensor] = {}
        for tensor, dim in zip(self.tensors, dims, strict=True):
            part = tensor.detach() if dim is None else tensor.detach().narrow(dim, start, rows).clone()
            made[id(tensor)] = tensor if isinstance(tensor, nn.Parameter) else part.requires_grad_(tensor.requires_grad)
        return [made[id(tensor)] for tensor in self.tensors]

    def caller(self, forward: Callable[..., Any]) -> Callable[[Sequence[Tensor]], Any]:
        """Calls it with other tensors. It holds none of these, which may be large."""
        hole = object()
        template = tree.map_tensors(lambda _: hole, (self.args, self.kwargs))

        def call(tensors: Sequence[Tensor]) -> Any:
            given = iter(tensors)
            args, kwargs = tree.map_leaves(lambda leaf: next(given) if leaf is hole else leaf, template)
            return forward(*args, **kwargs)

        return call


def tensors_in(output: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(output) if isinstance(leaf, Tensor)]


def map_output(function: Callable[[Tensor], Tensor], output: Any) -> Any:
    return _mapped(lambda leaf: function(leaf) if is_dense(leaf) else leaf, output)


def joined(outputs: list[Any], dims: Dims, ndims: Sequence[int]) -> Any:
    """What the call would have returned for all the rows."""
    leaves = [_leaves(output) for output in outputs]
    if len({len(own) for own in leaves}) > 1:
        raise CannotJoin
    columns = list(zip(*leaves, strict=True))
    tensors = [column for column in columns if all(map(is_dense, column))]
    others = [column for column in columns if not all(map(is_dense, column))]
    if len(tensors) != len(dims) or not all(_is_same(leaf, column[0]) for column in others for leaf in column):
        raise CannotJoin
    wholes: dict[int, Tensor] = {}
    for column, dim, ndim in zip(tensors, dims, ndims, strict=True):
        if id(column[0]) not in wholes:
            wholes[id(column[0])] = column[0] if dim is None else _concatenated(column, dim, ndim)
    return _mapped(lambda leaf: wholes.get(id(leaf), leaf), outputs[0])


def _concatenated(parts: Sequence[Tensor], dim: int, ndim: int) -> Tensor:
    """With its dimensions in memory as the parts have them, which is the order in which a later dropout draws."""
    parts = [part.unsqueeze(dim) if part.ndim == ndim - 1 else part for part in parts]  # one row, squeezed
    if len({(part.ndim, *part.shape[:dim], *part.shape[dim + 1 :]) for part in parts}) > 1 or parts[0].ndim != ndim:
        raise CannotJoin
    if parts[0].is_contiguous():
        return torch.cat(parts, dim)
    order = memory_order(parts[0])
    whole = torch.cat([part.permute(order) for part in parts], order.index(dim))
    return whole.permute([order.index(d) for d in range(ndim)])


def _is_same(a: Any, b: Any) -> bool:
    return not isinstance(a, Tensor) and (a is b or (type(a) in tree.ATOMS and a == b))


def _leaves(output: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(lambda leaf: found.append(leaf) or leaf, output)  # type: ignore[func-returns-value]
    return found


def _mapped(function: Callable[[Any], Any], value: Any, depth: int = 0) -> Any:
    """It also goes into plain objects, such as a cache of keys and values."""

    def visit(leaf: Any) -> Any:
        plain = hasattr(leaf, "__dict__") and not callable(leaf) and not isinstance(leaf, Tensor | type(torch))
        if not plain or depth == _OBJECT_DEPTH or (result := copy.copy(leaf)) is leaf:
            return function(leaf)
        vars(result).update(_mapped(function, dict(vars(leaf)), depth + 1))
        return result

    return tree.map_leaves(visit, value)


def _has_list(value: Any, rows: int) -> bool:
    """Whether Python holds something for each row, such as its length."""
    children = [child for _, child in tree.children(value) or ()]
    return any((isinstance(c, list | tuple) and len(c) == rows > 4) or _has_list(c, rows) for c in children)
