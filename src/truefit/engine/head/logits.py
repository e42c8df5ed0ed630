"""Logits that are not computed unless something other than a cross-entropy reads them."""

import inspect
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from truefit.core import torch_private, tree
from truefit.core.absent import Offloaded
from truefit.core.errors import warn
from truefit.core.state import identical
from truefit.engine.head import chunks
from truefit.engine.tracing.rows import plain_name

_FACTS = frozenset(
    [
        "shape",
        "size",
        "ndim",
        "dim",
        "numel",
        "nelement",
        "len",
        "dtype",
        "device",
        "layout",
        "element_size",
        "requires_grad",
        "is_floating_point",
        "is_complex",
        "is_cpu",
        "is_cuda",
        "is_sparse",
        "is_nested",
        "hash",
    ]
)
_CASTS = frozenset(("float", "double", "to", "contiguous"))
_RESHAPES = frozenset(("view", "reshape", "flatten"))
_SWAPS = frozenset(("transpose", "permute", "movedim", "swapaxes"))
_READ_THE_GRADIENT = frozenset(("register_hook", "retain_grad", "grad", "backward"))
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)
_WORTH_A_WARNING = 2**24  # bytes


@dataclass
class Terms:
    """What the calls of one pass share."""

    has_room: bool
    refusal: str | None = None
    chunked: bool = False

    def refuse(self, cause: str) -> NoReturn:
        self.refusal = cause
        raise chunks.cannot_chunk(cause)


class Projection:
    """One call of the output layer, put off.

    Attributes:
        bypassed: whether a loss has been computed without the logits.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, terms: Terms) -> None:
        self.hidden, self.weight, self.bias, self.terms = hidden, weight, bias, terms
        self.with_gradient, self.bypassed, self.made = torch.is_grad_enabled(), False, False
        self._versions, self._sample = self._versions_now(), self._sample_now()
        self._views: list[weakref.ref[Logits]] = []

    def logits(self) -> "Logits":
        shape = self.hidden.shape[:-1]
        positions = torch.arange(math.prod(shape), device=self.hidden.device).view(*shape, 1)
        return self.view(positions, len(shape), self.hidden.dtype, lambda: F.linear(*self.operands()))

    def view(self, positions: Tensor, axis: int, dtype: torch.dtype, make: Callable[[], Tensor]) -> "Logits":
        shape = (*positions.shape[:axis], len(self.weight), *positions.shape[axis + 1 :])
        logits = _Unmade.apply(shape, dtype, self.hidden, self.weight, self.bias).as_subclass(Logits)
        logits.projection, logits.positions, logits.axis, logits.make = self, positions, axis, make
        self._views.append(weakref.ref(logits))
        return logits

    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        if self._versions_now() != self._versions or not identical(self._sample_now(), self._sample):
            self.terms.refuse("the output layer's input or weight is changed in place before its result is used")
        return self.hidden, self.weight, self.bias

    def make(self) -> None:
        """Computes the logits and every view of them at once, as they would have been, so that they share memory."""
        if not self.made:
            if not self.terms.has_room:
                self.terms.refuse("the logits are read or kept, and the plan has no room for them")
            if self.hidden.nbytes // self.hidden.shape[-1] * len(self.weight) >= _WORTH_A_WARNING:
                warn("The logits are read or kept, so they are computed whole, and chunked_loss=True saves no memory.")
            with torch.set_grad_enabled(self.with_gradient), torch.autocast(self.hidden.device.type, enabled=False):
                for view in self._views:
                    if (logits := view()) is not None:
                        logits.made = logits.make()
            self.made = True

    def _versions_now(self) -> list[int]:
        operands = [t for t in (self.hidden, self.weight, self.bias) if t is not None]
        return [t.backing.writes if isinstance(t, Offloaded) else torch_private.version(t) for t in operands]

    def _sample_now(self) -> Tensor:
        """A write through `.data` has no version. One to a whole row or column shows in the first of the other."""
        with (
            torch_private.function_modes_off(),
            torch.no_grad(),
            torch.autocast(self.hidden.device.type, enabled=False),
        ):
            given = (self.hidden, self.weight, self.bias)
            operands = [t.detach() for t in given if t is not None and not isinstance(t, Offloaded)]
            return torch.cat([part.flatten() for t in operands for part in (t[..., :1], t[(slice(1),) * (t.ndim - 1)])])


class Logits(Tensor):
    """It has a shape and no values. A function that is not known here is given the real ones instead.

    Attributes:
        positions: which hidden state each row of logits is of. It has their shape, but for a 1 at `axis`.
        axis: the dimension of the classes.
    """

    projection: Projection
    positions: Tensor
    axis: int
    make: Callable[[], Tensor]
    made: Tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, in_place) = kwargs or {}, plain_name(function)
        own = [tensor for tensor in tree.tensors((args, kwargs)) if isinstance(tensor, Logits)]
        with torch_private.function_modes_off():
            if len(own) == 1 and args and args[0] is own[0] and not (in_place or own[0].projection.made):
                if name in _FACTS:
                    return function(*args, **kwargs)
                if (result := _put_off(function, name, own[0], args[1:], kwargs)) is not None:
                    return result
            for logits in own:
                if logits.projection.bypassed and name in _READ_THE_GRADIENT:
                    logits.projection.terms.refuse("the gradient of the logits is asked for")
                logits.projection.make()
        args, kwargs = tree.map_tensors(lambda t: t.made if isinstance(t, Logits) else t, (args, kwargs))
        result = function(*args, **kwargs)
        return next((logits for logits in own if result is logits.made), result)  # as after a change in place

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        logits = next(tensor for tensor in tree.tensors((args, kwargs)) if isinstance(tensor, Logits))
        logits.projection.terms.refuse("the logits go into a script, a transform, a recomputed block or a constructor")


class _Unmade(torch.autograd.Function):
    """Code that reaches the logits behind torch's back cannot go backwards from them."""

    @staticmethod
    def forward(ctx: Any, shape: tuple[int, ...], dtype: torch.dtype, hidden: Tensor, *_: Tensor | None) -> Tensor:
        return hidden.new_full((), math.nan, dtype=dtype).expand(shape)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise chunks.cannot_chunk("the logits go into a custom autograd.Function, a backward hook or a script")


