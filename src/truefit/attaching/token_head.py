"""An output layer that gives each label's log-probability and TRL's statistics, a few positions at a time."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from truefit.offload.operators import KERNELS

_ROWS_ON_A_CPU, _ROWS_ELSEWHERE = 256, 1024
_STATISTICS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_COLUMNS = 1 + len(_STATISTICS)


def token_statistics(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, scale: float, wanted: Collection[str]
) -> list[Tensor | None]:
    """Of `scale` × the logits, in float32: the log-probabilities, and then each statistic or None."""
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    operands = [None if tensor is None else tensor.to(dtype) for tensor in (hidden, weight, bias)]
    # Under a frozen layer the gradient is found while the logits are at hand. Unscaled, it would vanish in float16.
    is_frozen = not any(tensor is not None and tensor.requires_grad for tensor in (weight, bias))
    is_early = torch.is_grad_enabled() and hidden.requires_grad and is_frozen and dtype != torch.float16
    with torch.autocast(kind, enabled=False):
        logs, *others = _Head.apply(*operands, labels, scale, [name in wanted for name in _STATISTICS], is_early)
    return [logs, *(value if name in wanted else None for name, value in zip(_STATISTICS, others, strict=True))]


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        scale: float,
        wanted: list[bool],
        is_early: bool,
    ) -> tuple[Tensor, ...]:
        space = _workspace(hidden, weight)
        table = torch.ops.truefit.token_statistics(hidden, weight, bias, labels, scale, wanted, is_early, space)
        logs, entropy, squares, means, is_top = (table[:, column].float().clone() for column in range(_COLUMNS))
        ctx.save_for_backward(hidden, weight, bias, labels, table if is_early else None)
        ctx.scale, is_top = scale, is_top.bool()
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(squares, means, is_top)
        return logs, entropy, squares, means, is_top

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_logs: Tensor | None, by_entropy: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, table = ctx.saved_tensors
        if table is not None and by_logs is not None and by_entropy is None:
            return (table[:, _COLUMNS:] * by_logs[:, None]).to(hidden.dtype), *[None] * 6
        needed = ctx.needs_input_grad[:3]
        with torch.autocast(hidden.device.type, enabled=False):
            gradients = torch.ops.truefit.token_gradients(
                hidden, weight, bias, labels, ctx.scale, by_logs, by_entropy, needed, _workspace(hidden, weight)
            )
        found = (gradient.to(hidden.dtype) if own else None for gradient, own in zip(gradients, needed, strict=True))
        return *found, *[None] * 4


def _workspace(hidden: Tensor, weight: Tensor) -> Tensor:
    """Two chunks of logits, and for 16 bits the room for a third that products take. A probe sees nothing else."""
    shape = (2 + (hidden.element_size() == 2), _ROWS_ON_A_CPU if hidden.is_cpu else _ROWS_ELSEWHERE, len(weight))
    return hidden.new_empty(shape, dtype=torch.promote_types(hidden.dtype, torch.float32))


def _chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float, space: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some positions, their logits, and spare room of the same shape."""
    count = -(-len(hidden) // space.shape[1])
    for number in range(count):
        part = slice(len(hidden) * number // count, len(hidden) * (number + 1) // count)
        logits, spare = space[0, : part.stop - part.start], space[1, : part.stop - part.start]
        if hidden.dtype == space.dtype:
            torch.mm(hidden[part], weight.T, out=logits)
        else:
            logits.copy_(hidden[part] @ weight.T)
        if bias is not None:
            logits += bias
        yield part, logits if scale == 1 else logits.mul_(scale), spare


def _statistics(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    scale: float,
    wanted: list[bool],
    is_early: bool,
    space: Tensor,
) -> Tensor:
    """A row for each position. If `is_early`, it ends in the gradient of the log-probability."""
    table = space.new_zeros(len(hidden), _COLUMNS + hidden.shape[1] * is_early)
    for part, logits, spare in _chunks(hidden, weight, bias, scale, space):
        own, rows = labels[part, None], table[part]
        if wanted[2]:
            rows[:, 3] = logits.mean(1)
        if wanted[3]:
            rows[:, 4] = logits.argmax(1) == labels[part]
        logs = torch.log_softmax(logits, 1, out=logits)
        chances = torch.exp(logs, out=spare)
        rows[:, :1] = logs.gather(1, own)
        if wanted[0]:
            rows[:, 1] = -logs.mul_(chances).sum(1)
        if wanted[1]:
            rows[:, 2] = 2 * torch.linalg.vector_norm(chances, dim=1).log()
        if is_early:
            chances.scatter_(1, own, rows[:, :1].expm1())
            rows[:, _COLUMNS:] = (chances.to(weight.dtype) @ weight) * -scale
    return table


def _gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    scale: float,
    by_logs: Tensor | None,
    by_entropy: Tensor | None,
    needed: list[bool],
    space: Tensor,
) -> tuple[Tensor, ...]:
    shapes = (hidden.shape, weight.shape, weight.shape[:1])
    by_hidden, by_weight, by_bias = (space.new_zeros(s if own else 0) for s, own in zip(shapes, needed, strict=True))
    for part, logits, spare in _chunks(hidden, weight, bias, scale, space):
        own, logs = labels[part, None], torch.log_softmax(logits, 1, out=logits)
        chances, misses = torch.exp(logs, out=spare), logs.gather(1, own).expm1()
        if by_entropy is None:
            gradient = logs.zero_()
        else:
            terms = logs.mul_(chances)
            gradient = terms.addcmul_(chances, terms.sum(1, keepdim=True), value=-1).mul_(
                by_entropy[part, None] * -scale
            )
        if by_logs is not None:
            gradient.addcmul_(chances.scatter_(1, own, misses), by_logs[part, None] * -scale)
        if needed[2]:
            by_bias += gradient.sum(0)
        gradient = gradient.to(weight.dtype)
        if needed[0]:
            by_hidden[part] = gradient @ weight
        if needed[1] and gradient.dtype == by_weight.dtype:
            by_weight.addmm_(gradient.T, hidden[part])
        elif needed[1]:
            for total, classes in zip(by_weight.split(4096), gradient.T.split(4096), strict=True):
                total += classes @ hidden[part]
    return by_hidden, by_weight, by_bias


# As one operator each is the same for any number of positions, which a memory trace needs.
_LIBRARY = torch.library.Library("truefit", "FRAGMENT")
if not hasattr(torch.ops.truefit, "token_statistics"):
    _OPERANDS = "Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, float scale"
    _LIBRARY.define(f"token_statistics({_OPERANDS}, bool[] wanted, bool is_early, Tensor(a!) space) -> Tensor")
    _LIBRARY.define(
        f"token_gradients({_OPERANDS}, Tensor? by_logs, Tensor? by_entropy, bool[] needed, Tensor(a!) space) "
        "-> (Tensor, Tensor, Tensor)"
    )
    _LIBRARY.impl("token_statistics", _statistics, "CompositeExplicitAutograd")
    _LIBRARY.impl("token_gradients", _gradients, "CompositeExplicitAutograd")
KERNELS[torch.ops.truefit.token_statistics.default] = _statistics
KERNELS[torch.ops.truefit.token_gradients.default] = _gradients
