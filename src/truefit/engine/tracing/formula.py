"""A loss written as a formula over sums of rows.

The loss of a micro-batch is f(its sums). The loss of the whole batch is the same f of the sums of all, and the
derivative of f there is the weight that each micro-batch's sum needs in the backward pass. Replaying f, instead of
matching known losses, makes `total / count.clamp(min=1)` and `a / n + 0.1 * b / m` as exact as a plain mean.
"""

import copy
import enum
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from truefit.core import tree
from truefit.core.devices import for_float64, read_numbers, widened
from truefit.core.errors import Unsplittable
from truefit.core.state import identical

STATE_THE_COUNT = "Return (total, count) from the step, or divide one sum over the rows by another."


class Reduction:
    """A sum over rows, or with `count` a mean. `size` is the number of elements that went in, unless a mask
    picked them. A count that the host would have to wait for stays on the device, as a tensor.
    """

    def __init__(self, value: Tensor, count: float | Tensor | None, size: int | None, mixed: str | None) -> None:
        self.value, self.count, self.size, self.mixed = value, count, size, mixed

    @property
    def is_known_empty(self) -> bool:
        """A count on the device is not looked at. The losses that have one give no gradient where it is 0."""
        return not isinstance(self.count, Tensor) and self.count == 0

    @property
    def elements(self) -> float | Tensor:
        """What turns the value into a sum."""
        return self.count if isinstance(self.count, Tensor) else self.count or 1


class Given:
    """A number or tensor that enters the formula from outside: `0.5`, `len(y)`, a penalty on the weights."""

    def __init__(self, value: Any, *, declared: bool = False) -> None:
        self.value = value
        self.declared = declared  # the user said that it is a count


class Call:
    """A torch function applied to other nodes. They fill the template's `SLOT`s, in order."""

    detaches = False  # no part of a signature, since a check may run the same code with no gradients

    def __init__(self, function: Callable[..., Any], template: Any, operands: "list[Node]", in_place: bool) -> None:
        self.function, self.template, self.operands, self.in_place = function, template, operands, in_place


Node = Reduction | Given | Call


class _Slot(enum.Enum):
    SLOT = 0


SLOT = _Slot.SLOT


class Growth(enum.IntEnum):
    """How a Given of the whole batch follows from those of its micro-batches. The first that holds is used."""

    COUNTED = 0  # a sum over rows that went through Python, like `mask.sum().item()`
    DECLARED = 1
    PER_ROW = 2  # like `len(y)`
    INVERSE = 3  # like `1 / len(y)`
    SAME = 4


class _Instruction(NamedTuple):
    function: Callable[..., Any]
    template: Any
    operands: tuple[int, ...]
    in_place: bool
    detaches: bool


