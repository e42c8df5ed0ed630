"""The contents of adapter_config.json: PEFT's for LoRA, and our own for the adapters that PEFT does not have."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from truefit.adapters import targets
from truefit.adapters.building import Part, build, build_from_config
from truefit.adapters.errors import BadArgument, listed
from truefit.adapters.low_rank import LowRank
from truefit.adapters.mixin import AdapterModuleMixin
from truefit.adapters.registry import path_of
from truefit.adapters.site import Site, base_modules
from truefit.adapters.specs import Bottleneck, LoRA
from truefit.adapters.strategies import as_strategy
from truefit.core.errors import AdapterError

_LORA, _BOTTLENECK, _MIXIN = "LORA", "TRUEFIT_BOTTLENECK", "TRUEFIT_MIXIN"
# PEFT's name → ours.
_SETTINGS = {
    "r": "rank",
    "lora_alpha": "alpha",
    "lora_dropout": "dropout",
    "target_modules": "targets",
    "modules_to_save": "train",
    "exclude_modules": "exclude",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
    "rank_pattern": "rank_pattern",
    "alpha_pattern": "alpha_pattern",
    "layers_to_transform": "layers_to_transform",
    "layers_pattern": "layers_pattern",
}
_HARMLESS = frozenset(
    {"peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision", "inference_mode", "auto_mapping"}
    | {"fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config", "eva_config"}
)
# The other ways to start, such as PiSSA, also change the base or what is trained.
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
# For these tasks PEFT trains the head, whether or not the config lists it.
_HEADS = {"SEQ_CLS": ("classifier", "score"), "TOKEN_CLS": ("classifier", "score"), "QUESTION_ANS": ("qa_outputs",)}


def describe(model: nn.Module, name: str, own: Mapping[str, Site]) -> dict[str, Any]:
    first = next(iter(own.values()))
    spec = first.entries[name].spec
    if isinstance(spec, LoRA):
        return _describe_lora(model, spec, {path: site.layer[name] for path, site in own.items()})
    strategies = {path: _describe_strategy(site.layer[name].adapter_strategy) for path, site in own.items()}
    if isinstance(spec, Bottleneck):
        settings = {"dim": spec.dim, "after": spec.after, "width": spec.width}
        return {"peft_type": _BOTTLENECK, **settings, "strategies": strategies}
    modules = {path: dict(site.entries[name].spec) for path, site in own.items()}  # type: ignore[arg-type]
    for settings in modules.values():
        settings.pop("adapter_strategy", None)
    return {"peft_type": _MIXIN, "modules": modules, "strategies": strategies}


def rebuild(model: nn.Module, config: Any) -> list[Part]:
    """The parts that a config describes, with fresh values."""
    kind = config.get("peft_type") if isinstance(config, dict) else None
    if kind == _LORA:
        return build(model, _lora(config), strict=False)
    if kind == _BOTTLENECK:
        parts = build(model, Bottleneck(config.get("dim"), config.get("after"), config.get("width")), strict=False)
    elif kind == _MIXIN:
        hosts, modules = dict(base_modules(model)), _table(config, "modules")
        if absent := [path for path in modules if not isinstance(hosts.get(path), AdapterModuleMixin)]:
            raise AdapterError(f"The model has no AdapterModuleMixin at {listed(absent)}. Load it onto its own base.")
        parts = [build_from_config(path, hosts[path], settings) for path, settings in modules.items()]
    else:
        raise BadArgument(f'peft_type is {kind!r}, and of PEFT\'s kinds truefit reads "LORA" alone. Load it with PEFT.')
    for part in parts:
        vars(part.module)["adapter_strategy"] = as_strategy(_table(config, "strategies").get(part.path))
    return parts


def _table(config: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(config.get(key), dict):
        raise BadArgument(f"{key} must map the paths of modules to configs, not {config.get(key)!r}.")
    return config[key]


def _lora(config: dict[str, Any]) -> LoRA:
    for key, value in config.items():
        # A setting that PEFT adds later is refused too, as soon as it is switched on.
        if value and key not in _SETTINGS and key not in _HARMLESS and value not in _ALLOWED.get(key, ()):
            raise BadArgument(
                f"{key}={value!r} is not supported, and ignoring it could change the outputs. "
                "Load this adapter with PEFT; truefit trains a model that PEFT has wrapped."
            )
    if not config.get("target_modules"):
        raise BadArgument('target_modules is missing. List the adapted modules, as in ["q_proj", "v_proj"].')
    given = {ours: config[theirs] for theirs, ours in _SETTINGS.items() if config.get(theirs) is not None}
    given = {"alpha": 8, "init": "gaussian" if config.get("init_lora_weights") == "gaussian" else "kaiming"} | given
    heads = _HEADS.get(str(config.get("task_type")), ())
    spec = LoRA(**given)
    return replace(spec, train=tuple(dict.fromkeys((*spec.train, *heads))))


def _describe_lora(model: nn.Module, spec: LoRA, parts: Mapping[str, nn.Module]) -> dict[str, Any]:
    config = {theirs: None if (value := getattr(spec, ours)) == () else value for theirs, ours in _SETTINGS.items()}
    adapted = {path: part for path, part in parts.items() if isinstance(part, LowRank)}
    if targets.is_all_linear(spec.targets):
        paths = list(adapted)
        # In a list, "0" would also match "encoder.0".
        exact = targets.find(model, paths, "targets", bool, strict=False).keys() == adapted.keys()
        config["target_modules"] = paths if exact else "|".join(map(re.escape, paths))
    return {
        "peft_type": _LORA,
        "base_model_name_or_path": str(getattr(model, "name_or_path", "")) or None,
        "bias": "none",
        "fan_in_fan_out": any(part.transposed and not part.looks_up for part in adapted.values()),
        "init_lora_weights": "gaussian" if spec.init == "gaussian" else True,
        **config,
    }


def _describe_strategy(strategy: Any) -> dict[str, Any]:
    cls = type(strategy)
    names = () if inspect.isfunction(strategy) else inspect.signature(cls).parameters
    if inspect.isfunction(strategy) or not all(hasattr(strategy, name) for name in names):
        raise AdapterError(
            f"The strategy {strategy!r} cannot be saved. Make it a class that keeps each argument as an attribute."
        )
    return {"_target_": path_of(cls), **{name: getattr(strategy, name) for name in names}}
