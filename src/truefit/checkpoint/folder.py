"""Where things lie in a run's folder, and the renames by which a checkpoint comes and goes as a whole."""

import itertools
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from truefit.checkpoint.files import Damaged, Digest, is_in_use, make_folder, read_bytes, rename, sync_folder
from truefit.checkpoint.manifest import MANIFEST
from truefit.core.errors import CheckpointError

_STEP_NAME = re.compile("step-(0|[1-9][0-9]*)")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.lock = path / ".lock"
        self._frozen = path / "frozen"
        self._damaged = path / "damaged"
        self._scratch = path / ".saving"
        # A checkpoint waits here while another of the same step takes its place.
        self._replaced = self._scratch / "replaced"

    def steps(self) -> dict[int, Path]:
        """The checkpoints' folders, the highest step first."""
        found = _step_folders(self._replaced) | _step_folders(self.checkpoints)
        return dict(sorted(found.items(), reverse=True))

    def step_folder(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def frozen_file(self, digest: Digest) -> Path:
        return self._frozen / f"{digest.checksum}.safetensors"

    def new_draft(self) -> Path:
        """An empty folder on the same file system, which `tidy` removes."""
        self.tidy()
        make_folder(self.checkpoints)
        make_folder(self._scratch)
        draft = self._scratch / "draft"
        draft.mkdir()
        return draft

    def try_saving(self) -> None:
        """Raises the OSError that a save would."""
        self.new_draft()
        self.tidy()
        # Only a trial tells on Windows, whose `os.access` calls every folder writable.
        (trial := self.checkpoints / ".trial").mkdir(exist_ok=True)
        with _unless_in_use():
            trial.rmdir()

    def publish_frozen(self, file: Path, digest: Digest) -> None:
        make_folder(self._frozen)
        _move(file, self.frozen_file(digest))

    def publish(self, draft: Path, step: int) -> Path:
        """If it is cut short, the step's former checkpoint is still found, and `tidy` puts it back."""
        sync_folder(draft)
        target = self.step_folder(step)
        if target.exists():
            make_folder(self._replaced)
            _move(target, self._replaced / target.name)
        _move(draft, target)
        return target

    def set_aside(self, folder: Path) -> Path:
        make_folder(self._damaged)
        names = itertools.chain([folder.name], (f"{folder.name}.{number}" for number in itertools.count(2)))
        target = next(self._damaged / name for name in names if not os.path.lexists(self._damaged / name))
        _move(folder, target)
        return target

    def discard(self, folder: Path) -> None:
        """Takes it out in one move, so that no half-removed checkpoint is ever seen. `tidy` frees the space."""
        make_folder(self._scratch)
        with _unless_in_use():
            folder.replace(self._scratch / folder.name)
            sync_folder(folder.parent)

    def tidy(self) -> None:
        """Ends a save, be it complete, failed or killed."""
        for step, folder in _step_folders(self._replaced).items():
            if not self.step_folder(step).exists():
                _move(folder, self.step_folder(step))
        if self._scratch.exists():
            # A network file system keeps a stub of a file that someone is still reading.
            shutil.rmtree(self._scratch, ignore_errors=True)
        self._drop_unused_frozen()

    def _drop_unused_frozen(self) -> None:
        files = [file for file in _entries(self._frozen) if re.fullmatch(r"[0-9a-f]{32}\.safetensors", file.name)]
        if not files:
            return
        # Searched as text, so that a damaged or newer manifest keeps its files too.
        manifests = []
        for folder in (*self.steps().values(), *_entries(self._damaged)):
            with suppress(Damaged):
                manifests.append(read_bytes(folder / MANIFEST))
        for file in files:
            if not any(file.stem.encode() in manifest for manifest in manifests):
                with _unless_in_use():
                    file.unlink()


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise CheckpointError(f"Cannot read {folder}: {error.strerror}. Put that right and run again.") from error


def _step_folders(parent: Path) -> dict[int, Path]:
    return {int(match[1]): entry for entry in _entries(parent) if (match := _STEP_NAME.fullmatch(entry.name))}


def _move(source: Path, target: Path) -> None:
    rename(source, target)
    sync_folder(target.parent)
    sync_folder(source.parent)


@contextmanager
def _unless_in_use() -> Iterator[None]:
    """Windows removes nothing that someone is reading. A later save does."""
    try:
        yield
    except OSError as error:
        if not is_in_use(error):
            raise
