"""What this process has changed in its libraries since it imported them, which a worker's own import would lack."""

import sys
import types
from collections.abc import Iterator, Mapping
from functools import partial, partialmethod, reduce
from operator import attrgetter
from typing import Any, NamedTuple

from truefit.core import tree
from truefit.core.outside import is_library, package_of
from truefit.core.state import modules_of
from truefit.task import Task

_WRAPPED = {staticmethod: "__func__", classmethod: "__func__", types.MethodType: "__func__", property: "fget"}
_WRAPPED |= {partial: "func", partialmethod: "func"}


class Patch(NamedTuple):
    """An attribute of a module or a class, or an entry of the dict that is that attribute.

    Attributes:
        is_of_the_model: whether the model may well run it, so that workers must not go without.
    """

    owner: Any
    name: str
    value: Any
    is_of_the_model: bool
    key: str | int | None = None

    def apply(self) -> None:
        if self.key is not None:
            attrgetter(self.name)(self.owner).update({self.key: self.value})
        elif vars(self.owner).get(self.name) is not self.value:
            setattr(self.owner, self.name, self.value)

    def __str__(self) -> str:
        return f"{self.owner.__name__}.{self.name}"


def patches_for(task: Task) -> list[Patch]:
    """The user's code in any library, the registries of the model's, and settings and functions near its classes.

    There is no unpatched copy to compare with, so most of the latter change nothing.
    """
    classes = {kind for module in modules_of(task) for kind in type(module).__mro__}
    near = {id(sys.modules.get(name)) for name in ("torch.nn.functional", *(kind.__module__ for kind in classes))}
    near.update(map(id, classes))
    packages = {package_of(kind) for kind in classes} - {"torch"}
    found = []
    for owner in _namespaces():
        is_near, is_related = id(owner) in near, package_of(owner) in packages
        for name, value in list(vars(owner).items()):
            is_setting = type(value) in tree.ATOMS and not name.startswith("__")
            if is_users(value) or (is_near and (is_setting or _is_a_function(value))):
                found.append(Patch(owner, name, value, is_near))
            for path, key, entry in _entries(name, value, is_related) if not name.startswith("__") else ():
                if is_users(entry) or (is_related and _is_a_function(entry)):
                    found.append(Patch(owner, path, entry, is_near or is_related, key))
    # transformers notes a class here as it builds a model. Without that, one drops its hidden states and router loss.
    owner, name = sys.modules.get("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY"
    outputs = getattr(owner, name, {})
    return found + [Patch(owner, name, outputs[key], True, key) for key in map(str, classes) if key in outputs]


def is_users(value: Any) -> bool:
    """Whether it is a function of the user's, or wraps one."""
    if type(value) in _WRAPPED:
        return is_users(getattr(value, _WRAPPED[type(value)]))
    if type(value) is not types.FunctionType:
        return False
    is_own = package_of(value) in sys.modules and not is_library(package_of(value))
    return is_own or is_users(vars(value).get("__wrapped__"))


def is_importable(function: types.FunctionType) -> bool:
    home: Any = sys.modules.get(function.__module__)
    return reduce(lambda owner, name: getattr(owner, name, None), function.__qualname__.split("."), home) is function


def _namespaces() -> Iterator[Any]:
    """The modules of installed libraries, and the classes that they define."""
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        is_plain = issubclass(type(module), types.ModuleType) and vars(module).get("__name__") == name
        if is_plain and is_library(package) and package != "truefit" and package not in sys.stdlib_module_names:
            yield module
            kinds = [(key, value) for key, value in list(vars(module).items()) if issubclass(type(value), type)]
            yield from (kind for key, kind in kinds if (kind.__module__, kind.__qualname__) == (name, key))


def _entries(name: str, value: Any, in_any_mapping: bool) -> Iterator[tuple[str, str | int, Any]]:
    """Those of a registry. They are read from its dicts, since a lazy one would import all that it lists."""
    if issubclass(type(value), dict):
        yield from ((name, key, entry) for key, entry in list(dict.items(value)) if type(key) in (str, int))
    elif in_any_mapping and issubclass(type(value), Mapping):
        for attribute, table in getattr(value, "__dict__", {}).items():
            yield from _entries(f"{name}.{attribute}", table, False)


def _is_a_function(value: Any) -> bool:
    """One that can be sent by name, perhaps with some of its arguments."""
    return type(value) in (partial, partialmethod) or (type(value) is types.FunctionType and is_importable(value))
