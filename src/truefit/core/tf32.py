"""TF32, in which a GPU may round the factors of float32 products to ten bits. cuDNN does so by default."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

_BACKENDS: Any = torch.backends
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def may_run(device: torch.device, modules: Iterable[nn.Module] | None = None) -> bool:
    """Whether torch's settings allow it in these modules, or with none given, in any code."""
    if device.type != "cuda":
        return False
    products, convolutions, recurrences = (setting.fp32_precision == "tf32" for setting in _settings())
    kinds = _CONVOLUTIONS * convolutions + (nn.RNNBase,) * recurrences
    return products or (bool(kinds) if modules is None else any(isinstance(module, kinds) for module in modules))


@contextmanager
def off() -> Iterator[None]:
    """Keep the user's code outside: torch's older flags, such as `allow_tf32`, raise if they are read in here."""
    with ExitStack() as stack:
        # A setting that follows its parent cannot always be made to do so again, so the parent goes first.
        stack.callback(_restore, _BACKENDS.cudnn, _BACKENDS.cudnn.fp32_precision)
        _BACKENDS.cudnn.fp32_precision = "ieee"
        for setting in _settings():
            if setting.fp32_precision == "tf32":
                stack.callback(setattr, setting, "fp32_precision", "tf32")
                setting.fp32_precision = "ieee"
        yield


def _settings() -> tuple[Any, ...]:
    return _BACKENDS.cuda.matmul, _BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn


def _restore(setting: Any, precision: str) -> None:
    setting.fp32_precision = "none"
    if setting.fp32_precision != precision:
        setting.fp32_precision = precision
