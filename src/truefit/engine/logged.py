"""Validation of a module that has its own `validation_step`: what it logs, with every row counted once."""

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truefit.batches.batch import Batch
from truefit.batches.batch_dim import BatchDim, as_given
from truefit.core import randomness, rounding
from truefit.core.copy_on_write import weights_guarded
from truefit.core.devices import autocast
from truefit.core.errors import Unsplittable, warn
from truefit.core.plan import Plan
from truefit.core.state import Buffers
from truefit.distributed.mesh import Mesh
from truefit.engine.metrics import computed
from truefit.engine.microbatch.splitter import rows_to_check
from truefit.engine.quiet import Quiet
from truefit.engine.tracing.formula import Formula, Growth, Tally
from truefit.engine.tracing.watch import Watch
from truefit.integrations.lightning.hooks import defines
from truefit.integrations.lightning.logbook import Entry, Logbook
from truefit.integrations.lightning.steps import Recipe


class _Value(NamedTuple):
    number: float
    weight: float
    reduction: str
    formula: Formula | None = None


class _Habit(NamedTuple):
    """How a logged value follows the number of rows."""

    growth: dict[int, set[Growth]] | None = None
    fixed_weight: bool = False


class LoggedValidation:
    """Batches are combined as Lightning does it: a mean by their rows, unless `reduce_fx` or `batch_size` is given.

    A split batch first has its value put together from its micro-batches, by the formula that its loss would use.
    The first replica validates every row, since the module may collect them in its own attributes.
    """

    def __init__(self, recipe: Recipe, batch_dim: BatchDim, plan: Plan, device: torch.device, mesh: Mesh) -> None:
        self._recipe, self._plan, self._device, self._mesh = recipe, plan, device, mesh
        self._batch_dim = batch_dim
        self._habits: dict[str, _Habit] | None = None

    def run(self, batches: Iterable[Batch]) -> dict[str, Any]:
        """Call it with the model in eval mode, and with no gradients."""
        recipe, mesh, objects = self._recipe, self._mesh, Logbook()
        series: dict[str, list[_Value]] = {}

        def hook(name: str) -> dict[str, float]:
            _note_objects(book := recipe.call_hook(name), objects)
            return {name: float(entry.value) for name, entry in book.entries.items()}

        def on_lead(name: str) -> dict[str, float]:
            return mesh.lead(lambda: hook(name), changing=name) if defines(recipe.module, name) else {}

        with recipe.undone_on_failure():
            opening = on_lead("on_validation_epoch_start")
            for index, batch in enumerate(batches):
                for name, value in self._of_batch(mesh.whole(batch, compare=index == 0), index, objects).items():
                    series.setdefault(name, []).append(value)
            closing = on_lead("on_validation_epoch_end")
        results: dict[str, Any] = {"loss": math.nan} | {name: _reduced(values) for name, values in series.items()}
        results |= opening | closing | mesh.lead(lambda: _computed(objects))
        return results if "loss" in series else results | {"loss": results.get("val_loss", results["loss"])}

    def _of_batch(self, batch: Batch, index: int, objects: Logbook) -> dict[str, _Value]:
        micro_batches = batch.micro_batches(self._plan)
        if len(micro_batches) == 1:
            return self._pass(batch, index, objects, watched=False)
        if self._habits is None:
            self._habits = self._study(batch, index)
        return _joined([self._pass(micro_batch, index, objects) for micro_batch in micro_batches], self._habits)

    def _pass(
        self, micro_batch: Batch, index: int, objects: Logbook | None, *, watched: bool = True
    ) -> dict[str, _Value]:
        """With no `objects` to note the logged ones in, the pass does not count, and leaves no trace."""
        return self._mesh.run(micro_batch, lambda own: self._visit(own, index, objects, watched))

    def _visit(self, micro_batch: Batch, index: int, objects: Logbook | None, watched: bool) -> dict[str, _Value]:
        data = micro_batch.on(self._device)
        watch = Watch(data, micro_batch.rows, self._recipe.module, tolerant=True) if watched else None
        with autocast(self._device, self._plan.precision), ExitStack() as stack:
            if watch is not None:
                stack.enter_context(self._mesh.watched_by(watch))
                stack.enter_context(watch.active())
            book, keep = self._recipe.validate(as_given(data, self._batch_dim), index)
        if objects is not None:
            keep()
            _note_objects(book, objects)
        return {name: _value(entry, micro_batch, watch) for name, entry in book.entries.items()}

    def _study(self, batch: Batch, index: int) -> dict[str, _Habit]:
        """Runs a few rows whole and in unequal micro-batches, and warns of the values that those do not give."""
        rows = min(batch.rows, rows_to_check(self._plan.micro_batch or 1, self._plan.check_rows))
        if rows < 2:
            return {}
        cut, quiet = (rows - 1) // 2 or 1, Quiet()
        module = self._recipe.module
        with randomness.aside(self._device), Buffers(module.modules()).lent(), weights_guarded(module), quiet:
            parts = (slice(rows), slice(cut), slice(cut, rows))
            whole, *micro_batches = (self._pass(batch.take(part), index, None) for part in parts)
        habits = {}
        for name, value in whole.items():
            values = [value, *(micro_batch[name] for micro_batch in micro_batches if name in micro_batch)]
            tally = _tally(values)
            habits[name] = _Habit(tally.growth() if tally else None, all(v.weight == value.weight for v in values))
        allowed = rounding.tolerance(rounding.coarsest_epsilon(quiet.dtypes))
        differing = [
            repr(name)
            for name, value in _joined(micro_batches, habits).items()
            if name in whole and abs(value.number - whole[name].number) > allowed * (abs(value.number) + 1e-2)
        ]
        if differing:
            warn(
                f"In validation, {', '.join(differing)} of a whole batch cannot be had from its micro-batches, so it "
                "depends on micro_batch. Log a mean or sum over the rows as a tensor, or a torchmetrics object."
            )
        return habits


