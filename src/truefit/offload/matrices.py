"""A linear layer and an embedding whose weight is too large to hold. Its gradient is made a tile at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truefit.offload.tiles import is_large, tiles_of


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _has_large_gradient(weight) or type(input) is not Tensor or input.layout != torch.strided or input.is_nested:
        return F.linear(input, weight, bias)
    return _Linear.apply(input, weight, bias)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if not _has_large_gradient(weight) or max_norm is not None or scale_grad_by_freq or sparse or input.is_nested:
        return F.embedding(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    return _Embedding.apply(input, weight, padding_idx)


def _has_large_gradient(weight: Tensor) -> bool:
    return weight.requires_grad and is_large(weight) and weight.is_contiguous()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        # Autocast would cache the cast of a leaf, which has no graph here. A view could not be changed in place.
        return F.linear(input.detach(), weight.detach(), None if bias is None else bias.detach()).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        rows, inputs = gradient.reshape(-1, len(weight)), input.reshape(-1, weight.shape[1]).to(gradient.dtype)
        if torch.is_grad_enabled():  # for a gradient of the gradient
            by_weight = rows.T @ inputs
        else:
            by_weight = torch.mm(rows.T, inputs, out=weight.new_empty(weight.shape, dtype=gradient.dtype))
        by_input = (rows @ weight.to(gradient.dtype)).view(input.shape) if ctx.needs_input_grad[0] else None
        return by_input, by_weight, rows.sum(0) if ctx.needs_input_grad[2] else None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        rows = F.embedding(input, weight, padding_idx).detach()
        ctx.padding = -1 if padding_idx is None else padding_idx % len(weight)
        return rows

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        if torch.is_grad_enabled():
            return None, torch.ops.aten.embedding_dense_backward(gradient, input, len(weight), ctx.padding, False), None
        indices, rows = input.flatten(), gradient.reshape(-1, weight.shape[1])
        by_weight = torch.empty_like(weight)
        for _, start, length in tiles_of(weight):
            # A spare row takes what belongs to other tiles, so the operators are the same for any indices.
            inside = (indices >= start) & (indices < start + length) & (indices != ctx.padding)
            places = torch.where(inside, indices - start, length)
            tile = torch.ops.aten.embedding_dense_backward(rows, places, length + 1, length, False)
            by_weight[start : start + length] = tile[:length]
        return None, by_weight, None
