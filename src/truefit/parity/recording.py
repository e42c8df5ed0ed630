"""Updates on several ranks, recorded so that `verify` can go through them in one process."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from truefit.batches.batch import Batch
from truefit.core.errors import NonFiniteError, PlanError
from truefit.core.plan import Plan
from truefit.core.weight_files import Stored
from truefit.data.source import Source
from truefit.distributed.distributed_mesh import DistributedMesh
from truefit.distributed.local_weights import set_buffer
from truefit.distributed.rank_context import RankContext
from truefit.distributed.rank_zero import Read, on_rank_zero
from truefit.engine.quiet import Quiet
from truefit.planner.rank_setup import distributed_mesh
from truefit.task import Task, attached
from truefit.training.task_engine import TaskEngine


@dataclass
class Update:
    """`failure` says why there is none. The tensors are in files of rank 0."""

    loss: float | None = None
    failure: PlanError | NonFiniteError | None = None
    tensors: dict[str, dict[str, Tensor | Stored]] = field(default_factory=dict)


def record(
    task: Task,
    plan: Plan,
    context: RankContext,
    batches: list[Batch],
    folder: Path,
    build: Callable[[DistributedMesh], TaskEngine],
) -> list[Update]:
    """`build` makes the Engine for a Mesh."""
    updates: list[Update] = []

    def keep(kind: str, tensors: dict[str, Tensor]) -> None:
        def write(merged: dict[str, Tensor], read: Read) -> dict[str, Tensor | Stored]:
            paths = (folder / f"{len(updates)}-{kind}-{number}" for number in range(len(merged)))
            return {
                name: Stored.write(read(tensor), path) if tensor.layout == torch.strided else tensor
                for (name, tensor), path in zip(merged.items(), paths, strict=True)
            }

        updates[-1].tensors[kind] = on_rank_zero(context.world, tensors, write)

    with distributed_mesh(task, context, [Source(task)], lambda _: plan) as (mesh, _), attached(task):
        engine = build(mesh)
        for batch in context.world.once(lambda: batches):
            updates.append(update := Update())
            try:
                with Quiet():
                    engine.backward(batch)
                update.loss = engine.logs.get("loss")
            except (PlanError, NonFiniteError) as error:
                update.failure = type(error)(str(error)) if isinstance(error, NonFiniteError) else PlanError(str(error))
                break
            mesh.local_weights.align()
            keep("buffers", dict(task.model.named_buffers()) if mesh.rank == 0 else {})
            if update.loss is not None:
                keep("gradients", engine.gradients.named(once=True))
                engine.apply()
                trained = engine.gradients.parameters.items()
                keep("weights", {name: p.data for name, p in trained if p.requires_grad and mesh.counts(p)})
        engine.gradients.clear()
    return updates


class Replay:
    """Stands in for the Engine, and does to the model what the ranks did to theirs."""

    def __init__(self, engine: TaskEngine, updates: list[Update]) -> None:
        self._engine, self._updates = engine, iter(updates)
        self._update, self.logs = Update(), dict[str, float]()

    def backward(self, _: Batch) -> None:
        self._update = next(self._updates)
        if self._update.failure is not None:
            raise self._update.failure
        for name, buffer in self._tensors("buffers"):
            set_buffer(self._engine.task.model, name, buffer)
        for name, gradient in self._tensors("gradients"):
            self._engine.gradients.parameters[name].grad = gradient
        self.logs = {} if self._update.loss is None else {"loss": self._update.loss}

    def apply(self) -> None:
        for name, values in self._tensors("weights"):
            self._engine.gradients.parameters[name].data.copy_(values)
        self._engine.runner.steps += 1

    def _tensors(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self._update.tensors.get(kind, {}).items():
            yield name, tensor.read(self._engine.device) if isinstance(tensor, Stored) else tensor
