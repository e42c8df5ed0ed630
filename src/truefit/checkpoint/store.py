"""The checkpoints of one run: saving, keeping the last and the best, and finding the newest."""

import errno
import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from truefit.checkpoint.catalog import Catalog
from truefit.checkpoint.checkpoint import Checkpoint
from truefit.checkpoint.contents import Contents
from truefit.checkpoint.encoding import Encoder
from truefit.checkpoint.files import Damaged, Digest, Files, digest_of, make_folder
from truefit.checkpoint.folder import RunFolder
from truefit.checkpoint.lock import exclusive
from truefit.checkpoint.manifest import INDEX, MANIFEST, OPTIMIZER, STATE, WEIGHTS, Manifest
from truefit.checkpoint.optimizer import NamedOptimizer
from truefit.checkpoint.tensor_file import serialize
from truefit.checkpoint.weights import Weights
from truefit.core.arguments import flag, whole_number
from truefit.core.errors import CheckpointError, warn

__all__ = ["Checkpoint", "Contents", "Store"]


class Store:
    """Saves into `run_dir/checkpoints/step-<number>/`. Hold `locked()` around a run.

    With `keep_frozen=False` only a fingerprint of the frozen parameters is saved, which suits adapters on a large base.
    """

    def __init__(self, run_dir: Path, *, keep_last: int = 3, keep_best: int = 1, keep_frozen: bool = True) -> None:
        self._folder = RunFolder(Path(run_dir).absolute())
        self._keep_last = whole_number("keep_last", keep_last)
        self._keep_best = whole_number("keep_best", keep_best, least=0)
        self._keep_frozen = flag("keep_frozen", keep_frozen)
        self._files = Files()
        self._last_frozen: dict[str, Digest] | None = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Inside, the folder exists, can be written, holds nothing of an interrupted save, and is this run's alone."""
        folder = self._folder
        with ExitStack() as stack:
            with _disk_errors(f"Cannot use {folder.path} for checkpoints"):
                make_folder(folder.path)
                stack.enter_context(exclusive(folder.lock))
                folder.try_saving()  # the first save may be far off
            yield

    def save(self, step: int, contents: Contents, *, score: float | None = None) -> Path:
        """Writes a checkpoint, in place of any of the same step, and returns its folder. A lower score is better."""
        step = whole_number("step", step, least=0)
        score = None if score is None or math.isnan(score) else float(score)
        folder = self._folder
        with _disk_errors(f"Cannot save step {step} in {folder.path}"):
            try:
                draft = folder.new_draft()
                self._write(draft, step, score, contents)
                self._make_way(step)
                path = folder.publish(draft, step)
                for old in Catalog(folder, self._files).surplus(self._keep_last, self._keep_best):
                    if old != step:
                        folder.discard(folder.step_folder(old))
            except BaseException:
                with suppress(OSError, CheckpointError):  # the first error is the one to report
                    folder.tidy()
                raise
            folder.tidy()
        return path

    def latest(self) -> Checkpoint | None:
        """The newest intact checkpoint, with a warning for each damaged one above it. None if there are none at all."""
        self._files.forget()
        catalog = Catalog(self._folder, self._files)
        return catalog.newest() if catalog.paths else None

    def _write(self, draft: Path, step: int, score: float | None, contents: Contents) -> None:
        encoders = {name: Encoder() for name in (WEIGHTS, OPTIMIZER, STATE)}
        weights, frozen = Weights(contents.modules, contents.parameters).record(encoders[WEIGHTS])
        index = {
            "identity": encoders[STATE].encode(contents.identity, ("identity",)),
            "weights": weights,
            "optimizer": NamedOptimizer(contents.optimizer, contents.parameters).record(encoders[OPTIMIZER]),
            "state": {key: encoders[STATE].encode(value, ("state", key)) for key, value in contents.state.items()},
        }
        files = {INDEX: self._files.write(draft / INDEX, [json.dumps(index, allow_nan=False).encode()])}
        for name, encoder in encoders.items():
            files[name] = self._files.write(draft / name, serialize(encoder.tensors, contents.read))
        manifest = Manifest(step, score, files, self._write_frozen(draft, frozen, contents), self._keep_frozen)
        self._files.write(draft / MANIFEST, [manifest.to_bytes()])

    def _write_frozen(self, draft: Path, frozen: dict[str, Encoder], contents: Contents) -> dict[str, Digest]:
        # Hashed at every save, since a change made through `.data` leaves no other sign.
        digests = {owner: digest_of(serialize(encoder.tensors, contents.read)) for owner, encoder in frozen.items()}
        if self._keep_frozen:
            for owner, digest in digests.items():
                path = self._folder.frozen_file(digest)
                if self._files.damage(path, digest):
                    blocks = serialize(frozen[owner].tensors, contents.read)
                    digests[owner] = written = self._files.write(draft / path.name, blocks)
                    self._folder.publish_frozen(draft / path.name, written)
                    self._files.remember(self._folder.frozen_file(written), written)
        elif self._last_frozen not in (None, digests):
            warn(
                "The frozen weights have changed since the last save, and only their fingerprint is kept. To resume, "
                "the model must be built with their new values. Keep frozen weights in the checkpoints to avoid that."
            )
        self._last_frozen = digests
        return digests

    def _make_way(self, step: int) -> None:
        """Leaves at the step's place nothing but an intact checkpoint, the only kind that may be replaced."""
        catalog = Catalog(self._folder, self._files)
        fault = catalog.fault(step) if step in catalog.paths else None
        if isinstance(fault, Damaged):
            self._folder.set_aside(catalog.paths[step])
        elif fault is not None:
            raise fault


@contextmanager
def _disk_errors(failure: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            cause, advice = "the disk is full or a size limit is reached", "Free some space, keep fewer checkpoints"
        elif error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
            cause, advice = "the folder is read-only", "Make it writable"
        else:
            cause, advice = "the file system refused", "Put that right"
        raise CheckpointError(
            f"{failure}: {cause} ({error}). Earlier checkpoints are untouched. {advice}, or use another run_dir."
        ) from error
