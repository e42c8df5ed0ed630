"""Blocks that are worked out from other offloaded values as they are read, and so take no disk."""

from torch import Tensor

from truefit.core.absent import Offloaded
from truefit.offload.blocks import Block
from truefit.offload.storage import TILE, Storage

_FEW = 2**17  # elements. Larger temporaries leave holes of hundreds of megabytes in the heap during an export


class Joined(Block):
    """Each part is cut into so many `runs`, and they take turns."""

    def __init__(self, parts: list[Storage], runs: int) -> None:
        self._parts, self._lengths = parts, [part.count // runs for part in parts]
        self.sources = tuple(dict.fromkeys(file for part in parts for file in part.sources))

    def read(self, start: int, out: Tensor) -> None:
        while len(out):
            run, place = divmod(start, sum(self._lengths))
            number = 0
            while place >= self._lengths[number]:
                place, number = place - self._lengths[number], number + 1
            first, count = run * self._lengths[number] + place, min(self._lengths[number] - place, len(out), TILE)
            out[:count].copy_(self._parts[number].read(first, first + count))
            start, out = start + count, out[count:]


class PlusProduct(Block):
    """A matrix plus the product of two thin ones, worked out as it is read."""

    def __init__(self, matrix: Offloaded, left: Tensor, right: Tensor, scale: float) -> None:
        self._matrix, self._left, self._right = matrix.detach().clone(), left.detach().clone(), right.detach().clone()
        self._scale, self.sources = scale, matrix.backing.sources

    def read(self, start: int, out: Tensor) -> None:
        width = self._matrix.shape[1]
        for part in out.split(max(_FEW, width)):
            rows = slice(start // width, -(-(start + len(part)) // width))
            values = (self._matrix[rows] + self._left[rows] @ self._right * self._scale).to(self._matrix.dtype)
            part.copy_(values.flatten()[start % width :][: len(part)])
            start += len(part)
