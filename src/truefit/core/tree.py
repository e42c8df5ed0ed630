"""Nested tuples, lists, mappings and dataclasses, such as batches and model outputs."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_LEAVES = (Tensor, PackedSequence)
_SEQUENCES = (tuple, list)
ATOMS = frozenset((int, float, bool, str, type(None), torch.dtype, torch.device))


def children(value: Any) -> list[tuple[Any, Any]] | None:
    """The (key, child) pairs of a container, or None for a leaf."""
    if isinstance(value, _LEAVES):
        return None
    if isinstance(value, _SEQUENCES):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def rebuild(container: Any, pairs: list[tuple[Any, Any]]) -> Any:
    """A container of the same type with other children."""
    if isinstance(container, tuple | list):
        items = [child for _, child in pairs]
        kind: Any = type(container)
        return kind(*items) if hasattr(container, "_fields") else kind(items)
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return dict(pairs)
    result = copy.copy(container)
    for key, child in pairs:
        if isinstance(result, MutableMapping):
            result[key] = child
        else:
            object.__setattr__(result, key, child)
    return result


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if (kind := type(value)) in _SEQUENCES:  # the usual case, in the path of every update
        return kind([function(item) if type(item) is Tensor else map_leaves(function, item) for item in value])
    pairs = children(value)
    if pairs is None:
        return function(value)
    return rebuild(value, [(key, map_leaves(function, child)) for key, child in pairs])


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def leaves(value: Any) -> Iterator[Any]:
    pairs = children(value)
    if pairs is None:
        yield value
    else:
        for _, child in pairs:
            yield from leaves(child)


def tensors(value: Any) -> list[Tensor]:
    """Probes and checks ask this of every operator's arguments, so the usual kinds take a short way."""
    if isinstance(value, Tensor):
        return [value]
    found = []
    for child in value if type(value) in _SEQUENCES else [child for _, child in children(value) or ()]:
        if type(child) is Tensor:
            found.append(child)
        elif type(child) not in ATOMS:
            found += tensors(child)
    return found
