"""Whether the output layer and its loss are to run in chunks. That frees memory too, so the search is made again."""

from dataclasses import replace

from truefit.engine.head.layer import find_head
from truefit.planner.choice import Option
from truefit.planner.levers.bench import Bench

_FEWEST_CLASSES = 1000
_LEAST_SHARE = 0.03  # of a pass's peak, that the logits take


def has_a_wide_head(bench: Bench) -> bool:
    head = find_head(bench.runner.task.model)
    return head is not None and head.out_features >= _FEWEST_CLASSES and not bench.forecast.caches_gradients


def gain_from_chunks(bench: Bench, best: Option) -> float:
    """On the same split. 0 if the logits are too small to matter, the run too short to time, or the check fails."""
    batch_shape = bench.forecast.largest()
    trace = bench.forecast.trace(
        batch_shape, best.plan, min(best.plan.micro_batch or batch_shape.rows, batch_shape.rows)
    )
    if trace is None or not (bench.is_long(best) and bench.can_afford_timing(best)):
        return 0
    if 0 < trace.output[0] < _LEAST_SHARE * trace.peak():
        return 0
    return bench.gain(best, replace(best.plan, chunked_loss=True))