class Formula:
    """The loss of one micro-batch.

    Attributes:
        inputs: its Reductions and Givens. The results of `program` follow them in one numbering.
        beside: the nodes that only logs, and the terms that the model registered, use.
        logs: the node of each number that the step returned beside its loss.
        signature: equal for two micro-batches that compute their loss in the same way.
        mixed: why the formula does not hold for a batch in micro-batches, if it does not.
    """

    def __init__(
        self,
        loss: Node,
        count: Node | None,
        branches: Sequence[tuple[Node, bool]],
        counts: set[float],
        rows: int,
        registered: Node | None = None,
        logs: Mapping[str, Node] = {},
    ) -> None:
        self.rows, self.counts = rows, counts
        own = learned = set(_in_order([loss]))
        if registered is not None:
            loss = Call(torch.add, ((SLOT, SLOT), {}), [loss, registered], in_place=False)
            learned = set(_in_order([loss]))
        used = learned.union(_in_order(logs.values()))
        # Models also branch on sums, to pick a faster kernel. That is no part of the loss.
        branches = [branch for branch in branches if any(_decides(node, used) for node in _in_order([branch[0]]))]
        nodes = _in_order([loss, *(node for node, _ in branches), *logs.values()])
        inputs = [node for node in nodes if not isinstance(node, Call)]
        # No backward pass may start from a log: even with a weight of 0 it would leave gradients, or NaN.
        self.inputs = [_without_gradient(node) if node in used and node not in learned else node for node in inputs]
        calls = [node for node in nodes if isinstance(node, Call)]
        number = {id(node): index for index, node in enumerate([*inputs, *calls])}
        self.program = [
            _Instruction(c.function, c.template, tuple(number[id(o)] for o in c.operands), c.in_place, c.detaches)
            for c in calls
        ]
        self.loss = number[id(loss)]
        self.beside = {number[id(node)] for node in used - own}
        self.logs = {name: number[id(node)] for name, node in logs.items()}
        self.count = None if count is None else number[id(count)]
        self.branches = [(number[id(node)], taken) for node, taken in branches]
        self.mixed = next((node.mixed for node in self.inputs if isinstance(node, Reduction) and node.mixed), None)
        self.signature = (
            tuple(map(_outline, self.inputs)),
            tuple((_name(step.function), _text(step.template), step.operands) for step in self.program),
            tuple(self.branches),
            tuple(self.logs.items()),
        )

    def detached(self) -> "Formula":
        """A copy that holds no autograd graph."""
        formula = copy.copy(self)
        formula.inputs = [copy.copy(node) for node in self.inputs]
        for node in formula.inputs:
            if isinstance(node.value, Tensor):
                node.value = node.value.detach().clone().requires_grad_(node.value.requires_grad)
        return formula

    def givens(self) -> dict[int, Given]:
        return {index: node for index, node in enumerate(self.inputs) if isinstance(node, Given)}

    def unit_divisors(self) -> set[int]:
        """The Givens that are 1 and divide something, as `max(n, 1)` is for few rows."""
        divisions = [step for step in self.program if "div" in getattr(step.function, "__name__", "")]
        ones = {index for index, given in self.givens().items() if as_number(given.value) == 1}
        return ones & {step.operands[-1] for step in divisions}

    def assumed_growth(self) -> dict[int, set[Growth]]:
        """What can be said of the Givens when no second size of micro-batch could be tried."""
        factors = {
            operand
            for step in self.program
            if any(word in getattr(step.function, "__name__", "") for word in ("div", "mul"))
            for operand in step.operands
        }
        growth = {}
        for index, given in self.givens().items():
            number = as_number(given.value)
            may_be_a_count = index in factors and number is not None and number.is_integer() and number != 0
            growth[index] = {Growth.DECLARED if given.declared else Growth.COUNTED if may_be_a_count else Growth.SAME}
        return growth


@dataclass
class Solution:
    """The loss of a whole batch, and its derivative by each input that has one.

    The weight of a mean is that of one of its elements. `loss` is None if the batch has no target.
    """

    loss: float | None
    weights: dict[int, Tensor]
    logs: dict[str, float] = field(default_factory=dict)
    signature: Any = None

    def numbers(self) -> dict[str, float]:
        return {} if self.loss is None else {"loss": self.loss, **self.logs}


