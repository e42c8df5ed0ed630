"""Gradient caching: any `loss(output, target)` is exact in two passes, if the model keeps rows apart."""

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from truefit.batches.batch import Batch
from truefit.core import rounding, tf32, tree
from truefit.core.errors import Unsplittable
from truefit.core.randomness import RandomState
from truefit.core.state import Buffers, Snapshot, identical, modules_of
from truefit.engine.gradients import Gradients, no_gradient_error
from truefit.engine.microbatch.method import Logs, Method, Observer
from truefit.engine.microbatch.registered import RegisteredTerms
from truefit.engine.microbatch.self_check import projection
from truefit.engine.objective import Objective, Outcome
from truefit.engine.tracing.formula import Formula, Solution, has_no_target
from truefit.engine.tracing.watch import Watch

T = TypeVar("T")


class GradCache(Method):
    """The micro-batches' outputs, then the loss and its gradient on the whole, then each again and backwards.

    The first pass runs with autograd on and drops each graph. Under `no_grad` a model may take other kernels, or
    draw other dropout masks.
    """

    name = "gradient caching"
    way = "gradient caching"

    def __init__(self, objective: Objective, *, tolerant: bool = False) -> None:
        super().__init__(objective, tolerant=tolerant)
        # For each output: its number of dimensions, and which holds the rows (None if all rows share it).
        self._layouts: list[tuple[int, int | None]] | None = None
        self._terms = RegisteredTerms(tolerant=tolerant)

    def study(self, sample: Batch | None) -> None:
        if sample is None:
            return
        shapes = []
        self._terms.begin()
        for batch in (sample, sample.take(slice(sample.rows - 1))):
            own, terms = self.objective.mesh.run(batch, self._look_at)
            shapes.append(own)
            self._terms.add(terms)
        self._terms.learn_growth()
        if len(shapes[0]) != len(shapes[1]):
            raise Unsplittable("the model returns more tensors for more rows", "Return them stacked in one tensor.")
        self._layouts = [(len(more), _row_dimension(more, fewer)) for more, fewer in zip(*shapes, strict=True)]

    def for_check(self) -> Self:
        # The user's loss sees the whole batch, so it needs no check, and may not even run on a few rows.
        method = copy.copy(self)
        task = dataclasses.replace(self.objective.task, loss=projection)
        method.objective = dataclasses.replace(self.objective, task=task)
        return method

    def traced(self, data: Any) -> Any:
        return self.objective.run_model(data)

    def backward(self, batch: Batch, micro_batches: list[Batch], gradients: Gradients, scale: float) -> Logs:
        mesh, device, modules = self.objective.mesh, self.objective.device, modules_of(self.objective.task)
        start = Snapshot(modules, device)

        def go_back(outcome: Outcome, joined: list[_Joined], _: Formula) -> list[_Joined]:
            if outcome.total.isfinite():
                if not outcome.total.requires_grad:
                    raise no_gradient_error()
                (outcome.total * scale).backward(retain_graph=gradients.follow([outcome.total]))
            for whole in joined:
                whole.gradient, whole.tensor.grad = whole.tensor.grad, None
            return joined

        loss, joined = self._first_pass(batch, micro_batches, go_back)
        if loss is None or not math.isfinite(loss):
            return {} if loss is None else {"loss": loss}
        end, buffers = RandomState.capture(device), Buffers(modules)

        start.restore()
        turns = self.turns()
        numbers = {id(micro_batch): number for number, micro_batch in enumerate(micro_batches)}
        coarse = tf32.may_run(device, modules)

        def visit(micro_batch: Batch) -> None:
            with turns.of(micro_batch):
                result, _, terms = self._run(micro_batch)
            outputs, number = tree.tensors(result), numbers[id(micro_batch)]
            pairs = [
                (output, whole.seed(number, output, coarse)) for output, whole in zip(outputs, joined, strict=True)
            ]
            pairs = [(output, seed) for output, seed in pairs if seed is not None and output.requires_grad]
            pairs += self._terms.seeds(terms, scale, last=micro_batch is micro_batches[-1])
            gradients.add([output for output, _ in pairs], [seed for _, seed in pairs if seed is not None])

        mesh.run_each(micro_batches, visit, backward=gradients.add, tolerant=self.tolerant)
        gradients.finish()
        end.restore()
        buffers.restore()
        return {"loss": loss}

    def forward(self, batch: Batch, micro_batches: list[Batch], observe: Observer) -> Solution:
        loss, seen = self._first_pass(
            batch, micro_batches, lambda outcome, _, formula: (observe.read(outcome), formula)
        )
        observe.add(*seen)
        return Solution(loss, {})

    def _run(self, micro_batch: Batch) -> tuple[Any, Watch, Formula | None]:
        return self.objective.watch_model(micro_batch, tolerant=self.tolerant)

    def _look_at(self, batch: Batch) -> tuple[list[torch.Size], Formula | None]:
        output, _, terms = self._run(batch)
        return [tensor.shape for tensor in tree.tensors(output)], terms and terms.detached()

    def _first_pass(
        self, batch: Batch, micro_batches: list[Batch], use: "Callable[[Outcome, list[_Joined], Formula], T]"
    ) -> tuple[float | None, T]:
        """The loss, and what `use` makes of it where it is computed."""
        objective = self.objective
        turns, watches, outputs = self.turns(), list[Watch](), list[Any]()
        self._terms.begin()

        def visit(micro_batch: Batch) -> tuple[Any, Formula | None]:
            watches.clear()
            with turns.of(micro_batch):
                output, watch, terms = self._run(micro_batch)
                if not self.tolerant and any(map(watch.is_reduced, tree.tensors(output))):
                    raise Unsplittable("the model returns a sum or mean over the rows", "Compute it in the loss.")
            watches.append(watch)
            output = tree.map_tensors(lambda t: t.detach().requires_grad_(t.requires_grad), output)
            return output, terms and terms.detached()

        def collect(result: tuple[Any, Formula | None]) -> None:
            outputs.append(result[0])
            self._terms.add(result[1])

        def on_the_whole() -> tuple[float | None, T]:
            outcome, joined, formula = self._loss_of(outputs, target, batch.rows, watches[0])
            loss = outcome.total.item()
            return None if math.isnan(loss) and has_no_target(formula) else loss, use(outcome, joined, formula)

        objective.mesh.run_each(micro_batches, visit, collect, tolerant=self.tolerant)
        target = objective.pair(objective.mesh.whole(batch).data)[1]
        loss, result = objective.mesh.lead(on_the_whole)
        with objective.computing():
            return None if loss is None else loss + self._terms.solve(), result

    def _loss_of(
        self, outputs: list[Any], target: Any, rows: int, watch: Watch
    ) -> "tuple[Outcome, list[_Joined], Formula]":
        """It empties `outputs`. `watch` has seen the last of them made."""
        objective, parts = self.objective, [tree.tensors(output) for output in outputs]
        if len({len(part) for part in parts}) > 1:
            raise Unsplittable("the model returns more tensors for more rows", "Return them stacked in one tensor.")
        columns = list(zip(*parts, strict=True))
        layouts = self._layouts or [_assumed_layout(column) for column in columns]
        joined = [_Joined(column, *layout, self.tolerant) for column, layout in zip(columns, layouts, strict=True)]
        del parts, columns, outputs[:-1]

        # A loss may change its arguments in place, which a leaf of the graph does not allow.
        wholes = iter(joined)
        output = tree.map_tensors(lambda _: next(wholes).tensor.clone(), outputs.pop())
        target = Batch(target).on(objective.device)
        whole = Watch((output, target), rows, objective.task.model, tolerant=True)
        with objective.computing(), watch.active(), whole:
            total = objective.loss_of(output, target)
        if not self.tolerant and watch.depends_on_batch(total):
            raise Unsplittable(
                "the loss reads a tensor that the model stored during its forward pass",
                "Return that tensor from the model, so that the loss gets it for every row.",
            )
        return Outcome(total, None, output, (None, target)), joined, whole.formula(total)


