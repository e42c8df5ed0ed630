"""One attempt at a batch's gradient, under one Plan."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch.optim import Optimizer

from truefit.batches.batch import Batch
from truefit.core.errors import NeedsSplitCalls, NonFiniteError, PlanError, warn
from truefit.core.plan import Plan
from truefit.core.randomness import Recorder
from truefit.core.state import Snapshot, modules_of, outside_of
from truefit.core.structure import find_blocks
from truefit.distributed.layout import stages_of_blocks
from truefit.distributed.mesh import ONE_PROCESS, Mesh, Retry
from truefit.distributed.optimizers import hooks_watched
from truefit.engine.activation_checkpoint import ActivationCheckpointing
from truefit.engine.cudnn_dropout import cudnn_dropouts, reseeded
from truefit.engine.evaluation import Evaluator
from truefit.engine.gradients import Gradients, no_gradient_error
from truefit.engine.levers import levers_of, nested
from truefit.engine.levers.trim import Trimmer, cannot_trim, cause_of, may_be_from_trimming
from truefit.engine.microbatch.method import Logs
from truefit.engine.microbatch.split_calls import SplitCalls
from truefit.engine.microbatch.splitter import Splitter
from truefit.engine.microbatch.study import Room
from truefit.engine.objective import Objective, Outcome
from truefit.engine.offloading import Offloading
from truefit.engine.scaling import LossScale
from truefit.engine.tracing.formula import has_no_target
from truefit.engine.tracing.sites import Sites
from truefit.offload.storage import Tier
from truefit.task import Task

T = TypeVar("T")
WHOLE = "whole batches"


class Recovery(Protocol):
    def can_recover_from(self, error: Exception) -> bool: ...

    def recover(self, error: Exception) -> None: ...


def retry(attempt: Callable[[], T], recovery: Recovery | None = None) -> T:
    """The one retry loop. An attempt that fails leaves no trace, so it can simply be made again.

    It raises `Retry` when it has adjusted something itself, such as the way of splitting or the fp16 scale. Any other
    error needs another plan, which the `recovery` may have.
    """
    while True:
        try:
            return attempt()
        except Retry:
            continue
        except Exception as error:
            if recovery is None or not recovery.can_recover_from(error):
                raise
            error.__context__ = error.__cause__ = None
            failure = error.with_traceback(None)  # which keeps the activations of the failed pass alive
        recovery.recover(failure)


class Runner:
    """Runs a Task whose model is on `device`. It leaves no wrapper or hook between attempts.

    Attributes:
        plan: the one in use.
        steps: the updates made so far, which the Engine counts.
        checked: whether the last one was among those at which the split is checked.
        batch_size: the samples in a full batch, if it has been told. A shorter one has no `whole_batch_pass`.
        budget: the bytes that its checks must stay within, if any have been stated. It counts from the next `use`.
        unforeseen: the bytes that each row has been seen to take beyond its forecast. They count from then too.
        keeps_logs: False gives up a step's logs where they would need a slower way. It too counts from then.
        is_sized_for_accumulation: whether split calls, which take more memory, need another plan first.
        checked_in_planning: what spares the next batch its check. Whoever lets the user's code run first drops it.
        way: how the last batch was split, and why.
        grad_norm: that of the last batch's gradient.
    """

    def __init__(
        self,
        task: Task,
        plan: Plan,
        device: torch.device,
        optimizer: Optimizer | None = None,
        mesh: Mesh = ONE_PROCESS,
        tier: Tier | None = None,
    ) -> None:
        """`tier` is where it offloads to."""
        self.task, self.device, self.mesh = task, device, mesh
        self.optimizer = optimizer or torch.optim.SGD([{"params": []}])
        self.gradients = Gradients(task.model, optimizer, mesh)
        self.offloading = Offloading(task, self.gradients.parameters.values(), self.optimizer, tier or Tier(device))
        self.scale = LossScale()
        self.steps, self.checked, self.batch_size, self.grad_norm = 0, False, 0, 0.0
        self.budget: int | None = None
        self.unforeseen = 0.0
        self.keeps_logs, self.is_sized_for_accumulation = True, False
        self._is_stateful = self._has_warned_of_logs = self._is_whole = False
        self._may_scale = True
        self.checked_in_planning: Splitter | None = None
        self._trimmed: list[Batch] | None = None
        self._modules, self._recorder = modules_of(task), Recorder()
        self._checkpointing = ActivationCheckpointing(task.model, device)
        self.use(plan)

    def use(self, plan: Plan, *, sized: bool = False) -> None:
        """Makes the next attempts under another plan. One that is `sized` has no room for what a lever saves."""
        if plan.layers_per_stage is not None:
            stages_of_blocks(list(find_blocks(self.task.model)), plan)
        if plan.processes != self.mesh.size:
            raise PlanError(
                f"{plan} needs {plan.processes} processes, and this runs in one. Leave out its stages and replicas."
            )
        if plan.offload:
            self.offloading.require_possible(plan)
        self._levers = [
            lever(self.task, plan, self.device, self.optimizer, sized, self.mesh) for lever in levers_of(plan)
        ]
        self._recurrent = cudnn_dropouts(self.task.model, self.device)
        self._checkpointing.choose(plan.recompute)
        self.plan, self.way = plan, WHOLE
        self.objective = Objective(self.task, self.device, plan.precision, mesh=self.mesh, keeps_logs=self.keeps_logs)
        room = Room(self.device, self.budget, any(lever.needs_grad_mode for lever in self._levers), self.unforeseen)
        self.evaluator = Evaluator(self.task, plan, self.device, self.mesh, self._levers, room)
        self.splitter = Splitter(self.objective, plan, room)
        self._trimmer = Trimmer(plan, self.splitter)
        self._first_step = self.steps + 1
        self.begin()

    def begin(self) -> None:
        """Before the first attempt at a batch. The split is checked under each new plan, and at steps 2, 4, 8, ..."""
        step = self.steps + 1
        self.checked = step & (step - 1) == 0 or step == self._first_step
        self.splitter.begin(check=self.checked)

    def backward(self, batch: Batch) -> Logs:
        """Leaves the batch's gradient in `.grad`. If it fails, all that the step has changed is as before."""
        self.settle()
        self._inherit_checks()
        batch = self.mesh.whole(batch, compare=True) if self.checked else batch
        scale = self.scale.value if self.plan.precision == "fp16" and self._may_scale else 1.0
        by_calls = self.splitter.calls is not None and batch.is_split_by(self.plan)
        with self._undone_on_failure(batch) as start, ExitStack() as until_done:
            with self.mesh.installed(), self._training_pass(), self._or_a_slower_way(), torch.enable_grad():
                micro_batches = [batch] if by_calls else self.mesh.split(batch, self.plan)
                self._is_whole = len(micro_batches) == 1 and not by_calls
                with self._whole_batch_pass(batch), self._checkpointing.applied(audit=self.checked):
                    if len(micro_batches) == 1:
                        with nullcontext() if scale == 1 else self.gradients.hooks_silenced():
                            logs = self._run_once(micro_batches[0], start, scale, until_done)
                    else:
                        with self._in_micro_batches(batch, micro_batches, start, scale) as checked:
                            logs = self.splitter.method.backward(batch, checked, self.gradients, scale)
            self._finish(logs, start, scale, calls_hooks=len(micro_batches) > 1 or scale != 1)
        return logs

    def settle(self) -> None:
        """Puts the weights and the optimizer's state where the plan has them."""
        self.offloading.settle(self.plan.offload)

    def step(self) -> None:
        """The optimizer's, with the plan's levers."""
        contexts = [lever.optimizer_step() for lever in self._levers]
        if self.plan.offload:
            contexts.append(self.offloading.optimizer_step(self.plan.offload))
        with nested([hooks_watched(self.optimizer), *contexts] if self.plan.is_spread else contexts):
            self.optimizer.step()

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, Any]:
        def settled(batch: Batch) -> Batch:
            self.settle()  # not before it is fetched, which may find that the weights do not fit
            return batch

        self.gradients.clear()
        with self.mesh.installed():
            return self.evaluator.run(map(settled, batches))

    def state_dict(self) -> dict[str, Any]:
        """All that the next update depends on, beside the model, the optimizer and the generators."""
        return {
            "steps": self.steps,
            "plan": self.plan.to_json(),
            "scale": asdict(self.scale),
            "splitter": self.splitter.state_dict(),
            "trimmer": self._trimmer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The plan stays as it is. If it splits batches as the saved one did, so will this Runner, to the bit."""
        self.steps, self.scale = state["steps"], LossScale(**state["scale"])
        self._first_step, self.checked_in_planning = self.steps + 1, None
        saved = Plan.from_json(state["plan"])
        if all(getattr(saved, name) == getattr(self.plan, name) for name in ("micro_batch", "replicas", "exact")):
            self.splitter.load_state_dict(state["splitter"])
        if saved.trim and self.plan.trim:
            self._trimmer.load_state_dict(state["trimmer"])

    def _inherit_checks(self) -> None:
        if self.checked_in_planning is not None and not any(lever.moves_draws for lever in self._levers):
            self.splitter.inherit(self.checked_in_planning)
        self.checked_in_planning = None

    def _run_once(self, batch: Batch, start: Snapshot, scale: float, until_done: ExitStack) -> Logs:
        """The step gets the whole batch: as in a plain loop, or with its calls split."""
        whole, size = until_done.enter_context(batch.for_one_pass(self.device)), self.plan.micro_batch
        with (
            nullcontext() if self._is_whole else self.splitter.splitting_calls(batch.rows, size or batch.rows) as calls
        ):
            logs = self.mesh.run(whole, partial(self._plain_pass, scale, calls), backward=self.gradients.add)
            if logs and math.isnan(logs["loss"]) and self._has_no_target(batch, start):
                return {}
        self.gradients.finish()
        self._go_on_behind(batch)
        return logs

    @contextmanager
    def _in_micro_batches(
        self, batch: Batch, micro_batches: list[Batch], start: Snapshot, scale: float
    ) -> Iterator[list[Batch]]:
        """Makes the checks that are due before the real passes, and those that follow them."""
        with self.gradients.hooks_silenced():
            if self.plan.trim:
                # A warm-up's first rate is 0, so weights that start at 0 hide the padding until the third update.
                due = self.checked or self.steps == 2
                self._trimmed = self._trimmer.micro_batches(batch, self.gradients, scale, due=due)
            if not self._trimmed:
                self.splitter.check_if_due(batch, micro_batches, self.gradients, scale)
            with self.splitter.accumulating(self._trimmed or micro_batches, start):
                yield self._trimmed or micro_batches
            self._go_on_behind(batch)

    def _go_on_behind(self, batch: Batch) -> None:
        """Into the graph that made the batch, once."""
        if pairs := batch.upstream():
            self.gradients.add(*zip(*pairs, strict=True))
            self.gradients.finish()

    def _has_no_target(self, batch: Batch, start: Snapshot) -> bool:
        """Whether a loss is NaN for that reason, which a watched pass from the same state tells."""
        end = Snapshot.of(self.task, self.device)
        start.buffers.restore()  # but not its attributes, which are from before the Runner's wrappers
        start.random.restore()
        for outside in start.outside:
            outside.restore()
        is_empty = self.mesh.run(batch, lambda own: has_no_target(self.objective.watch(own, tolerant=True)[1]))
        end.restore()
        return is_empty

    def _plain_pass(self, scale: float, calls: SplitCalls | None, batch: Batch) -> Logs:
        """The user's step, and its `loss.backward()`."""
        if scale == 1:
            self.gradients.show_earlier()
        outcome = self.objective.run(batch) if scale == 1 else self._run_to_be_scaled(batch)
        if calls is not None:
            self.splitter.require_a_split_call()
        if outcome.count is not None and outcome.count == 0:
            return {}
        loss = outcome.loss()
        # On an accelerator, reading the loss first would leave it idle until the backward pass is under way.
        if (loss.requires_grad and not loss.is_cpu) or not math.isnan(loss.item()):
            if not loss.requires_grad:
                raise no_gradient_error()
            with nullcontext() if calls is None else calls.backwards():
                # Other leaves need to be found only where their gradients are rescaled, or promised back on a failure.
                retain = (scale != 1 or batch.is_borrowed or calls is not None) and self.gradients.follow([loss])
                (loss if scale == 1 else loss * scale).backward(retain_graph=retain)
        return outcome.numbers(loss)

    def _run_to_be_scaled(self, batch: Batch) -> Outcome:
        """A step that works on gradients itself knows nothing of the fp16 scale, so it gets none."""
        if not self.checked or self.mesh.size > 1 or self.plan.compile:
            return self.objective.run(batch)
        with Sites() as sites:
            outcome = self.objective.run(batch)
        if sites.log.touches_gradients:
            self._may_scale = False
            raise Retry
        return outcome

    def _training_pass(self) -> AbstractContextManager[None]:
        contexts = [lever.training_pass() for lever in self._levers]
        if self.plan.offload:
            contexts.append(self.offloading.training_pass(self.plan.offload, self._checkpointing))
        return nested([*contexts, reseeded(self._recurrent, self.device)] if self._recurrent else contexts)

    def _whole_batch_pass(self, batch: Batch) -> AbstractContextManager[None]:
        applies = self._levers and self._is_whole and (batch.samples or math.inf) >= self.batch_size
        return nested([lever.whole_batch_pass() for lever in self._levers]) if applies else nullcontext()

    @contextmanager
    def _undone_on_failure(self, batch: Batch) -> Iterator[Snapshot]:
        start = self._snapshot(batch)
        if start.outside:
            self.gradients.include(start.leaves())
        self.gradients.clear()
        try:
            yield start
        except BaseException:
            self.gradients.clear()
            start.restore()
            raise

    @contextmanager
    def _or_a_slower_way(self) -> Iterator[None]:
        """Where a way of splitting fails, the next attempt takes the next way."""
        self._is_whole = False
        try:
            yield
        except Exception as error:
            if self._is_whole or isinstance(error, Retry):
                raise
            if self.splitter.gives_up_shortcuts(error):
                raise Retry from None
            if self._trimmed and may_be_from_trimming(error):
                raise cannot_trim(cause_of(error)) from error
            self.splitter.recover(error)
            if self.splitter.calls is not None and self.is_sized_for_accumulation:
                raise NeedsSplitCalls(self.splitter.way) from None
            raise Retry from None
        finally:
            self._trimmed = None

    def _finish(self, logs: Logs, start: Snapshot, scale: float, *, calls_hooks: bool) -> None:
        if not self._is_whole:
            self.way = self.splitter.way
        if self.checked and not self._is_stateful:
            self._is_stateful = any(start.attributes.changed()) or any(each.changes() for each in start.outside)
        if not logs:
            self.gradients.clear()
            start.buffers.restore()
            return
        if not math.isfinite(logs["loss"]):
            raise self._not_finite(f"The loss is {logs['loss']}")
        self.gradients.multiply(1 / scale)
        if calls_hooks:
            self.gradients.call_hooks()
        self.grad_norm = self.gradients.norm()
        if name := self.gradients.first_not_finite(self.grad_norm):
            if self.plan.precision == "fp16" and self._may_scale and self.scale.lower():
                raise Retry
            raise self._not_finite(f"The gradient of {name!r} is not finite")
        if self.plan.precision == "fp16":
            self.scale.succeed()
        if (lost := self.objective.log_names - logs.keys()) and not (
            self.objective.keeps_logs or self._has_warned_of_logs
        ):
            self._has_warned_of_logs = True
            warn(
                f"The step's logs ({', '.join(sorted(lost))}) are left out: under this plan they cannot all be put "
                "together from micro-batches. Log only sums and means over the rows, as tensors."
            )

    def _snapshot(self, batch: Batch) -> Snapshot:
        """Under the Trainer, whole batches of a step that has been seen to change nothing are spared most of it."""
        thorough = self.checked or self._is_stateful or self.splitter.calls is not None
        if not (thorough or batch.is_borrowed or self.plan.micro_batch or self.plan.limits_graphs):
            return Snapshot(self._modules, self.device, recorder=self._recorder)
        outside = outside_of(self.task, self._modules, thorough=thorough)
        options: dict[str, Any] = {"attributes": True, "weights": thorough, "outside": outside, "logs": 1}
        return Snapshot(self._modules, self.device, recorder=self._recorder, **options)

    def _not_finite(self, what: str) -> NonFiniteError:
        return NonFiniteError(
            f"{what} at step {self.steps + 1}. The weights are those from before that step. Look for NaN in the "
            "batch or a division by zero in the loss; if the loss had been rising, lower the rate or set clip_norm."
        )
