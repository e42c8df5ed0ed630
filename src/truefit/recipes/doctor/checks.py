"""The checks. Each trains a job through truefit and in a plain loop, and returns what it saw."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from truefit.core.absent import Offloaded
from truefit.core.arguments import format_bytes
from truefit.core.devices import PRECISIONS, autocast
from truefit.core.plan import OFFLOADABLE, Plan, describe
from truefit.memory import gauge, heap
from truefit.offload.optimizer import state_of
from truefit.recipes.doctor.job import Job, Trained
from truefit.task import Task
from truefit.training.run import Callback, Run
from truefit.training.trainer import Trainer

_TOLERANCES = {None: 1e-4, "fp16": 1e-2, "bf16": 5e-2}
_FLOAT32_ROUNDING = 1e-5
_ROOM, _ROOM_FOR_THE_PLAIN_LOOP = 180_000_000, 1_000_000_000


class Failed(Exception):
    """truefit has not done what the plain loop does, or not in the way that was asked for."""


class Skipped(Exception):
    """This machine cannot make the check."""


class _Offloaded(Callback):
    both = False

    def on_update(self, run: Run) -> None:
        groups = run.model.parameters(), state_of(run.optimizer)
        self.both = all(any(isinstance(tensor, Offloaded) for tensor in group) for group in groups)


def splitting(device: torch.device) -> str:
    seen = []
    for job, way in ((Job(), "gradient accumulation"), (Job(in_batch=True), "split calls")):
        run = _fit(job, device, Plan(micro_batch=5))
        if not run.way.startswith(way):
            raise Failed(f"expected {way}, and got {run.way or 'whole batches'}")
        seen.append(f"{way}: {_compare(job, run, job.plain(device))}")
    return "; ".join(seen)


def checkpointing(device: torch.device) -> str:
    job = Job(dropout=0.1)
    return f"with dropout: {_compare(job, _fit(job, device, Plan(recompute=True)), job.plain(device))}"


def offloading(device: torch.device) -> str:
    job, seen = Job(), _Offloaded()
    with tempfile.TemporaryDirectory(prefix="truefit-", ignore_cleanup_errors=True) as folder:
        run = _fit(job, device, Plan(micro_batch=16, offload=OFFLOADABLE), offload_dir=folder, callbacks=[seen])
    if not seen.both:
        raise Failed("the weights or the optimizer's state stayed in memory")
    return f"{', '.join(OFFLOADABLE)}: {_compare(job, run, job.plain(device))}"


def mixed_precision(precision: str, device: torch.device) -> str:
    ones = torch.ones(8, 8, device=device)
    try:
        with autocast(device, precision):
            supported = F.linear(ones, ones).dtype == PRECISIONS[precision]
    except (RuntimeError, TypeError):
        supported = False
    if not supported:
        raise Skipped(f"torch has no {precision} on this device")
    job = Job()
    run, plain = _fit(job, device, Plan(micro_batch=8, precision=precision)), job.plain(device)
    if job.error(Trained.of(run.model, run.losses), plain) < _FLOAT32_ROUNDING:
        raise Failed("it ran in float32")
    return f"against float32: {_compare(job, run, plain, precision)}"


def budget(device: torch.device) -> str:
    # Deep and narrow, since one large tensor would take a whole GiB on MPS.
    job = Job(steps=2, blocks=24, length=128)
    _fit(Job(steps=1), device, memory=gauge.capacity(device) // 2)  # loads what a first run loads
    heap.release(device, collect=True)
    if gauge.free(device) < _ROOM_FOR_THE_PLAIN_LOOP:
        raise Skipped(f"the plain loop needs {format_bytes(_ROOM_FOR_THE_PLAIN_LOOP)} free")
    limit = gauge.used(device) + _ROOM
    with gauge.PeakMeter(device) as ours:
        run = _fit(job, device, memory=limit)
    with gauge.PeakMeter(device) as theirs:
        plain = job.plain(device)
    seen = f"peak {format_bytes(ours.peak)} of {format_bytes(limit)}, plain loop {format_bytes(theirs.peak)}"
    if not ours.peak <= limit < theirs.peak:
        raise Failed(f"{seen}, with {describe(run.plan)}")
    return f"{seen}: {_compare(job, run, plain)}"


def out_of_memory(device: torch.device) -> str:
    job = Job()
    run = _fit(replace(job, most_rows=10), device, Plan())
    if run.plan.micro_batch is None:
        raise Failed("the device granted more memory than it has")
    return f"went on with {describe(run.plan)}: {_compare(job, run, job.plain(device))}"


def resuming(device: torch.device) -> str:
    job = Job(steps=6, dropout=0.1)
    with tempfile.TemporaryDirectory(prefix="truefit-", ignore_cleanup_errors=True) as run_dir:
        _fit(replace(job, steps=3), device, run_dir=run_dir)
        run = _fit(job, device, task=job.task(seed=1), run_dir=run_dir)  # only the checkpoint has the right weights
    return f"stopped after 3 of 6 updates: {_compare(job, run, job.plain(device))}"


CHECKS: dict[str, Callable[[torch.device], str]] = {
    "splitting": splitting,
    "checkpointing": checkpointing,
    "offloading": offloading,
    "bf16": partial(mixed_precision, "bf16"),
    "fp16": partial(mixed_precision, "fp16"),
    "budget": budget,
    "out of memory": out_of_memory,
    "resuming": resuming,
}


def _fit(job: Job, device: torch.device, plan: Plan | None = None, *, task: Task | None = None, **options: Any) -> Run:
    return Trainer(max_steps=job.steps, device=device, progress=False, **options).fit(task or job.task(), plan)


def _compare(job: Job, run: Run, plain: Trained, precision: str | None = None) -> str:
    error, tolerance = job.error(Trained.of(run.model, run.losses), plain), _TOLERANCES[precision]
    if not error <= tolerance:
        raise Failed(f"{describe(run.plan)}: off the plain loop by {error:.1e}, where {tolerance:.0e} is allowed")
    return f"error {error:.0e}"
