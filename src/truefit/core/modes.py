"""Switching between training and evaluation through each module's own `train`, which may do more than set a flag.

loralib's layers, for one, fold their update into the weight in `train(False)` and take it out in `train(True)`.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

from truefit.core import tree
from truefit.core.absent import Offloaded, is_absent, is_strided, memory_behind
from truefit.core.places import binding
from truefit.core.torch_private import TorchDispatchMode, written_arguments

_MOST_BYTES_IN_MEMORY = 4_000_000


def set_modes(modules: Sequence[nn.Module], modes: Sequence[bool]) -> None:
    """Parents must come before their children, as in `modules()`, since `train` sets all that is below it."""
    for _ in range(2):  # a shared module is set once more by its second parent
        for module, mode in zip(modules, modes, strict=True):
            if module.training != mode:
                module.train() if mode else module.eval()
                module.training = mode


def adopt_modes(modules: Sequence[nn.Module], modes: Sequence[bool]) -> None:
    """For weights from a model that was in these modes, which must not be folded a second time."""
    if _modes(modules) != list(modes):
        with ExitStack() as undo:
            _switch(modules, undo, partial(set_modes, modules, modes))


@contextmanager
def modes_tried(modules: Sequence[nn.Module], roots: Sequence[nn.Module], *, training: bool) -> Iterator[None]:
    """Inside, `roots` are in this mode. Afterwards `modules` are in their old ones, with the very same weights.

    Folding and unfolding rounds, so what the two switches write is put back.
    """

    def enter() -> None:
        for root in roots:
            if not training and any(map(is_absent, root.parameters())):  # nothing can be folded into those
                for module in root.modules():
                    module.training = False
            else:
                root.train() if training else root.eval()

    modes = _modes(modules)
    with ExitStack() as undo:
        try:
            if roots:
                _switch(modules, undo, enter)
            yield
        finally:
            if _modes(modules) != modes:
                _switch(modules, undo, partial(set_modes, modules, modes))


def switch_computes(root: nn.Module) -> bool:
    """Calls `root.eval()`, and stops it with True at the first operator that it would run."""
    try:
        with _NoOperators():
            root.eval()
    except _Computes:
        return True
    return False


class _Computes(BaseException):
    """It is no Exception, so that the user's code does not catch it."""


class _NoOperators(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not getattr(op, "is_view", False):
            raise _Computes
        return op(*args, **(kwargs or {}))


def _modes(modules: Sequence[nn.Module]) -> list[bool]:
    return [module.training for module in modules]


def _switch(modules: Sequence[nn.Module], undo: ExitStack, switch: Callable[[], None]) -> None:
    """Adds to `undo` what takes back the changes that `switch` makes to parameters and buffers."""
    own = {tensor for module in modules for tensor in (*module.parameters(False), *module.buffers(False))}
    tensors = [tensor for tensor in own if is_strided(tensor)]
    before = [binding("", tensor) for tensor in tensors]
    try:
        with _OldValues(tensors, undo):
            switch()
    finally:
        for place in before:
            if place.change():
                undo.callback(place.restore)


class _OldValues(TorchDispatchMode):
    """They wait in a file: the folded weights may be most of the model, and a probe has no room for a copy."""

    def __init__(self, tensors: list[Tensor], undo: ExitStack) -> None:
        super().__init__()
        self._undo = undo
        self._file: IO[bytes] = undo.enter_context(tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY))  # noqa: SIM115
        self._unwritten: dict[Any, list[Tensor]] = {}
        for tensor in tensors:
            self._unwritten.setdefault(memory_behind(tensor), []).append(tensor.data)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for written in filter(is_strided, tree.tensors(list(written_arguments(op, args, kwargs or {})))):
            for data in self._unwritten.pop(memory_behind(written), []):
                if isinstance(data, Offloaded):
                    self._undo.callback(data.copy_, data.clone())
                    continue
                self._undo.callback(self._put_back, data, self._file.tell())
                self._file.write(data.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return op(*args, **(kwargs or {}))

    def _put_back(self, data: Tensor, offset: int) -> None:
        self._file.seek(offset)
        saved = np.frombuffer(bytearray(self._file.read(data.nbytes)), np.uint8)
        data.copy_(torch.from_numpy(saved).view(data.dtype).view(data.shape))
