"""Telling the user of an accelerator what bf16 would gain. It changes the update, so it is never chosen for them."""

import time

import torch
from torch import nn

from truefit.core.devices import synchronize

_TOKENS, _WIDEST = 2048, 2048
_ROUNDS, _PRODUCTS = 3, 8
_WORTH_SAYING = 1.2


def bf16_advice(model: nn.Module, device: torch.device) -> str | None:
    """From timing a product of the model's width on the device. None where bf16 is missing, or hardly faster."""
    widths = sorted(min(len(weight), weight[0].numel()) for weight in model.parameters() if weight.ndim > 1)
    width = min(widths[-1], _WIDEST) if widths else _WIDEST
    try:
        gain = seconds_of_products(width, torch.float32, device) / seconds_of_products(width, torch.bfloat16, device)
    except (RuntimeError, TypeError):  # the device has no bf16, or no room
        return None
    if gain < _WORTH_SAYING:
        return None
    return (
        f"This run is in float32. With --precision bf16, matrix products of this model's width ran {gain:.1f} times "
        f"as fast on {device}, and most activations take half the memory. The updates then differ by bf16's rounding."
    )


def seconds_of_products(width: int, dtype: torch.dtype, device: torch.device) -> float:
    inputs, weight = (torch.ones(rows, width, dtype=dtype, device=device) for rows in (_TOKENS, width))
    times = []
    for _ in range(_ROUNDS):
        synchronize(device)
        start = time.perf_counter()
        for _ in range(_PRODUCTS):
            inputs @ weight
        synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)
