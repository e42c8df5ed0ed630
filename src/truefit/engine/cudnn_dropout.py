"""The masks of cuDNN's recurrent layers come from a state of its own, which no snapshot or checkpoint holds."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from truefit.core.structure import forward_replaced
from truefit.core.torch_private import modes_off


def cudnn_dropouts(model: nn.Module, device: torch.device) -> list[nn.Module]:
    modules = model.modules() if device.type == "cuda" else ()
    return [module for module in modules if isinstance(module, nn.RNNBase) and module.dropout and module.num_layers > 1]


@contextmanager
def reseeded(modules: list[nn.Module], device: torch.device) -> Iterator[None]:
    """Setting the generator's state makes cuDNN draw a new seed from it, so that a replay has the same masks."""

    def call(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with modes_off():
            torch.cuda.set_rng_state(torch.cuda.get_rng_state(device), device)
        return forward(*args, **kwargs)

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(forward_replaced(module, partial(call, module.forward)))
        yield
