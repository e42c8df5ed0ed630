"""Adding, switching, merging and removing the adapters of a model, in place."""

from typing import Any

import torch
from torch import nn

from truefit.adapters import freezing
from truefit.adapters.building import Part, build
from truefit.adapters.errors import BadArgument, listed
from truefit.adapters.low_rank import LowRank, weight_name
from truefit.adapters.site import Site, check_name, sites
from truefit.adapters.specs import Bottleneck, LoRA
from truefit.core.errors import AdapterError, warn


def add(model: nn.Module, name: str, spec: LoRA | Bottleneck) -> None:
    """Adds an enabled adapter, beside any others, and freezes the base."""
    check_name(name, names_in(model))
    install(model, name, build(model, spec, strict=True))


def enable(model: nn.Module, name: str) -> None:
    """Makes the adapter act and train. If it was disabled, any merged adapters are unmerged."""
    own = sites_of(model, name).values()
    if not all(site.entries[name].enabled for site in own):
        unmerge(model)  # adapters act in their order of addition, and merged ones would act first
    for site in own:
        _switch(site, name, True)
    freezing.sync_overrides(model)


def disable(model: nn.Module, name: str | None = None) -> None:
    """Switches off and freezes one adapter, or all. A merged one is unmerged first."""
    for each in names_in(model) if name is None else [name]:
        for site in sites_of(model, each).values():
            _switch(site, each, False)
    freezing.sync_overrides(model)


def remove(model: nn.Module, name: str) -> None:
    """Takes the adapter out, merged or not. With the last one gone, the model is as it was before the first."""
    for site in sites_of(model, name).values():
        site.detach(name)
    freezing.sync_overrides(model)
    if not sites(model):
        freezing.unfreeze(model)


def merge(model: nn.Module, *, permanent: bool = False) -> None:
    """Folds the enabled LoRA adapters into the weights, for faster inference. The old weights are kept for `unmerge`.

    With `permanent` they are not, and all LoRA adapters are removed: what is left is a plain model to export.
    """
    if not names_in(model):
        raise BadArgument("The model has no adapter to merge. Add or load one first.")
    chosen = [
        (path, site, name)
        for path, site in sites(model).items()
        for name, entry in site.entries.items()
        if entry.enabled and isinstance(site.layer[name], LowRank)
    ]
    if grouped := [path for path, site, _ in chosen if getattr(site.host, "groups", 1) != 1]:
        raise AdapterError(
            f"LoRA on a convolution with groups cannot be merged, since it mixes the groups: {listed(grouped)}. "
            "Use the model unmerged."
        )
    for _, site, name in chosen:
        site.entries[name].merged = True
    for site in dict.fromkeys(site for _, site, _ in chosen):
        site.arrange()
    if permanent:
        _dissolve(model)


@torch.no_grad()
def merge_in_place(model: nn.Module) -> None:
    """A permanent merge that needs no second copy of the weights. No target may be tied, merged or have groups."""
    for site in sites(model).values():
        for name, entry in site.entries.items():
            if entry.enabled and isinstance(part := site.layer[name], LowRank):
                part.merge_into(getattr(site.host, weight_name(site.host)))
    _dissolve(model)


def unmerge(model: nn.Module) -> None:
    """Puts the very weights from before `merge` back."""
    for site in sites(model).values():
        if any(entry.merged for entry in site.entries.values()):
            for entry in site.entries.values():
                entry.merged = False
            site.arrange()


def install(model: nn.Module, name: str, parts: list[Part]) -> None:
    freezing.freeze(model)
    for part in parts:
        part.attach(name)
    freezing.sync_overrides(model)


def names_in(model: Any) -> list[str]:
    if not isinstance(model, nn.Module):
        raise BadArgument(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    return list(dict.fromkeys(name for site in sites(model).values() for name in site.entries))


def sites_of(model: nn.Module, name: str) -> dict[str, Site]:
    if name not in (names := names_in(model)):
        raise BadArgument(f"The model has no adapter named {name!r}. It has: {listed(names)}.")
    return {path: site for path, site in sites(model).items() if name in site.entries}


def _switch(site: Site, name: str, on: bool) -> None:
    entry = site.entries[name]
    if entry.enabled != on:
        entry.enabled, entry.merged = on, False
        site.arrange()
    site.set_trainable(name, on)


def _dissolve(model: nn.Module) -> None:
    found = sites(model)
    in_use = set(model.parameters())
    untied = [
        path
        for path, site in found.items()
        if any(old in in_use and old is not getattr(site.host, key) for key, old in site.base_tensors().items())
    ]
    for site in found.values():
        names = [name for name, entry in site.entries.items() if isinstance(entry.spec, LoRA)]
        for name in names:
            site.entries[name].enabled = False
        for name in names:
            site.dissolve(name)
    if sites(model):
        freezing.freeze(model)
    else:
        freezing.unfreeze(model)
    if untied:
        warn(
            f"The weights of {listed(untied)} were tied to others, and now differ from them. "
            "Before saving a transformers model, set config.tie_word_embeddings = False."
        )
