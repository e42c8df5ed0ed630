"""Calling a Task's model and loss, in each of the three forms that a Task can give them."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from truefit.batches.batch import Batch
from truefit.batches.batch_dim import as_given
from truefit.core import auxiliary, tree
from truefit.core.devices import autocast, read_numbers
from truefit.core.errors import ConfigError, DataError, Unsplittable
from truefit.core.torch_private import function_modes_off
from truefit.distributed.mesh import ONE_PROCESS, Mesh
from truefit.engine.gradients import nodes_under
from truefit.engine.tracing.counts import Counts
from truefit.engine.tracing.formula import Formula
from truefit.engine.tracing.sites import CallLog
from truefit.engine.tracing.watch import Watch
from truefit.integrations.pyg import structure as pyg
from truefit.integrations.pyg import targets as graph_targets
from truefit.task import Task


@dataclass
class Outcome:
    """One forward pass. `count` is the denominator, if a step stated it. `output` is kept only for metrics.

    `registered` is the sum of the loss terms that the model registered, which `count` does not divide.
    `logs` are the numbers that a step returned beside its loss.
    """

    total: Tensor
    count: Any = None
    output: Any = None
    data: Any = None
    registered: Tensor | None = None
    logs: dict[str, Any] = field(default_factory=dict)

    def loss(self) -> Tensor:
        loss = self.total if self.count is None else self.total / self.count
        return loss if self.registered is None else loss + self.registered

    def numbers(self, loss: Tensor) -> dict[str, float]:
        """The loss and the logs, with one wait for the device."""
        return read_numbers({"loss": loss, **self.logs}) if self.logs else {"loss": loss.item()}


@dataclass
class Objective:
    """A Task's forward pass.

    Attributes:
        keeps_logs: whether an Outcome has the step's logs.
        log_names: those that the step has returned, kept or not.
        loss_dtype: that of the last loss.
    """

    task: Task
    device: torch.device
    precision: str | None
    keep_output: bool = False
    strict: bool = True  # whether a `loss` is watched with nothing taken on trust
    mesh: Mesh = ONE_PROCESS
    calls: CallLog = field(default_factory=CallLog)  # those that have been watched
    has_custom_nodes: bool = False
    keeps_logs: bool = False
    log_names: set[str] = field(default_factory=set)
    loss_dtype: torch.dtype | None = None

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
        watch = Watch(data, batch.rows, self.task.model, tolerant=tolerant, counts=counts, log=self.calls)
        with self.computing(), self.mesh.watched_by(watch), watch.active():
            outcome = self._run(data, watch, tolerant)
        self._note_custom_nodes(outcome.total)
        formula = watch.formula(outcome.total, outcome.count, outcome.registered, outcome.logs, trust_total=trust_total)
        return outcome, formula

    def watch_model(self, batch: Batch, *, tolerant: bool) -> tuple[Any, Watch, Formula | None]:
        """The model's output for a task with a `loss`, the Watch that saw it made, and any terms registered."""
        inputs, target = _pair(batch.data)
        inputs = Batch(inputs).on(self.device)
        watch = Watch(inputs, batch.rows, self.task.model, tolerant=tolerant, log=self.calls)
        with self.computing(), self.mesh.watched_by(watch), watch.active():
            with auxiliary.LossTerms(self.task.model) as terms:
                output = self._output(self.pair((inputs, target))[0], watch, tolerant, batch.data)
            registered = auxiliary.added(terms)
        self._note_custom_nodes(output)
        watch.log = CallLog()  # it goes on to see the loss, which gets the whole batch
        return output, watch, None if registered is None else watch.formula_of_terms(registered)

    def loss_of(self, output: Any, target: Any) -> Tensor:
        assert self.task.loss is not None
        return self._scalar(self.task.loss(output, target), "loss")

    def pair(self, data: Any) -> tuple[Any, Any]:
        """The input and the target, as the user's code takes them."""
        return as_given(_pair(data), self.task.batch_dim)

    def _note_custom_nodes(self, results: Any) -> None:
        if self.mesh.size > 1 and any(site.function == "register_hook" for site in self.calls.sites):
            self.mesh.note_hooks()
        if self.has_custom_nodes:
            self.calls.note_custom_nodes(nodes_under(*tree.tensors(results)))

    def _run(self, data: Any, watch: Watch | None, tolerant: bool = True) -> Outcome:
        with auxiliary.LossTerms(self.task.model) as terms:
            if self.task.loss is not None:
                inputs, target = self.pair(data)
                output = self._output(inputs, watch, tolerant, data)
                if watch is not None:
                    watch.strict = self.strict
                outcome = Outcome(
                    self.loss_of(output, target), None, output, data if inputs is data else (inputs, target)
                )
            else:
                data = as_given(data, self.task.batch_dim)
                outcome = self._own_loss(data) if self.task.step is None else self._step(data)
        outcome.registered = auxiliary.added(terms)
        outcome.output, outcome.data = (_logits(outcome.output), outcome.data) if self.keep_output else (None, None)
        return outcome

    def _output(self, inputs: Any, watch: Watch | None, tolerant: bool, data: Any) -> Any:
        output = graph_targets.scored(_logits(self.task.model(inputs)), data)
        if watch is not None and tolerant:
            watch.forgive(output)
        elif watch is not None and (cause := watch.mixing(output)):
            raise Unsplittable(cause)
        return output

    def _step(self, data: Any) -> Outcome:
        assert self.task.step is not None
        outputs: list[Any] = []
        with ExitStack() as stack:
            if self.keep_output:
                stack.enter_context(self.task.model.register_forward_hook(lambda _, __, out: outputs.append(out)))
            result, logs = _loss_and_logs(self.task.step(self.task.model, data))
        self.log_names.update(logs)
        total, count = _total_and_count(result) if isinstance(result, tuple) else (result, None)
        output = outputs[0] if len(outputs) == 1 else None
        return Outcome(self._scalar(total, "step"), count, output, data, logs=logs if self.keeps_logs else {})

    def _own_loss(self, data: Any) -> Outcome:
        if not isinstance(data, Mapping):
            raise ConfigError(
                f"There is no loss, and the batch is {_form(data)}, not a mapping for model(**batch).loss. "
                "Give loss=... for (x, y) batches, or step=... for any other."
            )
        output = self.task.model(**data)
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if loss is None:
            raise ConfigError(
                f"model(**batch) returned no loss for a batch with {', '.join(map(str, data))}. "
                'Add "labels" to the batch, or give step=...'
            )
        return Outcome(self._scalar(loss, "The model's loss"), None, output, data)

    def _scalar(self, loss: Any, source: str) -> Tensor:
        with function_modes_off():  # which spares two watched calls
            if isinstance(loss, Tensor) and loss.numel() == 1:
                self.loss_dtype = loss.dtype
                return loss
        advice = "Reduce it with .mean() or .sum()." if isinstance(loss, Tensor) else "Return the loss tensor itself."
        raise ConfigError(f"{source} must give a scalar tensor, and it gave {_form(loss)}. {advice}")


