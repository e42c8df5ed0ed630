"""One saved checkpoint: comparing it with a Task, and loading from it."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from truefit.checkpoint.contents import Contents
from truefit.checkpoint.decoding import Decoder
from truefit.checkpoint.files import Damaged, Digest, Files
from truefit.checkpoint.folder import RunFolder
from truefit.checkpoint.manifest import INDEX, MANIFEST, OPTIMIZER, STATE, WEIGHTS, Manifest
from truefit.checkpoint.optimizer import NamedOptimizer
from truefit.checkpoint.tensor_file import TensorReader
from truefit.checkpoint.weights import Record, Weights, part_of
from truefit.core.errors import CheckpointError, warn

_DIFFERENCES_SHOWN = 20


class Checkpoint:
    """Making one checks its manifest alone. Each other file is checked before its first byte is used."""

    def __init__(self, step: int, path: Path, folder: RunFolder, files: Files) -> None:
        self.step, self.path = step, path
        self._folder, self._files = folder, files
        self.manifest = Manifest.read(path)
        if self.manifest.step != step:
            raise Damaged(f"{path / MANIFEST} is that of step {self.manifest.step}")

    def verify(self) -> None:
        """Raises `Damaged` unless every file in the checkpoint's folder is as written."""
        for name, digest in self.manifest.files.items():
            self._files.open(self.path / name, digest).close()

    def frozen_damage(self) -> str | None:
        """What is wrong with the files of frozen weights, if anything."""
        digests = self.manifest.frozen.values() if self.manifest.frozen_kept else ()
        return next(filter(None, (self._files.damage(self._folder.frozen_file(each), each) for each in digests)), None)

    def require(self, contents: Contents) -> dict[str, bool]:
        """Raises a `CheckpointError` that names each way in which the Task differs from the saved one.

        Returns, for each owner of frozen parameters, whether the live ones differ from those saved.
        """
        index, weights = self._index(), Weights(contents.modules, contents.parameters)
        self._require(index, weights, contents)
        return self._frozen_to_load(index["weights"], weights, contents.read)

    def restore(self, contents: Contents, stale: dict[str, bool] | None = None) -> dict[str, Any]:
        """Loads the modules and the optimizer in place. `stale` is what `require` gave, if it has been called.

        Returns the saved `state`. Tensors in it that were on an accelerator come back on the model's device.
        """
        stale = self.require(contents) if stale is None else stale
        index, weights = self._index(), Weights(contents.modules, contents.parameters)
        with ExitStack() as stack:
            # Every file is open and checked before anything changes.
            frozen = self._open_frozen(stack, stale)
            decoders = {name: self._open_own(stack, name) for name in (WEIGHTS, OPTIMIZER, STATE)}
            state = {key: decoders[STATE].decode(node, weights.device) for key, node in index["state"].items()}
            weights.load(index["weights"], decoders[WEIGHTS], frozen)
            optimizer = NamedOptimizer(contents.optimizer, contents.parameters)
            if (self.path / OPTIMIZER).stat().st_size > contents.room:
                decoders[OPTIMIZER].tier = contents.tier
            optimizer.load(index["optimizer"], decoders[OPTIMIZER], weights.device)
        return state

    def restore_model(self, model: nn.Module) -> None:
        """Loads the model alone, whichever of its parameters train."""
        record, weights = part_of(self._index()["weights"], "model"), Weights({"model": model}, {})
        if differences := list(weights.differences(record, training=False)):
            raise _mismatch(f"{self.path} is from another model", differences, "Build the model as it was trained.")
        with ExitStack() as stack:
            frozen = self._open_frozen(stack, self._frozen_to_load(record, weights, Tensor.detach))
            decoder = self._open_own(stack, WEIGHTS)
            weights.rehearse_extra_state(record, Decoder(decoder.reader))
            weights.load(record, decoder, frozen)

    def entry(self, key: str) -> Any:
        """One entry of the saved `state`, with its tensors on the CPU."""
        state = self._index()["state"]
        if key not in state:
            raise CheckpointError(f"{self.path} has no entry {key!r}. It has {', '.join(map(repr, state)) or 'none'}.")
        with ExitStack() as stack:
            return self._open_own(stack, STATE).decode(state[key])

    def _require(self, index: dict[str, Any], weights: Weights, contents: Contents) -> None:
        with ExitStack() as stack:
            identity = self._open_own(stack, STATE).decode(index["identity"])
        differences = [
            *_identity_differences(identity, contents.identity),
            *weights.differences(index["weights"], training=True),
            *NamedOptimizer(contents.optimizer, contents.parameters).differences(index["optimizer"]),
        ]
        if differences:
            advice = "Undo the change to resume, or use another run_dir to start afresh."
            raise _mismatch(f"{self.path} is from another Task", differences, advice)

    def _frozen_to_load(self, record: Record, weights: Weights, read: Callable[[Tensor], Tensor]) -> dict[str, bool]:
        owners = sorted({entry["frozen"] for entry in record["parameters"].values()} - {None})
        differs = {owner: weights.fingerprint(record, owner, read) != self.manifest.frozen[owner] for owner in owners}
        for owner in owners:
            if differs[owner] and not self.manifest.frozen_kept:
                raise CheckpointError(
                    f"{self.path} was trained on another base: the frozen weights of the {owner} differ, and it holds "
                    "only their fingerprint. Load the same base weights first, or use another run_dir to start afresh."
                )
        return differs

    def _open_frozen(self, stack: ExitStack, stale: dict[str, bool]) -> dict[str, Decoder]:
        decoders = {}
        for owner, needed in stale.items():
            digest = self.manifest.frozen[owner]
            path = self._folder.frozen_file(digest)
            if needed:
                try:
                    decoders[owner] = self._open(stack, path, digest)
                except Damaged as damage:
                    raise CheckpointError(
                        f"Cannot load the frozen weights of {self.path}: {damage}. Put back a copy of that file, or "
                        f"build the {owner} with the frozen weights that it was trained with."
                    ) from damage
            elif self.manifest.frozen_kept and (reason := self._files.damage(path, digest)):
                warn(
                    f"The saved frozen weights are damaged: {reason}. The {owner} already has the same ones, so "
                    "nothing is lost, and the next save writes them again."
                )
        return decoders

    def _index(self) -> dict[str, Any]:
        with self._files.open(self.path / INDEX, self.manifest.files[INDEX]) as file:
            return json.load(file)

    def _open_own(self, stack: ExitStack, name: str) -> Decoder:
        return self._open(stack, self.path / name, self.manifest.files[name])

    def _open(self, stack: ExitStack, path: Path, digest: Digest) -> Decoder:
        return Decoder(TensorReader(stack.enter_context(self._files.open(path, digest))))


def _identity_differences(saved: dict[str, Any], live: dict[str, Any]) -> Iterator[str]:
    for key in saved | live:
        then, now = (repr(side[key]) if key in side else "not set" for side in (saved, live))
        if then != now and (key not in saved or key not in live or saved[key] != live[key]):
            yield f"{key} is {then} in the checkpoint and {now} now"


def _mismatch(headline: str, differences: list[str], advice: str) -> CheckpointError:
    lines = differences[:_DIFFERENCES_SHOWN]
    if len(differences) > len(lines):
        lines.append(f"and {len(differences) - len(lines):,} more")
    return CheckpointError("\n".join([f"{headline}:", *(f"  {line}" for line in lines), advice]))
