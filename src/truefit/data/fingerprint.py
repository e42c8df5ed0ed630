"""The state on which loading a batch may depend, in a form that is quick to compare with what it is later.

`core.reach` finds values to put back, near some objects. This must miss nothing that a fork would hold a stale copy
of, so it goes to any depth, and through classes, helpers and modules. It is walked once, and compared for each batch.
Any sample may read any row, so nothing is compared in part: what is too large to compare whole makes it blind.
"""

import array
import ctypes
import dis
import functools
import gc
import io
import itertools
import logging
import mmap
import operator
import os
import pickle
import random
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truefit.data.digests import FIXED, digest, is_dense
from truefit.data.libraries import is_library, is_library_class

# Each limit keeps its part of a comparison to a few milliseconds.
_MOST_OBJECTS, _MOST_ITEMS, _MOST_BYTES = 2_000, 100_000, 2**23
_MOST_REACHED = 500_000  # with the constants, which are only walked
_ATOMS = frozenset((type(None), bool, int, float, str, bytes))
# With these, code picks a module's attribute, or any module at all, by a name that it works out as it runs.
_ANY_ATTRIBUTE = frozenset(("getattr", "hasattr", "vars", "__dict__", "__getattribute__", "attrgetter", "getmembers"))
_ANY_GLOBAL = frozenset(("eval", "exec", "__import__"))
_ANY_MODULE = frozenset(("import_module", "__globals__", "f_globals"))
# Python's own notes on a class or a module. It adds some late, as when an object is first copied.
_NOTES = frozenset(
    (
        *("__annotations__", "__slotnames__", "__dataclass_fields__", "__orig_bases__", "__parameters__"),
        *("__builtins__", "__loader__", "__spec__", "__warningregistry__"),
    )
)
_SEEDED = (random.seed.__self__, np.random.get_state.__self__, torch.default_generator)  # type: ignore[attr-defined]
_BUFFERS: Any = (bytearray, array.array, ctypes.Array, ctypes.c_int.__mro__[1])
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
# Written in C, with nothing inside that changes what is loaded.
_INERT = (
    np.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
    slice,
    np.ufunc,
    operator.itemgetter,
    operator.attrgetter,
    types.GenericAlias,
    types.UnionType,
    type(threading.Lock()),
    type(threading.RLock()),
)
_INERT_MODULES = ("_abc", "_struct", "datetime", "decimal", "typing")
_WITH_MEMBERS = (functools.partial, property, staticmethod, classmethod, defaultdict)
_CACHE: Any = type(functools.cache(len))
_POINTER = ctypes.sizeof(ctypes.c_void_p)
_CELL_CONTENTS = vars(types.CellType)["cell_contents"]
_HEAP_TYPE = 1 << 9
_ABSENT = object()


