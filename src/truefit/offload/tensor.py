"""A tensor with no memory, which any operator can use. Autograd saves it, and not its values."""

import copy
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truefit.core import torch_private
from truefit.core.absent import Offloaded
from truefit.offload import matrices, operators
from truefit.offload.blocks import Zeros
from truefit.offload.storage import WHOLE, Storage


class OffloadedTensor(Offloaded):
    backing: Storage

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch_private.function_modes_off():
            return operators.run(op, args, kwargs or {})

    def on(self, backing: Storage, form: Tensor) -> "OffloadedTensor":
        with torch.inference_mode(self.is_inference()):  # a view shares its base's version
            return wrap(backing, form.shape, form.stride(), int(form.storage_offset()), form.dtype)

    def zeros(self, form: Tensor) -> "OffloadedTensor":
        return self.on(Storage(Zeros(), form.numel(), form.dtype, self.device, self.backing.tier), form)

    def loaded(self) -> Tensor:
        """A plain copy, outside the graph."""
        with torch_private.modes_off():
            return torch.empty_like(operators.form_of(self), device=self.device).copy_(self.detach())

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        with torch_private.modes_off():
            if not isinstance(value, OffloadedTensor):
                flat = value.detach().as_strided((value.untyped_storage().nbytes() // value.itemsize,), (1,), 0)
                value = self.on(Storage.borrowing(flat, self.backing.tier), value)
            Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.backing = value.backing

    # These would read its memory with no operator.
    def tolist(self) -> Any:
        return self.loaded().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.loaded().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False  # it is a copy, so a change would be lost
        return array

    def data_ptr(self) -> int:
        """No address, but libraries compare it to find tied weights."""
        return int(self.storage_offset()) * self.itemsize - (self.backing.number << 42)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"offloaded tensor(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy({k: v for k, v in vars(self).items() if k != "backing"}, memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        values = self.loaded().requires_grad_(self.requires_grad)
        plain = nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values
        return plain.__reduce_ex__(protocol)


class TiledMatrix(OffloadedTensor):
    """One that is too large to hold. So is its gradient, which autograd's own formulas would make whole."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(kind, OffloadedTensor) or kind is Tensor for kind in types):
            return NotImplemented
        with torch_private.subclass_functions_off():
            tiled: Any = {F.linear: matrices.linear, F.embedding: matrices.embedding}.get(function)
            if tiled is not None and torch.is_grad_enabled() and not torch_private.in_function_transform():
                return tiled(*args, **(kwargs or {}))
            return function(*args, **(kwargs or {}))


def wrap(
    backing: Storage, shape: Sequence[int], stride: Sequence[int], offset: int = 0, dtype: torch.dtype | None = None
) -> OffloadedTensor:
    _watch_assignments()
    kind = TiledMatrix if len(shape) == 2 and shape[0] * shape[1] > WHOLE else OffloadedTensor
    tensor = torch_private.without_memory(kind, shape, stride, offset, dtype or backing.dtype, backing.device)
    tensor.backing = backing
    return tensor


def _memory_for(plain: Tensor, data: Tensor) -> Tensor | None:
    """For `plain.data = offloaded`, which would leave a tensor that points nowhere."""
    if isinstance(data, Offloaded) and not isinstance(plain, Offloaded):
        return operators.view_in(data.backing.keep_in_memory(), 0, data)
    return None


@cache
def _watch_assignments() -> object:
    """From the first offloaded tensor on. It changes nothing for other tensors."""
    return torch_private.before_data_is_assigned(_memory_for)
