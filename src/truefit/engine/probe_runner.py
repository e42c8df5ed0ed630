"""The passes that planning makes: to measure a plan, and to find how it would split a batch."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from truefit.batches.batch import Batch
from truefit.core.copy_on_write import weights_guarded
from truefit.core.failures import is_out_of_memory
from truefit.core.plan import Plan
from truefit.core.state import Snapshot
from truefit.distributed.mesh import Retry
from truefit.engine.microbatch.method import Observer
from truefit.engine.microbatch.splitter import Splitter
from truefit.engine.runner import Runner

_FEWEST_FOR_CALLS = 6


class ProbeRunner(Runner):
    """A Runner's twin under another plan. Its trials leave that one's checks and scale as they are."""

    def __init__(self, runner: Runner, plan: Plan) -> None:
        super().__init__(runner.task, Plan(), runner.device, runner.optimizer)
        self.budget, self.keeps_logs, self.gradients = runner.budget, runner.keeps_logs, runner.gradients
        self.offloading, self.unforeseen = runner.offloading, runner.unforeseen
        self.checked_in_planning = runner.checked_in_planning
        self.use(plan, sized=True)

    def settle(self) -> None:
        """The weights stay where the planner has put them."""

    def offloaded_activations(self) -> int:
        """The bytes of those of the last pass."""
        return self.offloading.activations.size if "activations" in self.plan.offload else 0

    def rehearse(
        self,
        micro_batch: Batch,
        *,
        backward: bool = True,
        watched: bool = False,
        audit: bool = True,
        around_blocks: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """One micro-batch's passes, to measure them."""
        with (
            torch.set_grad_enabled(backward),
            self._training_pass() if backward else self.evaluator.with_levers(),
            self._checkpointing.applied(audit=audit),
            around_blocks(),
        ):
            outcome = (
                self.objective.watch(micro_batch, tolerant=True)[0] if watched else self.objective.run(micro_batch)
            )
            if backward and (loss := outcome.loss()).requires_grad:
                loss.backward(retain_graph=self.gradients.follow([loss]))

    def choose_way(self, batch: Batch, size: int) -> Splitter:
        """Finds how the batch would be split into micro-batches of `size` rows, on a few of them. It may be refused."""
        with self._or_a_slower_way(), self._for_a_trial():
            if self.splitter.calls is not None:
                self._find_calls(batch, size)
                return self.splitter
            self.splitter.check_if_due(batch, batch.split(size), self.gradients)
            if self.plan.check_rows == 1:  # what can be seen in single rows
                pair = batch.take(slice(2))
                self.splitter.method.forward(pair, pair.split(1), Observer())
        return self.splitter

    def can_trim(self, batch: Batch) -> bool:
        """Whether the batch has padding, and the check passes without it. It may also be refused."""
        self._inherit_checks()
        try:
            with self._for_a_trial():
                return self._trimmer.micro_batches(batch, self.gradients, 1.0, due=True, at_its_width=False) is not None
        except Exception as error:
            if self.splitter.gives_up_shortcuts(error):
                raise Retry from None
            raise

    @contextmanager
    def _for_a_trial(self) -> Iterator[None]:
        with torch.enable_grad(), self._training_pass(), self._checkpointing.applied(audit=False):
            yield

    def _find_calls(self, batch: Batch, size: int) -> None:
        """On a few micro-batches, whose rows may have to come in pairs, or be all there are."""
        few = batch.take(slice(_FEWEST_FOR_CALLS))
        for sample in (few, batch):
            start = Snapshot.of(self.task, self.device)
            try:
                with (
                    weights_guarded(self.task.model),
                    self.splitter.splitting_calls(sample.rows, min(size, few.rows - 1)),
                ):
                    self.objective.run(sample)
                break
            except Exception as error:
                if sample is batch or is_out_of_memory(error) or isinstance(error, Retry):
                    raise
                self.splitter.begin(check=True)  # what failed on too few rows may pass on all
            finally:
                start.restore()
        self.splitter.require_a_split_call()
