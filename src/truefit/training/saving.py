"""When a run is saved, and what says that a checkpoint belongs to its Task."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from truefit.checkpoint.encoding import Encoder
from truefit.checkpoint.pretrained import source_files
from truefit.checkpoint.store import Checkpoint, Contents, Store
from truefit.core.errors import CheckpointError, warn
from truefit.core.optimizers import name_of, schedulers_in, set_mode, with_modes
from truefit.data.marks import DataMarks
from truefit.data.source import Source
from truefit.task import Task
from truefit.training.monitor import Monitor
from truefit.training.optimizers import back_to_training, eval_weights
from truefit.training.run import Callback
from truefit.training.task_engine import TaskEngine

_SECONDS_BETWEEN_SAVES = 600
# A fixed list, so that a setting which a later torch adds is no difference.
_SETTINGS = ("lr", "momentum", "betas", "eps", "weight_decay")


class Saver:
    """Saves every so many updates, or else by the clock, and after a validation that is among the best."""

    def __init__(
        self,
        store: Store,
        engine: TaskEngine,
        identity: dict[str, Any],
        data: DataMarks,
        every: int | None,
        monitor: Monitor,
        keep_best: int,
    ) -> None:
        self._store, self._engine, self._data, self._every = store, engine, data, every
        kinds = " and ".join(type(each).__name__ for each in schedulers_in(engine.schedule.scheduler))
        self._identity = identity | {"scheduler": kinds or None}
        self._monitor, self._keep_best = monitor, keep_best
        self._best_scores: list[float] = []
        self._scored: tuple[int, float] | None = None
        self._saved_at, self._saved_step, self._improved = time.monotonic(), 0, False
        self._sources = {file.path.name: file for file in source_files(engine.task.model)}

    def resume(self, room: float) -> dict[str, Any] | None:
        """Loads the newest checkpoint's model and optimizer, and returns the rest of it. None if there is none.

        An optimizer's state of more than `room` bytes comes back offloaded.
        """
        if (checkpoint := self._latest()) is None:
            return None
        saved = checkpoint.entry("saver")
        if (then := saved.get("goal")) not in (None, self._monitor.text):
            raise CheckpointError(
                f"The checkpoints up to {checkpoint.path} are ranked by best={then!r}, and cannot be compared with "
                f"ones ranked by {self._monitor.text!r}. Undo the change to resume, or use another run_dir."
            )
        if "marks" in saved and (difference := self._data.difference(saved["marks"])):  # earlier releases kept none
            raise CheckpointError(
                f"{checkpoint.path} was trained on other train_data, or on its rows in another order: {difference}. "
                "Undo the change to resume. To go on with this data, use load_weights and another run_dir."
            )
        for name, digest in saved.get("sources", {}).items():
            if name in self._sources and self._source_digests()[name] != digest:
                raise CheckpointError(
                    f"{self._sources[name].path} has changed since {checkpoint.path} was trained from it. Put the file "
                    "back as it was to resume, or use another run_dir to start afresh."
                )
        optimizer, tier = self._engine.optimizer, self._engine.runner.offloading.tier
        set_mode(optimizer, training=False)  # as it was saved: not every optimizer has its mode in its state_dict
        state = self._restore(checkpoint, replace(self._contents({}), tier=tier, room=room))
        back_to_training(optimizer, self._engine.gradients.parameters, state.pop("train_weights", {}))
        self._best_scores, self._scored = state["saver"]["best_scores"], state["saver"]["scored"]
        self._saved_step = checkpoint.step
        return state | {"path": checkpoint.path}

    def note_validation(self, metrics: dict[str, Any]) -> None:
        scored = (self._engine.steps, self._monitor.score(metrics))
        if scored != self._scored:
            best = sorted([*self._best_scores, scored[1]])[: self._keep_best]
            self._improved, self._best_scores, self._scored = best != self._best_scores, best, scored

    def due(self) -> bool:
        steps = self._engine.steps
        if self._improved or steps == self._saved_step:
            return self._improved
        if self._every is None:
            return time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES
        return steps % self._every == 0

    def save(self, state: dict[str, Any]) -> None:
        steps = self._engine.steps
        score = self._scored[1] if self._scored and self._scored[0] == steps else None
        own: dict[str, Any] = {"best_scores": self._best_scores, "scored": self._scored}
        own["marks"] = self._data.state_dict()
        if self._sources:
            own["sources"] = self._source_digests()
        if self._scored:
            own["goal"] = self._monitor.text
        # Whoever loads the model alone gets the weights to evaluate. The copy has the room that gradients had.
        with eval_weights(self._engine.optimizer, self._engine.gradients.parameters) as weights:
            state = state | {"saver": own}
            if with_modes(self._engine.optimizer):
                state["train_weights"] = dict(weights)
            self._write(steps, self._contents(state), score if score != float("inf") else None)
        self._saved_at, self._saved_step, self._improved = time.monotonic(), steps, False

    def _source_digests(self) -> dict[str, str]:
        return {name: file.digest for name, file in self._sources.items()}

    def _latest(self) -> Checkpoint | None:
        return self._store.latest()

    def _restore(self, checkpoint: Checkpoint, contents: Contents) -> dict[str, Any]:
        return checkpoint.restore(contents)

    def _write(self, steps: int, contents: Contents, score: float | None) -> None:
        self._store.save(steps, contents, score=score)

    def _contents(self, state: dict[str, Any]) -> Contents:
        engine = self._engine
        modules = {"model": engine.task.model}
        if isinstance(loss := engine.task.loss, nn.Module) and loss.state_dict():
            modules["loss"] = loss
        return Contents(modules, engine.optimizer, engine.gradients.parameters, self._identity, state)


def identity_of(task: Task, train: Source, optimizer: Optimizer) -> dict[str, Any]:
    """Call it before a scheduler has touched the optimizer."""
    identity = {
        "batch size": train.batch_size,
        "length of train_data": len(train.dataset) if train.indexed else None,
        "order of train_data": train.order_name(),
        "seed": task.seed,
        "clip_norm": task.clip_norm,
        "optimizer": name_of(optimizer),
    }
    for name in _SETTINGS:
        values = [group.get(name) for group in optimizer.param_groups]
        identity[f"optimizer's {name}"] = ", ".join(map(_number, values)) if any(values) else None
    return identity


def callbacks_state(callbacks: Sequence[Callback]) -> dict[str, Any]:
    states = {key: callback.state_dict() for key, callback in _keyed(callbacks).items()}
    return {key: state for key, state in states.items() if state is not None}


def require_savable(callbacks: Sequence[Callback]) -> None:
    """Says at the start what the first save would say only after much training."""
    for key, callback in _keyed(callbacks).items():
        try:
            state = callback.state_dict()
        except Exception:  # it may have no state before the first update
            continue
        Encoder().encode(state, ("state", "callbacks", key))


def restore_callbacks(callbacks: Sequence[Callback], states: dict[str, Any], *, has_all: bool) -> None:
    keyed = _keyed(callbacks)
    for key, state in states.items():
        if hasattr(keyed.get(key), "load_state_dict"):
            keyed[key].load_state_dict(state)
        elif has_all and (not isinstance(state, dict) or state):
            warn(f"The checkpoint holds the state of a callback {key}, which this Trainer lacks. It goes on without.")


def _keyed(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """By class, so that others can be added or reordered between starts."""
    keyed, seen = {}, Counter[str]()
    for callback in callbacks:
        if hasattr(callback, "state_dict"):
            seen[name := type(callback).__name__] += 1
            keyed[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
    return keyed


def _number(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_number, value))})"
    return "None" if value is None else f"{float(value):.12g}"
