"""The gradients of one update, as they add up over micro-batches."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truefit.core.errors import ConfigError
from truefit.core.torch_private import all_finite, multiply_all
from truefit.distributed.mesh import ONE_PROCESS, Mesh

_NARROW = (torch.float16, torch.bfloat16)
_FEW_ELEMENTS = 20_000  # in a tensor, on average


def no_gradient_error() -> ConfigError:
    return ConfigError(
        "There is nothing to train: the loss does not depend on any trainable parameter. "
        "Look for .detach(), .item(), argmax or torch.no_grad() between the model and the loss."
    )


class Gradients:
    """The model's parameters, and any others that the optimizer trains, such as a loss's temperature."""

    def __init__(self, model: nn.Module, optimizer: Optimizer | None, mesh: Mesh = ONE_PROCESS) -> None:
        self._mesh = mesh
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        self._wide: dict[Tensor, Tensor] = {}
        known = set(self.parameters.values())
        for number, group in enumerate(optimizer.param_groups if optimizer else ()):
            for position, parameter in enumerate(group["params"]):
                if parameter not in known:
                    self.parameters[f"param_groups[{number}][{position}]"] = parameter
        self._one = _one_for(list(self.parameters.values()))

    def named(self, *, once: bool = False) -> dict[str, Tensor]:
        """With `once`, a gradient that several ranks have is given by one of them."""
        own = {name: p for name, p in self.parameters.items() if not once or self._mesh.counts(p)}
        return {name: p.grad for name, p in own.items() if p.grad is not None}

    def clear(self) -> None:
        self._wide.clear()
        for parameter in self.parameters.values():
            parameter.grad = None

    def add(self, outputs: Sequence[Tensor], seeds: Sequence[Tensor]) -> None:
        """One micro-batch's backward pass. 16-bit gradients add up in float32, or late ones would be rounded away."""
        if outputs:
            torch.autograd.backward(outputs, seeds)
        for parameter in self.parameters.values():
            if parameter.dtype in _NARROW and parameter.grad is not None:
                if parameter in self._wide:
                    self._wide[parameter] += parameter.grad
                else:
                    self._wide[parameter] = parameter.grad.float()
                parameter.grad = None

    def finish(self, idle: Iterable[Tensor] = ()) -> None:
        """Ends the adding, over all ranks. `idle` parameters served only rows with no target: theirs is zero."""
        while self._wide:
            parameter, wide = self._wide.popitem()
            parameter.grad = wide.to(parameter.dtype)
        for parameter in idle:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self._mesh.combine(self.parameters.values())

    def multiply(self, factor: float) -> None:
        if factor != 1:
            multiply_all([*self.named().values(), *self._wide.values()], factor)

    def first_not_finite(self) -> str | None:
        found = None
        if not self._surely_finite([g for p in self.parameters.values() if (g := p.grad) is not None]):
            found = next((name for name, g in self.named().items() if not _values(g).isfinite().all()), None)
        return found if self._mesh.size == 1 else next(filter(None, self._mesh.gather(found)), None)

    def clip(self, limit: float) -> None:
        trained = [p for p in self.parameters.values() if p.grad is not None]
        norm = nn.utils.get_total_norm([_values(gradient) for gradient in self.named(once=True).values()])
        if self._mesh.size > 1:
            norm = torch.tensor(math.hypot(*self._mesh.gather(norm.item())), dtype=torch.float64)
        nn.utils.clip_grads_with_norm_(trained, limit, norm)

    def _surely_finite(self, gradients: list[Tensor]) -> bool:
        """With one wait for the device."""
        if gradients and self._one is not None:
            try:
                return all_finite(gradients, self._one)
            except RuntimeError:  # as for a sparse gradient
                self._one = None
        # One sum finds a NaN or an infinity anywhere. It can also just overflow.
        return not gradients or math.isfinite(abs(torch.stack([_values(g).sum() for g in gradients]).sum().item()))


def parameters_under(tensor: Tensor) -> set[Tensor]:
    """The parameters that a backward pass from the tensor would reach."""
    variables = (getattr(node, "variable", None) for node in nodes_under(tensor))
    return {variable for variable in variables if isinstance(variable, nn.Parameter)}


def nodes_under(tensor: Tensor) -> set[Any]:
    seen, stack = set[Any](), list[Any]([tensor.grad_fn])
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [child for child, _ in node.next_functions]
    return seen


def _one_for(parameters: list[Tensor]) -> Tensor | None:
    """A 1 for `all_finite`, where that is the faster test. It also writes, which costs a CPU more than calls do."""
    trained = [p for p in parameters if p.requires_grad and not nn.parameter.is_lazy(p)]
    if not trained or any(p.dtype != torch.float32 or p.device != trained[0].device for p in trained):
        return None
    small = sum(p.numel() for p in trained) <= _FEW_ELEMENTS * len(trained)
    return trained[0].new_ones(1) if trained[0].is_cuda or (trained[0].is_cpu and small) else None


def _values(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient
