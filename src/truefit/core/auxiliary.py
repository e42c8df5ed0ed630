"""Tensors that modules register during a forward pass, and among them the terms that belong to the training loss."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn

from truefit.core.errors import AdapterError
from truefit.core.torch_private import in_backward

LOSS = "adapter_loss"

Registry = dict[str, list[Tensor]]

# Kept beside the modules: a model that holds a graph cannot be copied, and one that registers nothing is not searched.
_registries: WeakKeyDictionary[nn.Module, Registry] = WeakKeyDictionary()
access_enabled: WeakSet[nn.Module] = WeakSet()


def register(module: nn.Module, name: str, tensor: Tensor) -> bool:
    """False says that this is a recomputation inside the backward pass, whose first run has registered the tensor."""
    if in_backward():
        return False
    _registries.setdefault(module, {}).setdefault(name, []).append(tensor)
    return True


def registries(model: nn.Module) -> dict[str, Registry]:
    """Those that hold something, by the path of their module."""
    if not _registries:
        return {}
    return {path: _registries[module] for path, module in model.named_modules() if module in _registries}


def all_registries() -> WeakKeyDictionary[nn.Module, Registry]:
    """The live table, for a snapshot."""
    return _registries


def clear(model: nn.Module) -> None:
    for module in model.modules():
        _registries.pop(module, None)


class LossTerms:
    """Afterwards its list holds the loss terms registered inside, if the model is training, and no module does."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._terms: list[Tensor] = []

    def __enter__(self) -> list[Tensor]:
        if _registries:
            _take(self._model)
        self._enabled = set(access_enabled) if access_enabled else set()
        return self._terms

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        model = self._model
        if not _registries or not (taken := _take(model)):
            return
        access_enabled.difference_update(set(model.modules()) - self._enabled)
        for path, term in taken if model.training and failure is None else ():
            if not isinstance(term, Tensor) or term.numel() != 1:
                raise AdapterError(f"{path or 'The model'} registered an {LOSS} that is no scalar tensor. Use .mean().")
            self._terms.append(term)


@contextmanager
def noted(module: nn.Module) -> Iterator[list[tuple[str, Tensor]]]:
    """Afterwards the list holds the loss terms registered inside, by their path in the module, which keeps them."""
    before = {path: len(registry.get(LOSS, ())) for path, registry in registries(module).items()}
    terms: list[tuple[str, Tensor]] = []
    yield terms
    for path, registry in registries(module).items():
        terms += [(path, term) for term in registry.get(LOSS, [])[before.get(path, 0) :]]


def added(terms: list[Tensor]) -> Tensor | None:
    return sum(terms[1:], terms[0]) if terms else None


def _take(model: nn.Module) -> list[tuple[str, Tensor]]:
    taken = []
    for path, registry in registries(model).items():
        taken += [(path, term) for term in registry.pop(LOSS, ())]
        if not registry:
            del _registries[model.get_submodule(path)]
    return taken