def _put_off(function: Any, name: str, logits: Logits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The function's result without the values of the logits, if it can be had."""
    if torch.is_grad_enabled() != logits.projection.with_gradient:
        return None
    if function is F.cross_entropy:
        return _cross_entropy(logits, _CROSS_ENTROPY.bind(logits, *args, **kwargs))
    positions, axis, dtype = logits.positions, logits.axis, logits.dtype
    last = axis == logits.ndim - 1
    if name in _CASTS and "memory_format" not in kwargs:
        cast = function(torch.empty(0, dtype=dtype, device=logits.device), *args, **kwargs)
        if cast.device != logits.device or cast.dtype not in (dtype, torch.float32, torch.float64):
            return None
        dtype = cast.dtype
    elif name in _RESHAPES and last and not any(isinstance(a, torch.dtype) for a in (*args, *kwargs.values())):
        result = function(torch.empty(()).expand(logits.shape), *args, **kwargs)  # with strides of 0, nothing is copied
        if result.shape[-1:] != logits.shape[-1:]:
            return None
        positions, axis = positions.reshape(*result.shape[:-1], 1), result.ndim - 1
    elif name in _SWAPS:
        marker = torch.empty([1 + (dim == axis) for dim in range(logits.ndim)])
        positions, axis = function(positions, *args, **kwargs), function(marker, *args, **kwargs).shape.index(2)
    elif name == "getitem" and last and _keeps_the_classes(args[0], logits.ndim):
        positions = positions[args[0]]
        axis = positions.ndim - 1
        args = tree.map_tensors(Tensor.clone, args)  # a mask may be changed later
    else:
        return None
    return logits.projection.view(positions, axis, dtype, lambda: function(logits.made, *args, **kwargs))


def _keeps_the_classes(index: Any, ndim: int) -> bool:
    """Whether it takes all of the last dimension, and no position twice."""
    parts = index if isinstance(index, tuple) else (index,)
    masks = [part for part in parts if type(part) is Tensor and part.dtype == torch.bool and part.ndim]
    plain = [part for part in parts if type(part) in (int, slice)]
    dots = [part for part in parts if part is Ellipsis]
    if not parts or len(masks) + len(plain) + len(dots) < len(parts) or len(masks) > 1:
        return False
    if isinstance(parts[-1], slice) and parts[-1] == slice(None):
        return True
    return (parts[-1] is Ellipsis or not dots) and len(plain) + sum(mask.ndim for mask in masks) < ndim


def _cross_entropy(logits: Logits, call: inspect.BoundArguments) -> Tensor | None:
    call.apply_defaults()
    given, projection = call.arguments, logits.projection
    labels, reduction = given["target"], given["reduction"]
    if logits.axis != 1 or any(given[name] is not None for name in ("weight", "size_average", "reduce")):
        return None
    if type(labels) is not Tensor or labels.dtype != torch.int64 or labels.shape != logits.positions.squeeze(1).shape:
        return None
    hidden, weight, bias = projection.operands()
    trained = projection.with_gradient and any(t is not None and t.requires_grad for t in (weight, bias))
    if reduction not in ("mean", "sum", *["none"] * (not trained)) or not 0 <= given["label_smoothing"] <= 1:
        return None
    projection.bypassed = projection.terms.chunked = True
    targets = chunks.Targets(
        logits.positions.flatten(), labels.flatten().clone(), given["ignore_index"], given["label_smoothing"], reduction
    )
    wide = torch.promote_types(logits.dtype, torch.float32)
    loss = chunks.cross_entropy(hidden.reshape(-1, hidden.shape[-1]), weight, bias, targets, wide)
    loss = loss if torch.is_autocast_enabled(hidden.device.type) else loss.to(logits.dtype)
    return loss.view(labels.shape) if reduction == "none" else loss
