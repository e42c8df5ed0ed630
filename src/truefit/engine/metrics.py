"""A Task's metrics, added up so that every validation row counts once."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from truefit.core import tree
from truefit.core.errors import ConfigError
from truefit.core.protocols import is_metric_object
from truefit.core.reach import reachable
from truefit.engine.objective import Outcome
from truefit.engine.tracing.formula import Reduction
from truefit.engine.tracing.watch import Watch
from truefit.integrations.pyg import structure as pyg
from truefit.integrations.pyg import targets as graph_targets
from truefit.task import Task

Reading = tuple[dict[str, tuple[float, float]], tuple[Any, Any] | None]


class Metrics:
    def __init__(self, task: Task, device: torch.device) -> None:
        self._model = task.model
        metrics = dict((task.metrics or {}).items())
        self._objects = {name: metric for name, metric in metrics.items() if is_metric_object(metric)}
        self._functions = {name: metric for name, metric in metrics.items() if name not in self._objects}
        self._sums = {name: [0.0, 0.0] for name in self._functions}
        self._names = list(metrics)
        for metric in self._objects.values():
            metric.reset()
            if isinstance(metric, torch.nn.Module):
                metric.to(device)

    def read(self, outcome: Outcome) -> Reading:
        """What a pass adds, which is small unless there are metric objects."""
        if not self._names:
            return {}, None
        if outcome.output is None:
            raise ConfigError("metrics need the model's output, and step did not call model(...) exactly once.")
        target, sums = _target(outcome.data), {}
        output = graph_targets.scored(outcome.output, outcome.data)
        for name, function in self._functions.items():
            values = torch.as_tensor(function(output, target))
            if values.ndim:
                sums[name] = values.cpu().double().sum().item(), float(values.numel())
            else:
                sums[name] = self._undo_mean(name, output, target)
        return sums, (output, target) if self._objects else None

    def add(self, reading: Reading) -> None:
        for metric in self._objects.values():
            metric.update(*reading[1] or ())
        for name, (total, count) in reading[0].items():
            self._sums[name][0] += total
            self._sums[name][1] += count

    def results(self) -> dict[str, Any]:
        found: dict[str, Any] = {n: total / count if count else math.nan for n, (total, count) in self._sums.items()}
        for name, metric in self._objects.items():
            found[name] = computed(metric)
            metric.reset()
        return {name: found[name] for name in self._names}

    def _undo_mean(self, name: str, output: Any, target: Any) -> tuple[float, float]:
        """The total and count behind a metric that returns `values.mean()`. A mean of such means would be wrong."""
        rows = next((len(tensor) for tensor in tree.tensors(target) if tensor.ndim), 1)
        watch = Watch((output, target), rows, self._model, tolerant=True)
        with watch.active():
            value = self._functions[name](output, target)
        if isinstance(value, Tensor):
            formula = watch.formula(value)
            mean = formula.inputs[0]
            is_mean = isinstance(mean, Reduction) and mean.count is not None and not formula.program
            if is_mean and isinstance(mean, Reduction) and (not formula.mixed or rows == 1):
                count = float(mean.count or 0)
                return (value.item() * count, count) if count else (0.0, 0.0)
        raise ConfigError(
            f"metrics[{name!r}] returned one number for a batch, which cannot be added up over batches. Return one "
            "value for each sample, like `output.argmax(1) == target`, or pass a torchmetrics-style object."
        )


def computed(metric: Any) -> Any:
    with unsynced([metric]):
        return tree.map_tensors(Tensor.tolist, metric.compute())


@contextmanager
def unsynced(roots: list[Any]) -> Iterator[None]:
    """Metric objects see every row, so torchmetrics must not wait for the other ranks to add in theirs."""
    found = [*roots, *(slot.get() for slot in reachable(roots).values())]
    modules = {part for value in found if isinstance(value, torch.nn.Module) for part in value.modules()}
    with ExitStack() as stack:
        for part in modules:
            if "distributed_available_fn" in vars(part):
                stack.callback(setattr, part, "distributed_available_fn", part.distributed_available_fn)
                vars(part)["distributed_available_fn"] = bool  # False, and it can be copied and pickled
        yield


def _target(data: Any) -> Any:
    if pyg.is_graph(data):
        return graph_targets.target_of(data)
    if isinstance(data, tuple | list) and len(data) == 2:
        return data[1]
    for key in ("labels", "y"):
        if (target := data.get(key) if isinstance(data, Mapping) else getattr(data, key, None)) is not None:
            return target
    raise ConfigError('metrics need a target: a batch of the form (x, y), or one with "labels" or .y.')
