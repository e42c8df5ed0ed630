"""`verify`: the Reference and the Engine, from the same state, side by side."""

import itertools
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truefit.batches.batch import Batch
from truefit.core import rounding, tf32
from truefit.core.absent import Offloaded
from truefit.core.arguments import counted, folder_path, format_bytes, parse_memory, whole_number
from truefit.core.copy_on_write import weights_guarded
from truefit.core.devices import resolve_device
from truefit.core.errors import BudgetError, NonFiniteError, PlanError
from truefit.core.placement import Follow
from truefit.core.plan import Plan, as_plan
from truefit.core.state import Snapshot, identical, modules_of, untouched
from truefit.data.source import Source
from truefit.distributed.distributed_mesh import DistributedMesh
from truefit.distributed.launch import TIMEOUT, on_ranks
from truefit.distributed.rank_context import is_in_group, world_of_group
from truefit.engine.cudnn_dropout import cudnn_dropouts
from truefit.engine.offloading import Offloading, all_weights, weights_lent
from truefit.engine.quiet import Quiet
from truefit.engine.ready_batches import ready_batches_explained
from truefit.memory import gauge, heap
from truefit.memory.disk_copy import DiskCopy
from truefit.offload.storage import Tier
from truefit.parity import comparing
from truefit.parity.guarding import guarded
from truefit.parity.recording import Replay, record
from truefit.parity.reference import Reference
from truefit.parity.report import Comparison, Report
from truefit.planner.batch_shape import BatchShape
from truefit.planner.forecast import Forecast, is_surely_small
from truefit.task import Task, as_task, attached, spare_optimizer, spare_scheduler
from truefit.training.task_engine import TaskEngine

_MOST_SKIPPED = 100


def verify(
    task: Task | nn.Module,
    plan: Plan,
    *,
    steps: int = 3,
    memory: float | str | None = None,
    device: str | torch.device = "auto",
    offload_dir: str | PathLike[str] | None = None,
) -> Report:
    """Compares the first updates under a plan with those of a plain loop, and leaves no trace.

    At each step it compares loss, gradients and buffers, then updates both sides from the same gradient and compares
    the weights. If a plain batch does not fit in `memory` (default: what is free), it uses as many rows as do.
    """
    task, device, report = as_task(task), resolve_device(device), Report(as_plan(plan))
    steps, budget = whole_number("steps", steps), gauge.budget(parse_memory(memory), device)
    source = Source(task)
    tier = Tier(device, None if offload_dir is None else folder_path("offload_dir", offload_dir))
    with (
        ready_batches_explained(task, device),
        weights_lent(task, tier, budget, plan),
        untouched(task, device) as follow,
        attached(task),
        ExitStack() as stack,
    ):
        if memory is not None:
            stack.enter_context(heap.capped(device, budget))
        try:
            sides = _SideBySide(task, report, device, max(source.length() or 0, steps + 1), follow, tier)
            offloaded = [weight for weight in all_weights(task) if isinstance(weight, Offloaded)]
            stack.callback(sides.engine.runner.offloading.move_out, offloaded)
            stack.callback(sides.put_weights_back, first := DiskCopy(sides.trained))
            batches = (
                sides.cut_to_fit(batch, budget) if memory or not is_surely_small(task.model, batch, budget) else batch
                for batch in itertools.islice(endless_batches(source), steps + _MOST_SKIPPED)
            )
            if plan.processes > 1:
                return sides.against_ranks(list(itertools.islice(batches, steps)), first)
            sides.go(batches, steps)
        except (PlanError, NonFiniteError) as error:
            report.failure = str(error)
    return report


