"""Freezing the base, its running statistics too, and giving it back as it was."""

from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from truefit.adapters.site import base_modules, site_of

_FLAGS = "_requires_grad_before_adapters"
_STILL = "_still_statistics"
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_NORMS = (*_BATCH_NORMS, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


class _Still:
    """Runs a norm in eval mode, whatever mode it has been given, unless an adapter trains it in full."""

    def __init__(self, norm: Any) -> None:
        self._norm, self._tracked = norm, norm.track_running_stats
        self._training = norm.training
        self._hooks: list[RemovableHandle] = []

    def hold(self, still: bool) -> None:
        norm = self._norm
        for hook in self._hooks:
            hook.remove()
        self._hooks = []
        if still:
            self._hooks.append(norm.register_forward_pre_hook(self._enter))
            self._hooks.append(norm.register_forward_hook(self._leave, always_call=True))
        if isinstance(norm, _BATCH_NORMS):  # this holds for a direct call of `forward` too
            norm.track_running_stats = self._tracked and not still

    def _enter(self, norm: nn.Module, *_: Any) -> None:
        self._training, norm.training = norm.training, False

    def _leave(self, norm: nn.Module, *_: Any) -> None:
        norm.training = self._training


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
        if isinstance(module, _NORMS) and module.running_mean is not None and _STILL not in vars(module):
            vars(module)[_STILL] = _Still(module)
    for module in modules:
        for parameter in module.parameters(recurse=False):
            # An optimizer that holds it would go on stepping with an old gradient.
            parameter.requires_grad, parameter.grad = False, None
    hold_statistics(model)


def hold_statistics(model: nn.Module) -> None:
    for module in model.modules():
        if still := vars(module).get(_STILL):
            still.hold(not _is_trained_in_full(module))


def thaw(model: nn.Module) -> None:
    for module in model.modules():
        flags = vars(module).pop(_FLAGS, {})
        for name, parameter in module.named_parameters(recurse=False):
            parameter.requires_grad = flags.get(name, parameter.requires_grad)
        if still := vars(module).pop(_STILL, None):
            still.hold(False)


def _is_trained_in_full(module: nn.Module) -> bool:
    site = site_of(module)
    return site is not None and site.standing_in is not None
