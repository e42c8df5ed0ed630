"""Which rows each element of an operator's result comes from, given the same for its arguments.

The owners of a tensor are an array that broadcasts to its shape, with a bit for each row. None is a constant.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truefit.core import tree

Owners = NDArray[np.uint8]
MOST_ROWS = 8


@dataclass
class Call:
    """One operator. `name` has no trailing underscore, and `given` has the arguments by name."""

    op: Any
    name: str
    given: dict[str, Any]
    outputs: list[Tensor]
    owners_of: Callable[[Any], Owners | None]

    @property
    def inputs(self) -> list[Tensor]:
        return tree.tensors([value for name, value in self.given.items() if name != "out"])


Rule = Callable[[Call], list[Owners | None]]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


SUMS = _names("sum mean nansum count_nonzero dot vdot")
INDICES = ("index", "indices", "mask", "offs")  # the arguments that say where to read or write
OVERWRITES = _names("copy fill zero bernoulli uniform normal exponential random")
_POINTWISE = OVERWRITES | _names(
    "_to_copy clone contiguous lift_fresh_copy masked_fill where native_dropout hardswish hardsigmoid hardshrink "
    "softshrink log_sigmoid_forward _prelu_kernel softplus elu celu mish leaky_relu hardtanh threshold gelu lerp "
    "floor_divide complex polar poisson _standard_gamma binomial rrelu_with_noise rsub __and__ __or__ __xor__ __iand__ "
    "__ior__ _conj_physical softplus_backward elu_backward leaky_relu_backward gelu_backward hardtanh_backward abs "
    "eq ne lt le gt ge clamp"
)
_ALONG_DIM = (SUMS - {"dot", "vdot"}) | _names(
    "max min amax amin aminmax argmax argmin median nanmedian std var std_mean var_mean prod logsumexp _softmax "
    "_log_softmax _safe_softmax cumsum cumprod cummax cummin logcumsumexp flip roll sort argsort mode norm "
    "linalg_vector_norm topk kthvalue any all glu _fft_r2c _fft_c2c _fft_c2r linalg_cross _softmax_backward_data "
    "_log_softmax_backward_data _is_all_true _is_any_true"
)
_ALONG_LAST = dict.fromkeys(("multinomial", "searchsorted", "_sample_dirichlet"), 1) | dict.fromkeys(
    _names(
        "tril triu linalg_inv_ex linalg_cholesky_ex _linalg_det _linalg_slogdet _linalg_svd _linalg_eigh "
        "linalg_matrix_exp linalg_solve_triangular"
    ),
    2,
)
_ROWS_FIRST = (
    "convolution",
    "_convolution",
    "max_pool",
    "max_unpool",
    "avg_pool",
    "adaptive_",
    "_adaptive_",
    "upsample_",
    "_upsample_",
    "reflection_pad",
    "replication_pad",
    "native_group_norm",
    "grid_sampler",
    "cudnn_grid_sampler",
    "im2col",
    "col2im",
    "pixel_",
    "channel_shuffle",
    "_scaled_dot_product",
    "_thnn_fused",
)
_PARAMETERS = _names("weight bias input_bias hidden_bias")
_PRODUCTS = _names("mm bmm addmm baddbmm")
_MOVES = _names(
    "cat stack index index_select gather embedding repeat constant_pad_nd masked_select masked_scatter select_scatter "
    "slice_scatter select_backward slice_backward index_put _index_put_impl index_copy index_fill scatter diag_embed "
    "_unsafe_index diagonal_copy scatter_add index_add scatter_reduce"
)
WRITES_AT_INDICES = _names("index_put _index_put_impl index_copy scatter scatter_add index_add scatter_reduce")


def rule_for(op: Any, name: str) -> Rule | None:
    if name in _MOVES:
        return _moved
    if name in _POINTWISE or torch.Tag.pointwise in op.tags:
        return _pointwise
    if name in _ALONG_DIM:
        return _along_dim
    if name in _PRODUCTS or "grouped_mm" in name:
        return _product
    if name.startswith(_ROWS_FIRST):
        return rows_first
    if "batch_norm" in name and "backward" not in name:
        return _batch_norm
    if is_loss(name):
        return _loss
    return _OTHERS.get(name) or (_along_last if name in _ALONG_LAST else None)


def is_loss(name: str) -> bool:
    return name.endswith(("_loss", "loss_forward", "loss2d_forward")) or name.startswith("binary_cross_entropy")


def merged(arrays: Iterable[Owners | None]) -> Owners | None:
    found = [array for array in arrays if array is not None]
    return functools.reduce(np.bitwise_or, found) if found else None


def reduced(owners: Owners | None, dims: Iterable[int] | None = None) -> Owners | None:
    """The dimensions stay, with a size of 1."""
    if owners is None or not owners.ndim:
        return owners
    axes = None if dims is None else tuple({dim % owners.ndim for dim in dims})
    return np.bitwise_or.reduce(owners, axis=axes, keepdims=True)


def joins_rows(owners: Owners | None) -> bool:
    return owners is not None and bool((owners & (owners - (owners > 0))).any())


def varies(owners: Owners | None, dims: Iterable[int] | None = None) -> bool:
    """Whether several rows lie along these dimensions."""
    return joins_rows(reduced(owners, dims))


def in_blocks(rows: int, shape: Iterable[int], dim: int) -> Owners:
    """The owners of a tensor that has its rows in order along a dimension, each with an equal part of it."""
    sizes = list(shape)
    bits = np.repeat(1 << np.arange(rows), sizes[dim] // rows).astype(np.uint8)
    return bits.reshape([size if place == dim else 1 for place, size in enumerate(sizes)])


def rows_first(call: Call) -> list[Owners | None]:
    """Each item along the first dimension is computed by itself."""
    found = []
    for name, value in call.given.items():
        if (owners := call.owners_of(value)) is not None:
            shared = name in _PARAMETERS or owners.ndim < len(call.outputs[0].shape) - 1
            found.append(np.ravel(reduced(owners, None if shared else range(1, owners.ndim))))  # type: ignore[arg-type]
    return [_spread(merged(found), output, 0) for output in call.outputs]


def equal_bags(call: Call) -> Owners | None:
    """Each bag of an `embedding_bag` has an equal run of the indices."""
    runs = merged(call.owners_of(call.given[name]) for name in ("indices", "per_sample_weights"))
    bags = None if runs is None else reduced(runs.reshape(len(call.outputs[0]), -1), [1])
    return merged([bags, reduced(call.owners_of(call.given["weight"]))])


def _spread(vector: Owners | None, output: Tensor, dim: int) -> Owners | None:
    if vector is None or not output.ndim or output.shape[dim] != len(vector):
        return None if vector is None else np.bitwise_or.reduce(vector)
    return vector.reshape([-1 if place == dim % output.ndim else 1 for place in range(output.ndim)])


def _only(owners: Owners | None, dim: int) -> Owners | None:
    if owners is None:
        return None
    return np.ravel(reduced(owners, [d for d in range(owners.ndim) if d != dim % owners.ndim]))  # type: ignore[arg-type]


def _pointwise(call: Call) -> list[Owners | None]:
    inputs = call.inputs[1:] if call.name in ("copy", "fill") else call.inputs
    return [merged(map(call.owners_of, inputs))] * len(call.outputs)


def _along(call: Call, dims: Iterable[int] | None) -> list[Owners | None]:
    dims = None if dims is None else list(dims)
    owners = merged(reduced(call.owners_of(tensor), dims) for tensor in call.inputs)
    if owners is None or owners.size == 1:
        return [None if owners is None else owners.reshape(())] * len(call.outputs)
    dropped = np.squeeze(owners, tuple({dim % owners.ndim for dim in dims or ()}))
    return [
        owners if out.ndim >= owners.ndim else dropped.reshape(dropped.shape + (1,) * (out.ndim - dropped.ndim))
        for out in call.outputs
    ]


def _along_dim(call: Call) -> list[Owners | None]:
    if "other" in call.given and call.name in ("max", "min"):
        return _pointwise(call)
    dim = call.given.get("dim", call.given.get("dims"))
    return _along(call, [dim] if isinstance(dim, int) else dim or None)


def _along_last(call: Call) -> list[Owners | None]:
    return _along(call, range(-_ALONG_LAST[call.name], 0))


def _product(call: Call) -> list[Owners | None]:
    grouped = "grouped_mm" in call.name
    *bias, left, right = call.inputs[:2] if grouped else call.inputs
    sides = reduced(call.owners_of(left), [-1]), reduced(call.owners_of(right), None if grouped else [-2])
    return [merged([*map(call.owners_of, bias), *sides])]


def _matrix_and_vector(call: Call) -> list[Owners | None]:
    *bias, matrix, vector = map(call.owners_of, call.inputs)
    return [merged([*bias, _only(matrix, 0), reduced(vector)])]


def _distances(call: Call) -> list[Owners | None]:
    left, right = (reduced(call.owners_of(tensor), [-1]) for tensor in call.inputs)
    return [merged([left, None if right is None else right.swapaxes(-1, -2)])]


def _layer_norm(call: Call) -> list[Owners | None]:
    dims = range(-len(call.given["normalized_shape"]), 0)
    return [merged(reduced(call.owners_of(tensor), dims) for tensor in call.inputs)] * len(call.outputs)


def _batch_norm(call: Call) -> list[Owners | None]:
    """Instance norms come here too, with the rows among the channels."""
    source, *others = map(call.owners_of, call.inputs)
    channels = _spread(merged(others), call.outputs[0], 1)
    if call.given.get("training") and source is not None:
        source = reduced(source, [dim for dim in range(source.ndim) if dim != 1])
    return [merged([source, channels]), *[None] * (len(call.outputs) - 1)]


def _loss(call: Call) -> list[Owners | None]:
    if "ctc" in call.name:
        rows = merged([_only(call.owners_of(call.given["log_probs"]), 1)])
        return [_spread(rows, output, 0) for output in call.outputs]
    if call.given.get("reduction"):
        return _along(call, None)
    if call.outputs[0].shape == call.inputs[0].shape:
        return _pointwise(call)
    scores, labels = (call.owners_of(tensor) for tensor in call.inputs[:2])
    scores = None if scores is None or scores.ndim < 2 else np.bitwise_or.reduce(scores, axis=1)
    return [merged([scores, labels if "nll" in call.name else _only(labels, 0)]), None][: len(call.outputs)]


def _recurrence(call: Call) -> list[Owners | None]:
    if call.given.get("batch_sizes"):  # packed
        return _along(call, None)
    dim = 0 if call.given["batch_first"] and "cudnn" in call.name else 1
    states = [call.owners_of(value) for name, value in call.given.items() if name.startswith(("hx", "cx"))]
    rows = merged([_only(call.owners_of(call.given["input"]), dim), *(_only(state, -2) for state in states)])
    ends = [_spread(rows, output, -2) if output.ndim > 1 else None for output in call.outputs[1:]]
    return [_spread(rows, call.outputs[0], dim), *ends]


def _lookup(call: Call) -> list[Owners | None]:
    first, *tables = map(call.owners_of, call.inputs)
    return [merged([first, *(np.bitwise_or.reduce(table, axis=None) for table in tables if table is not None)])]


def _moved(call: Call) -> list[Owners | None]:
    """The operator itself moves the owners, by the real indices. Where it adds, each row goes through by itself."""
    given, op = dict(call.given), call.op
    given.pop("out", None)
    adds = call.name in ("scatter_add", "index_add") or given.get("accumulate") or "reduce" in given
    if "reduce" in given:
        op, given = torch.ops.aten.scatter_add.default, {name: given[name] for name in ("self", "dim", "index", "src")}
    moved = {
        name: tree.map_tensors(lambda t: _dense(call.owners_of(t), t), value)
        for name, value in given.items()
        if name not in INDICES
    }
    moved |= {name: type(value)(0) for name, value in moved.items() if name == "value" and not torch.is_tensor(value)}
    moved.pop("alpha", None)
    indices = {name: tree.map_tensors(Tensor.cpu, value) for name, value in given.items() if name in INDICES}

    def run(convert: Callable[[Tensor], Tensor]) -> Owners:
        arguments = tree.map_tensors(convert, moved) | indices
        first, *rest = (name for name in given if name in arguments)
        return op(arguments[first], **{name: arguments[name] for name in rest}).numpy().astype(np.uint8, copy=False)

    if adds:
        bits = [1 << row for row in range(MOST_ROWS) if any((t & 1 << row).any() for t in tree.tensors(moved))]
        found = merged(run(lambda t, bit=bit: (t & bit) != 0) * np.uint8(bit) for bit in bits)  # type: ignore[misc]
    else:
        found = run(lambda tensor: tensor)
    return [merged([found, _of_indices(call)])]


def _dense(owners: Owners | None, tensor: Tensor) -> Tensor:
    return torch.from_numpy(np.zeros(tensor.shape, np.uint8) if owners is None else owners.copy())


def _of_indices(call: Call) -> Owners | None:
    """What is read or written at an index depends on the row that the index is from."""
    given, result = call.given, call.outputs[0]
    if call.name == "embedding":
        owners = call.owners_of(given["indices"])
        return None if owners is None else owners[..., None]
    if "index" in given:
        owners = call.owners_of(given["index"])
        if owners is None or call.name == "gather":
            return owners
        if call.name == "index_select":
            return _spread(owners.ravel(), result, given["dim"])
        alike = call.name.startswith("scatter") and given["index"].ndim
        return reduced(owners, [given["dim"]]) if alike else np.bitwise_or.reduce(owners, axis=None)
    if call.name not in ("index", "_unsafe_index"):
        return None
    places = [(place, index) for place, index in enumerate(given["indices"]) if index is not None]
    if any(index.dtype == torch.bool for _, index in places):
        return None
    if (owners := merged(call.owners_of(index) for _, index in places)) is None:
        return None
    ndim = max(index.ndim for _, index in places)
    before = places[0][0] if places[-1][0] - places[0][0] < len(places) else 0
    return owners.reshape(owners.shape + (1,) * (result.ndim - ndim - before))


_OTHERS: dict[str, Rule] = {
    "dot": lambda call: _along(call, None),
    "vdot": lambda call: _along(call, None),
    "mv": _matrix_and_vector,
    "addmv": _matrix_and_vector,
    "_cdist_forward": _distances,
    "_euclidean_dist": _distances,
    "native_layer_norm": _layer_norm,
    "_fused_rms_norm": _layer_norm,
    "mkldnn_rnn_layer": _recurrence,
    "_cudnn_rnn": _recurrence,
    "isin": _lookup,
    "bucketize": _lookup,
}
