"""Callbacks on several ranks. Most run on rank 0 alone, and the other ranks take over what they change."""

from collections.abc import Sequence
from typing import Any

from truefit.core.errors import ConfigError
from truefit.core.optimizers import settings_of
from truefit.distributed.changes import Changes, ChangeTracker
from truefit.distributed.distributed_mesh import DistributedMesh
from truefit.training.run import Callback, Hooks, Run

_WAY_OUT = (
    "Set every_rank = True in its class, so that each rank does that to what it holds. To keep the best weights, give "
    "the Trainer a run_dir."
)
_Settings = list[dict[str, Any]]


class DistributedHooks(Hooks):
    def __init__(self, mesh: DistributedMesh, callbacks: Sequence[Callback]) -> None:
        self._mesh, self._broadcast = mesh, [callback for callback in callbacks if _is_broadcast(callback)]
        for callback in self._broadcast:
            if _defines(callback, "around_validation"):
                raise ConfigError(f"{type(callback).__name__}.around_validation would run on rank 0 alone. {_WAY_OUT}")
        super().__init__([callback for callback in callbacks if mesh.rank == 0 or _on_every_rank(callback)])

    def call(self, run: Run, hook: str) -> None:
        def call_own() -> tuple[bool, int, list[tuple[Changes, _Settings | None]]]:
            changes = []
            for callback in filter(lambda callback: _defines(callback, hook), self.own):
                if _is_broadcast(callback):
                    changes.append(_call_and_track(run, callback, hook))
                else:
                    getattr(callback, hook)(run)
            return run.stopping, run.peak_memory, changes

        if any(_defines(callback, hook) for callback in self._broadcast):
            self._mesh.local_weights.align()
        stopping, peaks, changes = zip(*self._mesh.world.each(call_own), strict=True)
        run.stopping, run.peak_memory = any(stopping), max(peaks)
        for change, settings in changes[0] if self._mesh.rank else ():
            change.apply(run.task)
            for group, own in zip(run.optimizer.param_groups, settings or (), strict=False):
                group.update(own)


def _call_and_track(run: Run, callback: Callback, hook: str) -> tuple[Changes, _Settings | None]:
    who, groups = f"{type(callback).__name__}.{hook}", run.optimizer.param_groups
    before, settings = ChangeTracker(run.task, who, _WAY_OUT), repr(settings_of(run.optimizer))
    sizes = [len(group["params"]) for group in groups]
    with before.guarding():
        getattr(callback, hook)(run)
    if [len(group["params"]) for group in groups] != sizes:
        raise ConfigError(f"{who} changes the optimizer's groups on one rank. {_WAY_OUT}")
    return before.changes(), None if repr(settings_of(run.optimizer)) == settings else settings_of(run.optimizer)


def _is_broadcast(callback: Callback) -> bool:
    return not _on_every_rank(callback) and not type(callback).__module__.startswith("truefit.")


def _on_every_rank(callback: Callback) -> bool:
    return getattr(callback, "every_rank", False)


def _defines(callback: Callback, hook: str) -> bool:
    method = getattr(callback, hook, None)
    return method is not None and getattr(method, "__func__", None) is not getattr(Callback, hook)
