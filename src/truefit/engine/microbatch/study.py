"""Running code on a few rows under the Tracker, and on many rows with no gradient. Neither leaves a trace."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from truefit.core.errors import TruefitError
from truefit.core.failures import is_out_of_memory
from truefit.core.randomness import RandomState
from truefit.core.torch_private import view_base
from truefit.distributed.mesh import ONE_PROCESS, Mesh, Retry
from truefit.engine.microbatch.marks import Mark
from truefit.engine.microbatch.tracker import Tracker
from truefit.memory import gauge, heap
from truefit.memory.costs import bytes_of
from truefit.memory.ledger import Ledger

_MODEST = 200_000_000  # bytes that a check may take where no budget says how many
HOST_DRAWS = "it draws from NumPy's or Python's generator, which cannot be followed row by row"
_MASKS_SHARE = 0.04


class Prepared(NamedTuple):
    """Code that is ready to run. `rows` are its inputs that have rows, each with their dimension.

    `listed` are those that belong to one row, each with its number.
    """

    rows: list[tuple[Tensor, int]]
    run: Callable[[], list[Tensor]]
    listed: Sequence[tuple[Tensor, int]] = ()


class Subject(NamedTuple):
    """`visit` hands the code for so many rows to a function, and afterwards puts back what it has changed."""

    visit: Callable[[int, Callable[[Prepared], None]], None]
    mesh: Mesh = ONE_PROCESS


@dataclass(frozen=True)
class Room:
    """The memory that checks and masks may take. `budget` is None if none was stated.

    A loss in chunks `needs_grad_mode` to save its memory.
    """

    device: torch.device
    budget: int | None = None
    needs_grad_mode: bool = False
    unforeseen: float = 0  # the bytes that a row has been seen to take outside its tensors

    def for_masks(self) -> float:
        return _MASKS_SHARE * (self.budget or gauge.capacity(self.device))

    def for_check(self, micro_batch: float) -> float:
        """`micro_batch` is the bytes that training is known to take."""
        if self.budget is None:
            return min(max(micro_batch, _MODEST), gauge.free(self.device) / 2)
        heap.release(self.device)
        return (self.budget - gauge.used(self.device)) / 2


@dataclass
class Study:
    """What the Tracker has seen. For each result it has the mark, the shape, and the shape on a row less."""

    tracker: Tracker
    results: list[tuple[Mark, torch.Size, torch.Size]]
    needs_graph: bool
    peak_of_a_row: float
    saved_by_a_row: float

    def rows_that_fit(self, room: Room, micro_batch: int) -> int:
        """In a pass under `forward_only`."""
        return int(room.for_check(self.saved_by_a_row * micro_batch) / max(self.peak_of_a_row + room.unforeseen, 1))

    def forward_only(self, room: Room) -> AbstractContextManager[Any]:
        if self.needs_graph:
            return nullcontext()
        shows_more = self.tracker.has_hooks or self.tracker.steers_gradients
        return _nothing_saved([]) if room.needs_grad_mode or shows_more else torch.no_grad()


def study(subject: Subject, rows: int, **options: Any) -> Study:
    """The options are the Tracker's."""
    try:
        return _study(subject, rows, options, needs_graph=False)
    except Exception as error:  # the code may take a gradient itself
        if is_out_of_memory(error) or isinstance(error, TruefitError | Retry):
            raise
    return _study(subject, rows, options, needs_graph=True)


def _study(subject: Subject, rows: int, options: dict[str, Any], *, needs_graph: bool) -> Study:
    saved, shapes, found = list[int](), list[torch.Size](), list[tuple[Mark, torch.Size, torch.Size]]()
    fewer, ledger = Tracker(rows - 1), Ledger()
    tracker = Tracker(rows, fewer, **options)

    def on_fewer(prepared: Prepared) -> None:
        with nullcontext() if needs_graph else _nothing_saved(saved), ledger, fewer.active():
            shapes.extend(result.shape for result in prepared.run())

    def on_all(prepared: Prepared) -> None:
        for tensor, dim in prepared.rows:
            tracker.mark_rows(tensor, dim)
        for tensor, row in prepared.listed:
            tracker.mark_row(tensor, row)
        start, seed = RandomState.capture(), torch.initial_seed()
        with (
            nullcontext() if needs_graph else _nothing_saved([]),
            subject.mesh.watched_by(tracker.marks),
            tracker.active(),
        ):
            results = prepared.run()
            tracker.follow_backwards(results)
        if subject.mesh.size == 1:  # stages seed the generators themselves
            if RandomState.capture().host_draws_since(start):
                tracker.note(HOST_DRAWS)
            if torch.initial_seed() != seed:
                tracker.note("it seeds torch's generator")
        if len(results) != len(shapes):
            tracker.note("it returns more tensors for more rows")
        found.extend(
            (tracker.read(result), result.shape, shape) for result, shape in zip(results, shapes, strict=False)
        )

    subject.visit(rows - 1, on_fewer)
    subject.visit(rows, on_all)
    return Study(tracker, found, needs_graph, ledger.trace().peak() / (rows - 1), sum(saved) / (rows - 1))


@contextmanager
def _nothing_saved(sizes: list[int]) -> Iterator[None]:
    """Under `no_grad`, code may take another path. Here it takes the same, in as little memory."""

    def drop(tensor: Tensor) -> None:
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(view_base(tensor), nn.Parameter)
        sizes.append(0 if is_weight else bytes_of(tensor))

    def refuse(_: None) -> Tensor:
        raise RuntimeError("This pass has kept nothing for a backward pass.")

    with saved_tensors_hooks(drop, refuse):
        yield
