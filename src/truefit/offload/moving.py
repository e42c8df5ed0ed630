"""Moving a tensor out of memory and back. It stays the same object, so a model and an optimizer keep holding it."""

import torch
from torch import Tensor, nn

from truefit.core import torch_private
from truefit.core.absent import is_absent, is_dense
from truefit.offload.blocks import Zeros
from truefit.offload.derived import PlusProduct
from truefit.offload.operators import in_memory
from truefit.offload.storage import TILE, WHOLE, Storage, Tier
from truefit.offload.tensor import OffloadedTensor, wrap

_LEAST_VECTOR = 2**18  # elements. Biases and norms are not worth a read each


def is_worth_offloading(tensor: Tensor) -> bool:
    """Of a tensor that is in memory or is not."""
    plain = isinstance(tensor, OffloadedTensor) or (is_dense(tensor) and not is_absent(tensor))
    if not (plain and tensor.is_floating_point() and tensor.itemsize > 1 and torch_private.is_compact(tensor)):
        return False
    return tensor.numel() >= (2 if tensor.ndim > 1 else _LEAST_VECTOR)


def zeros(form: Tensor, device: torch.device, tier: Tier) -> OffloadedTensor:
    """With the shape, strides and dtype of a compact tensor."""
    return wrap(Storage(Zeros(), form.numel(), form.dtype, device, tier), form.shape, form.stride())


def offloaded(tensor: Tensor, tier: Tier) -> OffloadedTensor:
    """A copy of a compact tensor."""
    with torch_private.modes_off():
        copy = zeros(tensor, tensor.device, tier)
        flat = tensor.detach().as_strided((tensor.numel(),), (1,))
        copy.backing.write(0, flat.clone() if tier.is_caching and len(flat) <= WHOLE else flat)
    return copy


def can_move_out(tensor: Tensor) -> bool:
    """Not if anything else has its memory, which would no longer follow its changes."""
    is_free = type(tensor) in (Tensor, nn.Parameter) and is_worth_offloading(tensor) and tensor.is_leaf
    return is_free and torch_private.can_swap(tensor) and torch_private.memory_users(tensor) == 1


def move_out(tensor: Tensor, tier: Tier, earlier: OffloadedTensor | None = None) -> None:
    """If it still has the values of `earlier`, such as those in its source file, nothing is written."""
    if isinstance(tensor, OffloadedTensor):
        tensor.backing.tier = tier
    elif can_move_out(tensor):
        with torch_private.modes_off():
            same = earlier is not None and earlier.device == tensor.device and _same_bits(earlier, tensor.detach())
            copy = earlier.clone() if earlier is not None and same else offloaded(tensor, tier)
        assert isinstance(copy, OffloadedTensor)
        copy.backing.tier = tier
        _become(tensor, copy)


def move_in(tensor: Tensor) -> None:
    if isinstance(tensor, OffloadedTensor):
        with torch_private.modes_off():
            values = in_memory(tensor)  # which its other views go on sharing
        if tensor.is_leaf and torch_private.can_swap(tensor):
            _become(tensor, values)


def _same_bits(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.stride(), a.dtype) != (b.shape, b.stride(), b.dtype):
        return False
    flats = (tensor.as_strided((tensor.numel(),), (1,)).split(TILE) for tensor in (a, b))
    return all(torch.equal(x.view(torch.uint8), y.view(torch.uint8)) for x, y in zip(*flats, strict=True))


def _become(tensor: Tensor, values: Tensor) -> None:
    is_parameter, gradient, trained = isinstance(tensor, nn.Parameter), tensor.grad, tensor.requires_grad
    with torch_private.modes_off(), torch.inference_mode(False):
        other = nn.Parameter(values, trained) if is_parameter else values.detach().requires_grad_(trained)
    vars(other).update({name: value for name, value in vars(tensor).items() if name not in ("backing", "_is_param")})
    if tensor.grad_dtype != tensor.dtype:
        other.grad_dtype = tensor.grad_dtype
    torch_private.swap(tensor, other)
    tensor.grad = gradient


def add_product(matrix: OffloadedTensor, left: Tensor, right: Tensor, scale: float) -> None:
    """To an offloaded, contiguous matrix, in place. Nothing is written, so merging an adapter takes no disk."""
    matrix.backing.start_from(PlusProduct(matrix, left, right, scale))
