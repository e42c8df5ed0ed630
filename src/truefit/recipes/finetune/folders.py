"""Finding the user's files among what systems leave in folders, and telling training from validation."""

import os
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path

from truefit.core.errors import DataError
from truefit.recipes.finetune.text_files import MOST_NESTING
from truefit.recipes.finetune.wording import listed, say, shown

_SYSTEM_FILES = frozenset(
    {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "@eadir", "$recycle.bin", "__pycache__"}
)
_ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "val", "valid", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def composed(name: str) -> str:
    """macOS keeps an accent apart from its letter, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def require_existing(flag: str, path: Path) -> None:
    if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises for a name that is too long
        raise DataError(f"{flag}: there is no file or folder {shown(path)}. Check the path.")


def entries_of(folder: Path) -> Iterator[Path]:
    """In the same order on every system, without what is hidden."""
    try:
        names = os.listdir(folder)  # noqa: PTH208 - names take a fraction of the memory of paths
    except OSError as error:
        raise DataError(f"Cannot read the folder {shown(folder)}: {error.strerror}. Check its permissions.") from None
    for name in sorted(names, key=composed):
        if not name.startswith((".", "~$")) and name.lower() not in _SYSTEM_FILES:
            yield folder / name


def files_in(path: Path, _above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The path itself, or all files at any depth below it."""
    if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises where it has no permission
        yield path
        return
    if (real := path.resolve()) in _above:
        raise DataError(f"{shown(path)} is a link to a folder that holds it. Remove the link.")
    if len(_above) > MOST_NESTING:
        raise DataError(f"{shown(path)} is over {MOST_NESTING} folders deep, the limit. Move its files up.")
    for entry in entries_of(path):
        yield from files_in(entry, (*_above, real))


def role_of(name: str) -> str | None:
    return _ROLES.get(name.strip().lower())


def parts_of(folder: Path, entries: Mapping[Path, str]) -> tuple[Path, Path | None]:
    """The training and validation parts among a folder's entries, each given with its name."""
    parts: dict[str, Path] = {}
    for entry, name in entries.items():
        role = role_of(name)
        if role is None or role in parts:
            raise DataError(
                f"{shown(folder)} has {listed([entry.name for entry in entries])}, and it is not clear what "
                f"{shown(entry.name)} is for. Keep one each of train, validation and test there, or name the parts "
                "with --data and --val-data."
            )
        parts[role] = entry
    if "test" in parts and "validation" in parts:
        say(f"{shown(parts['test'])} is not used.")
    return parts["train"], parts.get("validation") or parts.get("test")
