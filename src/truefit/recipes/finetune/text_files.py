"""Turning a file into text, a bounded chunk at a time."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from truefit.core.errors import DataError
from truefit.recipes.finetune.wording import cause_of, shown

LONGEST_LINE = 10_000_000
MOST_NESTING = 64
NAME_THE_ENCODING = "Save it as UTF-8, or name its encoding, as with --encoding cp1252 for a file from Western Windows."

_CHUNK = 16_384
# A byte that cannot be decoded is read as a surrogate, so that its line can be named.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def place(path: Path, line: int) -> str:
    return f"{shown(path)}, line {line}"


def suffix_of(path: Path) -> str:
    """Of what the file holds, if it is gzipped."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def not_text(text: str) -> str | None:
    """Why something that was read is no text, if it is not."""
    if (found := _NOT_TEXT.search(text)) is None:
        return None
    return (
        "it has a NUL, as binary files have" if found[0] == "\0" else "it has bytes that are not text in its encoding"
    )


def lines_of(path: Path, encoding: str) -> Iterator[str]:
    """Each line, ending in "\\n" whatever the file has. Check it with `not_text`."""
    with _opened(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
            if len(line.removesuffix("\n")) > LONGEST_LINE:
                raise DataError(
                    f"{place(path, number)} has over {LONGEST_LINE:,} characters, the limit. Give each row a line."
                )
            yield line.removeprefix("\ufeff")  # files that were joined have a mark at each seam


def pieces_of(path: Path, encoding: str) -> Iterator[str]:
    """The whole text, cut anywhere. Check it with `not_text`."""
    with _opened(path, encoding) as file:
        yield from iter(lambda: file.read(_CHUNK), "")


def chunks_of(path: Path, encoding: str, remedy: str = NAME_THE_ENCODING) -> Iterator[str]:
    """The whole text, cut where a word ends, so that the chunks have the tokens of the whole."""
    line, rest = 1, ""
    with _opened(path, encoding) as file:
        while read := file.read(_CHUNK):
            if found := _NOT_TEXT.search(read):
                line += read.count("\n", 0, found.start())
                raise DataError(f"{place(path, line)}: {not_text(found[0])}. {remedy}")
            line, text = line + read.count("\n"), rest + read
            last_word = re.match(r"\S*\s+", read[::-1])
            cut = len(text) - (last_word.end() if last_word else 0)
            if cut:
                yield text[:cut]
            rest = text[cut:]
    if rest:
        yield rest


@contextmanager
def opened_bytes(path: Path) -> Iterator[Any]:
    try:
        if path.exists() and not path.is_file():
            raise DataError(f"{shown(path)} is not a plain file. Name a file that can be read more than once.")
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(
            f"{shown(path)} is cut short, or not gzipped: {cause_of(error)}. Copy it again, or take .gz off its name."
        ) from None
    except OSError as error:
        raise DataError(f"Cannot read {shown(path)}: {error.strerror}. Check the path and its permissions.") from None


@contextmanager
def _opened(path: Path, encoding: str) -> Iterator[TextIO]:
    """A byte-order mark wins over `encoding`."""
    try:
        with opened_bytes(path) as raw:
            found = json.detect_encoding(raw.read(4))
            if "".encode(found):  # only a mark gives a codec that writes one. Any other is a guess
                encoding = found
            raw.seek(0)
            with io.TextIOWrapper(raw, encoding, errors="surrogateescape") as file:
                yield file
    except UnicodeError as error:
        raise DataError(f"{shown(path)} is cut short, or not {encoding}: {cause_of(error)}. Save it again.") from None
