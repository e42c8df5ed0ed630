"""What makes a plan faster. Each lever is turned on only where it gains, and leaves the gradients as they were."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from truefit.core import rounding
from truefit.core.batch import Batch
from truefit.core.devices import synchronize
from truefit.core.padding import Padding
from truefit.core.plan import Plan
from truefit.core.state import weights_guarded
from truefit.engine import kernels
from truefit.engine.demand import Demand
from truefit.engine.engine import Engine
from truefit.engine.forecast import Forecast
from truefit.engine.probes import trial
from truefit.engine.quiet import Quiet
from truefit.engine.split.check import errors_between, sketches_of
from truefit.memory import heap
from truefit.planner import speed
from truefit.planner.choice import Option

_WORTH_TRIMMING = 1.2
_WORTH_REARRANGING = 1.07
_WORTH_FUSING = 0.02  # of an update
_WORTH_MEASURING_SECONDS = 0.5  # for the whole run
_SECONDS_FOR_A_TIMING = 0.02
_CHECK_ROWS = 3
_TWIN_ELEMENTS = 2**16


def with_levers(
    engine: Engine, forecast: Forecast, best: Option, options: Sequence[Option], batch: Batch, steps: int
) -> Option:
    """Call it inside `untouched`."""
    if steps * best.seconds < _WORTH_MEASURING_SECONDS:
        return best
    best = _trimmed(engine, forecast, best, options, batch) or best
    best = _rearranged(engine, forecast, best, batch, steps) or best
    return _fused(engine, best) or best


def _trimmed(
    engine: Engine, forecast: Forecast, best: Option, options: Sequence[Option], batch: Batch
) -> Option | None:
    """A piece costs a fixed time, for its operators and the weights that they read, and a time for each byte."""
    if forecast.two_passes or (padding := Padding.of(batch)) is None:
        return None
    demand = max((d for d in forecast.demands if not d.validation), key=lambda d: d.nbytes)
    found = []
    for option in options:
        plan = option.plan
        if (
            option.fits
            and plan.exact
            and plan.check_rows != 1
            and (size := plan.micro_batch or batch.rows) < batch.rows
        ):
            pieces = padding.pieces(batch, size)
            share = sum(sum(piece.sizes) for piece in pieces) / sum(batch.sizes)
            fixed = _fixed_seconds(engine, forecast, demand, plan)
            seconds = len(pieces) * fixed + share * (option.seconds - fixed * demand.rows / size)
            found.append(replace(option, plan=replace(plan, trim=True), seconds=seconds, measured=False))
    fastest = min(found, key=lambda option: option.seconds, default=None)
    if fastest is None or fastest.seconds * _WORTH_TRIMMING > best.seconds:
        return None
    twin = engine.twin(fastest.plan)
    return fastest if _succeeds(twin, lambda: twin.can_trim(batch)) else None


def _fixed_seconds(engine: Engine, forecast: Forecast, demand: Demand, plan: Plan) -> float:
    traces = [forecast.trace(demand, plan, rows) for rows in (2, 3)]
    two, three = (speed.estimate(trace, 2, plan, engine.device, 0) / 2 if trace else 0 for trace in traces)
    return max(3 * two - 2 * three, 0)


def _rearranged(engine: Engine, forecast: Forecast, best: Option, batch: Batch, steps: int) -> Option | None:
    piece = batch.pieces(best.plan)[0]
    passes = min(max(round(_SECONDS_FOR_A_TIMING / best.seconds), 1), 20)
    if not kernels.convolutions(engine.task.model) or 4 * (passes + 1) * piece.rows / batch.rows > steps / 10:
        return None
    plan = replace(best.plan, channels_last=True)
    split = piece.rows < batch.rows
    if not _succeeds(engine, lambda: _same_gradients(engine, best.plan, plan, piece, split) and forecast.fits(plan)):
        return None
    times = [speed.measure(engine, each, batch, passes) for each in (best.plan, plan) * 2]
    if not (gain := min(times[::2]) / min(times[1::2])) > _WORTH_REARRANGING:
        return None
    return Option(plan, forecast.footprint(plan), True, min(times[1::2]) if best.measured else best.seconds / gain)


def _same_gradients(engine: Engine, plain: Plan, plan: Plan, piece: Batch, split: bool) -> bool:
    sample, sketches = piece.split(_CHECK_ROWS)[0], []
    for each in (plain, plan):
        twin = engine.twin(each)
        with trial(twin), weights_guarded(engine.task.model), Quiet() as quiet:
            twin.rehearse(sample, audit=False)
            sketches.append(sketches_of(0.0, twin.gradients, twin.crew))
        if quiet.silenced and not split:  # the same draws would fall on other elements
            return False
    allowed = rounding.tolerance(rounding.coarsest_epsilon(quiet.dtypes, engine.device))
    return max(errors_between(*sketches).values()) <= allowed


def _fused(engine: Engine, best: Option) -> Option | None:
    """It times a twin of the optimizer, on as many tensors, none of them large."""
    optimizer = engine.optimizer
    trained = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    if not kernels.can_fuse(optimizer) or any(p.dtype not in (torch.float32, torch.float64) for p in trained):
        return None
    stand_ins = [p.new_ones(min(p.numel(), _TWIN_ELEMENTS)).requires_grad_() for p in trained[:32]]
    for stand_in in stand_ins:
        stand_in.grad = torch.ones_like(stand_in)
    settings = {key: value for key, value in optimizer.param_groups[0].items() if key not in ("params", "param_names")}
    twin = type(optimizer)([{**settings, "params": stand_ins}])  # type: ignore[call-arg]
    seconds = []
    for step in (twin.step, lambda: kernels.fused_step(twin)) * 4:
        start = time.perf_counter()
        step()
        synchronize(engine.device)
        seconds.append(time.perf_counter() - start)
    stretch = max(len(trained) / len(stand_ins), sum(p.numel() for p in trained) / sum(p.numel() for p in stand_ins))
    saved = stretch * (min(seconds[::2]) - min(seconds[1::2]))
    return replace(best, plan=replace(best.plan, fused=True)) if saved > _WORTH_FUSING * best.seconds else None


def _succeeds(engine: Engine, attempt: Callable[[], bool]) -> bool:
    try:
        with trial(engine), heap.set_to(engine.device, "lean"):
            return attempt()
    except Exception:  # the code has run without the lever, so the lever is the cause
        return False
