"""Choosing how a Task's batches are split: the first method that passes the check, or a refusal."""

from typing import Any

from truefit.core.batch import Batch, Unsplittable
from truefit.core.errors import warn
from truefit.core.failures import is_about_shapes, is_out_of_memory
from truefit.core.plan import Plan
from truefit.engine.gradients import Gradients
from truefit.engine.objective import Objective
from truefit.engine.split.check import check
from truefit.engine.split.method import Method
from truefit.engine.split.terms import ByRows, ByTerms
from truefit.engine.split.two_passes import TwoPasses
from truefit.engine.split.whole_counts import ByWholeCounts
from truefit.parallel.crew import Again

_MOST_ROWS = 5
_FEWEST_FOR_UNEQUAL_PIECES = 3
_MOST_SAMPLES = 8
_WAYS_OUT = "Leave micro_batch out and use recompute=True, or accept another update with exact=False."
_WAYS_OUT_OF_REPLICAS = "Use stages with no micro_batch and no replicas, or accept another update with exact=False."
_ON_A_PIECE = (
    "truefit ran this code on a piece of the batch, which may have a single row. If it works on the whole batch, "
    "look for squeeze() without a dim, and for sizes that are written out."
)


class Splitter:
    """Holds the method in use, checks it, and moves on to the next when it is refused.

    Attributes:
        checks: how many checks have passed.
        unchecked: whether one was left out for lack of memory.
    """

    def __init__(self, objective: Objective, plan: Plan) -> None:
        self._methods = _methods(objective, tolerant=False)
        self._inexact = [] if plan.exact else [*_methods(objective, tolerant=True), ByRows(objective, tolerant=True)]
        self._due, self.unchecked, self._single_checked = True, False, False
        self._restudied: int | None = None
        self._start = 0
        self._refusal: Unsplittable | None = None
        self._check_rows, self._plan, self._uneven_checked = plan.check_rows, plan, False
        self._ways_out = _WAYS_OUT if plan.replicas == 1 or plan.micro_batch else _WAYS_OUT_OF_REPLICAS
        self.checks = self._refusals = 0

    @property
    def method(self) -> Method:
        return self._methods[0]

    def state_dict(self) -> dict[str, Any]:
        """What has been learned that changes the order of sums, and so the last bits of later updates."""
        return {"refusals": self._refusals, "count_first": getattr(self.method, "count_first", False)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        while self._refusals < state["refusals"] and (self._methods[1:] or self._inexact):
            self._move_on()
        if isinstance(self.method, ByTerms):
            self.method.count_first = state["count_first"]

    def begin(self, *, check: bool) -> None:
        """Starts on a new update or validation."""
        self._due |= check
        self._restudied, self._start = None, 0

    def check_if_due(self, batch: Batch, pieces: list[Batch], gradients: Gradients | None, scale: float = 1.0) -> None:
        # A piece of one row is a case of its own, since squeeze() drops its first dimension.
        size, single = pieces[0].rows, any(piece.rows == 1 for piece in pieces)
        size = 1 if self._plan.limits_graphs else size  # graphs may be large, so the check takes the fewest
        graphs = batch.graph_sizes
        uneven = graphs is not None and graphs.uneven
        self._due |= (single and not self._single_checked) or (uneven and not self._uneven_checked)
        if not self._due:
            return
        batch = self.method.objective.crew.whole(batch)
        rows = min(batch.rows, rows_to_check(size, self._check_rows))
        cut = 1 if single else (rows - 1) // 2 or 1
        while rows > 1:
            try:
                shown = graphs and check(self.method, batch.take(graphs.unequal_few(rows)), cut, gradients, scale)
                runs = (check(self.method, s, cut, gradients, scale) for s in self._samples(batch, rows))
                self._due = not (any(runs) or shown)
            except Exception as error:
                if rows > size and is_out_of_memory(error):
                    self._check_rows = rows = rows - 1
                    cut = 1
                elif is_about_shapes(error) and cut == 1 and not single and (self._check_rows or 4) >= 4:
                    rows, cut = 4, 2
                else:
                    raise
            else:
                self._single_checked |= single
                self._uneven_checked |= uneven
                self.checks += not self._due and not self.method.tolerant
                return
        self.method.study(None)
        self._due, self._single_checked, self._uneven_checked = False, True, True
        if not self.unchecked and not self.method.tolerant:
            self.unchecked = True
            warn("The split is unchecked: two rows do not fit in memory together. Run verify on a larger machine.")

    def recover(self, error: Exception) -> None:
        """Prepares another attempt at what failed, or raises if there is none to make."""
        if isinstance(error, Again):
            return
        if not isinstance(error, Unsplittable):
            # A loss may be written for one size of batch, and two passes give it that size.
            # And a step may use a count as a size, which that of the whole batch is not.
            curable = isinstance(self.method, ByWholeCounts) or any(isinstance(m, TwoPasses) for m in self._methods[1:])
            if not is_about_shapes(error):
                raise error
            if not curable:
                error.add_note(_ON_A_PIECE)
                raise error
        elif error.row is not None and self._restudied is None and not self._due:
            # The rows studied so far may have been too alike to tell `len(y)` from a count of targets.
            self._restudied = self._start = error.row
            self._due = True
            return
        self._due, self._restudied = True, None
        if not (isinstance(self.method, ByWholeCounts) and self._refusal):  # the earlier cause says more
            self._refusal = Unsplittable(getattr(error, "cause", str(error)), getattr(error, "remedy", ""))
        if len(self._methods) == 1:
            cause, remedy = self._refusal.cause, self._refusal.remedy
            if not self._inexact:
                raise Unsplittable(cause, f"{remedy} {self._ways_out}".strip()) from None
            warn(f"exact=False: the batch is split although {cause}. The update is not that of the whole batch.")
        self._move_on()

    def _move_on(self) -> None:
        self._refusals += 1
        del self._methods[0]
        if not self._methods:
            self._methods, self._inexact = self._inexact, []

    def _samples(self, batch: Batch, rows: int) -> list[Batch]:
        """Runs of a few rows, from all over the batch. A later one is needed if the first has no target."""
        room = batch.rows - rows + 1
        first = min(self._start, room - 1)
        starts = [(first + offset) % room for offset in range(0, room, max(1, -(-room // _MOST_SAMPLES)))]
        if batch.graph_sizes is not None:
            return [batch.take(run) for run in batch.graph_sizes.for_check(starts, rows, self._plan)]
        return [batch.take(slice(start, start + rows)) for start in starts]


def rows_to_check(size: int, most: int | None) -> int:
    """How many rows the check runs at once, under a plan's `micro_batch` and `check_rows`."""
    return min(max(size, _FEWEST_FOR_UNEQUAL_PIECES), _MOST_ROWS, most or _MOST_ROWS)


def _methods(objective: Objective, *, tolerant: bool) -> list[Method]:
    methods: list[Method] = [ByTerms(objective, tolerant=tolerant)]
    if objective.task.loss is not None:
        methods.append(TwoPasses(objective, tolerant=tolerant))
    elif objective.task.step is not None:
        methods.append(ByTerms(objective, tolerant=tolerant, trust_total=True))
        methods += [] if tolerant else [ByWholeCounts(objective)]
    return methods
