"""The Engine of a whole Task, with its scheduler and validation. The Trainer, the finders and `verify` drive it."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from truefit.batches.batch import Batch
from truefit.core.plan import Plan
from truefit.data.source import Source
from truefit.distributed.mesh import ONE_PROCESS, Mesh, Retry
from truefit.distributed.optimizers import fit_to_share
from truefit.engine.runner import Runner, retry
from truefit.engine.schedule import Schedule
from truefit.offload.storage import Tier
from truefit.planner.budget_guard import BudgetGuard
from truefit.task import Task, attached, outside_parameters
from truefit.training.engine import Engine
from truefit.training.interrupts import Interrupts


class TaskEngine(Engine):
    """Its model is on `device`, and its batches come from a Source. Each `backward` starts from no gradient."""

    def __init__(
        self,
        task: Task,
        plan: Plan,
        device: torch.device,
        optimizer: Optimizer | None = None,
        *,
        total_steps: Callable[[], int] | None = None,
        mesh: Mesh = ONE_PROCESS,
        tier: Tier | None = None,
    ) -> None:
        """With no `optimizer` it can only evaluate. With no `total_steps` there is no scheduler."""
        super().__init__(task.model, plan=plan)
        self.task, self.device, self.mesh = task, device, mesh
        if optimizer is not None and mesh.size > 1:
            if plan.is_spread:
                fit_to_share(optimizer)
            for parameter in outside_parameters(task, optimizer):  # under torchrun, each rank has made its own
                parameter.data.copy_(mesh.gather(parameter.data)[0])
        self.runner = self._runner = Runner(task, plan, device, optimizer, mesh, tier)
        self.optimizer, self.gradients = self.runner.optimizer, self.runner.gradients
        self.schedule = Schedule(task, self.optimizer, total_steps)

    @property
    def plan(self) -> Plan:
        return self.runner.plan

    @property
    def steps(self) -> int:
        return self.runner.steps

    @contextmanager
    def within(self, memory: int | None) -> Iterator[BudgetGuard]:
        """Inside, it keeps to the budget, and changes its plan where that fails. Outside, the plan is fixed."""
        with closing(BudgetGuard(self.runner, memory)) as self._guard:
            yield self._guard
        self._guard = None

    def apply(self) -> None:
        """Clips the gradient, and steps the optimizer and the scheduler. The gradient stays."""
        self._apply(self.runner, self.gradients, self.task.clip_norm)
        self.runner.steps += 1
        self.schedule.after_update()

    def update(self, batch: Batch) -> float | None:
        """Returns the loss, or None if the batch has no target and nothing was done."""
        self.backward(batch)
        if self.logs:
            self.apply()
        return self.logs.get("loss")

    def evaluate(
        self,
        source: Source,
        limit: int | None,
        interrupts: Interrupts | None = None,
        on_batch: Callable[[int], None] = lambda _: None,
    ) -> dict[str, Any]:
        """`on_batch` is told how many have gone before."""
        self.runner.evaluator.begin()
        metrics = retry(lambda: self.runner.evaluate(self._batches(source, limit, interrupts, on_batch)), self._guard)
        source.stream.end_validation()
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return self.runner.state_dict() | {"scheduler": self.schedule.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.runner.load_state_dict(state)
        self.schedule.load_state_dict(state["scheduler"])

    @contextmanager
    def _prepared(self, data: Any) -> Iterator[tuple[Runner, Batch]]:
        with attached(self.task), self.gradients.aside(then_add=True):
            yield self.runner, data

    def _batches(
        self, source: Source, limit: int | None, interrupts: Interrupts | None, on_batch: Callable[[int], None]
    ) -> Iterator[Batch]:
        signals, is_empty = interrupts or Interrupts(), True
        if self._guard is not None:
            self._guard.forget_batch()
        try:
            for number, batch in enumerate(itertools.islice(source.batches(0), limit)):
                on_batch(number)
                signals.check()
                if self._guard is not None and self._guard.admit(batch, validation=True):
                    raise Retry
                is_empty = False
                yield batch
        except Exception:  # a worker that ends may also break the pipe in the middle of a batch
            signals.explain_failed_loading()
            raise
        if is_empty:
            raise source.no_batch_error(0)
