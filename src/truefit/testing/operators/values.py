"""The inputs and outputs of an operator, which may be nested in anything."""

import copy
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from truefit.core import tree


def named_leaves(value: Any, path: str) -> dict[str, Any]:
    """What a value is made of, by paths such as `output[1].x`. An object with nothing inside is a leaf."""
    return dict(_leaves(value, path, frozenset()))


def named_tensors(value: Any, path: str) -> dict[str, Tensor]:
    return {name: leaf for name, leaf in named_leaves(value, path).items() if isinstance(leaf, Tensor)}


def with_tensors(value: Any, convert: Callable[[str, Tensor], Tensor], path: str = "") -> Any:
    """A deep copy with other tensors. One that occurs twice is converted once, so that it still is one tensor."""
    memo: dict[int, Any] = {}
    for name, tensor in named_tensors(value, path).items():
        if id(tensor) not in memo:
            memo[id(tensor)] = convert(name, tensor)
    return copy.deepcopy(value, memo)


def snapshot(value: Any) -> Any:
    """A copy on the CPU that is part of no graph."""
    return with_tensors(value, lambda _, tensor: tensor.detach().to("cpu", copy=True))


def is_real(tensor: Tensor) -> bool:
    """Whether it holds numbers that are rounded, and may have a gradient."""
    return tensor.is_floating_point() or tensor.is_complex()


def dense(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _leaves(value: Any, path: str, above: frozenset[int]) -> Iterator[tuple[str, Any]]:
    if id(value) in above:
        return
    if parts := _parts(value):
        for step, part in parts:
            yield from _leaves(part, path + step, above | {id(value)})
    else:
        yield path, value


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Tensor | type | types.ModuleType | types.FunctionType):
        return []
    if isinstance(value, tuple | list | Mapping):
        pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
        return [(f"[{key!r}]", child) for key, child in pairs]
    fields: Any
    if isinstance(value, nn.Module):
        fields = [*value.named_parameters(), *value.named_buffers()]
    elif hasattr(value, "stores") and hasattr(value, "to_dict"):  # a graph
        fields = value.to_dict().items()
        if hasattr(value, "node_types"):
            return [(f"[{kind!r}].{key}", child) for kind, store in fields for key, child in store.items()]
    else:
        fields = tree.children(value) or getattr(value, "__dict__", {}).items()
    return [(f".{key}" if isinstance(key, str) else f"[{key!r}]", child) for key, child in fields]
