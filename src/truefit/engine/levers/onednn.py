"""Large float32 products with a model's weights, through oneDNN.

torch sends them to its BLAS, which on some processors leaves half of each vector unit idle. oneDNN compiles a kernel
for each shape and keeps it, so the rows are padded to a few counts. What runs where follows from the shapes alone,
and a resumed run therefore rounds as an unbroken one does.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from truefit.core import torch_private
from truefit.core.plan import Plan
from truefit.engine.levers.bench import WORTH_A_CHANGE, Bench, Option
from truefit.engine.levers.lever import Lever
from truefit.memory.trace import Trace
from truefit.offload.storage import WHOLE
from truefit.offload.tiles import tiles_of
from truefit.task import Task

_NARROWEST, _FEWEST_MULTIPLICATIONS = 64, 2**25  # below either, oneDNN's start costs more than it saves
_FINEST_STEP, _STEPS_IN_A_DOUBLING = 32, 8
_KERNEL_BYTES, _KERNELS_KEPT = 700_000, 1024
_COUNTS_OF_LIKE_ROWS, _COUNTS_OF_OTHER_ROWS = 8, 24
_LEAST_SHARE = 0.2  # of an update, that large products are estimated to take
_WORTH_A_TRIAL, _SIDE = 1.2, 512

Shape = tuple[int, ...]  # a weight's two sides, the shorter first

_shapes: ContextVar[frozenset[Shape]] = ContextVar("shapes", default=frozenset())
_compiled: set[tuple[Shape, Shape, Shape]] = set()  # like oneDNN's own cache, one for the process


class OneDnn(Lever):
    name = "onednn"
    takes_memory, works_offloaded, probed = True, True, False

    def prepare(self) -> None:
        self._products = Products(self.task.model)

    def training_pass(self) -> AbstractContextManager[None]:
        return self._products.applied() if self.device.type == "cpu" else nullcontext()

    @classmethod
    def pass_bytes(cls, trace: Trace, device: torch.device) -> float:
        """The padding: copies of two matrices, and spare rows in about half of what the pass keeps."""
        padding = 2 * trace.size.max(initial=0) + trace.peak() / _STEPS_IN_A_DOUBLING / 2
        return float(padding) if device.type == "cpu" else 0

    @classmethod
    def lasting_bytes(cls, task: Task, plan: Plan, device: torch.device, *, rows_are_alike: bool) -> int:
        alike = rows_are_alike and not plan.trim
        return Products(task.model).bytes_to_come(rows_are_alike=alike) if device.type == "cpu" else 0

    @classmethod
    def propose(cls, bench: Bench, best: Option) -> Option | None:
        """Its kernels take memory, so the plan that is best with them may have smaller micro-batches."""
        if bench.device.type != "cpu" or best.plan.precision or not Products(bench.task.model).shapes:
            return None
        matters = bench.product_seconds(best.plan, 2 * _FEWEST_MULTIPLICATIONS) > _LEAST_SHARE * best.seconds
        if not (matters and bench.is_long(best) and bench.can_afford_timing(best)):
            return None
        found = bench.search_with(cls.name) if bench.succeeds(lambda: _is_faster_here(bench)) else None
        if found is None or found.plan.check_rows != best.plan.check_rows:
            return None
        gain = bench.gain(replace(found, plan=cls.switched(found.plan, False)), found.plan)
        gains = gain * best.seconds > WORTH_A_CHANGE * found.seconds
        return replace(found, seconds=found.seconds / gain) if gains else None


class Products:
    """Those of one model."""

    def __init__(self, model: nn.Module) -> None:
        layers = (module for module in model.modules() if not isinstance(module, nn.Embedding | nn.Conv1d))
        weights = [p for layer in layers for p in layer.parameters(recurse=False) if p.ndim in (2, 3)]
        self._weights = [w for w in weights if min(w.shape[-2:]) >= _NARROWEST and w.dtype == torch.float32]
        sides = (side for weight in self._weights for side in (weight.shape[-2:], *_tile_sides(weight)))
        self.shapes = frozenset(_shape(*side) for side in sides if torch_private.has_onednn_linear())

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, and in this thread alone."""
        before = _shapes.set(self.shapes)
        try:
            with _detour().taken():
                yield
        finally:
            _shapes.reset(before)

    def bytes_to_come(self, *, rows_are_alike: bool) -> int:
        """What the kernels that are not yet compiled will take."""
        trained = {weight.shape[-2:] for weight in self._weights if weight.requires_grad}
        kinds = 2 * len({weight.shape[-2:] for weight in self._weights}) + len(trained)
        expected = kinds * (_COUNTS_OF_LIKE_ROWS if rows_are_alike else _COUNTS_OF_OTHER_ROWS)
        there = sum(shape in self.shapes for shape, _, _ in _compiled)
        return _KERNEL_BYTES * max(min(expected, _KERNELS_KEPT) - there, 0)


