"""What torch functions do to the rows of a batch.

Inside a model, a function that is not listed here is taken to keep rows apart, and the Engine's check tests that.
Inside a `loss` nothing is taken on trust, since two passes are always exact there.
"""

import enum
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truefit.core.devices import for_float64


class Layout(enum.Enum):
    FIRST = enum.auto()  # the rows run along dimension 0, maybe flattened with later ones
    UNKNOWN = enum.auto()
    SINGLE = enum.auto()  # the tensor belongs to one row, as in a Python loop over the batch


@dataclass(frozen=True, slots=True)
class Rows:
    """The mark of a tensor that depends on the batch. `mixed` says where one row came to depend on another."""

    layout: Layout
    mixed: str | None = None
    picked: bool = False  # by a mask or indices, so that its size depends on the data
    learned: bool = False  # a weight has a gradient through it, or would have outside validation


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _dims(position: int, default: int | None, names: str) -> dict[str, tuple[int, int | None]]:
    return dict.fromkeys(names.split(), (position, default))


# Name → the position of `dim` among the arguments, and its default. None is every dimension.
SUMS = _dims(1, None, "sum mean nansum nanmean count_nonzero")
_EXTREMES = _dims(1, None, "max min amax amin aminmax argmax argmin median nanmedian")
_STATISTICS = (
    _EXTREMES
    | _dims(1, None, "std var std_mean var_mean prod logsumexp softmax log_softmax softmin")
    | _dims(1, None, "cumsum cumprod cummax cummin logcumsumexp flip")
    | _dims(1, -1, "sort argsort mode")
    | _dims(2, None, "norm vector_norm quantile nanquantile roll")
    | _dims(2, -1, "topk kthvalue diff")
    | _dims(2, 1, "normalize cosine_similarity")
)
_ALONG = (
    SUMS
    | _STATISTICS
    | _dims(1, None, "any all gather index_select scatter scatter_add select narrow unsqueeze unflatten")
    | _dims(1, 0, "cat concat concatenate stack unbind")
    | _dims(2, 0, "chunk split")
    | _dims(2, None, "take_along_dim")
)
_RESHAPES = _names("view reshape flatten ravel squeeze view_as reshape_as")
_SWAPS = _names("transpose swapaxes swapdims movedim moveaxis")
_ELEMENTWISE = _names(
    "to type type_as float double half bfloat16 long int bool cpu cuda contiguous detach data requires_grad "
    "zeros_like ones_like full_like empty_like expand expand_as broadcast_to masked_fill where "
    "rsub rdiv rpow truediv rtruediv floordiv mod and or xor invert logsigmoid log_sigmoid softplus"
)
_FIRST_ARGUMENT_ONLY = _names("linear embedding one_hot matmul mm pad interpolate pairwise_distance")
# These read the shape, dtype or device of their other arguments, and not their values.
READS_ONE = _names("to type_as view reshape expand view_as reshape_as expand_as")
READS_NONE = _names("new_zeros new_ones new_full new_empty arange zeros ones empty eye")


def plain_name(function: Any) -> tuple[str, bool]:
    """The function's name without decoration, and whether it changes its first argument."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(function.__self__, "__name__", ""), False
    return _plain_name(name)


@cache
def _plain_name(name: str) -> tuple[str, bool]:
    if name in _IN_PLACE_OPERATORS:
        return name.strip("_").removeprefix("i"), True
    in_place = name.endswith("_") and not name.endswith("__")
    return name.strip("_").removeprefix("linalg_").removeprefix("special_"), in_place


_IN_PLACE_OPERATORS = _names(
    "__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__ __iand__ __ior__ "
    "__ixor__"
)


def acts_on(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], ndim: int) -> set[int] | None:
    """The dimensions that a function works along, or None if it is not of that kind."""
    if name not in _ALONG:
        return None
    position, default = _ALONG[name]
    dim = next((kwargs[key] for key in ("dim", "axis", "dims") if key in kwargs), default)
    if len(args) > position:
        dim = args[position:] if name == "flip" and isinstance(args[position], int) else args[position]
    if isinstance(dim, Tensor) or "other" in kwargs:  # max(a, b)
        return None
    if dim is None or isinstance(dim, bool) or dim in ((), []):
        return set(range(max(ndim, 1)))
    ndim = max(ndim + (name in ("unsqueeze", "stack")), 1)
    return {d % ndim for d in (dim if isinstance(dim, tuple | list) else (dim,)) if isinstance(d, int)}


def crosses_rows(dims: set[int], tensor: Tensor, rows: Rows) -> bool:
    if rows.layout is Layout.SINGLE:
        return False
    return len(dims) >= tensor.ndim or (rows.layout is Layout.FIRST and 0 in dims)


def picks(name: str, sources: list[tuple[Tensor, Rows]]) -> bool:
    by_data = name in ("masked_select", "nonzero", "argwhere") or (name == "where" and len(sources) == 1)
    return by_data or (name == "getitem" and any(t.dtype == torch.bool for t, _ in sources))


def tallies(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], rows: Tensor) -> bool:
    """Whether the function adds up rows in fixed bins, as a load-balancing term does with each expert's tokens."""
    if name == "histc":
        bounds = dict(zip(("bins", "min", "max"), args[1:], strict=False)) | kwargs
        return bounds.get("min", 0) != bounds.get("max", 0)
    if name == "bincount":
        return bool(kwargs.get("minlength", args[2] if len(args) > 2 else 0))
    return name == "scatter_add" and bool(args) and args[0] is not rows and args[0].ndim == 1


