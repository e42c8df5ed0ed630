"""The training loop: fetch, update, report, validate, save."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from typing import Any

from truefit.batches.batch import Batch
from truefit.core import randomness, tree
from truefit.core.errors import DataError, warn
from truefit.core.modes import adopt_modes
from truefit.core.optimizers import set_mode
from truefit.core.outside import package_of
from truefit.core.randomness import RandomState
from truefit.data.source import Source
from truefit.engine.runner import WHOLE
from truefit.integrations.lightning.run_info import Position
from truefit.memory.gauge import PeakMeter
from truefit.planner.budget_guard import BudgetGuard
from truefit.training.interrupts import Interrupted, Interrupts
from truefit.training.limits import Limits
from truefit.training.logs import TensorBoard
from truefit.training.optimizers import eval_weights
from truefit.training.progress import Display
from truefit.training.run import Callback, Hooks, Run
from truefit.training.saving import Saver, callbacks_state, require_savable, restore_callbacks
from truefit.training.task_engine import TaskEngine
from truefit.training.validation import Validation


@dataclass
class _Cursor:
    """Where the loop is, beside the Run's steps and epochs."""

    batch: int = 0  # the next one of the epoch
    epoch_started: bool = False  # `on_epoch_start` has been called for it
    epoch_to_close: bool = False  # its last update is made, but not its validation, scheduler step and hook
    validated_at: int | None = None