class Fingerprint:
    """Of what a data set and a collate function can reach.

    Attributes:
        is_blind: whether they reach something that a fork cannot stand in for, or more than can be compared.
        reached: the objects, constants included.
    """

    def __init__(self, dataset: Any, collate: Any) -> None:
        self.is_blind = False
        self.reached: list[Any] = []
        self._containers: list[Collection[Any]] = []  # live, and compared item by item
        self._lookups: list[Callable[[], Any]] = []  # compared by identity
        self._readings: list[Callable[[], Any]] = [torch.get_default_dtype, os.getcwd]  # compared by value
        self._namespaces: list[tuple[dict[str, Any], set[str]]] = []  # of the user's modules, and the names followed
        self._names = {"__getattr__"}  # of the attributes that the user's functions read
        self._is_library_class: Callable[[type], bool] = functools.cache(is_library_class)
        self._items = self._bytes = 0
        self._walk([dataset, collate, os.environ])
        self._objects, self._values = ([], []) if self.is_blind else (list(self._objects_now()), self._values_now())

    def has_moved(self) -> bool:
        try:
            return self._values_now() != self._values or not all(map(operator.is_, self._objects_now(), self._objects))
        except RuntimeError:  # another thread is changing a container
            return True

    def _objects_now(self) -> Iterator[Any]:
        return itertools.chain(*self._containers, map(operator.call, self._lookups))

    def _values_now(self) -> list[Any]:
        return [*map(len, self._containers), *map(operator.call, self._readings)]

    def _walk(self, roots: list[Any]) -> None:
        waiting, seen = deque(roots), {id(generator): generator for generator in _SEEDED}
        while waiting and not self.is_blind:
            self.reached.append(value := waiting.popleft())
            if type(value) is tuple:  # a long list of (path, label) costs no more to compare than one of paths
                waiting.extend(value[:_MOST_REACHED])
            elif type(value) not in _ATOMS and id(value) not in seen and not self._is_constant(value):
                seen[id(value)] = value
                waiting.extend(self._enter(value))
            if not waiting:
                waiting.extend(self._module_attributes())
            self.is_blind |= len(seen) > _MOST_OBJECTS or len(self.reached) + len(waiting) > _MOST_REACHED

    def _is_constant(self, value: Any) -> bool:
        """The user's own kind of string or enum may have attributes, and a record is a view of its array."""
        return isinstance(value, FIXED) and not isinstance(value, np.void) and self._is_library_class(type(value))

    def _module_attributes(self) -> Iterator[Any]:
        """Only those that some function names, where the code shows the names."""
        for namespace, done in self._namespaces:
            names = namespace.keys() - _NOTES if self._names & _ANY_ATTRIBUTE else namespace.keys() & self._names
            yield from self._named(namespace, names - done)
            done |= names

    def _enter(self, value: Any) -> Iterator[Any]:
        """Notes how the value can change, and yields what it leads to."""
        if isinstance(value, Tensor):
            self._tensor(value)
            yield from self._attributes(value)
        elif isinstance(value, np.ndarray):
            yield from self._array(value)
        elif isinstance(value, _BUFFERS):
            self._contents(value, memoryview(value).nbytes)
            yield from self._attributes(value)
        elif isinstance(value, torch.Generator):
            self._readings.append(lambda: digest(value.get_state()))
        elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState | np.random.BitGenerator):
            if not isinstance(value, random.SystemRandom):
                self._readings.append(functools.partial(pickle.dumps, value))
            yield from self._attributes(value)
        elif isinstance(value, types.ModuleType):
            if not is_library(value.__name__) or sys.modules.get(value.__name__) is not value:
                self._namespace(vars(value))
        elif isinstance(value, type):
            yield from self._class(value)
        elif isinstance(value, types.FunctionType):
            yield from self._function(value)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
            yield from (value.__self__, getattr(value, "__func__", None))
        elif isinstance(value, Iterator):  # such as an open file: its place cannot be read, nor shared with a fork
            self.is_blind |= not (isinstance(value, io.IOBase) and value.closed)
        elif not isinstance(value, logging.Logger):
            yield from self._object(value)

    def _object(self, value: Any) -> Iterator[Any]:
        if isinstance(value, _CONTAINERS):
            yield from self._container(value)
        elif isinstance(value, weakref.ref):
            yield value()
        elif type(value) is _CACHE:  # one that fills or is cleared has other counts
            self._readings.append(lambda: value.cache_info()[1:])
            yield from gc.get_referents(value)  # what it has cached may be changed in place
        elif _is_opaque(value):
            self.is_blind = True
        yield from self._attributes(value)

    def _attributes(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        yield kind
        if not kind.__flags__ & _HEAP_TYPE and not kind.__dictoffset__ and not issubclass(kind, _WITH_MEMBERS):
            return
        self._lookups.append(functools.partial(type, value))
        with suppress(AttributeError):
            own = (lookup := functools.partial(object.__getattribute__, value, "__dict__"))()  # with no `__getattr__`
            self._lookups.append(lookup)
            yield from self._container(own)
        for member in _members(kind):  # `__slots__`, and the parts of a partial or a property
            self._lookups.append(lookup := functools.partial(_member, member, value))
            yield lookup()

    def _container(self, value: Any) -> Iterator[Any]:
        parts: list[Any] = [dict.keys(value), dict.values(value)] if isinstance(value, dict) else [value]
        if isinstance(value, OrderedDict):  # it keeps an order of its own
            parts.append(OrderedDict.keys(value))
        if not isinstance(value, tuple | frozenset):
            self._containers += parts
            self._items += sum(map(len, parts))
            self.is_blind |= self._items > _MOST_ITEMS
        return itertools.islice(itertools.chain(*parts), 0 if self.is_blind else _MOST_REACHED)

    def _tensor(self, tensor: Tensor) -> None:
        if tensor.requires_grad or not is_dense(tensor):  # weights change with each update, and a fork has no GPU
            self.is_blind = True
        else:  # its version would miss a write through `.data` or NumPy
            self._contents(tensor, tensor.nbytes)

    def _array(self, value: np.ndarray) -> Iterator[Any]:
        if _is_read_only(value):  # reading a file is the wait that is to be hidden
            self._readings.append(lambda: (value.shape, value.strides, value.dtype))
        else:
            self._contents(value, value.nbytes)
        if value.dtype.hasobject and not self.is_blind:
            yield from value.ravel().tolist()
        if type(value) is not np.memmap:
            yield from self._attributes(value)

    def _contents(self, value: Any, size: int) -> None:
        self._readings.append(functools.partial(digest, value))
        self._bytes += size
        self.is_blind |= self._bytes > _MOST_BYTES

    def _class(self, kind: type) -> Iterator[Any]:
        if not self._is_library_class(kind):
            own = vars(kind)
            self._readings.append(lambda: own.keys() - _NOTES)
            yield from self._named(own, own.keys() - _NOTES)
            yield from (*kind.__bases__, type(kind))

    def _function(self, function: types.FunctionType) -> Iterator[Any]:
        for cell in function.__closure__ or ():
            self._lookups.append(lookup := functools.partial(_member, _CELL_CONTENTS, cell))
            yield lookup()
        if not is_library(function.__globals__.get("__name__")):
            for part in ("__code__", "__defaults__", "__kwdefaults__"):
                self._lookups.append(functools.partial(getattr, function, part))
            yield from (function.__defaults__, function.__kwdefaults__, vars(function))
            for code in _codes(function.__code__):
                yield from self._code(code, function.__globals__)

    def _code(self, code: types.CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
        steps, names = list(dis.get_instructions(code)), set(code.co_names)
        reads = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        self._names |= names
        self.is_blind |= bool(reads & _ANY_GLOBAL or names & _ANY_MODULE or {"sys", "modules"} <= names)
        if "globals" in reads:
            self._namespace(namespace)
            reads |= namespace.keys() - _NOTES
        yield from self._named(namespace, reads)
        for name in (step.argval for step in steps if step.opname == "IMPORT_NAME"):
            yield from self._named(sys.modules, _importable(name, namespace.get("__package__") or ""))

    def _namespace(self, namespace: dict[str, Any]) -> None:
        self._namespaces.append((namespace, set()))
        self._readings.append(lambda: namespace.keys() - _NOTES)

    def _named(self, holder: Any, names: Collection[str]) -> list[Any]:
        self._lookups += [functools.partial(holder.get, name, _ABSENT) for name in names]
        return [holder.get(name) for name in names]


def fingerprint_of(dataset: Any, collate: Any) -> Fingerprint | None:
    """None if their state cannot be followed."""
    try:
        state = Fingerprint(dataset, collate)
    except Exception:  # an object that does not let itself be looked into
        return None
    return None if state.is_blind else state


def _importable(name: str, package: str) -> set[str]:
    """The modules that an import of this name may bind, from any level of the package."""
    parts = package.split(".")
    relative = {".".join([*parts[: count + 1], name]).strip(".") for count in range(len(parts))}
    return {name, name.partition(".")[0], *relative}


def _is_read_only(value: Any) -> bool:
    """An array's own flag does not settle that, since another view of its memory may be writable."""
    while isinstance(value, np.ndarray):
        value = value.base
    return isinstance(value, bytes | mmap.mmap) and memoryview(value).readonly


def _is_opaque(value: Any) -> bool:
    """Whether it holds more than Python can see, as a data frame or a connection does. Code is taken as constant."""
    kind = type(value)
    if isinstance(value, np.void):
        return True
    known = isinstance(value, (*FIXED, *_INERT, *_WITH_MEMBERS)) or kind.__module__ in _INERT_MODULES
    if known or hasattr(kind, "__get__"):
        return False
    fields = len(_members(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ > object.__basicsize__ + fields * _POINTER


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _members(kind: type) -> list[Any]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    bases += [base for base in _WITH_MEMBERS if issubclass(kind, base)]
    found = [member for base in bases for member in vars(base).values()]
    return [m for m in found if isinstance(m, types.MemberDescriptorType) and m.__name__ != "__vectorcalloffset__"]


def _member(member: Any, value: Any) -> Any:
    try:
        return member.__get__(value)
    except (AttributeError, ValueError):  # a slot or a closure's variable has no value
        return _ABSENT