class _SideBySide:
    """Both sides take turns on the user's own model, which the Task's functions may close over.

    What the side that waits would hold in memory is on a DiskCopy, so verifying needs no more room than a plain loop.
    """

    def __init__(
        self, task: Task, report: Report, device: torch.device, total_steps: int, follow: Follow, tier: Tier
    ) -> None:
        self._task, self._report, self._device = task, report, device
        optimizers, self._total_steps = [follow(spare_optimizer(task)) for _ in range(2)], total_steps
        self._plan = report.plan  # as far as it can be run here
        if report.plan.processes > 1:
            self._plan = replace(report.plan, layers_per_stage=None, replicas=1, shard=False)
        self.engine = TaskEngine(task, self._plan, device, optimizers[0], tier=tier)
        self._replay: Replay | None = None
        self._silenced = False
        self.engine.schedule.scheduler, scheduler = (
            spare_scheduler(task, optimizer, total_steps) for optimizer in optimizers
        )
        self._reference = Reference(task, report.plan.precision, device, optimizers[1], scheduler)
        self._parked = _Parked(optimizers[1])
        self._plain_offload: tuple[str, ...] = ()  # what the Reference must offload too, for want of room
        self._plain_offloading = Offloading(task, self.engine.gradients.parameters.values(), optimizers[1], tier)
        self.trained = {name: p for name, p in self.engine.gradients.parameters.items() if p.requires_grad}
        self.forecast: Forecast | None = None

    def go(self, batches: Iterable[Batch], steps: int) -> Report:
        for batch in batches:
            with heap.set_to(self._device, "lean" if self.forecast else self._plan.heap):
                self.step(batch)
            if self.engine.steps == steps or not all(comparison.ok for comparison in self._report.comparisons):
                break
        return self._report

    def against_ranks(self, batches: list[Batch], first_weights: DiskCopy) -> Report:
        """The ranks make all their updates first, and the Reference then follows from the weights that they had."""
        task, total_steps, device = self._task, self._total_steps, self._device
        plan = replace(self._report.plan, micro_batch=self.engine.plan.micro_batch)

        def build(mesh: DistributedMesh) -> TaskEngine:
            engine = TaskEngine(task, plan, mesh.world.device, spare_optimizer(task), mesh=mesh)
            engine.schedule.scheduler = spare_scheduler(task, engine.optimizer, total_steps)
            return engine

        with tempfile.TemporaryDirectory(prefix="truefit-") as name:
            folder = Path(name)
            with self._afterwards_as_now():
                updates = on_ranks(
                    task, plan.processes, device, lambda context: record(task, plan, context, batches, folder, build)
                )
            self.put_weights_back(first_weights)
            self._replay = Replay(self.engine, updates)
            if not is_in_group():
                return self.go(batches, len(batches))
            with world_of_group(device, TIMEOUT) as world:
                return world.once(lambda: self.go(batches, len(batches)))

    def put_weights_back(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.trained.items():
            parameter.data.copy_(weights[name])

    def cut_to_fit(self, batch: Batch, budget: int) -> Batch:
        forecast = self.forecast = self.forecast or Forecast(self.engine.runner, budget)
        if not forecast.covers(batch, validation=False):
            forecast.add(BatchShape(batch))
        forecast.take_stock(sum(batch.sizes))
        plan = replace(self._plan, heap="lean")
        plain = Plan(precision=plan.precision, heap="lean")
        least = min(batch.rows, 2 if plan.micro_batch or plan.limits_graphs else 1)
        if any(batch_shape.uncuttable for batch_shape in forecast.batch_shapes):
            least = batch.rows
        if plan.offload and (
            self._plain_offload or forecast.floor(()) > budget or not forecast.fits(plain, rows=least)
        ):
            plain = replace(plain, offload=(*plan.offload, "activations"))
            self._plain_offload = plain.offload
            self._report.note("A plain loop does not fit, so it was offloaded too. Give it more memory to test that.")
            forecast.settle(plain.offload)
        for rows in _fewer(batch.rows, least):
            split = batch.is_split_by(plan)
            size = min(plan.micro_batch or rows, (rows + 1) // 2) if split and rows < batch.rows else plan.micro_batch
            if forecast.fits(plain, rows=rows) and forecast.fits(replace(plan, micro_batch=size), rows=rows):
                break
        else:
            footprint = forecast.footprint(plain, rows=least)
            raise BudgetError(
                f"verify needs room for a plain loop on {counted(least, 'row')}, and has {format_bytes(budget)}. "
                f"Give it more memory.{f' That takes:{chr(10)}{footprint}' if footprint else ''}"
            )
        if size != self.engine.plan.micro_batch:
            self.engine.runner.use(replace(self._plan, micro_batch=size))
        if rows == batch.rows:
            return batch
        micro_batches = f", in micro-batches of {size}" if split else ""
        self._report.note(
            f"A plain batch does not fit, so {rows} of its {batch.rows} rows were compared{micro_batches}."
        )
        return batch.take(range(rows))

    def step(self, batch: Batch, *, low: bool = False) -> None:
        """With the real draws, unless the plan is seen to make others."""
        engine = self.engine
        self._place_weights(engine.plan.offload)
        start = Snapshot.of(self._task, self._device, weights="weights" not in engine.plan.offload)
        split = batch.is_split_by(engine.plan)
        other_masks = engine.plan.channels_last or bool(cudnn_dropouts(self._task.model, self._device))
        other_masks |= self._silenced
        compiled = engine.plan.compile and not split  # no mode reaches its kernels
        quiet = Quiet(silence=self._replay is not None or other_masks, full_precision=not compiled)
        quiet.low = low

        def plain(epsilon: float = 0, factor: float = 1) -> float:
            start.restore()
            jitter = rounding.jittered(self._task.model, epsilon) if epsilon else nullcontext()
            with (
                self._plain_offloading.training_pass(self._plain_offload),
                weights_guarded(self._task.model),
                quiet,
                jitter,
            ):
                return self._reference.backward(batch, factor)

        # The Engine goes first: it names what is wrong with a Task, where a plain loop would just fail.
        with nullcontext() if self._replay else guarded(engine.runner, batch, quiet, self._report):
            (self._replay or engine).backward(batch)
        loss = (self._replay or engine).logs.get("loss")
        if split and not (quiet.silence or engine.runner.splitter.draws_alike):
            self._silenced = True
            start.restore()
            self.step(batch, low=low)
            return
        found, buffers = DiskCopy(engine.gradients.named()), DiskCopy(self._buffers())
        engine.gradients.clear()
        self._place_weights(self._plain_offload)
        quiet.dtypes.clear()  # what is tested has no say in its tolerance
        expected_loss = plain()
        coarse = compiled and tf32.may_run(self._device, modules_of(self._task))
        epsilon = rounding.coarsest_epsilon(quiet.dtypes, tf32=coarse)
        if quiet.silenced:
            self._report.note("Dropout and other draws inside the model were off, since this plan draws other masks.")
        if loss is None and not math.isfinite(expected_loss):
            start.buffers.restore()
            if quiet.silenced and not low and not self._replay:  # the step may draw its targets
                self.step(batch, low=True)
            else:
                self._report.note("A batch with no target was skipped.")
            return

        allowed = rounding.tolerance(epsilon)
        errors = comparing.gradient_errors(engine.gradients.named(), found)
        expected, expected_buffers = DiskCopy(engine.gradients.named()), self._buffers()
        self._record("loss", {"": comparing.loss_error(expected_loss, loss)}, allowed)
        buffer_errors = {
            name: comparing.buffer_error(expected_buffers.get(name), buffers.get(name))
            for name in (*expected_buffers, *buffers)
        }
        noise: dict[str, float] = {}
        if engine.plan.exact and max(errors.values(), default=0) > allowed:
            with self._afterwards_as_now():
                for sign, factor in rounding.NUDGES:
                    if all(error <= allowed + 2 * noise.get(name, 0) for name, error in errors.items()):
                        break
                    plain(sign * epsilon, factor)
                    for name, error in comparing.gradient_errors(expected, engine.gradients.named()).items():
                        noise[name] = max(noise.get(name, 0), error if math.isfinite(error) else 0)
            self._report.note("Tolerances include how far rounding alone moves the gradients of a plain loop.")
        self._record("gradient", errors, allowed, noise)
        self._record("buffer", buffer_errors, allowed)
        self._record("weight", self._update_both(found if self._replay else expected), allowed)

    def _update_both(self, gradients: DiskCopy) -> dict[str, float]:
        """From one gradient, since Adam turns the rounding in a gradient that is zero into a full step."""
        before = DiskCopy(self.trained)
        waiting = _Parked(self.engine.optimizer)
        self._parked.bring_back()
        now = Snapshot(modules_of(self._task), self._device, attributes=True)
        self._set_gradients(gradients)
        with self._plain_offloading.optimizer_step(self._plain_offload) if self._plain_offload else nullcontext():
            self._reference.update()
        now.restore()
        self._parked = _Parked(self._reference.optimizer)
        waiting.bring_back()
        expected = DiskCopy(self.trained)
        self.put_weights_back(before)
        self._place_weights(self.engine.plan.offload)
        self._set_gradients(gradients)
        (self._replay or self.engine).apply()
        self.engine.gradients.clear()
        self._report.moved = self._report.moved or not all(identical(before[n], p) for n, p in self.trained.items())
        return {
            name: comparing.weight_error(before[name], expected[name], p, rounded=self._plan.fused)
            for name, p in self.trained.items()
        }

    def _place_weights(self, kinds: tuple[str, ...]) -> None:
        self.engine.runner.offloading.settle_weights(kinds)

    @contextmanager
    def _afterwards_as_now(self) -> Iterator[None]:
        now = Snapshot.of(self._task, self._device)
        yield
        now.restore()

    def _set_gradients(self, gradients: DiskCopy) -> None:
        self.engine.gradients.clear()
        for name, parameter in self.engine.gradients.parameters.items():
            parameter.grad = gradients.get(name)

    def _buffers(self) -> dict[str, Tensor]:
        return dict(self._task.model.named_buffers())

    def _record(self, kind: str, errors: dict[str, float], allowed: float, noise: Any = None) -> None:
        step = self.engine.steps + (kind != "weight")
        for name, error in errors.items():
            tolerance = allowed + 2 * (noise or {}).get(name, 0)
            self._report.comparisons.append(Comparison(step, kind, name, error, tolerance))


class _Parked:
    """Takes an optimizer's state out of memory."""

    def __init__(self, optimizer: Optimizer) -> None:
        states = optimizer.state.values()
        self._places = [(state, key) for state in states for key, value in state.items() if isinstance(value, Tensor)]
        self._on_disk = DiskCopy({str(number): state[key] for number, (state, key) in enumerate(self._places)})
        for state, key in self._places:
            state[key] = None

    def bring_back(self) -> None:
        for number, (state, key) in enumerate(self._places):
            state[key] = self._on_disk[str(number)]


def endless_batches(source: Source) -> Iterator[Batch]:
    for epoch in itertools.count():
        empty = True
        for batch in source.peek(epoch):
            empty = False
            yield batch
        if empty:
            raise source.no_batch_error(epoch)


def _fewer(most: int, least: int) -> Iterator[int]:
    while most >= least:
        yield most
        most -= 1 + most // 32