@dataclass
class Loop:
    run: Run
    engine: TaskEngine
    guard: BudgetGuard
    train: Source
    val: Validation
    limits: Limits
    hooks: Hooks
    display: Display
    meter: PeakMeter
    interrupts: Interrupts
    saver: Saver | None
    _cursor: _Cursor = field(default_factory=_Cursor)
    _random: RandomState | None = None
    _saved: Any = None  # the steps and cursor of the last save
    _skipped: bool = False

    def __post_init__(self) -> None:
        self._initial_modes = self._modes()
        self.engine.runner.batch_size = self.train.batch_size or 0

    def load_state_dict(self, state: dict[str, Any]) -> None:
        run = self.run
        self.engine.load_state_dict(state["engine"])
        run.steps, run.epoch, run.lr = self.engine.steps, state["epoch"], state["lr"]
        run.losses, run.metrics, cursor = state["losses"], state["metrics"], state["place"]
        self._cursor = _Cursor(**{"epoch_started": cursor["batch"] > 0} | cursor)  # earlier releases did not save it
        self._random = RandomState.from_dict(state["random"], self.engine.device)
        self._saved = self._save_key()
        if self.train.stateful and state["data"] is not None:
            self.train.restore(state["data"], run.epoch)
        restore_callbacks(self.hooks.own, state["callbacks"], has_all=self.engine.mesh.rank == 0)
        modes = [state["modes"].get(name, mode) for name, mode in self._modes().items()]
        adopt_modes(list(run.model.modules()), modes)
        self._initial_modes |= {name: not mode for name, mode in state["modes"].items()}  # so that they are saved again
        if self.limits.reached(run.epoch - 1, run.steps - 1):
            warn(
                f"The checkpoint of step {run.steps} is past this Trainer's limit. The model gets its weights, and "
                "trains no further. For a shorter run, use another run_dir."
            )

    def state_dict(self) -> dict[str, Any]:
        """All that the next update depends on, beside the model and the optimizer."""
        return {
            **{key: getattr(self.run, key) for key in ("epoch", "losses", "metrics", "lr")},
            "modes": {name: mode for name, mode in self._modes().items() if mode != self._initial_modes.get(name)},
            "engine": self.engine.state_dict(),
            "steward": self.guard.state_dict(),  # its name in format 1
            "place": asdict(self._cursor),
            "random": RandomState.capture(self.engine.device).to_dict(),
            "data": self.train.stream.state() if self.train.stateful else None,
            "callbacks": tree.map_leaves(lambda leaf: leaf, callbacks_state(self.hooks.own)),
        }

    def position(self) -> Position:
        """An epoch lasts until it has been validated."""
        run, cursor = self.run, self._cursor
        return Position(run.epoch - cursor.epoch_to_close, cursor.batch, self.engine.steps, run.metrics)

    def start(self, stack: ExitStack) -> None:
        for callback in self.hooks.own:
            if isinstance(callback, TensorBoard):
                stack.callback(callback.close)
        set_mode(self.run.optimizer, training=True)
        stack.callback(set_mode, self.run.optimizer, training=False)
        if any(_has_own(callback, hook) for callback in self.hooks.own for hook in ("on_start", "on_epoch_start")):
            self.engine.runner.checked_in_planning = None
        self._call("on_start")
        if self.saver:
            require_savable(self.hooks.own)

    def fit(self) -> None:
        self.display.start(self.run, self.limits.stated_steps(self.train))
        if self.saver:
            self.interrupts.defer()
        randomness.seed_all(self.run.task.seed, self.engine.device)
        if self._random is not None:
            self._random.restore()
        try:
            self._between_updates()
            while not self._finished():
                self._epoch()
            # This validation is no part of a run that goes further, so the state is saved as it was before it.
            state = self.state_dict() if self.saver else None
            self._validate()
        except Interrupted:
            if self.saver:
                self._save()
                self.display.say(f"Saved step {self.run.steps}. Run again to resume.", always=True)
            raise
        self._save(state)
        set_mode(self.run.optimizer, training=False)
        self._call("on_end")

    def _finished(self) -> bool:
        return self.run.stopping or self.limits.reached(self.run.epoch, self.run.steps)

    def _epoch(self) -> None:
        run, cursor, steps = self.run, self._cursor, self.run.steps
        start, limit = cursor.batch, self.limits.train_batches
        if not cursor.epoch_started:
            cursor.epoch_started = True
            self._call("on_epoch_start")
            if run.stopping:
                return
        with closing(self.train.batches(run.epoch, start)) as batches:
            while limit is None or cursor.batch < limit:
                started = time.perf_counter()
                if (batch := self._fetch(batches)) is None:
                    break
                self._update(batch, started)
                last = self.train.is_last(batch, cursor.batch) or cursor.batch == limit
                del batch
                if last:
                    break
                self._between_updates()
                if self._finished():
                    return
        if cursor.batch == 0 and limit != 0:
            raise self.train.no_batch_error(run.epoch)
        if start == 0 and run.steps == steps and self.limits.epochs is None:
            cause = "limit_train_batches is 0" if limit == 0 else "A whole epoch had no batch with a target"
            raise DataError(f"{cause}, so max_steps would never be reached.")
        run.epoch, cursor.batch, cursor.epoch_started, cursor.epoch_to_close = run.epoch + 1, 0, False, True
        self._between_updates()

    def _fetch(self, batches: Iterator[Batch]) -> Batch | None:
        try:
            return next(batches, None)
        except Exception:  # a worker that ends may also break the pipe in the middle of a batch
            self.interrupts.explain_failed_loading()
            raise

    def _update(self, batch: Batch, started: float) -> None:
        run = self.run
        self.engine.backward(batch)
        self._cursor.batch += 1
        if not (logs := dict(self.engine.logs)):
            if not self._skipped:
                warn(f"Batch {self._cursor.batch} of epoch {run.epoch + 1} has no target. All such are skipped.")
            self._skipped = True
            return
        run.lr = float(self.engine.optimizer.param_groups[0].get("lr") or 0)
        self.engine.apply()
        run.steps = self.engine.steps
        run.losses.append(logs.pop("loss"))
        own = {"grad_norm": self.engine.runner.grad_norm, "seconds": time.perf_counter() - started}
        run.logs = {f"terms/{name}" if name in own else name: value for name, value in logs.items()} | own
        if run.way != self.engine.way and (run.way or self.engine.way != WHOLE):
            self.display.say(f"From step {run.steps}: {self.engine.way}.")
        run.way = self.engine.way
        self._call("on_update")
        self.engine.gradients.clear()
        self.display.update(run, batch.samples or batch.rows)

    def _between_updates(self) -> None:
        """What is due between two updates. It follows from the state alone, so a resumed run can start here."""
        run, cursor, every = self.run, self._cursor, self.limits.validate_every
        self.interrupts.check()
        if cursor.epoch_to_close or (every and run.steps and run.steps % every == 0):
            self._validate()
        if cursor.epoch_to_close:
            self.engine.schedule.after_epoch(run.metrics if self.val else None)
            self._call("on_epoch_end")
            cursor.epoch_to_close = False
        if self.saver and self.saver.due() and not self._finished():
            self._save()

    def _validate(self) -> None:
        run = self.run
        if not self.val or self._cursor.validated_at == run.steps:
            return
        with randomness.aside(self.engine.device), ExitStack() as stack:
            stack.enter_context(eval_weights(run.optimizer, self.engine.gradients.parameters))
            for callback in self.hooks.own:
                if hasattr(callback, "around_validation"):
                    stack.enter_context(callback.around_validation(run))
            self._call("on_validation_start")
            run.metrics = self.val.run(self.engine, self.display, self.interrupts)
            self._cursor.validated_at = run.steps
            self.display.validated(run)
            self._call("on_validation_end")
        if self.saver:
            self.saver.note_validation(run.metrics)

    def _save(self, state: dict[str, Any] | None = None) -> None:
        if self.saver and self._save_key() != self._saved:
            with self.display.phase("Saving a checkpoint"):
                self.saver.save(state or self.state_dict())
            self._saved = self._save_key()

    def _modes(self) -> dict[str, bool]:
        """A callback may change them, to freeze BatchNorm for the rest of the run."""
        return {name: module.training for name, module in self.run.model.named_modules()}

    def _save_key(self) -> Any:
        return self.run.steps, self.run.epoch, asdict(self._cursor)

    def _call(self, hook: str) -> None:
        self.run.plan, self.run.peak_memory = self.engine.plan, self.meter.peak
        self.hooks.call(self.run, hook)


def _has_own(callback: Callback, hook: str) -> bool:
    """Whether the hook is the user's code, which may change the model."""
    return hasattr(callback, hook) and package_of(getattr(callback, hook)) != "truefit"
