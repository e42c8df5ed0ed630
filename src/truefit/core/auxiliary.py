"""Tensors that modules register during a forward pass, and among them the terms that belong to the training loss."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from truefit.core.errors import AdapterError
from truefit.core.torch_private import in_backward

LOSS = "adapter_loss"

Registry = dict[str, list[Tensor]]

# Kept beside the modules: a model that holds a graph cannot be copied, and one that registers nothing is not searched.
_registries: WeakKeyDictionary[nn.Module, Registry] = WeakKeyDictionary()


def register(module: nn.Module, name: str, tensor: Tensor) -> None:
    # A forward pass inside the backward pass is a recomputation, and its first run has registered the tensor.
    if not in_backward():
        _registries.setdefault(module, {}).setdefault(name, []).append(tensor)


def registries(model: nn.Module) -> dict[str, Registry]:
    """Those that hold something, by the path of their module."""
    if not _registries:
        return {}
    return {path: _registries[module] for path, module in model.named_modules() if module in _registries}


def clear(model: nn.Module) -> None:
    for module in model.modules():
        _registries.pop(module, None)


@contextmanager
def loss_terms(model: nn.Module) -> Iterator[list[Tensor]]:
    """Afterwards the list holds the loss terms registered inside, if the model is training, and no module does."""
    terms: list[Tensor] = []
    _take(model)
    try:
        yield terms
    finally:
        taken = _take(model)
    for path, term in taken if model.training else ():
        if not isinstance(term, Tensor) or term.numel() != 1:
            raise AdapterError(f"{path or 'The model'} registered an {LOSS} that is no scalar tensor. Use .mean().")
        terms.append(term)


def _take(model: nn.Module) -> list[tuple[str, Tensor]]:
    taken = []
    for path, registry in registries(model).items():
        taken += [(path, term) for term in registry.pop(LOSS, ())]
        if not registry:
            del _registries[model.get_submodule(path)]
    return taken
