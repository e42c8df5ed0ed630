"""What a run knows of its data, and finding a plan for that."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from truefit.batches.batch import Batch
from truefit.core.arguments import format_bytes
from truefit.core.errors import BudgetError
from truefit.core.failures import is_out_of_memory
from truefit.core.plan import Plan
from truefit.core.state import untouched
from truefit.data.source import Source
from truefit.engine.runner import Runner
from truefit.memory import gauge, heap
from truefit.planner.allocator import Allocator
from truefit.planner.batch_shape import BatchShape, fill_of
from truefit.planner.choice import Choice
from truefit.planner.forecast import Forecast, workers_share
from truefit.planner.plan_cache import CachedPlan, cache_folder
from truefit.planner.plan_key import plan_key
from truefit.planner.planner import Planner
from truefit.planner.shortfall import over_budget
from truefit.planner.survey import survey

SAME_RUNTIME = 0.02  # of the budget: growth that the margin of a forecast covers


class Planning:
    """It finds plans and adopts none.

    Attributes:
        sources: the data that plans are sized for, each with the most batches that are taken of it.
        in_hand: the only data, if there is no Source.
        trusted: batches that need no probe.
        reads_values: whether they need one all the same if their rows are fuller.
        planner: none until something has been probed.
        resident: the memory that was in use when the run started.
        held: the memory that was in use when it last planned.
    """

    def __init__(self, runner: Runner, budget: int, *, is_stated: bool, may_be_inexact: bool) -> None:
        self._runner, self.budget, self._may_be_inexact = runner, budget, may_be_inexact
        self.base = Plan(precision=runner.plan.precision, exact=runner.plan.exact)
        self.allocator = Allocator(runner, budget, is_stated=is_stated)
        self.sources: list[tuple[Source, int | None]] = []
        self.in_hand: Batch | None = None
        self.trusted: list[BatchShape] = []
        self.planner: Planner | None = None
        self.resident, self.held, self.reads_values = gauge.used(runner.device), 0, False

    def known(self) -> list[BatchShape]:
        return [*self.trusted, *(self.planner.forecast.batch_shapes if self.planner else ())]

    def covers(self, batch: Batch, *, validation: bool) -> bool:
        """Whether the batch takes no more than one that is known."""
        known = (shape for shape in self.known() if shape.covers(batch, validation=validation))
        if not self.reads_values:
            return any(known)
        fill = fill_of(batch)
        return any(shape.fill_growth_to(fill) == 1 for shape in known)

    def set_allocator(self) -> None:
        self.allocator.follow_plan(self._workers(), is_planned=self.planner is not None)

    @contextmanager
    def probing(self) -> Iterator[Planner]:
        """It leaves no trace on the Task, and no gradient."""
        runner, allocator = self._runner, self.allocator
        runner.gradients.clear()
        allocator.close()
        try:
            with untouched(runner.task, runner.device, train=False), closing(allocator):
                allocator.cap(self._workers(), is_planned=self.planner is not None)
                if self.planner is None:
                    forecast = Forecast(runner, self.budget, [source for source, _ in self.sources], allocator.close)
                    self.planner = Planner(runner, forecast, self.base, may_be_inexact=self._may_be_inexact)
                try:
                    yield self.planner
                finally:
                    self.reads_values |= self.planner.forecast.reads_values
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise BudgetError(
                f"Out of memory while planning, in a budget of {format_bytes(self.budget)}. Raise memory, or use a "
                "smaller model."
            ) from error
        finally:
            heap.release(runner.device)
            self.held = gauge.held(runner.device)
            self.set_allocator()

    def find(self, steps: int, *, cached: bool) -> Choice:
        """With `cached`, the plan that an earlier start has found, if it still holds."""
        started = time.monotonic()
        with self.probing() as planner:
            batch = self.survey(planner.forecast)
            entry = self._entry(planner, batch, steps) if cached else None
            if entry and (choice := entry.recall(batch, steps)):
                return choice
            choice = self.choose(planner, batch, steps, started)
        if entry:
            entry.keep(choice)
        return choice

    def choose(self, planner: Planner, batch: Batch | None, steps: int = 0, started: float | None = None) -> Choice:
        """A worst case that may never come is no reason to refuse a run. Each fuller batch is then sized in turn."""
        keeps_logs = self._runner.keeps_logs
        try:
            return planner.choose(batch, steps, started=started)
        except BudgetError:
            self._runner.keeps_logs = keeps_logs
            if not planner.forecast.size_by_rows():
                raise
        return planner.choose(batch, steps, started=started)

    def find_after(self, peak: int) -> Choice | None:
        """A plan for a run whose own has taken that much. None if nothing fits."""
        runner = self._runner
        with suppress(BudgetError), self.probing() as planner:
            forecast = planner.forecast
            batch, before = self.survey(forecast), runner.unforeseen
            forecast.allow_for(peak, runner.plan)
            try:
                choice = self.choose(planner, batch)
            except BudgetError:
                runner.unforeseen = before
                raise
            self.trusted = []  # they were sized under the old plan
            return choice
        return None

    def accept(self, plan: Plan) -> Choice:
        """The user's plan, unless it would exceed the budget."""
        choice = Choice(plan, "It was given.")
        with self.probing() as planner:
            forecast = planner.forecast
            batch = self.survey(forecast)
            forecast.settle(plan.offload)
            lean = replace(plan, heap="lean") if heap.is_adjustable(self._runner.device) else plan
            if batch is not None and batch.is_split_by(plan) and forecast.fits(lean):
                planner.candidates.learn_method(batch, plan)
            if not forecast.fits(plan) and not forecast.fits(lean):
                forecast.size_by_rows()
            if not forecast.fits(plan):
                if not forecast.fits(lean):
                    raise over_budget(plan, forecast.footprint_beyond_budget(lean), self.budget)
                choice = Choice(lean, "It was given, and fits once freed memory goes back to the system.")
            return replace(choice, budget=self.budget, footprint=forecast.footprint(choice.plan))

    def survey(self, forecast: Forecast) -> Batch | None:
        """Shows the forecast the data, and returns a training batch."""
        with heap.set_to(self._runner.device, "lean"):
            for source, limit in self.sources:
                for batch in survey(source, limit):
                    forecast.see(batch, validation=source.validation)
                    del batch
            if self.in_hand is not None:
                forecast.see(self.in_hand, validation=False)
            if not forecast.batch_shapes:
                raise self.sources[0][0].no_batch_error(0)
            first = self.training_batch()
        forecast.take_stock(sum(first.sizes) if first else 0)
        return first

    def training_batch(self) -> Batch | None:
        sources = (source for source, _ in self.sources if not source.validation)
        return next((batch for source in sources for batch in source.peek()), self.in_hand)

    def _entry(self, planner: Planner, batch: Batch | None, steps: int) -> CachedPlan | None:
        """By the first batch, since how far a survey gets depends on the clock."""
        if (folder := cache_folder()) is None or self._runner.unforeseen:
            return None
        shape = planner.forecast.largest() if batch is None else batch
        loaders = [(source.validation, source.batch_size, source.workers) for source, _ in self.sources]
        request = [self.budget, self.base, self._may_be_inexact, steps.bit_length(), shape.rows, shape.sizes, loaders]
        return CachedPlan(folder, plan_key(self._runner, request), self._runner, planner, self.resident)

    def _workers(self) -> int:
        if not (sources := [source for source, _ in self.sources if source.workers]):
            return 0
        return workers_share(self._runner, sources, max((shape.nbytes for shape in self.known()), default=0))
