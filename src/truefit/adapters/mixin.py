"""Adapters for a module that is written with them in mind, and says itself where they act."""

from typing import Any, cast

from torch import nn

from truefit.adapters import freezing
from truefit.adapters.building import build_from_config
from truefit.adapters.errors import BadArgument, listed
from truefit.adapters.site import Entry, Site, check_name, site_of, sites


class AdapterModuleMixin:
    """Mix it into an `nn.Module` whose `forward` calls `self.forward_enabled_adapters(x)`. It needs no `__init__`."""

    adapter_layer: nn.ModuleDict

    def add_adapter(self, name: str, cfg: Any) -> None:
        """`cfg` is a dict or dataclass with a `_target_`, that class's arguments and, if wanted, `enabled`."""
        check_name(name, _entries(self))
        build_from_config("", cast(nn.Module, self), cfg).attach(name)

    def is_adapter_available(self) -> bool:
        """Whether there is any adapter, enabled or not."""
        return bool(_entries(self))

    def set_enabled_adapters(self, name: str | None = None, enabled: bool = True) -> None:
        """Switches one adapter or, with no name, all."""
        entries = _entries(self)
        if not entries:
            raise BadArgument("No adapter is available to enable or disable. Call add_adapter first.")
        if name is not None and name not in entries:
            raise BadArgument(f"There is no adapter named {name!r}. The module has: {listed(entries)}.")
        for each in entries if name is None else [name]:
            entries[each].enabled = enabled
        cast(Site, site_of(self)).arrange()

    def get_enabled_adapters(self) -> list[str]:
        """Their names, in order of addition."""
        return [name for name, entry in _entries(self).items() if entry.enabled]

    def forward_enabled_adapters(self, input: Any) -> Any:
        """Passes the input through each enabled adapter's strategy in turn."""
        for name, entry in _entries(self).items():
            if entry.enabled and isinstance(entry.spec, dict):  # one from `add` has a hook that runs it
                input = cast(Site, site_of(self)).apply(name, input)
        return input

    def unfreeze_enabled_adapters(self, freeze_batchnorm: bool = True) -> None:
        """Makes the enabled adapters here and below trainable, and freezes the base's BatchNorm with its statistics."""
        module = cast(nn.Module, self)
        if freeze_batchnorm:
            freezing.freeze(module, batch_norms_only=True)
        for site in sites(module).values():
            for name, entry in site.entries.items():
                if entry.enabled:
                    site.set_trainable(name, True)


def _entries(module: Any) -> dict[str, Entry]:
    site = site_of(module)
    return site.entries if site else {}
