"""Micro-batches without their padding, for as long as the check shows that it changes nothing."""

from collections.abc import Iterator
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
    def __init__(self, plan: Plan, splitter: Splitter) -> None:
        self._plan, self._splitter = plan, splitter
        self._padding: Padding | None = None
        self._widths: list[int] = []  # the widest that have been checked in full, for each tensor of a batch

    def state_dict(self) -> dict[str, Any]:
        return {"fills": self._padding and self._padding.fills, "widths": self._widths}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._padding, self._widths = Padding(state["fills"]) if state["fills"] else None, state["widths"]

    def micro_batches(
        self, batch: Batch, gradients: Gradients, scale: float, *, due: bool, at_its_width: bool = True
    ) -> list[Batch] | None:
        """Checked micro-batches, or None if this batch is to be split as it is.

        Unless `at_its_width`, short rows will do for the check, since no update is made from them.
        """
        method, size = self._splitter.method, self._plan.micro_batch or batch.rows
        if type(method) is not Accumulation or method.tolerant or self._splitter.calls:
            raise cannot_trim("that needs a loss that is a sum of sums and means, and a model that keeps rows apart")
        mesh = method.objective.mesh
        batch = mesh.whole(batch)
        widths = [tensor.shape[1] if tensor.ndim > 1 else 0 for tensor in tree.tensors(batch.data)]
        alike = len(widths) == len(self._widths)
        if (padding := self._padding if alike and self._padding else Padding.of(batch)) is None:
            return None
        if due or not alike or mesh.size == 1:  # several ranks would prove it anew at every update
            self._splitter.prove_if_due(batch, size, gradients)
        # A model may change its ways beyond some length, as rotary embeddings that stretch do.
        wider = not alike or any(now > before for now, before in zip(widths, self._widths, strict=True))
        due |= self._splitter.is_due
        if due or wider:
            with self._splitter.for_a_check(batch, all_tokens=wider and at_its_width) as own:
                if not self._check(own, padding, gradients, scale, in_full=wider or own is not batch):
                    return None
            self._padding, self._widths = padding, list(map(max, widths, self._widths)) if alike else widths
        self._splitter.compare_at_size(batch, size)
        return mesh.split_trimmed(batch, padding, size)

    def _check(self, batch: Batch, padding: Padding, gradients: Gradients, scale: float, *, in_full: bool) -> bool:
        try:
            for sample in self._samples(batch, padding):
                sample = sample if in_full else padding.trimmed(sample, spare=_SPARE)
                if check(self._splitter.method, sample, 1, gradients, scale, padding.trimmed):
                    self._splitter.checks += 1
                    self._splitter.is_due = False
                    return True
        except Exception as error:
            if self._splitter.gives_up_shortcuts(error):
                raise Retry from None
            if not may_be_from_trimming(error):
                raise
            cause = cause_of(error)
        else:
            return False
        self._splitter.check_if_due(batch, batch.split(self._plan.micro_batch), gradients, scale)
        raise cannot_trim(f"it changes the update: {cause.partition(', so the model')[0]}")

    def _samples(self, batch: Batch, padding: Padding) -> Iterator[Batch]:
        """A few rows that have padding in every sequence, from the middle lengths on."""
        lengths, count = padding.lengths(batch), min(self._plan.check_rows or _CHECK_ROWS, _CHECK_ROWS)
        padded = [row for row in range(batch.rows) if all(own[row] < width for width, own in lengths.items())]
        padded.sort(key=lambda row: sum(own[row] for own in lengths.values()))
        # A model that strides over positions loses the last one of an odd length.
        odd = [row for row in padded if all(own[row] % 2 for own in lengths.values())] or padded
        others = [row for row in range(batch.rows) if row not in padded]
        for number in range(min(len(padded), _MOST_SAMPLES) if count > 1 else 0):
            first, start = odd[(len(odd) // 3 + number) % len(odd)], (len(padded) // 3 + number * count) % len(padded)
            yield batch.take(list(dict.fromkeys([first, *padded[start:], *padded[:start], *others]))[:count])
