"""What makes a plan faster. Each lever is turned on only where it gains, and leaves the gradients as they were."""

from collections.abc import Sequence

from truefit.planner.choice import Option
from truefit.planner.levers.bench import Bench
from truefit.planner.levers.compiling import compiled
from truefit.planner.levers.kernels import fused, other_convolutions
from truefit.planner.levers.trimming import trimmed


def with_levers(bench: Bench, best: Option, options: Sequence[Option]) -> Option:
    """Those that fit beside the plan as it is. Call it inside `untouched`."""
    if not bench.is_long(best):
        return best
    best = trimmed(bench, best, options) or best
    best = other_convolutions(bench, best) or best
    best = compiled(bench, best) or best
    return fused(bench.runner, best) or best
