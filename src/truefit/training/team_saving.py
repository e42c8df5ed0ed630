"""Checkpoints of several ranks. Rank 0 writes the files that one process would, so any layout can read them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from truefit.checkpoint.loading import find_checkpoint
from truefit.checkpoint.store import Checkpoint, Contents
from truefit.core.errors import CheckpointError
from truefit.parallel.ensemble import Ensemble
from truefit.parallel.errand import Read, run_errand
from truefit.training.saving import Saver


class TeamSaver(Saver):
    def due(self) -> bool:
        return self._crew.gather(super().due())[0]  # clocks differ

    @property
    def _crew(self) -> Ensemble:
        assert isinstance(self._engine.crew, Ensemble)
        return self._engine.crew

    def _latest(self) -> Checkpoint | None:
        team, found = self._crew.team, list[Checkpoint]()

        def look() -> tuple[Path, int] | None:
            checkpoint = self._store.latest()
            return None if checkpoint is None else (checkpoint.path, checkpoint.step)

        def follow(path: Path, step: int) -> None:
            if not path.exists():
                raise CheckpointError(f"Rank {team.rank} cannot see {path}. Put run_dir where every machine reads it.")
            found.append(find_checkpoint(path.parents[1], step))

        if (place := team.once(look)) is None:
            return None
        team.each(lambda: follow(*place))
        return found[0]

    def _restore(self, checkpoint: Checkpoint, contents: Contents) -> dict[str, Any]:
        def require(merged: dict[str, Any], read: Read) -> dict[str, bool]:
            return checkpoint.require(self._reading(contents, merged, read))

        stale = run_errand(self._crew.team, {"weights": self._weights()}, require)
        state: dict[str, Any] = {}
        self._crew.team.each(lambda: state.update(checkpoint.restore(contents, stale)))
        return state

    def _write(self, steps: int, contents: Contents, score: float | None) -> None:
        crew, optimizer, parameters = self._crew, self._engine.optimizer, contents.parameters
        crew.holdings.align()
        states = {name: optimizer.state[p] for name, p in parameters.items() if crew.counts(p) and p in optimizer.state}

        def write(merged: dict[str, Any], read: Read) -> None:
            borrowed = {parameters[name]: state for name, state in merged["states"].items() if name not in states}
            optimizer.state.update(borrowed)
            try:
                whole = replace(contents, state=contents.state | {"callbacks": merged["callbacks"]})
                self._store.save(steps, self._reading(whole, merged, read), score=score)
            finally:
                for parameter in borrowed:
                    del optimizer.state[parameter]

        offered = {"weights": self._weights(), "states": states, "callbacks": contents.state["callbacks"]}
        run_errand(crew.team, offered, write)

    def _weights(self) -> dict[str, Tensor]:
        return {name: p.data for name, p in self._engine.gradients.parameters.items() if self._crew.counts(p)}

    def _reading(self, contents: Contents, merged: dict[str, Any], read: Read) -> Contents:
        places = {parameter: merged["weights"][name] for name, parameter in contents.parameters.items()}
        return replace(contents, read=lambda tensor: read(places.get(tensor, tensor)))