def sums_products(name: str, result: Tensor, *, strict: bool) -> bool:
    """Whether the function is a dot product. A full `einsum` may also be a product of sums, which the check finds."""
    return result.ndim == 0 and (name in ("dot", "vdot", "matmul", "inner") or (name == "einsum" and not strict))


def is_statistic(name: str, tensor: Tensor) -> bool:
    """Sorting and counting integers is how rows are routed to experts or packed, which mixes nothing."""
    return name in (_STATISTICS if tensor.is_floating_point() else _EXTREMES)


def is_elementwise(name: str) -> bool:
    return name in _ELEMENTWISE or _is_pointwise(name)


def carried_on(name: str, args: tuple[Any, ...], marked: list[tuple[Tensor, Any]], result: Any) -> Rows | None:
    """The result's mark in the usual case: a linear layer or an elementwise function of unmixed, leading rows."""
    if type(result) is not Tensor or not _works_on_each_row(name):
        return None
    shape, picked, learned = result.shape, False, False
    for tensor, mark in marked:
        if type(mark) is not Rows or mark.layout is not Layout.FIRST or mark.mixed or tensor.ndim != len(shape):
            return None
        if not shape or tensor.shape[0] != shape[0] or (name == "linear" and (len(shape) < 2 or marked[1:])):
            return None
        picked, learned = picked or mark.picked, learned or mark.learned
    if name == "linear" and not (args and args[0] is marked[0][0]):
        return None
    if result.requires_grad:
        return Rows(Layout.FIRST, None, picked, True)
    learned = learned or any(isinstance(argument, nn.Parameter) for argument in args)
    return Rows(Layout.FIRST, None, picked, learned and result.is_floating_point())


@cache
def _works_on_each_row(name: str) -> bool:
    has_a_rule = name in _ALONG or name == "where" or any(loss.__name__ == name for loss in _loss_defaults())
    return name == "linear" or (_is_pointwise(name) and not has_a_rule)


def follow(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], sources: list[tuple[Tensor, Rows]], result: Tensor
) -> tuple[Layout, bool]:
    """Where the rows are in the result, and whether the function is known to keep them apart."""
    tensor, rows = sources[0]
    dims = acts_on(name, args, kwargs, tensor.ndim)
    if all(mark.layout is Layout.SINGLE for _, mark in sources):
        joins = name in ("stack", "cat", "concat", "concatenate", "pad_sequence", "setitem")
        return Layout.UNKNOWN if joins else Layout.SINGLE, False
    first = rows.layout is Layout.FIRST and tensor.ndim > 0
    subject = bool(args) and args[0] is tensor

    if name == "getitem" and subject:
        return _index(args[1], tensor, first, sources)
    if dims is not None and (0 in dims or not first):
        if first and name in ("select", "unbind"):
            return Layout.SINGLE, False
        keeps = first and name.startswith(("cat", "concat"))
        return Layout.FIRST if keeps else Layout.UNKNOWN, False
    if name in _RESHAPES:
        lost = not result.ndim or (len(tensor) > 1 and len(result) == 1 if first else True)
        squeezed = name == "squeeze" and first and len(tensor) == 1 and _squeezes_rows(args, kwargs, tensor.ndim)
        return Layout.UNKNOWN if lost or squeezed else Layout.FIRST, True
    if (moves := _moves_rows(name, args, kwargs, tensor.ndim)) is not None:
        return Layout.FIRST if first and not moves else Layout.UNKNOWN, True

    widens = name in ("embedding", "one_hot", "getitem", "unfold") or dims is not None
    aligned = [
        mark.layout is Layout.FIRST
        and source.shape[:1] == result.shape[:1] != ()
        and (widens or source.ndim >= result.ndim)
        for source, mark in sources
    ]
    layout = Layout.FIRST if any(aligned) and name != "einsum" else Layout.UNKNOWN
    if is_elementwise(name):
        return layout, all(aligned) or all(source.shape == result.shape for source, _ in sources)
    if name in _FIRST_ARGUMENT_ONLY:
        return layout, all(aligned) and subject and (len(sources) == 1 or name == "pairwise_distance")
    return layout, all(aligned) and dims is not None


