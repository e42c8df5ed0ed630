"""The Python state that code reaches through its closure, globals or `self`, and putting it back."""

import dis
import functools
import io
import itertools
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from truefit.core import places, tree
from truefit.core.places import UNSET, Change, Place
from truefit.core.torch_private import own_tables

_DEPTH = 8
_MOST_ENTERED = 1024  # items of a container
_MOST_ITEMS = {False: 1024, True: 2**18}  # that are copied, in a usual and in a thorough look
_ELEMENTS_FOR_AN_ITEM = 16
_NEVER_OWN = {"torch", "transformers", "truefit"}


class HostedStep:
    """A step that runs the code of another library's trainer, at whose objects the walk would stop.

    Attributes:
        holders: objects whose attributes the step may change, each with the names of those to leave alone.
        functions: the user's own, where no holder leads to them.
        evaluates: whether it makes no backward pass.
    """

    holders: Sequence[tuple[Any, Collection[str]]] = ()
    functions: Sequence[Any] = ()
    evaluates = False


class _Without(MutableMapping[str, Any]):
    """A live view of a table, but for some of its keys."""

    def __init__(self, table: dict[str, Any], hidden: Collection[str]) -> None:
        self._table, self._hidden = table, hidden

    def __iter__(self) -> Iterator[str]:
        return iter([key for key in self._table if key not in self._hidden])

    def __reversed__(self) -> Iterator[str]:
        return reversed(list(self))

    def __len__(self) -> int:
        return sum(key not in self._hidden for key in self._table)

    def __getitem__(self, key: str) -> Any:
        return self._table[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._table[key] = value

    def __delitem__(self, key: str) -> None:
        del self._table[key]


class Outside:
    """That state as it is now. The walk goes through the user's code and objects, and stops at those of libraries.

    Attributes:
        tensors: those that it has met, with their names.
    """

    def __init__(
        self, roots: list[tuple[str, Any]], skipped: Collection[nn.Module], *, data: Any = None, thorough: bool = False
    ) -> None:
        """`roots` have names. `skipped` are kept by the caller. `data` is entered whoever has defined its classes."""
        self._most = _MOST_ITEMS[thorough]
        self.tensors: list[tuple[str, Tensor]] = []
        self._items: list[tuple[str, Any]] = []
        self._places: list[Place] = []
        self._tables: list[MutableMapping[str, Any]] = []
        self._seen, self._named, self._read = set(map(id, skipped)), set[str](), set[str]()
        # The user's own package may be installed like any library.
        self._own = {package_of(root) for _, root in roots if isinstance(root, types.FunctionType)} - _NEVER_OWN
        self._walk([("an argument", data)], anywhere=True)
        self._walk(roots, anywhere=False)
        # An iterator that none of this code names, such as a trainer's own, is left alone.
        for table in [*self._tables, *map(vars, skipped)]:
            streams = [key for key in self._named & table.keys() if _is_stream(table[key])]
            list(self._variables(table, table.__setitem__, streams))
        for name, holder in self._items:
            for key in holder if isinstance(holder, dict) else range(len(holder)):
                if _is_stream(holder[key]) and name.rpartition(".")[2] in self._read:
                    get, put = functools.partial(holder.__getitem__, key), functools.partial(holder.__setitem__, key)
                    self._variable(name, get, put, used=True)

    def changes(self) -> list[Change]:
        return [change for place in self._places if (change := self._change_of(place))]

    def restore(self, *, logs: bool = True) -> None:
        for place in self._places:
            if (change := self._change_of(place)) and (logs or not change.is_log):
                place.restore()

    def _change_of(self, place: Place) -> Change | None:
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
            self._places += [] if anywhere else places.array(name, value, self._most * _ELEMENTS_FOR_AN_ITEM)
            self.tensors += [(name, value)] if isinstance(value, Tensor) else []
        elif isinstance(value, torch.Generator | np.random.Generator | np.random.RandomState | random.Random):
            self._places += places.random_state(name, value)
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
            self._places += [] if isinstance(value, tuple) else [places.container(name, value, self._most)]
            if len(value) > _MOST_ENTERED:
                return ()
            self._items += [(name, value)] * isinstance(value, list | dict)
            items = value.values() if isinstance(value, Mapping) else value
            return [(name, item) for item in items]
        elif isinstance(value, nn.Module):
            return [part for module in value.modules() for part in self._module(name, module, value)]
        elif isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
            return self._optimizer(name, value) if "step" in self._named else ()
        elif isinstance(value, HostedStep):
            return self._hosted(value)
        elif anywhere or self._is_own(type(value)) or _is_a_namespace(value):
            return [*self._table(name, getattr(value, "__dict__", {})), *self._slots(name, value), (name, type(value))]
        return ()

    def _hosted(self, step: HostedStep) -> list[tuple[str, Any]]:
        parts = [("step", function) for function in step.functions]
        for holder, hidden in step.holders:
            self._seen.add(id(holder))
            name, kind, table = type(holder).__name__, type(holder), holder if type(holder) is dict else vars(holder)
            parts += [*self._table(name, _Without(table, hidden)), (name, kind)]
        return parts

    def _optimizer(self, name: str, optimizer: Any) -> list[tuple[str, Any]]:
        """One that the code may step itself, or its scheduler."""
        for group in getattr(optimizer, "param_groups", ()):
            self._places += [places.gradient(name, parameter) for parameter in group["params"]]
        return self._table(name, vars(optimizer))

    def _slots(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        for key in getattr(type(value), "__slots__", ()) if self._is_own(type(value)) else ():
            get, put = functools.partial(getattr, value, key, UNSET), functools.partial(setattr, value, key)
            yield f"{name}.{key}", self._variable(f"{name}.{key}", get, put, used=False)

    def _function(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        self._named |= (names := names_in(function.__code__))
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
            get = functools.partial(table.get, name, UNSET)
            yield name, self._variable(name, get, functools.partial(put, name), used=name in self._named)

    def _variable(self, name: str, get: Callable[[], Any], put: Callable[[Any], Any], *, used: bool) -> Any:
        if used and _is_stream(value := get()):
            # Nothing takes an item back, so the variable gets one of two readers of the same items.
            ahead, kept = itertools.tee(value)
            put(ahead)
            self._places.append(Place(lambda: Change(name), lambda: put(itertools.tee(kept)[1])))
            return None
        value = get()
        self._places.append(Place(lambda: None if places.same(get(), value) else Change(name), lambda: put(value)))
        return value

    def _table(self, name: str, table: MutableMapping[str, Any]) -> list[tuple[str, Any]]:
        self._places.append(places.container(name, table, _MOST_ITEMS[True]))
        self._tables.append(table)
        return [(f"{name}.{key}", value) for key, value in table.items()]

    def _module(self, name: str, module: nn.Module, root: nn.Module) -> list[tuple[str, Any]]:
        """A network beside the model, such as a teacher."""
        if module is not root and id(module) in self._seen:
            return []
        self._seen.add(id(module))
        start, parts = len(self._places), self._table(name, vars(module))
        tables = own_tables(module)
        self._places += [places.container(name, table, self._most) for table in tables]
        if package_of(type(module)) == "transformers":
            self._places[start:] = [places.as_cache(place) for place in self._places[start:]]
        others = [(key, value) for key, value in parts if not any(value is table for table in tables)]
        return [*others, (name, type(module)), (name, (*module.buffers(False), *module.parameters(False)))]

    def _is_own(self, value: Any) -> bool:
        return package_of(value) in self._own or not is_library(package_of(value))


def acts(hook: Any) -> bool:
    """Whether a hook may change what is computed: it returns something, sets an attribute or works in place."""
    if not isinstance(function := getattr(hook, "__func__", hook), types.FunctionType):
        return True
    return _acts(function.__code__)


@functools.lru_cache(1024)
def _acts(code: types.CodeType) -> bool:
    if any(name.endswith("_") and not name.endswith("__") for name in code.co_names):
        return True
    return any(
        step.opname == "STORE_ATTR"
        or (step.opname == "RETURN_CONST" and step.argval is not None)
        or (step.opname == "RETURN_VALUE" and (before.opname, before.argval) != ("LOAD_CONST", None))
        for before, step in itertools.pairwise(dis.get_instructions(code))
    )


def package_of(value: Any) -> str:
    if isinstance(value, types.FunctionType):  # a wrapper takes the `__module__` of what it wraps
        return str(value.__globals__.get("__name__")).partition(".")[0]
    name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


@functools.cache
def is_library(package: str) -> bool:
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
def names_in(code: types.CodeType) -> frozenset[str]:
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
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
    return UNSET if cell == types.CellType() else cell.cell_contents
