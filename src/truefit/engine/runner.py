"""The Engine: one update of a Task under a Plan."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any, Self

import torch
from torch.optim import Optimizer

from truefit.batches.batch import Batch
from truefit.core.errors import NeedsSplitCalls, NonFiniteError, PlanError
from truefit.core.failures import is_out_of_memory
from truefit.core.plan import Plan
from truefit.core.randomness import Recorder
from truefit.core.state import Snapshot, modules_of, outside_of, weights_guarded
from truefit.core.structure import find_blocks
from truefit.distributed.layout import stages_of_blocks
from truefit.distributed.mesh import ONE_PROCESS, Mesh, Retry
from truefit.distributed.optimizers import fit_to_share, hooks_watched
from truefit.engine import kernels
from truefit.engine.activation_checkpoint import ActivationCheckpointing, InputChanged
from truefit.engine.compiling import Compiler, modules_to_compile
from truefit.engine.evaluation import Evaluator
from truefit.engine.gradients import Gradients, no_gradient_error
from truefit.engine.microbatch.method import Observer
from truefit.engine.microbatch.split_calls import SplitCalls
from truefit.engine.microbatch.splitter import Splitter
from truefit.engine.microbatch.study import Room
from truefit.engine.microbatch.trimming import CannotTrim, Trimmer, may_be_from_trimming
from truefit.engine.objective import Objective
from truefit.engine.scaling import LossScale
from truefit.engine.schedule import Schedule
from truefit.engine.tracing.formula import has_no_target
from truefit.task import Task, build_optimizer, outside_parameters

WHOLE = "whole batches"
_FEWEST_FOR_CALLS = 6


class Runner:
    """Makes the updates of a Task whose model is on `device`. It leaves no wrapper or hook between them.

    Attributes:
        steps: the updates made so far.
        checked: whether the last one was among those at which the Engine checks itself.
        batch_size: the samples in a full batch, if it has been told. A shorter one is not compiled.
        budget: the bytes that its checks must stay within, if any have been stated. It counts from the next `use`.
        is_sized_for_accumulation: whether split calls, which take more memory, need another plan first.
        way: how the last batch was split, and why.
    """

    def __init__(
        self,
        task: Task,
        plan: Plan,
        device: torch.device,
        total_steps: Callable[[], int] | None = None,
        optimizer: Optimizer | None = None,
        mesh: Mesh = ONE_PROCESS,
        sized: bool = False,
        budget: int | None = None,
    ) -> None:
        """With no `total_steps` there is no scheduler. With no `optimizer`, the Task's is built."""
        self.task, self.device, self.mesh = task, device, mesh
        self.optimizer = optimizer or build_optimizer(task)
        if plan.is_spread and mesh.size > 1:
            fit_to_share(self.optimizer)
        self._schedule = Schedule(task, self.optimizer, total_steps)
        self.gradients = Gradients(task.model, self.optimizer, mesh)
        if mesh.size > 1:  # under torchrun, each rank has made its own
            for parameter in outside_parameters(task, self.optimizer):
                parameter.data.copy_(mesh.gather(parameter.data)[0])
        self.scale = LossScale()
        self.steps, self.checked, self.batch_size = 0, False, 0
        self.budget, self.way, self._is_stateful = budget, WHOLE, False
        self.is_sized_for_accumulation = False
        self._modules, self._recorder = modules_of(task), Recorder()
        self._checkpointing = ActivationCheckpointing(task.model, device)
        self.use(plan, sized=sized)

    @property
    def scheduler(self) -> Any:
        return self._schedule.scheduler

    @scheduler.setter
    def scheduler(self, scheduler: Any) -> None:
        self._schedule.scheduler = scheduler

    @classmethod
    def for_evaluation(cls, task: Task, plan: Plan, device: torch.device, mesh: Mesh = ONE_PROCESS) -> Self:
        """One that makes no update, so the model needs nothing to train."""
        return cls(task, plan, device, optimizer=torch.optim.SGD([{"params": []}]), mesh=mesh)

    def use(self, plan: Plan, *, sized: bool = False) -> None:
        """Makes the next updates under another plan. One that is `sized` has no room for what a lever saves."""
        if plan.layers_per_stage is not None:
            stages_of_blocks(list(find_blocks(self.task.model)), plan)
        if plan.processes != self.mesh.size:
            raise PlanError(
                f"{plan} needs {plan.processes} processes, and this runs in one. Leave out its stages and replicas."
            )
        if plan.trim and plan.processes > 1:
            raise PlanError("trim=True cannot be combined with stages or replicas. Leave trim out.")
        if plan.fused and not kernels.can_fuse(self.optimizer):
            raise PlanError(
                f"fused=True is for torch's own SGD, Adam and AdamW without foreach, and the optimizer is "
                f"{type(self.optimizer).__name__}. Leave fused out."
            )
        self._kernels = kernels.Kernels(self.task, plan, self.device, sized=sized)
        self._checkpointing.choose(plan.recompute)
        self._compiler = Compiler(modules_to_compile(self.task, plan), self.device)
        self.plan, self._is_spread = plan, plan.is_spread
        self._objective = Objective(self.task, self.device, plan.precision, mesh=self.mesh)
        room = Room(self.device, self.budget, needs_grad_mode=plan.chunked_loss)
        self._evaluator = Evaluator(self.task, plan, self.device, self.mesh, self._kernels, room)
        self.splitter = Splitter(self._objective, plan, room)
        self._trimmer = Trimmer(plan, self.splitter)
        self._first_step, self.way = self.steps + 1, WHOLE

    def state_dict(self) -> dict[str, Any]:
        """All that the next update depends on, beside the model, the optimizer and the generators."""
        return {
            "steps": self.steps,
            "plan": self.plan.to_json(),
            "scheduler": self._schedule.state_dict(),
            "scale": asdict(self.scale),
            "splitter": self.splitter.state_dict(),
            "trimmer": self._trimmer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The plan stays as it is. If it splits batches as the saved one did, so will this Engine, to the bit."""
        self.steps, self.scale = state["steps"], LossScale(**state["scale"])
        self._first_step = self.steps + 1
        self._schedule.load_state_dict(state["scheduler"])
        saved = Plan.from_json(state["plan"])
        if all(getattr(saved, name) == getattr(self.plan, name) for name in ("micro_batch", "replicas", "exact")):
            self.splitter.load_state_dict(state["splitter"])
        if saved.trim and self.plan.trim:
            self._trimmer.load_state_dict(state["trimmer"])

    def twin(self, plan: Plan) -> "Runner":
        """An Engine for probes, whose trials leave this one's checks and scale as they are."""
        return Runner(self.task, plan, self.device, optimizer=self.optimizer, sized=True, budget=self.budget)

    def update(self, batch: Batch) -> float | None:
        """One update. Returns its loss, or None if the batch has no target and nothing was done."""
        loss = self.compute(batch)
        if loss is not None:
            self.apply()
        return loss

    def compute(self, batch: Batch) -> float | None:
        """Leaves the batch's gradient in `.grad`. If it fails, all that the step has changed is as before."""
        step = self.steps + 1
        check = self.checked = step & (step - 1) == 0 or step == self._first_step
        self.splitter.begin(check=check)
        if check:
            batch = self.mesh.whole(batch, compare=True)
        start = self._snapshot(check)
        try:
            while True:
                self.gradients.clear()
                with self.mesh.installed(), self._kernels.applied():
                    done, loss = self._attempt(batch, start, check)
                if done:
                    break
                start.restore()
        except BaseException:
            self.gradients.clear()
            start.restore()
            raise
        if loss is None:
            self.gradients.clear()
            start.buffers.restore()
        if check and not self._is_stateful:
            self._is_stateful = any(start.attributes.changed()) or any(each.changes() for each in start.outside)
        return loss

    def apply(self) -> None:
        """Clips the gradient, and steps the optimizer and the scheduler."""
        if self.task.clip_norm is not None:
            self.gradients.clip(self.task.clip_norm)
        if self._is_spread:
            with hooks_watched(self.optimizer):
                self._step()
        else:
            self._step()
        self.steps += 1
        if self.plan.precision == "fp16":
            self.scale.succeed()
        self._schedule.after_update()

    def rehearse(self, micro_batch: Batch, *, backward: bool = True, watched: bool = False, audit: bool = True) -> bool:
        """One micro-batch's passes, to measure them. False says that they did not count."""
        try:
            with (
                torch.set_grad_enabled(backward),
                self._kernels.applied() if backward else self._kernels.for_validation(),
                self._checkpointing.applied(audit=audit),
            ):
                outcome = (
                    self._objective.watch(micro_batch, tolerant=True)[0]
                    if watched
                    else self._objective.run(micro_batch)
                )
                if backward and (loss := outcome.loss()).requires_grad:
                    loss.backward()
        except InputChanged:
            self._checkpointing.copy_inputs = True
            return False
        return True

    def choose_way(self, batch: Batch, size: int) -> Splitter:
        """Finds how the batch would be split into micro-batches of `size` rows, on a few of them. It may be refused."""
        while True:
            try:
                with torch.enable_grad(), self._kernels.applied(), self._checkpointing.applied(audit=False):
                    if self.splitter.calls is not None:
                        self._find_calls(batch, size)
                        return self.splitter
                    self.splitter.check_if_due(batch, batch.split(size), self.gradients)
                    if self.plan.check_rows == 1:  # what can be seen in single rows
                        pair = batch.take(slice(2))
                        self.splitter.method.forward(pair, pair.split(1), Observer())
                return self.splitter
            except InputChanged:
                self._checkpointing.copy_inputs = True
            except Exception as error:
                self.splitter.recover(error)

    def can_trim(self, batch: Batch) -> bool:
        """Whether the batch has padding, and the check passes without it. It may also be refused."""
        with torch.enable_grad(), self._kernels.applied(), self._checkpointing.applied(audit=False):
            return self._trimmer.micro_batches(batch, self.gradients, 1.0, due=True) is not None

    def evaluate(self, batches: Callable[[], Iterable[Batch]]) -> dict[str, Any]:
        self.gradients.clear()
        with self.mesh.installed():
            return self._evaluator.run(batches)

    def end_epoch(self, metrics: dict[str, Any] | None) -> None:
        """`metrics` are those of the epoch's validation, if it had one."""
        self._schedule.after_epoch(metrics)

    def _snapshot(self, check: bool) -> Snapshot:
        """Whole batches of a step that has been seen to change nothing are spared most of it."""
        thorough = check or self._is_stateful or self.splitter.calls is not None
        if not (thorough or self.plan.micro_batch or self.plan.limits_graphs):
            return Snapshot(self._modules, self.device, recorder=self._recorder)
        outside = outside_of(self.task, self._modules, thorough=thorough)
        return Snapshot(
            self._modules,
            self.device,
            attributes=True,
            weights=thorough,
            outside=outside,
            logs=1,
            recorder=self._recorder,
        )

    def _find_calls(self, batch: Batch, size: int) -> None:
        """On a few micro-batches, whose rows may have to come in pairs, or be all there are."""
        few = batch.take(slice(_FEWEST_FOR_CALLS))
        for sample in (few, batch):
            start = Snapshot.of(self.task, self.device)
            try:
                with (
                    weights_guarded(self.task.model),
                    self.splitter.splitting_calls(sample.rows, min(size, few.rows - 1)),
                ):
                    self._objective.run(sample)
                break
            except Exception as error:
                if sample is batch or is_out_of_memory(error) or isinstance(error, Retry):
                    raise
            finally:
                start.restore()
        self.splitter.require_a_split_call()

    def _step(self) -> None:
        if self.plan.fused:
            kernels.fused_step(self.optimizer)
        else:
            self.optimizer.step()

    def _attempt(self, batch: Batch, start: Snapshot, check: bool) -> tuple[bool, float | None]:
        """Tries for the gradient. False says that something has been adjusted, and the attempt is to be repeated."""
        scale = self.scale.value if self.plan.precision == "fp16" else 1.0
        splitter, trimmed, is_whole = self.splitter, None, False
        by_calls = splitter.calls is not None and batch.is_split_by(self.plan)
        try:
            micro_batches = [batch] if by_calls else self.mesh.split(batch, self.plan)
            is_whole = len(micro_batches) == 1 and not by_calls
            compiles = is_whole and (batch.samples or math.inf) >= self.batch_size
            with torch.enable_grad(), self._compiler.applied(compiles), self._checkpointing.applied(audit=check):
                if self.plan.trim and not is_whole:
                    trimmed = self._trimmer.micro_batches(batch, self.gradients, scale, due=check)
                if is_whole:
                    loss = self._whole(micro_batches[0], start, scale)
                elif by_calls:
                    with splitter.splitting_calls(batch.rows, self.plan.micro_batch or batch.rows) as calls:
                        loss = self._whole(batch, start, scale, calls)
                else:
                    if not trimmed:
                        splitter.check_if_due(batch, micro_batches, self.gradients, scale)
                    with splitter.accumulating(trimmed or micro_batches, start):
                        loss = splitter.method.backward(batch, trimmed or micro_batches, self.gradients, scale)
            if not is_whole:
                self.way = splitter.way
        except InputChanged:
            self._checkpointing.copy_inputs = True
            return False, None
        except Exception as error:
            if is_whole and not isinstance(error, Retry):
                raise
            if trimmed and may_be_from_trimming(error):
                raise CannotTrim(getattr(error, "cause", f"the model fails on shorter rows ({error})")) from error
            splitter.recover(error)
            if splitter.calls is not None and self.is_sized_for_accumulation:
                raise NeedsSplitCalls(splitter.way) from None
            return False, None
        if loss is None:
            return True, None
        if not math.isfinite(loss):
            raise self._not_finite(f"The loss is {loss}")
        if name := self.gradients.first_not_finite():
            if self.plan.precision == "fp16" and self.scale.lower():
                return False, None
            raise self._not_finite(f"The gradient of {name!r} is not finite")
        self.gradients.multiply(1 / scale)
        return True, loss

    def _whole(self, batch: Batch, start: Snapshot, scale: float, calls: SplitCalls | None = None) -> float | None:
        def visit(micro_batch: Batch) -> float | None:
            outcome = self._objective.run(micro_batch)
            if calls is not None:
                self.splitter.require_a_split_call()
            if outcome.count is not None and outcome.count == 0:
                return None
            loss = outcome.loss()
            # On an accelerator, reading the loss first would leave it idle until the backward pass is under way.
            if (loss.requires_grad and not loss.is_cpu) or not math.isnan(loss.item()):
                if not loss.requires_grad:
                    raise no_gradient_error()
                with nullcontext() if calls is None else calls.backwards():
                    (loss if scale == 1 else loss * scale).backward()
            return loss.item()

        value = self.mesh.run(batch, visit, backward=self.gradients.add)
        if value is not None and math.isnan(value):
            end = Snapshot.of(self.task, self.device)
            start.buffers.restore()  # but not its attributes, which are from before the Engine's wrappers
            start.random.restore()
            for outside in start.outside:
                outside.restore()
            empty = self.mesh.run(
                batch, lambda micro_batch: has_no_target(self._objective.watch(micro_batch, tolerant=True)[1])
            )
            end.restore()
            return None if empty else value
        self.gradients.finish()
        return value

    def _not_finite(self, what: str) -> NonFiniteError:
        return NonFiniteError(
            f"{what} at step {self.steps + 1}. The weights are those from before that step. Look for NaN in the "
            "batch or a division by zero in the loss; if the loss had been rising, lower the rate or set clip_norm."
        )
