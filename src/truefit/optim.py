"""The optimizer and the schedule of large-batch pre-training."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import ParamsT

from truefit.core.arguments import number_from_zero, positive_number, whole_number
from truefit.core.errors import ConfigError

__all__ = ["Lamb", "warmup_cosine"]

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Lamb(Optimizer):
    """LAMB (You et al., 2020): Adam's direction, with each tensor's step scaled to the norm of that tensor.

    With Adam's bias-corrected moments m and v, and a ratio of 1 if either norm is 0:

        u = m / (sqrt(v) + eps) + weight_decay * w
        w -= lr * u * min(|w|, max_weight_norm) / |u|

    Parameters of under two dimensions, such as biases, get no decay. 16-bit parameters have float32 moments.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        max_weight_norm: float | None = 65500.0,
    ) -> None:
        rule = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "max_weight_norm": max_weight_norm}
        super().__init__(params, rule)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_settings(self.defaults | param_group)
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(parameter, parameter.grad, group)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # torch has rounded the moments to the dtype of their parameter.
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for parameter, key in zip(group["params"], saved["params"], strict=True):
                if (state := state_dict["state"].get(key)) and parameter.dtype != (dtype := _working_dtype(parameter)):
                    self.state[parameter].update({name: state[name].to(parameter.device, dtype) for name in _MOMENTS})

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        dtype, state = _working_dtype(parameter), self.state[parameter]
        if not state:
            state.update({name: torch.zeros_like(parameter, dtype=dtype) for name in _MOMENTS}, step=0)
        state["step"] += 1
        direction = _adam_direction(state, (gradient.to_dense() if gradient.is_sparse else gradient).to(dtype), group)
        if parameter.ndim > 1:
            direction.add_(parameter, alpha=group["weight_decay"])
        weight_norm, length = torch.linalg.vector_norm(parameter, dtype=dtype), torch.linalg.vector_norm(direction)
        if group["max_weight_norm"] is not None:
            weight_norm = weight_norm.clamp(max=group["max_weight_norm"])
        # A Python branch here would wait for the device once for each tensor.
        ratio = torch.where((weight_norm > 0) & (length > 0), weight_norm / length, 1.0)
        parameter.sub_(direction.mul_(ratio * group["lr"]))


def _working_dtype(parameter: Tensor) -> torch.dtype:
    if parameter.is_complex():
        raise ConfigError("Lamb has no rule for complex parameters. Store them as torch.view_as_real does.")
    return torch.promote_types(parameter.dtype, torch.float32)


def _adam_direction(state: dict[str, Any], gradient: Tensor, group: dict[str, Any]) -> Tensor:
    """Moves the moments on, and returns m / (sqrt(v) + eps)."""
    (beta1, beta2), step = group["betas"], state["step"]
    mean: Tensor = state["exp_avg"].lerp_(gradient, 1 - beta1)
    square = state["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    return mean.div(1 - beta1**step).div_(square.div(1 - beta2**step).sqrt_().add_(group["eps"]))


def _check_settings(group: dict[str, Any]) -> None:
    number_from_zero("lr", group["lr"])
    number_from_zero("weight_decay", group["weight_decay"])
    positive_number("eps", group["eps"])
    if group["max_weight_norm"] is not None:
        positive_number("max_weight_norm", group["max_weight_norm"])
    betas = group["betas"]
    if not isinstance(betas, Sequence) or len(betas) != 2 or any(number_from_zero("betas", b) >= 1 for b in betas):
        raise ConfigError(f"betas must be two numbers below 1, such as (0.9, 0.999), not {betas!r}.")


def warmup_cosine(optimizer: Optimizer, warmup_steps: int, total_steps: int) -> LRScheduler:
    """The rate rises in a line from 0 for `warmup_steps`, falls along a cosine to 0 at `total_steps`, and stays there.

    A Task supplies `total_steps`:

        scheduler=lambda optimizer, total_steps: warmup_cosine(optimizer, 500, total_steps)
    """
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(
            f"warmup_cosine takes the optimizer first, not {type(optimizer).__name__}. For example: "
            "scheduler=lambda optimizer, total_steps: warmup_cosine(optimizer, 500, total_steps)"
        )
    warmup_steps = whole_number("warmup_steps", warmup_steps, least=0)
    return WarmupCosine(optimizer, warmup_steps, whole_number("total_steps", total_steps, least=0))


class WarmupCosine(LRScheduler):
    """Unlike a LambdaLR it has its lengths in its state, so that a resumed run notices when they have changed."""

    def __init__(self, optimizer: Optimizer, warmup_steps: int, total_steps: int) -> None:
        self.warmup_steps, self.total_steps = warmup_steps, total_steps
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        step, warmup = self.last_epoch, self.warmup_steps
        if step < warmup:
            factor = step / warmup
        else:
            progress = min((step - warmup) / max(1, self.total_steps - warmup), 1)
            factor = (1 + math.cos(math.pi * progress)) / 2
        return [rate * factor for rate in self.base_lrs]
