"""The Python state that code reaches through its closure, globals or `self`, and putting it back."""

import dis
import functools
import io
import itertools
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from truefit.core import tree

_DEPTH = 8
_MOST_ITEMS = 1024  # of a longer container only the length is kept
_MOST_ELEMENTS = 2**16  # probes guard larger tensors as they are written to
_UNSET = object()


class Change(NamedTuple):
    """A log has had numbers or text added to it, and no code that was reached reads it. A cache is what a model of transformers sets at first use."""

    name: str
    is_log: bool = False
    is_cache: bool = False


class _Place(NamedTuple):
    change: Callable[[], Change | None]
    restore: Callable[[], Any]


class Outside:
    """That state as it is now. The walk goes through the user's code and objects, and stops at those of libraries."""

    def __init__(self, roots: Iterable[Any], skipped: Collection[nn.Module] = (), *, data: Any = None) -> None:
        """`skipped` are kept by the caller. `data` is looked into whoever has defined its classes."""
        roots = [root for root in roots if root is not None]
        self._places: list[_Place] = []
        self._tables: list[MutableMapping[str, Any]] = []
        self._seen, self._named, self._read = set(map(id, skipped)), set[str](), set[str]()
        # The user's own package may be installed like any library.
        self._own = {_package(root) for root in roots if isinstance(root, types.FunctionType)} - _NEVER_OWN
        self._walk([("an argument", data)], anywhere=True)
        self._walk([(getattr(root, "__name__", "self"), root) for root in roots], anywhere=False)
        # An iterator that none of this code names, such as a trainer's own, is left alone.
        for table in [*self._tables, *map(vars, skipped)]:
            streams = [key for key in self._named & table.keys() if _is_stream(table[key])]
            list(self._variables(table, table.__setitem__, streams))

    def changes(self) -> list[Change]:
        return [change for place in self._places if (change := self._change_of(place))]

    def restore(self, *, logs: bool = True) -> None:
        for place in self._places:
            if (change := self._change_of(place)) and (logs or not change.is_log):
                place.restore()

    def _change_of(self, place: _Place) -> Change | None:
        change = place.change()
        return change and change._replace(is_log=change.is_log and change.name.rpartition(".")[2] not in self._read)

    def _walk(self, level: list[tuple[str, Any]], *, anywhere: bool) -> None:
        for _ in range(_DEPTH):
            deeper: list[tuple[str, Any]] = []
            for name, value in level:
                if type(value) not in tree.ATOMS and id(value) not in self._seen:
                    self._seen.add(id(value))
                    deeper += self._enter(name, value, anywhere)
            level = deeper

    def _enter(self, name: str, value: Any, anywhere: bool) -> Iterable[tuple[str, Any]]:
        if isinstance(value, Tensor | np.ndarray):
            self._places += [] if anywhere else _array(name, value)
        elif isinstance(value, torch.Generator | np.random.Generator | np.random.RandomState | random.Random):
            self._places += _generator(name, value)
        elif isinstance(value, types.FunctionType):
            return self._function(value) if self._is_own(value) else [(name, getattr(value, "__wrapped__", None))]
        elif isinstance(value, types.MethodType):
            return [(name, value.__self__), (name, value.__func__)]
        elif isinstance(value, functools.partial):
            return [(name, part) for part in (value.func, value.args, value.keywords)]
        elif isinstance(value, staticmethod | classmethod | property):
            return [(name, value.fget if isinstance(value, property) else value.__func__)]
        elif isinstance(value, type | types.ModuleType):
            return self._namespace(value) if self._is_own(value) else ()
        elif isinstance(value, list | deque | set | dict | WeakKeyDictionary | tuple):
            self._places += [] if isinstance(value, tuple) else [_container(name, value)]
            items = value.values() if isinstance(value, Mapping) else value
            return [(name, item) for item in items] if len(value) <= _MOST_ITEMS else ()
        elif isinstance(value, nn.Module):
            return [part for module in value.modules() for part in self._module(name, module, value)]
        elif hasattr(value, "__dict__") and (anywhere or self._is_own(type(value)) or _is_a_namespace(value)):
            return [*self._table(name, vars(value)), (name, type(value))]
        return ()

    def _function(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        self._named |= (names := _names(function.__code__))
        self._read |= _names_read(function.__code__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            get, put = functools.partial(_contents, cell), functools.partial(setattr, cell, "cell_contents")
            yield name, self._variable(name, get, put, used=True)
        yield from self._variables(function.__globals__, function.__globals__.__setitem__, names)
        yield from self._table(function.__name__, vars(function))
        yield f"a default of {function.__name__}", (function.__defaults__, function.__kwdefaults__)

    def _namespace(self, owner: type | types.ModuleType) -> Iterator[tuple[str, Any]]:
        names = {name for name in vars(owner) if not name.startswith("__") or name == "__call__"}
        if isinstance(owner, type):
            yield owner.__name__, owner.__bases__
        else:
            names &= self._named
        yield from self._variables(vars(owner), functools.partial(setattr, owner), names)

    def _variables(
        self, table: Mapping[str, Any], put: Callable[[str, Any], Any], names: Collection[str]
    ) -> Iterator[tuple[str, Any]]:
        for name in sorted(name for name in names if name in table):
            get = functools.partial(table.get, name, _UNSET)
            yield name, self._variable(name, get, functools.partial(put, name), used=name in self._named)

    def _variable(self, name: str, get: Callable[[], Any], put: Callable[[Any], Any], *, used: bool) -> Any:
        if used and _is_stream(value := get()):
            # Nothing takes an item back, so the variable gets one of two readers of the same items.
            ahead, kept = itertools.tee(value)
            put(ahead)
            self._places.append(_Place(lambda: Change(name), lambda: put(itertools.tee(kept)[1])))
            return None
        value = get()
        self._places.append(_Place(lambda: None if _same(get(), value) else Change(name), lambda: put(value)))
        return value

    def _table(self, name: str, table: MutableMapping[str, Any]) -> list[tuple[str, Any]]:
        self._places.append(_container(name, table))
        self._tables.append(table)
        return [(f"{name}.{key}", value) for key, value in table.items()]

    def _module(self, name: str, module: nn.Module, root: nn.Module) -> list[tuple[str, Any]]:
        """A network beside the model, such as a teacher."""
        if module is not root and id(module) in self._seen:
            return []
        self._seen.add(id(module))
        start, parts = len(self._places), self._table(name, vars(module))
        self._places += [_container(name, value) for _, value in parts if isinstance(value, dict)]
        if _package(type(module)) == "transformers":
            self._places[start:] = [_as_cache(place) for place in self._places[start:]]
        others = [(key, value) for key, value in parts if not isinstance(value, dict)]
        return [*others, (name, type(module)), (name, tuple(module.buffers(recurse=False)))]

    def _is_own(self, value: Any) -> bool:
        return _package(value) in self._own or not _is_library(_package(value))


_NEVER_OWN = {"torch", "transformers", "truefit"}


def _package(value: Any) -> str:
    if isinstance(value, types.FunctionType):  # a wrapper takes the `__module__` of what it wraps
        return str(value.__globals__.get("__name__")).partition(".")[0]
    name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


@functools.cache
def _is_library(package: str) -> bool:
    module = sys.modules.get(package)
    file = str(getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), ""))
    installed = "site-packages" in file or "dist-packages" in file or package in sys.stdlib_module_names
    return package != "__main__" and (installed or package in _NEVER_OWN)


