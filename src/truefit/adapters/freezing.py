"""Freezing the base, its running statistics too, and giving it back as it was."""

from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from truefit.adapters.site import base_modules, site_of

_FLAGS = "_requires_grad_before_adapters"
_OVERRIDE = "_override_for_adapters"
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_NORMS = (*_BATCH_NORMS, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


class _Override:
    """While it is held, one attribute of a module is false during each call, and as the user set it between calls."""

    attribute: str

    def __init__(self, module: Any) -> None:
        self._module, self._before = module, False
        self._hooks: list[RemovableHandle] = []

    def hold(self, on: bool) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks = []
        if on:
            self._hooks.append(self._module.register_forward_pre_hook(self._enter))
            self._hooks.append(self._module.register_forward_hook(self._leave, always_call=True))

    def applies(self) -> bool:
        return True

    def _enter(self, module: nn.Module, *_: Any) -> None:
        self._before = getattr(module, self.attribute)
        setattr(module, self.attribute, self._before and not self.applies())

    def _leave(self, module: nn.Module, *_: Any) -> None:
        setattr(module, self.attribute, self._before)


class _StillStatistics(_Override):
    attribute = "training"

    def __init__(self, norm: Any) -> None:
        super().__init__(norm)
        self._tracked = norm.track_running_stats

    def hold(self, on: bool) -> None:
        super().hold(on)
        if isinstance(self._module, _BATCH_NORMS):  # this holds for a direct call of `forward` too
            self._module.track_running_stats = self._tracked and not on


class _NoNestedGradients(_Override):
    """An encoder whose own weights are frozen packs its input into a nested tensor, which cannot carry gradients."""

    attribute = "use_nested_tensor"

    def applies(self) -> bool:
        return torch.is_grad_enabled()


def freeze(model: nn.Module, *, batch_norms_only: bool = False) -> None:
    modules = [
        module
        for _, module in base_modules(model)
        if not _is_trained_in_full(module) and (isinstance(module, _BATCH_NORMS) or not batch_norms_only)
    ]
    # All flags are noted before any changes, since two modules may share a parameter.
    for module in modules:
        if flags := {name: p.requires_grad for name, p in module.named_parameters(recurse=False)}:
            vars(module).setdefault(_FLAGS, flags)
        if isinstance(module, _NORMS) and module.running_mean is not None:
            vars(module).setdefault(_OVERRIDE, _StillStatistics(module))
        elif isinstance(module, nn.TransformerEncoder):
            vars(module).setdefault(_OVERRIDE, _NoNestedGradients(module))
    for module in modules:
        for parameter in module.parameters(recurse=False):
            # An optimizer that holds it would go on stepping with an old gradient.
            parameter.requires_grad, parameter.grad = False, None
    sync_overrides(model)


def sync_overrides(model: nn.Module) -> None:
    """Keeps the statistics still in each frozen norm, and lets them move in one that an adapter trains in full."""
    for module in model.modules():
        if override := vars(module).get(_OVERRIDE):
            override.hold(not _is_trained_in_full(module))


def unfreeze(model: nn.Module) -> None:
    for module in model.modules():
        flags = vars(module).pop(_FLAGS, {})
        for name, parameter in module.named_parameters(recurse=False):
            parameter.requires_grad = flags.get(name, parameter.requires_grad)
        if override := vars(module).pop(_OVERRIDE, None):
            override.hold(False)


def _is_trained_in_full(module: nn.Module) -> bool:
    site = site_of(module)
    return site is not None and site.standing_in is not None
