"""Running any operator on offloaded tensors. They are read, torch's own kernel runs, and what it wrote goes back."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from truefit.core import torch_private, tree
from truefit.core.absent import Offloaded
from truefit.core.errors import PlanError
from truefit.offload import tiles
from truefit.offload.derived import Joined
from truefit.offload.storage import WHOLE, Storage

aten = torch.ops.aten

# Operators of truefit's own, whose Python kernels work tile by tile.
KERNELS: dict[Any, Callable[..., Any]] = {}

_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_READ_NO_VALUES = ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like")
_BLANKS = ("empty_like", "zeros_like", "new_empty", "new_empty_strided", "new_zeros")
_OVERWRITE = ("copy_", "zero_", "fill_")
_PRODUCTS = ("mm", "addmm", "bmm", "convolution", "convolution_backward")
_MOST_RUNS = 1024  # of each part of a joined tensor, at a read each
_ALIGNMENT = 64  # elements. A kernel may round differently at another alignment


def run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, first = torch_private.operator_name(op), args[0] if args else None
    if torch_private.is_faking():
        raise NotImplementedError("An offloaded tensor cannot be faked.")
    if kernel := KERNELS.get(op) or torch_private.composite_kernel(op):
        return kernel(*args, **kwargs)
    if isinstance(first, Offloaded) and (result := _without_reading(op, name, first, args[1:], kwargs)) is not None:
        return result
    if name == "set_":
        return op(*tree.map_tensors(lambda t: in_memory(t) if isinstance(t, Offloaded) else t, args), **kwargs)
    if op in (aten.cat.default, aten.stack.default) and (result := _joined(op, args, kwargs)) is not None:
        return result
    if name.startswith(("_foreach_", "_fused_")) and isinstance(first, list) and len(first) > 1:
        return _one_by_one(op, args, kwargs)
    own = [tensor for tensor in tree.tensors((args, kwargs)) if isinstance(tensor, Offloaded)]
    large = next((tensor for tensor in own if tiles.is_large(tensor)), None)
    if large is not None and (result := tiles.run(op, name, large, args, kwargs)) is not NotImplemented:
        return result
    return _in_memory(op, name, own, args, kwargs)


def in_memory(tensor: Offloaded) -> Tensor:
    """A plain view of it. Its storage stays in memory from now on: the exact way out where there is no other."""
    with torch.inference_mode(False):
        return view_in(tensor.backing.keep_in_memory(), 0, tensor)


def form_of(tensor: Tensor) -> Tensor:
    """The same view of a storage on the meta device."""
    backing = tensor.backing  # type: ignore[attr-defined]
    flat = torch.empty(backing.count * backing.dtype.itemsize // tensor.itemsize, dtype=tensor.dtype, device="meta")
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _without_reading(op: Any, name: str, tensor: Offloaded, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op.is_view or name in _UNDECLARED_VIEWS:
        forms = op(form_of(tensor), *args, **kwargs)
        if any(form.is_complex() or form.is_neg() for form in tree.tensors(forms)):  # a sign would be only in the view
            return op(in_memory(tensor), *args, **kwargs)
        return tree.map_tensors(lambda form: tensor.on(tensor.backing, form), forms)
    if name == "detach_":
        return tensor
    if torch.Tag.inplace_view in op.tags:
        raise PlanError(f"{name} cannot reshape an offloaded tensor in place. Assign the result to its .data.")
    device = torch.empty(0, device=kwargs["device"]).device if kwargs.get("device") else tensor.device
    if name in _READ_NO_VALUES or name.startswith("new_"):
        if name in _BLANKS and device == tensor.device:
            form = op(form_of(tensor), *args, **kwargs | {"device": torch.device("meta")})
            if form.numel() > WHOLE and torch_private.is_compact(form):
                return tensor.zeros(form)
        return op(form_of(tensor), *args, **kwargs | {"device": device})
    if name in ("clone", "_to_copy") and (_is_whole(tensor) or device.type == "meta") and not kwargs.get("pin_memory"):
        form = op(form_of(tensor), *args, **kwargs | ({"device": torch.device("meta")} if "device" in kwargs else {}))
        if device.type == "meta":
            return form
        if form.stride() == tensor.stride() and form.is_floating_point() and form.itemsize > 1:
            return tensor.on(tensor.backing.copy(form.dtype, device), form)
    source = args[0] if name == "copy_" and isinstance(args[0], Offloaded) else None
    is_alike = source is not None and (source.shape, source.stride()) == (tensor.shape, tensor.stride())
    if source is not None and is_alike and _is_whole(source) and _is_whole(tensor):
        tensor.backing.adopt(source.backing)
        return tensor
    return None


def _joined(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """transformers joins the experts of a layer as it loads them."""
    parts, dim = args[0], (*args[1:], kwargs.get("dim", 0))[0]
    if not all(isinstance(part, Offloaded) and _is_whole(part) and part.is_contiguous() for part in parts):
        return None
    form, first = op([form_of(part) for part in parts], dim), parts[0]
    runs = math.prod(form.shape[: dim % form.ndim])
    if runs > _MOST_RUNS or not form.is_contiguous() or any(part.dtype != form.dtype for part in parts):
        return None
    block = Joined([part.backing.copy(part.dtype, part.device) for part in parts], runs)
    return first.on(Storage(block, form.numel(), form.dtype, first.device, first.backing.tier), form)


def _is_whole(tensor: Offloaded) -> bool:
    backing = tensor.backing
    return (tensor.numel(), tensor.dtype) == (backing.count, backing.dtype) and torch_private.is_compact(tensor)


def _one_by_one(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A list operator, which would otherwise need all its tensors in memory at once."""
    count, results = len(args[0]), []
    listed = [
        name == "scalars" or (isinstance(value, list) and len(value) == count)
        for name, value in zip(torch_private.argument_names(op), args, strict=False)
    ]
    for index in range(count):
        own = [value[index : index + 1] if is_list else value for value, is_list in zip(args, listed, strict=True)]
        like = own[0][0]
        for result in op(*own, **kwargs) or ():
            stays_out = isinstance(like, Offloaded) and like.backing.tier.is_caching and result.shape == like.shape
            results.append(like.zeros(result).copy_(result) if stays_out and type(result) is Tensor else result)
    return results or None


