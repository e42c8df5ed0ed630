"""Measuring how far tensors are from those of the Reference."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from truefit.core import rounding
from truefit.core.state import identical


def gradient_errors(expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> dict[str, float]:
    """A gradient, or a row of a sparse one, that one side lacks is infinitely wrong even if it is zero.

    An optimizer treats the two apart.
    """
    norms, distances = {}, dict.fromkeys(found, math.inf)
    for name in expected:
        right = expected[name]
        norms[name], distances[name] = rounding.norm(right), _distance(right, found.get(name))
    scales = rounding.gradient_scales(norms)
    return {name: rounding.relative(distances[name], scales.get(name, 0)) for name in (*expected, *found)}


def buffer_error(expected: Tensor | None, found: Tensor | None) -> float:
    if identical(expected, found):
        return 0.0
    if expected is None or not (expected.is_floating_point() or expected.is_complex()):
        return math.inf
    return rounding.relative(_distance(expected, found), rounding.norm(expected))


def weight_error(before: Tensor, expected: Tensor, found: Tensor, *, rounded: bool = False) -> float:
    """Against the size of the step, which may be a tiny part of the weight. Another kernel may have `rounded` that."""
    if identical(expected, found):
        return 0.0
    slack = torch.finfo(expected.dtype).eps * rounding.norm(expected) if rounded else 0
    return rounding.relative(max(_distance(expected, found) - slack, 0), _distance(expected, before))


def loss_error(expected: float, found: float | None) -> float:
    # A loss near zero is the difference of larger numbers.
    return math.inf if found is None else rounding.relative(abs(found - expected), abs(expected) + 1e-2)


def _distance(expected: Tensor, found: Tensor | None) -> float:
    if found is None or found.shape != expected.shape:
        return math.inf
    if expected.layout != found.layout:
        expected, found = expected.to_dense(), found.to_dense()
    elif expected.is_sparse and not torch.equal(expected.coalesce().indices(), found.coalesce().indices()):
        return math.inf
    with torch.no_grad():
        return rounding.norm(found - expected)
