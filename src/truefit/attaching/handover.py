"""A stand-in for the loss, whose backward pass hands over gradients that have been computed already.

The library goes backwards from it as from its own. So its division by the accumulation steps, its fp16 scaler, its
hooks and the all-reduce of DistributedDataParallel each happen once, and in their usual order.
"""

from typing import Any

import torch
from torch import Tensor

from truefit.attaching.libraries import refuse


def stand_in(loss: Tensor, gradients: dict[Tensor, Tensor], scale: float) -> Tensor:
    """`gradients` are those of `scale` × `loss`. The dict is emptied, or autograd would have to copy them."""
    leaves, held = list(gradients), list(gradients.values())
    gradients.clear()
    with torch.enable_grad():
        return _Handover.apply(loss, held, scale, *leaves)


class _Handover(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], scale: float, *_: Tensor) -> Tensor:
        ctx.gradients, ctx.scale = gradients, scale
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            refuse("create_graph=True on a loss that has been returned", "Take that gradient inside the step.")
        if not ctx.gradients:
            refuse("a second backward pass from one loss", "Compute the loss again for each backward pass.")
        factor = seed / ctx.scale
        scaled = [gradient.mul_(factor.to(gradient.device)) for gradient in ctx.gradients]
        ctx.gradients.clear()
        return None, None, None, *scaled
