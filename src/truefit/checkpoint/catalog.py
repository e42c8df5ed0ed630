"""Choosing among the checkpoints of a run: the newest, the best, and those that are no longer needed."""

from collections.abc import Iterable, Iterator
from itertools import islice

from truefit.checkpoint.checkpoint import Checkpoint
from truefit.checkpoint.files import Damaged, Files
from truefit.checkpoint.folder import RunFolder
from truefit.checkpoint.manifest import NewerFormat
from truefit.core.errors import CheckpointError, warn


class Catalog:
    """The checkpoints that are in the folder now. Their files are read only as far as a question needs."""

    def __init__(self, folder: RunFolder, files: Files) -> None:
        self._folder = folder
        self.paths = folder.steps()
        self._readable: dict[int, Checkpoint] = {}
        self._faults: dict[int, CheckpointError] = {}
        self._verified: set[int] = set()
        for step, path in self.paths.items():
            try:
                self._readable[step] = Checkpoint(step, path, folder, files)
            except (Damaged, NewerFormat) as fault:
                self._faults[step] = fault

    def fault(self, step: int) -> CheckpointError | None:
        """Why the checkpoint cannot be used, if that is so."""
        if step not in self._faults and step not in self._verified:
            checkpoint = self._readable[step]
            try:
                checkpoint.verify()
                # A model that is built afresh may well have the frozen weights, unless they changed in training.
                if self._frozen_changed(checkpoint) and (reason := checkpoint.frozen_damage()):
                    raise Damaged(reason)
                self._verified.add(step)
            except Damaged as damage:
                self._faults[step] = damage
        return self._faults.get(step)

    def newest(self) -> Checkpoint:
        return self._first_intact(self.paths)

    def best(self) -> Checkpoint:
        # One whose manifest cannot be read may have been the best, so it is passed over aloud.
        unknown = [step for step in self.paths if step not in self._readable]
        if not (ranked := [*unknown, *self._by_score()]):
            raise CheckpointError(
                f"No checkpoint in {self._folder.checkpoints} has a validation score, so none is the best. "
                'Ask for "last", or train with val_data.'
            )
        return self._first_intact(ranked)

    def at(self, step: int) -> Checkpoint:
        if step not in self.paths:
            raise CheckpointError(
                f"{self._folder.checkpoints} has no checkpoint of step {step}. "
                f"Ask for one of these: {', '.join(map(str, sorted(self.paths)))}."
            )
        fault = self.fault(step)
        if isinstance(fault, Damaged):
            raise CheckpointError(f"{self.paths[step]} is damaged: {fault}. Ask for another step.")
        return self._first_intact([step])

    def surplus(self, keep_last: int, keep_best: int) -> list[int]:
        """The intact checkpoints that are neither among the last nor among the best."""
        if len(self.paths) <= keep_last:
            return []
        kept = {*islice(self._intact(self.paths), keep_last), *islice(self._intact(self._by_score()), keep_best)}
        return list(self._intact(step for step in self.paths if step not in kept))

    def _intact(self, steps: Iterable[int]) -> Iterator[int]:
        return (step for step in steps if self.fault(step) is None)

    def _by_score(self) -> list[int]:
        """Of equal scores, the earlier step comes first."""
        scores = [(checkpoint.manifest.score, step) for step, checkpoint in self._readable.items()]
        return [step for _, step in sorted((score, step) for score, step in scores if score is not None)]

    def _frozen_changed(self, checkpoint: Checkpoint) -> bool:
        return any(other.manifest.frozen != checkpoint.manifest.frozen for other in self._readable.values())

    def _first_intact(self, steps: Iterable[int]) -> Checkpoint:
        passed: list[int] = []
        for step in steps:
            fault = self.fault(step)
            if isinstance(fault, NewerFormat):
                raise fault
            if fault is None:
                for damaged in passed:
                    warn(f"{self.paths[damaged]} is damaged: {self._faults[damaged]}. Using step {step} instead.")
                return self._readable[step]
            passed.append(step)
        reasons = "".join(f"\n  {self._faults[step]}" for step in passed)
        raise CheckpointError(
            f"Every checkpoint that could be used in {self._folder.checkpoints} is damaged:{reasons}\n"
            "Nothing was deleted. Put back a copy, or use another run_dir to start afresh."
        )
