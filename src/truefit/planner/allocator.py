"""The allocator's setting for as long as a BudgetGuard is in force."""

from contextlib import ExitStack

from truefit.engine.runner import Runner
from truefit.memory import heap


class Allocator:
    """`budget` is what has been stated, or else what is free."""

    def __init__(self, runner: Runner, budget: int, *, is_stated: bool) -> None:
        self._runner, self._budget, self._is_stated = runner, budget, is_stated
        self._stack = ExitStack()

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
        if limits:
            self._stack.enter_context(heap.capped(device, min(limits), elsewhere))
