"""torch's SGD, Adam or AdamW steps in one kernel."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, optim

from truefit.core.optimizers import optimizers_in
from truefit.engine.levers.bench import Bench, Option
from truefit.engine.levers.lever import Lever

_FUSABLE, _DTYPES = (optim.SGD, optim.Adam, optim.AdamW), (torch.float32, torch.float64)
_WORTH_FUSING = 0.005  # of an update
_TWIN_TENSORS, _TWIN_ELEMENTS = 32, 2**16


class Fused(Lever):
    name = "fused"
    probed = False

    def prepare(self) -> None:
        if not _fusable(self.optimizer):
            kind = type(self.optimizer).__name__
            self.refuse(f"is for torch's own SGD, Adam and AdamW without foreach, and the optimizer is {kind}")

    def optimizer_step(self) -> AbstractContextManager[None]:
        return _fused(self.optimizer)

    @classmethod
    def suits(cls, bench: Bench) -> bool:
        return bench.steps_itself

    @classmethod
    def propose(cls, bench: Bench, best: Option) -> Option | None:
        """It times a twin of the optimizer on a few small tensors, and stretches the gain to the real ones."""
        optimizer = next(iter(_fusable(bench.optimizer)), None)
        groups = optimizer.param_groups if optimizer else []
        trained = [p for group in groups for p in group["params"] if p.requires_grad]
        if not (optimizer and trained and all(p.dtype in _DTYPES for p in trained)):
            return None
        small = [p.new_ones(min(p.numel(), _TWIN_ELEMENTS)).requires_grad_() for p in trained[:_TWIN_TENSORS]]
        for stand_in in small:
            stand_in.grad = torch.ones_like(stand_in)
        settings = {key: value for key, value in groups[0].items() if key != "param_names"}
        twin = type(optimizer)([{**settings, "params": small}])  # type: ignore[call-arg]
        without, with_it = bench.time_calls(twin.step, _fused(twin)(twin.step), rounds=4)
        stretch = max(len(trained) / len(small), sum(p.numel() for p in trained) / sum(p.numel() for p in small))
        saved = stretch * (without - with_it)
        return replace(best, plan=cls.switched(best.plan)) if saved > _WORTH_FUSING * best.seconds else None


def _fusable(optimizer: optim.Optimizer) -> list[optim.Optimizer]:
    """Those in it that have a fused kernel."""
    known = [each for each in optimizers_in(optimizer) if type(each) in _FUSABLE]
    return [each for each in known if not any(g.get("differentiable") or g.get("foreach") for g in each.param_groups)]


@contextmanager
def _fused(optimizer: optim.Optimizer) -> Iterator[None]:
    """The groups are changed for one step alone, so a checkpoint and the user's optimizer show no sign of it."""
    before = [(each, group, group.get("fused")) for each in _fusable(optimizer) for group in each.param_groups]
    try:
        for each, group, _ in before:
            if _suits_fusing([p for p in group["params"] if p.grad is not None], each.state):
                group["fused"] = True
        yield
    finally:
        for _, group, setting in before:
            group["fused"] = setting


def _suits_fusing(parameters: list[Tensor], states: dict[Tensor, Any]) -> bool:
    """The kernels walk through memory, and take it that all have their state already, or none."""
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is None or gradient.is_sparse or parameter.dtype not in _DTYPES:
            return False
        if not (parameter.is_contiguous() and gradient.is_contiguous()):
            return False
        if states and (step := states.get(parameter, {}).get("step")) is not None:
            states[parameter]["step"] = step.to(parameter.device, torch.float32)
    return not states or len({bool(states.get(parameter)) for parameter in parameters}) == 1