class Tally:
    """The formulas of several micro-batches, added up. It keeps no autograd graph."""

    def __init__(self) -> None:
        self.rows = 0
        self.signature: Any = None
        self._sums: dict[int, Sum] = {}
        self._givens: dict[int, _Series] = {}

    def add(self, formula: Formula) -> None:
        if self.signature is None:
            self.signature, self._program, self._beside = formula.signature, formula.program, formula.beside
            self._logs, inputs = formula.logs, list(enumerate(formula.inputs))
            self._sums = {index: Sum(node) for index, node in inputs if isinstance(node, Reduction)}
            self._givens = {index: _Series(node, formula.rows) for index, node in inputs if isinstance(node, Given)}
            self._loss, self._count, self._branches = formula.loss, formula.count, formula.branches
        elif formula.signature != self.signature:
            raise Unsplittable(
                "the loss is computed in another way for one micro-batch than for the next", STATE_THE_COUNT
            )
        for index, node in enumerate(formula.inputs):
            if isinstance(node, Reduction):
                self._sums[index].add(node)
            else:
                self._givens[index].add(node, formula)
        self.rows += formula.rows

    def growth(self) -> dict[int, set[Growth]]:
        """For each Given, the kinds of growth that fit every micro-batch so far."""
        return {index: set(series.possible) for index, series in self._givens.items()}

    def require(self, allowed: dict[int, set[Growth]]) -> None:
        """Refuses a Given that the micro-batches so far show to grow in no allowed way."""
        for index, series in self._givens.items():
            # Only the most specific explanation counts. If it fails, a weaker one that happens to fit is a guess.
            growth = min(allowed[index], default=None)
            if growth is Growth.PER_ROW and Growth.SAME in allowed[index] and not series.is_zero:
                raise Unsplittable("the loss uses a number that was 0 whenever it was studied", STATE_THE_COUNT)
            if growth not in series.possible:
                raise Unsplittable(
                    "the loss uses a value that changes from micro-batch to micro-batch, and is no sum over rows",
                    STATE_THE_COUNT,
                )

    def solve(self, allowed: dict[int, set[Growth]] | None, rows: int | None = None) -> Solution:
        """The whole batch's loss. With more `rows` than were added, it is an estimate of the weights for that many.

        `allowed` is the growth that other sizes have left possible; None takes a single micro-batch as it is.
        """
        if allowed is not None:
            self.require(allowed)
        stretch = (rows or self.rows) / self.rows
        if not (self._program or self._givens or self._branches) and len(self._sums) == 1:
            return self._solve_one_sum(stretch)
        # Hooks that drop what a pass saves are not meant for this small graph.
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
            totals = {index: (s.total * stretch).requires_grad_(s.differentiable) for index, s in self._sums.items()}
            values: dict[int, Any] = {index: self._sums[index].finish(totals[index], stretch) for index in totals}
            for index, series in self._givens.items():
                values[index] = series.whole(
                    Growth.SAME if allowed is None else min(allowed[index]), self.rows, stretch
                )
            sources = {**{index: values[index] for index in self._givens}, **totals}
            sources = {index: value for index, value in sources.items() if getattr(value, "requires_grad", False)}
            self._replay(values)
            if stretch == 1 and any(bool(values[index]) != taken for index, taken in self._branches):
                raise Unsplittable("the code branches on a sum, and the whole batch takes the other branch")
            loss = values[self._loss]
            value, logs = self._read(values) if stretch == 1 or loss.is_cpu else (math.nan, {})  # no estimate waits
            if value is None:
                return Solution(None, {})
            if not loss.requires_grad:
                return Solution(value, {}, logs)
            found = torch.autograd.grad(loss, list(sources.values()), allow_unused=True)
            weights = {index: weight for index, weight in zip(sources, found, strict=True) if weight is not None}
        return Solution(value, {index: weight.detach() for index, weight in weights.items()}, logs, self.signature)

    def _solve_one_sum(self, stretch: float) -> Solution:
        """The usual loss needs no autograd."""
        values = {0: (only := self._sums[0]).finish(only.total * stretch, stretch)}
        value, logs = self._read(values) if stretch == 1 or values[0].is_cpu else (math.nan, {})
        if value is None or not only.differentiable:
            return Solution(value, {}, logs)
        weight = torch.ones_like(only.total) / (1 if only.count is None else only.count * stretch)
        return Solution(value, {0: weight}, logs, self.signature)

    def _read(self, values: dict[int, Any]) -> tuple[float | None, dict[str, float]]:
        """The loss and the logs."""
        wanted = (self._loss, self._count, *self._logs.values())
        read = read_numbers({index: values.get(index, 1) for index in wanted})  # type: ignore[arg-type]
        is_empty = read[self._count] == 0 or (math.isnan(read[self._loss]) and self._empty())
        return None if is_empty else read[self._loss], {name: read[index] for name, index in self._logs.items()}

    def _replay(self, values: dict[int, Any]) -> None:
        for step in self._program:
            operands = iter([values[index] for index in step.operands])
            args, kwargs = tree.map_leaves(lambda leaf: next(operands) if leaf is SLOT else leaf, step.template)  # noqa: B023
            if step.in_place:
                args = (args[0].clone(), *args[1:])
            result = step.function(*args, **kwargs)
            result = args[0] if step.in_place else result
            values[len(values)] = result.detach() if step.detaches else result

    def _empty(self) -> bool:
        """Whether the loss is 0/0 for want of a target, and not NaN for another reason."""
        sums = [s for index, s in self._sums.items() if index not in self._beside]
        return all(s.total.isfinite().all() and not (s.differentiable and s.total.any()) for s in sums) and any(
            s.count == 0 or (s.count is None and not s.total.any()) for s in sums
        )


def has_no_target(formula: Formula) -> bool:
    tally = Tally()
    tally.add(formula)
    return tally.solve(None).loss is None


