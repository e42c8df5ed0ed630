"""Other kernels for the same arithmetic: convolutions, matrix products, the output layer and the optimizer."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn, optim

from truefit.core.errors import LeverFailed, PlanError
from truefit.core.optimizers import optimizers_in
from truefit.core.plan import Plan
from truefit.core.structure import find_blocks, forward_replaced
from truefit.core.torch_private import PlainCpuKernels, modes_off
from truefit.engine.head.layer import find_head, put_off
from truefit.engine.products import Products
from truefit.task import Task

_FUSABLE = (optim.SGD, optim.Adam, optim.AdamW)


class Kernels:
    """Those that a Plan asks for in a pass. Outside `applied`, neither the model nor torch has a trace of them."""

    def __init__(self, task: Task, plan: Plan, device: torch.device, *, sized: bool) -> None:
        self._convolutions = convolutions(task.model) if plan.channels_last else []
        self._im2col = plan.im2col and device.type == "cpu"
        if self._im2col and has_volumes(task.model):
            raise PlanError(
                "im2col=True does not suit 3-D convolutions: it lays their results out otherwise in memory, which "
                "would move the masks of a dropout. Leave im2col out."
            )
        self._products = Products(task.model) if plan.onednn and device.type == "cpu" else None
        self._head = _head_to_put_off(task.model, plan) if plan.chunked_loss else None
        self._device, self._recurrent = device, cudnn_dropouts(task.model, device)
        self._in_validation, self._sized = chunks_validation(task), sized

    def applied(self) -> AbstractContextManager[None]:
        """For a training pass, forwards and backwards."""
        if self._convolutions or self._head or self._products or self._recurrent:
            return self._all_applied()
        return PlainCpuKernels() if self._im2col else nullcontext()

    def for_validation(self) -> AbstractContextManager[None]:
        if self._head and self._in_validation:
            return put_off(self._head, training=False, has_room=not self._sized)
        return nullcontext()

    @contextmanager
    def _all_applied(self) -> Iterator[None]:
        with (
            PlainCpuKernels() if self._im2col else nullcontext(),
            self._products.applied() if self._products else nullcontext(),
            put_off(self._head, training=True, has_room=not self._sized) if self._head else nullcontext(),
            _channels_last(self._convolutions),
            _reseeded(self._recurrent, self._device),
        ):
            yield


def convolutions(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.ConvTranspose2d)]


def cudnn_dropouts(model: nn.Module, device: torch.device) -> list[nn.Module]:
    """The recurrent layers whose masks come from a state inside cuDNN, which no snapshot or checkpoint holds."""
    modules = model.modules() if device.type == "cuda" else ()
    return [module for module in modules if isinstance(module, nn.RNNBase) and module.dropout and module.num_layers > 1]


def has_volumes(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Conv3d | nn.ConvTranspose3d) for module in model.modules())


def chunks_validation(task: Task) -> bool:
    """Metrics read the logits, and so may a module's own validation step."""
    return not task.metrics and task.recipe is None


def _head_to_put_off(model: nn.Module, plan: Plan) -> nn.Linear | None:
    if plan.processes > 1:
        raise PlanError("chunked_loss=True cannot be combined with stages or replicas. Leave chunked_loss out.")
    if (head := find_head(model)) is None:
        raise PlanError("chunked_loss=True needs an nn.Linear as the model's output layer. Leave chunked_loss out.")
    wrapped = find_blocks(model).values() if plan.recompute or plan.compile else ()
    return None if any(head in block.modules() for block in wrapped) else head


@contextmanager
def _channels_last(modules: list[nn.Module]) -> Iterator[None]:
    """Their inputs are rearranged, and what follows keeps to that. The weights stay as they are."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(forward_replaced(module, functools.partial(_rearranged, module.forward)))
        try:
            yield
        except RuntimeError as error:
            if modules and "view size is not compatible" in str(error):
                raise LeverFailed(
                    "channels_last=True does not suit this model, which calls view() on what a convolution returns. "
                    "Use reshape() there, or leave channels_last out.",
                    "channels_last",
                ) from error
            raise


@contextmanager
def _reseeded(modules: list[nn.Module], device: torch.device) -> Iterator[None]:
    """Setting the generator's state makes cuDNN draw a new seed from it, so that a replay has the same masks."""

    def call(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with modes_off():
            torch.cuda.set_rng_state(torch.cuda.get_rng_state(device), device)
        return forward(*args, **kwargs)

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(forward_replaced(module, functools.partial(call, module.forward)))
        yield


def fusable(optimizer: optim.Optimizer) -> list[optim.Optimizer]:
    """Those in it that have a fused kernel."""
    known = [each for each in optimizers_in(optimizer) if type(each) in _FUSABLE]
    return [each for each in known if not any(g.get("differentiable") or g.get("foreach") for g in each.param_groups)]


def can_fuse(optimizer: optim.Optimizer) -> bool:
    return bool(fusable(optimizer))


def fused_step(optimizer: optim.Optimizer) -> None:
    """The groups are changed for this step alone, so a checkpoint and the user's optimizer show no sign of it."""
    before = [(each, group, group.get("fused")) for each in fusable(optimizer) for group in each.param_groups]
    try:
        for each, group, _ in before:
            if _suits_fusing([p for p in group["params"] if p.grad is not None], each.state):
                group["fused"] = True
        optimizer.step()
    finally:
        for _, group, setting in before:
            group["fused"] = setting


def _suits_fusing(parameters: list[Tensor], states: dict[Tensor, Any]) -> bool:
    """The kernels walk through memory, and take it that all have their state already, or none."""
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is None or gradient.is_sparse or parameter.dtype not in (torch.float32, torch.float64):
            return False
        if not (parameter.is_contiguous() and gradient.is_contiguous()):
            return False
        if states and (step := states.get(parameter, {}).get("step")) is not None:
            states[parameter]["step"] = step.to(parameter.device, torch.float32)
    return not states or len({bool(states.get(parameter)) for parameter in parameters}) == 1


def _rearranged(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], Tensor) and args[0].ndim == 4:
        args = (args[0].contiguous(memory_format=torch.channels_last), *args[1:])
    return forward(*args, **kwargs)
