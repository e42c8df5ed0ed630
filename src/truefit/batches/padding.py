"""The padding at the ends of a batch's sequences, and micro-batches that leave it out."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from truefit.batches.batch import Batch
from truefit.core import tree

_SHORTEST = 2  # code treats a single position as a step of decoding, or squeezes it away


@dataclass(frozen=True)
class Padding:
    """A position of a row is padding if from there on every sequence holds its fill.

    That is a guess from values, which the Engine's check must bear out.

    Attributes:
        fills: by the position of a tensor in the batch. None is for position_ids, which just go along.
    """

    fills: dict[int, float | None]

    @classmethod
    def of(cls, batch: Batch) -> Self | None:
        """From the row whose end repeats itself for longest. Sequences are as wide as some tensor of integers."""
        tensors = tree.tensors(batch.data)
        rows = {
            n: t for n, t in enumerate(tensors) if t.ndim >= 2 and t.layout == torch.strided and len(t) == batch.rows
        }
        counting = batch.data.get("position_ids") if hasattr(batch.data, "get") else None
        fills: dict[int, float | None] = {}
        for width in {t.shape[1] for t in rows.values() if t.ndim == 2 and not t.is_floating_point()}:
            group = {n: t for n, t in rows.items() if t.shape[1] == width and t.numel() and not t.is_complex()}
            telling = {n: t.reshape(batch.rows, width, -1) for n, t in group.items() if t is not counting}
            if telling:
                lengths = _lengths([t != t[:, -1:, :1] for t in telling.values()])
                if lengths.min() <= width - _SHORTEST:
                    row = int(lengths.argmin())
                    fills |= {n: telling[n][row, -1, 0].item() if n in telling else None for n in group}
        return cls(fills) if fills else None

    def lengths(self, batch: Batch) -> dict[int, list[int]]:
        """For each width of sequence, the length of each row."""
        differing: dict[int, list[Tensor]] = {}
        for number, tensor in self._sequences(batch).items():
            if (fill := self.fills[number]) is not None:
                differing.setdefault(tensor.shape[1], []).append(tensor.reshape(*tensor.shape[:2], -1) != fill)
        return {width: _lengths(masks).clamp(min(_SHORTEST, width)).tolist() for width, masks in differing.items()}

    def trimmed(self, batch: Batch, *, spare: int = 0) -> Batch:
        """Without the positions that are padding in every row, but for `spare` of them."""
        ends = {width: max(lengths) + spare for width, lengths in self.lengths(batch).items()}
        sequences = set(map(id, self._sequences(batch).values()))

        def trim(tensor: Tensor) -> Any:
            return tensor[:, : ends.get(tensor.shape[1])].contiguous() if id(tensor) in sequences else tensor

        return replace(batch, data=tree.map_tensors(trim, batch.data))

    def micro_batches(self, batch: Batch, rows: float) -> list[Batch]:
        """Rows of like length together, trimmed. No micro-batch has more bytes than so many rows had before."""
        lengths, sequences = self.lengths(batch), self._sequences(batch).values()
        per_position = {w: sum(t.nbytes for t in sequences if t.shape[1] == w) / batch.rows / w for w in lengths}
        full = sum(batch.sizes) / batch.rows

        def size(run: list[int]) -> float:
            saved = sum(per_position[w] * (w - max(own[row] for row in run)) for w, own in lengths.items())
            return len(run) * (full - saved)

        runs: list[list[int]] = [[]]
        for row in sorted(range(batch.rows), key=lambda row: -size([row])):
            if runs[-1] and size([*runs[-1], row]) > math.nextafter(rows * full, math.inf):
                runs.append([])
            runs[-1].append(row)
        return [self.trimmed(batch.take(run)) for run in runs]

    def _sequences(self, batch: Batch) -> dict[int, Tensor]:
        return {n: t for n, t in enumerate(tree.tensors(batch.data)) if n in self.fills and t.ndim >= 2}


def _lengths(differing: list[Tensor]) -> Tensor:
    """One past the last position of each row at which any of the masks, which have three dimensions, is true."""
    marked = torch.stack([mask.any(2) for mask in differing]).any(0).cpu()
    return (marked * torch.arange(1, marked.shape[1] + 1)).amax(1)
