"""The inputs of 2-D convolutions are rearranged in memory, and what follows keeps to that. The weights stay."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from truefit.core.errors import LeverFailed
from truefit.core.structure import forward_replaced
from truefit.engine.levers.bench import Bench
from truefit.engine.levers.lever import Lever


class ChannelsLast(Lever):
    name = "channels_last"
    moves_draws = True

    def prepare(self) -> None:
        self._convolutions = _convolutions(self.task.model)

    @contextmanager
    def training_pass(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self._convolutions:
                stack.enter_context(forward_replaced(module, partial(_rearranged, module.forward)))
            try:
                yield
            except RuntimeError as error:
                if self._convolutions and "view size is not compatible" in str(error):
                    raise LeverFailed(
                        "channels_last=True does not suit this model, which calls view() on what a convolution "
                        "returns. Use reshape() there, or leave channels_last out.",
                        self.name,
                    ) from error
                raise

    @classmethod
    def suits(cls, bench: Bench) -> bool:
        return bool(_convolutions(bench.task.model))


def _convolutions(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.ConvTranspose2d)]


def _rearranged(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], Tensor) and args[0].ndim == 4:
        args = (args[0].contiguous(memory_format=torch.channels_last), *args[1:])
    return forward(*args, **kwargs)
