"""The replicas' all-reduce, begun during each one's last backward pass.

Every replica sends the same buckets in the same order, whatever it has computed. Only the moment is its own choice:
as soon as the pass has finished a bucket, or else when its passes are over. The sums have the same bits either way.
"""

import traceback
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from truefit.core import torch_private
from truefit.core.errors import WorkerError
from truefit.distributed.all_reduce import Bucket
from truefit.distributed.mesh import Retry
from truefit.distributed.world import Ranks, World


class SentTooEarly(Retry):
    """The pass went on to add to a gradient that had been sent, as a node's hook that goes backwards itself may."""


class Overlap:
    """For one run of the micro-batches. A gradient leaves `.grad` when it is sent, so that none is held twice.

    Attributes:
        has_hooks: whether the step has put a hook on a tensor.
    """

    def __init__(self, world: World, ranks: Ranks, buckets: list[Bucket]) -> None:
        self._world, self._ranks = world, ranks
        self._parameters = [parameter for bucket in buckets for parameter in bucket.parameters]
        self._unsent = deque(buckets)
        self._sent: deque[tuple[Bucket, Tensor, Any]] = deque()
        self._awaited: set[Tensor] = set()
        self._dense: set[Tensor] = set()
        self._left: dict[Tensor, tuple[Tensor | None, int]] = {}
        self.hooks, self.has_hooks = ExitStack(), False

    def watch(self, nodes: Iterable[Any]) -> None:
        """Before the last backward pass, with its graph. One in which the user's code may read `.grad` is left be."""
        accumulators = []
        for node in () if self.has_hooks else nodes:
            if type(node) is torch_private.AccumulateGrad:
                accumulators.append(node)
                if torch_private.hook_tables(node.variable):
                    return
            elif isinstance(node, BackwardCFunction) and not _is_ours(node):
                return
        for node in accumulators:
            self._awaited.add(node.variable)
            self.hooks.enter_context(node.register_hook(partial(self._arrived, node.variable)))

    def finish(self, error: Exception | None) -> Exception | None:
        """Sends the rest, also after an error, since the others wait for it. It returns the error to report."""
        if any(p.grad is not left or _version(left) != version for p, (left, version) in self._left.items()):
            error = error or SentTooEarly()
        try:
            while error is None and self._unsent:
                self._send()
        except WorkerError:
            raise
        except Exception as failure:
            error = failure
        for *_, work in self._sent:
            self._world.wait(work)
        if error is not None:
            self._send_zeros(error)
        return error

    def report(self) -> list[bool]:
        """Of which parameters this replica had a dense gradient."""
        return [parameter in self._dense for parameter in self._parameters]

    def adopt(self, reports: list[list[bool]]) -> set[Tensor]:
        """Puts the sums in `.grad`, and returns the parameters that have one."""
        summed = {parameter for parameter, *had in zip(self._parameters, *reports, strict=True) if any(had)}
        with torch.no_grad():
            while self._sent:
                bucket, flat, _ = self._sent.popleft()
                bucket.give(flat, summed)
        return summed

    def _arrived(self, parameter: Tensor, *_: Any) -> None:
        self._awaited.discard(parameter)
        while self._unsent and self._awaited.isdisjoint(self._unsent[0].parameters):
            self._send()

    def _send(self) -> None:
        bucket = self._unsent[0]
        with torch.no_grad():
            self._dense.update(p for p in bucket.parameters if p.grad is not None and not p.grad.is_sparse)
            flat = bucket.take(set(bucket.parameters))
            self._left.update((p, (p.grad, _version(p.grad))) for p in bucket.parameters)
        self._sent.append((bucket, flat, self._world.start_all_reduce(flat, self._ranks)))
        self._unsent.popleft()

    def _send_zeros(self, error: Exception) -> None:
        """Memory may have run out, so the failed pass first gives up its activations and gradients."""
        traceback.clear_frames(error.__traceback__)
        self._sent.clear()
        for parameter in self._parameters:
            parameter.grad = None
        while self._unsent:
            self._world.all_reduce(self._unsent.popleft().take(()), self._ranks)


def _is_ours(node: Any) -> bool:
    return torch_private.function_of(node).__module__.startswith("truefit.")


def _version(gradient: Tensor | None) -> int:
    return 0 if gradient is None else torch_private.version(gradient)
