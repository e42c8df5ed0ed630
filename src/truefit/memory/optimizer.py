"""What an optimizer will take. Its state appears only in the first update, so a small twin is stepped instead."""

import inspect
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from truefit.core import tree
from truefit.core.absent import Offloaded
from truefit.core.optimizers import optimizers_in, set_mode
from truefit.memory.ledger import Ledger
from truefit.offload.optimizer import TileCheck, state_of

_STAND_INS = 8
_SIDE = 64
_LIBRARIES = ("torch.", "truefit.", "transformers.", "schedulefree.")
_LIKE_ADAM = (2.0, 2.0, False, False)


@dataclass(frozen=True)
class OptimizerMemory:
    state: int
    temporary: int  # during a step
    works_in_tiles: bool = False  # whether it has been seen to need no offloaded tensor whole


def optimizer_memory(optimizer: Optimizer, sparse: Container[Tensor] = frozenset()) -> OptimizerMemory:
    """A step touches few rows of the parameters whose gradients are `sparse`."""
    each = [_memory_of(member, sparse) for member in optimizers_in(optimizer)]  # they step one after the other
    state, temporary = sum(memory.state for memory in each), max(memory.temporary for memory in each)
    return OptimizerMemory(state, temporary, all(memory.works_in_tiles for memory in each))


def _memory_of(optimizer: Optimizer, sparse: Container[Tensor]) -> OptimizerMemory:
    state = temporary = 0.0
    ratios: dict[str, tuple[float, float, bool, bool]] = {}
    for group in optimizer.param_groups:
        if trained := [parameter for parameter in group["params"] if parameter.requires_grad]:
            sizes = [parameter.nbytes for parameter in trained]
            key = repr({name: value for name, value in group.items() if name not in ("params", "lr", "param_names")})
            if key not in ratios:
                ratios[key] = _ratios(type(optimizer), group, trained[0])
            kept, passing, all_at_once, _ = ratios[key]
            state += kept * sum(sizes)
            sizes = [0, *(parameter.nbytes for parameter in trained if parameter not in sparse)]
            # One by one, the last temporary of a parameter is still alive while those of the next are made.
            *_, second, largest = sorted([0, *sizes])
            one_by_one = passing * largest if passing <= 1 else (passing - 1) * largest + second
            temporary = max(temporary, passing * sum(sizes) if all_at_once else one_by_one)
    return OptimizerMemory(round(state), round(temporary), all(ratio[3] for ratio in ratios.values()))


def state_bytes(optimizer: Optimizer) -> int:
    """What it has in memory now."""
    return _bytes(tensor for tensor in state_of(optimizer) if not isinstance(tensor, Offloaded))


def _ratios(kind: type[Optimizer], group: dict[str, Any], like: Tensor) -> tuple[float, float, bool, bool]:
    """State and temporaries in units of the parameters, whether those of all exist at once, and whether tiles do."""
    # The user's own class may count its steps, or wrap a real optimizer. Only a library's is stepped.
    known = next(base for base in kind.__mro__ if base.__module__.startswith(_LIBRARIES))
    stand_ins = [like.new_ones(_SIDE, _SIDE).requires_grad_() for _ in range(_STAND_INS)]
    for stand_in in stand_ins:
        stand_in.grad = torch.ones_like(stand_in)
    accepted = inspect.signature(known).parameters
    try:
        twin = known(stand_ins, **{name: group[name] for name in group if name in accepted and name != "params"})
        set_mode(twin, training=True)
        twin.step()
        with Ledger() as ledger, TileCheck(_SIDE * _SIDE) as tiles:
            twin.step()
    except Exception:
        return _LIKE_ADAM
    passing = ledger.trace().peak() / stand_ins[0].nbytes
    all_at_once = passing >= _STAND_INS
    kept = _bytes(t for t in tree.tensors(list(twin.state.values())) if t.numel() > 1) / _bytes(stand_ins)
    in_tiles = tiles.suffice and kind.step is getattr(known, "step", None)
    return kept, passing / _STAND_INS if all_at_once else passing, all_at_once, in_tiles


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor.layout == torch.strided)
