"""What a forward pass leaves behind outside buffers: attributes, and tensors that it changes in place.

Micro-batches leave other things than the whole. That is harmless for a log, and wrong for what the next pass reads.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from truefit.core import rounding, tree
from truefit.core.absent import view_of
from truefit.core.state import Attributes

_LATER = 10_007


@dataclass
class Leftover:
    """`sizes` sum it up. `spoil` replaces it with values that show in whatever reads them."""

    name: str
    shapes: list[Any]
    sizes: list[float]
    spoil: Callable[[], Any]
    is_weight: bool = False

    def differs(self, other: "Leftover | None", allowed: float) -> bool:
        if other is None:
            return any(self.sizes)
        # What has another shape for other rows is a cache or a log. Were it state, the gradients would differ.
        close = partial(math.isclose, rel_tol=allowed)
        return self.shapes == other.shapes and not all(map(close, self.sizes, other.sizes))


Leftovers = dict[Hashable, Leftover]


def leftovers(model: nn.Module, before: Attributes, written: dict[Tensor, Tensor]) -> Leftovers:
    found: Leftovers = {}
    paths = {module: path for path, module in model.named_modules()}
    for module, name, value in before.changed():
        values = [leaf for leaf in tree.leaves(value) if isinstance(leaf, Tensor | int | float)]
        found[module, name] = Leftover(
            "the attribute " + repr(f"{paths.get(module, 'loss')}.{name}".lstrip(".")),
            [getattr(leaf, "shape", ()) for leaf in values],
            [rounding.norm(leaf) if isinstance(leaf, Tensor) else leaf for leaf in values],
            partial(vars(module).__setitem__, name, tree.map_leaves(spoiled, value)),
        )
    weights: dict[Tensor, str] = {parameter: f"the weight {name!r}" for name, parameter in model.named_parameters()}
    for tensor, old in written.items():
        if tensor.dtype != torch.bool:
            name = weights.get(tensor, f"a tensor of shape {tuple(tensor.shape)} that outlives the step")
            change = rounding.norm(tensor - old)
            found[view_of(tensor)] = Leftover(name, [], [change], partial(_spoil, tensor), tensor in weights)
    return found


def _spoil(tensor: Tensor) -> None:
    tensor.data.copy_(spoiled(tensor))


def spoiled(value: Any) -> Any:
    """A value beyond any threshold, which shows however faintly it is read."""
    if isinstance(value, Tensor):
        if value.is_floating_point():
            return torch.full_like(value, math.inf)
        # An integer tensor may be an index, which must stay in range, unless it is a single counter.
        return value + _LATER if value.ndim == 0 and value.dtype in (torch.int32, torch.int64) else value
    return math.inf if isinstance(value, float) else value + _LATER if type(value) is int else value
