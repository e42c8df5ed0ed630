"""Which modules a spec names."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import nn

from truefit.adapters.errors import NoMatch, listed
from truefit.adapters.low_rank import is_linear, kind_of
from truefit.adapters.site import base_modules
from truefit.adapters.specs import LoRA, Names

Modules = dict[str, nn.Module]


def matches(path: str, names: Names) -> bool:
    if isinstance(names, str):
        return re.fullmatch(names, path) is not None
    return any(path == name or path.endswith(f".{name}") for name in names)


def is_all_linear(names: Names | None) -> bool:
    return isinstance(names, str) and names.lower() == "all-linear"


def find(model: nn.Module, names: Names, setting: str, suits: Callable[[nn.Module], Any], *, strict: bool) -> Modules:
    """With `strict`, each entry of a list must match. PEFT's files list names that only some models have."""
    modules = dict(base_modules(model))
    for entry in ([names] if isinstance(names, str) else [(name,) for name in names]) if strict else ():
        if not any(matches(path, entry) for path in modules):
            raise no_match(model, setting, entry, suits)
    return _once({path: module for path, module in modules.items() if matches(path, names)})


def lora_targets(model: nn.Module, spec: LoRA, *, strict: bool) -> Modules:
    assert spec.targets is not None
    if is_all_linear(spec.targets):
        found, spared = _once({path: part for path, part in base_modules(model) if is_linear(part)}), _heads(model)
    else:
        found, spared = find(model, spec.targets, "targets", kind_of, strict=strict), []
    spared += find(model, spec.train, "train", _has_parameters, strict=strict).values()
    inside = {part for module in spared for part in module.modules()}
    found = {
        path: module
        for path, module in found.items()
        if module not in inside and not matches(path, spec.exclude) and _in_chosen_layers(path, spec)
    }
    if not found:
        raise no_match(model, "targets", spec.targets, lambda module: kind_of(module) and module not in inside)
    return found


def no_match(model: nn.Module, setting: str, names: Names, suits: Callable[[nn.Module], Any]) -> NoMatch:
    paths = [path for path, module in base_modules(model) if path and suits(module)]
    endings = (re.sub(r"^.*\.(?=[^.\d][^.]*(\.\d+)*$)", "", path) for path in paths)
    asked = f"{names!r}, a regular expression for the whole path" if isinstance(names, str) else listed(names)
    return NoMatch(
        f"{setting}: no module to adapt matches {repr(names) if is_all_linear(names) else asked}. "
        f"A list could name: {listed(endings)}."
    )


def _once(modules: Modules) -> Modules:
    """A shared module counts under its first path."""
    first: dict[nn.Module, str] = {}
    return {path: module for path, module in modules.items() if first.setdefault(module, path) == path}


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _heads(model: Any) -> list[nn.Module]:
    heads = []
    with suppress(AttributeError, NotImplementedError):
        heads.append(model.get_output_embeddings())
    if any(cls.__name__.endswith("ForSequenceClassification") for cls in type(model).__mro__):
        heads += [getattr(model, name, None) for name in ("score", "classifier")]
    return [head for head in heads if isinstance(head, nn.Module)]


def _in_chosen_layers(path: str, spec: LoRA) -> bool:
    """As in PEFT, a target that is given by its whole path is taken in any layer."""
    layers: Any = spec.layers_to_transform
    if not layers or path in (spec.targets or ()):
        return True
    lists = [rf"(?:^|\.)(?:{name})" for name in spec.layers_pattern] or [r"\.[^.]*"]
    numbers = (re.search(rf"{before}\.(?P<layer>\d+)\.", path) for before in lists)
    return next((int(number["layer"]) in layers for number in numbers if number), False)