def loss_arguments(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments by name, if the function is one of torch's losses."""
    if (defaults := _loss_defaults().get(function)) is None:
        return None
    arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    average, reduce = arguments.pop("size_average", None), arguments.pop("reduce", None)
    if average is not None or reduce is not None:
        arguments["reduction"] = "none" if reduce is False else "sum" if average is False else "mean"
    return arguments


def denominator(function: Callable[..., Tensor], arguments: dict[str, Any]) -> float | Tensor | None:
    """What one of torch's losses divided its total by. None if the total cannot be had back from the mean."""
    target, weight = arguments.get("target"), arguments.get("weight")
    if arguments["reduction"] == "batchmean":
        return len(arguments["input"]) if arguments["input"].ndim else 1
    if "ignore_index" in arguments and target is not None and not target.is_floating_point():
        ignored = -100 if arguments["ignore_index"] is None else arguments["ignore_index"]
        if weight is None and function in (F.cross_entropy, F.nll_loss) and for_float64(target.device).type != "cpu":
            return (target != ignored).sum(dtype=torch.float64)
        if weight is None:
            return int(torch.count_nonzero(target != ignored))
        kept = target[target != ignored]
        total = float(weight.detach().cpu().double()[kept.cpu().long()].sum())
        # Smoothing gives a loss to targets whose class weighs nothing, and their mean is then infinite.
        return None if total == 0 and len(kept) and arguments.get("label_smoothing") else total
    if function in (F.mse_loss, F.l1_loss) and weight is not None:
        return None if weight.requires_grad else float(weight.detach().cpu().double().sum())
    with torch.no_grad():
        return function(**{**arguments, "reduction": "none"}).numel()


@cache
def _loss_defaults() -> dict[Any, dict[str, Any]]:
    found = {f: inspect.signature(f).parameters for f in vars(F).values() if inspect.isfunction(f)}
    return {f: {name: each.default for name, each in own.items()} for f, own in found.items() if "reduction" in own}


@cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = packet.overloads() if hasattr(packet, "overloads") and packet is not None else ()
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


def _index(index: Any, tensor: Tensor, first: bool, sources: list[tuple[Tensor, Rows]]) -> tuple[Layout, bool]:
    parts = index if isinstance(index, tuple) else (index,)
    if not parts:
        return sources[0][1].layout, True
    lead = parts[0]
    if isinstance(lead, Tensor) and lead.dtype == torch.bool and any(lead is source for source, _ in sources[1:]):
        return Layout.FIRST if first else Layout.UNKNOWN, first or lead.ndim == tensor.ndim
    if not first:
        return Layout.UNKNOWN, False
    if isinstance(lead, int):
        return Layout.SINGLE, False
    spanned = sum(part is not None and part is not Ellipsis for part in parts)
    every_row = (isinstance(lead, slice) and lead == slice(None)) or (lead is Ellipsis and spanned < tensor.ndim)
    if every_row or (lead is Ellipsis and spanned == 0):
        return Layout.FIRST, len(sources) == 1
    return Layout.UNKNOWN, False


def _squeezes_rows(args: tuple[Any, ...], kwargs: dict[str, Any], ndim: int) -> bool:
    dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
    return any(d % ndim == 0 for d in (dim if isinstance(dim, tuple | list) else (dim,)))


def _moves_rows(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], ndim: int) -> bool | None:
    """Whether a reordering of dimensions moves the first. None if the function is no reordering."""
    if name in ("t", "T", "H"):
        return ndim > 1
    if name in ("mT", "mH", "adjoint"):
        return ndim == 2
    if name != "permute" and name not in _SWAPS:
        return None
    given = (*args[1:], *kwargs.values())
    dims = [d % max(ndim, 1) for part in given for d in (part if isinstance(part, tuple | list) else (part,))]
    return bool(dims) and dims[0] != 0 if name == "permute" else 0 in dims
