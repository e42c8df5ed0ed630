"""The manifest: the format, the step, the score, and a checksum of every file, itself included."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from truefit.checkpoint.encoding import encode_float
from truefit.checkpoint.files import Damaged, Digest, digest_of, read_bytes
from truefit.core.errors import CheckpointError

FORMAT = 1
MANIFEST = "manifest.json"
INDEX = "contents.json"
WEIGHTS, OPTIMIZER, STATE = "weights.safetensors", "optimizer.safetensors", "state.safetensors"


class NewerFormat(CheckpointError):
    """A later release wrote the checkpoint."""


@dataclass(frozen=True)
class Manifest:
    """What rotation and checking need to know, small enough to read at every save.

    Attributes:
        files: the other files of the checkpoint's folder.
        frozen: for each module with frozen parameters, the digest of the file that they make.
        frozen_kept: whether those files were written, or the digests are only fingerprints.
    """

    step: int
    score: float | None
    files: dict[str, Digest]
    frozen: dict[str, Digest]
    frozen_kept: bool

    def to_bytes(self) -> bytes:
        fields = {"format": FORMAT, **asdict(self), "score": None if self.score is None else encode_float(self.score)}
        rest = json.dumps(fields, indent=2).removeprefix("{\n").encode() + b"\n"
        return _first_line(rest) + b"\n" + rest

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / MANIFEST
        raw = read_bytes(path)
        try:
            fields = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise Damaged(f"{path} is not JSON") from error
        if _is_newer(fields, raw):
            raise NewerFormat(
                f"{folder} has checkpoint format {fields['format']}, and this release of truefit reads format "
                f"{FORMAT}. Upgrade truefit, or use another run_dir."
            )
        if not _is_sealed(raw):
            raise Damaged(f"{path} does not match its checksum")
        try:
            return cls._from_fields(fields)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise Damaged(f"{path} is not a manifest of format {FORMAT}") from error

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        files, frozen = ({name: Digest(**entry) for name, entry in fields[key].items()} for key in ("files", "frozen"))
        # These become paths, which must stay inside the run's folder.
        if files.keys() != {INDEX, WEIGHTS, OPTIMIZER, STATE} or fields["format"] != FORMAT:
            raise ValueError(files)
        if not all(re.fullmatch("[0-9a-f]{32}", digest.checksum) for digest in frozen.values()):
            raise ValueError(frozen)
        score = fields["score"]["$float"] if isinstance(fields["score"], dict) else fields["score"]
        return cls(fields["step"], None if score is None else float(score), files, frozen, fields["frozen_kept"])


def _first_line(rest: bytes) -> bytes:
    return b'{ "checksum": "%s",' % digest_of([rest]).checksum.encode()


def _is_sealed(raw: bytes) -> bool:
    first, _, rest = raw.partition(b"\n")
    return first == _first_line(rest)


def _is_newer(fields: Any, raw: bytes) -> bool:
    """A later format may guard itself otherwise. But if our number makes the checksum fit, the number is the damage."""
    if not isinstance(fields, dict) or type(fields.get("format")) is not int or fields["format"] <= FORMAT:
        return False
    return not _is_sealed(re.sub(rb'"format": \d+', b'"format": %d' % FORMAT, raw, count=1))
