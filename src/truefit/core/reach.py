"""The Python state that some objects can reach: their attributes, what their functions close over, and so on."""

import functools
import itertools
import operator
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from truefit.core import places
from truefit.core.outside import package_of
from truefit.core.torch_private import MODULE_INTERNALS

_DEPTH = 5
_MOST_ITEMS = 256  # of a container that is looked into
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_LIBRARIES = ("torch.", "truefit.", "numpy.", "logging", "transformers.")
CONTAINERS = (list, dict, set, deque)

Path = tuple[Any, ...]


class Slot(NamedTuple):
    """A place that holds a value. `holder` is a mapping, a sequence, or a cell of a closure."""

    holder: Any
    key: Any

    def get(self) -> Any:
        return self.holder.cell_contents if self.key is types.CellType else self.holder[self.key]

    def set(self, value: Any) -> None:
        if self.key is types.CellType:
            self.holder.cell_contents = value
        else:
            self.holder[self.key] = value


def reachable(roots: list[Any]) -> dict[Path, Slot]:
    """By a path that is the same in every process that has the same objects. Each object is entered once."""
    found: dict[Path, Slot] = {}
    seen: set[int] = set()
    level: list[tuple[Path, Any]] = [((number,), root) for number, root in enumerate(roots)]
    for _ in range(_DEPTH):
        deeper = []
        for path, value in level:
            if id(value) not in seen:
                seen.add(id(value))
                for key, slot in _slots(value):
                    found[(*path, key)] = slot
                    deeper.append(((*path, key), slot.get()))
        level = deeper
    return found


def own_classes(data: Any) -> list[type]:
    """Its class and the bases of that, but for Python's and torch's."""
    others = sys.stdlib_module_names | {"torch"}
    return [kind for kind in type(data).__mro__ if package_of(kind) not in others or is_made_at_run_time(kind)]


def is_made_at_run_time(kind: type) -> bool:
    """A class that a library makes for the user, as `make_dataclass` does, names that library but is not in it."""
    return getattr(sys.modules.get(kind.__module__), "__dict__", {}).get(kind.__name__) is not kind


def generators_in(data: Any) -> list[Any]:
    """Those of its own, which truefit's seeding does not reach."""
    values = (slot.get() for slot in reachable([data]).values())
    return [value for value in values if isinstance(value, GENERATORS)]


@contextmanager
def generators_kept(data: Any) -> Iterator[None]:
    put_back = generators_now(data)
    try:
        yield
    finally:
        put_back()


def as_it_is(data: Any) -> Callable[[], None]:
    """A function that puts back its attributes, the items of those that are containers, and its generators."""
    own = getattr(data, "__dict__", {})
    containers: list[Any] = [own, *(value for value in own.values() if type(value) in CONTAINERS)]
    saved, generators_back = [(container, container.copy()) for container in containers], generators_now(data)

    def put_back() -> None:
        for container, items in saved:
            if len(container) != len(items) or not all(map(operator.is_, _parts(container), _parts(items))):
                container.clear()
                container.update(items) if isinstance(container, dict | set) else container.extend(items)
        generators_back()

    return put_back


def generators_now(data: Any) -> Callable[[], None]:
    """A function that puts its generators back as they are now."""
    saved = [place for generator in generators_in(data) for place in places.random_state("", generator)]

    def put_back() -> None:
        for place in saved:
            place.restore()

    return put_back


def _parts(container: Any) -> Iterator[Any]:
    return itertools.chain(container, container.values() if isinstance(container, dict) else ())


def _slots(value: Any) -> Iterator[tuple[Any, Slot]]:
    if isinstance(value, types.FunctionType):
        if not f"{value.__module__}.".startswith(_LIBRARIES):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                if cell != types.CellType():
                    yield name, Slot(cell, types.CellType)
            names = (name for name in value.__code__.co_names if name in value.__globals__)
            yield from ((name, Slot(value.__globals__, name)) for name in names)
    elif isinstance(value, types.MethodType):
        yield from enumerate(Slot((value.__self__, value.__func__), position) for position in range(2))
    elif isinstance(value, functools.partial):
        yield from enumerate(Slot((value.func, value.args, value.keywords), position) for position in range(3))
    elif isinstance(value, list | tuple):
        if len(value) <= _MOST_ITEMS:
            yield from ((position, Slot(value, position)) for position in range(len(value)))
    elif isinstance(value, dict):
        if len(value) <= _MOST_ITEMS:
            yield from ((key, Slot(value, key)) for key in value if isinstance(key, str | int))
    elif isinstance(own := getattr(value, "__dict__", None), MutableMapping) and not _is_closed(value):
        skipped = MODULE_INTERNALS if isinstance(value, nn.Module) else ()
        yield from ((name, Slot(own, name)) for name in own if name not in skipped)
        for name in ("forward", "__call__", "__getitem__"):
            if isinstance(method := getattr(type(value), name, None), types.FunctionType):
                yield f"{name}()", Slot((method,), 0)


def _is_closed(value: Any) -> bool:
    return isinstance(value, Tensor | types.ModuleType) or type(value).__module__.startswith(("logging", "truefit."))
