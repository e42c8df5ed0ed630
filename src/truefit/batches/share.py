"""A batch of which a replica has loaded only its own rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truefit.batches.batch import Batch
from truefit.core import tree
from truefit.core.errors import DataError


def portion(count: int, index: int, parts: int) -> range:
    """One of several runs that cover `range(count)`. They differ by one at most, and the longer come first."""
    size, longer = divmod(count, parts)
    start = index * size + min(index, longer)
    return range(start, start + size + (index < longer))


@dataclass(frozen=True)
class Share(Batch):
    """`samples` are those of the whole batch, and `data` is what `default_collate` made of the `own` ones."""

    own: range = range(0)
    indices: str = ""  # those of the whole batch, for the replicas to compare

    @property
    def rows(self) -> int:
        assert self.samples is not None
        return self.samples

    def take(self, rows: slice | Sequence[int]) -> Batch:
        """Another replica's rows come without data."""
        chosen = range(self.rows)[rows] if isinstance(rows, slice) else rows
        if chosen[0] not in self.own:
            return Batch(None, len(chosen), frozenset())
        shifted = slice(chosen[0] - self.own.start, chosen[-1] + 1 - self.own.start)
        return Batch(self.data, len(self.own)).take(shifted)


def joined(parts: list[Any]) -> Any:
    """What `default_collate` would have made of all the parts' samples."""
    first = parts[0]
    if isinstance(first, Tensor):
        if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
            raise DataError(
                f"Samples of the shapes {' and '.join(map(str, sorted(shapes)))} cannot be stacked. Give the Task a "
                "collate function that pads or converts them."
            )
        return torch.cat(parts)
    if isinstance(first, list | tuple) and first and isinstance(first[0], str | bytes):
        return type(first)(text for part in parts for text in part)
    columns = [dict(tree.children(part) or ()) for part in parts]
    return tree.rebuild(first, [(key, joined([column[key] for column in columns])) for key in columns[0]])