def _value(entry: Entry, micro_batch: Batch, watch: Watch | None) -> _Value:
    formula = watch.formula(entry.value) if watch and isinstance(entry.value, Tensor) else None
    weight = (micro_batch.samples or micro_batch.rows) if entry.weight is None else entry.weight
    return _Value(float(entry.value), float(weight), entry.reduction, formula)


def _joined(micro_batches: list[dict[str, _Value]], habits: Mapping[str, _Habit]) -> dict[str, _Value]:
    joined = {}
    for name in dict.fromkeys(name for micro_batch in micro_batches for name in micro_batch):
        values, habit = (
            [micro_batch[name] for micro_batch in micro_batches if name in micro_batch],
            habits.get(name, _Habit()),
        )
        number = _reduced(values)
        tally = _tally(values)
        growth = habit.growth or {}
        if tally is not None and growth.keys() == tally.growth().keys():
            with suppress(Unsplittable):
                solved = tally.solve(growth).loss
                number = math.nan if solved is None else solved
        weight = values[0].weight if habit.fixed_weight else sum(value.weight for value in values)
        joined[name] = _Value(number, weight, values[0].reduction)
    return joined


def _tally(values: list[_Value]) -> Tally | None:
    """None unless all have one formula over sums of rows. What else the step does across rows is left to the check."""
    tally = Tally()
    try:
        for value in values:
            if value.formula is None or any(getattr(node, "mixed", None) for node in value.formula.inputs):
                return None
            tally.add(value.formula)
    except Unsplittable:
        return None
    return tally


def _reduced(values: list[_Value]) -> float:
    numbers = [value.number for value in values]
    if (reduction := values[0].reduction) != "mean":
        return float(getattr(torch, reduction)(torch.tensor(numbers, dtype=torch.float64)))
    weight = sum(value.weight for value in values)
    return sum(value.number * value.weight for value in values if value.weight) / weight if weight else math.nan


def _note_objects(book: Logbook, objects: Logbook) -> None:
    objects.objects |= book.objects
    objects.collections += [new for new in book.collections if all(new is not known for known in objects.collections)]


def _computed(book: Logbook) -> dict[str, Any]:
    results = {name: computed(metric) for name, metric in book.objects.items()}
    for collection in book.collections:
        results |= computed(collection)
    for metric in (*book.objects.values(), *book.collections):
        metric.reset()
    return results
