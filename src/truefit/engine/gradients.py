"""The gradients of one update, as they add up over micro-batches."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from truefit.core import torch_private
from truefit.core.errors import ConfigError
from truefit.distributed.mesh import ONE_PROCESS, Mesh

_NO_NODE = frozenset([None])
_NARROW = (torch.float16, torch.bfloat16)


def no_gradient_error() -> ConfigError:
    return ConfigError(
        "There is nothing to train: the loss does not depend on any trainable parameter. "
        "Look for .detach(), .item(), argmax or torch.no_grad() between the model and the loss."
    )


@dataclass
class _Earlier:
    """The gradient that a leaf had. While the leaf has it again, and is added to, `backup` keeps its values."""

    name: str
    gradient: Tensor | None
    backup: Tensor | None = None

    def show(self, leaf: Tensor) -> None:
        if self.gradient is not None:
            leaf.grad, self.backup = self.gradient, self.gradient.detach().clone()

    def take_back(self) -> None:
        if self.gradient is not None and self.backup is not None:
            self.gradient.detach().copy_(self.backup)
        self.backup = None


class Gradients:
    """Those of every leaf that the loss reaches.

    The `parameters` of the model and the optimizer are known from the start. Any other leaf is found in the graph
    before a backward pass goes through it, and the gradient that it had is set aside.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer | None, mesh: Mesh = ONE_PROCESS) -> None:
        self._mesh = mesh
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        known = set(self.parameters.values())
        for number, group in enumerate(optimizer.param_groups if optimizer else ()):
            for position, parameter in enumerate(group["params"]):
                if parameter not in known:
                    self.parameters[f"param_groups[{number}][{position}]"] = parameter
        self._known = set(map(id, self.parameters.values()))
        self._own: dict[Tensor, _Earlier] = {}
        # Held weakly, since a step may make leaves of its own in each pass, as for a gradient penalty. Most updates
        # have none, so each is a plain, empty dict until it has an entry.
        self._others: Any = {}
        self._wide: Any = {}
        self._numbers, self._first_node = itertools.count(1), 0
        self._silenced: ExitStack | None = None
        self._shows_earlier = False

    @contextmanager
    def aside(self, *, then_add: bool, parameters: bool = False) -> Iterator[None]:
        """Afterwards each other leaf has its earlier gradient back, plus the new one if `then_add` and all went well.

        With `parameters`, so have those.
        """
        outer = self._own, self._others, self._first_node
        self._own = {p: _Earlier(name, p.grad) for name, p in self.parameters.items()} if parameters else {}
        self._others, self._first_node = {}, torch_private.next_node_number()
        for parameter in self._own:
            parameter.grad = None
        is_done = False
        try:
            yield
            is_done = then_add
        finally:
            for leaf, earlier in self._earlier():
                if not is_done:
                    earlier.take_back()
                    leaf.grad = earlier.gradient
                elif earlier.backup is None:
                    leaf.grad = _added(earlier.gradient, leaf.grad)
            self._own, self._others, self._first_node = outer
            self._shows_earlier = False

    def show_earlier(self) -> None:
        """For a step that runs once: it finds `.grad` as a plain loop would leave it, and may read or clear that."""
        self._shows_earlier = True
        for leaf, earlier in self._earlier():
            earlier.show(leaf)

    @contextmanager
    def hooks_silenced(self) -> Iterator[None]:
        """A leaf's hooks are to see its whole gradient, once, and none of a micro-batch, a probe or a check."""
        outer = self._silenced
        try:
            with ExitStack() as self._silenced:
                silence_hooks(self._all() if self._mesh.size == 1 else (), self._silenced)
                yield
        finally:
            self._silenced = outer

    def call_hooks(self) -> None:
        """Each gradient that was added up in silence arrives as from one backward pass."""
        leaves = self._all() if self._mesh.size == 1 else ()
        if hooked := {t: t.grad for t in leaves if torch_private.hook_tables(t) and t.is_leaf and t.grad is not None}:
            for leaf in hooked:
                leaf.grad = None
                if earlier := self._own.get(leaf) or self._others.get(leaf):
                    earlier.show(leaf)
            torch.autograd.backward(list(hooked), list(hooked.values()))

    def include(self, leaves: Iterable[Tensor]) -> None:
        """On several ranks the leaves are those that the layout knows."""
        for leaf in leaves if self._mesh.size == 1 else ():
            if id(leaf) not in self._known and leaf not in self._others:
                name = f"tensor {next(self._numbers)} outside the model, of shape {tuple(leaf.shape)}"
                self._others = self._others or WeakIdKeyDictionary()
                self._others[leaf], leaf.grad = _Earlier(name, leaf.grad), None
                if self._shows_earlier:
                    self._others[leaf].show(leaf)
                if self._silenced is not None:
                    silence_hooks([leaf], self._silenced)

    def follow(self, outputs: Sequence[Tensor]) -> bool:
        """Includes the leaves under the outputs. True says that a backward pass must retain the graph.

        It must if a part was built before the step began, since other micro-batches go through that too.
        """
        if self._mesh.size > 1:
            self._mesh.before_backward(lambda: nodes_under(*outputs))
            return False
        nodes = nodes_under(*outputs)
        self.include([*_leaves(nodes), *(output for output in outputs if output.is_leaf)])
        return min(map(torch_private.node_number, nodes), default=math.inf) < self._first_node

    def others(self) -> dict[str, Tensor]:
        return {earlier.name: leaf for leaf, earlier in self._others.items()} if self._others else {}

    def named(self, *, once: bool = False) -> dict[str, Tensor]:
        """With `once`, a gradient that several ranks have is given by one of them."""
        if not once or self._mesh.size == 1:
            return _gradients_of(self.parameters)
        return _gradients_of({name: p for name, p in self.parameters.items() if self._mesh.counts(p)})

    def clear(self) -> None:
        self._wide, self._shows_earlier = {}, False
        for _, earlier in self._earlier():
            earlier.take_back()
        for leaf in self._all():
            leaf.grad = None

    def add(self, outputs: Sequence[Tensor], seeds: Sequence[Tensor]) -> None:
        """One micro-batch's backward pass."""
        if outputs:
            torch.autograd.backward(outputs, seeds, retain_graph=self.follow(outputs))
        self.widen()

    def widen(self) -> None:
        """After each backward pass. 16-bit gradients add up in float32, or late ones would be rounded away."""
        for leaf in self._all():
            if leaf.dtype in _NARROW and leaf.grad is not None:
                if leaf in self._wide:
                    self._wide[leaf] += leaf.grad
                else:
                    self._wide = self._wide or WeakIdKeyDictionary()
                    self._wide[leaf] = leaf.grad.float()
                leaf.grad = None

    def finish(self, idle: Iterable[Tensor] = ()) -> None:
        """Ends the adding, over all ranks. `idle` parameters served only rows with no target: theirs is zero."""
        while self._wide:
            leaf, wide = self._wide.popitem()
            leaf.grad = wide.to(leaf.dtype)
        for parameter in idle:
            self.include([parameter])
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self._mesh.combine(self.parameters.values())

    def multiply(self, factor: float) -> None:
        if factor != 1:
            gradients = [leaf.grad for leaf in self._all() if leaf.grad is not None]
            torch_private.multiply_all([*gradients, *self._wide.values()], factor)

    def norm(self) -> float:
        """Of all parameters' gradients together, with one wait for the device."""
        leaves = self.parameters.values()
        gradients = [p.grad for p in (leaves if self._mesh.size == 1 else filter(self._mesh.counts, leaves))]
        own = torch_private.total_norm([_values(g) if g.is_sparse else g for g in gradients if g is not None])
        return math.hypot(*self._mesh.gather(own))

    def first_not_finite(self, norm: float) -> str | None:
        """A `norm` that is not finite shows a NaN or an infinity, or has just overflowed."""
        others = _gradients_of(self.others()) if self._others else {}
        if math.isfinite(norm + torch_private.total_norm(list(map(_values, others.values()))) if others else norm):
            return None
        found = next((name for name, g in (self.named() | others).items() if not _values(g).isfinite().all()), None)
        return next(filter(None, self._mesh.gather(found)), None)

    def clip(self, limit: float) -> None:
        trained = [p for p in self.parameters.values() if p.grad is not None]
        norm = nn.utils.get_total_norm([_values(gradient) for gradient in self.named(once=True).values()])
        if self._mesh.size > 1:
            norm = torch.tensor(math.hypot(*self._mesh.gather(norm.item())), dtype=torch.float64)
        nn.utils.clip_grads_with_norm_(trained, limit, norm)

    def _all(self) -> Iterable[Tensor]:
        return [*self.parameters.values(), *self._others] if self._others else self.parameters.values()

    def _earlier(self) -> Iterable[tuple[Tensor, _Earlier]]:
        return [*self._own.items(), *self._others.items()] if self._others else self._own.items()


