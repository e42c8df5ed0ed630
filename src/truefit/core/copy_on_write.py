"""Undoing writes to weights, with no copy of those that nothing writes to."""

import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from truefit.core import tree
from truefit.core.absent import is_dense, is_strided, memory_behind, view_of
from truefit.core.torch_private import PURE_VIEWS, TorchDispatchMode, written_arguments

_BATCH_NORMS = (torch.ops.aten.native_batch_norm.default, torch.ops.aten.cudnn_batch_norm.default)


@contextmanager
def weights_guarded(model: nn.Module) -> Iterator[dict[Tensor, Tensor]]:
    """Undoes writes to weights, as by `Embedding(max_norm=...)`, and to other tensors that were there before, such
    as a teacher's. The model's buffers and gradients are left alone. It yields the old value of each one written to.
    """
    guard = _CopyOnWrite(model)
    try:
        with guard:
            yield guard.copies
    finally:
        for tensor, value in reversed(guard.copies.items()):
            tensor.data.copy_(value)


class _CopyOnWrite(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.copies: dict[Tensor, Tensor] = {}
        self._owners: dict[int, list[Tensor]] = {}
        for parameter in model.parameters():
            self._owners.setdefault(id(memory_behind(parameter)), []).append(parameter)
        self._views: set[Hashable] = set()
        self._free: weakref.WeakSet[Any] = weakref.WeakSet()
        self._set_free([*model.buffers(), *(parameter.grad for parameter in model.parameters())])

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in PURE_VIEWS and is_dense(args[0]):
            return op(*args, **(kwargs or {}))
        # BatchNorm's kernels do not declare that they write to its statistics.
        statistics = args[3:5] if op in _BATCH_NORMS and args[5] else ()
        for written in (*written_arguments(op, args, kwargs or {}), *statistics):
            for tensor in tree.tensors(written):
                if is_strided(tensor) and not self._is_free(memory := memory_behind(tensor)):
                    for owner in self._owners.get(id(memory), [tensor.detach()]):
                        if (view := view_of(owner)) not in self._views:
                            self._views.add(view)
                            self.copies[owner] = owner.detach().clone()
        result = op(*args, **(kwargs or {}))
        given = [] if op is torch.ops.aten.lift_fresh.default else tree.tensors(args)
        old = {id(memory_behind(tensor)) for tensor in given if is_strided(tensor)}
        self._set_free([t for t in tree.tensors(result) if is_strided(t) and id(memory_behind(t)) not in old])
        return result

    def _set_free(self, tensors: list[Any]) -> None:
        self._free.update(memory_behind(tensor) for tensor in tensors if is_strided(tensor))

    def _is_free(self, memory: Any) -> bool:
        return memory in self._free or getattr(memory, "is_gradient", False)  # offloaded where no mode sees it
