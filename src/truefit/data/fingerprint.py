"""The state on which loading a batch may depend, in a form that is quick to compare with what it is later.

`core.reach` finds values to put back, near some objects. This must miss nothing that a fork would hold a stale copy
of, so it goes to any depth, and through classes, helpers and modules. It is walked once, and compared for each batch.
"""

import array
import ctypes
import dis
import functools
import io
import itertools
import operator
import os
import pickle
import random
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from truefit.core.torch_private import version
from truefit.data.digests import FIXED, digest, is_dense
from truefit.data.slicing import unwrapped

_MOST_OBJECTS = 20_000
_ALL_ENTERED, _SOME_ENTERED = 256, 8  # the items of a container
_MOST_ITEMS, _MOST_ITEMS_IN_ALL = 20_000, 100_000  # that are compared for each batch
_MOST_BYTES, _MOST_BYTES_IN_ALL = 2**20, 2**22
_SOME_ELEMENTS = 1024  # of an array that is larger
_MOST_ROW_BYTES = 2**23
# Their objects are looked into, but not their classes and globals, which hold caches and counters.
_LIBRARIES = sys.stdlib_module_names | {
    *("truefit", "torch", "torchvision", "torchaudio", "torch_geometric", "numpy", "scipy", "pandas", "pyarrow"),
    *("PIL", "cv2", "albumentations", "transformers", "tokenizers", "datasets", "lightning", "pytorch_lightning"),
}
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
    type(threading.Lock()),
    type(threading.RLock()),
)
_INERT_MODULES = ("_abc", "_struct", "datetime", "decimal", "typing")
_CACHE: Any = type(functools.cache(len))
_POINTER = ctypes.sizeof(ctypes.c_void_p)
_ABSENT = object()


