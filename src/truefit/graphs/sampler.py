"""Filling batches with as many graphs as have room."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import Sampler, SequentialSampler

from truefit.core.arguments import flag, whole_number
from truefit.core.errors import ConfigError, DataError
from truefit.core.protocols import is_map_style
from truefit.graphs.sizes import Limit, Part, checked_limit, limit_for, sizes_of


class StreamPackingSampler(Sampler[list[int]]):
    """A `batch_sampler` that takes graphs in order, and starts a new batch when the next has no room.

    A node and an edge stay free for each of the `max_num_graphs` that a batch does not fill, for the padding graphs.
    With a `FixedSizeCollater`, give it one graph, one node and one edge less than the fixed size.

    Args:
        data_source: the graphs. Each is read once, now, for its size.
        base_sampler: their order, such as a `RandomSampler`. Default: as they are.
        allow_skip_data: whether a graph that is too large by itself is left out. Otherwise it is a `DataError`.
    """

    def __init__(
        self,
        data_source: Any,
        max_num_graphs: int,
        max_num_nodes: Limit | None = None,
        max_num_edges: Limit | None = None,
        base_sampler: Iterable[int] | None = None,
        allow_skip_data: bool = False,
    ) -> None:
        if not is_map_style(data_source):
            raise ConfigError(f"data_source must be a data set or a list of graphs, not {type(data_source).__name__}.")
        self.max_num_graphs = whole_number("max_num_graphs", max_num_graphs)
        self.allow_skip_data = flag("allow_skip_data", allow_skip_data)
        self.base_sampler = SequentialSampler(data_source) if base_sampler is None else base_sampler
        limits = {
            kind: checked_limit(f"max_num_{kind}", limit, least=0)
            for kind, limit in (("nodes", max_num_nodes), ("edges", max_num_edges))
            if limit is not None
        }
        sizes = [sizes_of(data_source[number], f"Graph {number}") for number in range(len(data_source))]
        parts = [part for part in dict.fromkeys(part for size in sizes for part in size) if part.kind in limits]
        self._limits = tuple((part, limit_for(part, limits[part.kind], f"max_num_{part.kind}")) for part in parts)
        self._sizes = tuple(tuple(size.get(part, 0) for part in parts) for size in sizes)

    def __iter__(self) -> Iterator[list[int]]:
        batch: list[int] = []
        totals = [0] * len(self._limits)
        for index in self.base_sampler:
            sizes = list(self._sizes[index])
            if (excess := self._excess(sizes, 1)) is not None:
                if self.allow_skip_data:
                    continue
                part, size, room = excess
                raise DataError(
                    f"Graph {index} has {size} {part}, and max_num_{part.kind} leaves room for {room}, with one kept "
                    f"for each of {self.max_num_graphs - 1} more graphs. Raise it, or pass allow_skip_data=True."
                )
            totals = [total + size for total, size in zip(totals, sizes, strict=True)]
            if len(batch) == self.max_num_graphs or self._excess(totals, len(batch) + 1):
                yield batch
                batch, totals = [], sizes
            batch.append(int(index))
        if batch:
            yield batch

    def __len__(self) -> int:
        if not isinstance(self.base_sampler, SequentialSampler | list | tuple | range):
            raise TypeError("The number of batches depends on the order of the graphs, so it is not known ahead.")
        return sum(1 for _ in self)

    def _excess(self, sizes: list[int], graphs: int) -> tuple[Part, int, int] | None:
        """The first part that so many graphs have too much of, with its size and the room for it."""
        kept_free = self.max_num_graphs - graphs
        for size, (part, limit) in zip(sizes, self._limits, strict=True):
            if size > limit - kept_free:
                return part, size, max(limit - kept_free, 0)
        return None
