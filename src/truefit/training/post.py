"""What differs in setting up a run between a single process and one rank of several."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from truefit.checkpoint.store import Store
from truefit.core.errors import PlanError
from truefit.core.plan import Plan
from truefit.core.task import Task
from truefit.data.source import Source
from truefit.engine.teamwork import ensemble_for
from truefit.parallel.crew import ALONE, Crew
from truefit.parallel.holdings import Originals
from truefit.parallel.seat import Seat
from truefit.planner.choice import Choice
from truefit.planner.spread import CANNOT_SPREAD, Spreader, spread_plan
from truefit.planner.steward import Steward
from truefit.training.interrupts import Interrupts
from truefit.training.launching import saved_plan
from truefit.training.run import Callback, Hooks
from truefit.training.saving import Saver
from truefit.training.team_hooks import TeamHooks
from truefit.training.team_saving import TeamSaver


class CannotSpread(PlanError):
    """No plan uses all the devices, so one is to be used."""


@dataclass
class Post:
    """A single process. `plan` is the user's."""

    device: torch.device
    plan: Plan | None

    saver = Saver

    def interrupts(self) -> Interrupts:
        return Interrupts()

    def join(self, stack: ExitStack, task: Task, sources: list[Source]) -> tuple[Crew, Plan]:
        """The Crew, and the plan that an Engine starts with."""
        return ALONE, self.plan or Plan()

    def lock(self, stack: ExitStack, store: Store) -> None:
        stack.enter_context(store.locked())

    def adopt(self, steward: Steward, steps: int, saved: dict[str, Any] | None = None) -> Choice:
        return steward.choose(self.plan, steps, saved)

    def hooks(self, callbacks: list[Callback]) -> Hooks:
        return Hooks(callbacks)


@dataclass
class RankPost(Post):
    seat: Seat
    memory: int | None
    run_dir: Path | None

    saver = TeamSaver

    def interrupts(self) -> Interrupts:
        return Interrupts(lambda own: next(filter(None, self.seat.team.gather(own or self.seat.signal)), None))

    def join(self, stack: ExitStack, task: Task, sources: list[Source]) -> tuple[Crew, Plan]:
        def decide(originals: Originals) -> Plan:
            choices.append(self._decide(task, originals, sources))
            return choices[0].plan

        choices: list[Choice] = []
        crew, plan = stack.enter_context(ensemble_for(task, self.seat, sources, decide))
        self._crew = crew
        self._choice = choices[0] if choices else Choice(plan, "Rank 0 has chosen it.")
        for source in sources:
            source.replica = (crew.replica, plan.replicas)
        return crew, plan

    def lock(self, stack: ExitStack, store: Store) -> None:
        self.seat.team.once(lambda: stack.enter_context(store.locked()))

    def adopt(self, steward: Steward, steps: int, saved: dict[str, Any] | None = None) -> Choice:
        return steward.follow(self._choice, self.plan, saved)

    def hooks(self, callbacks: list[Callback]) -> Hooks:
        return TeamHooks(self._crew, callbacks)

    def _decide(self, task: Task, originals: Originals, sources: list[Source]) -> Choice:
        if self.plan is not None and self.memory is None:
            return Choice(self.plan, "It was given.")
        if self.plan is not None:
            return Spreader(task, originals, sources, self.memory or 0, self.plan, self.device).accept(self.plan)
        if plan := saved_plan(self.run_dir, self.memory, self.seat.team.size):
            return Choice(plan, "It is the one that this run was using.")
        if choice := spread_plan(task, originals, sources, self.seat.team.size, self.memory, Plan(), self.device):
            return choice
        raise CannotSpread(CANNOT_SPREAD)
