"""What has happened in a run, put together from its folder."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truefit.checkpoint.lock import is_held
from truefit.core.errors import ConfigError
from truefit.training.run_report.files import JOURNAL, METRICS, Line, Logs, is_number, last_logged

Points = list[tuple[int, float]]
_FIGURES = ("loss", "lr", "seconds", "peak_memory", "epoch", "grad_norm")


@dataclass
class Start:
    """One call of `fit`.

    Attributes:
        about: its first event.
        outcome: what its last event says, or else "running", "killed" or, where locks cannot tell those apart, "open".
        reached: its last update, which a later start may have made again.
    """

    about: Line
    plans: list[Line] = field(default_factory=list)
    checks: list[Line] = field(default_factory=list)
    outcome: str = "killed"
    error: str | None = None
    reached: int = 0
    last_seen: float = 0
    peak: float | None = None

    @property
    def step(self) -> int:
        return self.about["step"]


@dataclass
class History:
    """`figures` has each column of metrics.jsonl, and `terms` each of the step's.

    `validations` has each metric, whose values need not be numbers.
    """

    name: str
    starts: list[Start]
    checkpoints: list[int]
    running: bool
    notes: list[str]
    steps: int = 0
    figures: dict[str, Points] = field(default_factory=lambda: {name: [] for name in _FIGURES})
    terms: dict[str, Points] = field(default_factory=lambda: defaultdict(list))
    validations: dict[str, list[tuple[int, Any]]] = field(default_factory=lambda: defaultdict(list))

    @property
    def plans(self) -> list[Line]:
        return [plan for start in self.starts for plan in start.plans]

    def segments(self) -> list[tuple[Start, int, int]]:
        """Which start made the logged updates after one step, up to another."""
        found, last = [], self.steps
        for start in reversed(self.starts):
            if start.plans and start.step < last:
                found.append((start, start.step, last))
                last = start.step
        return found[::-1]


def read_history(folder: Path) -> History:
    if not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder. Name the run_dir of a Trainer, or the --run-dir of a command.")
    if not any((folder / name).exists() for name in (METRICS, JOURNAL, "checkpoints", ".lock")):
        inside = sorted(path.parent for path in folder.glob(f"*/{METRICS}"))
        hint = f"Did you mean {inside[0]}?" if inside else "Name the run_dir of a run that has started."
        raise ConfigError(f"{folder} holds no run: it has no {METRICS}, {JOURNAL} or checkpoints. {hint}")
    # Asked first, so that a run which ends meanwhile has its end in the journal, and is not taken for killed.
    running = is_held(folder / ".lock")
    logs = Logs(folder)
    starts = _starts(logs, running)
    history = History(folder.resolve().name, starts, _saved(folder), bool(running), logs.notes)
    for row in logs.rows():
        history.steps = step = row["step"]
        for name, points in history.figures.items():
            if is_number(value := row.get(name)):
                points.append((step, value))
        if isinstance(terms := row.get("terms"), dict):
            for name, value in terms.items():
                if is_number(value):
                    history.terms[name].append((step, value))
        if isinstance(metrics := row.get("validation"), dict):
            for name, value in _flat(metrics):
                history.validations[name].append((step, value))
    for start, first, last in history.segments():
        peaks = [peak for step, peak in history.figures["peak_memory"] if first < step <= last]
        start.peak = max([start.peak or 0, *peaks]) or None
    return history


def _starts(logs: Logs, running: bool | None) -> list[Start]:
    starts: list[Start] = []
    for event in logs.events():
        if event["event"] == "start":
            if starts:
                _add_logged(starts[-1], event["logged"])
            starts.append(Start(event))
        elif not starts:
            continue
        start = starts[-1]
        start.reached, start.last_seen = max(start.reached, event["step"]), event["time"]
        if event["event"] == "plan":
            start.plans.append(event)
        elif event["event"] == "check":
            start.checks.append(event)
        elif event["event"] == "end":
            start.outcome, start.error, start.peak = event["outcome"], event["error"], event["peak_memory"]
    if starts and starts[-1].outcome == "killed":
        _add_logged(starts[-1], last_logged(logs.folder))
        running = running or is_held(logs.folder / ".lock")  # it may have begun since
        starts[-1].outcome = {True: "running", False: "killed", None: "open"}[running]
    return starts


def _add_logged(start: Start, logged: Line | None) -> None:
    """Until a start has its plan, metrics.jsonl is still that of an earlier one."""
    if logged and start.plans and start.outcome == "killed":
        start.reached, start.last_seen = max(start.reached, logged["step"]), max(start.last_seen, logged["time"])


def _saved(folder: Path) -> list[int]:
    numbers = (path.name.removeprefix("step-") for path in folder.glob("checkpoints/step-*"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def _flat(metrics: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in metrics.items():
        if isinstance(value, dict):
            yield from ((f"{name}/{inner}", each) for inner, each in value.items())
        else:
            yield name, value
