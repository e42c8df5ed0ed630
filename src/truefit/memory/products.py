"""A pass that allocates what a real one does, without the arithmetic that takes its time."""

from typing import Any

import torch

from truefit.core.torch_private import TorchDispatchMode

aten = torch.ops.aten
_LEFT = {aten.mm.default: 0, aten.mm.out: 0, aten.addmm.default: 1}  # where the left matrix is among the arguments
_LEAST_WORK = 2**26  # multiplications. A router's product is smaller, so experts are still picked by real values


class ProductsSkipped(TorchDispatchMode):
    """Large matrix products come out as zeros."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in _LEFT:
            left, right = args[_LEFT[op] : _LEFT[op] + 2]
            if left.layout == right.layout == torch.strided and left.numel() * right.shape[1] >= _LEAST_WORK:
                shape = len(left), right.shape[1]
                return kwargs["out"] if "out" in kwargs else torch.zeros(shape, dtype=left.dtype)
        return op(*args, **kwargs)
