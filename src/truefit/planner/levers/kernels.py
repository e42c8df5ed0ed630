"""Whether convolutions and the optimizer are to take other kernels."""

import time
from dataclasses import replace

import torch
from torch import nn

from truefit.core.devices import synchronize
from truefit.engine import kernels
from truefit.engine.runner import Runner
from truefit.planner.choice import Option
from truefit.planner.levers.bench import Bench

_WORTH_ANOTHER_KERNEL = 1.07
_SMALL_PRODUCT = 1e8  # operations. Beyond that, what oneDNN takes to start is lost in what it saves
_WORTH_FUSING = 0.005  # of an update
_TWIN_TENSORS, _TWIN_ELEMENTS = 32, 2**16


def other_convolutions(bench: Bench, best: Option) -> Option | None:
    """The faster of channels last and plain matrix products. Together they are slower than either."""
    model, plans = bench.runner.task.model, []
    if kernels.convolutions(model):
        plans.append(replace(best.plan, channels_last=True))
    flat = any(isinstance(m, nn.Conv1d | nn.Conv2d) for m in model.modules()) and not kernels.has_volumes(model)
    if flat and _are_small(bench, best):
        plans.append(replace(best.plan, im2col=True))
    if not plans or not bench.can_afford_timing(best):
        return None
    gain, plan = max(((bench.gain(best, plan), plan) for plan in plans), key=lambda pair: pair[0])
    return bench.faster(best, plan, gain) if gain > _WORTH_ANOTHER_KERNEL else None


def _are_small(bench: Bench, best: Option) -> bool:
    batch_shape = bench.forecast.largest()
    trace = bench.forecast.trace(
        batch_shape, best.plan, min(best.plan.micro_batch or batch_shape.rows, batch_shape.rows)
    )
    return bench.runner.device.type == "cpu" and trace is not None and trace.flops.max() < _SMALL_PRODUCT


def fused(runner: Runner, best: Option) -> Option | None:
    """It times a twin of the optimizer on a few small tensors, and stretches the gain to the real ones."""
    optimizer = next(iter(kernels.fusable(runner.optimizer)), runner.optimizer)
    trained = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    if (
        not trained
        or not kernels.can_fuse(optimizer)
        or any(p.dtype not in (torch.float32, torch.float64) for p in trained)
    ):
        return None
    stand_ins = [p.new_ones(min(p.numel(), _TWIN_ELEMENTS)).requires_grad_() for p in trained[:_TWIN_TENSORS]]
    for stand_in in stand_ins:
        stand_in.grad = torch.ones_like(stand_in)
    settings = {key: value for key, value in optimizer.param_groups[0].items() if key not in ("params", "param_names")}
    twin = type(optimizer)([{**settings, "params": stand_ins}])  # type: ignore[call-arg]
    seconds = []
    for step in (twin.step, lambda: kernels.fused_step(twin)) * 4:
        start = time.perf_counter()
        step()
        synchronize(runner.device)
        seconds.append(time.perf_counter() - start)
    stretch = max(len(trained) / len(stand_ins), sum(p.numel() for p in trained) / sum(p.numel() for p in stand_ins))
    saved = stretch * (min(seconds[::2]) - min(seconds[1::2]))
    return replace(best, plan=replace(best.plan, fused=True)) if saved > _WORTH_FUSING * best.seconds else None
