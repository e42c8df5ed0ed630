"""Micro-batches without their padding, for as long as the check shows that it changes nothing."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from truefit.batches.batch import Batch
from truefit.batches.padding import Padding
from truefit.core import tree
from truefit.core.errors import LeverFailed, Unsplittable
from truefit.core.failures import is_about_shapes
from truefit.core.plan import Plan
from truefit.distributed.mesh import Retry
from truefit.engine.gradients import Gradients
from truefit.engine.levers.bench import Bench, Option
from truefit.engine.levers.lever import Lever
from truefit.engine.microbatch.accumulate import Accumulation
from truefit.engine.microbatch.self_check import check
from truefit.engine.microbatch.splitter import Splitter
from truefit.engine.tracing.selections import Selections
from truefit.memory.weights import sparse_tables

_SPARE = 8  # positions of padding that a repeated check keeps, which makes it far cheaper than the first
_CHECK_ROWS, _MOST_SAMPLES = 3, 6
_WORTH_TRIMMING = 1.2


class Trim(Lever):
    """It chooses the micro-batches, which no context can, so the Runner calls a `Trimmer` itself."""

    name = "trim"
    works_offloaded, probed = True, False
    given_up = "The padding can no longer be trimmed, since {cause},"

    @classmethod
    def propose(cls, bench: Bench, best: Option) -> Option | None:
        """By estimate, among all the splits that were searched."""
        batch = bench.batch
        if bench.forecast.runs_twice or (padding := Padding.of(batch)) is None:
            return None

        @cache
        def cut(size: int) -> tuple[int, float]:
            micro_batches = padding.micro_batches(batch, size)
            return len(micro_batches), sum(sum(each.sizes) for each in micro_batches) / sum(batch.sizes)

        found = []
        for option in bench.options():
            plan, size = option.plan, option.plan.micro_batch or batch.rows
            if option.fits and plan.exact and plan.check_rows != 1 and size < batch.rows:
                seconds = bench.reshaped_seconds(option, *cut(size))
                found.append(replace(option, plan=cls.switched(plan), seconds=seconds, measured=False))
        found.sort(key=lambda option: option.seconds)
        fastest = next((option for option in found if bench.forecast.fits(option.plan)), None)
        if fastest is None or fastest.seconds * _WORTH_TRIMMING > best.seconds:
            return None
        fastest = bench.faster(fastest, fastest.plan, 1)  # with its own footprint
        return fastest if bench.can_trim(fastest.plan) else None


def cannot_trim(cause: str) -> LeverFailed:
    return LeverFailed(f"The padding cannot be trimmed: {cause}. Leave trim out.", Trim.name, cause)


def cause_of(error: Exception) -> str:
    return getattr(error, "cause", f"the model fails on shorter rows ({error})")


def may_be_from_trimming(error: Exception) -> bool:
    return isinstance(error, Unsplittable | AssertionError) or is_about_shapes(error)


class Trimmer:
    """It checks in full each batch whose `_extent` goes beyond those that it has checked.

    A model may change its ways at some length, as rotary embeddings that stretch do, and padding that is pooled
    with a row may matter to short rows alone.
    """

    def __init__(self, plan: Plan, splitter: Splitter) -> None:
        self._plan, self._splitter = plan, splitter
        self._padding: Padding | None = None
        self._extents: list[list[int]] = []
        self._selects = False  # whether `Selections` has found one along the padding

    def state_dict(self) -> dict[str, Any]:
        return {"fills": self._padding and self._padding.fills, "extents": self._extents}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._padding = Padding(state["fills"]) if state["fills"] else None
        self._extents = state.get("extents", [])

    def micro_batches(
        self, batch: Batch, gradients: Gradients, scale: float, *, due: bool, at_its_width: bool = True
    ) -> list[Batch] | None:
        """Checked micro-batches, or None if this batch is to be split as it is.

        Unless `at_its_width`, short rows will do for the check, since no update is made from them.
        """
        method, size = self._splitter.method, self._plan.micro_batch or batch.rows
        if type(method) is not Accumulation or method.tolerant or self._splitter.calls:
            raise cannot_trim("that needs a loss that is a sum of sums and means, and a model that keeps rows apart")
        # SparseAdam would not move the rows of a table that only the padding looks up.
        if self._selects or sparse_tables(method.objective.task.model):
            return None
        mesh = method.objective.mesh
        batch = mesh.whole(batch)
        widths = [tensor.shape[1] if tensor.ndim > 1 else 0 for tensor in tree.tensors(batch.data)]
        alike = any(len(extent) == len(_extent(widths, {})) for extent in self._extents)
        if (padding := self._padding if alike and self._padding else Padding.of(batch)) is None:
            return None
        if due or not alike or mesh.size == 1:  # several ranks would prove it anew at every update
            self._splitter.prove_if_due(batch, size, gradients)
        extent, known = _extent(widths, padding.lengths(batch)), self._extents if alike else []
        is_new = not any(_covers(each, extent) for each in known)
        if due or is_new or self._splitter.is_due:
            # With no mask the padding may reach further in each block, as through convolutions.
            has_mask = isinstance(batch.data, Mapping) and "attention_mask" in batch.data
            with self._splitter.for_a_check(batch, all_tokens=is_new and at_its_width, all_blocks=not has_mask) as own:
                if not self._check(own, padding, gradients, scale, in_full=is_new or own is not batch):
                    return None
            self._padding = padding
            if is_new:
                self._extents = [*(each for each in known if not _covers(extent, each)), extent]
        self._splitter.compare_at_size(batch, size)
        return mesh.split_trimmed(batch, padding, size)

    def _check(self, batch: Batch, padding: Padding, gradients: Gradients, scale: float, *, in_full: bool) -> bool:
        method = self._splitter.method

        def shows_something(sample: Batch) -> bool:
            selections, when_padded = Selections(), []

            def trim(micro_batch: Batch) -> Batch:
                when_padded.append(set(selections.sizes))
                return padding.trimmed(micro_batch)

            with selections:
                sample = sample if in_full else padding.trimmed(sample, spare=_SPARE)
                is_shown = check(method, sample, 1, gradients, scale, trim)
            self._selects |= any(method.objective.mesh.gather(is_shown and selections.sizes != when_padded[0]))
            return is_shown

        try:
            is_shown = all(any(map(shows_something, samples)) for samples in self._samples(batch, padding))
        except Exception as error:
            if self._splitter.gives_up_shortcuts(error):
                raise Retry from None
            if not may_be_from_trimming(error):
                raise
            cause = cause_of(error)
        else:
            is_shown &= not self._selects
            self._splitter.checks += is_shown
            self._splitter.is_due &= not is_shown
            return is_shown
        self._splitter.check_if_due(batch, batch.split(self._plan.micro_batch), gradients, scale)
        raise cannot_trim(f"it changes the update: {cause.partition(', so the model')[0]}")

    def _samples(self, batch: Batch, padding: Padding) -> Iterator[Iterator[Batch]]:
        """Of each series, the first sample with a target is checked.

        It has the shortest row with padding in every sequence, which is trimmed alone, and the longest such rows.
        """
        lengths, count = padding.lengths(batch), min(self._plan.check_rows or _CHECK_ROWS, _CHECK_ROWS)
        padded = [row for row in range(batch.rows) if all(own[row] < width for width, own in lengths.items())]
        padded.sort(key=lambda row: sum(own[row] for own in lengths.values()))
        others = [row for row in range(batch.rows) if row not in padded]

        def series(firsts: list[int]) -> Iterator[Batch]:
            for number, first in enumerate(firsts[:_MOST_SAMPLES] if count > 1 else ()):
                longest = padded[::-1][number * (count - 1) :]
                yield batch.take(list(dict.fromkeys([first, *longest, *padded, *others]))[:count])

        yield series(padded)
        # A model that strides over positions loses the last one of an odd length.
        odd = [row for row in padded if all(own[row] % 2 for own in lengths.values())]
        if odd and padded[0] != odd[0] and padded[-1] != odd[-1]:
            yield series(odd)


def _extent(widths: list[int], lengths: dict[int, list[int]]) -> list[int]:
    """How wide a batch is, how long its longest row, and how short its shortest. More is further out in each."""
    rows = list(map(sum, zip(*lengths.values(), strict=True))) or [0]
    return [*widths, max(rows), -min(rows)]


def _covers(extent: list[int], other: list[int]) -> bool:
    return all(map(operator.ge, extent, other))
