"""Whether micro-batches are to leave out their padding."""

from collections.abc import Sequence
from dataclasses import replace

from truefit.batches.padding import Padding
from truefit.core.plan import Plan
from truefit.planner import speed
from truefit.planner.choice import Option
from truefit.planner.levers.bench import Bench

_WORTH_TRIMMING = 1.2


def trimmed(bench: Bench, best: Option, options: Sequence[Option]) -> Option | None:
    """A micro-batch costs a fixed time, for its operators and the weights that they read, and a time for each byte."""
    batch = bench.batch
    if bench.forecast.runs_twice or (padding := Padding.of(batch)) is None:
        return None
    found: list[Option] = []
    cuts: dict[
        int, tuple[int, float]
    ] = {}  # by the size of a micro-batch: how many there are, and the bytes that are left
    for option in options:
        plan, size = option.plan, option.plan.micro_batch or batch.rows
        if option.fits and plan.exact and plan.check_rows != 1 and size < batch.rows:
            if size not in cuts:
                micro_batches = padding.micro_batches(batch, size)
                cuts[size] = (
                    len(micro_batches),
                    sum(sum(micro_batch.sizes) for micro_batch in micro_batches) / sum(batch.sizes),
                )
            (count, share), fixed = cuts[size], _fixed_seconds(bench, plan)
            seconds = count * fixed + share * (option.seconds - fixed * bench.forecast.largest().rows / size)
            found.append(replace(option, plan=replace(plan, trim=True), seconds=seconds, measured=False))
    found.sort(key=lambda option: option.seconds)
    fastest = next((option for option in found if bench.forecast.fits(option.plan)), None)
    if fastest is None or fastest.seconds * _WORTH_TRIMMING > best.seconds:
        return None
    fastest = replace(fastest, footprint=bench.forecast.footprint(fastest.plan))
    return fastest if bench.succeeds(lambda: bench.runner.twin(fastest.plan).can_trim(batch)) else None


def _fixed_seconds(bench: Bench, plan: Plan) -> float:
    traces = [bench.forecast.trace(bench.forecast.largest(), plan, rows) for rows in (2, 3)]
    two, three = (speed.estimate(trace, 2, plan, bench.runner.device, 0) / 2 if trace else 0 for trace in traces)
    return max(3 * two - 2 * three, 0)
