"""A pass in which each size that depends on values is as large as the shapes allow."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truefit.core.failures import is_out_of_memory
from truefit.core.torch_private import is_faking
from truefit.memory.ledger import Ledger

aten = torch.ops.aten
_PUTS = ("index_put", "index_put_", "_index_put_impl_")
_UNBOUNDED = ("repeat_interleave", "bincount", "unique_dim", "unique_consecutive", "_local_scalar_dense")
_OTHERS = ("index", "nonzero", "masked_select", "_unique2", "_pack_padded_sequence", "rand")
_NAMES = {
    getattr(getattr(aten, name), overload): name
    for name in (*_PUTS, *_UNBOUNDED, *_OTHERS)
    for overload in getattr(aten, name).overloads()
    if overload in ("default", "Tensor")
}
_HIGH_DRAW = 0.999
_FAILURES_BORNE = 1  # code may fail on a single row whatever it selects


class NoWorstCase(BaseException):
    """The code counts on what it selects. It is no Exception, which a probe would put down to too few rows."""


@dataclass
class WorstCase:
    """What the probes of one Task have shown of its use of values.

    Attributes:
        is_assumed: whether passes are made for the worst case.
        matters: whether that has changed a size in any of them.
        reads_values: whether some size may depend on values and has been left as it came.
        routes: whether several masks have shared out the same elements, as among experts.
        failures: of passes in which a size had been changed.
    """

    is_assumed: bool = True
    matters: bool = False
    reads_values: bool = False
    routes: bool = False
    failures: int = 0

    def ledger(self, limit: float) -> Ledger:
        return _WorstCaseLedger(self, limit)


class _WorstCaseLedger(Ledger):
    """A selection repeats its last element until it has as many as its mask. So no code meets a made-up index."""

    def __init__(self, case: WorstCase, limit: float) -> None:
        super().__init__(limit)
        self._case, self._has_changed = case, False
        self._counts: dict[tuple[torch.Size, int], int] = {}
        self._taken: dict[torch.Size, tuple[Tensor, int]] = {}  # by the last masks that are disjoint, and how many

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        self._case.matters |= self._has_changed
        if self._has_changed and isinstance(error, Exception) and not is_out_of_memory(error):
            self._case.failures += 1
            if self._case.failures > _FAILURES_BORNE:
                raise NoWorstCase

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := _NAMES.get(op)) is None or not _depends_on_values(name, args) or is_faking():
            return super().__torch_dispatch__(op, types, args, kwargs)
        if name in _UNBOUNDED or not self._case.is_assumed:
            self._case.reads_values |= name != "rand" and name not in _PUTS
            return super().__torch_dispatch__(op, types, args, kwargs)
        if name in _PUTS:
            try:
                return super().__torch_dispatch__(op, types, args, kwargs)
            except RuntimeError:  # the values are those of a selection that has grown
                return super().__torch_dispatch__(op, types, (args[0], self._indices(args[1]), *args[2:]), kwargs)
        if name == "rand":  # LayerDrop skips a layer on a low draw
            return super().__torch_dispatch__(op, types, args, kwargs).fill_(_HIGH_DRAW)
        if name == "_unique2":
            return self._unique(types, args[0], *op(*args, **kwargs or {}))
        op, args = self._largest_call(name, op, args)
        return super().__torch_dispatch__(op, types, args, kwargs)

    def _largest_call(self, name: str, op: Any, args: Any) -> tuple[Any, tuple[Any, ...]]:
        if name == "index":
            return op, (args[0], self._indices(args[1]))
        if name == "nonzero":
            return aten.clone.default, (self._positions(args[0] != 0),)
        if name == "masked_select":
            values, mask = torch.broadcast_tensors(*args)
            return aten.index.Tensor, (values, self._indices([mask]))
        padded, lengths, batch_first = args
        longest = padded.shape[int(batch_first)]
        self._has_changed |= bool((lengths != longest).any())
        return op, (padded, torch.full_like(lengths, longest), batch_first)

    def _unique(self, types: Any, among: Tensor, values: Tensor, inverse: Tensor, counts: Tensor) -> tuple[Tensor, ...]:
        """Whole numbers are at most as many as their range has, which keeps a loop over classes short."""
        most = among.numel()
        if most and not among.is_floating_point():
            most = min(most, int(among.max()) - int(among.min()) + 1)
        self._has_changed |= most > len(values)
        counts = torch.cat([counts, counts.new_zeros(most - len(values))]) if len(counts) else counts
        record = super().__torch_dispatch__
        return tuple(record(aten.clone.default, types, (part,)) for part in (_repeated(values, most), inverse, counts))

    def _indices(self, indices: list[Tensor | None]) -> list[Tensor | None]:
        return [part for i in indices for part in (self._positions(i).unbind(1) if _is_mask(i) else [i])]

    def _positions(self, mask: Any) -> Tensor:
        """A mask gets the same count each time, as in its backward pass or a recomputation."""
        found = mask.nonzero()
        if (key := (mask.shape, hash(mask.cpu().numpy().tobytes()))) not in self._counts:
            self._counts[key] = mask.numel() if self._may_take_all(mask) and len(found) else len(found)
            self._case.reads_values |= not len(found) and not self._case.routes
        self._has_changed |= self._counts[key] > len(found)
        return _repeated(found, self._counts[key])

    def _may_take_all(self, mask: Tensor) -> bool:
        """Of experts that share out the elements, one may get them all, but not each. Either of two branches may."""
        taken, masks = self._taken.get(mask.shape, (None, 0))
        if taken is None or (taken & mask).any() or taken.all():
            self._taken[mask.shape] = mask.clone(), 1
            return True
        self._taken[mask.shape] = (taken := taken | mask), masks + 1
        self._case.routes = True
        return masks == 1 and bool(taken.all())


def _depends_on_values(name: str, args: Any) -> bool:
    if name == "index" or name in _PUTS:  # a mask beside other indices has to match their length
        given = [index for index in args[1] if index is not None]
        return len(given) == 1 and _is_mask(given[0])
    if name == "_local_scalar_dense":
        return args[0].dtype != torch.bool and not args[0].is_floating_point()
    if name == "rand":
        return all(side == 1 for side in args[0])
    return type(args[0]) is Tensor and args[0].layout == torch.strided and args[0].ndim > 0


def _is_mask(index: Tensor | None) -> bool:
    return type(index) is Tensor and index.dtype == torch.bool and index.ndim > 0


def _repeated(found: Tensor, count: int) -> Tensor:
    return torch.cat([found, found[-1:].expand(count - len(found), *found.shape[1:])]) if count > len(found) else found
