"""torch's pipeline schedules, driving passes of our own.

To torch, each stage is a module from one flat buffer of a fixed size to another. What is in them, the passes, and
their errors are the caller's concern, so a stage that fails can keep to the schedule and leave no rank waiting.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from truefit.core import torch_private
from truefit.distributed.local_weights import flat_bytes
from truefit.distributed.world import Ranks, World

# It is given the number of a slot and the bytes from one neighbour, and returns those for the other.
Pass = Callable[[int, Tensor], Tensor | None]

# A schedule has buffers for all its slots, so a long batch is run in rounds.
_SLOTS_FOR_EACH_STAGE = 16


class Pipeline:
    def __init__(self, world: World, ranks: Ranks) -> None:
        self._world, self._ranks, self._index = world, ranks, ranks.index(world.rank)
        self._module = _StageModule(world.device)
        self._schedules: dict[bool, tuple[Any, Any]] = {}

    def run(self, slots: int, sizes: list[int], forward: Pass, backward: Pass | None) -> None:
        """`sizes` are the bytes that each stage but the last sends. Some slots past `slots` may be run too."""
        rounds = math.ceil(slots / (_SLOTS_FOR_EACH_STAGE * len(self._ranks)))
        count, device = math.ceil(slots / rounds), self._world.device
        grad_enabled = torch.is_grad_enabled()

        def as_called(work: Pass) -> Pass:
            def call(slot: int, flat: Tensor) -> Tensor:
                given = flat_bytes(flat.detach())
                try:
                    with torch_private.modes_on(modes), torch.set_grad_enabled(grad_enabled):
                        result = work(slot, given)
                except Exception as error:
                    raise _Escaped(error) from None
                return torch.zeros(1, device=device) if result is None else result.view(torch.float32)

            return call

        try:
            with (
                torch_private.modes_off() as modes,
                self._world.communicating(),
                torch.set_grad_enabled(bool(backward)),
            ):
                schedule = self._schedule(count, sizes, backward is not None)
                self._module.begin(as_called(forward), as_called(backward or forward))
                for _ in range(rounds):
                    inputs = [torch.zeros(count, device=device)] if self._index == 0 else []
                    target = torch.zeros(count) if backward and self._index == len(self._ranks) - 1 else None
                    schedule.step(*inputs, target=target, return_outputs=False)
        except _Escaped as escaped:
            raise escaped.args[0] from None
        finally:
            self._module.begin(None, None)

    def _schedule(self, count: int, sizes: list[int], backward: bool) -> Any:
        if self._schedules.get(backward, (None,))[0] != (count, sizes):
            self._schedules.pop(backward, None)
            lengths = [1, *(size // 4 for size in sizes), 1]
            given, made = (
                torch.empty(length, device="meta", requires_grad=backward and edge > 0)
                for edge, length in list(enumerate(lengths))[self._index : self._index + 2]
            )
            group = self._world.group(self._ranks)
            stage = PipelineStage(
                self._module, self._index, len(self._ranks), self._world.device, given, made, group=group
            )
            kind = Schedule1F1B if backward and count >= len(self._ranks) else ScheduleGPipe
            loss = (lambda output, _: output.sum()) if backward else None
            self._schedules[backward] = (count, sizes), kind(stage, count, loss, scale_grads=False)
        return self._schedules[backward][1]


class _Escaped(BaseException):
    """Carries an error of a pass through torch, which would make it look like a lost connection."""


class _StageModule(nn.Module):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._anchor = torch.zeros((), device=device, requires_grad=True)  # gives a frozen stage a backward pass
        self.begin(None, None)

    def begin(self, forward: Pass | None, backward: Pass | None) -> None:
        self._passes, self._slot = (forward, backward), -1

    def forward(self, flat: Tensor) -> Tensor:
        self._slot += 1
        return _Slot.apply(flat, self._anchor, self._slot, *self._passes)


class _Slot(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, flat: Tensor, anchor: Tensor, slot: int, forward: Pass, backward: Pass) -> Any:
        context.slot, context.work = slot, backward
        return forward(slot, flat)

    @staticmethod
    def backward(context: Any, flat: Tensor) -> Any:
        result = context.work(context.slot, flat)
        return result if context.needs_input_grad[0] else None, None, None, None, None
