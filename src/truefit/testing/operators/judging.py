"""Telling a wrong element from a rounded one, and measuring how far rounding alone moves the results."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truefit.core import rounding
from truefit.core.plan import Plan
from truefit.core.state import identical
from truefit.testing.operators.trial import BUFFER, GRADIENT, OUTPUT, Key, Result, Trial
from truefit.testing.operators.values import dense, is_real

_FILL = 1e4  # from here on, a number that both sides have to the bit is taken for the filling of a mask
_FLOOR = 1e-2  # of the largest gradient: one that is zero in theory is the rounding of far larger terms
_FLOOR_MARGIN = 1000  # times the rounding seen in a gradient: the most that the floor may add for a strict Judge
_ELEMENT_MARGIN, _TENSOR_MARGIN = 2, 4  # on how far rounding was seen to move an element, and all of them on average


class Judge:
    """Compares element by element, since a norm would hide one wrong element among many.

    An element may be off by `tolerance` times its own size plus its tensor's typical size, and by as much more as
    rounding alone has been seen to move it.

    Attributes:
        strict: whether a gradient that is small, and not seen to be noisy, is held to its own size.
    """

    def __init__(self, expected: Mapping[Key, Any], tolerance: float, *, strict: bool = False) -> None:
        self._expected, self._tolerance, self.strict = expected, tolerance, strict
        self._noise: dict[Key, Tensor] = {}
        norms = {key: _norm(t) for key, t in expected.items() if isinstance(t, Tensor) and is_real(t)}
        # The outputs' own gradients count too. They are near 1, and a smaller output scales them down.
        sizes = (norm if key.kind == GRADIENT else min(norm, 1) * (key.kind == OUTPUT) for key, norm in norms.items())
        self._floor = _FLOOR * tolerance * max(sizes, default=0.0)

    def allow_for(self, rounded_otherwise: Mapping[Key, Any]) -> None:
        for key, value in self._expected.items():
            expected, other = _as_tensor(value), _as_tensor(rounded_otherwise.get(key))
            if expected is not None and other is not None and is_real(expected) and expected.shape == other.shape:
                moved = (_wide(other) - _wide(expected)).abs().nan_to_num(0, 0, 0)
                self._noise[key] = moved.maximum(self._noise.get(key, moved))

    def first_difference(self, found: Mapping[Key, Any]) -> tuple[Key, str] | None:
        for key in (*self._expected, *(key for key in found if key not in self._expected)):
            if key in found and key in self._expected:
                how = self.difference(key, self._expected[key], found[key])
            else:  # a buffer that one side lacks is judged by what it does to the outputs
                how = None if key.kind == BUFFER else "is missing" if key in self._expected else "should not be there"
            if how:
                return key, how
        return None

    def difference(self, key: Key, expected: Any, found: Any) -> str | None:
        if key.kind == GRADIENT and (expected is None) != (found is None):
            zeros = torch.zeros_like(found if expected is None else expected)
            if expected is None:
                return self._elements(key, zeros, found) and "should not be there"
            return self._elements(key, expected, zeros, strict=True) and "is missing, as if it were detached"
        right, got = _as_tensor(expected), _as_tensor(found)
        if right is None or got is None:
            plain = isinstance(expected, str | bytes | set | None) or type(expected) is not type(found)
            return f"is {_brief(found)}, not {_brief(expected)}" if plain and not _equal(expected, found) else None
        if right.shape != got.shape:
            return f"has shape {[*got.shape]}, not {[*right.shape]}"
        if right.dtype != got.dtype:
            return f"is {got.dtype}, not {right.dtype}"
        return None if identical(right, got) else self._elements(key, right, got)

    def _elements(self, key: Key, expected: Tensor, found: Tensor, *, strict: bool = False) -> str | None:
        if not is_real(expected):
            return _describe(expected != found, expected, found, "")
        if not expected.numel():
            return None
        expected, found = _wide(expected), _wide(found)
        same = (expected == found) | (expected.isnan() & (found.isnan() | (key.kind == GRADIENT)))
        size = expected.abs().nan_to_num(0, 0, 0)
        ordinary = size[expected.isfinite() & ~(same & (size >= _FILL))]
        scale = size + (ordinary.square().mean().sqrt() if len(ordinary) else 0)
        noise = self._noise.get(key, torch.zeros(()))
        allowed = self._tolerance * scale + _ELEMENT_MARGIN * noise + _TENSOR_MARGIN * noise.mean()
        if key.kind == GRADIENT:
            floor = self._floor / math.sqrt(size.numel())
            limited = (strict or self.strict) and size.any()
            allowed += min(floor, _FLOOR_MARGIN * noise.mean().item()) if limited else floor
        distance = (found - expected).abs()
        wrong = ~(same | (distance <= allowed))
        if not wrong.any():
            return None
        worst = _position((distance / allowed).nan_to_num(math.inf).where(wrong, 0))
        error, tolerance = distance[worst] / scale[worst], allowed[worst] / scale[worst]
        measured = f" (relative error {error:.1e}, tolerance {tolerance:.1e})" if error.isfinite() else ""
        return _describe(wrong, expected, found, measured, worst)


def beyond_rounding(
    trial: Trial, plain: Plan, expected: Result, found: Result, tolerance: float, epsilon: float
) -> tuple[Key, str] | None:
    """The first difference that remains when the plain run has been repeated with other rounding."""
    judge, again = Judge(expected.values, tolerance, strict=True), partial(trial.run, stepped=expected.stepped)
    if not judge.first_difference(found.values):
        return None
    if unsteady := Judge(expected.values, tolerance).first_difference(again(trial.original, plain).values):
        raise AssertionError(
            f"op does not repeat itself from the same inputs and seed: {unsteady[0]} {unsteady[1]}. Keep its state in "
            "buffers, and draw from torch's, NumPy's or Python's global generator."
        )
    # Only a wider dtype shows what is rounded away each time, as in a saturated softmax. It draws other numbers.
    judge.strict = False
    if not expected.drew and epsilon > torch.finfo(torch.float64).eps:
        with suppress(Exception):  # an operator need not take float64
            judge.allow_for(again(trial.original.again().double(), plain, alter=_widened).values)
            judge.strict = True
    for number, (sign, factor) in enumerate(rounding.NUDGES):
        if not judge.first_difference(found.values):
            return None
        alter = partial(_rounded_otherwise, sign * epsilon, 1 + number // 2)  # each pattern both ways
        judge.allow_for(again(trial.original, plain, alter=alter, factor=factor).values)
    return judge.first_difference(found.values)


def has_nan(values: Iterable[Any]) -> bool:
    return any(isinstance(value, Tensor) and bool(dense(value).isnan().any()) for value in values)


def _widened(name: str, tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _rounded_otherwise(epsilon: float, pattern: int, name: str, tensor: Tensor) -> Tensor:
    """Off in the last bit or two. Equal numbers stay equal, so that a tie is not taken for rounding."""
    if not is_real(tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return tensor
    signs = (tensor.abs().double().log() * 1e5 * pattern).sin().sign().nan_to_num(0)
    return tensor * (1 + signs * epsilon * (2 if abs(epsilon) < 1e-4 else 1)).to(tensor)


def _describe(wrong: Tensor, expected: Tensor, found: Tensor, measured: str, at: tuple[int, ...] | None = None) -> str:
    at = _position(wrong.byte()) if at is None else at
    got, right = (f"{t[at].item():.7g}" if is_real(t) else t[at].item() for t in (found, expected))
    place = f"differs in {int(wrong.sum())} of {wrong.numel()} elements: at {[*at]} it " if at else ""
    return f"{place}is {got}, not {right}{measured}"


def _position(scores: Tensor) -> tuple[int, ...]:
    return tuple(int(index) for index in np.unravel_index(int(scores.argmax()), scores.shape))


def _as_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Number | np.generic | np.ndarray) and (array := np.array(value)).dtype.kind in "biufc":
        return torch.from_numpy(array)
    return dense(value) if isinstance(value, Tensor) else None


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _norm(tensor: Tensor) -> float:
    return _wide(dense(tensor)).abs().nan_to_num(0, 0, 0).norm().item()


def _equal(expected: Any, found: Any) -> bool:
    if isinstance(expected, tuple | list) and isinstance(found, tuple | list):  # both are empty
        return True
    return type(expected) is type(found) and bool(expected == found)


def _brief(value: Any) -> str:
    return "a tensor" if isinstance(value, Tensor) else repr(value)
