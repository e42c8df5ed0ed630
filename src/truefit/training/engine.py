"""The Engine, which makes every update: in the user's own loop, and under the Trainer."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from truefit.batches.batch import Batch
from truefit.batches.batch_dim import BatchDim
from truefit.batches.borrowed import BorrowedBatch
from truefit.core.arguments import folder_path, parse_memory, positive_number
from truefit.core.devices import PRECISIONS
from truefit.core.errors import BudgetError, ConfigError
from truefit.core.failures import is_out_of_memory
from truefit.core.optimizers import as_optimizer, parameters_of
from truefit.core.placement import device_of
from truefit.core.plan import Plan, as_plan
from truefit.core.randomness import CPU
from truefit.core.state import lazy_parameter, modules_of
from truefit.engine.gradients import Gradients
from truefit.engine.runner import Runner, retry
from truefit.offload.storage import Tier
from truefit.planner.budget_guard import STEPS_IF_UNKNOWN, BudgetGuard
from truefit.task import Task

_MOST_STATES = 4


class Engine:
    """Computes a batch's gradient inside a memory budget, for a training loop of your own.

        engine = truefit.Engine(model, step, memory="2GB")
        for batch in loader:
            optimizer.zero_grad()
            loss = engine.backward(batch)  # was: loss = step(model, batch); loss.backward()
            optimizer.step()

    The model stays on its device and in its mode, and between calls it has no wrapper or hook.

    Args:
        step: `step(model, batch)`, which returns the loss, `(total, count)`, or a dict of "loss" and numbers to log.
        loss: in its place, `loss(output, target)` for batches `(x, y)`. With neither, `model(**batch).loss`.
        optimizer: one or several, whose state the budget must hold, and which `step` steps.
        memory: bytes, or text such as "2GB". The default is what is free.
        plan: how to run. The default is the fastest plan that fits, which is found at the first batch.
        batch_dim: the dimension of a batch's tensors that has its rows. A tuple or a dict gives one for each part.
        offload_dir: the folder for what the plan offloads. The default is the user's cache folder.

    Attributes:
        logs: the last batch's "loss", and the other numbers that `step` returned, as those of the whole batch.
    """

    _runner_class, _steps_ahead, _steps_itself = Runner, STEPS_IF_UNKNOWN, True

    def __init__(
        self,
        model: nn.Module,
        step: Callable[[Any, Any], Any] | None = None,
        *,
        loss: Callable[[Any, Any], Tensor] | None = None,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        memory: float | str | None = None,
        plan: Plan | None = None,
        batch_dim: BatchDim = 0,
        offload_dir: str | PathLike[str] | None = None,
    ) -> None:
        self._task = Task(model, [None], loss=loss, step=step, batch_dim=batch_dim)  # its batches come one by one
        self._optimizer = None if optimizer is None else as_optimizer(optimizer)
        self._memory, self._given = parse_memory(memory), None if plan is None else as_plan(plan)
        self._offload_dir = None if offload_dir is None else folder_path("offload_dir", offload_dir)
        self._tiers: dict[torch.device, Tier] = {}
        self._runner: Runner | None = None
        self._guard: BudgetGuard | None = None
        self._by_state: dict[Hashable, tuple[Runner, BudgetGuard]] = {}
        self._calls = 0
        self.logs: dict[str, float] = {}

    @property
    def plan(self) -> Plan | None:
        """The one in use. If none was given, there is none before the first batch."""
        return self._given if self._runner is None else self._runner.plan

    @property
    def way(self) -> str:
        """How batches are split, such as "gradient accumulation", and why no faster way is taken."""
        return "" if self._runner is None else self._runner.way

    def backward(self, batch: Any) -> Tensor:
        """Stands for `step(model, batch).backward()`, and returns the loss, detached.

        It adds to `.grad` of every leaf that the loss reaches. If it fails, as for a loss that is not finite, `.grad`,
        buffers and generators are as before. A batch with no target adds nothing, and its loss is NaN.
        """
        with self._prepared(batch) as (runner, batch):
            if self._guard is not None:
                self._guard.admit(batch)
            runner.begin()
            self.logs = retry(partial(runner.backward, batch), self._guard)
        loss = self.logs.get("loss", math.nan)
        return torch.scalar_tensor(loss, dtype=runner.objective.loss_dtype, device=runner.device)

    def step(self, clip_norm: float | None = None) -> None:
        """Clips the gradients of the model and the optimizer by their global norm, steps, and clears them."""
        if self._optimizer is None:
            raise ConfigError("engine.step has no optimizer. Give the Engine optimizer=..., or step your own.")
        runner = self._new_runner(Plan()) if self._runner is None else self._runner
        gradients = Gradients(self._task.model, self._optimizer)  # a group may have been added since `backward`
        self._apply(runner, gradients, None if clip_norm is None else positive_number("clip_norm", clip_norm))
        gradients.clear()

    def _apply(self, runner: Runner, gradients: Gradients, clip_norm: float | None) -> None:
        try:
            if clip_norm is not None:
                gradients.clip(clip_norm)
            runner.step()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise BudgetError(
                f"Out of memory in the optimizer at step {runner.steps + 1}, which no plan can help and which may have "
                "left some weights updated. Use an optimizer with less state, or train less of the model."
            ) from error

    @contextmanager
    def _prepared(self, data: Any) -> Iterator[tuple[Runner, Batch]]:
        """Meets the user's loop as it stands: the state of its model, its gradients so far, and its autocast."""
        batch = BorrowedBatch.of(data, self._task.batch_dim)
        runner, guard = self._runner, self._guard = self._for_this_state()
        runner.steps = self._calls
        with (
            _outside_autocast(runner.device),
            runner.gradients.aside(then_add=True, parameters=True),
            guard.in_force(batch),
        ):
            if not guard.has_chosen:
                guard.choose(self._given and replace(self._given, precision=runner.plan.precision), self._steps_ahead)
            yield runner, batch
        self._calls += 1

    def _for_this_state(self) -> tuple[Runner, BudgetGuard]:
        """A plan and its checks hold for one state of the model. A loop may freeze parts, or switch their modes."""
        modules = modules_of(self._task)
        weights = [*self._task.model.parameters(), *(parameters_of(self._optimizer) if self._optimizer else ())]
        device = weights[0].device if weights else CPU
        precision = _precision_around(device)
        state = (
            precision,
            *((id(module), module.training) for module in modules),  # a torchmetrics object's hash follows its state
            *((id(weight), weight.requires_grad, weight.dtype, weight.device) for weight in weights),
        )
        if (found := self._by_state.pop(state, None)) is None:
            plan = self._given or Plan()
            runner = self._new_runner(replace(plan, precision=plan.precision or precision))
            found = runner, BudgetGuard(runner, self._memory)
        if found[0] is not self._runner:
            found[0].offloading.unsettle()  # another state's plan may have moved the weights
        self._by_state = dict([*self._by_state.items(), (state, found)][-_MOST_STATES:])
        return found

    def _new_runner(self, plan: Plan) -> Runner:
        model = self._task.model
        if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
            raise ConfigError(
                "An Engine cannot take a DistributedDataParallel, which would all-reduce in each micro-batch and each "
                "check. Give it the module inside and all-reduce .grad afterwards, or use Trainer(devices=...)."
            )
        if name := lazy_parameter(model):
            raise ConfigError(f"{name} is lazy and has no shape yet. Run one batch through the model first.")
        device = device_of(model) or CPU
        tier = self._tiers.setdefault(device, Tier(device, self._offload_dir))
        runner = self._runner_class(self._task, plan, device, self._optimizer, tier=tier)
        runner.offloading.only_frozen = not self._steps_itself
        return runner


def _precision_around(device: torch.device) -> str | None:
    if not torch.is_autocast_enabled(device.type):
        return None
    return next(name for name, dtype in PRECISIONS.items() if dtype == torch.get_autocast_dtype(device.type))


def _outside_autocast(device: torch.device) -> Any:
    """It becomes the plan's precision, so that it covers the forward passes alone."""
    return torch.autocast(device.type, enabled=False) if _precision_around(device) else nullcontext()
