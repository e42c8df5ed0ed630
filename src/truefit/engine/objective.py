"""Calling a Task's model and loss, in each of the three forms that a Task can give them."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from truefit.batches.batch import Batch
from truefit.core import auxiliary
from truefit.core.devices import autocast
from truefit.core.errors import ConfigError, DataError, Unsplittable
from truefit.distributed.mesh import ONE_PROCESS, Mesh
from truefit.engine.tracing.counts import Counts
from truefit.engine.tracing.formula import Formula
from truefit.engine.tracing.sites import Site
from truefit.engine.tracing.watch import Watch
from truefit.integrations.pyg import structure as pyg
from truefit.integrations.pyg import targets as graph_targets
from truefit.task import Task


@dataclass
class Outcome:
    """One forward pass. `count` is the denominator, if a step stated it. `output` is kept only for metrics.

    `registered` is the sum of the loss terms that the model registered, which `count` does not divide.
    """

    total: Tensor
    count: Any = None
    output: Any = None
    data: Any = None
    registered: Tensor | None = None

    def loss(self) -> Tensor:
        loss = self.total if self.count is None else self.total / self.count
        return loss if self.registered is None else loss + self.registered


@dataclass
class Objective:
    task: Task
    device: torch.device
    precision: str | None
    keep_output: bool = False
    strict: bool = True  # whether a `loss` is watched with nothing taken on trust
    mesh: Mesh = ONE_PROCESS
    sites: set[Site] = field(default_factory=set)  # the torch calls that have been watched

    def computing(self) -> AbstractContextManager[Any]:
        return autocast(self.device, self.precision)

    def run(self, batch: Batch) -> Outcome:
        """The forward pass and the loss, as a plain loop has them."""
        with self.computing():
            return self._run(batch.on(self.device), None)

    def run_on(self, data: Any) -> Outcome:
        """The same on data that is in place, inside `computing`."""
        return self._run(data, None)

    def run_model(self, data: Any) -> Any:
        """So much of that as comes before a `loss`: the model's output, and the terms that it has registered."""
        with auxiliary.LossTerms(self.task.model) as terms:
            output = self._output(self.pair(data)[0], None, True, data)
        return output, auxiliary.added(terms)

    def watch(
        self, batch: Batch, *, tolerant: bool, trust_total: bool = False, counts: Counts | None = None
    ) -> tuple[Outcome, Formula]:
        """The same, and the formula of the loss. Unless `tolerant`, a model that is seen to mix rows is refused."""
        data = batch.on(self.device)
        watch = Watch(data, batch.rows, self.task.model, tolerant=tolerant, counts=counts)
        with self.computing(), self.mesh.watched_by(watch), watch.active():
            outcome = self._run(data, watch, tolerant)
        self.sites |= watch.sites
        return outcome, watch.formula(outcome.total, outcome.count, outcome.registered, trust_total=trust_total)

    def watch_model(self, batch: Batch, *, tolerant: bool) -> tuple[Any, Watch, Formula | None]:
        """The model's output for a task with a `loss`, the Watch that saw it made, and any terms registered."""
        inputs = Batch(self.pair(batch.data)[0]).on(self.device)
        watch = Watch(inputs, batch.rows, self.task.model, tolerant=tolerant)
        with self.computing(), self.mesh.watched_by(watch), watch.active():
            with auxiliary.LossTerms(self.task.model) as terms:
                output = self._output(inputs, watch, tolerant, batch.data)
            registered = auxiliary.added(terms)
        self.sites |= watch.sites
        return output, watch, None if registered is None else watch.formula_of_terms(registered)

    def loss_of(self, output: Any, target: Any) -> Tensor:
        assert self.task.loss is not None
        return _scalar(self.task.loss(output, target), "loss")

    def pair(self, data: Any) -> tuple[Any, Any]:
        if pyg.is_graph(data):
            graph_targets.refuse_hidden_labels(data)
            return data, graph_targets.target_of(data)
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise DataError(
                f"loss needs batches of the form (x, y), and this one is {_form(data)}. "
                "For any other form, give the Task step=lambda model, batch: ... instead."
            )
        return data[0], data[1]

    def _run(self, data: Any, watch: Watch | None, tolerant: bool = True) -> Outcome:
        with auxiliary.LossTerms(self.task.model) as terms:
            outcome = self._call(data, watch, tolerant)
        outcome.registered = auxiliary.added(terms)
        return outcome

    def _call(self, data: Any, watch: Watch | None, tolerant: bool) -> Outcome:
        output = count = None
        if self.task.loss is not None:
            inputs, target = self.pair(data)
            output = self._output(inputs, watch, tolerant, data)
            if watch is not None:
                watch.strict = self.strict
            total = self.loss_of(output, target)
        elif self.task.step is not None:
            total, count, output = self._step(data)
        else:
            output, total = self._own_loss(data)
        return Outcome(total, count, _logits(output), data) if self.keep_output else Outcome(total, count)

    def _output(self, inputs: Any, watch: Watch | None, tolerant: bool, data: Any) -> Any:
        output = graph_targets.scored(_logits(self.task.model(inputs)), data)
        if watch is not None and tolerant:
            watch.forgive(output)
        elif watch is not None and (cause := watch.mixing(output)):
            raise Unsplittable(cause)
        return output

    def _step(self, data: Any) -> tuple[Tensor, Any, Any]:
        assert self.task.step is not None
        outputs: list[Any] = []
        with ExitStack() as stack:
            if self.keep_output:
                stack.enter_context(self.task.model.register_forward_hook(lambda _, __, out: outputs.append(out)))
            result = self.task.step(self.task.model, data)
        total, count = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        is_number = isinstance(count, Real) or (isinstance(count, Tensor) and count.numel() == 1)
        if isinstance(result, tuple) and len(result) == 2 and not is_number:
            raise ConfigError(f"step returned (total, count), and count is {_form(count)}. It must be one number.")
        return _scalar(total, "step"), count, outputs[0] if len(outputs) == 1 else None

    def _own_loss(self, data: Any) -> tuple[Any, Tensor]:
        if not isinstance(data, Mapping):
            raise ConfigError(
                f"The Task has no loss, and its batch is {_form(data)}, not a mapping for model(**batch).loss. "
                "Give it loss=... for (x, y) batches, or step=... for any other."
            )
        output = self.task.model(**data)
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if loss is None:
            raise ConfigError(
                f"model(**batch) returned no loss for a batch with {', '.join(map(str, data))}. "
                'Add "labels" to the batch, or give the Task step=...'
            )
        return output, _scalar(loss, "The model's loss")


def _logits(output: Any) -> Any:
    return output if isinstance(output, Tensor) else getattr(output, "logits", output)


def _scalar(loss: Any, source: str) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ConfigError(
            f"{source} must give a scalar tensor, and it gave {_form(loss)}. "
            f"{'Reduce it with .mean() or .sum().' if isinstance(loss, Tensor) else 'Return the loss tensor itself.'}"
        )
    return loss


def _form(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a {type(value).__name__}"
