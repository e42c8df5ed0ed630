"""The Engine of a loop that keeps its own precision, gradients and reaction to a NaN."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from truefit.attaching.handover import stand_in
from truefit.attaching.step import Forward, Skips, Step
from truefit.batches.batch import Batch
from truefit.core import tree
from truefit.core.absent import Offloaded
from truefit.core.errors import NonFiniteError
from truefit.core.placement import device_of
from truefit.core.plan import Plan
from truefit.core.randomness import CPU
from truefit.core.state import Snapshot, gradients_aside
from truefit.engine.gradients import silence_hooks
from truefit.engine.microbatch.method import Logs
from truefit.engine.offloading import bring_back
from truefit.engine.runner import Runner
from truefit.integrations.lightning.stand_in import lent
from truefit.offload.storage import Tier
from truefit.planner.budget_guard import BudgetGuard
from truefit.training.engine import Engine


class NotAccumulated(Exception):
    """The loss is not finite, or has no target. Only a step that runs once has its gradient then."""


class _Runner(Runner):
    def _plain_pass(self, *args: Any, **kwargs: Any) -> Logs:
        with lent(self.task.step, {"is_real": True}):
            return super()._plain_pass(*args, **kwargs)

    def _finish(self, logs: Logs, *args: Any, **kwargs: Any) -> None:
        if not math.isfinite(logs.get("loss", math.nan)):
            raise NotAccumulated
        with suppress(NonFiniteError):  # such a gradient is the library's to see, and its scaler's
            super()._finish(logs, *args, **kwargs)


@dataclass
class Shared:
    """What the Engines of one trainer, for training and for evaluation, know of its offloaded weights.

    Attributes:
        sources: for a weight that has been loaded, the file that spares writing it when it is offloaded again.
        resident: the weights that came in memory.
        last: the Runner that has last put them where its plan has them.
    """

    folder: Path | None
    tiers: dict[torch.device, Tier] = field(default_factory=dict)
    sources: dict[Tensor, Any] = field(default_factory=dict)
    resident: dict[Tensor, bool] = field(default_factory=dict)
    last: Runner | None = None

    def take_back(self) -> None:
        bring_back(weight for weight, is_resident in self.resident.items() if is_resident)
        self.last = None


class HostedEngine(Engine):
    """It leaves `.grad` alone, and returns a loss from which the library goes backwards.

    Attributes:
        hosted: its step, whose `holders` and `functions` the caller keeps up to date.
        calls: the step's deferred calls, which the caller makes after each `run`.
    """

    _runner_class, _steps_itself = _Runner, False

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        memory: int | None,
        plan: Plan | None,
        shared: Shared,
        *,
        evaluates: bool,
        steps: int,
        keeps_gradients: bool = False,
    ) -> None:
        """With `keeps_gradients`, the library still holds those of one batch while the next one's are computed."""
        self.hosted = Step(evaluates=evaluates)
        super().__init__(model, self.hosted, optimizer=optimizer, memory=memory, plan=plan, offload_dir=shared.folder)
        self._shared, self._tiers = shared, shared.tiers
        self.calls: list[Callable[[], Any]] = []
        self._steps_ahead, self._needs_reserve = steps, keeps_gradients and memory is not None
        self._other_leaves = WeakIdKeyDictionary()  # beside the parameters, such as a temperature in a closure

    def run(self, forward: Forward, batch: Any, scale: float = 1.0) -> Any:
        """Stands for `forward(batch)`. `scale` is what the library will multiply the loss by."""
        model, step = self._task.model, self.hosted
        device, leaves = device_of(model) or CPU, self._leaves()
        earlier = {leaf: leaf.grad for leaf in leaves}
        reserve = [
            torch.ones_like(leaf) for leaf in leaves if self._needs_reserve and leaf.requires_grad and leaf.grad is None
        ]
        # What the batch was made from gets its gradient from the library's backward pass too.
        inputs = {tensor: tensor.detach().requires_grad_() for tensor in tree.tensors(batch) if tensor.requires_grad}
        batch = tree.map_tensors(lambda tensor: inputs.get(tensor, tensor), batch) if inputs else batch
        with ExitStack() as stack:
            stack.enter_context(step.running(_as_here(forward, device), scale))
            if torch.is_autocast_enabled(device.type):
                stack.enter_context(torch.autocast(device.type, enabled=False))
            stack.enter_context(gradients_aside(leaves))
            silence_hooks(leaves, stack)
            for module in model.modules():
                if vars(module).get("gradient_checkpointing") is True:  # transformers' own, which is the plan's to set
                    stack.enter_context(lent(module, {"gradient_checkpointing": False}))
            step.earlier = earlier
            try:
                with lent(step, {"may_skip": True}):
                    loss = self.backward(batch)
                self._needs_reserve = False
            except Skips:
                loss = torch.zeros(()) if self._is_skipped_at_once(batch, device) else self.backward(batch)
            del reserve
            self.calls, result = step.conclude(loss, self.logs)
            if step.evaluates or result is None:
                return result
            taken = {leaf: leaf for leaf in self._leaves() if not any(leaf is own for own in inputs.values())} | inputs
            gradients = {tensor: leaf.grad for tensor, leaf in taken.items() if leaf.grad is not None}
            for leaf in taken.values():
                leaf.grad = None
        return stand_in(result, gradients, scale)

    def _is_skipped_at_once(self, batch: Any, device: torch.device) -> bool:
        """Whether the step gives no loss for the whole batch, and calls no module. If so, that was its real pass."""

        def stop(*_: Any) -> None:
            raise Skips

        start, step = Snapshot.of(self._task, device), self.hosted
        with suppress(Skips), register_module_forward_pre_hook(stop), lent(step, {"is_real": True}):
            step(self._task.model, batch)
            if step.effects.passes[-1][1] is None:
                return True
        start.restore()
        return False

    def _leaves(self) -> list[Tensor]:
        """Frozen ones too, which the step may unfreeze."""
        groups = self._optimizer.param_groups if self._optimizer else ()
        known = [*self._task.model.parameters(), *(p for group in groups for p in group["params"]), *self._other_leaves]
        return list(dict.fromkeys(known))

    def _for_this_state(self) -> tuple[Runner, BudgetGuard]:
        (runner, guard), shared = super()._for_this_state(), self._shared
        if runner is not shared.last:
            runner.offloading.unsettle()
            runner.offloading.sources, shared.last = shared.sources, runner
            for weight in self._task.model.parameters():
                shared.resident.setdefault(weight, not isinstance(weight, Offloaded))
        return runner, guard

    @contextmanager
    def _prepared(self, data: Any) -> Iterator[tuple[Runner, Batch]]:
        with super()._prepared(data) as (runner, batch):
            yield runner, batch
            for leaf in runner.gradients.others().values():
                if leaf.is_leaf and not self.hosted.evaluates:
                    self._other_leaves[leaf] = None


def _as_here(forward: Forward, device: torch.device) -> Forward:
    """In the autocast and the grad mode that are on now. The Engine is given neither, so it scales no loss itself."""
    contexts: list[Callable[[], Any]] = [] if torch.is_grad_enabled() else [torch.no_grad]
    if torch.is_autocast_enabled(device.type):
        # With a cache, the weights' gradients would add up in 16 bits.
        contexts.append(
            partial(torch.autocast, device.type, torch.get_autocast_dtype(device.type), cache_enabled=False)
        )

    def run(batch: Any) -> Any:
        with ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context())
            return forward(batch)

    return run
