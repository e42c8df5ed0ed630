"""Telling rounding from a wrong result."""

import math
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

# The relative error that reordering a network's sums may cause, by the machine epsilon of the dtype.
_TOLERANCES = ((1e-12, 1e-9), (1e-6, 1e-4), (2e-3, 1e-2), (math.inf, 5e-2))
# A gradient that is zero in theory, like that of a bias before a norm, is the rounding of far larger terms.
_FLOOR = 1e-2
# Runs that differ from a plain one by rounding alone: the sign of `jittered`, and a factor on the loss that is divided
# out again. The factor rounds the backward pass anew, where a long sum of like terms can be off by far more than usual.
# It is near 1, so that a hook which clips gradients is not taken for rounding.
NUDGES = ((1, 1.011), (-1, 0.983), (1, 0.994), (-1, 1.007), (1, 1.019), (-1, 0.989))


def coarsest_epsilon(dtypes: Iterable[torch.dtype], *, tf32: bool = False) -> float:
    dtypes = {dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex}
    if torch.float32 in dtypes and tf32:
        dtypes.add(torch.float16)  # TF32 has the same mantissa
    return max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)


def tolerance(epsilon: float) -> float:
    return next(allowed for limit, allowed in _TOLERANCES if epsilon <= limit)


def norm(tensor: Tensor) -> float:
    values = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()
    wide = values.dtype == torch.float64 or values.is_complex()
    return float(torch.linalg.vector_norm(values if wide else values.float()))


def gradient_scales(norms: Mapping[str, float]) -> dict[str, float]:
    """What the error of each gradient is measured against: its own norm, and a little of the largest."""
    floor = _FLOOR * max((size for size in norms.values() if math.isfinite(size)), default=0.0)
    return {name: size + floor for name, size in norms.items()}


def relative(error: float, scale: float) -> float:
    if math.isnan(error) or math.isnan(scale):
        return math.inf
    return 0.0 if error == 0 else error / scale if scale else math.inf


@contextmanager
def jittered(model: nn.Module, epsilon: float) -> Iterator[None]:
    """Inside, every layer's output is off by about what rounding can do. `epsilon` may have either sign.

    Rounding can flip a ReLU or a max, which moves gradients far more than it moves outputs. A run under each sign
    shows how far, for this model and these rows.
    """
    # Sums are kept in float32 or better, so a 16-bit result is rounded once and a wider one many times.
    amplitude = epsilon * (2 if abs(epsilon) < 1e-4 else 0.25)
    draw = random.Random(0)
    patterns: dict[nn.Module, Tensor] = {}

    def shake(module: nn.Module, inputs: Any, output: Any) -> Any:
        if not isinstance(output, Tensor) or not output.is_floating_point() or not output.numel():
            return None
        if module not in patterns:  # the same again when a block is recomputed
            patterns[module] = torch.tensor([draw.uniform(1, 2) * draw.choice((-1, 1)) for _ in range(251)])
        size = amplitude * norm(output) / math.sqrt(output.numel())
        noise = (patterns[module] * size).to(output).repeat(output.numel() // 251 + 1)[: output.numel()]
        return output + noise.view(output.shape)

    with ExitStack() as hooks:
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None and not isinstance(
                module, torch.jit.ScriptModule
            ):
                hooks.enter_context(module.register_forward_hook(shake))
        yield
