"""Whether trimming and the chunked loss suit a Task on several devices, as far as forward passes of a few rows show."""

from dataclasses import replace
from typing import NamedTuple

import torch

from truefit.batches.batch import Batch
from truefit.batches.padding import Padding
from truefit.core import rounding
from truefit.core.devices import PRECISIONS
from truefit.distributed.local_weights import Originals
from truefit.distributed.route import Origin, Route, Segment
from truefit.engine.head.chunks import workspace_bytes
from truefit.engine.head.layer import find_head, put_off
from truefit.engine.levers.chunked_loss import ChunkedLoss
from truefit.engine.microbatch.accumulate import Accumulation
from truefit.engine.microbatch.method import Method
from truefit.engine.microbatch.self_check import check
from truefit.engine.objective import Objective
from truefit.planner.batch_shape import BatchShape
from truefit.planner.choice import Choice
from truefit.planner.routing import find_route

_ROWS = 3


class Chunking(NamedTuple):
    """What the chunked loss changes.

    Attributes:
        last_segments: for each Route, the one that has the loss.
        workspace: the bytes of a chunk, whatever the rows.
        validates_whole: whether validation makes the logits all the same.
    """

    last_segments: list[Segment]
    workspace: int
    validates_whole: bool


def find_chunking(
    objective: Objective, originals: Originals, routes: list[tuple[BatchShape, Route]]
) -> Chunking | None:
    """None unless each Route's loss is the same in chunks, and never needs the logits."""
    task, segments = objective.task, []
    if (head := find_head(task.model)) is None:
        return None
    weights = [Origin("weight", name) for name, p in originals.parameters.items() if p is head.weight]
    validates_whole = not ChunkedLoss.is_probed(task, validation=True, caches_gradients=False)
    for shape, route in routes:
        last = route.segments[-1]
        if shape.validation and validates_whole:
            segments.append(last)
            continue
        try:
            with put_off(head, training=not shape.validation, has_room=False) as terms:
                chunked = find_route(objective, originals, shape)[0]
        except Exception:  # the code has run without the lever, so the lever is the cause
            return None
        if not terms.chunked or last.reads.isdisjoint(weights) or not _is_close(chunked, route, objective):
            return None
        # The largest tensor of that pass may be the workspace, which does not grow with the rows.
        hidden = round(last.largest * min(head.in_features / head.out_features, 1))
        segments.append(replace(last, kept=chunked.segments[-1].kept, largest=hidden))
    return Chunking(segments, workspace_bytes(head, objective.device), validates_whole and task.val_data is not None)


def harmless_padding(method: Method, batch: Batch) -> Padding | None:
    """The batch's, if its shortest rows have the same loss without it. The Engine's check compares gradients too."""
    if type(method) is not Accumulation or batch.rows < _ROWS or (padding := Padding.of(batch)) is None:
        return None
    lengths = padding.lengths(batch).values()
    shortest = sorted(range(batch.rows), key=lambda row: sum(own[row] for own in lengths))[:_ROWS]
    try:
        return padding if check(method, batch.take(shortest), 1, None, 1.0, padding.trimmed) else None
    except Exception:
        return None


def without_chunks(choice: Choice) -> Choice | None:
    """The fastest that fits on the same ranks, for when the chunked loss fails in mid-run."""
    plan = choice.plan
    rest = [
        option
        for option in choice.considered
        if option.fits and option.plan.exact and not option.plan.chunked_loss
        if (option.plan.layers_per_stage, option.plan.shard) == (plan.layers_per_stage, plan.shard)
    ]
    if (best := min(rest, key=lambda option: option.seconds, default=None)) is None:
        return None
    return Choice(replace(best.plan, heap_limit=plan.heap_limit), "", choice.budget, best.footprint)


def _is_close(found: Route, expected: Route, objective: Objective) -> bool:
    if found.loss is None or expected.loss is None:
        return found.loss == expected.loss
    dtypes = [torch.float32, *(parameter.dtype for parameter in objective.task.model.parameters())]
    dtypes += [PRECISIONS[objective.precision]] if objective.precision else []
    allowed = rounding.tolerance(rounding.coarsest_epsilon(dtypes))
    return abs(found.loss - expected.loss) <= allowed * (abs(expected.loss) + 1e-2)
