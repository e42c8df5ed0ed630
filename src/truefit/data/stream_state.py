"""Whether reading an iterable has moved any state that it reaches, at any depth.

A false alarm only sends what is read ahead to a Tape. A change that is missed would cost the run those rows.
"""

import functools
import gc
import logging
import sys
import types
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from truefit.core import outside, places, tree
from truefit.core.reach import CONTAINERS, GENERATORS, is_made_at_run_time, own_classes
from truefit.data.digests import can_digest, digest

_MOST_OBJECTS, _MOST_BYTES = 50_000, 2**23  # in all, the nearest first
_MOST_ENTERED, _MOST_COMPARED = 2048, 100_000  # items of one container


class StreamState:
    """What each object that it reaches refers to now, and digests of its arrays. No data is copied."""

    def __init__(self, dataset: Any) -> None:
        self._own = {outside.package_of(kind) for kind in own_classes(dataset)}
        self._changes: list[Callable[[], Any]] = []
        self._bytes = 0
        waiting, seen = deque([dataset]), dict[int, Any]()
        while waiting and len(seen) < _MOST_OBJECTS:
            value = waiting.popleft()
            if type(value) not in tree.ATOMS and id(value) not in seen:
                seen[id(value)] = value
                self._note_contents(value)
                parts = self._parts(value)
                self._changes.append(functools.partial(self._has_other_parts, value, parts))
                waiting.extend(parts if len(parts) <= _MOST_ENTERED else ())

    def has_moved(self) -> bool:
        return any(change() for change in self._changes)

    def _has_other_parts(self, value: Any, before: list[Any]) -> bool:
        now = self._parts(value)
        return len(now) != len(before) or not all(map(places.same, now, before))

    def _parts(self, value: Any) -> list[Any]:
        kind = type(value)  # `isinstance` would ask a proxy, which may load what it stands for
        if issubclass(kind, logging.Logger | types.FrameType):
            return []
        if issubclass(kind, type | types.ModuleType):
            # Python adds notes of its own to these late, as when an object is first copied.
            named = vars(value).items() if self._is_own(value) else ()
            kept = [part for name, part in named if callable(part) or not name.startswith(("__", "_abc_"))]
            return [*kept, *(value.__bases__ if issubclass(kind, type) else ())]
        if kind is types.FunctionType:
            names = sorted(outside.names_in(value.__code__)) if self._is_own(value) else ()
            read = [value.__globals__.get(name, sys.modules.get(name)) for name in names]
            return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value), *read]
        if kind in (*CONTAINERS, tuple) and len(value) > _MOST_COMPARED:
            return [len(value)]
        with suppress(AttributeError):
            object.__getattribute__(value, "__dict__")  # Python makes it at first use, which would look like a change
        parts = gc.get_referents(value)
        return sorted(parts, key=id) if kind is set else parts

    def _note_contents(self, value: Any) -> None:
        if issubclass(type(value), GENERATORS):
            self._changes += [place.change for place in places.random_state("", value)]
        elif (size := _bytes_in(value)) and self._bytes + size <= _MOST_BYTES:
            self._bytes += size
            before = digest(value)
            self._changes.append(lambda: digest(value) != before)

    def _is_own(self, value: Any) -> bool:
        if (package := outside.package_of(value)) in self._own or not outside.is_library(package):
            return True
        return isinstance(value, type) and is_made_at_run_time(value)


def _bytes_in(value: Any) -> int:
    """Of a tensor, an array or a buffer that can be written to."""
    if issubclass(type(value), Tensor):
        return value.nbytes if can_digest(value) else 0
    if issubclass(type(value), np.ndarray):
        return value.nbytes
    with suppress(TypeError, ValueError, BufferError), memoryview(value) as view:
        return 0 if view.readonly else view.nbytes
    return 0
