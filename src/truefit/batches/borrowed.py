"""A batch of the user's own loop, which may keep state in it, or read its gradient afterwards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from truefit.batches.batch import Batch
from truefit.batches.batch_dim import BatchDim, rows_first
from truefit.core import torch_private, tree
from truefit.core.outside import Outside


@dataclass(frozen=True)
class BorrowedBatch(Batch):
    """Probes and micro-batches get copies of `data`. A step that runs once gets the user's own objects."""

    is_borrowed: bool = True
    original: Any = None
    detached: Sequence[tuple[Tensor, Tensor]] = ()

    @classmethod
    def of(cls, data: Any, batch_dim: BatchDim) -> Self:
        """A graph behind the data is cut off, so that no probe or micro-batch goes through it."""
        pairs = {id(t): (t, t.detach().requires_grad_()) for t in tree.tensors(data) if t.requires_grad}
        own = tree.map_tensors(lambda t: pairs[id(t)][1] if id(t) in pairs else t, data) if pairs else data
        with torch.enable_grad():
            return cls(rows_first(own, batch_dim), original=rows_first(data, batch_dim), detached=[*pairs.values()])

    def upstream(self) -> list[tuple[Tensor, Tensor]]:
        return [(source, leaf.grad) for source, leaf in self.detached if leaf.grad is not None]

    @contextmanager
    def for_one_pass(self, device: torch.device) -> Iterator[Batch]:
        """If the pass fails, they are put back."""
        tensors = tree.tensors(self.original)
        if any(tensor.device != device for tensor in tensors):
            yield self
            return
        saved = [(t, t.detach().clone(), torch_private.version(t), t.requires_grad) for t in tensors]
        containers = Outside([], (), data=self.original)
        try:
            yield _Lent(self.original, self.rows, is_borrowed=True)
        except BaseException:
            containers.restore()
            for tensor, values, version, required_grad in saved:
                if torch_private.version(tensor) != version and tensor.shape == values.shape:
                    tensor.data.copy_(values)
                if tensor.is_leaf and tensor.requires_grad and not required_grad:
                    tensor.requires_grad_(False).grad = None
            raise


@dataclass(frozen=True)
class _Lent(Batch):
    def on(self, device: torch.device) -> Any:
        return self.data


def watch_writes(data: Any) -> Callable[[], bool]:
    """Tells afterwards whether a tensor of the data has been changed in place, or another has been put into it."""
    before: dict[Tensor, int | None] = {tensor: torch_private.version(tensor) for tensor in tree.tensors(data)}
    return lambda: any(before.get(tensor, -1) != torch_private.version(tensor) for tensor in tree.tensors(data))
