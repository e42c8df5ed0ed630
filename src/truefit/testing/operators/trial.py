"""One run of an operator: forwards, backwards, a step, and forwards again."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truefit.core import randomness
from truefit.core.errors import ConfigError
from truefit.core.plan import Plan
from truefit.core.state import gradients_aside, identical
from truefit.engine.activation_checkpoint import InputChanged
from truefit.engine.gradients import nodes_under
from truefit.engine.quiet import Quiet
from truefit.testing.operators.execution import Execution
from truefit.testing.operators.pairing import paired
from truefit.testing.operators.subject import Subject
from truefit.testing.operators.values import dense, is_real, named_leaves, named_tensors, snapshot, with_tensors

OUTPUT, INPUT, GRADIENT, BUFFER, LATER = (
    "{}",
    "{} after the call",
    "the gradient of {}",
    "the buffer {}",
    "{} of the next call",
)
_RATE = 0.1

Alteration = Callable[[str, Tensor], Tensor]


class Key(NamedTuple):
    kind: str
    name: str

    def __str__(self) -> str:
        return self.kind.format(self.name)


@dataclass
class Result:
    """Weights and buffers go by the quoted names that they have in `op`.

    Attributes:
        values: all that is compared, in order. A gradient that was not given is None.
        stepped: the weights after the step.
        moved: whether the step changed any.
        drew: whether random numbers were drawn.
    """

    output: Any
    values: dict[Key, Any]
    stepped: dict[str, Tensor] = field(default_factory=dict)
    moved: bool = False
    drew: bool = False


@dataclass(frozen=True)
class Trial:
    """Each run is on fresh copies of the operator and its inputs, from the same seed.

    Attributes:
        original: the operator whose weights and names count. It is never run.
        differentiable: the inputs that get a gradient.
        quiet: whether every random draw has a fixed value.
    """

    original: Subject
    inputs: tuple[Any, ...]
    differentiable: frozenset[str]
    inference: bool
    seed: int
    quiet: bool = False

    def run(
        self,
        subject: Subject,
        plan: Plan,
        device: torch.device = randomness.CPU,
        *,
        stepped: Mapping[str, Tensor] | None = None,
        alter: Alteration = lambda _, tensor: tensor,
        factor: float = 1,
        observe: Callable[[Subject], AbstractContextManager[Any]] = lambda _: nullcontext(),
    ) -> Result:
        """`stepped` takes the place of its own step, since Adam turns the rounding in a zero gradient into a full one.

        `alter` changes the inputs and weights first. `factor` changes only the rounding of the backward pass.
        """
        copy_inputs = False
        while True:
            run = _Run(self, subject.again(), plan, device, alter)
            run.execution.recomputer.copy_inputs = copy_inputs
            try:
                with observe(run.subject):
                    result = run.first_call(factor)
            except InputChanged:
                copy_inputs = True
            else:
                run.step(result, stepped)
                return result


class _Run:
    def __init__(self, trial: Trial, subject: Subject, plan: Plan, device: torch.device, alter: Alteration) -> None:
        self._trial, self.subject, self._device, self._alter = trial, subject, device, alter
        self.execution = Execution(subject, plan, device)
        self._weights = _quoted(paired(trial.original.weights(), subject.weights()))
        ours = _quoted(trial.original.weights())
        # A frozen weight is the subject's own, like a buffer: a wrong constant must not be overwritten.
        self._load({name: ours[name] if ours[name].requires_grad else own for name, own in self._weights.items()})

    def first_call(self, factor: float) -> Result:
        inputs, leaves = self._inputs()
        given = snapshot(named_tensors(inputs, "inputs"))
        with self._running():
            start = randomness.RandomState.capture()
            output = self.execution(inputs)
            end, result = randomness.RandomState.capture(), Result(snapshot(output), {})
            if not self._trial.inference:
                self._backward(output, leaves, factor)
        result.drew = end.host_draws_since(start) or not torch.equal(start.host, end.host)
        result.values |= _keyed(OUTPUT, named_leaves(result.output, "output"))
        for name, tensor in ({} if self._trial.inference else leaves | self._weights).items():
            gradient = None if tensor.grad is None else dense(tensor.grad).cpu() / factor
            result.values[Key(GRADIENT, name)] = gradient
        after = named_tensors(inputs, "inputs")
        result.values |= _keyed(INPUT, snapshot({name: after.get(name, given[name]) for name in given}))
        before, now = self._trial.original.state(), self.subject.state()
        result.values |= _keyed(BUFFER, snapshot(_quoted(paired(before, now) | _resized(before, now))))
        return result

    def step(self, result: Result, stepped: Mapping[str, Tensor] | None) -> None:
        """The call after the step shows what was cached from the old weights or inputs."""
        if stepped is None:
            stepped = result.stepped = _adam_step(self._weights, result.values)
            result.moved = not all(identical(new, self._weights[name].to(new.dtype)) for name, new in stepped.items())
        self._load(stepped)
        with self._running():
            result.values |= _keyed(LATER, named_leaves(snapshot(self.execution(self._inputs()[0])), "output"))

    @contextmanager
    def _running(self) -> Iterator[None]:
        randomness.seed_all(self._trial.seed, self._device)
        quiet = Quiet() if self._trial.quiet else nullcontext()
        with torch.set_grad_enabled(not self._trial.inference), quiet, self.execution.applied():
            yield

    def _load(self, weights: Mapping[str, Tensor]) -> None:
        with torch.no_grad():
            for name, weight in self._weights.items():
                if name in weights:
                    weight.copy_(self._alter(name, weights[name].detach().to(weight.dtype)))

    def _inputs(self) -> tuple[tuple[Any, ...], dict[str, Tensor]]:
        leaves: dict[str, Tensor] = {}

        def fresh(name: str, tensor: Tensor) -> Tensor:
            leaf = self._alter(name, tensor.detach()).to(self._device, copy=True)
            if name in self._trial.differentiable:
                leaves[name] = leaf.requires_grad_()
            # A copy, which an operator may change in place, and with the gaps of a slice, which a kernel may forget.
            strided = leaf.layout == torch.strided and not leaf.is_nested
            if not strided or leaf.stride() == tensor.stride() or 0 in tensor.stride():
                return leaf.clone()
            return leaf.new_empty_strided(tensor.shape, tensor.stride()).copy_(leaf)

        return with_tensors(self._trial.inputs, fresh, "inputs"), leaves

    def _backward(self, output: Any, inputs: dict[str, Tensor], factor: float) -> None:
        roots = {name: dense(t) for name, t in named_tensors(output, "output").items() if t.requires_grad}
        own = {id(tensor) for tensor in (*inputs.values(), *self.subject.parameters())}
        others = [leaf for leaf in _graph_leaves(list(roots.values())) if id(leaf) not in own]
        if shape := next(([*leaf.shape] for leaf in others if isinstance(leaf, nn.Parameter)), None):
            raise ConfigError(
                f"The operator uses a parameter of shape {shape} that is out of op_harness's reach, so it can be "
                "neither copied nor checked. Pass an nn.Module that has it among its parameters()."
            )
        seeds = [_projection(root, self._trial.seed, name) * factor for name, root in roots.items()]
        with gradients_aside(others):
            torch.autograd.backward(list(roots.values()), seeds)


def _projection(output: Tensor, seed: int, name: str) -> Tensor:
    """The output's gradient. With ones, as from a sum, errors could cancel and a softmax would have no gradient."""
    generator = torch.Generator().manual_seed(randomness.derive_seed(seed, name))
    dtype = torch.complex64 if output.is_complex() else torch.float32
    return torch.randn(output.shape, generator=generator, dtype=dtype).to(output) * output.detach().isfinite()


