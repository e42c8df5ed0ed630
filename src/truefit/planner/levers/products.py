"""Whether matrix products are worth a trial through oneDNN."""

import time
from contextlib import nullcontext

import torch
from torch import nn

from truefit.engine.products import LEAST_FLOPS, Products
from truefit.planner import speed
from truefit.planner.choice import Option
from truefit.planner.levers.bench import Bench

_LEAST_SHARE = 0.2  # of an update, that large products are estimated to take
_WORTH_A_TRIAL = 1.2
_SIDE, _ROUNDS = 512, 6


def may_gain_from_onednn(bench: Bench, best: Option) -> bool:
    runner, batch_shape = bench.runner, bench.forecast.largest()
    if runner.device.type != "cpu" or best.plan.precision or not Products(runner.task.model).shapes:
        return False
    rows = min(best.plan.micro_batch or batch_shape.rows, batch_shape.rows)
    trace = bench.forecast.trace(batch_shape, best.plan, rows)
    if trace is None or not (bench.is_long(best) and bench.can_afford_timing(best)):
        return False
    seconds = (
        trace.flops[trace.flops >= LEAST_FLOPS].sum() * batch_shape.rows / rows / speed.rates_of(runner.device).flops
    )
    return seconds > _LEAST_SHARE * best.seconds and bench.succeeds(_is_faster_here)


def _is_faster_here() -> bool:
    layer = nn.Linear(_SIDE, _SIDE, device="meta", dtype=torch.float32)
    products, square = Products(layer), torch.ones(_SIDE, _SIDE, device="cpu", dtype=torch.float32)
    seconds = []
    for way in (nullcontext, products.applied) * _ROUNDS:
        with way():
            start = time.perf_counter()
            square @ square
            seconds.append(time.perf_counter() - start)
    return min(seconds[::2]) > _WORTH_A_TRIAL * min(seconds[1::2])
