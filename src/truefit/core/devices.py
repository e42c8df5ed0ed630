"""Choosing the device, and computing on it in a Plan's precision."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from truefit.core.errors import ConfigError
from truefit.core.failures import is_out_of_memory
from truefit.core.torch_private import modes_off

PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


def resolve_device(device: str | torch.device) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device == "auto":
        device = accelerator or "cpu"
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        raise ConfigError(f'device={device!r} is not a device. Use "auto", "cpu", "cuda", "cuda:1" or "mps".') from None
    if device.type == "cpu":
        return torch.device("cpu")
    index = device.index or 0
    if accelerator is None or accelerator.type != device.type or index >= torch.accelerator.device_count():
        raise ConfigError(f'There is no device "{device}" here. Use device="auto" to take the best one.')
    return torch.device(device.type, torch.accelerator.current_device_index() if device.index is None else index)


def autocast(device: torch.device, precision: str | None) -> AbstractContextManager[Any]:
    return nullcontext() if precision is None else torch.autocast(device.type, PRECISIONS[precision])


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@cache
def for_float64(device: torch.device) -> torch.device:
    """The device itself, or the host if it cannot compute in float64."""
    try:
        with modes_off():
            torch.ones((), dtype=torch.float64, device=device).sum()
    except (TypeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        return torch.device("cpu")
    return device


def widened(tensor: Tensor) -> Tensor:
    """In float64, and without a wait for the device if that has it."""
    return tensor.to(for_float64(tensor.device)).double()


def on_host(tensors: list[Tensor]) -> list[Tensor]:
    """In float64, with one wait for the device."""
    wide = [widened(tensor.detach()) for tensor in tensors]
    if not (away := [tensor for tensor in wide if not tensor.is_cpu]):
        return wide
    parts = iter(torch.cat([tensor.flatten() for tensor in away]).cpu().split([tensor.numel() for tensor in away]))
    return [tensor if tensor.is_cpu else next(parts).view(tensor.shape) for tensor in wide]


def read_numbers(values: dict[Any, Any]) -> dict[Any, float]:
    """Numbers, and tensors of one element, with one wait for the device."""
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    read = dict(zip(tensors, on_host(list(tensors.values())), strict=True))
    return {name: float(value) for name, value in (values | read).items()}
