"""The user's own optimizer steps once, on offloaded tensors. So any optimizer makes its usual update."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from truefit.core import tree
from truefit.core.optimizers import optimizers_in
from truefit.core.torch_private import TorchDispatchMode, operator_name
from truefit.offload.moving import is_worth_offloading, offloaded, zeros
from truefit.offload.storage import Tier
from truefit.offload.tiles import works_in_tiles

_ZEROS = ("zeros_like", "zeros", "new_zeros")
_OTHER_STARTS = ("clone", "ones_like", "full_like", "empty_like", "ones", "full", "new_ones", "new_full")


class NewStateOffloaded(TorchDispatchMode):
    """An optimizer makes the state of all parameters before it steps the first, so that must start offloaded."""

    def __init__(self, tier: Tier) -> None:
        super().__init__()
        self._tier = tier

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator_name(op), kwargs or {}
        like = args[0] if args and isinstance(args[0], Tensor) else None
        if name in _ZEROS and "out" not in kwargs and (like is None or like.layout == torch.strided):
            device = kwargs.get("device") or (torch.device("cpu") if like is None else like.device)
            form = op(*args, **kwargs | {"device": torch.device("meta")})
            if device == self._tier.device and is_worth_offloading(form):
                return zeros(form, device, self._tier)
        result = op(*args, **kwargs)
        if name in _OTHER_STARTS and "out" not in kwargs and type(result) is Tensor and is_worth_offloading(result):
            return offloaded(result, self._tier) if result.device == self._tier.device else result
        return result


class TileCheck(TorchDispatchMode):
    """Tells whether tiles would `suffice` for each operator that meets a tensor of `size` elements."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size, self.suffice = size, True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        read, made = ([t.numel() >= self._size for t in tree.tensors(side)] for side in (args, result))
        if any(read) or any(made):
            self.suffice &= any(read) and (op.is_view or works_in_tiles(op))
        return result


def state_of(optimizer: Optimizer) -> list[Tensor]:
    return tree.tensors(list(optimizer.state.values()))


def needs_all_at_once(optimizer: Optimizer) -> str | None:
    """The name of one that searches along a direction in all the parameters, by running the model again."""
    for each in optimizers_in(optimizer):
        closure = inspect.signature(type(each).step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            return type(each).__name__
    return None
