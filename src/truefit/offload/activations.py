"""Tensors that wait for the backward pass, one level down."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from truefit.core import torch_private
from truefit.core.absent import is_dense
from truefit.core.errors import PlanError
from truefit.offload.blocks import Block
from truefit.offload.storage import Tier


class Saved:
    """A tensor that the backward pass will need. `alias` has no memory while it is away.

    Autograd keeps an operator's input itself, and so follows `.data = ...`. So does this, while `is_original`.
    """

    def __init__(self, alias: Tensor, *, is_original: bool = False) -> None:
        self.alias, self.version, self.is_original = alias, torch_private.version(alias), is_original
        self._away: tuple[_Away, int, torch.Size, tuple[int, ...]] | None = None

    def leave_for(self, away: "_Away") -> None:
        alias = self.alias
        self._away = away, int(alias.storage_offset()), alias.shape, alias.stride()
        alias.data = alias.new_empty(0)

    def tensor(self) -> Tensor:
        if self._away is None:
            return self.alias
        memory = self._away[0].memory()
        with torch_private.modes_off():
            return self.alias.new_empty(0).set_(memory, *self._away[1:])

    def bring_back(self) -> None:
        if self._away is not None:
            self.alias.data, self._away = self.tensor(), None


class _Away:
    """The bytes of one storage. Several saved tensors may be views of them."""

    def __init__(self, block: Block, size: int, device: torch.device, earlier: Callable[[], "_Away | None"]) -> None:
        self._block, self._size, self._device = block, size, device
        self._earlier = earlier
        self._back: Callable[[], torch.UntypedStorage | None] = lambda: None

    def memory(self) -> torch.UntypedStorage:
        if (memory := self._back()) is None:
            flat = torch.empty(self._size, dtype=torch.uint8, device=self._device)  # where a probe can see it
            with torch_private.modes_off():
                if earlier := self._earlier():  # the backward pass will most likely ask for it next
                    earlier._block.read_ahead(0, earlier._size)
                self._block.read(0, flat)
                self._back = weakref.ref(memory := flat.untyped_storage())
        return memory


class Activations:
    """A saved tensor leaves only once nothing else has its memory, so it has every change that a plain pass sees.

    Attributes:
        size: the bytes that have left.
    """

    def __init__(self, tier: Tier) -> None:
        self._tier, self.size = tier, 0
        self._waiting: list[weakref.ref[Saved]] = []
        self._last: Callable[[], _Away | None] = lambda: None

    @contextmanager
    def offloaded(self) -> Iterator[None]:
        try:
            with saved_tensors_hooks(self._pack, _unpack):
                yield
        except RuntimeError as error:
            if "support saved tensor hooks" not in str(error):
                raise
            raise PlanError(
                'Activations cannot be offloaded under torch.func\'s grad, vjp or jacrev. Leave "activations" out.'
            ) from error

    def add(self, alias: Tensor, *, is_original: bool = False) -> Saved:
        saved = Saved(alias, is_original=is_original)
        movable = is_dense(alias) and alias.device == self._tier.device and not (alias.is_conj() or alias.is_neg())
        if movable and alias.ndim and alias.numel() and not alias.is_quantized:
            self._waiting.append(weakref.ref(saved))
        return saved

    def send_away(self) -> None:
        with torch_private.modes_off():
            by_memory: dict[int, list[Saved]] = {}
            waiting = list(filter(None, (reference() for reference in self._waiting)))
            _let_go_of_originals(waiting)
            for saved in waiting:
                by_memory.setdefault(id(saved.alias.untyped_storage()), []).append(saved)
            self._waiting = []
            for users in by_memory.values():
                if any(saved.is_original for saved in users) or torch_private.memory_users(users[0].alias) > len(users):
                    self._waiting += map(weakref.ref, users)
                else:
                    self._send(users)

    def _send(self, users: list[Saved]) -> None:
        alias = users[0].alias
        flat = alias.new_empty(0, dtype=torch.uint8).set_(alias.untyped_storage())
        (block := self._tier.allocate(len(flat), torch.uint8)).write(0, flat)
        away = _Away(block, len(flat), flat.device, self._last)
        self._last, self.size = weakref.ref(away), self.size + len(flat)
        self._tier.written += len(flat)
        for saved in users:
            saved.leave_for(away)

    def _pack(self, tensor: Tensor) -> Saved:
        if torch_private.is_faking() or torch_private.in_function_transform():
            return Saved(tensor.detach())
        self.send_away()
        with torch_private.modes_off():
            is_weight = any(isinstance(each, nn.Parameter) for each in (tensor, torch_private.view_base(tensor)))
            node = tensor.grad_fn
            if node is not None and torch_private.node_number(node) == torch_private.next_node_number() - 1:
                return self.add(tensor.detach())  # the result of the operator that saves it, which would be a cycle
            return Saved(tensor) if is_weight else self.add(tensor, is_original=True)


def _let_go_of_originals(waiting: list[Saved]) -> None:
    """Of those that nothing else refers to, which shows in their dying."""
    originals = [(saved, weakref.ref(saved.alias)) for saved in waiting if saved.is_original]
    for saved, _ in originals:
        saved.alias = saved.alias.detach()
    for saved, reference in originals:
        original = reference()
        saved.alias, saved.is_original = saved.alias if original is None else original, original is not None


def _unpack(saved: Any) -> Tensor:
    if torch_private.version(saved.alias) != saved.version:  # autograd leaves this check to whoever has hooks
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation"
        )
    return saved.tensor()
