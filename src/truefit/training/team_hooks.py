"""Callbacks on several ranks. Most run on rank 0 alone, and the other ranks take over what they change."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truefit.core import torch_private
from truefit.core.absent import is_absent
from truefit.core.errors import ConfigError
from truefit.core.state import Attributes, Buffers, modules_of
from truefit.core.torch_private import own_buffers
from truefit.parallel.team import Team
from truefit.training.run import Callback, Run

_WAY_OUT = "Set every_rank = True in its class, so that each rank does that to what it holds."


def for_rank(callbacks: Sequence[Callback], rank: int) -> list[Callback]:
    for callback in callbacks:
        if _defines(callback, "around_validation") and not _on_every_rank(callback):
            raise ConfigError(f"{type(callback).__name__}.around_validation would run on rank 0 alone. {_WAY_OUT}")
    return [callback for callback in callbacks if rank == 0 or _on_every_rank(callback)]


def call_on_team(team: Team, run: Run, callbacks: Sequence[Callback], hook: str) -> None:
    def call() -> tuple[bool, int, list[_Changes]]:
        changes = []
        for callback in filter(lambda callback: _defines(callback, hook), callbacks):
            trusted = _on_every_rank(callback) or type(callback).__module__.startswith("truefit.")
            before = None if trusted else _Before(run)
            getattr(callback, hook)(run)
            if before is not None:
                changes.append(before.changes(f"{type(callback).__name__}.{hook}"))
        return run.stopping, run.peak_memory, changes

    stopping, peaks, changes = zip(*team.each(call), strict=True)
    run.stopping, run.peak_memory = any(stopping), max(peaks)
    for change in changes[0] if team.rank else ():
        change.apply(run)


def settings_of(run: Run) -> list[dict[str, Any]]:
    groups = run.optimizer.param_groups
    return [{key: value for key, value in group.items() if key not in ("params", "param_names")} for group in groups]


@dataclass
class _Changes:
    """Modules and parameters are known by their positions."""

    settings: list[dict[str, Any]] | None
    attributes: list[tuple[int, str, Any]]
    buffers: list[tuple[int, str, Tensor | None]]
    trained: dict[int, bool]
    weights: dict[int, Tensor]

    def apply(self, run: Run) -> None:
        modules, parameters = modules_of(run.task), _parameters(run)
        for group, settings in zip(run.optimizer.param_groups, self.settings or (), strict=False):
            group.update(settings)
        for position, name, value in self.attributes:
            vars(modules[position])[name] = value
        for position, name, buffer in self.buffers:
            own_buffers(modules[position])[name] = buffer
        for position, flag in self.trained.items():
            parameters[position].requires_grad = flag
        for position, values in self.weights.items():
            parameters[position].data.copy_(values.detach())


class _Before:
    def __init__(self, run: Run) -> None:
        self._run, self._modules, self._parameters = run, modules_of(run.task), _parameters(run)
        self._attributes, self._buffers = Attributes(self._modules), Buffers(self._modules)
        self._modes = [module.training for module in self._modules]
        self._trained = [parameter.requires_grad for parameter in self._parameters]
        self._settings, self._structure, self._weights = repr(settings_of(run)), self._outline(), self._fingerprints()

    def changes(self, who: str) -> _Changes:
        run, modules, parameters = self._run, self._modules, self._parameters
        if self._outline() != self._structure:
            raise ConfigError(
                f"{who} changes the model's modules or the optimizer's groups on rank 0 alone. {_WAY_OUT}"
            )
        now = self._fingerprints()
        weights = {n: parameters[n].data for n, before in enumerate(self._weights) if before != now[n]}
        if weights and run.plan.is_spread:
            raise ConfigError(f"{who} changes weights, of which rank 0 holds only some. {_WAY_OUT}")
        positions = {module: position for position, module in enumerate(modules)}
        attributes = [(positions[module], name, value) for module, name, value in self._attributes.changed()]
        attributes += [(n, "training", m.training) for n, m in enumerate(modules) if m.training != self._modes[n]]
        return _Changes(
            None if repr(settings := settings_of(run)) == self._settings else settings,
            attributes,
            [(positions[module], name, own_buffers(module).get(name)) for module, name in self._buffers.changes()],
            {n: p.requires_grad for n, p in enumerate(parameters) if p.requires_grad != self._trained[n]},
            weights,
        )

    def _outline(self) -> Any:
        groups = [len(group["params"]) for group in self._run.optimizer.param_groups]
        return groups, list(map(id, modules_of(self._run.task))), list(map(id, _parameters(self._run)))

    def _fingerprints(self) -> list[tuple[int, str]]:
        """A change through `.data` shows only in the values."""
        with torch.no_grad():
            return [(torch_private.version(p), "" if is_absent(p) else repr(p.sum().item())) for p in self._parameters]


def _parameters(run: Run) -> list[Tensor]:
    return list(dict.fromkeys(p for module in modules_of(run.task) for p in module.parameters(recurse=False)))


def _on_every_rank(callback: Callback) -> bool:
    return getattr(callback, "every_rank", False)


def _defines(callback: Callback, hook: str) -> bool:
    method = getattr(callback, hook, None)
    return method is not None and getattr(method, "__func__", None) is not getattr(Callback, hook)
