"""Validation: the loss and metrics of all rows together, whatever the batch size or Plan."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from truefit.batches.batch import Batch
from truefit.core import randomness
from truefit.core.errors import Unsplittable
from truefit.core.failures import is_about_shapes
from truefit.core.plan import Plan
from truefit.core.protocols import roots_of
from truefit.core.state import modes_kept, modules_of
from truefit.distributed.mesh import Mesh, Retry
from truefit.engine.levers import nested
from truefit.engine.levers.lever import Lever
from truefit.engine.logged import LoggedValidation
from truefit.engine.metrics import Metrics
from truefit.engine.microbatch.accumulate import Accumulation
from truefit.engine.microbatch.method import Observer
from truefit.engine.microbatch.splitter import Splitter
from truefit.engine.microbatch.study import Room
from truefit.engine.objective import Objective, Outcome
from truefit.engine.tracing.formula import Formula, Growth, Tally, has_no_target
from truefit.task import Task


class Evaluator:
    def __init__(
        self, task: Task, plan: Plan, device: torch.device, mesh: Mesh, levers: list[Lever], room: Room
    ) -> None:
        self._objective = Objective(task, device, plan.precision, keep_output=bool(task.metrics), mesh=mesh)
        # A loss that is not split is right for its batch whatever it does. Its formula only joins it to the others.
        self._whole = replace(self._objective, strict=False)
        self._plan, self._levers = plan, levers
        self.splitter = Splitter(self._objective, plan, room)
        self._logged = (
            None if task.recipe is None else LoggedValidation(task.recipe, task.batch_dim, plan, device, mesh)
        )

    def begin(self) -> None:
        """Before the first attempt at a validation."""
        self.splitter.begin(check=False)

    def with_levers(self) -> AbstractContextManager[None]:
        return nested([lever.validation_pass() for lever in self._levers])

    def run(self, batches: Iterable[Batch]) -> dict[str, Any]:
        """One attempt. It leaves the modes and the model's generators as they were."""
        task, device = self._objective.task, self._objective.device
        with modes_kept(modules_of(task)), randomness.aside(device), torch.no_grad():
            for root in roots_of(task).values():
                root.eval()
            randomness.seed_all(randomness.derive_seed(task.seed, "validation"), device)
            if self._logged is not None:
                return self._logged.run(batches)
            totals = _Totals(self._whole)
            try:
                for number, batch in enumerate(batches):
                    with self.with_levers():  # not while a batch is fetched, which may plan anew
                        self._add(batch if number else self._objective.mesh.whole(batch, compare=True), totals)
                with self.with_levers():
                    return totals.results()
            except Exception as error:
                if not totals.splitting:
                    raise
                self.splitter.recover(error)
                raise Retry from None

    def _add(self, batch: Batch, totals: "_Totals") -> None:
        def whole(micro_batch: Batch) -> tuple[Any, Formula, float | None]:
            outcome, formula = self._whole.watch(micro_batch, tolerant=True)
            loss = outcome.loss().item()
            return totals.read(outcome), formula, None if not math.isfinite(loss) and has_no_target(formula) else loss

        mesh = self._objective.mesh
        totals.splitting = True
        if self.splitter.calls is not None:
            with self.splitter.splitting_calls(batch.rows, self._plan.micro_batch or batch.rows):
                reading, formula, loss = whole(batch)
            totals.add(reading, formula)
        elif len(micro_batches := mesh.split(batch, self._plan)) == 1:
            totals.splitting = False
            reading, formula, loss = mesh.run(micro_batches[0], whole)
            totals.add(reading, formula)
        else:
            self.splitter.check_if_due(batch, micro_batches, None)
            loss = self.splitter.method.forward(batch, micro_batches, totals).loss
        totals.splitting = False
        totals.end_batch(batch, loss)


class _Totals(Observer):
    """The loss is that of the whole set as one batch, if it has a formula; else the batches' mean, by their rows."""

    def __init__(self, objective: Objective) -> None:
        self.splitting = False
        self._objective = objective
        self._metrics = Metrics(objective.task, objective.device)
        self._tally: Tally | None = Tally()
        self._formula: Formula | None = None
        self._sample: Batch | None = None
        self._weighted, self._rows, self._batches = 0.0, 0, 0

    def read(self, outcome: Outcome) -> Any:
        return self._metrics.read(outcome)

    def add(self, reading: Any, formula: Formula | None) -> None:
        self._metrics.add(reading)
        self._formula = formula
        if formula is None or formula.mixed:
            self._tally = None
        elif self._tally is not None:
            try:
                self._tally.add(formula)
            except Unsplittable:
                self._tally = None

    def end_batch(self, batch: Batch, loss: float | None) -> None:
        self._batches += 1
        if self._sample is None and batch.rows > 1 and self._formula is not None and self._formula.givens():
            try:
                self._sample = self._objective.mesh.whole(batch).take(range(min(batch.rows, 3)))
            except Unsplittable:
                self._sample = None
        if loss is not None:
            rows = batch.samples or batch.rows
            self._weighted, self._rows = self._weighted + loss * rows, self._rows + rows

    def results(self) -> dict[str, Any]:
        loss: float | None = self._weighted / self._rows if self._rows else None
        if self._tally is not None and self._formula is not None and self._batches > 1:
            try:
                growth = self._growth(self._formula)
                with self._objective.computing():
                    loss = self._tally.solve(growth).loss
            except Unsplittable:
                pass
        return {"loss": math.nan if loss is None else loss, **self._metrics.results()}

    def _growth(self, formula: Formula) -> dict[int, set[Growth]]:
        method = Accumulation(self._objective, tolerant=True)
        try:
            method.study(self._sample)
        except Exception as error:
            if not is_about_shapes(error):
                raise
            method.study(None)
        return method.growth_of(formula)
