"""Moving a Task to the device, and back."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.optim import Optimizer

from truefit.core import tree
from truefit.core.arguments import format_bytes
from truefit.core.errors import BudgetError, ConfigError
from truefit.core.failures import is_out_of_memory
from truefit.core.protocols import TaskLike, roots_of
from truefit.core.weight_files import locate, map_in

Follow = Callable[[Optimizer], Optimizer]


@contextmanager
def placed(task: TaskLike, device: torch.device) -> Iterator[Follow]:
    """Inside, the model and the loss are on the device; afterwards they are back where they came from.

    It yields a function that makes an optimizer go with them: its state, and the parameters that it alone holds.
    """
    map_in(task.model, locate(task.model, task.weights))
    home = device_of(task.model) or device
    with ExitStack() as stack:

        def follow(optimizer: Optimizer) -> Optimizer:
            if home != device:
                stack.callback(_move_optimizer, optimizer, device, home)
                _move_optimizer(optimizer, home, device)
            return optimizer

        for root in roots_of(task).values():
            if (origin := device_of(root)) not in (None, device):
                stack.callback(root.to, origin)
                _move_module(root, device)
        yield follow


def device_of(module: nn.Module) -> torch.device | None:
    homes = {tensor.device for tensor in (*module.parameters(), *module.buffers())}
    if any(home.type == "meta" for home in homes) or len(homes) > 1:
        raise ConfigError(
            f"The model's tensors are on {' and '.join(sorted(map(str, homes)))}. "
            "Load its weights onto one real device; truefit moves it from there."
        )
    return next(iter(homes), None)


def _move_module(module: nn.Module, device: torch.device) -> None:
    try:
        module.to(device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        size = sum(t.nbytes for t in (*module.parameters(), *module.buffers()) if not nn.parameter.is_lazy(t))
        raise BudgetError(
            f"The weights take {format_bytes(size)}, which is more than is free on {device}. Free some of its memory, "
            'share the model among several devices, or use device="cpu".'
        ) from None


def _move_optimizer(optimizer: Optimizer, source: torch.device, target: torch.device) -> None:
    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(target) if tensor.device == source else tensor

    for group in optimizer.param_groups:
        # torch counts steps on the host, unless a kernel reads the count.
        counts_on_host = not (group.get("fused") or group.get("capturable"))
        for parameter in group["params"]:
            if parameter.device == source:
                gradient, parameter.grad = parameter.grad, None
                parameter.data = moved(parameter.data)
                parameter.grad = None if gradient is None else moved(gradient)
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if not (key == "step" and counts_on_host and source.type == "cpu"):
                    state[key] = tree.map_tensors(moved, value)
