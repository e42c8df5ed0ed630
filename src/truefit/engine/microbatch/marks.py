"""What the Tracker knows of each tensor."""

import enum
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor, nn

from truefit.core.absent import is_dense
from truefit.core.torch_private import function_modes_off, modes_off
from truefit.engine.head.logits import Logits
from truefit.engine.microbatch.owners import Owners, joins_rows


class Kind(enum.IntEnum):
    """What a tensor holds. Of several arguments, the highest decides."""

    ROWS = 0  # each element is from one row, or from none
    POSITIONS = 1  # of rows, such as `arange(len(x))`, which may route them
    SUM = 2  # over rows
    MIXED = 3


@dataclass
class Mark:
    """`learned` is whether a weight has gone into it, and `picked` whether its size depends on the rows' values."""

    kind: Kind = Kind.ROWS
    cause: str = ""
    owners: Owners | None = None
    learned: bool = False
    picked: bool = False


@dataclass
class _Memory:
    """The mark of a storage, with an owner for each `unit` of bytes. Views and writes through them then just work."""

    mark: Mark
    unit: int

    def owners(self, tensor: Tensor) -> Owners | None:
        """With one more dimension, for the two halves of a complex number."""
        if self.mark.owners is None or not tensor.numel():
            return None
        width = max(tensor.element_size() // self.unit, 1)
        strides = (*(stride * width for stride in tensor.stride()), 1)
        start = self.mark.owners[int(tensor.storage_offset()) * width :]
        return np.lib.stride_tricks.as_strided(start, (*tensor.shape, width), strides)


class Marks:
    def __init__(self) -> None:
        self._memory: WeakKeyDictionary[Any, _Memory] = WeakKeyDictionary()

    def read(self, tensor: Tensor) -> Mark:
        if isinstance(tensor, Logits):
            return self._of_logits(tensor)
        with function_modes_off():
            if not is_dense(tensor) or (memory := self._memory.get(tensor.untyped_storage())) is None:
                return Mark(learned=isinstance(tensor, nn.Parameter))
            if tensor.element_size() < memory.unit and memory.mark.owners is not None:
                return Mark(Kind.MIXED, "the bytes of a tensor are read as another type")
            owners = memory.owners(tensor)
        return replace(memory.mark, owners=None if owners is None else owners[..., 0])

    def write(self, tensor: Tensor, mark: Mark) -> None:
        """Of a dense tensor. One that is a part of its storage adds to what is known of that."""
        storage, unit = tensor.untyped_storage(), tensor.element_size() // (1 + tensor.is_complex())
        memory = self._memory.get(storage)
        if memory is None or tensor.numel() * tensor.element_size() >= storage.nbytes():
            memory = self._memory[storage] = _Memory(Mark(picked=mark.picked), unit)
        kept = memory.mark
        kept.learned |= mark.learned
        if mark.kind > kept.kind:
            kept.kind, kept.cause = mark.kind, mark.cause
        if mark.owners is not None and kept.owners is None:
            kept.owners = np.zeros(storage.nbytes() // memory.unit, np.uint8)
        if kept.kind is Kind.SUM and kept.owners is not None:
            kept.kind, kept.cause = Kind.MIXED, f"{kept.cause}, and the result is written among them"
        if kept.kind:
            kept.owners = None
        elif (owners := memory.owners(tensor)) is not None:
            owners[...] = 0 if mark.owners is None else np.asarray(mark.owners)[..., None]

    def describe(self, tensor: Tensor) -> tuple[int, str, Any, bool]:
        """For another stage. Of owners that repeat along a dimension, one is enough."""
        owners = (mark := self.read(tensor)).owners
        for dim in range(0 if owners is None else owners.ndim):
            if owners is not None and (owners == (first := owners.take([0], dim))).all():
                owners = first
        return int(mark.kind), mark.cause, None if owners is None else owners.tolist(), mark.learned

    def adopt(self, tensor: Tensor, description: Any) -> None:
        kind, cause, owners, learned = description
        with modes_off():
            if is_dense(tensor):
                self.write(
                    tensor, Mark(Kind(kind), cause, None if owners is None else np.array(owners, np.uint8), learned)
                )

    def _of_logits(self, logits: Logits) -> Mark:
        if logits.projection.made:
            return self.read(logits.made)
        mark = self.read(logits.projection.hidden)
        if mark.owners is None:
            return mark
        with modes_off():
            owners = np.bitwise_or.reduce(mark.owners, axis=-1).ravel()[logits.positions.cpu().numpy()]
        return Mark(Kind.MIXED, "the output layer works across the rows") if joins_rows(owners) else Mark(owners=owners)
