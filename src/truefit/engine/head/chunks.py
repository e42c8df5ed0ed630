"""A linear layer and a cross-entropy, a few labelled positions at a time.

torch's own `linear_cross_entropy` is newer than our oldest torch, and computes the ignored positions too.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truefit.core.errors import LeverFailed
from truefit.offload.operators import KERNELS

# Fewer positions would not repay reading the weight once more.
_FEWEST_ON_A_CPU, _FEWEST_ELSEWHERE = 256, 1024
_CHUNK_ELEMENTS = 2**21
_CLASSES_AT_ONCE = 4096


class Targets(NamedTuple):
    """`labels[i]` is the class of the hidden state at `positions[i]`. No position comes twice."""

    positions: Tensor
    labels: Tensor
    ignore_index: int
    smoothing: float
    reduction: str


def cannot_chunk(cause: str) -> LeverFailed:
    """The logits are used in a way that needs them to have existed."""
    return LeverFailed(f"The loss cannot be taken in chunks: {cause}. Leave chunked_loss out.", "chunked_loss", cause)


def cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets, dtype: torch.dtype) -> Tensor:
    """`hidden` is a matrix, and the softmax is taken in `dtype`. Unreduced losses need a frozen weight and bias."""
    wanted = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in (hidden, weight, bias)]
    return _Chunked.apply(hidden, weight, bias, targets, dtype, wanted)


def workspace_bytes(head: nn.Linear, device: torch.device) -> int:
    """At most: a chunk of logits in float32 or wider, and in 16 bits."""
    return _chunk_rows(head.out_features, device) * head.out_features * (max(head.weight.element_size(), 4) + 2)


def _chunk_rows(classes: int, device: torch.device) -> int:
    return max(_FEWEST_ON_A_CPU if device.type == "cpu" else _FEWEST_ELSEWHERE, _CHUNK_ELEMENTS // classes)


class _Chunked(torch.autograd.Function):
    """Each chunk's gradients are found while its logits are at hand, and only scaled on the way back."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Targets,
        dtype: torch.dtype,
        wanted: list[bool],
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.settings = targets, dtype, wanted
        losses, *ctx.gradients = _run(hidden, weight, bias, *ctx.settings)
        ctx.count = (targets.labels != targets.ignore_index).sum() if targets.reduction == "mean" else None
        return losses if targets.reduction == "none" else losses.sum() / (1 if ctx.count is None else ctx.count)

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise cannot_chunk("the step takes a gradient of the loss's gradient")
        inputs, (targets, _, wanted) = ctx.saved_tensors, ctx.settings
        # They are scaled in place and given away, so a second backward pass finds them anew.
        gradients, ctx.gradients = ctx.gradients or _run(*inputs, *ctx.settings)[1:], None
        if targets.reduction == "none":
            seed = seed.new_zeros(len(inputs[0])).index_copy_(0, targets.positions, seed)[:, None]
        elif ctx.count is not None:
            seed = seed / ctx.count.clamp(min=1)
        found = zip(gradients, inputs, wanted, strict=True)
        return *(g.mul_(seed).to(source.dtype) if needed else None for g, source, needed in found), None, None, None


def _run(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets, dtype: torch.dtype, wanted: list[bool]
) -> list[Tensor]:
    rows = _chunk_rows(len(weight), hidden.device)
    wide = hidden.new_empty(rows, len(weight), dtype=dtype)
    narrow = None if hidden.dtype == dtype else torch.empty_like(wide, dtype=hidden.dtype)
    # That of a weight which is used in tiles is offloaded too.
    by_weight = weight.new_zeros(
        weight.shape if wanted[1] else 0, dtype=torch.promote_types(hidden.dtype, torch.float32)
    )
    with torch.autocast(hidden.device.type, enabled=False):
        losses, by_hidden, by_bias = torch.ops.truefit.chunked_cross_entropy(
            hidden, weight, bias, *targets[:4], wanted, wide, narrow, by_weight
        )
    return [losses, by_hidden, by_weight, by_bias]


def _in_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    positions: Tensor,
    labels: Tensor,
    ignore_index: int,
    smoothing: float,
    wanted: list[bool],
    wide: Tensor,
    narrow: Tensor | None,
    by_weight: Tensor,
) -> tuple[Tensor, ...]:
    """Each label's loss, and the gradients of their sum. It works in `wide`, and in `narrow` if the dtypes differ."""
    summing = by_weight.dtype
    by_hidden = hidden.new_zeros(hidden.shape if wanted[0] else 0, dtype=summing)
    by_bias = hidden.new_zeros(len(weight) if wanted[2] else 0, dtype=summing)
    losses = wide.new_zeros(len(labels))
    labelled = (labels != ignore_index).nonzero().squeeze(1)
    for chunk in labelled.tensor_split(math.ceil(len(labelled) / len(wide))) if len(labelled) else ():
        states, logits = hidden[positions[chunk]], wide[: len(chunk)]
        product = logits if narrow is None else narrow[: len(chunk)]
        if bias is None:
            torch.mm(states, weight.T, out=product)
        else:
            torch.addmm(bias, states, weight.T, out=product)
        losses[chunk] = _to_gradient(logits.copy_(product), labels[chunk, None], smoothing, any(wanted))
        if wanted[2]:
            by_bias += logits.sum(0)
        product.copy_(logits)
        if wanted[0]:
            by_hidden[positions[chunk]] = (product @ weight).to(summing)
        if wanted[1] and product.dtype == summing:
            by_weight.addmm_(product.T, states)
        elif wanted[1]:
            for total, part in zip(by_weight.split(_CLASSES_AT_ONCE), product.T.split(_CLASSES_AT_ONCE), strict=True):
                total += part @ states
    return losses, by_hidden, by_bias


def _to_gradient(logits: Tensor, labels: Tensor, smoothing: float, wanted: bool) -> Tensor:
    """Returns each row's loss. If `wanted`, the logits become its gradient."""
    logs = torch.log_softmax(logits, 1, out=logits)
    losses = (smoothing - 1) * logs.gather(1, labels).squeeze(1)
    if smoothing:
        losses -= smoothing * logs.mean(1)
    if wanted:
        logs.exp_().scatter_add_(1, labels, logs.new_full(labels.shape, smoothing - 1))
        if smoothing:
            logs -= smoothing / logs.shape[1]
    return losses


# As one operator it is the same for any number of labels, which a memory trace needs.
_LIBRARY = torch.library.Library("truefit", "FRAGMENT")
if not hasattr(torch.ops.truefit, "chunked_cross_entropy"):
    _LIBRARY.define(
        "chunked_cross_entropy(Tensor hidden, Tensor weight, Tensor? bias, Tensor positions, Tensor labels, "
        "int ignore_index, float smoothing, bool[] wanted, Tensor(a!) wide, Tensor(b!)? narrow, "
        "Tensor(c!) by_weight) -> (Tensor, Tensor, Tensor)"
    )
    _LIBRARY.impl("chunked_cross_entropy", _in_chunks, "CompositeExplicitAutograd")
KERNELS[torch.ops.truefit.chunked_cross_entropy.default] = _in_chunks
