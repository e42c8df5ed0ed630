"""The other ranks of a DistributedDataParallel run. Each plans, probes and retries unnoticed by the rest."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from truefit.attaching.libraries import refuse
from truefit.attaching.step import Step
from truefit.core import torch_private, tree
from truefit.core.errors import WorkerError
from truefit.engine.microbatch.tracker import Tracker
from truefit.engine.quiet import Quiet
from truefit.integrations.lightning.stand_in import lent

_GATHERS = ("all_gather", "all_gather_into_tensor", "all_gather_object")
_OTHERS = ("all_reduce", "all_to_all", "all_to_all_single", "barrier", "broadcast", "broadcast_object_list")
_ROOTED = ("gather", "gather_object", "reduce", "reduce_scatter", "reduce_scatter_tensor", "scatter")


class Peers:
    """For one batch. A step may call collectives, as TRL's does for its metrics.

    The first real pass makes them, a repeated one gets the same answers, and a probe is answered from its own rows.
    """

    def __init__(self, step: Step, device: torch.device) -> None:
        self._step, self._device = step, device
        self._real = {name: getattr(dist, name) for name in (*_GATHERS, *_OTHERS, *_ROOTED) if hasattr(dist, name)}
        self._answers: list[list[Any]] = []
        self._pass, self._asked, self._has_failed = 0, 0, False

    @contextmanager
    def kept_in_step(self, *, meets: bool) -> Iterator[None]:
        """If it `meets` the others at its end, as they all must, a failure on one rank is raised on each."""
        try:
            with lent(dist, {name: partial(self._call, name) for name in self._real}):
                yield
        except Exception:
            if meets and not self._has_failed:
                self._failed_ranks(failed=True)
            raise
        if meets:
            self._meet()

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(self._real[name]).bind(*args, **kwargs)
        is_async, values = call.arguments.pop("async_op", False), list(call.arguments.values())
        with torch_private.modes_off() as modes:
            self._step.note_effect()
            if not self._step.is_real or any(isinstance(mode, Tracker | Quiet) for mode in modes):
                if name in _GATHERS:
                    _fill_from_own(*values[:2])
            elif torch_private.in_backward() and torch.is_grad_enabled():
                refuse(f"{name} inside a checkpointed block", "Call it outside the model's repeated blocks.")
            else:
                self._answer(partial(self._real[name], **call.arguments), values)
        if not is_async:
            return None
        (done := torch.futures.Future[None]()).set_result(None)
        return done

    def _answer(self, collective: Callable[[], Any], values: list[Any]) -> None:
        if self._pass != self._step.real_passes:
            self._pass, self._asked = self._step.real_passes, 0
        if self._asked == len(self._answers):
            self._meet()  # a rank that has failed waits at such a meeting, and at no collective of the step's
            collective()
            self._answers.append([_copied(value) for value in values])
        else:
            for value, answer in zip(values, self._answers[self._asked], strict=True):
                _fill(value, answer)
        self._asked += 1

    def _meet(self) -> None:
        if ranks := self._failed_ranks(failed=False):
            self._has_failed = True
            raise WorkerError(f"Rank {ranks[0]} has failed at this batch, so all stop. Its own error names the cause.")

    def _failed_ranks(self, *, failed: bool) -> list[int]:
        flags = [torch.zeros(1, device=self._device) for _ in range(dist.get_world_size())]
        self._real["all_gather"](flags, torch.full((1,), float(failed), device=self._device))
        return torch.cat(flags).nonzero().flatten().tolist()


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _copied(value: Any) -> Any:
    return tree.map_tensors(lambda tensor: tensor.detach().clone(), value)


def _fill(target: Any, answer: Any) -> None:
    if isinstance(target, Tensor):
        target.data.copy_(answer)
    elif isinstance(target, list):
        for number, (item, own) in enumerate(zip(target, answer, strict=True)):
            if isinstance(item, Tensor):
                item.data.copy_(own)
            else:
                target[number] = own


def _fill_from_own(target: Any, own: Any) -> None:
    if isinstance(target, Tensor):
        target.data.view(-1, max(own.numel(), 1)).copy_(own.detach().flatten())
    else:
        _fill(target, [own] * len(target))
