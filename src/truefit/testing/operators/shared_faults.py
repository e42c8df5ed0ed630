"""Faults that two runs would share, and so agree on."""

from functools import partial

import torch
from torch import Tensor

from truefit.core.plan import Plan
from truefit.core.state import identical
from truefit.testing.operators.judging import Judge, has_nan
from truefit.testing.operators.trial import GRADIENT, INPUT, LATER, OUTPUT, Key, Result, Trial
from truefit.testing.operators.values import is_real, named_tensors

_SHIFT = 100  # times the tolerance


def shared_fault(trial: Trial, plan: Plan, result: Result, tolerance: float) -> str | None:
    """What is wrong with the operator's plain run by itself."""
    inputs = named_tensors(trial.inputs, "inputs")
    marked = {name for name, tensor in inputs.items() if tensor.requires_grad}
    outputs = {key: value for key, value in result.values.items() if key.kind == OUTPUT}
    gradients = {key: value for key, value in result.values.items() if key.kind == GRADIENT}
    if not has_nan(inputs.values()):
        wanted = {key: g for key, g in gradients.items() if not marked or key.name in marked or key.name not in inputs}
        for key, value in (outputs | wanted).items():
            if has_nan([value]):
                way_out = " If it is not needed, set requires_grad on the inputs that are." * (key.name in inputs)
                return f"{key} holds NaN in plain PyTorch, where no input does.{way_out}"
    written = (k for k, v in result.values.items() if k.kind == INPUT and not identical(v, inputs[k.name].cpu()))
    if result.output is None and not any(written):
        return "op returns None and changes no input, so there is nothing to compare."
    if trial.inference or not any(isinstance(value, Tensor) and is_real(value) for value in outputs.values()):
        return None
    trained = {repr(name) for name, weight in trial.original.weights().items() if weight.requires_grad}
    for key, gradient in gradients.items():
        if gradient is None and key.name in trained | marked and _matters(trial, plan, key.name, outputs, tolerance):
            return (
                f"{key.name} affects the output and gets no gradient, as if it were detached. "
                "If that is meant, set its requires_grad to False."
            )
    if trained and (not result.moved or _moved_by_rounding(result, trained, tolerance)):
        return (
            f"op is dead: a training step moves none of its weights ({', '.join(sorted(trained)[:4])}), since no "
            "gradient reaches them. If it is not meant to learn, pass inference=True."
        )
    return None


def _moved_by_rounding(result: Result, trained: set[str], tolerance: float) -> bool:
    """Adam makes a full step of the rounding in a zero gradient, such as that of a bias before a softmax."""
    judge, values = Judge(result.values, tolerance), result.values
    gradients = {key: g for key, g in values.items() if key.kind == GRADIENT and key.name in trained and g is not None}
    if any(judge.difference(key, gradient, torch.zeros_like(gradient)) for key, gradient in gradients.items()):
        return False
    outputs = (key for key in values if key.kind == OUTPUT)
    return not any(judge.difference(key, values[key], values.get(Key(LATER, key.name))) for key in outputs)


def _matters(trial: Trial, plan: Plan, name: str, outputs: dict[Key, Tensor], tolerance: float) -> bool:
    """Whether a small shift either way shows in the outputs. An unused weight, or one that only ranks, is no fault."""

    def shift(size: float, other: str, tensor: Tensor) -> Tensor:
        if other != name or tensor.layout != torch.strided:
            return tensor
        shifts = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)).to(tensor)
        return tensor + size * shifts * (1 + tensor.abs())

    def shows(size: float) -> bool:
        shifted = trial.run(trial.original, plan, alter=partial(shift, size)).values
        return Judge(outputs, tolerance).first_difference({key: shifted.get(key) for key in outputs}) is not None

    size = min(_SHIFT * tolerance, 1)
    return shows(size) and shows(-size)