def _in_memory(op: Any, name: str, own: list[Offloaded], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    targets = tree.tensors(list(torch_private.written_arguments(op, args, kwargs)))
    written = [tensor for tensor in targets if isinstance(tensor, Offloaded)]
    changed = {tensor.backing for tensor in written}
    views: dict[int, Tensor] = {}
    loaded: dict[Storage, tuple[int, Tensor]] = {}
    fresh = 0
    with ExitStack() as buffers:
        for backing in dict.fromkeys(tensor.backing for tensor in own):
            users = [tensor for tensor in own if tensor.backing is backing]
            start, stop = min(_span(user)[0] for user in users), max(_span(user)[1] for user in users)
            if stop - start > max(WHOLE, 2 * sum(user.numel() for user in users)) and backing not in changed:
                views |= {id(user): tiles.gathered(user) for user in users}  # such as a column of a large matrix
                continue
            is_overwritten = name in _OVERWRITE and backing in changed and len(users) == 1
            if is_overwritten and torch_private.is_compact(users[0]) and users[0].dtype == backing.dtype:
                flat = torch.empty(stop - start, dtype=backing.dtype, device=backing.device)
            else:
                start, reuses = start - start % _ALIGNMENT, name in _PRODUCTS and not changed
                buffer = backing.tier.buffer(stop - start, backing.dtype, backing.device) if reuses else None
                flat = backing.read(start, stop, buffer and buffers.enter_context(buffer))
                fresh += flat.nbytes * (buffer is None or stop - start > WHOLE)
            loaded[backing] = start, flat
            views |= {id(user): view_in(flat, start, user) for user in users}
        tier = own[0].backing.tier
        tier.most_read = max(tier.most_read, fresh * (not tier.is_caching))
        args, kwargs = tree.map_tensors(lambda tensor: views.get(id(tensor), tensor), (args, kwargs))
        result = op(*args, **kwargs)
    if any(views[id(tensor)].shape != tensor.shape for tensor in written):
        raise PlanError(f"{name} cannot resize an offloaded tensor. Assign the result to its .data.")
    for backing in changed:
        backing.write(*loaded[backing])
    originals = {id(views[id(tensor)]): tensor for tensor in written}
    return tree.map_tensors(lambda tensor: originals.get(id(tensor), tensor), result) if written else result


def _span(tensor: Offloaded) -> tuple[int, int]:
    """The elements of its storage from its first to its last."""
    first, unit = int(tensor.storage_offset()), tensor.backing.dtype.itemsize
    stop, count = first + tiles.reach_of(tensor), tensor.backing.count
    return min(first * tensor.itemsize // unit, count), min(-(-stop * tensor.itemsize // unit), count)


def view_in(flat: Tensor, start: int, tensor: Offloaded) -> Tensor:
    skipped = (flat.storage_offset() - start) * flat.itemsize // tensor.itemsize
    view = torch.empty(0, dtype=tensor.dtype, device=flat.device)
    return view.set_(flat.untyped_storage(), int(tensor.storage_offset() + skipped), tensor.shape, tensor.stride())
