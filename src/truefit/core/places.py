"""Single places that hold state, such as a list or a generator: whether one has changed, and putting it back."""

import functools
import itertools
import random
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from truefit.core import tree
from truefit.core.absent import Offloaded, memory_behind

_MOST_ELEMENTS = 2**16  # probes guard larger tensors as they are written to
UNSET = object()


class Change(NamedTuple):
    """A log has had numbers or text added, and is not read. A cache is what transformers' models set at first use."""

    name: str
    is_log: bool = False
    is_cache: bool = False


class Place(NamedTuple):
    change: Callable[[], Change | None]
    restore: Callable[[], Any]


def same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in tree.ATOMS and a == b)


def as_cache(place: Place) -> Place:
    return Place(lambda: (change := place.change()) and Change(change.name, is_cache=True), place.restore)


def container(name: str, value: Any, most: int) -> Place:
    """Of one with more than `most` items, only the length is kept."""
    is_mapping, length = isinstance(value, Mapping), len(value)
    saved = None if length > most else list(value.items() if is_mapping else value)

    def change() -> Change | None:
        if saved is None:
            return None if len(value) == length else Change(name, is_log=isinstance(value, list | deque | set))
        if is_mapping:
            keys = [key for key, old in saved if not same(value.get(key, UNSET), old)]
            if not keys and len(value) == length:
                return None
            key = keys[0] if keys else next(reversed(value))
            return Change(f"{name}.{key}" if isinstance(key, str) and key.isidentifier() else name)
        if isinstance(value, set):
            kept, added = value.issuperset(saved), list(value.difference(saved))
        else:
            kept = len(value) >= length and all(map(same, value, saved))
            added = list(itertools.islice(value, length, None))
        return None if kept and not added else Change(name, is_log=kept and not tree.tensors(added))

    def restore() -> None:
        if saved is not None:
            value.clear()
            if is_mapping:
                for key, old in saved:
                    value[key] = old
            else:
                (value.update if isinstance(value, set) else value.extend)(saved)
        while len(value) > length and not isinstance(value, set):
            value.popitem() if is_mapping else value.pop()

    return Place(change, restore)


def array(name: str, value: Any, most: int) -> list[Place]:
    if isinstance(value, np.ndarray):
        if value.size > most or value.dtype == object or not value.flags.writeable:
            return []
        saved = value.copy()
        return [Place(lambda: _if(value.tobytes() != saved.tobytes(), name), lambda: np.copyto(value, saved))]
    if not _is_plain(value):
        return []
    if type(value) is not Tensor or value.requires_grad or value.numel() > _MOST_ELEMENTS:
        return [binding(name, value)] if value.is_leaf else []
    old = value.clone()

    def differs() -> bool:
        return value.shape != old.shape or bool(((value != old) & ((value == value) | (old == old))).any())

    return [binding(name, value), Place(lambda: _if(differs(), name), lambda: value.data.resize_as_(old).copy_(old))]


def binding(name: str, tensor: Tensor) -> Place:
    """`tensor.data = ...` and `requires_grad_` are no operators, so no guard sees them."""
    data, trained, kind = tensor.data, tensor.requires_grad, type(tensor)

    def change() -> Change | None:
        if type(tensor) is not kind:  # it has been loaded, which is no change of the user's
            return None
        if memory_behind(tensor) is not memory_behind(data):
            return Change(name)
        return None if tensor.requires_grad == trained else Change(name, is_cache=True)

    def restore() -> None:
        if type(tensor) is kind:
            tensor.data = data
        tensor.requires_grad_(trained)

    return Place(change, restore)


def gradient(name: str, tensor: Tensor) -> Place:
    saved = tensor.grad
    return as_cache(Place(lambda: _if(tensor.grad is not saved, name), lambda: setattr(tensor, "grad", saved)))


def _is_plain(tensor: Tensor) -> bool:
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    return (type(tensor) in (Tensor, torch.nn.Parameter) and dense) or isinstance(tensor, Offloaded)


def random_state(name: str, generator: Any) -> list[Place]:
    if isinstance(generator, random.SystemRandom) or generator is torch.default_generator:
        return []
    get: Callable[[], Any]
    put: Callable[[Any], Any]
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        get, put = lambda: bits.state, functools.partial(setattr, bits, "state")
    elif isinstance(generator, random.Random):
        get, put = generator.getstate, functools.partial(generator.setstate)
    else:
        get, put = generator.get_state, generator.set_state
    saved = get()
    return [Place(lambda: _if(_plain(get()) != _plain(saved), name), lambda: put(saved))]


def _plain(state: Any) -> list[Any]:
    return [leaf.tolist() if hasattr(leaf, "tolist") else leaf for leaf in tree.leaves(state)]


def _if(changed: bool, name: str) -> Change | None:
    return Change(name) if changed else None