def _is_faster_here(bench: Bench) -> bool:
    products = Products(nn.Linear(_SIDE, _SIDE, device="meta", dtype=torch.float32))
    square = torch.ones(_SIDE, _SIDE, device="cpu", dtype=torch.float32)
    blas, onednn = bench.time_calls(lambda: square @ square, products.applied()(lambda: square @ square), rounds=6)
    return blas > _WORTH_A_TRIAL * onednn


@functools.cache
def _detour() -> torch_private.Detour:
    return torch_private.Detour({"mm": _mm, "mm.out": _mm, "addmm": _addmm, "addmm.out": _addmm, "addmm_": _addmm_})


def _mm(left: Tensor, right: Tensor, *, out: Tensor | None = None, bias: Tensor | None = None) -> Tensor | None:
    """None leaves the product to torch."""
    given = [tensor for tensor in (left, right, out, bias) if tensor is not None]
    if not (left.ndim == right.ndim == 2 and left.shape[1] == right.shape[0]):
        return None
    sides = (*left.shape, right.shape[1])
    if not all(map(_is_plain, given)) or min(sides) < _NARROWEST or math.prod(sides) < _FEWEST_MULTIPLICATIONS:
        return None
    if (out is not None and out.shape != sides[::2]) or (bias is not None and bias.shape != sides[2:]):
        return None
    result = _weights_gradient(left.T, right) if bias is None and left.stride(0) == 1 else _by_weight(left, right, bias)
    return result if result is None or out is None else out.copy_(result)


def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, out: Tensor | None = None, **factors: Any) -> Tensor | None:
    return None if factors else _mm(left, right, out=out, bias=bias)


def _addmm_(total: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor | None:
    if factors or not _is_plain(total) or total.shape != (*left.shape[:1], *right.shape[1:]):
        return None
    return None if (result := _mm(left, right)) is None else total.add_(result)


def _by_weight(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    if (shape := _shape(*weight.shape)) not in _shapes.get():
        return None
    if not (weight.is_contiguous() or weight.T.is_contiguous()):  # oneDNN would take a kernel for reference
        return None
    return _product(shape, _padded(rows, 0), weight, bias).resize_(len(rows), weight.shape[1])


def _weights_gradient(one: Tensor, other: Tensor) -> Tensor | None:
    """`one.T @ other`. oneDNN takes no transposed matrix on the left, so the narrower is copied."""
    if (shape := _shape(one.shape[1], other.shape[1])) not in _shapes.get():
        return None
    if one.numel() > other.numel() + math.prod(shape):
        return _product(shape, _padded(other.T, 1), _padded(one, 0), None).T.contiguous()
    return _product(shape, _padded(one.T, 1), _padded(other, 0), None)


def _product(shape: Shape, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    _compiled.add((shape, left.shape, right.stride()))
    return torch_private.onednn_linear(left, right.T, None if bias is None else bias.contiguous())


def _padded(matrix: Tensor, dim: int) -> Tensor:
    """Contiguous, and filled up with zeros along `dim`."""
    count = matrix.shape[dim]
    step = max(_FINEST_STEP, 2 ** (count.bit_length() - 1) // _STEPS_IN_A_DOUBLING)
    if not (extra := -count % step) and matrix.is_contiguous():
        return matrix
    result = matrix.new_empty([side + extra * (each == dim) for each, side in enumerate(matrix.shape)])
    result.narrow(dim, 0, count)[None].copy_(matrix)  # with two dimensions, torch would transpose on one thread
    result.narrow(dim, count, extra).zero_()
    return result


def _tile_sides(weight: Tensor) -> set[Shape]:
    """Of the parts in which it would be used if it were offloaded."""
    tiles = tiles_of(weight) if weight.ndim == 2 and weight.numel() > WHOLE else ()
    return {(length, weight.shape[1 - dim]) for dim, _, length in tiles}


def _shape(*sides: int) -> Shape:
    return tuple(sorted(sides))


def _is_plain(tensor: Tensor) -> bool:
    dense = tensor.is_cpu and tensor.layout == torch.strided and tensor.dtype == torch.float32
    return dense and type(tensor) in (Tensor, nn.Parameter)
