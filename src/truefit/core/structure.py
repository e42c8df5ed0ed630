"""The repeated blocks of a model."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

ADAPTERS = "adapter_layer"  # the child of a module that holds its adapters

_LISTS = (nn.ModuleList, nn.Sequential)
_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict)


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The blocks by name: the outermost siblings of one class in a ModuleList or Sequential.

    Single layers, such as the Linears of an MLP, count only if nothing larger repeats. A model with no repeated
    block is one block.
    """
    found = list(_blocks(model, layers=False)) or list(_blocks(model, layers=True)) or [model]
    chosen = {id(block) for block in found}
    return {name: module for name, module in model.named_modules() if id(module) in chosen}


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module)
    before = own.get("forward")
    own["forward"] = forward
    try:
        yield
    finally:
        if before is None:
            del own["forward"]
        else:
            own["forward"] = before


def _blocks(module: nn.Module, *, layers: bool) -> Iterator[nn.Module]:
    repeated = _repeated(module, layers) if isinstance(module, _LISTS) else set()
    for child in _parts(module):
        if type(child) in repeated:
            yield from callable_parts(child)
        else:
            yield from _blocks(child, layers=layers)


def _repeated(container: nn.ModuleList | nn.Sequential, layers: bool) -> set[type]:
    siblings: dict[type, list[nn.Module]] = defaultdict(list)
    for child in container:
        if child is not None and _size(child) and (layers or _parts(child)):
            siblings[type(child)].append(child)
    repeated = {kind for kind, members in siblings.items() if len(members) > 1}
    if layers and repeated:
        return {max(repeated, key=lambda kind: (sum(map(_size, siblings[kind])), kind.__name__))}
    return repeated


def callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, _NEVER_CALLED) and type(module).forward is nn.Module.forward:
        for child in module.children():
            yield from callable_parts(child)
    else:
        yield module


def _parts(module: nn.Module) -> list[nn.Module]:
    """Its children but its adapters, so that adding one changes no block."""
    return [child for name, child in module.named_children() if name != ADAPTERS]


def _size(module: nn.Module) -> int:
    return sum(1 if nn.parameter.is_lazy(p) else p.numel() for p in module.parameters())
