"""Finding a model's output layer, and putting off its work for the length of a pass."""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from truefit.core import torch_private
from truefit.core.absent import is_strided
from truefit.core.errors import LeverFailed
from truefit.core.structure import find_blocks, forward_replaced
from truefit.distributed.mesh import ONE_PROCESS, Mesh
from truefit.engine.head.chunks import cannot_chunk
from truefit.engine.head.logits import Projection, Terms


def find_head(model: nn.Module) -> nn.Linear | None:
    """The widest plain Linear outside the repeated blocks, and of several the last."""
    blocks = [block for block in find_blocks(model).values() if block is not model and not isinstance(block, nn.Linear)]
    inside = {module for block in blocks for module in block.modules()}
    layers = [
        module
        for module in model.modules()
        if isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward and module not in inside
    ]
    head = max(reversed(layers), key=lambda layer: layer.out_features, default=None)
    return None if head is None or "forward" in vars(head) else head


@contextmanager
def put_off(head: nn.Linear, *, training: bool, has_room: bool, mesh: Mesh = ONE_PROCESS) -> Iterator[Terms]:
    """Logits that outlive the pass are computed at its end, while the weights are still those that they are of.

    Unless the pass `has_room` for them, logits that would have to be computed are refused.
    """
    terms = Terms(has_room)
    calls: weakref.WeakSet[Projection] = weakref.WeakSet()

    def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # A function mode, such as the one that follows rows, sees this as the `linear` that it stands for.
        if has_torch_function((hidden,)):
            return handle_torch_function(linear, (hidden,), hidden, weight, bias)
        hidden, weight = _autocast(hidden), _autocast(weight)
        # Unscaled gradients of the logits would vanish in float16.
        if hidden.dtype != weight.dtype or hidden.dtype == torch.float16 or hidden.shape[-1] != weight.shape[-1]:
            return F.linear(hidden, weight, bias)
        calls.add(projection := Projection(hidden, weight, None if bias is None else _autocast(bias), terms))
        return projection.logits()

    @functools.wraps(head.forward)
    def forward(input: Tensor) -> Tensor:
        weight = head.weight
        with torch_private.function_modes_off():
            usual = _is_usual(input) and _is_usual(weight) and len(weight) > 1
        # Inside a custom autograd.Function, as under a reentrant checkpoint, the result gets its gradient afterwards.
        usual = usual and torch.is_grad_enabled() >= training
        return (linear if usual else F.linear)(input, weight, head.bias)

    def finish() -> None:
        if terms.refusal is not None:  # a script has wrapped it, or the step has caught it
            raise cannot_chunk(terms.refusal)
        for projection in list(calls):
            projection.make()

    try:
        with forward_replaced(head, forward):
            yield terms
    except Exception as error:
        is_own = isinstance(error, LeverFailed) and error.lever == "chunked_loss"
        if terms.refusal is None or is_own or mesh.size > 1:  # the ranks have agreed on this error
            raise
    mesh.each(finish)


def _is_usual(tensor: Tensor) -> bool:
    return is_strided(tensor) and tensor.ndim > 1 and tensor.is_floating_point()


def _autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    cast = torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(kind)) if cast else tensor
