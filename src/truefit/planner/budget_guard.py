"""Keeping a run inside its budget: the first Plan, and a tighter one whenever that proves too loose."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from truefit.batches.batch import Batch
from truefit.core.arguments import format_bytes
from truefit.core.errors import LeverFailed, warn
from truefit.core.plan import Plan, describe
from truefit.data.source import Source
from truefit.engine.runner import Runner
from truefit.memory import gauge, heap
from truefit.planner.batch_shape import BatchShape
from truefit.planner.choice import Choice
from truefit.planner.disk import Checkpoints, disk_use
from truefit.planner.forecast import is_surely_small
from truefit.planner.planning import SAME_RUNTIME, Planning
from truefit.planner.replanning import Replanning, lever_of

STEPS_IF_UNKNOWN = 1000
_LOADED_SHARE = 0.8
_NEW_PEAK = 1.05  # times one that has been told


class BudgetGuard:
    """Chooses the Runner's plan, and owns the allocator's setting until it is closed.

    With no `memory`, the budget is what is free, and a plain loop is kept if it fits.

    Attributes:
        uses_cache: whether the plans of earlier starts are taken, and this one's kept.
        checkpoints: where the run keeps how many, which the disk must hold too.
        on_change: told of each plan that is adopted in mid-run, with the cause as its reason.
    """

    def __init__(self, runner: Runner, memory: int | None, *, may_be_inexact: bool = False) -> None:
        self._runner, self.has_stated_budget = runner, memory is not None
        heap.release(runner.device)
        self._memory, self.budget = memory, gauge.budget(memory, runner.device)
        runner.budget = self.budget if self.has_stated_budget else None
        self._planning = Planning(runner, self.budget, is_stated=self.has_stated_budget, may_be_inexact=may_be_inexact)
        self._replanning = Replanning(runner, self._planning, self._tighten)
        self._guarding = True
        self._given: Plan | None = None
        self._choice: Choice | None = None
        self._admitted: tuple[int, bool] | None = None  # the last batch's rows, and whether it is of a validation
        self._resident, self._allocator = self._planning.resident, self._planning.allocator
        self._tolerated, self._told = float(self.budget), 0.0  # peaks that call for no other plan, and no warning
        self._has_run, self.uses_cache = False, True
        self.checkpoints: Checkpoints | None = None
        self.on_change: Callable[[Choice], None] = lambda _: None

    def close(self) -> None:
        self._allocator.close()

    @contextmanager
    def loading(self) -> Iterator[float]:
        """Before a plan is chosen, and its heap capped. It yields the bytes that may be loaded."""
        with heap.set_to(self._runner.device, "lean" if self.has_stated_budget else None):
            yield _LOADED_SHARE * (self.budget - gauge.used(self._runner.device))

    @property
    def has_chosen(self) -> bool:
        return self._choice is not None

    @contextmanager
    def in_force(self, batch: Batch) -> Iterator[None]:
        """For one batch of a loop that is not ours, which gets its allocator back, and may take memory meanwhile."""
        self._planning.in_hand = batch
        try:
            if self._has_grown():
                self.reconsider(announce=True)
            self._planning.set_allocator()
            yield
        finally:
            self._planning.in_hand = None
            self.close()
        if self._allocator.peak > self._tolerated:
            self.report_peak(self._allocator.peak, " The next batch is planned for again.")

    def report_peak(self, peak: int, outlook: str = "") -> None:
        """Warns if it is over a stated budget, and that has not been said."""
        if self.has_stated_budget and peak > max(self.budget, self._told):
            self._told = _NEW_PEAK * peak
            warn(f"{self._over(peak)}.{outlook}")

    def watch(self, source: Source, limit: int | None = None) -> None:
        """Adds data that the plan must be sized for, up to `limit` batches of it."""
        self._planning.sources.append((source, limit))

    def choose(self, plan: Plan | None, steps: int, saved: dict[str, Any] | None = None) -> Choice:
        """Adopts the user's plan, or else one of its own for so many steps, or the one of the `saved` state."""
        self._choice = self._with_disk(self._first_choice(plan, steps, saved))
        if self._choice.disk and steps != STEPS_IF_UNKNOWN:
            self._choice.disk.warn_of_wear(steps)
        return self._choice

    def _first_choice(self, plan: Plan | None, steps: int, saved: dict[str, Any] | None) -> Choice:
        self._given = plan
        if plan is not None:
            self._replanning.own_plan, self._guarding = False, self.has_stated_budget
        grown = saved is not None and self._resident > saved["resident"] + SAME_RUNTIME * self.budget
        if saved is not None and self._answers(saved, Plan()) and not grown:
            fills = saved.get("fills") or [[] for _ in saved["largest"]]
            self._planning.trusted = list(map(BatchShape.of_shape, saved["largest"], fills))
            self._resident, self._planning.reads_values = saved["resident"], any(fills)
            try:
                self._adopt(earlier := Plan.from_json(saved["plan"]))
            except LeverFailed as error:  # as on a machine with no compiler
                if plan is not None:
                    raise
                self._adopt(lever_of(error).switched(earlier, False))
                warn(f"The saved plan's {error.lever}=True does not work here. The run goes on without it.")
            return Choice(self._runner.plan, "It is the one that this run was using.")
        if plan is None and not self.has_stated_budget:
            # `admit` sizes the first batch when it comes, so no data is read twice.
            reason = "With no budget given, a plain loop is kept while it fits in what is free."
            return Choice(self._planning.base, reason)
        return self._choose_anew(steps)

    def _choose_anew(self, steps: int) -> Choice:
        if self._given is None:
            choice = self._planning.find(steps, cached=self.uses_cache)
        elif self.has_stated_budget:
            choice = self._planning.accept(self._given)
        else:
            choice = Choice(self._given, "It was given.")
        self._adopt(choice.plan)
        return choice

    def may_give_up(self, lever: str, spare: Choice | None = None) -> None:
        """On several ranks: if this lever fails, the run goes on without it, or under the `spare` plan."""
        self._replanning.spares[lever] = spare

    def follow(self, choice: Choice, given: Plan | None, saved: dict[str, Any] | None = None) -> Choice:
        """On several ranks, where nothing can be probed: adopts the plan that they have been laid out for."""
        self._given, self._replanning.own_plan, self._guarding = given, False, False
        if saved is not None and self._answers(saved, choice.plan):
            choice = Choice(Plan.from_json(saved["plan"]), "It is the one that this run was using.")
        self._adopt(choice.plan)
        self._choice = choice
        return choice

    def reconsider(self, *, announce: bool = False) -> Choice:
        """The same choice, unless the process has grown since it was made and it no longer fits."""
        choice, planning = self._choice, self._planning
        assert choice is not None
        if not self.has_stated_budget or planning.planner is None:
            return choice
        with planning.probing() as planner:
            planner.forecast.take_stock(sum(planning.in_hand.sizes) if planning.in_hand else 0)
            footprint = planner.forecast.footprint(plan := self._runner.plan)
        if footprint is not None and footprint.bound <= self.budget + SAME_RUNTIME * self.budget / 2:
            return replace(choice, footprint=footprint)
        planning.trusted = []
        self._choice = choice = self._choose_anew(0)
        if announce and choice.plan != plan:
            self._announce(
                choice, "Memory outside the Engine has grown, as by an optimizer's state or earlier gradients,"
            )
        return choice

    def state_dict(self) -> dict[str, Any]:
        known = self._planning.known()
        state = {"request": self._request(), "plan": self._runner.plan.to_json(), "resident": self._resident}
        state["largest"] = [batch_shape.shape() for batch_shape in known]
        return state | ({"fills": [batch_shape.fill for batch_shape in known]} if self._planning.reads_values else {})

    def admit(self, batch: Batch, *, validation: bool = False) -> bool:
        """Plans again if the budget has been exceeded, or this batch would exceed it. True if the plan has changed."""
        is_changed = self._allocator.peak > self._tolerated and self._after_overrun()
        is_changed |= self._guarding and self._admit(batch, validation)
        self._admitted, self._has_run = (batch.rows, validation), True
        return is_changed

    def forget_batch(self) -> None:
        """Until the next is admitted, a failure is not that of a plan."""
        self._admitted = None

    def can_recover_from(self, error: Exception) -> bool:
        return self._admitted is not None and self._replanning.can_recover_from(error)

    def recover(self, error: Exception) -> None:
        """Adopts a plan under which the batch that has failed may pass, or raises."""
        assert self._admitted is not None
        self._replanning.recover(error, *self._admitted)

    def _admit(self, batch: Batch, validation: bool) -> bool:
        planning = self._planning
        if planning.covers(batch, validation=validation):
            return False
        batch_shape = BatchShape(batch, validation=validation)
        if not self.has_stated_budget and is_surely_small(self._runner.task.model, batch, self.budget):
            others = (d for d in planning.trusted if not batch_shape.covers(d, validation=d.validation))
            planning.trusted = [*others, batch_shape]
            return False
        cause = f"A batch of {format_bytes(batch_shape.nbytes)} is larger than any foreseen"
        if any(known.covers(batch, validation=validation) for known in planning.known()):
            cause = "A batch has longer or fuller rows than any foreseen"
        cause = cause if planning.known() else "A plain loop does not fit"
        with planning.probing() as planner:
            forecast = planner.forecast
            forecast.take_stock(sum(batch.sizes))
            if forecast.has_room_for(batch_shape, self._runner.plan):
                planning.trusted.append(batch_shape)
                return False
            before = forecast.batch_shapes
            forecast.add(batch_shape)
            try:
                if forecast.fits(self._runner.plan):
                    return False
                if all(known.validation for known in forecast.batch_shapes):
                    planning.survey(forecast)
                choice = planning.choose(planner, planning.training_batch() if validation else batch)
            except BaseException:
                forecast.batch_shapes = before  # or the next such batch would pass for one that the plan has room for
                raise
        planning.trusted = []  # they were sized under the old plan
        self._tighten(choice, cause)
        return True

    def _after_overrun(self) -> bool:
        peak, plan = self._allocator.peak, self._runner.plan
        if not (self._guarding and self._has_run):  # ranks must agree on a plan, and planning says nothing of one
            self._allocator.peak = 0
            self.report_peak(peak)
            return False
        choice = self._planning.find_after(peak) if self._tolerated == self.budget else None
        self._allocator.peak, self._told = 0, max(self._told, _NEW_PEAK * peak)
        cause = f"{self._over(peak)}, so the run is planned again"
        if choice is None:
            lean = replace(plan, heap="lean") if heap.is_adjustable(self._runner.device) else plan
            choice, self._tolerated = Choice(lean, ""), _NEW_PEAK * peak
            cause = f"{self._over(peak)}, and no plan can stay within it"
        self._tighten(choice, cause)
        return choice.plan != plan

    def _over(self, peak: int) -> str:
        excess, budget = format_bytes(peak - self.budget), format_bytes(self.budget)
        return f"Memory has peaked at {format_bytes(peak)}, which is {excess} over the budget of {budget}"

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
            [source.workers for source, _ in self._planning.sources] if self.has_stated_budget else None,
        ]

    def _has_grown(self) -> bool:
        if not (self.has_chosen and self.has_stated_budget):
            return False
        device, most = self._runner.device, self._planning.held + SAME_RUNTIME * self.budget / 2
        if gauge.held(device) > most:
            heap.release(device)
        return gauge.held(device) > most

    def _tighten(self, choice: Choice, cause: str) -> None:
        self._adopt(choice.plan)
        self._announce(choice, cause)

    def _announce(self, choice: Choice, cause: str) -> None:
        self.on_change(replace(self._with_disk(choice), reason=f"{cause.rstrip(',')}."))
        step, plan = self._runner.steps + 1, describe(choice.plan)
        warn(f"{cause} at step {step}. Going on with {plan}; what is learned is the same.")

    def _with_disk(self, choice: Choice) -> Choice:
        """Refuses a plan for which there is too little."""
        runner, planner = self._runner, self._planning.planner
        if not choice.plan.offload:
            return choice
        disk = disk_use(runner, choice.plan, planner.forecast if planner else None, self.checkpoints)
        disk.require_room(runner.offloading.tier, self.checkpoints)
        return replace(choice, disk=disk)

    def _adopt(self, plan: Plan) -> None:
        own_plan, planner = self._replanning.own_plan, self._planning.planner
        self._runner.use(plan, sized=own_plan or self.has_stated_budget)
        planned = own_plan and self.has_stated_budget and not self._replanning.needs_calls
        self._runner.is_sized_for_accumulation = planned and planner is not None and not planner.forecast.split_calls
        for source, _ in self._planning.sources:
            if not source.validation:
                source.follow(plan, self._runner.device)
        self._planning.set_allocator()
