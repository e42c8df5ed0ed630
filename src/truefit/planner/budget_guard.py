"""Keeping a run inside its budget: the first Plan, and a tighter one whenever that proves too loose."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from truefit.batches.batch import Batch
from truefit.core.arguments import format_bytes
from truefit.core.errors import BudgetError, LeverFailed, NeedsSplitCalls, Unsplittable, warn
from truefit.core.failures import is_out_of_memory
from truefit.core.plan import Plan, describe
from truefit.core.state import untouched
from truefit.data.source import Source
from truefit.engine.levers import LEVERS, levers_of
from truefit.engine.levers.lever import Lever
from truefit.engine.runner import Runner
from truefit.memory import gauge, heap
from truefit.planner.batch_shape import BatchShape
from truefit.planner.choice import Choice
from truefit.planner.disk import Checkpoints, disk_use
from truefit.planner.fallback import Fallback
from truefit.planner.forecast import Forecast, is_surely_small, workers_share
from truefit.planner.planner import Planner
from truefit.planner.shortfall import over_budget
from truefit.planner.survey import survey

STEPS_IF_UNKNOWN = 1000
_LOADED_SHARE = 0.8
_SAME_RUNTIME = 0.02  # of the budget: growth that the margin of a forecast covers


class BudgetGuard:
    """Chooses the Runner's plan, and owns the allocator's setting until it is closed.

    With no `memory`, the budget is what is free, and a plain loop is kept if it fits.

    Attributes:
        checkpoints: where the run keeps how many, which the disk must hold too.
        on_change: told of each plan that is adopted in mid-run, with the cause as its reason.
    """

    def __init__(self, runner: Runner, memory: int | None, *, may_be_inexact: bool = False) -> None:
        self._runner, self.has_stated_budget = runner, memory is not None
        heap.release(runner.device)
        self._memory, self.budget = memory, gauge.budget(memory, runner.device)
        runner.budget = self.budget if self.has_stated_budget else None
        self._base = Plan(precision=runner.plan.precision, exact=runner.plan.exact)
        self._may_be_inexact = may_be_inexact
        self._sources: list[tuple[Source, int | None]] = []
        self._planner: Planner | None = None
        self._trusted: list[BatchShape] = []  # batches that need no probe
        self._guarding, self._own_plan, self._needs_calls = True, True, False
        self._fallback = Fallback()
        self._given: Plan | None = None
        self._choice: Choice | None = None
        self._in_hand: Batch | None = None  # the only data, if no Source is watched
        self._admitted: tuple[int, bool] | None = None  # the last batch's rows, and whether it is of a validation
        self._held = 0
        self._allocator = ExitStack()
        self._resident = gauge.used(runner.device)
        self.checkpoints: Checkpoints | None = None
        self.on_change: Callable[[Choice], None] = lambda _: None

    def close(self) -> None:
        self._allocator.close()

    def room(self) -> float:
        """What may be loaded before a plan is chosen."""
        return _LOADED_SHARE * (self.budget - gauge.used(self._runner.device))

    @property
    def has_chosen(self) -> bool:
        return self._choice is not None

    @contextmanager
    def in_force(self, batch: Batch) -> Iterator[None]:
        """For one batch of a loop that is not ours, which gets its allocator back, and may take memory meanwhile."""
        self._in_hand = batch
        try:
            if self._has_grown():
                self.reconsider(announce=True)
            self._set_allocator()
            yield
        finally:
            self._in_hand = None
            self.close()

    def watch(self, source: Source, limit: int | None = None) -> None:
        """Adds data that the plan must be sized for, up to `limit` batches of it."""
        self._sources.append((source, limit))

    def choose(self, plan: Plan | None, steps: int, saved: dict[str, Any] | None = None) -> Choice:
        """Adopts the user's plan, or else one of its own for so many steps, or the one of the `saved` state."""
        self._choice = self._with_disk(self._first_choice(plan, steps, saved))
        if self._choice.disk and steps != STEPS_IF_UNKNOWN:
            self._choice.disk.warn_of_wear(steps)
        return self._choice

    def _first_choice(self, plan: Plan | None, steps: int, saved: dict[str, Any] | None) -> Choice:
        self._given = plan
        if plan is not None:
            self._own_plan, self._guarding = False, self.has_stated_budget
        grown = saved is not None and self._resident > saved["resident"] + _SAME_RUNTIME * self.budget
        if saved is not None and self._answers(saved, Plan()) and not grown:
            self._trusted, self._resident = (
                [BatchShape.of_shape(shape) for shape in saved["largest"]],
                saved["resident"],
            )
            try:
                self._adopt(earlier := Plan.from_json(saved["plan"]))
            except LeverFailed as error:  # as on a machine with no compiler
                if plan is not None:
                    raise
                self._adopt(_lever_of(error).switched(earlier, False))
                warn(f"The saved plan's {error.lever}=True does not work here. The run goes on without it.")
            return Choice(self._runner.plan, "It is the one that this run was using.")
        if plan is not None:
            return self._accept(plan)
        if not self.has_stated_budget:  # `admit` sizes the first batch when it comes, so no data is read twice
            return Choice(self._base, "With no budget given, a plain loop is kept while it fits in what is free.")
        return self._find(steps)

    def follow(self, choice: Choice, given: Plan | None, saved: dict[str, Any] | None = None) -> Choice:
        """On several ranks, where nothing can be probed: adopts the plan that they have been laid out for."""
        self._given, self._own_plan, self._guarding = given, False, False
        if saved is not None and self._answers(saved, choice.plan):
            choice = Choice(Plan.from_json(saved["plan"]), "It is the one that this run was using.")
        self._adopt(choice.plan)
        self._choice = choice
        return choice

    def reconsider(self, *, announce: bool = False) -> Choice:
        """The same choice, unless the process has grown since it was made and it no longer fits."""
        choice = self._choice
        assert choice is not None
        if not self.has_stated_budget or self._planner is None:
            return choice
        with self._planning() as planner:
            planner.forecast.take_stock(sum(self._in_hand.sizes) if self._in_hand else 0)
            footprint = planner.forecast.footprint(plan := self._runner.plan)
        if footprint is not None and footprint.bound <= self.budget + _SAME_RUNTIME * self.budget / 2:
            return replace(choice, footprint=footprint)
        self._trusted = []
        self._choice = choice = self._find(0) if self._given is None else self._accept(self._given)
        if announce and choice.plan != plan:
            self._announce(
                "Memory outside the Engine has grown, as by an optimizer's state or earlier gradients,", choice
            )
        return choice

    def state_dict(self) -> dict[str, Any]:
        largest = [batch_shape.shape() for batch_shape in self._known()]
        plan = self._runner.plan.to_json()
        return {"request": self._request(), "plan": plan, "resident": self._resident, "largest": largest}

    def admit(self, batch: Batch, *, validation: bool = False) -> bool:
        """Plans again if the batch is larger than any foreseen and would not fit. True if the plan has changed."""
        is_changed = self._admit(batch, validation)
        self._admitted = batch.rows, validation
        return is_changed

    def forget_batch(self) -> None:
        """Until the next is admitted, a failure is not that of a plan."""
        self._admitted = None

    def _admit(self, batch: Batch, validation: bool) -> bool:
        if not self._guarding or any(batch_shape.covers(batch, validation=validation) for batch_shape in self._known()):
            return False
        batch_shape = BatchShape(batch, validation=validation)
        if not self.has_stated_budget and is_surely_small(self._runner.task.model, batch, self.budget):
            self._trusted = [
                *(d for d in self._trusted if not batch_shape.covers(d, validation=d.validation)),
                batch_shape,
            ]
            return False
        size = format_bytes(batch_shape.nbytes)
        cause = f"A batch of {size} is larger than any foreseen" if self._known() else "A plain loop does not fit"
        with self._planning() as planner:
            forecast = planner.forecast
            forecast.take_stock(sum(batch.sizes))
            if forecast.has_room_for(batch_shape, self._runner.plan):
                self._trusted.append(batch_shape)
                return False
            forecast.add(batch_shape)
            if forecast.fits(self._runner.plan):
                return False
            if all(known.validation for known in forecast.batch_shapes):
                self._survey(forecast)
            choice = planner.choose(self._training_batch() if validation else batch)
        self._trusted = []  # they were sized under the old plan
        self._tighten(choice.plan, cause, choice)
        return True

    def can_recover_from(self, error: Exception) -> bool:
        if self._admitted is None:
            return False
        if not isinstance(error, Unsplittable) and not self._runner.mesh.can_repeat_after(error):
            return False
        if isinstance(error, LeverFailed | NeedsSplitCalls):
            return self._own_plan
        if isinstance(error, Unsplittable):
            return (self._own_plan or self._fallback.before_split is not None) and self._fallback.refusal is None
        return is_out_of_memory(error) or self._lever_failure(error) is not None

    def recover(self, error: Exception) -> None:
        """Adopts a plan under which the batch that has failed may pass, or raises."""
        assert self._admitted is not None
        rows, validation = self._admitted
        heap.release(self._runner.device, collect=True)
        if failure := self._lever_failure(error):
            self._give_up_lever(failure)
        elif isinstance(error, NeedsSplitCalls):
            self._plan_for_split_calls(error)
        elif isinstance(error, Unsplittable):
            self._give_up_splitting(error, rows)
        else:
            self._tighten(self._fallback.tighter(self._runner.plan, rows, validation, error), "Out of memory")

    def _lever_failure(self, error: Exception) -> LeverFailed | None:
        """Some levers change what the user's code meets, and torch has no one way to say that it cannot bear that."""
        if isinstance(error, LeverFailed):
            return error
        suspects = [lever for lever in levers_of(self._runner.plan) if lever.fails_in_any_way]
        from_torch = type(error) in (RuntimeError, AssertionError) or type(error).__module__.startswith("torch.")
        if not (self._own_plan and suspects and from_torch) or is_out_of_memory(error):
            return None
        first_line = str(error).strip().partition("\n")[0]
        cause = f"the pass fails ({first_line})"
        return LeverFailed(cause, suspects[-1].name, cause)  # if it is not that one, the error comes again

    def _give_up_lever(self, failure: LeverFailed) -> None:
        lever = _lever_of(failure)
        cause = lever.given_up.format(name=lever.name, cause=failure.cause)
        if not lever.saves_memory:
            self._tighten(lever.switched(self._runner.plan, False), cause)
            return
        with self._planning() as planner:
            planner.candidates.failed.add(lever.name)
            self._survey(planner.forecast)
            choice = planner.choose(None)
        self._tighten(choice.plan, cause, choice)

    def _plan_for_split_calls(self, need: NeedsSplitCalls) -> None:
        self._needs_calls = True
        with self._planning() as planner:
            batch = self._survey(planner.forecast)
            assert batch is not None
            planner.candidates.learn_method(batch, self._runner.plan, calls=True)
            choice = planner.choose(batch)
        self._tighten(choice.plan, f"The batches take {need},", choice)

    def _give_up_splitting(self, refusal: Unsplittable, rows: int) -> None:
        fallback = self._fallback
        fallback.refusal = refusal
        fallback.whole_rows = max([rows, *(source.batch_size or 0 for source, _ in self._sources[:1])])
        if fallback.before_split is not None:
            self._tighten(fallback.recomputed(fallback.before_split, refusal), "Out of memory")
            return
        with self._planning() as planner:
            planner.candidates.refusal = refusal
            self._survey(planner.forecast)
            choice = planner.choose(None)
        self._tighten(choice.plan, f"The batches can no longer be split, since {refusal.cause}", choice)

    def _find(self, steps: int) -> Choice:
        started = time.monotonic()
        with self._planning() as planner:
            choice = planner.choose(self._survey(planner.forecast), steps, started=started)
        self._adopt(choice.plan)
        return choice

    def _accept(self, plan: Plan) -> Choice:
        """Adopts the user's plan, unless it would exceed a stated budget."""
        choice = Choice(plan, "It was given.")
        if self.has_stated_budget:
            with self._planning() as planner:
                forecast = planner.forecast
                batch = self._survey(forecast)
                forecast.settle(plan.offload)
                lean = replace(plan, heap="lean") if heap.is_adjustable(self._runner.device) else plan
                if batch is not None and batch.is_split_by(plan) and forecast.fits(lean):
                    planner.candidates.learn_method(batch, plan)
                if not forecast.fits(plan):
                    if not forecast.fits(lean):
                        raise over_budget(plan, forecast.footprint_beyond_budget(lean), self.budget)
                    choice = Choice(lean, "It was given, and fits once freed memory goes back to the system.")
                choice = replace(choice, budget=self.budget, footprint=forecast.footprint(choice.plan))
        self._adopt(choice.plan)
        return choice

    def _answers(self, saved: dict[str, Any], layout: Plan) -> bool:
        """Whether the saved plan was made for this request, and for the ranks as they are laid out."""
        plans = (Plan.from_json(saved["plan"]), layout)
        layouts = {(plan.layers_per_stage, plan.replicas, plan.shard) if plan.processes > 1 else None for plan in plans}
        given, *rest = saved["request"]  # an earlier release wrote its plans with fewer fields
        return [given and Plan.from_json(given).to_json(), *rest] == self._request() and len(layouts) == 1

    def _request(self) -> list[Any]:
        """What a plan is an answer to."""
        return [
            self._given and self._given.to_json(),
            self._memory,
            self._runner.device.type,
            [source.workers for source, _ in self._sources] if self.has_stated_budget else None,
        ]

    @contextmanager
    def _planning(self) -> Iterator[Planner]:
        runner = self._runner
        runner.gradients.clear()
        self._allocator.close()
        try:
            with untouched(runner.task, runner.device, train=False), self._allocator:
                self._allocator.enter_context(self._capped())
                if self._planner is None:
                    sources = [source for source, _ in self._sources]
                    forecast = Forecast(runner, self.budget, sources, self._allocator.close)
                    self._planner = Planner(runner, forecast, self._base, may_be_inexact=self._may_be_inexact)
                yield self._planner
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise BudgetError(
                f"Out of memory while planning, in a budget of {format_bytes(self.budget)}. Raise memory, or use a "
                "smaller model."
            ) from error
        finally:
            heap.release(runner.device)
            self._held = gauge.held(runner.device)
            self._set_allocator()

    def _has_grown(self) -> bool:
        if not (self.has_chosen and self.has_stated_budget):
            return False
        device, most = self._runner.device, self._held + _SAME_RUNTIME * self.budget / 2
        if gauge.held(device) > most:
            heap.release(device)
        return gauge.held(device) > most

    def _survey(self, forecast: Forecast) -> Batch | None:
        """Shows the forecast the data, and returns a training batch."""
        with heap.set_to(self._runner.device, "lean"):
            for source, limit in self._sources:
                for batch in survey(source, limit):
                    forecast.see(batch, validation=source.validation)
                    del batch
            if self._in_hand is not None:
                forecast.see(self._in_hand, validation=False)
            if not forecast.batch_shapes:
                raise self._sources[0][0].no_batch_error(0)
            first = self._training_batch()
        forecast.take_stock(sum(first.sizes) if first else 0)
        return first

    def _training_batch(self) -> Batch | None:
        sources = (source for source, _ in self._sources if not source.validation)
        return next((batch for source in sources for batch in source.peek()), self._in_hand)

    def _tighten(self, plan: Plan, cause: str, choice: Choice | None = None) -> None:
        self._adopt(plan)
        self._announce(cause, choice or Choice(plan, cause))

    def _announce(self, cause: str, choice: Choice) -> None:
        self.on_change(replace(self._with_disk(choice), reason=f"{cause.rstrip(',')}."))
        step, plan = self._runner.steps + 1, describe(choice.plan)
        warn(f"{cause} at step {step}. Going on with {plan}; what is learned is the same.")

    def _with_disk(self, choice: Choice) -> Choice:
        """Refuses a plan for which there is too little."""
        runner = self._runner
        if not choice.plan.offload:
            return choice
        disk = disk_use(runner, choice.plan, self._planner.forecast if self._planner else None, self.checkpoints)
        disk.require_room(runner.offloading.tier, self.checkpoints)
        return replace(choice, disk=disk)

    def _adopt(self, plan: Plan) -> None:
        self._runner.use(plan, sized=self._own_plan or self.has_stated_budget)
        planned = self._own_plan and self.has_stated_budget and not self._needs_calls
        accumulates = self._planner is not None and not self._planner.forecast.split_calls
        self._runner.is_sized_for_accumulation = planned and accumulates
        for source, _ in self._sources:
            if not source.validation:
                source.follow(plan, self._runner.device)
        self._set_allocator()

    def _set_allocator(self) -> None:
        self._allocator.close()
        self._allocator.enter_context(heap.set_to(self._runner.device, self._runner.plan.heap))
        self._allocator.enter_context(self._capped())

    def _capped(self) -> AbstractContextManager[None]:
        on_host = self._runner.device.type == "cpu"
        limits = [self.budget] if self.has_stated_budget or (on_host and self._planner is not None) else []
        if on_host and self._runner.plan.heap_limit is not None:
            limits.append(self._runner.plan.heap_limit)
        if not limits:
            return nullcontext()
        batch = max((batch_shape.nbytes for batch_shape in self._known()), default=0)
        workers = workers_share(self._runner, [source for source, _ in self._sources], batch)
        return heap.capped(self._runner.device, min(limits), workers)

    def _known(self) -> list[BatchShape]:
        return [*self._trusted, *(self._planner.forecast.batch_shapes if self._planner else ())]


def _lever_of(failure: LeverFailed) -> type[Lever]:
    return next(lever for lever in LEVERS if lever.name == failure.lever)
