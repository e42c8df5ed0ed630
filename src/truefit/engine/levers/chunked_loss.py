"""The output layer and its cross-entropy run in chunks, so that the logits never exist. `engine/head` does the work."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from truefit.core.outside import HostedStep
from truefit.core.structure import find_blocks
from truefit.engine.head.layer import find_head, put_off
from truefit.engine.levers.bench import WORTH_A_CHANGE, Bench, Option
from truefit.engine.levers.lever import Lever
from truefit.task import Task

FEWEST_CLASSES = 1000
_LEAST_SHARE = 0.03  # of a pass's peak, that the logits take
_WORTH_CHUNKING = 1.03
_WORTH_PROBING_SECONDS = 30  # for the whole run


class ChunkedLoss(Lever):
    name = "chunked_loss"
    saves_memory = needs_grad_mode = fails_in_any_way = works_offloaded = True
    can_be_faked = False  # the chunks depend on the labels' values
    given_up = "The loss can no longer be taken in chunks, since {cause},"

    def prepare(self) -> None:
        if (head := find_head(self.task.model)) is None:
            self.refuse("needs an nn.Linear as the model's output layer")
        wrapped = find_blocks(self.task.model).values() if self.plan.recompute or self.plan.compile else ()
        self._head = None if any(head in block.modules() for block in wrapped) else head

    def training_pass(self) -> AbstractContextManager[None]:
        return self._put_off(training=not (isinstance(self.task.step, HostedStep) and self.task.step.evaluates))

    def validation_pass(self) -> AbstractContextManager[None]:
        return self._put_off(training=False) if _chunks_validation(self.task) else nullcontext()

    def _put_off(self, *, training: bool) -> AbstractContextManager[Any]:
        if self._head is None:
            return nullcontext()
        return put_off(self._head, training=training, has_room=not self.sized, mesh=self.mesh)

    @classmethod
    def is_probed(cls, task: Task, *, validation: bool, caches_gradients: bool) -> bool:
        return not caches_gradients and (not validation or _chunks_validation(task))

    @classmethod
    def suits(cls, bench: Bench) -> bool:
        head = find_head(bench.task.model)
        return head is not None and head.out_features >= FEWEST_CLASSES and not bench.forecast.caches_gradients

    @classmethod
    def propose(cls, bench: Bench, best: Option) -> Option | None:
        """It is timed on the same split, or else estimated. What it frees may then allow larger micro-batches."""
        trace, same_split = bench.trace(best.plan), cls.switched(best.plan)
        if trace is None or 0 < trace.output[0] < _LEAST_SHARE * trace.peak():
            return None
        if bench.is_long(best) and bench.can_afford_timing(best):
            gain = bench.gain(best, same_split)
        elif bench.steps * best.seconds > _WORTH_PROBING_SECONDS and bench.holds(best, same_split):
            gain = best.seconds / bench.option(same_split).seconds
        else:
            return None
        if gain * WORTH_A_CHANGE < 1 or (found := bench.search_with(cls.name)) is None:
            return None
        return found if gain * bench.option(same_split).seconds > _WORTH_CHUNKING * found.seconds else None


def _chunks_validation(task: Task) -> bool:
    """Metrics read the logits, and so may a module's own validation step."""
    return not task.metrics and task.recipe is None