def _pair(data: Any) -> tuple[Any, Any]:
    if pyg.is_graph(data):
        graph_targets.refuse_hidden_labels(data)
        return data, graph_targets.target_of(data)
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise DataError(
            f"loss needs batches of the form (x, y), and this one is {_form(data)}. "
            "For any other form, give step=lambda model, batch: ... instead."
        )
    return data[0], data[1]


def _loss_and_logs(result: Any) -> tuple[Any, dict[str, Any]]:
    if not isinstance(result, Mapping):
        return result, {}
    if "loss" not in result:
        raise ConfigError(f'step returned the keys {", ".join(map(repr, result))}, and one must be "loss".')
    logs = {str(name): value for name, value in result.items() if name != "loss"}
    if type(result) is not dict:  # a model's own output, with its logits
        logs = {name: value for name, value in logs.items() if _is_number(value) and not getattr(value, "ndim", 0)}
    for name, value in logs.items():
        if not _is_number(value):
            raise ConfigError(
                f"step returned {name!r} beside its loss, and that is {_form(value)}. Reduce it to one number, as "
                "with .mean(), or leave it out."
            )
    return result["loss"], logs


def _total_and_count(result: tuple[Any, ...]) -> tuple[Any, Any]:
    if len(result) == 2 and all(map(_is_number, result)):
        return result
    if len(result) == 2 and _is_number(result[1]) and not torch.is_floating_point(torch.as_tensor(result[1])):
        return result  # a count, beside a total that has not been reduced
    forms = ", ".join("a number" if _is_number(part) else _form(part) for part in result)
    raise ConfigError(
        f"step returned ({forms}), as if it handed on a model's (logits, loss). Return the loss alone, or a dict "
        'such as {"loss": loss, "accuracy": accuracy}. A pair stands for (total, count), and each must be one number.'
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)


def _logits(output: Any) -> Any:
    return output if isinstance(output, Tensor) else getattr(output, "logits", output)


def _form(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a {type(value).__name__}"
