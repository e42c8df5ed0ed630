"""Writing `journal.jsonl`: a run's starts, plans, checks and ends. docs/formats.md describes the format."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from truefit.core.errors import warn
from truefit.core.optimizers import name_of
from truefit.distributed.allocation import allocation
from truefit.planner.choice import Choice
from truefit.training.interrupts import Interrupted
from truefit.training.run import Callback, Run
from truefit.training.run_report.files import FORMAT, JOURNAL, last_logged
from truefit.training.task_engine import TaskEngine

_LONGEST_ERROR = 4000


class Journal(Callback):
    """Appends each event as it happens, so a kill loses none. It writes nothing without a run_dir or beyond rank 0."""

    def __init__(self, run: Run, engine: TaskEngine) -> None:
        self._run, self._engine = run, engine
        self._folder = run.run_dir if engine.mesh.rank == 0 else None
        self._splitter, self._checks = engine.runner.splitter, 0
        self._warned = False

    @contextmanager
    def recording(self, step: int, total: int | None, batch_size: int | None, budget: int | None) -> Iterator[None]:
        """Notes a start from `step`, and how it ends. Enter it while the folder is locked."""
        if self._folder is None:
            yield
            return
        parameters = list(self._run.model.parameters())
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        self._write(
            "start",
            step,
            total_steps=total,
            # The log is about to be cut back to the checkpoint, and then nothing says how far a killed start came.
            logged=last_logged(self._folder),
            model=type(self._run.model).__name__,
            parameters=sum(parameter.numel() for parameter in parameters),
            trained=sum(parameter.numel() for parameter in trained),
            weight_bytes=sum(parameter.numel() * parameter.element_size() for parameter in parameters),
            gradient_bytes=sum(parameter.numel() * parameter.element_size() for parameter in trained),
            optimizer=name_of(self._run.optimizer),
            batch_size=batch_size,
            budget=budget,
            device=self._engine.device.type,
            processes=self._engine.mesh.size,
            torch=torch.__version__,
        )
        try:
            yield
        except (Interrupted, KeyboardInterrupt, SystemExit):
            self._end(step, "interrupted")
            raise
        except BaseException as error:
            self._end(step, "failed", f"{type(error).__name__}: {error}"[:_LONGEST_ERROR])
            raise
        self._end(step, "stopped" if self._run.stopping else "finished")

    def note_plan(self, choice: Choice) -> None:
        """The plan that the next update is made under, at a start or in mid-run."""
        if self._folder is None:
            return
        plan = choice.plan
        stages = choice.allocation or (allocation(self._run.model, plan) if plan.layers_per_stage else None)
        details = replace(choice, allocation=stages, considered=tuple(choice.worth_showing())).to_dict()
        self._write("plan", self._engine.steps, **details, stage_bytes=stages and stages.totals)

    def on_update(self, run: Run) -> None:
        engine, splitter = self._engine, self._engine.runner.splitter
        before = self._checks if splitter is self._splitter else 0
        self._splitter, self._checks = splitter, splitter.checks
        if splitter.checks > before:
            self._write("check", run.steps, of="split", passed=True, detail=(splitter.calls or splitter.method).name)
        elif engine.runner.checked and splitter.method.tolerant:
            self._write("check", run.steps, of="split", passed=False, detail="exact=False lets the update differ")
        elif engine.runner.checked and splitter.unchecked:
            self._write("check", run.steps, of="split", passed=False, detail="two rows do not fit in memory together")
        if engine.runner.checked and engine.plan.recompute:
            self._write("check", run.steps, of="recomputation", passed=True, detail="")

    def _end(self, first_step: int, outcome: str, error: str | None = None) -> None:
        step, peak = max(first_step, self._run.steps), self._run.peak_memory or None
        with suppress(OSError):  # whatever has ended the run matters more
            self._append("end", step, {"outcome": outcome, "error": error, "peak_memory": peak})

    def _write(self, event: str, step: int, **details: Any) -> None:
        try:
            self._append(event, step, details)
        except OSError as error:
            if not self._warned:
                self._warned = True
                warn(f"Cannot write {error.filename or JOURNAL}: {error.strerror}. The run's report will have gaps.")

    def _append(self, event: str, step: int, details: dict[str, Any]) -> None:
        if self._folder is None:
            return
        line = json.dumps({"format": FORMAT, "event": event, "time": round(time.time(), 3), "step": step, **details})
        with (self._folder / JOURNAL).open("a+b") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - 1, 0))
            torn = file.read(1) not in (b"", b"\n")  # by a kill or a full disk
            file.write(b"\n" * torn + line.encode() + b"\n")
