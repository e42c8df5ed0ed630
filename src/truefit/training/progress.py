"""What the user sees on stderr: a bar in a terminal, plain lines anywhere else."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from numbers import Real
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task
from rich.table import Column
from rich.text import Text

from truefit.core.arguments import counted, format_bytes
from truefit.training.run import Run, terms_of
from truefit.training.run_report.formatting import duration

_LINE_SECONDS = 10.0
_BAR_SECONDS = 0.1
_RATE_WINDOW = 50
_TERMS_BESIDE_THE_BAR = 3


class Display:
    def __init__(self, shown: bool, budget: int | None, rank: int = 0) -> None:
        self._shown, self._budget, self._speaks = shown and rank == 0, budget, rank == 0
        self._bar: Progress | None = None
        self._total: int | None = None
        self._recent: deque[tuple[float, int]] = deque(maxlen=_RATE_WINDOW)  # the time, and the samples until then
        self._started = self._due = time.monotonic()

    def start(self, run: Run, total: int | None) -> None:
        self._total = total
        self._recent.append((time.monotonic(), 0))
        if bar := self._new_bar():
            first = "Checking the split, and making" if run.plan.micro_batch else "Making"
            self._bar = bar
            bar.add_task(f"{first} the first update", total=total, completed=run.steps, is_phase=True)

    @contextmanager
    def phase(self, name: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
        """Meanwhile a terminal shows its name, its time and a bar. It yields what says how much of `total` is done."""
        if (bar := self._bar or self._new_bar()) is None:
            yield lambda _: None
            return
        task = bar.add_task(name, total=total, is_phase=True)
        try:
            yield lambda done: bar.update(task, completed=done)
        finally:
            bar.remove_task(task)
            if bar is not self._bar:
                bar.stop()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def say(self, text: str, *, always: bool = False) -> None:
        if self._shown or (always and self._speaks):
            with suppress(OSError):  # a closed pipe is no reason to lose a run
                print(text, file=sys.stderr, flush=True)

    def update(self, run: Run, samples: int) -> None:
        now = time.monotonic()
        self._recent.append((now, self._recent[-1][1] + samples))
        if not self._shown or (now < self._due and run.steps != self._total):
            return
        self._due = now + (_BAR_SECONDS if self._bar else _LINE_SECONDS)
        if self._bar is None:
            self.say(f"step {self._status(run)}")
        else:
            self._bar.update(self._bar.task_ids[0], completed=run.steps, description=self._status(run), is_phase=False)

    def validated(self, run: Run) -> None:
        self.say(f"step {run.steps}  validation  {format_metrics(run.metrics)}")

    def finished(self, run: Run, earlier_peak: int = 0) -> None:
        """`earlier_peak` is the process's from before this start, as when the model was loaded."""
        self.close()
        seconds = time.monotonic() - self._started
        memory = self._memory(run)
        if earlier_peak > run.peak_memory:
            memory = f"{format_bytes(earlier_peak)} before training began, and {memory} since"
        self.say(f"Done: {counted(run.steps, 'update')}, {_clock(seconds)}, peak memory {memory}.")

    def _new_bar(self) -> Progress | None:
        if not (self._shown and sys.stderr.isatty()):
            return None
        columns, console = (BarColumn(bar_width=None), _Description(Column(no_wrap=True))), Console(stderr=True)
        # What the user prints stays on stdout, even if that is a file.
        bar = Progress(*columns, console=console, transient=True, expand=True, redirect_stdout=sys.stdout.isatty())
        bar.start()
        return bar

    def _status(self, run: Run) -> str:
        (then, before), (now, samples) = self._recent[0], self._recent[-1]
        seconds = max(now - then, 1e-9)
        rate = (samples - before) / seconds
        terms = list(terms_of(run).items())[: _TERMS_BESIDE_THE_BAR if self._bar else None]
        parts = [
            f"{run.steps}/{self._total}" if self._total else str(run.steps),
            f"loss {run.losses[-1]:.4g}",
            *(f"{name} {value:.4g}" for name, value in terms),
            f"grad norm {run.logs['grad_norm']:.3g}",
            f"{duration(run.logs['seconds'])}/update",
            f"{rate:,.{0 if rate >= 100 else 1}f} samples/s",
            f"memory {self._memory(run)}",
        ]
        if self._total:
            parts.append(f"{_clock(max(self._total - run.steps, 0) * seconds / (len(self._recent) - 1))} left")
        return "  ".join(parts)

    def _memory(self, run: Run) -> str:
        return format_bytes(run.peak_memory) + (f" of {format_bytes(self._budget)}" if self._budget else "")


class _Description(ProgressColumn):
    def render(self, task: Task) -> Text:
        clock = f"  {_clock(task.elapsed or 0)}" if task.fields["is_phase"] else ""
        return Text(task.description + clock)


def phase(name: str, total: int | None = None) -> AbstractContextManager[Callable[[int], None]]:
    """One that is no part of a run."""
    return Display(True, None).phase(name, total)


def format_metrics(metrics: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{name} {value:.4g}" if isinstance(value, Real) else f"{name} {value}" for name, value in metrics.items()
    )


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