def silence_hooks(leaves: Iterable[Tensor], stack: ExitStack) -> None:
    for leaf in leaves:
        for table in torch_private.hook_tables(leaf) if leaf.is_leaf else ():
            stack.callback(table.update, dict(table))
            table.clear()


def _added(earlier: Tensor | None, new: Tensor | None) -> Tensor | None:
    """As autograd adds to a gradient: in place, unless that is sparse."""
    if earlier is None or new is None:
        return new if earlier is None else earlier
    with torch.no_grad():
        return new + earlier if earlier.is_sparse else earlier.add_(new)


def parameters_under(tensor: Tensor) -> set[Tensor]:
    """The parameters that a backward pass from the tensor would reach."""
    return {leaf for leaf in _leaves(nodes_under(tensor)) if isinstance(leaf, nn.Parameter)}


def nodes_under(*tensors: Tensor) -> set[Any]:
    seen: set[Any] = set()
    level = {tensor.grad_fn for tensor in tensors}
    while level := level - seen - _NO_NODE:
        seen |= level
        level = {child for node in level for child, _ in node.next_functions}  # type: ignore[union-attr]
    return seen


def _leaves(nodes: Iterable[Any]) -> list[Tensor]:
    return [node.variable for node in nodes if type(node) is torch_private.AccumulateGrad]


def _gradients_of(leaves: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: gradient for name, leaf in leaves.items() if (gradient := leaf.grad) is not None}


def _values(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient
