"""Measuring how far rounding alone moves an operator's results."""

from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from truefit.core import rounding
from truefit.core.plan import Plan
from truefit.testing.operators.judging import Judge
from truefit.testing.operators.trial import Key, Result, Trial
from truefit.testing.operators.values import is_real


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


def _widened(name: str, tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _rounded_otherwise(epsilon: float, pattern: int, name: str, tensor: Tensor) -> Tensor:
    """Off in the last bit or two. Equal numbers stay equal, so that a tie is not taken for rounding."""
    if not is_real(tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return tensor
    signs = (tensor.abs().double().log() * 1e5 * pattern).sin().sign().nan_to_num(0)
    return tensor * (1 + signs * epsilon * (2 if abs(epsilon) < 1e-4 else 1)).to(tensor)
