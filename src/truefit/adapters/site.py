"""The one mechanism: a host module keeps its class and keys, and gains an `adapter_layer` and the hooks that run it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from truefit.adapters.errors import BadArgument
from truefit.adapters.low_rank import LowRank, weight_name
from truefit.adapters.specs import Bottleneck, LoRA
from truefit.adapters.stand_ins import FullCopy, exchange, own_tensors
from truefit.core import tree
from truefit.core.errors import AdapterError
from truefit.core.structure import ADAPTERS


@dataclass
class Entry:
    """One adapter at one site. `spec` is a config, as a dict, if the host calls the adapter itself."""

    spec: LoRA | Bottleneck | dict[str, Any]
    enabled: bool = True
    merged: bool = False
    reader: nn.Module | None = None  # uses the host's weight without calling the host
    width: int = 0
    feature_dim: int = -1


class AdapterLayer(nn.ModuleDict):
    """A host's adapters by name, in order of addition."""

    def __init__(self, site: "Site") -> None:
        super().__init__()
        self._site = site

    def forward(self, x: Any) -> Any:
        """A Sequential runs all its children, and so this one as its last step."""
        return self._site.through_bottlenecks(x) if self._site.is_last_step else x


class Site:
    """The adapters of one host. Change `entries`, then call `arrange`."""

    def __init__(self, host: nn.Module) -> None:
        self.host, self.layer = host, AdapterLayer(self).train(host.training)
        self.entries: dict[str, Entry] = {}
        self.is_last_step = type(host).forward is nn.Sequential.forward
        self.standing_in: str | None = None  # the adapter whose full copy is in the host
        # Set aside outside the module tree, so that they are neither saved nor counted nor moved to a GPU.
        self._originals: dict[str, Tensor] = {}
        self._unmerged: dict[str, Tensor] = {}
        self._hooks: list[RemovableHandle] = []

    def attach(self, name: str, part: nn.Module, entry: Entry) -> None:
        self.host.add_module(ADAPTERS, self.layer)
        self.layer[name], self.entries[name] = part.train(self.host.training), entry
        self.arrange()

    def detach(self, name: str) -> None:
        self._restore()
        del self.layer[name], self.entries[name]
        self.arrange()
        if not self.entries:
            delattr(self.host, ADAPTERS)

    def dissolve(self, name: str) -> None:
        """Leaves the host with the tensors that it has now, for good."""
        self._originals, self._unmerged, self.standing_in = {}, {}, None
        self.detach(name)

    def arrange(self) -> None:
        """Starts from the plain host each time, so that the result depends on the entries and not on their history."""
        self._restore()
        if copies := self._enabled(FullCopy):
            self.standing_in = copies[-1]
            self._originals = exchange(self.host, cast(FullCopy, self.layer[copies[-1]]).release())
        low_ranks = self._enabled(LowRank)
        if merged := [name for name in low_ranks if self.entries[name].merged]:
            with torch.no_grad():
                weight = nn.Parameter(self._adapted_weight(merged), requires_grad=False)
            self._unmerged = exchange(self.host, {weight_name(self.host): weight})
        self._hook(self.entries[low_ranks[0]].reader if low_ranks else None, bool(low_ranks))

    def tensors_of(self, name: str) -> dict[str, Tensor]:
        if name != self.standing_in:
            return self.layer[name].state_dict(keep_vars=True)
        return {key: tensor for key, tensor in self.unmerged_tensors().items() if key in self._originals}

    def set_trainable(self, name: str, trainable: bool) -> None:
        for tensor in self.tensors_of(name).values():
            if isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
                tensor.requires_grad = trainable

    def unmerged_tensors(self) -> dict[str, Tensor]:
        return self._with(self._unmerged)

    def base_tensors(self) -> dict[str, Tensor]:
        return self._with(self._unmerged | self._originals)

    def apply(self, name: str, x: Any) -> Any:
        adapter: Any = self.layer[name]
        return adapter.adapter_strategy(x, adapter, module=self.host)

    def through_bottlenecks(self, output: Any) -> Any:
        """Of several outputs, the first is adapted."""
        if not (names := self._bottlenecks()):
            return output
        if pairs := tree.children(output):
            return tree.rebuild(output, [(pairs[0][0], self.through_bottlenecks(pairs[0][1])), *pairs[1:]])
        for name in names:
            dim, width = self.entries[name].feature_dim, self.entries[name].width
            if not isinstance(output, Tensor) or not output.ndim or output.size(dim) != width:
                found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
                raise AdapterError(
                    f"The adapter {name!r} has width {width}, and the {type(self.host).__name__} before it gave "
                    f"{found}. Give the Bottleneck width=..., or put it after another module."
                )
            if dim == -1:
                output = self.apply(name, output)
            else:
                output = torch.empty_like(output).copy_(self.apply(name, output.movedim(dim, -1)).movedim(-1, dim))
        return output

    def _restore(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if any(entry.reader is not None for entry in self.entries.values()):
            self._take_back()  # an interrupt may have cut a forward pass short
        exchange(self.host, self._unmerged)
        copies = exchange(self.host, self._originals)
        if self.standing_in is not None:
            cast(FullCopy, self.layer[self.standing_in]).hold(copies)
        self._hooks, self._originals, self._unmerged, self.standing_in = [], {}, {}, None

    def _hook(self, reader: nn.Module | None, low_ranks: bool) -> None:
        """Ours go first, so that the user's hooks see the adapted output."""
        host, hooks = self.host, self._hooks
        if self._bottlenecks() and not self.is_last_step:
            hooks.append(host.register_forward_hook(self._after_host, prepend=True))
        if low_ranks and reader is not host:
            hooks.append(host.register_forward_hook(self._after_layer, prepend=True, with_kwargs=True))
        if reader is not None:
            hooks.append(reader.register_forward_pre_hook(self._lend))
            hooks.append(reader.register_forward_hook(self._take_back, always_call=True))

    def _after_host(self, host: nn.Module, args: Any, output: Any) -> Any:
        return self.through_bottlenecks(output)

    def _after_layer(self, host: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
        if "weight" in vars(host):  # `_lend` has run, so the output has the adapters in it
            return output
        x = args[0] if args else next(iter(kwargs.values()))
        for name in self._enabled(LowRank):
            if not self.entries[name].merged:
                output = cast(LowRank, self.layer[name]).adapt_output(host, self._base_weight(), x, output)
        return self._guarded(output)

    def _lend(self, *_: Any) -> None:
        """An instance attribute hides the parameter of the same name, and `state_dict` does not see it."""
        unmerged = [name for name in self._enabled(LowRank) if not self.entries[name].merged]
        vars(self.host)[weight_name(self.host)] = self._guarded(self._adapted_weight(unmerged))

    def _take_back(self, *_: Any) -> None:
        vars(self.host).pop(weight_name(self.host), None)

    def _adapted_weight(self, names: list[str]) -> Tensor:
        present = weight = own_tensors(self.host)[weight_name(self.host)]
        for name in names:
            weight = cast(LowRank, self.layer[name]).adapt_weight(self._base_weight(), weight)
        return torch.empty_like(present).copy_(weight) if names else present.view_as(present)

    def _base_weight(self) -> Tensor:
        return self.unmerged_tensors()[weight_name(self.host)]

    def _guarded(self, tensor: Tensor) -> Tensor:
        """A merged adapter has no gradient. An empty sum of its weights lets us refuse the pass that wants one."""
        if self._unmerged and torch.is_grad_enabled():
            for name, entry in self.entries.items():
                trained = [p for p in self.layer[name].parameters() if p.requires_grad] if entry.merged else []
                if trained and not tensor.is_nested:
                    zero = trained[0].flatten()[:0].sum()
                    zero.register_hook(_refuse_training)
                    return tensor + zero
        return tensor

    def _with(self, aside: dict[str, Tensor]) -> dict[str, Tensor]:
        present = own_tensors(self.host)
        return present | {name: tensor.to(present[name]) for name, tensor in aside.items()}

    def _enabled(self, kind: type) -> list[str]:
        return [name for name, entry in self.entries.items() if entry.enabled and isinstance(self.layer[name], kind)]

    def _bottlenecks(self) -> list[str]:
        return [name for name, entry in self.entries.items() if entry.enabled and isinstance(entry.spec, Bottleneck)]


def site_of(host: Any) -> Site | None:
    layer = getattr(host, ADAPTERS, None)
    # A wrapper may forward the attributes of the module that it wraps.
    return layer._site if isinstance(layer, AdapterLayer) and layer._site.host is host else None


def sites(model: nn.Module) -> dict[str, Site]:
    return {path: site for path, module in model.named_modules() if (site := site_of(module))}


def base_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """All modules but the adapters. One that is shared comes under each of its paths."""
    inside = None
    for name, part in module.named_modules(prefix=path, remove_duplicate=False):
        if isinstance(part, AdapterLayer):
            inside = f"{name}."
        elif inside is None or not name.startswith(inside):
            yield name, part


def check_name(name: Any, taken: Any) -> None:
    if not isinstance(name, str) or not name or "." in name:
        raise BadArgument(f"An adapter's name must be text with no dot in it, and {name!r} is not.")
    if name in ("global_cfg", "_site") or hasattr(nn.ModuleDict(), name):
        raise BadArgument(f"The name {name!r} is reserved. Give the adapter another.")
    if name in taken:
        raise BadArgument(f"There is already an adapter named {name!r}. Remove it, or choose another name.")


def check_host(path: str, host: nn.Module) -> None:
    if site_of(host) is None and hasattr(host, ADAPTERS):
        raise AdapterError(f"{path or 'The model'} has an {ADAPTERS} of its own, where adapters are kept. Rename it.")


def _refuse_training(gradient: Tensor) -> None:
    raise AdapterError("A merged adapter cannot be trained. Call truefit.adapters.unmerge(model) first.")
