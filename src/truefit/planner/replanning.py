"""The next plan, after an attempt has failed."""

from collections.abc import Callable

from truefit.core.errors import LeverFailed, NeedsSplitCalls, Unsplittable
from truefit.core.failures import is_out_of_memory
from truefit.engine.levers import LEVERS, levers_of
from truefit.engine.levers.lever import Lever
from truefit.engine.runner import Runner
from truefit.memory import heap
from truefit.planner.choice import Choice
from truefit.planner.fallback import Fallback
from truefit.planner.planning import Planning


class Replanning:
    """`tighten` adopts a plan, and announces it with the cause.

    Attributes:
        own_plan: whether the plan is the planner's, and not the user's.
        needs_calls: whether a batch has needed split calls.
        spares: on several ranks, the levers that may be given up, each with the plan to go on with if it needs another.
    """

    def __init__(self, runner: Runner, planning: Planning, tighten: Callable[[Choice, str], None]) -> None:
        self._runner, self._planning, self._tighten = runner, planning, tighten
        self.own_plan, self.needs_calls = True, False
        self.spares: dict[str, Choice | None] = {}
        self._fallback = Fallback()

    def can_recover_from(self, error: Exception) -> bool:
        if isinstance(error, LeverFailed) and error.lever in self.spares:
            return True
        if not isinstance(error, Unsplittable) and not self._runner.mesh.can_repeat_after(error):
            return False
        if isinstance(error, LeverFailed | NeedsSplitCalls):
            return self.own_plan
        if isinstance(error, Unsplittable):
            return (self.own_plan or self._fallback.before_split is not None) and self._fallback.refusal is None
        return is_out_of_memory(error) or self._lever_failure(error) is not None

    def recover(self, error: Exception, rows: int, validation: bool) -> None:
        """Adopts a plan under which the batch of so many rows may pass, or raises."""
        heap.release(self._runner.device, collect=True)
        if failure := self._lever_failure(error):
            self._give_up_lever(failure)
        elif isinstance(error, NeedsSplitCalls):
            self._plan_for_split_calls(error)
        elif isinstance(error, Unsplittable):
            self._give_up_splitting(error, rows)
        else:
            plan = self._fallback.tighter(self._runner.plan, rows, validation, error)
            self._tighten(Choice(plan, ""), "Out of memory")

    def _lever_failure(self, error: Exception) -> LeverFailed | None:
        """Some levers change what the user's code meets, and torch has no one way to say that it cannot bear that."""
        if isinstance(error, LeverFailed):
            return error
        suspects = [lever for lever in levers_of(self._runner.plan) if lever.fails_in_any_way]
        from_torch = type(error) in (RuntimeError, AssertionError) or type(error).__module__.startswith("torch.")
        suspects = [lever for lever in suspects if self.own_plan or lever.name in self.spares]
        if not (suspects and from_torch) or is_out_of_memory(error):
            return None
        first_line = str(error).strip().partition("\n")[0]
        cause = f"the pass fails ({first_line})"
        return LeverFailed(cause, suspects[-1].name, cause)  # if it is not that one, the error comes again

    def _give_up_lever(self, failure: LeverFailed) -> None:
        lever = lever_of(failure)
        cause = lever.given_up.format(name=lever.name, cause=failure.cause)
        if not lever.saves_memory or lever.name in self.spares:
            self._tighten(self.spares.get(lever.name) or Choice(lever.switched(self._runner.plan, False), ""), cause)
            return
        with self._planning.probing() as planner:
            planner.candidates.failed.add(lever.name)
            self._planning.survey(planner.forecast)
            choice = self._planning.choose(planner, None)
        self._tighten(choice, cause)

    def _plan_for_split_calls(self, need: NeedsSplitCalls) -> None:
        self.needs_calls = True
        with self._planning.probing() as planner:
            batch = self._planning.survey(planner.forecast)
            assert batch is not None
            planner.candidates.learn_method(batch, self._runner.plan, calls=True)
            choice = self._planning.choose(planner, batch)
        self._tighten(choice, f"The batches take {need},")

    def _give_up_splitting(self, refusal: Unsplittable, rows: int) -> None:
        fallback = self._fallback
        fallback.refusal = refusal
        fallback.whole_rows = max([rows, *(source.batch_size or 0 for source, _ in self._planning.sources[:1])])
        if fallback.before_split is not None:
            self._tighten(Choice(fallback.recomputed(fallback.before_split, refusal), ""), "Out of memory")
            return
        with self._planning.probing() as planner:
            planner.candidates.refusal = refusal
            self._planning.survey(planner.forecast)
            choice = self._planning.choose(planner, None)
        self._tighten(choice, f"The batches can no longer be split, since {refusal.cause}")


def lever_of(failure: LeverFailed) -> type[Lever]:
    return next(lever for lever in LEVERS if lever.name == failure.lever)
