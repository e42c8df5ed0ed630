"""What must be shown before a step is accumulated. In doubt it is refused, and the next way is tried."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from truefit.core import rounding, tree
from truefit.core.batch import Batch, Unsplittable
from truefit.core.failures import is_out_of_memory
from truefit.core.state import Snapshot, weights_guarded
from truefit.engine.quiet import Quiet
from truefit.engine.split.masks import Draw
from truefit.engine.split.method import Method, Observer
from truefit.engine.split.sites import Site
from truefit.engine.split.study import Prepared, Room, Study, study
from truefit.engine.split.tracker import Kind

_OTHER_NOISE = "it draws noise of which a micro-batch cannot be given its part"


@dataclass
class Proof:
    """It holds while the step makes no torch call but those in `sites`. `draws` is None if they cannot be given."""

    sites: set[Site]
    draws: list[Draw] | None
    study: Study


def prove(method: Method, samples: list[Batch], *, training: bool, needs_masks: bool) -> Proof:
    """Follows a few rows through the step. A later sample is needed if a mask picks too few rows of the first."""
    cause = ""
    for sample in samples:
        found = study(
            lambda rows, sample=sample: _prepared(method, sample.take(slice(rows))),  # type: ignore[misc]
            sample.rows,
            lambda: _trial(method),
            may_read_sums=not training,
            is_told=method.tells_counts,
        )
        tracker = found.tracker
        mixed = (mark.cause for mark, *_ in found.results if mark.kind in (Kind.MIXED, Kind.POSITIONS))
        if doubt := next(mixed, tracker.doubt):
            raise Unsplittable(doubt)
        if not (cause := tracker.inconclusive or ""):
            draws = [draw for draw in tracker.draws if draw is not None]
            if needs_masks and len(draws) < len(tracker.draws):
                raise Unsplittable(_OTHER_NOISE)
            return Proof(tracker.sites, draws if len(draws) == len(tracker.draws) else None, found)
    raise Unsplittable(cause)


def refuse_side_effects(start: Snapshot) -> None:
    """A step that changes outside state must run once for each update. A model may keep a log."""
    by_step, by_model = start.outside
    changes = [change for change in by_step.changes() if not change.is_cache]
    changes += [change for change in by_model.changes() if not (change.is_cache or change.is_log)]
    if changes:
        raise Unsplittable(f"the step changes {changes[0].name!r}, which outlives it")


def check_at_size(method: Method, proof: Proof, batch: Batch, size: int, room: Room) -> None:
    """Compares the loss of as many rows as fit with that of their micro-batches, for thresholds on their number."""
    method, rows = method.for_check(), min(batch.rows, proof.study.rows_that_fit(room, size))
    if rows <= size:
        return
    sample, quiet = batch.take(slice(rows)), Quiet()
    try:
        with _trial(method), proof.study.forward_only(), quiet:
            whole = method.objective.run(sample).loss().item()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return
    allowed = rounding.tolerance(rounding.coarsest_epsilon(quiet.dtypes))
    with _trial(method), quiet:
        split = method.forward(sample, sample.split(size), Observer())
    if math.isfinite(whole) and split is not None and not abs(split - whole) <= allowed * (abs(whole) + 1e-2):
        raise Unsplittable(f"on {rows} rows, the loss is {whole:.6g} whole and {split:.6g} in micro-batches")


def _prepared(method: Method, sample: Batch) -> Prepared:
    objective = method.objective
    data = sample.on(objective.device)

    def run() -> list[Tensor]:
        with objective.computing():
            return tree.tensors(method.traced(data))

    return Prepared([(tensor, 0) for tensor in tree.tensors(data) if tensor.shape[:1] == (sample.rows,)], run)


@contextmanager
def _trial(method: Method) -> Iterator[None]:
    start = Snapshot.of(method.objective.task, method.objective.device)
    try:
        with weights_guarded(method.objective.task.model):
            yield
            refuse_side_effects(start)
    finally:
        start.restore()
        torch.clear_autocast_cache()
