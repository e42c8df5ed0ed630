"""Building an adapter's parts. All that can be refused is refused here, before the model is touched."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from truefit.adapters import targets
from truefit.adapters.errors import BadArgument, listed
from truefit.adapters.linear_adapter import LinearAdapter
from truefit.adapters.low_rank import CONVOLUTIONS, LowRank, is_linear, kind_of, weight_name
from truefit.adapters.readers import reader_of
from truefit.adapters.registry import instantiate, settings_of
from truefit.adapters.site import Entry, Site, base_modules, check_host, site_of
from truefit.adapters.specs import Bottleneck, LoRA
from truefit.adapters.stand_ins import FullCopy, own_tensors
from truefit.adapters.strategies import as_strategy
from truefit.core.errors import AdapterError, warn
from truefit.core.state import lazy_parameter


@dataclass
class Part:
    path: str
    host: nn.Module
    module: nn.Module
    entry: Entry

    def __post_init__(self) -> None:
        check_host(self.path, self.host)

    def attach(self, name: str) -> None:
        (site_of(self.host) or Site(self.host)).attach(name, self.module, self.entry)


def build(model: nn.Module, spec: LoRA | Bottleneck, *, strict: bool) -> list[Part]:
    if not isinstance(spec, LoRA | Bottleneck):
        raise BadArgument(f"spec must be LoRA(...) or Bottleneck(...), not {spec!r}.")
    if name := lazy_parameter(model):
        raise AdapterError(f"{name} is lazy and has no shape yet. Run one batch through the model first.")
    if is_wrapped_by_peft(model):
        raise AdapterError("The model has PEFT's adapters in it. Train it as it is, or unload them first.")
    if isinstance(spec, Bottleneck):
        return list(_bottlenecks(model, spec, strict))
    return [*_low_ranks(model, spec, strict), *_full_copies(model, spec)]


def build_from_config(path: str, host: nn.Module, config: Any) -> Part:
    """An adapter that the host calls itself."""
    settings = settings_of(config)
    enabled = bool(settings.pop("enabled", True))
    adapter: Any = instantiate(settings)
    if not isinstance(adapter, nn.Module):
        raise BadArgument(f"_target_ is {settings['_target_']!r}, which is no module. Name one such as LinearAdapter.")
    vars(adapter)["adapter_strategy"] = as_strategy(getattr(adapter, "adapter_strategy", None))
    return Part(path, host, _placed_like(adapter, host), Entry(settings, enabled))


def is_wrapped_by_peft(model: nn.Module) -> bool:
    return any(type(module).__module__.partition(".")[0] == "peft" for module in model.modules())


def _low_ranks(model: nn.Module, spec: LoRA, strict: bool) -> Iterator[Part]:
    hosts = targets.lora_targets(model, spec, strict=strict)
    for path, host in list(hosts.items()):
        if isinstance(host, nn.MultiheadAttention):
            hosts[f"{path}.out_proj".lstrip(".")] = host.out_proj
    undropped = []
    for path, host in hosts.items():
        weight = _tensors(host).get(weight_name(host))
        reader = reader_of(model, path)
        if obstacle := _obstacle(host, weight, spec, path, reader):
            raise BadArgument(
                f"LoRA cannot adapt {path!r} ({type(host).__name__}): {obstacle}. "
                "Leave it out of targets, or name it in train to train it in full."
            )
        assert weight is not None
        # Both projections of an attention module take the rank and alpha that its own path has.
        owner = path.rpartition(".")[0] if reader is not host and hosts.get(path.rpartition(".")[0]) else path
        part = LowRank(host, weight, spec, owner)
        undropped += [path] if reader is not None and part.dropout is not None else []
        yield Part(path, host, part, Entry(spec, reader=reader))
    if undropped:
        warn(f"LoRA's dropout is left out for {listed(undropped)}: the model uses those weights directly.")


def _obstacle(host: Any, weight: Tensor | None, spec: LoRA, path: str, reader: nn.Module | None) -> str | None:
    if kind_of(host) is None:
        return "it is no Linear, Conv1D, convolution, Embedding or MultiheadAttention"
    if not isinstance(weight, nn.Parameter) or not weight.is_floating_point():
        return f"its {weight_name(host)} is not a plain floating-point parameter"
    if getattr(host, "max_norm", None) is not None:
        return "max_norm rewrites its weight in each forward pass"
    if isinstance(host, CONVOLUTIONS):
        if spec.rank_at(path) % host.groups:
            return f"the rank is no multiple of its {host.groups} groups"
        if host.groups > 1 and (spec.use_dora or reader is not None):
            return "it has groups, and would need its adapted weight, which then does not exist"
        if spec.use_dora and spec.dropout and host.padding_mode != "zeros":
            return "DoRA with dropout needs padding with zeros"
    return None


def _full_copies(model: nn.Module, spec: LoRA) -> Iterator[Part]:
    done: set[nn.Module] = set()
    for root_path, root in targets.find(model, spec.train, "train", bool, strict=False).items():
        # Ties inside a trained module are kept. One that leads out of it is cut, or the base would change.
        copies: dict[Tensor, Tensor] = {}
        for path, host in base_modules(root, root_path):
            saved = {name: tensor for name, tensor in _tensors(host).items() if name in host.state_dict()}
            if saved and host not in done:
                done.add(host)
                tensors = {name: copies.setdefault(tensor, _copy(tensor)) for name, tensor in saved.items()}
                yield Part(path, host, FullCopy(tensors), Entry(spec))


def _copy(tensor: Tensor) -> Tensor:
    value = tensor.detach().clone()
    return nn.Parameter(value, value.is_floating_point()) if isinstance(tensor, nn.Parameter) else value


def _tensors(host: nn.Module) -> dict[str, Tensor]:
    site = site_of(host)
    return site.unmerged_tensors() if site else own_tensors(host)


def _bottlenecks(model: nn.Module, spec: Bottleneck, strict: bool) -> Iterator[Part]:
    hosts = targets.find(model, spec.after, "after", _last_layer, strict=strict)
    if not hosts:
        raise targets.no_match(model, "after", spec.after, _last_layer)
    for path, host in hosts.items():
        parent = model.get_submodule(path.rpartition(".")[0])
        if isinstance(host, nn.ModuleList | nn.ModuleDict) or type(host).forward is nn.Module.forward:
            raise BadArgument(f"{path!r} only holds other modules, and has no output. Name those that it holds.")
        if isinstance(parent, nn.MultiheadAttention) and parent is not host:
            raise BadArgument(f"{path!r} is never called: MultiheadAttention reads its weight. Name the attention.")
        last = _last_layer(host)
        if (width := spec.width or (last and _width(last))) is None:
            raise BadArgument(f"The width of the output of {path!r} is unknown. Give the Bottleneck width=...")
        adapter = LinearAdapter(width, spec.dim, adapter_strategy=copy.deepcopy(spec.strategy))
        channels_first = isinstance(last, CONVOLUTIONS) and width == last.out_channels
        entry = Entry(spec, width=width, feature_dim=1 if channels_first else -1)
        yield Part(path, host, _placed_like(adapter, host, model), entry)


def _last_layer(module: nn.Module) -> Any:
    return next((part for _, part in reversed(list(base_modules(module))) if _width(part)), None)


def _width(layer: Any) -> int | None:
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        return layer.normalized_shape[-1]
    if is_linear(layer):
        return layer.out_features if isinstance(layer, nn.Linear) else layer.weight.shape[1]
    if isinstance(layer, CONVOLUTIONS):
        return layer.out_channels
    return layer.embedding_dim if isinstance(layer, nn.Embedding) else None


def _placed_like(adapter: nn.Module, *neighbours: nn.Module) -> nn.Module:
    weights = (p for near in neighbours for _, part in base_modules(near) for p in part.parameters(recurse=False))
    weight = next(filter(torch.is_floating_point, weights), None)
    return adapter if weight is None else adapter.to(weight)
