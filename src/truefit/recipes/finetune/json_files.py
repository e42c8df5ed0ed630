"""Reading the rows of JSON files: one object a line, or an array of them, a row at a time."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from truefit.core.errors import DataError
from truefit.recipes.finetune.read_context import BadSample, ReadContext
from truefit.recipes.finetune.tables import Row, keyed
from truefit.recipes.finetune.text_files import (
    LONGEST_LINE,
    MOST_NESTING,
    NAME_THE_ENCODING,
    lines_of,
    not_text,
    pieces_of,
    place,
)
from truefit.recipes.finetune.wording import cause_of, quoted, shown

SUFFIXES = (".jsonl", ".ndjson", ".json")

# An array, or an object that goes on past its first line.
_DOCUMENT = re.compile(r"\s*(\[\s*([{\]]|$)|[\[{][ \t]*\n)")
_BETWEEN_ROWS = re.compile(r"[\s,\[\]\ufeff]*+")
# Up to the next brace outside a string, or to a string that the text does not finish.
_UP_TO_A_BRACE = re.compile(r'(?:[^"{}]++|"(?:[^"\\]++|\\.)*+")*+', re.DOTALL)


def json_rows(path: Path, encoding: str, context: ReadContext) -> Iterator[Row]:
    start = next((piece for piece in pieces_of(path, encoding) if piece.strip()), "")
    for where, text in (_objects if _DOCUMENT.match(start) else _lines)(path, encoding):
        try:
            row = _row(text)
        except BadSample as cause:
            context.bad_sample(where, cause)
        else:
            yield where, row


def parsed(text: str) -> Any:
    """One JSON value, with its keys as they are spelt."""
    too_deep = BadSample(f"it is nested over {MOST_NESTING} deep, the limit")
    try:
        value = json.loads(text, object_pairs_hook=_with_unique_keys, strict=False)
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        raise BadSample(f"it is not JSON, from character {error.pos + 1}: {error.msg}") from None
    except ValueError as error:
        raise BadSample(cause_of(error)) from None
    if text.count("[") + text.count("{") > MOST_NESTING and _depth(value) > MOST_NESTING:
        raise too_deep
    return value


def _lines(path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(lines_of(path, encoding), 1):
        if line.strip():
            yield place(path, number), line.rstrip().removesuffix(",")  # as when it was cut out of an array


def _objects(path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    """The text of each outermost object. Python's parser cannot be fed a piece at a time, so braces are counted."""
    line, count, unclosed = 1, 0, 0
    text, at, depth = "", 0, 0  # `text` starts with the row in hand, of which so much has been scanned
    unfinished = 0  # the length of a string that has no end yet. It is scanned again only once that has doubled
    for piece in chain(pieces_of(path, encoding), [""]):
        text += piece
        if piece and len(text) - at < min(2 * unfinished, LONGEST_LINE):
            continue
        while True:
            if not depth:
                between = _BETWEEN_ROWS.match(text)[0]  # type: ignore[index]
                line, unclosed = line + between.count("\n"), unclosed + between.count("[") - between.count("]")
                if not (text := text[len(between) :]):
                    break
                if text[0] != "{":
                    cause = not_text(text[0]) or f"{quoted(text.partition(chr(10))[0])} is no JSON object"
                    raise DataError(f'{place(path, line)}: {cause}. Each row must be one, such as {{"text": "..."}}.')
            at = _UP_TO_A_BRACE.match(text, at).end()  # type: ignore[union-attr]
            if at > LONGEST_LINE or (len(text) > LONGEST_LINE and text[at : at + 1] == '"'):
                raise DataError(f"{place(path, line)}: the row has over {LONGEST_LINE:,} characters, the limit.")
            if text[at : at + 1] in ("", '"'):
                unfinished = len(text) - at
                break
            unfinished = 0
            depth, at = depth + (1 if text[at] == "{" else -1), at + 1
            if not depth:
                count += 1
                yield f"{place(path, line)}, row {count}", text[:at]
                line, text, at = line + text.count("\n", 0, at), text[at:], 0
    if depth:
        raise DataError(f"{place(path, line)}, row {count + 1}: the file is cut short, or a quote or brace is missing.")
    if unclosed > 0:
        raise DataError(f"{shown(path)} may be cut short: its array does not end. If it is whole, add the last ].")


def _row(text: str) -> dict[str, Any]:
    if cause := not_text(text):
        raise BadSample(f"{cause}. {NAME_THE_ENCODING}")
    if not isinstance(row := parsed(text), dict):
        raise BadSample('it is no JSON object, such as {"text": "..."}')
    return keyed(row)


def _with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if found.setdefault(name, value) is not value and found[name] != value:
            raise BadSample(f"it has two values for {quoted(name)}")
    return found


def _depth(value: Any) -> int:
    """A level at a time, since what JSON's parser takes may be too deep for recursion in Python."""
    depth, level = 0, [value]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return depth
