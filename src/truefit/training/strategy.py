"""What differs in setting up a run between a single process and one rank of several."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from truefit.checkpoint.store import Store
from truefit.core.errors import PlanError
from truefit.core.plan import Plan
from truefit.data.source import Source
from truefit.distributed.local_weights import Originals
from truefit.distributed.mesh import ONE_PROCESS, Mesh
from truefit.distributed.rank_context import RankContext
from truefit.planner.budget_guard import BudgetGuard
from truefit.planner.choice import Choice
from truefit.planner.rank_setup import distributed_mesh
from truefit.planner.spread import CANNOT_SPREAD, Spreader, spread_plan
from truefit.task import Task
from truefit.training.distributed_hooks import DistributedHooks
from truefit.training.distributed_saving import DistributedSaver
from truefit.training.interrupts import Interrupts
from truefit.training.launching import saved_plan
from truefit.training.run import Callback, Hooks
from truefit.training.saving import Saver


class CannotSpread(PlanError):
    """No plan uses all the devices, so one is to be used."""


@dataclass
class Strategy:
    """A single process. `plan` is the user's."""

    device: torch.device
    plan: Plan | None

    saver = Saver

    def interrupts(self) -> Interrupts:
        return Interrupts()

    def join(self, stack: ExitStack, task: Task, sources: list[Source]) -> tuple[Mesh, Plan]:
        """The Mesh, and the plan that an Engine starts with."""
        return ONE_PROCESS, self.plan or Plan()

    def lock(self, stack: ExitStack, store: Store) -> None:
        stack.enter_context(store.locked())

    def adopt(self, guard: BudgetGuard, steps: int, saved: dict[str, Any] | None = None) -> Choice:
        return guard.choose(self.plan, steps, saved)

    def hooks(self, callbacks: list[Callback]) -> Hooks:
        return Hooks(callbacks)


@dataclass
class DistributedStrategy(Strategy):
    context: RankContext
    memory: int | None
    run_dir: Path | None

    saver = DistributedSaver

    def interrupts(self) -> Interrupts:
        return Interrupts(lambda own: next(filter(None, self.context.world.gather(own or self.context.signal)), None))

    def join(self, stack: ExitStack, task: Task, sources: list[Source]) -> tuple[Mesh, Plan]:
        def decide(originals: Originals) -> Plan:
            choices.append(self._decide(task, originals, sources))
            return choices[0].plan

        choices: list[Choice] = []
        mesh, plan = stack.enter_context(distributed_mesh(task, self.context, sources, decide))
        self._mesh = mesh
        self._choice = choices[0] if choices else Choice(plan, "Rank 0 has chosen it.")
        for source in sources:
            source.replica = (mesh.replica, plan.replicas)
        return mesh, plan

    def lock(self, stack: ExitStack, store: Store) -> None:
        self.context.world.once(lambda: stack.enter_context(store.locked()))

    def adopt(self, guard: BudgetGuard, steps: int, saved: dict[str, Any] | None = None) -> Choice:
        return guard.follow(self._choice, self.plan, saved)

    def hooks(self, callbacks: list[Callback]) -> Hooks:
        return DistributedHooks(self._mesh, callbacks)

    def _decide(self, task: Task, originals: Originals, sources: list[Source]) -> Choice:
        if self.plan is not None and self.memory is None:
            return Choice(self.plan, "It was given.")
        if self.plan is not None:
            return Spreader(task, originals, sources, self.memory or 0, self.plan, self.device).accept(self.plan)
        if plan := saved_plan(self.run_dir, self.memory, self.context.world.size):
            return Choice(plan, "It is the one that this run was using.")
        if choice := spread_plan(task, originals, sources, self.context.world.size, self.memory, Plan(), self.device):
            return choice
        raise CannotSpread(CANNOT_SPREAD)