def _adam_step(weights: Mapping[str, Tensor], values: Mapping[Key, Any]) -> dict[str, Tensor]:
    """In float32 at least, where Adam's epsilon does not vanish."""
    stepped = {}
    for name, weight in weights.items():
        if (gradient := values.get(Key(GRADIENT, name))) is not None and is_real(weight):
            stepped[name] = weight.detach().to(torch.promote_types(weight.dtype, torch.float32), copy=True)
            stepped[name].grad = gradient.to(stepped[name].dtype)
    if stepped:
        torch.optim.AdamW(stepped.values(), lr=_RATE, weight_decay=0).step()
    return stepped


def _graph_leaves(roots: list[Tensor]) -> list[Tensor]:
    nodes = {node for root in roots for node in nodes_under(root)}
    below = [node.variable for node in nodes if hasattr(node, "variable") and not node.next_functions]
    return [root for root in roots if root.is_leaf] + below


def _resized(before: Mapping[str, Tensor], now: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The buffers that a call has made or given another shape."""
    return {name: t for name, t in now.items() if getattr(before.get(name), "shape", None) != t.shape}


def _quoted(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {repr(name): tensor for name, tensor in tensors.items()}


def _keyed(kind: str, values: Mapping[str, Any]) -> dict[Key, Any]:
    return {Key(kind, name): value for name, value in values.items()}
