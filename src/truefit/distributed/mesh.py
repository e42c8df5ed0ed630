"""What the Engine asks of the processes that share an update, and the answers of a single one."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeVar

from torch import Tensor

from truefit.batches.batch import Batch
from truefit.batches.padding import Padding
from truefit.core.plan import Plan

T = TypeVar("T")
Backward = Callable[[Sequence[Tensor], Sequence[Tensor]], None]


class Retry(Exception):
    """Something has been adjusted on every rank, and what was under way is to be repeated."""


class StageDone(BaseException):
    """Leaves the model's code where a stage ends. It is no Exception, so that the user's code does not catch it."""


class Marks(Protocol):
    """What is known of a tensor's rows, which must follow it to another stage."""

    def describe(self, tensor: Tensor) -> Any: ...

    def adopt(self, tensor: Tensor, description: Any) -> None: ...


class Mesh:
    """One process. In a `DistributedMesh` of several, every rank makes the same calls and gets the same results.

    Attributes:
        joins_statistics: whether BatchNorm sees the whole batch although it is in micro-batches, one on each replica.
    """

    rank, replica, size = 0, 0, 1
    joins_statistics = False

    def installed(self) -> AbstractContextManager[None]:
        """Passes run inside this, and activation checkpointing is applied inside it too."""
        return nullcontext()

    def split(self, batch: Batch, plan: Plan) -> list[Batch]:
        """The batch in the plan's micro-batches, none of which spans two replicas."""
        return batch.micro_batches(plan)

    def split_trimmed(self, batch: Batch, padding: Padding, rows: int) -> list[Batch]:
        """A whole batch in micro-batches without their padding, none larger than so many padded rows."""
        return padding.micro_batches(batch, rows)

    def whole(self, batch: Batch, *, compare: bool = False) -> Batch:
        """With the rows that other replicas have loaded. `compare` makes sure that the ranks have the same batch."""
        return batch

    def run_each(
        self,
        micro_batches: list[Batch],
        visit: Callable[[Batch], T],
        collect: Callable[[T], Any] = lambda _: None,
        *,
        backward: Backward | None = None,
        tolerant: bool = False,
    ) -> None:
        """Visits each micro-batch on its replica, and gives the results to `collect` in order, on every rank.

        `visit` runs the model once. Only the last stage gets past that. If it then goes backwards, the earlier
        stages follow with `backward`, and the gradients are of no use until `combine`. Unless `tolerant`, all
        replicas must leave the same buffers.
        """
        for micro_batch in micro_batches:
            collect(visit(micro_batch))

    def run(self, batch: Batch, visit: Callable[[Batch], T], *, backward: Backward | None = None) -> T:
        """`run_each` for one micro-batch."""
        return visit(batch)

    def pool(self, value: T) -> list[T]:
        """In each replica's first visit of a `run_each` with `backward`: the values of all that get this far."""
        return [value]

    def lead(self, work: Callable[[], T], *, changing: str | None = None) -> T:
        """Does the work once, where the first replica computes its loss. If it may change the Task, name it."""
        return work()

    def gather(self, value: T) -> list[T]:
        return [value]

    def each(self, work: Callable[[], object]) -> None:
        """Every rank does the work. If any fails, all raise its error."""
        work()

    def watched_by(self, marks: Marks) -> AbstractContextManager[None]:
        return nullcontext()

    def before_backward(self, nodes: Callable[[], Iterable[Any]]) -> None:
        """A backward pass is about to go through these nodes. `combine` may begin its work in the last."""

    def note_hooks(self) -> None:
        """The step has put a hook on a tensor, which may look at any `.grad` in the backward pass."""

    def note_idle(self, parameters: Iterable[Tensor]) -> None:
        """They served only rows with no target. So did whatever an earlier stage made them from."""

    def combine(self, parameters: Iterable[Tensor]) -> None:
        """Adds up each gradient, on the ranks that update its parameter."""

    def counts(self, parameter: Tensor) -> bool:
        """True on exactly one rank."""
        return True

    def can_repeat_after(self, error: Exception) -> bool:
        """Whether every rank has this error."""
        return True


ONE_PROCESS = Mesh()
