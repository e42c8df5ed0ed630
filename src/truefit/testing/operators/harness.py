"""`op_harness`."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from truefit.core import randomness, rounding, tf32
from truefit.core.arguments import flag, positive_number, whole_number
from truefit.core.devices import PRECISIONS, resolve_device
from truefit.core.errors import ConfigError
from truefit.core.modes import modes_tried
from truefit.core.plan import Plan, as_plan
from truefit.core.state import identical, lazy_parameter
from truefit.testing.operators.judging import beyond_rounding
from truefit.testing.operators.locating import Recorder, origin
from truefit.testing.operators.pairing import paired
from truefit.testing.operators.shared_faults import shared_fault
from truefit.testing.operators.subject import Subject
from truefit.testing.operators.trial import LATER, Key, Result, Trial
from truefit.testing.operators.values import is_real, named_tensors, snapshot

_NO_DERIVATIVE = re.compile(r"not differentiable|derivative for .* not (implemented|supported)|requires? grad", re.I)


def op_harness(
    op: Callable[..., Any],
    inputs: Any,
    assert_func: Callable[[Any, Any], object] | None = None,
    inference: bool = False,
    *,
    plan: Plan | None = None,
    candidate: Callable[..., Any] | None = None,
    tolerance: float | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
) -> Any:
    """Runs `op(*inputs)` in plain eager PyTorch on the CPU and a second way, and returns the second run's output.

    It raises AssertionError unless outputs, gradients and buffers agree and a training step moves the operator's own
    weights. It works on copies, and leaves no trace.

        op_harness(nn.LayerNorm(8), (torch.randn(4, 8),), candidate=MyFusedNorm(8))

    Args:
        op: a module or a function.
        inputs: a tuple or list of arguments. Anything else is the only argument.
        assert_func: a further check, called as `assert_func(reference_output, output)`.
        inference: run in eval mode with no gradients and no step.
        plan: how the second run is made. By default it is recomputed, or plain if there is a `candidate`.
            Both runs get its `precision`.
        candidate: another implementation, run in place of `op` the second time, with `op`'s trainable weights.
        tolerance: the relative error allowed. By default it is what rounding explains in the coarsest dtype.
        seed: of the operator's random draws, its lazy weights and the projection that makes a loss of its outputs.
        device: of the second run.
    """
    __tracebackhide__ = True
    _require_callables(op=op, assert_func=assert_func, candidate=candidate)
    plan = as_plan(Plan(recompute=candidate is None) if plan is None else plan)
    tolerance = None if tolerance is None else positive_number("tolerance", tolerance)
    inference, seed, device = flag("inference", inference), whole_number("seed", seed, least=0), resolve_device(device)
    inputs = tuple(inputs) if type(inputs) in (tuple, list) else (inputs,)
    with randomness.aside(device), torch.inference_mode(False), torch.enable_grad():
        original = _prepared(op, inputs, inference, seed)
        second = original if candidate is None else _prepared(candidate, inputs, inference, seed)
        plain = Plan(precision=plan.precision)
        trial, expected = _plain_run(Trial(original, inputs, frozenset(), inference, seed), plain)
        # Micro-batches and other devices draw other numbers.
        if expected.drew and (plan.micro_batch or device.type != "cpu"):
            trial, expected = _plain_run(replace(trial, quiet=True), plain)
        epsilon = _epsilon(expected, plan, tf32.may_run(device, op.modules() if isinstance(op, nn.Module) else None))
        tolerance = tolerance or rounding.tolerance(epsilon)
        if fault := shared_fault(trial, plain, expected, tolerance) or _unpaired(original, second):
            raise AssertionError(fault)

        run_second = partial(trial.run, second, plan, device, stepped=expected.stepped)
        found = run_second()
        if difference := beyond_rounding(trial, plain, expected, found, tolerance, epsilon):
            key, how = difference
            who = f"op under {plan}" if candidate is None else "the candidate" + f" under {plan}" * (plan != Plan())
            place = _origin(partial(trial.run, original, plain), run_second, key, tolerance)
            hints = "" if candidate is None else _hints(original, second, expected)
            raise AssertionError(f"MISMATCH: {who} does not match op in plain PyTorch: {key} {how}.{place}{hints}")
        if assert_func is not None:
            assert_func(expected.output, found.output)
        return found.output


def _require_callables(**given: Any) -> None:
    for name, value in given.items():
        if isinstance(value, type) and issubclass(value, nn.Module | torch.autograd.Function):
            way = "an instance" if issubclass(value, nn.Module) else f"{value.__name__}.apply"
            raise ConfigError(f"{name} is the class {value.__name__}. Pass {way}.")
        if not callable(value) and (value is not None or name == "op"):
            raise ConfigError(f"{name} must be a module or a function, not {type(value).__name__}.")


def _prepared(op: Callable[..., Any], inputs: tuple[Any, ...], inference: bool, seed: int) -> Subject:
    subject = Subject(op).cpu()
    if lazy_parameter(subject):
        randomness.seed_all(seed)
        with modes_tried(list(subject.modules()), [subject], training=False), torch.no_grad():
            subject(*snapshot(inputs))
    return subject.eval() if inference else subject


def _plain_run(trial: Trial, plain: Plan) -> tuple[Trial, Result]:
    """Every floating-point input gets a gradient, except those for which torch has none, like a loss's weights."""
    tensors = {} if trial.inference else named_tensors(trial.inputs, "inputs")
    marked = frozenset(name for name, tensor in tensors.items() if tensor.requires_grad)
    optional = [name for name, t in tensors.items() if is_real(t) and t.layout == torch.strided and name not in marked]

    def attempt(names: frozenset[str], *, must: bool = False) -> tuple[Trial, Result] | None:
        variant = replace(trial, differentiable=names)
        try:
            return variant, variant.run(trial.original, plain)
        except RuntimeError as error:
            if must or not _NO_DERIVATIVE.search(str(error)):
                raise
            return None

    if not (best := attempt(marked.union(optional), must=not optional)):
        best = attempt(marked, must=True)
        for name in optional:
            assert best is not None
            best = attempt(best[0].differentiable | {name}) or best
    assert best is not None
    return best


