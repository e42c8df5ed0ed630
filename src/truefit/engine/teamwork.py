"""Setting a rank up for its part of a Plan, in order, and undoing that."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from truefit.core import rounding
from truefit.core.batch import Batch
from truefit.core.errors import PlanError
from truefit.core.plan import Plan
from truefit.core.reach import generators_kept
from truefit.core.recipe.steps import attached
from truefit.core.task import Task
from truefit.data.source import Source
from truefit.engine.demand import Demand
from truefit.engine.metrics import unsynced
from truefit.engine.objective import Objective
from truefit.engine.routing import find_route, quiet_trial
from truefit.memory import heap
from truefit.parallel.batch_norm import plain_batch_norms
from truefit.parallel.crew import Again
from truefit.parallel.ensemble import Ensemble
from truefit.parallel.holdings import Holdings, Originals, buffers_on
from truefit.parallel.layout import Layout
from truefit.parallel.route import Route
from truefit.parallel.seat import Seat


@contextmanager
def ensemble_for(
    task: Task, seat: Seat, sources: list[Source], decide: Callable[[Originals], Plan]
) -> Iterator[tuple[Ensemble, Plan]]:
    """Inside, the model holds this rank's share alone. The weights are handed back if all ranks leave together.

    Rank 0 decides on the plan, while the model has no weights.
    """
    team, device = seat.team, seat.team.device
    originals = Originals(task.model, seat.stored, device)
    with ExitStack() as stack:
        try:
            stack.enter_context(buffers_on(task, device))
            stack.enter_context(plain_batch_norms(task.model))
            stack.enter_context(unsynced([task.model]))
            seat.start_alike(task)
            with generators_kept([task.train_data, task.val_data]):  # rank 0 alone reads ahead
                plan = team.once(lambda: decide(originals))
            found: list[tuple[Route, Batch]] = []
            if plan.is_spread:
                with heap.set_to(device, "lean"), attached(task), generators_kept([task.train_data, task.val_data]):
                    found = team.once(lambda: _routes(Objective(task, device, plan.precision), originals, sources))
            routes = [route for route, _ in found]
            holdings = Holdings(team, task, Layout(task.model, plan, routes), originals)
        except BaseException:
            originals.put_back()
            raise
        holdings.take(from_first=not seat.launched)
        crew = Ensemble(task.model, holdings, routes)
        try:
            with crew.installed(), attached(task):
                for route, sample in found:
                    _compare(Objective(task, device, plan.precision, crew=crew), route, sample)
            del found
            heap.release(device)
            yield crew, plan
        except BaseException:
            if team.is_whole and not team.roll_call():
                seat.hand_back(holdings)
            raise
        seat.hand_back(holdings)


def _routes(objective: Objective, originals: Originals, sources: list[Source]) -> list[tuple[Route, Batch]]:
    return [find_route(objective, originals, Demand(s.first(), validation=s.validation)) for s in sources]


def _compare(objective: Objective, route: Route, sample: Batch) -> None:
    """The Route has seen every tensor that passes between blocks. This sees what passes in Python."""
    while route.loss is not None:
        try:
            with quiet_trial(objective, validation=route.validation) as quiet:
                loss = objective.crew.run(sample, lambda piece: objective.run(piece).loss().item())
        except Again:
            continue
        allowed = rounding.tolerance(max(objective.crew.gather(rounding.coarsest_epsilon(quiet.dtypes))))
        if not abs(loss - route.loss) <= allowed * (abs(route.loss) + 1e-2):
            raise PlanError(
                f"The model cannot be shared out like this: the same rows have a loss of {loss:.9g} on the ranks, and "
                f"of {route.loss:.9g} in the whole model. Its blocks may pass on state in Python, such as a counter. "
                "Use replicas without shard."
            )
        return
