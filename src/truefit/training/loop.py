"""The training loop: fetch, update, report, validate."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from truefit.core import randomness
from truefit.core.batch import Batch
from truefit.core.errors import DataError, warn
from truefit.data.source import Source
from truefit.engine.engine import Engine
from truefit.memory.gauge import PeakMeter
from truefit.planner.steward import Steward
from truefit.training import supervised
from truefit.training.limits import Limits
from truefit.training.progress import Display
from truefit.training.run import Callback, Run


@dataclass
class Loop:
    run: Run
    engine: Engine
    steward: Steward
    train: Source
    val: Source | None
    limits: Limits
    callbacks: Sequence[Callback]
    display: Display
    meter: PeakMeter

    def __post_init__(self) -> None:
        self._batch = 0  # the next one of the epoch
        self._validated_at: int | None = None
        self._skipped = False

    def go(self) -> None:
        run = self.run
        self._call("on_start")
        randomness.seed_all(run.task.seed, self.engine.device)
        while not self._finished():
            self._epoch()
        self._validate()
        self._call("on_end")

    def _finished(self) -> bool:
        return self.run.stopping or self.limits.reached(self.run.epoch, self.run.steps)

    def _epoch(self) -> None:
        run, start, steps = self.run, self._batch, self.run.steps
        with closing(self.train.batches(run.epoch, start)) as batches:
            while self._batch != self.limits.train_batches and (batch := next(batches, None)) is not None:
                self._update(batch)
                last = self.train.is_last(batch, self._batch) or self._batch == self.limits.train_batches
                del batch
                if last:
                    break
                if self._finished():
                    return
        if self._batch == 0 and self.limits.train_batches != 0:
            raise self.train.no_batch_error(run.epoch)
        if start == 0 and run.steps == steps and self.limits.epochs is None:
            raise DataError("A whole epoch had no batch with a target, so max_steps would never be reached.")
        run.epoch, self._batch = run.epoch + 1, 0
        self._validate()
        self.engine.end_epoch(run.metrics if self.val else None)

    def _update(self, batch: Batch) -> None:
        run = self.run
        loss = supervised.compute(self.engine, self.steward, batch)
        self._batch += 1
        if loss is None:
            if not self._skipped:
                warn(f"Batch {self._batch} of epoch {run.epoch + 1} has no target. It is skipped, as any such will be.")
            self._skipped = True
            return
        self.engine.apply()
        run.steps = self.engine.steps
        run.losses.append(loss)
        self._call("on_update")
        self.engine.gradients.clear()
        self.display.update(run, batch.samples or batch.rows)

    def _validate(self) -> None:
        run = self.run
        if self.val is None or self._validated_at == run.steps:
            return
        with randomness.aside(self.engine.device):
            self._call("on_validation_start")
            run.metrics = supervised.evaluate(self.engine, self.steward, self.val, self.limits.val_batches)
            self._validated_at = run.steps
            self.display.validated(run)
            self._call("on_validation_end")

    def _call(self, hook: str) -> None:
        self.run.plan, self.run.peak_memory = self.engine.plan, self.meter.peak
        for callback in self.callbacks:
            if (method := getattr(callback, hook, None)) is not None:
                method(self.run)