class Fingerprint:
    """Of what a data set and a collate function can reach.

    Attributes:
        is_blind: whether they reach something that a fork cannot stand in for, or more than can be compared.
    """

    def __init__(self, dataset: Any, collate: Any) -> None:
        self.is_blind = False
        self._dataset, self._samples = dataset, len(unwrapped(dataset)[0])
        self._containers: list[Collection[Any]] = []  # live, and compared item by item
        self._lookups: list[Callable[[], Any]] = []  # compared by identity
        self._readings: list[Callable[[], Any]] = [torch.get_default_dtype, os.getcwd]  # compared by value
        self._tables: list[Any] = []  # too large to compare, with a row for each sample
        self._modules: list[tuple[types.ModuleType, set[str]]] = []
        self._names: set[str] = set()  # of the attributes that the user's functions read
        self._items = self._bytes = 0
        self._walk([dataset, collate, os.environ])
        self._objects, self._values = list(self._objects_now()), self._values_now()

    def has_moved(self) -> bool:
        try:
            return self._values_now() != self._values or not all(map(operator.is_, self._objects_now(), self._objects))
        except (RuntimeError, ValueError):  # another thread is changing a container, or a closure has lost a variable
            return True

    def of_rows(self, indices: list[Any]) -> Any:
        """The indices as the data set inside any Subsets counts them, and what the large tables hold there."""
        try:
            rows = list(unwrapped(self._dataset, indices)[1])
        except (IndexError, TypeError):
            rows = []
        return digest(indices), digest(rows), [_rows_of(table, rows) for table in self._tables]

    def _objects_now(self) -> Iterator[Any]:
        return itertools.chain(*self._containers, map(operator.call, self._lookups))

    def _values_now(self) -> list[Any]:
        return [*map(len, self._containers), *map(operator.call, self._readings)]

    def _walk(self, roots: list[Any]) -> None:
        waiting, seen = deque(roots), {id(generator): generator for generator in _SEEDED}
        subset = self._dataset
        while type(subset) is Subset:  # `of_rows` follows its indices, however many they are
            seen[id(subset.indices)], subset = subset.indices, subset.dataset
        while waiting and not self.is_blind:
            value = waiting.popleft()
            if id(value) not in seen and not isinstance(value, FIXED):
                seen[id(value)] = value
                waiting.extend(self._enter(value))
                self.is_blind |= len(seen) > _MOST_OBJECTS
            if not waiting:  # of a module, only what some function names
                for module, done in self._modules:
                    waiting.extend(self._named(vars(module), (self._names - done) & vars(module).keys()))
                    done |= self._names

    def _enter(self, value: Any) -> Iterator[Any]:
        """Notes how the value can change, and yields what it leads to."""
        if isinstance(value, Tensor):
            self._tensor(value)
        elif isinstance(value, np.ndarray):
            self._array(value)
            yield from self._entered(value.ravel(), is_table=self._is_table(value)) if value.dtype == object else ()
        elif isinstance(value, _BUFFERS):
            self._readings.append(lambda: digest(bytes(value)))
            self.is_blind |= memoryview(value).nbytes > _MOST_BYTES
        elif isinstance(value, torch.Generator):
            self._readings.append(lambda: digest(value.get_state()))
        elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState | np.random.BitGenerator):
            if not isinstance(value, random.SystemRandom):
                self._readings.append(functools.partial(pickle.dumps, value))
        elif isinstance(value, types.ModuleType):
            if not _is_library(value.__name__):
                self._modules.append((value, set()))
        elif isinstance(value, type):
            yield from self._class(value)
        elif isinstance(value, types.FunctionType):
            yield from self._function(value)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
            yield from (value.__self__, getattr(value, "__func__", None))
        elif isinstance(value, Iterator):  # such as an open file: its place cannot be read, nor shared with a fork
            self.is_blind |= not (isinstance(value, io.IOBase) and value.closed)
        elif not type(value).__module__.startswith("logging"):
            yield from self._object(value)

    def _object(self, value: Any) -> Iterator[Any]:
        if isinstance(value, _CONTAINERS):
            yield from self._container(value)
        elif isinstance(value, weakref.ref):
            yield value()
        elif type(value) is _CACHE:  # one that fills or is cleared has other counts
            self._readings.append(lambda: value.cache_info()[1:])
        elif _is_opaque(value):
            self.is_blind = True
        kind = type(value)
        yield kind
        with suppress(AttributeError):
            own = object.__getattribute__(value, "__dict__")  # with no `__getattr__` of the user's
            self._containers += [own.keys(), own.values()]
            yield from own.values()
        for member in _members(kind):  # `__slots__`, and the parts of a partial or a property
            self._lookups.append(lookup := functools.partial(_member, member, value))
            yield lookup()

    def _container(self, value: Any) -> Iterator[Any]:
        items = dict.values(value) if isinstance(value, dict) else value
        is_table = len(items) > _ALL_ENTERED and type(value) in (dict, list, tuple) and self._is_table(value)
        if not isinstance(value, tuple | frozenset):
            if len(items) <= _ALL_ENTERED or (len(items) <= _MOST_ITEMS and self._items < _MOST_ITEMS_IN_ALL):
                self._containers += [dict.keys(value), items] if isinstance(value, dict) else [items]
                self._items += len(items)
            else:
                self._readings.append(items.__len__)
                self.is_blind |= not is_table
        if is_table:
            self._tables.append(value)
        yield from self._entered(items, is_table=is_table)

    def _entered(self, items: Any, *, is_table: bool) -> Iterator[Any]:
        """A table's rows are compared as they are read, and some of them show what its items lead to."""
        if is_table and len(items) > _ALL_ENTERED:
            yield from itertools.islice(items, 0, None, len(items) // _SOME_ENTERED)
        elif not self.is_blind:
            yield from itertools.islice(itertools.filterfalse(_is_constant, items), _MOST_OBJECTS + 1)

    def _is_table(self, value: Any) -> bool:
        """Whether it has a row for each sample."""
        if isinstance(value, Tensor | np.ndarray):
            return value.shape[:1] == (self._samples,) and value.nbytes <= _MOST_ROW_BYTES * self._samples
        return len(value) == self._samples and (type(value) is not dict or {0, len(value) - 1} <= value.keys())

    def _tensor(self, tensor: Tensor) -> None:
        if tensor.requires_grad or not tensor.is_cpu:  # weights change with each update, and a fork has no GPU
            self.is_blind = True
            return
        self._readings.append(functools.partial(version, tensor))
        if is_dense(tensor):  # a write through `.data` or NumPy leaves the version as it was
            self._array(tensor)

    def _array(self, value: Any) -> None:
        if value.nbytes <= _MOST_BYTES and self._bytes < _MOST_BYTES_IN_ALL:
            self._readings.append(functools.partial(digest, value))
            self._bytes += value.nbytes
            if isinstance(value, np.ndarray) and value.dtype == object and self._is_table(value):
                self._tables.append(value)
        elif value.nbytes and not isinstance(value, np.memmap):  # reading a file is the wait that is to be hidden
            self._readings.append(functools.partial(_some_elements, value))
            if self._is_table(value):
                self._tables.append(value)
            else:
                self.is_blind |= isinstance(value, Tensor) or value.flags.writeable

    def _class(self, kind: type) -> Iterator[Any]:
        if not _is_library(kind.__module__):
            own = vars(kind)
            # Python adds special names of its own, as when an object is first copied.
            self._readings.append(lambda: [name for name in own if not name.startswith("__")])
            names = [name for name in own if not name.startswith("__") or isinstance(own[name], types.FunctionType)]
            yield from self._named(own, [name for name in names if name != "__init__"])
            yield from kind.__bases__

    def _function(self, function: types.FunctionType) -> Iterator[Any]:
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it has no value yet
                yield cell.cell_contents
                self._lookups.append(functools.partial(getattr, cell, "cell_contents"))
        if not _is_library(function.__globals__.get("__name__")):
            yield from (function.__defaults__, function.__kwdefaults__, vars(function))
            for code in _codes(function.__code__):
                texts = {text for text in code.co_consts if isinstance(text, str)}  # as in `getattr(module, "name")`
                self._names.update(code.co_names, texts)
                steps = list(dis.get_instructions(code))
                reads = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
                yield from self._named(function.__globals__, reads | texts if "globals" in reads else reads)
                for name in (step.argval for step in steps if step.opname == "IMPORT_NAME"):
                    relative = f"{function.__globals__.get('__package__')}.{name}".rstrip(".")
                    yield from map(sys.modules.get, (name, relative))

    def _named(self, holder: Any, names: Collection[str]) -> list[Any]:
        self._lookups += [functools.partial(holder.get, name, _ABSENT) for name in names]
        return [holder.get(name) for name in names]


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES and module != "__main__"


def _is_constant(value: Any) -> bool:
    return isinstance(value, FIXED) or (type(value) is tuple and all(map(_is_constant, value)))


def _is_opaque(value: Any) -> bool:
    """Whether it holds more than Python can see, as a data frame or a connection does. Code is taken as constant."""
    kind = type(value)
    if callable(value) or hasattr(kind, "__get__") or isinstance(value, _INERT) or kind.__module__ in _INERT_MODULES:
        return False
    fields = len(_members(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ > object.__basicsize__ + fields * _POINTER


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _members(kind: type) -> list[Any]:
    if kind in (dict, list, tuple):
        return []
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    bases += [base for base in (functools.partial, property, staticmethod, classmethod) if issubclass(kind, base)]
    found = [member for base in bases for member in vars(base).values()]
    return [m for m in found if isinstance(m, types.MemberDescriptorType) and m.__name__ != "__vectorcalloffset__"]


def _member(member: Any, value: Any) -> Any:
    try:
        return member.__get__(value)
    except AttributeError:
        return _ABSENT


def _some_elements(value: Any) -> Any:
    """Enough to notice a change to the whole array."""
    count = value.numel() if isinstance(value, Tensor) else value.size
    places = np.arange(0, count, count // _SOME_ELEMENTS | 1)
    return value.shape, digest(
        value.take(torch.from_numpy(places)) if isinstance(value, Tensor) else value.flat[places]
    )


def _rows_of(table: Any, rows: list[Any]) -> Any:
    try:
        dense = isinstance(table, Tensor | np.ndarray) and table.dtype != object
        return digest(table[rows]) if dense else [digest(table[row]) for row in rows]
    except (LookupError, TypeError, ValueError):  # it has other keys than the samples do
        return None