class Sum:
    """One Reduction over several micro-batches. It is kept in float64."""

    def __init__(self, first: Reduction) -> None:
        self.total = torch.zeros(first.value.shape, dtype=torch.float64, device=for_float64(first.value.device))
        self.count: float | Tensor | None = None if first.count is None else 0.0
        self.differentiable = False
        self._dtype, self._device = first.value.dtype, first.value.device

    def add(self, reduction: Reduction) -> None:
        self.differentiable |= reduction.value.requires_grad
        part = widened(reduction.value.detach()).to(self.total.device) * reduction.elements
        if isinstance(reduction.count, Tensor):  # the mean of nothing is NaN, and adds nothing
            self.total += part.masked_fill(reduction.count == 0, 0)
        elif reduction.count != 0:
            self.total += part
        if self.count is not None and reduction.count is not None:
            self.count += reduction.count

    def finish(self, total: Tensor, stretch: float) -> Tensor:
        value = total if self.count is None else total / (self.count * stretch)
        return (value if self._dtype.is_floating_point else value.round()).to(self._dtype).to(self._device)


class _Series:
    """One Given over several micro-batches."""

    def __init__(self, first: Given, rows: int) -> None:
        self._first = first.value.detach() if isinstance(first.value, Tensor) else first.value
        self._number, self._first_rows, self._total = as_number(first.value), rows, 0.0
        self.is_zero = True  # which fits every kind of growth, and so shows none
        self._differentiable = getattr(first.value, "requires_grad", False)
        self.possible = {Growth.PER_ROW, Growth.SAME} if self._number is None else set(Growth)
        if not first.declared:
            self.possible.discard(Growth.DECLARED)

    def add(self, given: Given, formula: Formula) -> None:
        number = as_number(given.value)
        if number is None or self._number is None:
            if not isinstance(given.value, Tensor) or not identical(given.value.detach(), self._first):
                self.possible.clear()
            elif self.is_zero and given.value.any():
                self.is_zero = False
                self.possible.discard(Growth.PER_ROW)
            return
        self._total, self.is_zero = self._total + number, self.is_zero and number == 0
        holds = {
            Growth.COUNTED: number in formula.counts,
            Growth.DECLARED: True,
            Growth.PER_ROW: math.isclose(number / formula.rows, self._number / self._first_rows, rel_tol=1e-14),
            Growth.INVERSE: math.isclose(number * formula.rows, self._number * self._first_rows, rel_tol=1e-14),
            Growth.SAME: number == self._number,
        }
        self.possible = {growth for growth in self.possible if holds[growth]}

    def whole(self, growth: Growth, rows: int, stretch: float) -> Any:
        if growth is Growth.SAME or self._number is None:
            return self._first.clone().requires_grad_() if self._differentiable else self._first
        value = self._number * self._first_rows / rows / stretch if growth is Growth.INVERSE else self._total * stretch
        if isinstance(self._first, Tensor):
            return torch.full_like(self._first, value if self._first.is_floating_point() else round(value))
        return round(value) if isinstance(self._first, int) else value


def as_number(value: Any) -> float | None:
    if isinstance(value, Tensor) and (value.numel() != 1 or value.requires_grad or value.is_complex()):
        return None
    return float(value)


def _name(function: Any) -> tuple[str, str]:
    """The same in every process. A property such as `.T` is known by what its `__get__` belongs to."""
    return getattr(function, "__qualname__", str(function)), getattr(
        getattr(function, "__self__", None), "__name__", ""
    )


def _text(template: Any) -> str:
    """Without the number of the device, which differs between ranks."""
    return re.sub(r"index=\d+", "", repr(template))


def _outline(node: Reduction | Given) -> Any:
    kind = "given" if isinstance(node, Given) else "sum" if node.count is None else "mean"
    return kind, tuple(getattr(node.value, "shape", ()))


def _without_gradient(node: Reduction | Given) -> Reduction | Given:
    node = copy.copy(node)
    node.value = node.value.detach() if isinstance(node.value, Tensor) else node.value
    return node


def _decides(node: Node, used: set[Node]) -> bool:
    return isinstance(node, Reduction) and (node in used or node.value.requires_grad)


def _in_order(roots: Iterable[Node]) -> list[Node]:
    """The nodes under the roots, each after its operands. A loop, since `loss += ...` can nest deeply."""
    ordered: dict[int, Node] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if id(node) in ordered:
            continue
        if expanded or not isinstance(node, Call):
            ordered[id(node)] = node
        else:
            stack += [(node, True), *((operand, False) for operand in reversed(node.operands))]
    return list(ordered.values())
