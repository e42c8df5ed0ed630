"""What must be shown before a step is accumulated. In doubt it is refused, and the next way is tried."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from truefit.batches.batch import Batch
from truefit.batches.borrowed import watch_writes
from truefit.core import rounding, tree
from truefit.core.copy_on_write import weights_guarded
from truefit.core.errors import Unsplittable
from truefit.core.failures import unless_out_of_memory
from truefit.core.state import Snapshot
from truefit.distributed.mesh import Mesh
from truefit.engine.microbatch.marks import Kind
from truefit.engine.microbatch.masks import Draw
from truefit.engine.microbatch.method import Logs, Method, Observer
from truefit.engine.microbatch.study import Prepared, Room, Study, Subject, study
from truefit.engine.quiet import Quiet
from truefit.engine.tracing.formula import Formula, Solution, Tally
from truefit.engine.tracing.sites import CallLog, Site, first_different

_FEW_ROWS = 2
_WEIGHTS_ROUNDING = 1e-3  # a weight may be a difference of sums
_OTHER_NOISE = "it draws noise of which a micro-batch cannot be given its part"


@dataclass
class Proof:
    """It holds while the step makes no torch call but those in `sites`. `draws` is None if they cannot be given."""

    sites: set[Site]
    draws: list[Draw] | None
    study: Study


class _Unread:
    """Stands for a row's text or number. What Python does with those cannot be followed, so the step must not."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsplittable("the step reads a list or an array of the batch, whose rows cannot be followed")

    __eq__ = __lt__ = __bool__ = __hash__ = __str__ = __len__ = __getitem__ = __index__ = __float__ = _refuse


def prove(method: Method, samples: list[Batch], *, training: bool, needs_masks: bool, together: bool) -> Proof:
    """Follows a few rows through the step. A later sample is needed if a mask picks too few rows of the first."""
    mesh, cause = method.objective.mesh, ""
    # Ranks that work together have no slower way, so they leave to the comparisons what is most often harmless.
    options = {"may_read_sums": not training, "lenient": together, "is_told": method.tells_counts}
    for sample in samples:
        found = study(Subject(functools.partial(_visit, method, sample, together), mesh), sample.rows, **options)
        tracker = found.tracker
        mixed = (mark.cause for mark, *_ in found.results if mark.kind in (Kind.MIXED, Kind.POSITIONS))
        if doubt := next(filter(None, mesh.gather(next(mixed, tracker.doubt))), None):
            raise Unsplittable(doubt)
        if together or not (cause := tracker.inconclusive or ""):
            draws = [draw for draw in tracker.draws if draw is not None]
            if needs_masks and len(draws) < len(tracker.draws):
                raise Unsplittable(_OTHER_NOISE)
            return Proof(tracker.sites, draws if len(draws) == len(tracker.draws) else None, found)
    raise Unsplittable(cause)


def refuse_side_effects(start: Snapshot, mesh: Mesh, *, together: bool) -> None:
    """A step that changes outside state must run once for each update. A model may keep a log, as may several ranks."""
    by_step, by_model = ([change for change in each.changes() if not change.is_cache] for each in start.outside)
    names = [change.name for change in by_step if not (together and change.is_log)]
    names += [change.name for change in by_model if not change.is_log]
    names += [name for name in [start.rebound_weight()] if name and not together]
    if name := next(filter(None, mesh.gather(names[0] if names else None)), None):
        raise Unsplittable(f"the step changes {name!r}, which outlives it")


def check_at_size(method: Method, proof: Proof, batch: Batch, size: int, room: Room) -> None:
    """Compares as many rows as fit with their micro-batches, for thresholds on their number."""
    method, mesh = method.for_check(), method.objective.mesh
    if (rows := min(batch.rows, *mesh.gather(proof.study.rows_that_fit(room, size)))) <= size:
        return
    sample, quiet, objective = batch.take(slice(rows)), Quiet(), method.objective
    first = min(size, _FEW_ROWS)  # or two large micro-batches might both be beyond a threshold
    micro_batches = [sample.take(slice(first)), *sample.take(slice(first, None)).split(size)]

    def as_a_whole(batch: Batch) -> tuple[Logs, Formula]:
        outcome, formula = objective.watch(batch, tolerant=True)
        return outcome.numbers(outcome.loss()), formula.detached()

    with unless_out_of_memory():
        many = objective.calls = CallLog()
        with _trial(method), proof.study.forward_only(room), quiet:
            whole, formula = mesh.run(sample, as_a_whole)
        allowed = rounding.tolerance(max(mesh.gather(rounding.coarsest_epsilon(quiet.dtypes))))
        few = objective.calls = CallLog()
        with _trial(method), proof.study.forward_only(room), quiet:
            split = method.forward(sample, micro_batches, Observer())
        if mesh.size == 1 and (site := first_different(many.sites, few.sites)):
            raise Unsplittable(f"{site} runs for {rows} rows and not for a micro-batch, or the other way round")
        for name, value in split.numbers().items():
            if math.isfinite(expected := whole.get(name, 0)) and not abs(value - expected) <= allowed * (
                abs(expected) + 1e-2
            ):
                raise Unsplittable(
                    f"on {rows} rows, the {name} is {expected:.6g} whole and {value:.6g} in micro-batches"
                )
        if mesh.size == 1 and (site := few.first_other_number(many)):
            raise Unsplittable(f"{site} computes with another number for {rows} rows than for a micro-batch")
        if split.signature == formula.signature and math.isfinite(whole["loss"]):
            _compare_weights(formula, split, max(allowed, _WEIGHTS_ROUNDING), method)


def _compare_weights(whole: Formula, split: Solution, allowed: float, method: Method) -> None:
    """A term may count for nothing in the loss and still in the gradient, as `a - a.detach()` does."""
    (tally := Tally()).add(whole)
    with method.objective.computing():
        expected = tally.solve(None).weights
    for index in expected.keys() & split.weights.keys():
        if rounding.norm(split.weights[index] - expected[index]) > allowed * rounding.norm(expected[index]) + 1e-12:
            raise Unsplittable(f"on {whole.rows} rows, a term has another weight in the gradient than in micro-batches")


def _visit(method: Method, sample: Batch, together: bool, rows: int, use: Callable[[Prepared], None]) -> None:
    objective = method.objective

    def visit(micro_batch: Batch) -> None:
        data, listed = micro_batch.on(objective.device), list[tuple[Tensor, int]]()

        def of_a_row(row: int, value: Any) -> Any:
            if isinstance(value, Tensor):
                listed.append((value, row))
            return value if together or value is None or isinstance(value, Tensor) else _Unread()

        data = replace(micro_batch, data=data).map_python_rows(of_a_row)

        def run() -> list[Tensor]:
            with objective.computing():
                return tree.tensors(method.traced(data))

        writes = watch_writes(data) if sample.is_borrowed else bool

        use(Prepared([(tensor, 0) for tensor in tree.tensors(data) if tensor.shape[:1] == (rows,)], run, listed))
        if writes():
            raise Unsplittable("the step writes to its batch, which the loop may read again")

    with _trial(method, together):
        objective.mesh.run(sample.take(slice(rows)), visit)


@contextmanager
def _trial(method: Method, together: bool = True) -> Iterator[None]:
    start = Snapshot.of(method.objective.task, method.objective.device)
    try:
        with weights_guarded(method.objective.task.model) as written:
            yield
            if not together and (name := start.outside_name_of(written)):
                raise Unsplittable(f"the step changes {name!r} in place, which outlives it")
            refuse_side_effects(start, method.objective.mesh, together=together)
    finally:
        start.restore()
        torch.clear_autocast_cache()
