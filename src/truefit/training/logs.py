"""A run's figures, in `metrics.jsonl` and for TensorBoard."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

from truefit.core import tree
from truefit.core.errors import CheckpointError, ConfigError
from truefit.training.run import Callback, Run, terms_of


class MetricsLog(Callback):
    """One line for each step. A validation goes into the line of its step."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._last: dict[str, Any] = {}
        self._last_at = 0  # where its line starts

    def on_start(self, run: Run) -> None:
        """Drops the lines past the checkpoint, and fills in any before it that a crash has lost."""
        with self._opened() as file:
            file.seek(0)
            kept = end = 0
            while kept < run.steps and (row := _row_of_step(file.readline(), kept + 1)):
                kept, self._last, self._last_at, end = kept + 1, row, end, file.tell()
            file.truncate(end)
            for step in range(kept + 1, run.steps + 1):
                self._append(file, {"step": step, "loss": run.losses[step - 1]})

    def on_update(self, run: Run) -> None:
        row: dict[str, Any] = {"step": run.steps, "epoch": run.epoch + 1, "loss": run.losses[-1], "lr": run.lr}
        row |= {"seconds": round(run.logs["seconds"], 6), "peak_memory": run.peak_memory}
        row["grad_norm"] = _as_json(run.logs["grad_norm"])
        if terms := terms_of(run):  # apart, since their names are the user's
            row["terms"] = {name: _as_json(value) for name, value in terms.items()}
        with self._opened() as file:
            self._append(file, row)

    def on_validation_end(self, run: Run) -> None:
        if self._last:
            with self._opened() as file:
                file.truncate(self._last_at)
                self._append(file, self._last | {"validation": tree.map_leaves(_as_json, run.metrics)})

    def _append(self, file: BinaryIO, row: dict[str, Any]) -> None:
        self._last, self._last_at = row, file.seek(0, 2)
        file.write(json.dumps(row).encode() + b"\n")

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            with self._path.open("a+b") as file:
                yield file
        except OSError as error:
            raise CheckpointError(
                f"Cannot write {self._path}: {error.strerror}. The checkpoints are untouched. Free some space on the "
                "disk or make it writable, and run again to resume."
            ) from error


class TensorBoard(Callback):
    """Writes loss, rate, memory, `run.logs` and validation to `folder`, by default `run_dir/tensorboard`."""

    def __init__(self, folder: str | PathLike[str] | None = None) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise ConfigError('TensorBoard is not installed. Run: pip install "truefit[tensorboard]"') from None
        self._open, self._folder = SummaryWriter, folder
        self._writer: Any = None

    def on_start(self, run: Run) -> None:
        folder = self._folder or (run.run_dir and run.run_dir / "tensorboard")
        if folder is None:
            raise ConfigError("TensorBoard has nowhere to write. Give it a folder, or give the Trainer a run_dir.")
        # purge_step hides what an earlier start wrote after its last checkpoint.
        self._writer = self._open(str(folder), purge_step=run.steps + 1, flush_secs=5)

    def on_update(self, run: Run) -> None:
        own = {"loss": run.losses[-1], "lr": run.lr, "peak_memory": run.peak_memory}
        logs = {f"terms/{name}" if name in own else name: value for name, value in run.logs.items()}
        self._write(run, "train", own | logs)

    def on_validation_end(self, run: Run) -> None:
        self._write(run, "validation", run.metrics)

    def state_dict(self) -> dict[str, Any]:
        # No step before a checkpoint is made again, so its figures must be on disk by then.
        self._writer.flush()
        return {}

    def close(self) -> None:
        """Ends the writer's thread. The loop calls it however the run ends."""
        if self._writer is not None:
            self._writer.close()

    def _write(self, run: Run, group: str, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if isinstance(value, Real):
                self._writer.add_scalar(f"{group}/{name}", value, run.steps)


def _row_of_step(line: bytes, step: int) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if line.endswith(b"\n") and isinstance(row, dict) and row.get("step") == step else None


def _as_json(value: Any) -> Any:
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else None
    return value if value is None else str(value)
