"""Choosing the device, and computing on it in a Plan's precision."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from truefit.core.errors import ConfigError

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
