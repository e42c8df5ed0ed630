"""Batches whose rows are not in the first dimension, as in time-first sequences.

Inside truefit the rows always come first, as views. The step gets each tensor back in the user's own layout.
A part with the dimension None has no rows. It is given one of length 1, which all rows share.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from truefit.core import tree
from truefit.core.arguments import optional_whole_number
from truefit.core.errors import ConfigError

BatchDim = int | None | tuple[Any, ...] | list[Any] | Mapping[Any, Any]


def check_batch_dim(batch_dim: Any) -> BatchDim:
    return tree.map_leaves(lambda dim: optional_whole_number("batch_dim", dim, least=0), batch_dim)


def rows_first(data: Any, batch_dim: BatchDim) -> Any:
    return _each(lambda tensor, dim: tensor[None] if dim is None else tensor.movedim(dim, 0), data, batch_dim)


def as_given(data: Any, batch_dim: BatchDim) -> Any:
    return _each(lambda tensor, dim: tensor[0] if dim is None else tensor.movedim(0, dim).contiguous(), data, batch_dim)


def _each(move: Callable[[Tensor, int | None], Tensor], data: Any, batch_dim: BatchDim) -> Any:
    """One number holds for all tensors that have such a dimension, so labels beside sequences need no other."""
    if batch_dim is None:
        return tree.map_tensors(lambda tensor: move(tensor, None), data)
    if isinstance(batch_dim, int):
        return tree.map_tensors(lambda t: move(t, batch_dim) if t.ndim > batch_dim else t, data) if batch_dim else data
    dims, parts = dict(tree.children(batch_dim) or ()), tree.children(data) or []
    keys = [key for key, _ in parts]
    if not set(keys) >= dims.keys() or (not isinstance(batch_dim, Mapping) and len(keys) != len(dims)):
        found = f"has the parts {keys}" if parts else f"is a {type(data).__name__}"
        raise ConfigError(
            f"batch_dim={batch_dim!r} does not match the batch, which {found}. Give one number for all its tensors, "
            "a tuple with one for each part, or a dict with one for each key whose rows do not come first."
        )
    return tree.rebuild(data, [(key, _each(move, part, dims.get(key, 0))) for key, part in parts])
