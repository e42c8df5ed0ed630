"""Setting a rank up for its part of a Plan, in order, and undoing that."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from truefit.batches.batch import Batch
from truefit.core import rounding
from truefit.core.errors import PlanError
from truefit.core.plan import Plan
from truefit.core.reach import generators_kept
from truefit.data.source import Source
from truefit.distributed.batch_norm import plain_batch_norms
from truefit.distributed.distributed_mesh import DistributedMesh
from truefit.distributed.layout import Layout
from truefit.distributed.local_weights import LocalWeights, Originals, buffers_on
from truefit.distributed.rank_context import RankContext
from truefit.distributed.route import Route
from truefit.engine.metrics import unsynced
from truefit.engine.objective import Objective
from truefit.engine.runner import retry
from truefit.memory import heap
from truefit.planner.batch_shape import BatchShape
from truefit.planner.routing import find_route, quiet_trial
from truefit.task import Task, attached, validation_sets


@contextmanager
def distributed_mesh(
    task: Task, context: RankContext, sources: list[Source], decide: Callable[[Originals], Plan]
) -> Iterator[tuple[DistributedMesh, Plan]]:
    """Inside, the model holds this rank's share alone. The weights are returned if all ranks leave together.

    Rank 0 decides on the plan, while the model has no weights.
    """
    world, device = context.world, context.world.device
    originals = Originals(task.model, context.stored, device)
    data = [task.train_data, *validation_sets(task).values()]
    with ExitStack() as stack:
        try:
            stack.enter_context(buffers_on(task, device))
            stack.enter_context(plain_batch_norms(task.model))
            stack.enter_context(unsynced([task.model]))
            context.sync_from_rank_zero(task)
            with generators_kept(data):  # rank 0 alone reads ahead
                plan = world.once(lambda: decide(originals))
            found: list[tuple[Route, Batch]] = []
            if plan.is_spread:
                with heap.set_to(device, "lean"), attached(task), generators_kept(data):
                    found = world.once(lambda: _routes(Objective(task, device, plan.precision), originals, sources))
            routes = [route for route, _ in found]
            local_weights = LocalWeights(world, task, Layout(task.model, plan, routes), originals)
        except BaseException:
            originals.put_back()
            raise
        local_weights.load(from_first=not context.launched)
        mesh = DistributedMesh(task.model, local_weights, routes)
        try:
            with mesh.installed(), attached(task):
                for route, sample in found:
                    _compare(Objective(task, device, plan.precision, mesh=mesh), route, sample)
            del found
            heap.release(device)
            yield mesh, plan
        except BaseException:
            if world.is_connected and not world.missing_ranks():
                context.return_weights(local_weights)
            raise
        context.return_weights(local_weights)


def _routes(objective: Objective, originals: Originals, sources: list[Source]) -> list[tuple[Route, Batch]]:
    return [find_route(objective, originals, BatchShape(s.first(), validation=s.validation)) for s in sources]


def _compare(objective: Objective, route: Route, sample: Batch) -> None:
    """The Route has seen every tensor that passes between blocks. This sees what passes in Python."""

    def attempt() -> tuple[float, float]:
        with quiet_trial(objective, validation=route.validation) as quiet:
            loss = objective.mesh.run(sample, lambda micro_batch: objective.run(micro_batch).loss().item())
        return loss, rounding.tolerance(max(objective.mesh.gather(rounding.coarsest_epsilon(quiet.dtypes))))

    if route.loss is None:
        return
    loss, allowed = retry(attempt)
    if not abs(loss - route.loss) <= allowed * (abs(route.loss) + 1e-2):
        raise PlanError(
            f"The model cannot be shared out like this: the same rows have a loss of {loss:.9g} on the ranks, and "
            f"of {route.loss:.9g} in the whole model. Its blocks may pass on state in Python, such as a counter. "
            "Use replicas without shard."
        )
