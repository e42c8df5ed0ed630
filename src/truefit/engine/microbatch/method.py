"""What the ways of running a batch in micro-batches have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

from torch import Tensor

from truefit.batches.batch import Batch
from truefit.core.devices import on_host
from truefit.core.errors import Unsplittable
from truefit.core.state import Buffers, modules_of
from truefit.distributed.mesh import Retry, StageDone
from truefit.engine.gradients import Gradients
from truefit.engine.microbatch.masks import Noise
from truefit.engine.objective import Objective, Outcome
from truefit.engine.tracing.formula import Formula, Solution

Logs = dict[str, float]  # "loss" and what the step logs, or nothing if the batch has no target


class Observer:
    """Shown each forward pass of a validation."""

    def read(self, outcome: Outcome) -> Any:
        """On the rank that has computed the loss."""

    def add(self, reading: Any, formula: Formula | None) -> None:
        """On every rank, with what `read` has returned and the pass's formula, if it has one."""


class Method(ABC):
    """A way to run a batch in micro-batches. A `tolerant` one goes on where the model mixes rows.

    Attributes:
        noise: the whole batch's, while the micro-batches are given their parts of it.
    """

    name: str
    way = "gradient accumulation"
    noise: Noise | None = None

    def __init__(self, objective: Objective, *, tolerant: bool) -> None:
        self.objective, self.tolerant = objective, tolerant

    @abstractmethod
    def study(self, sample: Batch | None) -> None:
        """Learns what changes with the number of rows, from a few of them. None says that no two rows fit."""

    @abstractmethod
    def backward(self, batch: Batch, micro_batches: list[Batch], gradients: Gradients, scale: float) -> Logs:
        """Leaves `scale` × the whole batch's gradient."""

    @abstractmethod
    def forward(self, batch: Batch, micro_batches: list[Batch], observe: Observer) -> Solution:
        """The whole batch's loss, with no backward pass."""

    def forget(self) -> None:  # noqa: B027  most keep nothing
        """What it has studied."""

    def for_check(self) -> Self:
        """The method as the Engine's check should run it, on a few rows."""
        return self

    def traced(self, data: Any) -> Any:
        """Runs the code in which rows must stay apart, and returns its results."""
        outcome = self.objective.run_on(data)
        return outcome.total, outcome.count, outcome.registered, outcome.logs

    def tells_counts(self) -> bool:
        """Whether a count that is taken just now is replaced by that of the whole batch."""
        return False

    def turns(self, *, at_rest: bool = False) -> "Turns":
        return Turns(self.objective, self.noise, tolerant=self.tolerant, at_rest=at_rest)


class Turns:
    """Wraps the forward pass of each micro-batch: all start from the same buffers, and must leave the same ones.

    Comparing them makes the host wait for the device. If they are expected to be `at_rest`, only `finish` does that.
    """

    def __init__(self, objective: Objective, noise: Noise | None, *, tolerant: bool, at_rest: bool) -> None:
        self._noise, self._number = noise, 0
        self._at_rest, self._changes = at_rest, list[Tensor]()
        self._model = objective.task.model
        self._modules = [] if tolerant else modules_of(objective.task)
        self._before = Buffers(self._modules)
        self._after: Buffers | None = None
        self._row = 0

    @contextmanager
    def of(self, micro_batch: Batch) -> Iterator[None]:
        try:
            if self._after is not None:
                self._before.restore()
            try:
                with self._noise.of(self._number) if self._noise else nullcontext():
                    yield
            except StageDone:
                self._compare()
                raise
            self._compare()
        except Unsplittable as refusal:
            refusal.row = self._row
            raise
        finally:
            self._row, self._number = self._row + micro_batch.rows, self._number + 1

    def finish(self) -> bool:
        """After the last forward pass. True if none has changed a buffer. If one has, unexpectedly, all run again."""
        if any(on_host(self._changes)):
            raise Retry
        return self._after in (None, self._before)

    def _compare(self) -> None:
        if self._at_rest:
            self._changes += self._before.flags()
        elif self._after is None:
            self._after = Buffers(self._modules) if self._before.first_change() else self._before
        elif change := self._after.first_change():
            path = next((name for name, module in self._model.named_modules() if module is change[0]), "")
            raise Unsplittable(
                f"the buffer {f'{path}.{change[1]}'.lstrip('.')!r} is updated from the rows that pass through",
                "Put that module in eval mode to freeze it.",
            )
