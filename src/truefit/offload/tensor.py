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
from truefit.core.errors import warn
from truefit.offload import matrices, operators
from truefit.offload.blocks import Zeros
from truefit.offload.storage import WHOLE, Storage


def _loading(method: Any) -> Any:
    def call(tensor: "OffloadedTensor", *args: Any, **kwargs: Any) -> Any:
        tensor.with_memory()
        return method(tensor, *args, **kwargs)

    return call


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

    def with_memory(self) -> Tensor:
        """Loads it for good, and returns a plain view of it."""
        if not self.backing.is_in_memory and self.backing.count > WHOLE:
            warn("Code that reads a tensor's memory directly has loaded an offloaded one, which then stays in memory.")
        with torch_private.modes_off():
            torch_private.give_memory(self, plain := operators.in_memory(self))
        return plain

    # These would go to its memory with no operator.
    untyped_storage, apply_, map_, map2_, __dlpack__ = map(
        _loading, (Tensor.untyped_storage, Tensor.apply_, Tensor.map_, Tensor.map2_, Tensor.__dlpack__)
    )

    def set_(self, *source: Any, **options: Any) -> Tensor:
        is_tensor = len(source) == 1 and isinstance(source[0], Tensor)
        self.data = source[0] if is_tensor else self.new_empty(0).set_(*source, **options)
        return self

    def __copy__(self) -> Tensor:
        twin = self.detach().requires_grad_(self.requires_grad)
        vars(twin).update(vars(self))
        return twin

    def tolist(self) -> Any:
        return self.loaded().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.loaded().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False  # it is a copy, so a change would be lost
        return array

    def data_ptr(self) -> int:
        """Libraries compare it to find tied weights. Unless it has memory, it is no address."""
        if self.backing.is_in_memory:
            return self.with_memory().data_ptr()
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


def _before_assigning(plain: Tensor, data: Tensor) -> None:
    """`plain.data = offloaded` would leave a tensor that points nowhere."""
    if isinstance(data, OffloadedTensor) and not isinstance(plain, Offloaded):
        data.with_memory()


@cache
def _watch_assignments() -> object:
    """From the first offloaded tensor on. It changes nothing for other tensors."""
    return torch_private.before_data_is_assigned(_before_assigning)
