"""Weights that one replica keeps, and lends to the others for as long as a block runs."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from truefit.core import torch_private
from truefit.core.structure import forward_replaced
from truefit.distributed.all_reduce import add_gradients
from truefit.distributed.local_weights import LocalWeights, flat_bytes
from truefit.distributed.lockstep import Lockstep, Want

_REST = 0  # the group of the parameters that belong to no one block


class _Borrowed(NamedTuple):
    """What autograd keeps in place of a view of a lent weight."""

    group: int
    parameter: Tensor
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class Shards:
    def __init__(self, local_weights: LocalWeights, lockstep: Lockstep) -> None:
        self._world, layout = local_weights.world, local_weights.layout
        stage = self._world.rank % layout.stages
        self._peers, self._local_weights, self._lockstep = layout.peers(stage), local_weights, lockstep
        blocks = [name for name, own in layout.stage_of.items() if own == stage]
        self._blocks = {group: layout.blocks[name] for group, name in enumerate(blocks, 1)}
        groups = {name: group for group, name in enumerate(blocks, 1)}
        self._groups: list[list[Tensor]] = [[] for _ in range(len(blocks) + 1)]
        self._owners: dict[Tensor, int] = {}
        for name, parameter in local_weights.parameters.items():
            if name in layout.owner and stage in layout.needed_on[name]:
                self._groups[groups.get(layout.lent_with.get(name, "."), _REST)].append(parameter)
                self._owners[parameter] = self._peers[layout.owner[name]]
        lockstep.services |= {Want.WEIGHTS: self._fetch, Want.HAND_IN: self._hand_in}
        self._totals: dict[Tensor, Tensor] = {}
        self._lent: dict[int, tuple[int, Tensor]] = {}  # by the address of their memory
        self._in_hand: tuple[int, dict[Tensor, Tensor]] | None = None  # what the backward pass is working on
        self._loan = ExitStack()
        self._in_passes = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """It goes around the blocks before recomputation does, which then borrows their weights again."""
        with ExitStack() as stack:
            for group, block in self._blocks.items():
                stack.enter_context(forward_replaced(block, self._wrap(group, block.forward)))
            yield

    @contextmanager
    def sweeping(self) -> Iterator[None]:
        self._totals.clear()
        self._in_passes = True
        try:
            with self.rest_lent(), saved_tensors_hooks(self._pack, self._unpack):
                yield
        finally:
            self._in_passes, self._in_hand = False, None
            self._loan.close()

    @contextmanager
    def rest_lent(self) -> Iterator[None]:
        with _swapped(self._fetch(_REST)):
            yield

    def end_pass(self) -> None:
        """Hands in the gradients of the block that the backward pass has left."""
        if self._in_hand is not None:
            group, self._in_hand = self._in_hand[0], None
            self._loan.close()
            self._lockstep.ask(Want.HAND_IN, group)

    def settle(self) -> None:
        """Leaves each gradient with its owner."""
        for group in range(len(self._groups)):
            self._hand_in(group)
        while self._totals:
            parameter, total = self._totals.popitem()
            parameter.grad = total.to(parameter.dtype)

    def _wrap(self, group: int, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def borrowing(*args: Any, **kwargs: Any) -> Any:
            if not self._in_passes:
                return forward(*args, **kwargs)
            with ExitStack() as stack:
                with torch_private.function_modes_off():
                    again = torch_private.in_backward()
                    values = self._for_backward(group) if again else self._lockstep.ask(Want.WEIGHTS, group)
                    self._lent = {value.data_ptr(): (group, parameter) for parameter, value in values.items()}
                    stack.callback(self._lent.clear)
                    stack.callback(torch.clear_autocast_cache)  # it would keep a copy of every block
                    stack.enter_context(_swapped(values))
                return forward(*args, **kwargs)

        return borrowing

    def _for_backward(self, group: int) -> dict[Tensor, Tensor]:
        if self._in_hand is None or self._in_hand[0] != group:
            self.end_pass()
            self._in_hand = group, self._lockstep.ask(Want.WEIGHTS, group)
            # A recomputation keeps a frozen parameter itself, and not a view of its values.
            self._loan.enter_context(_swapped(self._in_hand[1]))
        return self._in_hand[1]

    def _pack(self, tensor: Tensor) -> Any:
        with torch_private.function_modes_off():
            dense = tensor.layout == torch.strided and not tensor.is_nested
            lent = self._lent.get(tensor.untyped_storage().data_ptr()) if dense else None
            if lent is None or lent[1].dtype != tensor.dtype:
                return tensor.detach(), torch_private.version(tensor)
            return _Borrowed(*lent, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def _unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, _Borrowed):
            values = self._for_backward(packed.group)[packed.parameter]
            return values.as_strided(packed.shape, packed.stride, packed.offset)
        tensor, version = packed
        if torch_private.version(tensor) != version:  # autograd leaves this check to the hooks
            raise RuntimeError(
                f"A tensor of shape {tuple(tensor.shape)} that the backward pass needs has been modified by an "
                "inplace operation."
            )
        return tensor

    def _fetch(self, group: int) -> dict[Tensor, Tensor]:
        values = {}
        for parameter in self._groups[group]:
            owner = self._owners[parameter]
            values[parameter] = self._local_weights.buffer_for(parameter, sending=owner == self._world.rank)
            self._world.broadcast(flat_bytes(values[parameter]), owner, self._peers)
        return values

    @torch.no_grad()
    def _hand_in(self, group: int) -> None:
        trained = [parameter for parameter in self._groups[group] if parameter.requires_grad]
        add_gradients(self._world, self._peers, trained, [self._owners[parameter] for parameter in trained])
        for parameter in trained:
            if (gradient := parameter.grad) is not None:
                if parameter in self._totals:
                    self._totals[parameter] += gradient
                else:
                    self._totals[parameter] = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
                parameter.grad = None


@contextmanager
def _swapped(values: dict[Tensor, Tensor]) -> Iterator[None]:
    before = {parameter: parameter.data for parameter in values}
    try:
        for parameter, value in values.items():
            parameter.data = value
        yield
    finally:
        for parameter, value in before.items():
            parameter.data = value
