"""The allocator's setting for as long as a BudgetGuard is in force, and the peak meanwhile."""

from contextlib import ExitStack

from truefit.engine.runner import Runner
from truefit.memory import heap
from truefit.memory.sampling import repeated, resident_memory

_SAMPLE_SECONDS = 0.02


class Allocator:
    """`budget` is what has been stated, or else what is free.

    Attributes:
        peak: the most resident bytes that a thread has seen under a stated budget. An accelerator's cap refuses what
            is beyond it, so there it stays 0.
    """

    def __init__(self, runner: Runner, budget: int, *, is_stated: bool) -> None:
        self._runner, self._budget, self._is_stated = runner, budget, is_stated
        self._stack, self.peak = ExitStack(), 0
        self._mark: int | None = None

    def close(self) -> None:
        """It is as the user had it."""
        self._stack.close()

    def follow_plan(self, elsewhere: int, *, is_planned: bool) -> None:
        """The plan's heap, and a cap. `elsewhere` is what loader workers take of the budget."""
        self.close()
        self._stack.enter_context(heap.set_to(self._runner.device, self._runner.plan.heap))
        self.cap(elsewhere, is_planned=is_planned)

    def cap(self, elsewhere: int, *, is_planned: bool) -> None:
        """What is free is a limit only on a CPU, and once a plain loop has been in doubt."""
        device, plan = self._runner.device, self._runner.plan
        on_host = device.type == "cpu"
        limits = [self._budget] if self._is_stated or (on_host and is_planned) else []
        if on_host and plan.heap_limit is not None:
            limits.append(plan.heap_limit)
        if not limits:
            return
        self._mark = None
        self._stack.enter_context(heap.capped(device, min(limits), elsewhere, self._note))
        if self._is_stated and on_host and not heap.is_adjustable(device):  # no thread keeps such a heap
            read = self._stack.enter_context(resident_memory())
            self._stack.enter_context(repeated("truefit-memory", lambda: self._note(*read())))

    def _note(self, resident: int, mark: int) -> float:
        """The high-water mark is exact, and counts once it has risen. It returns the seconds to the next sample."""
        if self._is_stated:
            self.peak = max(self.peak, resident, mark if self._mark is not None and mark > self._mark else 0)
        self._mark = mark
        return _SAMPLE_SECONDS
