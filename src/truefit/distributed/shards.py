"""Sharded parameters: one replica owns each, and broadcasts it to the others for as long as its block runs."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from truefit.core import torch_private
from truefit.core.structure import forward_replaced
from truefit.distributed.all_reduce import reduce_gradients
from truefit.distributed.coordinator import Coordinator, Op
from truefit.distributed.local_weights import LocalWeights, flat_bytes

_ROOT = 0  # the group of the parameters that belong to no one block


class _WeightView(NamedTuple):
    """What autograd keeps in place of a view of a fetched weight."""

    group: int
    parameter: Tensor
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class Shards:
    def __init__(self, local_weights: LocalWeights, coordinator: Coordinator) -> None:
        self._world, layout = local_weights.world, local_weights.layout
        stage = self._world.rank % layout.stages
        self._peers, self._local_weights, self._coordinator = layout.peers(stage), local_weights, coordinator
        blocks = [name for name, own in layout.stage_of.items() if own == stage]
        groups = {name: group for group, name in enumerate(blocks, 1)}
        self._blocks = {group: layout.blocks[name] for name, group in groups.items()}
        self._groups: list[list[Tensor]] = [[] for _ in range(len(blocks) + 1)]
        self._owners: dict[Tensor, int] = {}
        for name, parameter in local_weights.parameters.items():
            if name in layout.owner and stage in layout.needed_on[name]:
                self._groups[groups.get(layout.fetched_with.get(name, "."), _ROOT)].append(parameter)
                self._owners[parameter] = self._peers[layout.owner[name]]
        coordinator.handlers |= {Op.FETCH_WEIGHTS: self._fetch, Op.REDUCE_GRADIENTS: self._reduce}
        self._totals: dict[Tensor, Tensor] = {}
        self._fetched: dict[int, tuple[int, Tensor]] = {}  # by the address of their memory
        self._backward_block: tuple[int, dict[Tensor, Tensor]] | None = None  # its group and weights
        self._backward_swap = ExitStack()
        self._active = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """It goes around the blocks before activation checkpointing does, whose replay then fetches them again."""
        with ExitStack() as stack:
            for group, block in self._blocks.items():
                stack.enter_context(forward_replaced(block, self._wrap(group, block.forward)))
            yield

    @contextmanager
    def active(self) -> Iterator[None]:
        self._totals.clear()
        self._active = True
        try:
            with self.root_unsharded(), saved_tensors_hooks(self._pack, self._unpack):
                yield
        finally:
            self._active, self._backward_block = False, None
            self._backward_swap.close()

    def root_unsharded(self) -> AbstractContextManager[None]:
        return _swapped(self._fetch(_ROOT))

    def end_pass(self) -> None:
        """Reduces the gradients of the block that the backward pass has left."""
        if self._backward_block is not None:
            group, self._backward_block = self._backward_block[0], None
            self._backward_swap.close()
            self._coordinator.request(Op.REDUCE_GRADIENTS, group)

    def reduce_to_owners(self) -> None:
        """Leaves each gradient with its owner."""
        for group in range(len(self._groups)):
            self._reduce(group)
        while self._totals:
            parameter, total = self._totals.popitem()
            parameter.grad = total.to(parameter.dtype)

    def _wrap(self, group: int, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def unsharded(*args: Any, **kwargs: Any) -> Any:
            if not self._active:
                return forward(*args, **kwargs)
            with ExitStack() as stack:
                with torch_private.function_modes_off():
                    again = torch_private.in_backward()
                    values = self._for_backward(group) if again else self._coordinator.request(Op.FETCH_WEIGHTS, group)
                    self._fetched = {value.data_ptr(): (group, parameter) for parameter, value in values.items()}
                    stack.callback(self._fetched.clear)
                    stack.callback(torch.clear_autocast_cache)  # it would keep a copy of every block
                    stack.enter_context(_swapped(values))
                return forward(*args, **kwargs)

        return unsharded

    def _for_backward(self, group: int) -> dict[Tensor, Tensor]:
        if self._backward_block is None or self._backward_block[0] != group:
            self.end_pass()
            self._backward_block = group, self._coordinator.request(Op.FETCH_WEIGHTS, group)
            # A checkpointed block keeps a frozen parameter itself, and not a view of its values.
            self._backward_swap.enter_context(_swapped(self._backward_block[1]))
        return self._backward_block[1]

    def _pack(self, tensor: Tensor) -> Any:
        with torch_private.function_modes_off():
            dense = tensor.layout == torch.strided and not tensor.is_nested
            fetched = self._fetched.get(tensor.untyped_storage().data_ptr()) if dense else None
            if fetched is None or fetched[1].dtype != tensor.dtype:
                group = next((group for group, _ in self._fetched.values()), None)
                return tensor.detach(), torch_private.version(tensor), group
            return _WeightView(*fetched, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def _unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, _WeightView):
            values = self._for_backward(packed.group)[packed.parameter]
            return values.as_strided(packed.shape, packed.stride, packed.offset)
        tensor, version, group = packed
        if group is not None:  # it may be the input of a checkpoint inside the block, whose replay reads the weights
            self._for_backward(group)
        if torch_private.version(tensor) != version:  # autograd leaves this check to the hooks
            raise RuntimeError(
                f"A tensor of shape {tuple(tensor.shape)} that the backward pass needs has been modified by an "
                "inplace operation."
            )
        return tensor

    def _fetch(self, group: int) -> dict[Tensor, Tensor]:
        owners, rank = self._owners, self._world.rank
        values = {p: self._local_weights.buffer_for(p, sending=owners[p] == rank) for p in self._groups[group]}
        self._world.broadcast_each([(flat_bytes(value), owners[p]) for p, value in values.items()], self._peers)
        return values

    @torch.no_grad()
    def _reduce(self, group: int) -> None:
        trained = [parameter for parameter in self._groups[group] if parameter.requires_grad]
        reduce_gradients(self._world, self._peers, trained, [self._owners[parameter] for parameter in trained])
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
