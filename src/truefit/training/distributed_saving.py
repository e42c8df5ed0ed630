"""Checkpoints of several ranks. Rank 0 writes the files that one process would, so any layout can read them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from truefit.checkpoint.loading import find_checkpoint
from truefit.checkpoint.store import Checkpoint, Contents
from truefit.core.errors import CheckpointError
from truefit.distributed.distributed_mesh import DistributedMesh
from truefit.distributed.rank_zero import Read, on_rank_zero
from truefit.training.saving import Saver


class DistributedSaver(Saver):
    def due(self) -> bool:
        return self._mesh.gather(super().due())[0]  # clocks differ

    @property
    def _mesh(self) -> DistributedMesh:
        assert isinstance(self._engine.mesh, DistributedMesh)
        return self._engine.mesh

    def _latest(self) -> Checkpoint | None:
        world, found = self._mesh.world, list[Checkpoint]()

        def look() -> tuple[Path, int] | None:
            checkpoint = self._store.latest()
            return None if checkpoint is None else (checkpoint.path, checkpoint.step)

        def follow(path: Path, step: int) -> None:
            if not path.exists():
                raise CheckpointError(f"Rank {world.rank} cannot see {path}. Put run_dir where every machine reads it.")
            found.append(find_checkpoint(path.parents[1], step))

        if (place := world.once(look)) is None:
            return None
        world.each(lambda: follow(*place))
        return found[0]

    def _restore(self, checkpoint: Checkpoint, contents: Contents) -> dict[str, Any]:
        def require(merged: dict[str, Any], read: Read) -> dict[str, bool]:
            return checkpoint.require(self._reading(contents, merged, read))

        stale = on_rank_zero(self._mesh.world, {"weights": self._weights()}, require)
        state: dict[str, Any] = {}
        self._mesh.world.each(lambda: state.update(checkpoint.restore(contents, stale)))
        return state

    def _write(self, steps: int, contents: Contents, score: float | None) -> None:
        mesh, optimizer, parameters = self._mesh, self._engine.optimizer, contents.parameters
        mesh.local_weights.align()
        states = {name: optimizer.state[p] for name, p in parameters.items() if mesh.counts(p) and p in optimizer.state}

        def write(merged: dict[str, Any], read: Read) -> None:
            borrowed = {parameters[name]: state for name, state in merged["states"].items() if name not in states}
            optimizer.state.update(borrowed)
            try:
                whole = replace(contents, state=contents.state | merged["own"])
                self._store.save(steps, self._reading(whole, merged, read), score=score)
            finally:
                for parameter in borrowed:
                    del optimizer.state[parameter]

        own = {key: contents.state[key] for key in ("callbacks", "train_weights") if key in contents.state}
        on_rank_zero(mesh.world, {"weights": self._weights(), "states": states, "own": own}, write)

    def _weights(self) -> dict[str, Tensor]:
        return {name: p.data for name, p in self._engine.gradients.parameters.items() if self._mesh.counts(p)}

    def _reading(self, contents: Contents, merged: dict[str, Any], read: Read) -> Contents:
        places = {parameter: merged["weights"][name] for name, parameter in contents.parameters.items()}
        return replace(contents, read=lambda tensor: read(places.get(tensor, tensor)))