def _epsilon(result: Result, plan: Plan, coarse: bool) -> float:
    dtypes = [value.dtype for value in result.values.values() if isinstance(value, Tensor) and is_real(value)]
    dtypes += [PRECISIONS[plan.precision]] if plan.precision else []
    return rounding.coarsest_epsilon(dtypes or [torch.float64], tf32=coarse)


def _unpaired(original: Subject, second: Subject) -> str | None:
    ours, theirs = original.weights(), second.weights()
    pairs = paired(ours, theirs)
    taken = set(map(id, pairs.values()))
    alone = [("op", name, t) for name, t in ours.items() if name not in pairs]
    alone += [("the candidate", name, t) for name, t in theirs.items() if id(t) not in taken]
    for side, name, weight in alone:
        if weight.requires_grad:
            return (
                f"MISMATCH: only {side} has a parameter like {name!r}, of shape {[*weight.shape]}. If the candidate "
                "lays its weights out otherwise, pass two functions that take op's weights as inputs."
            )
    return None


def _origin(run_plain: Callable[..., Result], run_second: Callable[..., Result], key: Key, tolerance: float) -> str:
    """Both are run again with hooks, which would have changed what the compiler does."""
    if key.kind == LATER:
        return " The first call agreed, so look for something that is kept from it, such as a cache of the weights."
    expected, found = Recorder(), Recorder()
    run_plain(observe=expected.observing)
    run_second(observe=found.observing)
    place = origin(expected, found, key, tolerance)
    return f" The difference starts in {place}." if place else ""


def _hints(original: Subject, second: Subject, expected: Result) -> str:
    hints = " op draws random numbers, and the candidate must draw the same ones." if expected.drew else ""
    ours, theirs = (
        {n: t for n, t in (s.weights() | s.state()).items() if not t.requires_grad} for s in (original, second)
    )
    if name := next((name for name, tensor in paired(ours, theirs).items() if not identical(tensor, ours[name])), None):
        hints += f" The two differ in {name!r} from the start; only trainable weights are copied to the candidate."
    return hints
