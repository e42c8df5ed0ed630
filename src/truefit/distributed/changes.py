"""What code that runs on one rank has changed of a Task, so that the other ranks can take it over."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truefit.core import torch_private
from truefit.core.absent import is_absent
from truefit.core.errors import ConfigError
from truefit.core.reach import Path, Slot, reachable
from truefit.core.state import Attributes, Buffers, modules_of
from truefit.core.torch_private import own_buffers
from truefit.distributed import serialization
from truefit.task import Task

_SMALL = 4096  # elements of a tensor whose values are followed


@dataclass
class Changes:
    """Modules and parameters are known by their positions."""

    attributes: list[tuple[int, str, Any]]
    buffers: list[tuple[int, str, Tensor | None]]
    trained: dict[int, bool]
    weights: dict[int, Tensor]
    values: dict[Path, Any]

    def apply(self, task: Task) -> None:
        modules, parameters = modules_of(task), _parameters(task)
        slots = _slots(task) if self.values else {}
        for path, value in self.values.items():
            if path in slots:
                _assign(slots[path], value)
        for position, name, value in self.attributes:
            vars(modules[position])[name] = value
        for position, name, buffer in self.buffers:
            own_buffers(modules[position])[name] = buffer
        for position, flag in self.trained.items():
            parameters[position].requires_grad = flag
        for position, values in self.weights.items():
            parameters[position].data.copy_(values.detach())


class ChangeTracker:
    """Make it before `who` runs. `way_out` goes into the errors for what cannot be followed."""

    def __init__(self, task: Task, who: str, way_out: str) -> None:
        self._task, self._who, self._way_out = task, who, way_out
        self._modules, self._parameters = modules_of(task), _parameters(task)
        self._attributes, self._buffers = Attributes(self._modules), Buffers(self._modules)
        self._modes = [module.training for module in self._modules]
        self._trained = [parameter.requires_grad for parameter in self._parameters]
        self._weights, self._partial = self._fingerprints(), any(map(is_absent, self._parameters))
        self._slots = _slots(task)
        self._values = {path: _summary(slot.get()) for path, slot in self._slots.items()}

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """A copy of this rank's weights would be NaN for the rest."""

        def refuse(*_: Any) -> None:
            raise self._error("takes the model's state_dict, and this rank holds only some of the weights")

        with ExitStack() as stack:
            if self._partial:
                stack.enter_context(self._task.model.register_state_dict_pre_hook(refuse))
            yield

    def changes(self) -> Changes:
        modules, parameters = self._modules, self._parameters
        if list(map(id, (*modules_of(self._task), *_parameters(self._task)))) != list(map(id, (*modules, *parameters))):
            raise self._error("replaces modules or parameters on one rank")
        now = self._fingerprints()
        weights = {n: parameters[n].data for n, before in enumerate(self._weights) if before != now[n]}
        if weights and self._partial:
            raise self._error("changes weights, and this rank holds only some")
        positions = {module: position for position, module in enumerate(modules)}
        attributes = [(positions[module], name, value) for module, name, value in self._attributes.changed()]
        attributes += [(n, "training", m.training) for n, m in enumerate(modules) if m.training != self._modes[n]]
        return Changes(
            attributes,
            [(positions[module], name, own_buffers(module).get(name)) for module, name in self._buffers.changes()],
            {n: p.requires_grad for n, p in enumerate(parameters) if p.requires_grad != self._trained[n]},
            weights,
            dict(self._changed_values()),
        )

    def _changed_values(self) -> Iterator[tuple[Path, Any]]:
        for path, slot in self._slots.items():
            try:
                value = slot.get()
            except (LookupError, ValueError):  # it has gone, which its holder's summary shows
                continue
            if _summary(value) != self._values[path] and not _is_of_this_rank(value):
                try:
                    serialization.Packed(value)
                except Exception as error:
                    raise self._error(f"sets {path[-1]!r}, which the Task uses, on one rank ({error})") from None
                yield path, value

    def _fingerprints(self) -> list[tuple[int, str]]:
        """A change through `.data` shows only in the values."""
        with torch.no_grad():
            return [(torch_private.version(p), "" if is_absent(p) else repr(p.sum().item())) for p in self._parameters]

    def _error(self, what: str) -> ConfigError:
        return ConfigError(f"{self._who} {what}. {self._way_out}")


def _slots(task: Task) -> dict[Path, Slot]:
    """Not those of the modules themselves, which `Attributes` follows."""
    roots = [task.loss, task.step, task.collate, task.train_data, task.val_data, *modules_of(task)]
    own = {id(vars(module)) for module in modules_of(task)}
    return {
        path: slot for path, slot in reachable(roots).items() if id(slot.holder) not in own or _is_small(slot.get())
    }


def _is_of_this_rank(value: Any) -> bool:
    """Such as the Run, which a callback may keep."""
    return isinstance(value, nn.Module | nn.Parameter | Optimizer) or type(value).__module__.startswith("truefit.")


def _is_small(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and value.numel() <= _SMALL


def _summary(value: Any) -> Any:
    if isinstance(value, Number | str | None):
        return repr(value)
    if isinstance(value, np.ndarray) and value.size <= _SMALL:
        return value.tobytes()
    if _is_small(value):
        return id(value), torch_private.version(value)
    return id(value), len(value) if isinstance(value, list | dict | set) else None


def _assign(slot: Slot, value: Any) -> None:
    """In place where it can be, since other code may hold the same object."""
    own = slot.get()
    if _is_small(own) and _is_small(value) and own.shape == value.shape:
        own.data.copy_(value.detach())
    elif isinstance(own, list) and isinstance(value, list):
        own[:] = value
    elif isinstance(own, dict | set) and type(value) is type(own):
        own.clear()
        own.update(value)
    elif not isinstance(slot.holder, tuple):
        slot.set(value)


def _parameters(task: Task) -> list[Tensor]:
    return list(dict.fromkeys(p for module in modules_of(task) for p in module.parameters(recurse=False)))