def _is_a_namespace(value: Any) -> bool:
    return type(value).__name__ in ("SimpleNamespace", "Namespace")


def _is_stream(value: Any) -> bool:
    return (
        type(value) not in tree.ATOMS
        and isinstance(value, Iterator)
        and not isinstance(value, io.IOBase)
        and not hasattr(value, "write")
    )


@functools.lru_cache(4096)
def _names(code: types.CodeType) -> frozenset[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(code.co_names).union(*inner)


@functools.lru_cache(4096)
def _names_read(code: types.CodeType) -> frozenset[str]:
    """Those that it loads for more than to append to them, or to hand them on."""
    inner = (_names_read(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(
        load.argval
        for load, use in itertools.pairwise(dis.get_instructions(code))
        if load.opname in ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_ATTR")
        and not (use.opname == "RETURN_VALUE" or use.argval in ("append", "add", "extend"))
    ).union(*inner)


def _contents(cell: types.CellType) -> Any:
    return _UNSET if cell == types.CellType() else cell.cell_contents


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in tree.ATOMS and a == b)


def _as_cache(place: _Place) -> _Place:
    return _Place(lambda: (change := place.change()) and Change(change.name, is_cache=True), place.restore)


def _container(name: str, value: Any) -> _Place:
    is_mapping, length = isinstance(value, Mapping), len(value)
    saved = None if length > _MOST_ITEMS else list(value.items() if is_mapping else value)

    def change() -> Change | None:
        if saved is None:
            return None if len(value) == length else Change(name, is_log=isinstance(value, list | deque | set))
        if is_mapping:
            keys = [key for key, old in saved if not _same(value.get(key, _UNSET), old)]
            if not keys and len(value) == length:
                return None
            key = keys[0] if keys else next(reversed(value))
            return Change(f"{name}.{key}" if isinstance(key, str) and key.isidentifier() else name)
        if isinstance(value, set):
            kept, added = value.issuperset(saved), list(value.difference(saved))
        else:
            kept = len(value) >= length and all(map(_same, value, saved))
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

    return _Place(change, restore)


def _array(name: str, value: Any) -> list[_Place]:
    if isinstance(value, np.ndarray):
        if value.size > _MOST_ELEMENTS or value.dtype == object or not value.flags.writeable:
            return []
        saved = value.copy()
        return [_Place(lambda: _if(value.tobytes() != saved.tobytes(), name), lambda: np.copyto(value, saved))]
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested or value.is_meta:
        return []
    if value.requires_grad or value.numel() > _MOST_ELEMENTS:
        return []
    old = value.clone()

    def differs() -> bool:
        return value.shape != old.shape or bool(((value != old) & ((value == value) | (old == old))).any())

    return [_Place(lambda: _if(differs(), name), lambda: value.data.resize_as_(old).copy_(old))]


def _generator(name: str, generator: Any) -> list[_Place]:
    if isinstance(generator, random.SystemRandom) or generator is torch.default_generator:
        return []
    get: Callable[[], Any]
    put: Callable[[Any], Any]
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        get, put = lambda: bits.state, functools.partial(setattr, bits, "state")
    elif isinstance(generator, random.Random):
        get, put = generator.getstate, generator.setstate
    else:
        get, put = generator.get_state, generator.set_state
    saved = get()
    return [_Place(lambda: _if(_plain(get()) != _plain(saved), name), lambda: put(saved))]


def _plain(state: Any) -> list[Any]:
    return [leaf.tolist() if hasattr(leaf, "tolist") else leaf for leaf in tree.leaves(state)]


def _if(changed: bool, name: str) -> Change | None:
    return Change(name) if changed else None
