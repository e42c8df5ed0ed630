"""The Trace of a pass through all of a model's repeated blocks, from that of a pass through four of them."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from truefit.memory.trace import Amounts, Positions, Trace

RUNS = 4  # the second is repeated. The third shows that they are alike, and the others take what is special to an end


@dataclass(frozen=True)
class Repeat:
    """A series of blocks, of which `count` more would have run.

    Attributes:
        forwards: the operators at which the second, third and fourth began.
        backwards: those at which the backward passes of the third, second and first began, if there were any.
        drawn: the bytes of one block's noise.
        offloaded: the bytes of its offloaded activations.
    """

    count: int
    forwards: tuple[int, ...]
    backwards: tuple[int, ...]
    drawn: float
    offloaded: float


def with_repeats(trace: Trace, repeats: list[Repeat]) -> Trace | None:
    """None if the blocks that ran prove not to be alike, as when their sizes depend on values."""
    if not all(_is_periodic(trace, starts) for each in repeats for starts in (each.forwards, each.backwards)):
        return None
    while repeats:
        insertion, repeats = _Insertion(repeats[0], len(trace.flops)), repeats[1:]
        trace, shift = insertion.made_in(trace), insertion.shifted
        repeats = [replace(each, forwards=shift(each.forwards), backwards=shift(each.backwards)) for each in repeats]
    return trace


def _is_periodic(trace: Trace, starts: tuple[int, ...]) -> bool:
    if len(starts) != RUNS - 1 or list(starts) != sorted(starts):
        return not starts
    first, second = (
        (trace.size[(start <= trace.born) & (trace.born < end)], trace.flops[start:end])
        for start, end in pairwise(starts)
    )
    return all(map(np.array_equal, first, second))


class _Insertion:
    """Copies of the second block's operators go in behind its forward pass, and before its backward pass."""

    def __init__(self, repeat: Repeat, end: int) -> None:
        self._repeat, self._end = repeat, end
        self._start, self._next, self._fourth = repeat.forwards
        self._third_back, self._back, self._first_back = repeat.backwards or (end + 2,) * 3
        self._forward, self._backward = self._next - self._start, self._first_back - self._back

    def shifted(self, positions: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(map(int, self._moved(np.array(positions, dtype=np.int64))))

    def made_in(self, trace: Trace) -> Trace:
        born, freed, count = trace.born, trace.freed, self._repeat.count
        is_own = ((self._start <= born) & (born < self._next)) | ((self._back <= born) & (born < self._first_back))
        # What a neighbour has made is freed by the copy next to it.
        is_by_last = ~is_own & (born >= self._next) & (self._back <= freed) & (freed <= self._first_back)
        is_by_first = ~is_own & (born < self._start) & (freed <= self._next)
        moved = np.where(is_by_first, freed, np.where(is_by_last, freed + count * self._forward, self._moved(freed)))
        copies = np.arange(count + 1)[:, None]
        start, end = self.shifted(trace.loss_span)
        all_born = np.concatenate([self._moved(born)[~is_own], self._in_copies(born[is_own], copies).ravel()])
        all_freed = np.concatenate([moved[~is_own], self._in_copies(freed[is_own], copies).ravel()])
        order = np.argsort(all_born, kind="stable")
        return replace(
            trace,
            born=all_born[order],
            freed=all_freed[order],
            size=np.concatenate([trace.size[~is_own], np.tile(trace.size[is_own], count + 1)])[order],
            flops=self._repeated(trace.flops),
            traffic=self._repeated(trace.traffic),
            gradients=self._repeated(np.diff(trace.gradients, prepend=0), after=1).cumsum(),
            drawn=trace.drawn + np.array([count * self._repeat.drawn, 0]),
            offloaded=trace.offloaded + count * self._repeat.offloaded,
            loss_span=(start, end),
        )

    def _moved(self, positions: Positions) -> Positions:
        steps = self._forward * (positions >= self._next) + self._backward * (positions >= self._back)
        return positions + self._repeat.count * steps

    def _in_copies(self, positions: Positions, copies: Positions) -> Positions:
        """For each copy of the block. Positions in it or in a neighbour move with it, and the others do not."""
        count, is_inside = self._repeat.count, positions < self._end
        forwards = is_inside & (positions <= self._fourth)
        backwards = is_inside & (self._third_back < positions) & (positions <= self._first_back + self._backward)
        back = positions + count * self._forward + (count - copies) * self._backward
        return np.where(forwards, positions + copies * self._forward, np.where(backwards, back, self._moved(positions)))

    def _repeated(self, amounts: Amounts, after: int = 0) -> Amounts:
        """Of a number for each operator, or for the moment `after` it."""
        start, next_, back, end = (at + after for at in (self._start, self._next, self._back, self._first_back))
        forward, backward = (np.tile(part, self._repeat.count) for part in (amounts[start:next_], amounts[back:end]))
        return np.concatenate([amounts[:next_], forward, amounts[next_:back], backward, amounts[back:]])
