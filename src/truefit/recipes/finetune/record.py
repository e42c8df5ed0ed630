"""finetune.json: what a run is about, so that it resumes only as the same run, and its scores."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from truefit.checkpoint.files import rename
from truefit.core.errors import CheckpointError, ConfigError
from truefit.recipes.finetune.read_context import Spool
from truefit.recipes.finetune.settings import Settings
from truefit.recipes.finetune.wording import shown

RECORD = "finetune.json"
# Of how rows become tokens. A run keeps the one that it began with, so that it can resume.
REVISION = 2
_FORMAT = 1
_ONCE_FIXED = {"lora_dropout": 0.0, "warmup": None, "schedule": "cosine"}  # what a record without these keys means
_WRITTEN = ("model", "adapter", "checkpoints")


@dataclass(frozen=True)
class Finetuned:
    """What `truefit.finetune` returns.

    Attributes:
        model: the folder of the export, and `adapter` that of the adapter, if they were written.
        before: the validation's "loss", with "accuracy" for a classifier or for pairs. Likewise `after`.
        answers: a few held-out cases, each with "prompt", "expected", "before" and "after".
        smallest_budget: in bytes. It is all that a dry run has.
    """

    model: Path | None = None
    adapter: Path | None = None
    before: dict[str, float] = field(default_factory=dict)
    after: dict[str, float] = field(default_factory=dict)
    answers: list[dict[str, str]] = field(default_factory=list)
    smallest_budget: int | None = None


def require_own_folder(settings: Settings) -> None:
    """Nothing of the user's may be replaced, and nothing written may be read as data at the next start."""
    out, real = shown(settings.out), Path(os.path.realpath(settings.out))
    if os.path.lexists(real) and not os.path.isdir(real):  # noqa: PTH112 - Path.is_dir raises without permission
        raise ConfigError(f"--out: {out} is a file. Name a folder.")
    for data in filter(None, (settings.data, settings.val_data)):
        if real.is_relative_to(os.path.realpath(data)):
            raise ConfigError(f"--out: {out} is inside the data, {shown(data)}. Name a folder outside it.")
    for name in _WRITTEN:
        if os.path.lexists(real / name) and not os.path.lexists(real / RECORD):
            raise ConfigError(f"--out: {out} has a {name} that `truefit finetune` did not write. Name another folder.")
        if Path(os.path.realpath(settings.model)).is_relative_to(real / name):
            raise ConfigError(f"--out: {out} holds the model to start from, which would be replaced. Name another.")
    if any(os.path.lexists(real / name) for name in _WRITTEN[:2]) and not any(real.glob("checkpoints/step-*")):
        raise ConfigError(f"--out: {out} has a model, and no checkpoint to go on from. Name another folder.")


def read_record(out: Path) -> dict[str, Any]:
    """Empty if there is none that can be read."""
    try:
        return dict(json.loads((out / RECORD).read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        return {}


def revision_of(out: Path) -> int:
    is_begun = os.path.isdir(out) and any(out.glob("checkpoints/step-*"))  # noqa: PTH112
    return 1 if is_begun and read_record(out).get("revision", 1) == 1 else REVISION


def began_at(out: Path) -> datetime:
    """Now, unless `out` holds a run."""
    with suppress(KeyError, ValueError, TypeError):
        return datetime.fromisoformat(read_record(out)["began"])
    return datetime.now().replace(microsecond=0)


def earlier_scores(out: Path, identity: Mapping[str, Any]) -> dict[str, float]:
    """The scores from before the run that `out` holds, if it is this one."""
    try:
        record = read_record(out)
        then, before = _ONCE_FIXED | dict(record["identity"]), dict(record["before"])
        if record["format"] != _FORMAT:
            raise ValueError(record["format"])
        scores = {name: math.nan if value is None else float(value) for name, value in before.items()}
    except (ValueError, KeyError, TypeError):
        raise ConfigError(
            f"{shown(out / RECORD)} is damaged, or from a later truefit. Put it back, or choose another --out."
        ) from None
    changes = [
        f"other {key}" if key in ("data", "weights") else f"{key} {shown(then[key])} (now {shown(now)})"
        for key, now in identity.items()
        if then.get(key, now) != now
    ]
    if changes:
        was_misread = "other data" in changes and "revision" not in record
        raise ConfigError(
            f"{shown(out)} holds a run with {', '.join(changes)}. Undo that to resume it, or choose another --out."
            + " If the files are the same, an earlier truefit has misread some rows, so start anew." * was_misread
        )
    return scores


def write_record(out: Path, about: Mapping[str, Any], **scores: Mapping[str, float]) -> None:
    finite = {when: {k: v if math.isfinite(v) else None for k, v in found.items()} for when, found in scores.items()}
    write_whole(out / RECORD, [json.dumps({"format": _FORMAT, **about, **finite}, indent=2).encode(), b"\n"])


def write_skipped(out: Path, faults: Spool) -> None:
    if len(faults) or (out / "skipped.txt").exists():
        write_whole(out / "skipped.txt", (fault + b"\n" for fault in faults))


def write_whole(path: Path, parts: Iterable[bytes]) -> None:
    draft = path.with_name(f".{path.name}")
    try:
        with draft.open("wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        rename(draft, path)
    except OSError as error:
        raise CheckpointError(f"Cannot write {shown(path)}: {error.strerror}. Put that right, and run again.") from None
