"""BatchNorm with the statistics of all replicas' rows, on any device."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

from truefit.core import torch_private
from truefit.core.structure import forward_replaced
from truefit.distributed.coordinator import Coordinator
from truefit.distributed.mesh import Marks

_KINDS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, _KINDS)]


@contextmanager
def plain_batch_norms(model: nn.Module) -> Iterator[None]:
    """SyncBatchNorm has collectives of its own, which would span the stages too."""
    with ExitStack() as stack:
        for module in batch_norms(model):
            if isinstance(module, nn.SyncBatchNorm):
                stack.enter_context(forward_replaced(module, functools.partial(nn.BatchNorm1d.forward, module)))
        yield


class SyncedStatistics:
    """All-reduces each BatchNorm's statistics, as SyncBatchNorm does on GPUs alone.

    Attributes:
        active: whether the replicas are running one micro-batch each.
        marks: those of the current pass, if its rows are tracked.
    """

    def __init__(self, model: nn.Module, coordinator: Coordinator) -> None:
        self.modules, self._coordinator = batch_norms(model), coordinator
        self.active = False
        self.marks: Marks | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for number, module in enumerate(self.modules):
                stack.enter_context(forward_replaced(module, self._wrap(number, module.forward)))
            yield

    def _wrap(self, number: int, forward: Callable[..., Any]) -> Callable[..., Any]:
        def synced(*args: Any, **kwargs: Any) -> Any:
            if not self.active:
                return forward(*args, **kwargs)
            with _Intercept(functools.partial(self._normalize, number)):
                return forward(*args, **kwargs)

        return synced

    def _normalize(
        self,
        number: int,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return F.batch_norm(x, running_mean, running_var, weight, bias, False, momentum, eps)
        with torch_private.function_modes_off():
            with torch.no_grad():
                count, mean, variance = self._statistics(number, x)
                for running, value in ((running_mean, mean), (running_var, variance * count / max(count - 1, 1))):
                    if running is not None:
                        running.lerp_(value.to(running.dtype), momentum)
            all_reduce = functools.partial(self._coordinator.all_reduce, -1 - number)
            result = _Normalize.apply(x, weight, bias, mean, variance, count, eps, all_reduce)
            if self.marks is not None and (description := self.marks.describe(x)) is not None:
                self.marks.adopt(result, description)
        return result

    def _statistics(self, number: int, x: Tensor) -> tuple[float, Tensor, Tensor]:
        own = x.numel() // x.shape[1]
        variance, mean = (part.double() for part in torch.var_mean(_wide(x), _others(x), correction=0))
        sums = torch.cat([mean.new_ones(1), mean, variance + mean.square()]).mul(own)
        sums = self._coordinator.all_reduce(number, sums if own else torch.zeros_like(sums))
        count = float(sums[0])
        mean, square = (sums[1:] / count).chunk(2)
        return count, mean, (square - mean.square()).clamp(min=0)


class _Intercept(TorchFunctionMode):
    def __init__(self, normalize: Callable[..., Tensor]) -> None:
        super().__init__()
        self._normalize = normalize

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._normalize if function is F.batch_norm else function)(*args, **(kwargs or {}))


class _Normalize(torch.autograd.Function):
    """The gradients of the weight and the bias are those of this replica's rows, like any other layer's."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *rest: Any) -> Tensor:
        context.count, eps, context.all_reduce = rest
        dtype = torch.promote_types(x.dtype, torch.float32)
        context.save_for_backward(x, weight, mean.to(dtype), (variance + eps).rsqrt().to(dtype))
        weight, bias = (None if part is None else part.to(dtype) for part in (weight, bias))
        return F.batch_norm(x, mean.to(dtype), variance.to(dtype), weight, bias, False, 0.0, eps)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> Any:
        x, weight, mean, inverse = context.saved_tensors
        shape = (-1, *[1] * (x.ndim - 2))
        normal, gradient = (_wide(x) - mean.view(shape)).mul_(inverse.view(shape)), _wide(gradient)
        of_bias, of_weight, of_x = gradient.sum(_others(x)), (gradient * normal).sum(_others(x)), None
        if context.needs_input_grad[0]:
            sums = context.all_reduce(torch.cat([of_bias, of_weight]).double())
            shift, slope = (part.view(shape) for part in (sums / context.count).to(normal.dtype).chunk(2))
            scale = inverse if weight is None else inverse * weight
            of_x = normal.mul_(-slope).add_(gradient).sub_(shift).mul_(scale.view(shape))
        wanted = zip((of_x, of_weight, of_bias), context.needs_input_grad, strict=False)
        return *(part if needed else None for part, needed in wanted), None, None, None, None, None


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _others(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]