class _Joined:
    """One output of the model for the whole batch, as a leaf of the loss's graph."""

    def __init__(self, parts: tuple[Tensor, ...], ndim: int, dim: int | None, tolerant: bool) -> None:
        self._dim, self._last = dim, len(parts) - 1
        self.gradient: Tensor | None = None
        if dim is None:
            if not tolerant and not all(identical(part, parts[0]) for part in parts):
                raise Unsplittable("an output of the model has no rows, and changes from micro-batch to micro-batch")
            self.tensor = parts[-1].detach()
        else:
            # `squeeze()` drops the rows' dimension from a micro-batch of one row.
            shaped = [part.detach().unsqueeze(dim) if part.ndim < ndim else part.detach() for part in parts]
            if len({(*part.shape[:dim], *part.shape[dim + 1 :]) for part in shaped}) > 1:
                raise Unsplittable("the outputs of the micro-batches differ in more than their number of rows")
            self._lengths = [part.shape[dim] for part in shaped]
            self.tensor = torch.cat(shaped, dim)
        self.tensor.requires_grad_(any(part.requires_grad for part in parts))

    def seed(self, number: int, output: Tensor, coarse: bool) -> Tensor | None:
        """The gradient that a micro-batch goes backwards from, once its output is seen to be as in the first pass."""
        if self.gradient is None:
            return None
        if self._dim is None:
            return self.gradient if number == self._last else None
        first, seed = (
            tensor.split(self._lengths, self._dim)[number] for tensor in (self.tensor.detach(), self.gradient)
        )
        allowed = rounding.tolerance(rounding.coarsest_epsilon([output.dtype], tf32=coarse))
        again = output.detach().reshape(first.shape) if output.numel() == first.numel() else None
        if again is None or not (identical(again, first) or _close(again, first, allowed)):
            raise Unsplittable(
                "the model gave another output for the same rows in the second pass",
                "Draw random numbers from torch's, NumPy's or Python's global generator, and keep state in buffers.",
            )
        return seed.reshape(output.shape)


def _close(a: Tensor, b: Tensor, allowed: float) -> bool:
    finite = b.isfinite()
    return rounding.norm((a - b)[finite]) <= allowed * rounding.norm(b[finite])


def _row_dimension(more: torch.Size, fewer: torch.Size) -> int | None:
    if len(fewer) < len(more):  # squeezed
        return next((dim for dim, (a, b) in enumerate(zip(more, fewer, strict=False)) if a != b), len(fewer))
    differing = [dim for dim, (a, b) in enumerate(zip(more, fewer, strict=False)) if a != b]
    if len(differing) > 1:
        raise Unsplittable("an output of the model pairs each row with every other", "Compare the rows in the loss.")
    return differing[0] if differing else None


def _assumed_layout(parts: tuple[Tensor, ...]) -> tuple[int, int | None]:
    ndim = max(part.ndim for part in parts)
    shared = ndim == 0 and all(identical(part, parts[0]) for part in parts)
    return (0, None) if shared else (max(ndim, 1), 0)
