"""The classes that a config may name. A name is looked up here and never imported."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

from truefit.adapters.errors import BadArgument, listed

_Class = TypeVar("_Class", bound=type)


@dataclasses.dataclass(frozen=True)
class RegisteredAdapter:
    """A class, and its subclass that takes adapters."""

    base_class: type
    adapter_class: type
    base_class_path: str
    adapter_class_path: str


_targets: dict[str, type] = {}
_adapters: dict[type, RegisteredAdapter] = {}


def register_target(cls: _Class) -> _Class:
    """Lets a config's `_target_` name this adapter or strategy. It serves as a decorator."""
    if path_of(_targets.get(cls.__name__, cls)) != path_of(cls):
        raise BadArgument(f"{cls.__name__!r} already stands for {path_of(_targets[cls.__name__])}. Rename the class.")
    _targets[cls.__name__] = cls
    return cls


def register_adapter(base_class: type, adapter_class: type) -> None:
    """Records that `adapter_class` is the version of `base_class` that takes adapters."""
    if base_class in _adapters:
        raise BadArgument(
            f"{path_of(base_class)} is already registered, with {_adapters[base_class].adapter_class_path}. "
            "Register each base class once."
        )
    if not (isinstance(base_class, type) and isinstance(adapter_class, type) and issubclass(adapter_class, base_class)):
        raise BadArgument(f"{adapter_class!r} is not a subclass of {base_class!r}. Derive it from the base class.")
    _adapters[base_class] = RegisteredAdapter(base_class, adapter_class, path_of(base_class), path_of(adapter_class))


def get_registered_adapter(cls: type | str) -> RegisteredAdapter | None:
    """The record of a base class or of an adapter class, given as itself or by its path."""
    records = _adapters.values()
    found = [record for record in records if cls in (record.base_class, record.base_class_path)]
    found += [record for record in records if cls in (record.adapter_class, record.adapter_class_path)]
    return found[0] if found else None


def path_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def is_config(value: Any) -> bool:
    return isinstance(value, Mapping) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def settings_of(config: Any) -> dict[str, Any]:
    """A config as a new dict."""
    if not is_config(config):
        raise BadArgument(f"A config must be a dict or a dataclass with a _target_, not {type(config).__name__}.")
    if isinstance(config, Mapping):
        return dict(config)
    return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}


def instantiate(config: Any) -> Any:
    settings = settings_of(config)
    target = settings.pop("_target_", None)
    cls = _targets.get(target.rpartition(".")[2]) if isinstance(target, str) else None
    if cls is None:
        raise BadArgument(
            f"_target_ is {target!r}, which is not registered, and truefit imports nothing that a config names. "
            f"Use one of {listed(_targets)}, or pass your class to truefit.adapters.register_target."
        )
    try:
        inspect.signature(cls).bind(**settings)
    except TypeError as error:
        raise BadArgument(f"The config of {cls.__name__} does not fit its arguments: {error}.") from None
    return cls(**settings)
