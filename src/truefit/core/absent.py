"""Stand-ins for tensors whose values are somewhere else: in another process, or in a file."""

import math
from collections.abc import Hashable, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from truefit.core.torch_private import NO_TORCH_FUNCTION

_storages: WeakSet[torch.UntypedStorage] = WeakSet()


class Offloaded(Tensor):
    """Its values are in its `backing`, and any operator can use them. `truefit.offload` has the workings."""

    backing: Any
    __torch_function__ = NO_TORCH_FUNCTION

    def on(self, backing: Any, form: Tensor) -> "Offloaded":
        """A view of that storage, with the sizes, strides, offset and dtype of `form`."""
        raise NotImplementedError

    def zeros(self, form: Tensor) -> "Offloaded":
        """A new one in the same tier."""
        raise NotImplementedError


def is_dense(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_nested


def is_strided(value: Any) -> bool:
    """Whether it is an ordinary tensor or parameter, in memory or offloaded."""
    return is_dense(value) or isinstance(value, Offloaded)


def memory_behind(tensor: Tensor) -> Any:
    """The same object for all views of a strided tensor, wherever its values are."""
    return tensor.backing if isinstance(tensor, Offloaded) else tensor.untyped_storage()


def view_of(tensor: Tensor) -> Hashable:
    """Equal for tensors that are the same memory."""
    start = (tensor.backing, tensor.storage_offset()) if isinstance(tensor, Offloaded) else tensor.data_ptr()
    return tensor.device, start, tensor.shape, tensor.stride()


def absent(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """It takes no memory, and is NaN, so that any use of it shows."""
    value = torch.full((), math.nan if dtype.is_floating_point or dtype.is_complex else 0, dtype=dtype, device=device)
    _storages.add(value.untyped_storage())
    return value.expand(*shape) if shape else value


def is_absent(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and bool(_storages) and tensor.untyped_storage() in _storages


def set_values(tensor: Tensor, values: Tensor) -> None:
    """Like assigning `.data`, and also to and from the meta device. Whoever holds the tensor sees the change."""
    if tensor.is_meta == values.is_meta:
        tensor.data = values
        return
    other = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values.detach()
    vars(other).update(vars(tensor))
    torch.utils.swap_tensors(tensor, other)
