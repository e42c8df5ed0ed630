"""What differs in setting up a run between a single process and one rank of several."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from truefit.checkpoint.store import Store
from truefit.core.errors import BudgetError, PlanError
from truefit.core.plan import Plan
from truefit.data.source import Source
from truefit.distributed.local_weights import Originals
from truefit.distributed.mesh import ONE_PROCESS, Mesh
from truefit.distributed.rank_context import RankContext
from truefit.engine.levers.bench import Option
from truefit.engine.levers.chunked_loss import ChunkedLoss
from truefit.engine.levers.trim import Trim
from truefit.planner.budget_guard import BudgetGuard
from truefit.planner.choice import Choice
from truefit.planner.rank_levers import without_chunks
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
        if self.plan is None:
            guard.may_give_up(Trim.name)
            if self._choice.plan.chunked_loss and (
                spare := self.context.world.once(lambda: without_chunks(self._choice))
            ):
                guard.may_give_up(ChunkedLoss.name, spare)
        return guard.follow(self._choice, self.plan, saved)

    def hooks(self, callbacks: list[Callback]) -> Hooks:
        return DistributedHooks(self._mesh, callbacks)

    def _decide(self, task: Task, originals: Originals, sources: list[Source]) -> Choice:
        if self.plan is not None and self.memory is None:
            return Choice(self.plan, "It was given.")
        if self.plan is not None:
            return Spreader(task, originals, sources, self.memory or 0, self.plan, self.device).accept(self.plan)
        devices = self.context.world.size
        search = partial(spread_plan, task, originals, sources, devices, self.memory, Plan(), self.device)
        if plan := saved_plan(self.run_dir, self.memory, devices):
            considered: tuple[Option, ...] = ()
            with suppress(BudgetError):  # the others are needed only if the chunked loss fails
                considered = found.considered if plan.chunked_loss and (found := search()) else ()
            return Choice(plan, "It is the one that this run was using.", considered=considered)
        if choice := search():
            return choice
        raise CannotSpread(CANNOT_SPREAD)
