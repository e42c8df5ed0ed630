"""Reading the rows of CSV files, as spreadsheets and scripts write them, and the values in any row."""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from truefit.core.errors import DataError
from truefit.recipes.finetune.folders import composed
from truefit.recipes.finetune.read_context import BadSample, ReadContext
from truefit.recipes.finetune.text_files import LONGEST_LINE, NAME_THE_ENCODING, lines_of, not_text, place, suffix_of
from truefit.recipes.finetune.wording import cause_of, listed, quoted, shown

Row = tuple[str, dict[str, Any]]  # where it stands, and its values by `key_of` their names

TABLES = (".csv", ".tsv", ".tab")
NOT_READ = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".parquet", ".arrow"), "Save it as CSV, in UTF-8."),
    **dict.fromkeys((".pdf", ".doc", ".docx", ".odt", ".rtf", ".epub"), "Save it as plain text."),
    **dict.fromkeys((".zip", ".tgz", ".tar", ".bz2", ".xz", ".zst", ".7z", ".rar"), "Unpack it first."),
}
_TRUTHS = dict.fromkeys(("true", "1", "1.0", "yes"), True) | dict.fromkeys(("false", "0", "0.0", "no"), False)
_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 50
_NO_VALUE = re.compile(r"NaN|#N/A|#NAME\?|#(DIV/0|VALUE|REF|NUM|NULL)!")


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    keys: list[str]
    spaced: bool  # whether a space follows its delimiters


def key_of(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", composed(name).strip().casefold())


def keyed(given: Mapping[str, Any]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, value in given.items():
        if row.setdefault(key := key_of(name), value) is not value and row[key] != value:
            raise BadSample(f"it has two values for {quoted(name)}")
    return row


def refuse_other_formats(path: Path) -> None:
    if (suffix := suffix_of(path)) in NOT_READ:
        raise DataError(f"{shown(path)} is in a format that is not read. {NOT_READ[suffix]}")


def find_header(path: Path, encoding: str, suits: Callable[[Collection[str]], object]) -> Header | None:
    """The first line that has the columns wanted, under any delimiter. Those above it are a title."""
    return next((header for header in _possible_headers(path, encoding) if suits(header.keys)), None)


def missing_header(path: Path, encoding: str, wanted: str) -> DataError:
    widest = None
    for header in _possible_headers(path, encoding):
        if cause := not_text("".join(header.keys)):
            return DataError(f"{place(path, header.line)}: {cause}. {NAME_THE_ENCODING}")
        if widest is None or (len(widest.keys) == 1 and len(header.keys) > 1):
            widest = header
    if widest is None:
        return DataError(f"{shown(path)} is empty. It needs a header with {wanted}")
    return DataError(f"{place(path, widest.line)} has the columns {listed(widest.keys)}. The header needs {wanted}")


def table_rows(path: Path, encoding: str, header: Header, context: ReadContext) -> Iterator[Row]:
    keys = header.keys
    if twice := {key for key in keys if key and keys.count(key) > 1}:
        raise DataError(f"{place(path, header.line)} names {listed(sorted(twice))} twice. Rename one column.")
    width = max(index for index, key in enumerate(keys, 1) if key)

    def parsed(quoting: Any) -> Iterator[tuple[int, int, list[str] | csv.Error]]:
        return _parsed(islice(lines_of(path, encoding), header.line, None), header.delimiter, quoting)

    # Spreadsheets quote the cells of a file with tabs, and most scripts write quotes there as any other character.
    unquoted = header.delimiter == "\t" and any(isinstance(row[2], csv.Error) for row in parsed(csv.QUOTE_MINIMAL))
    for first, last, cells in parsed(csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL):
        where = place(path, header.line + first) + (f" to {header.line + last}" if last > first else "")
        if isinstance(cells, csv.Error):
            context.bad_sample(where, f"a quote is not closed, or not doubled inside a cell ({cause_of(cells)})")
        elif cause := not_text("".join(cells)):
            context.bad_sample(where, f"{cause}. {NAME_THE_ENCODING}")
        elif any(cell.strip() for cell in cells[width:]):
            cause = f"it has more cells than the header's {width}. Put quotes around a cell with {header.delimiter!r}"
            context.bad_sample(where, cause)
        elif last > first and _joins_rows(cells, header.delimiter, width, spaced=header.spaced):
            cause = "a quote joins these lines into one row, though each could be a row. Put quotes around each cell "
            context.bad_sample(
                where, cause + "that has any, and double those. If it is one row, save the data as JSONL"
            )
        elif any(cell.strip() for cell in cells) and not _repeats(cells, keys):
            yield where, {key: cell for key, cell in zip(keys, cells + [""] * width, strict=False) if key}


def is_empty(value: Any) -> bool:
    """pandas has NaN for a gap."""
    return value in (None, [], {}) or value != value or (isinstance(value, str) and not value.strip())


def truth_of(value: Any) -> bool | None:
    return _TRUTHS.get(str(value).strip().lower())


def text_in(row: dict[str, Any], key: str) -> str:
    if key not in row:
        raise BadSample(f"it has no {quoted(key)}, only {listed(row)}")
    if row[key] is None or (isinstance(row[key], str) and not row[key].strip()):
        raise BadSample(f"its {quoted(key)} is empty")
    if not isinstance(row[key], str):
        raise BadSample(f"its {quoted(key)} is not text. Write it as one string, in quotes")
    if not_text(row[key]):
        raise BadSample(f"its {quoted(key)} has an escape that stands for no character")
    return row[key]


def label_in(row: dict[str, Any], key: str) -> str:
    """1 and 1.0 are one class: a column of whole numbers with a gap in it is often saved with points."""
    value = row[key] if key in row else None  # noqa: SIM401 - a row notes what is read
    label = json.dumps(value) if isinstance(value, int | float) else text_in(row, key)
    if (isinstance(value, float) and not value.is_integer()) or _NO_VALUE.fullmatch(label.strip()):
        raise BadSample(f"its {quoted(key)} is {label.strip()}, and must be a name or a whole number")
    return re.sub(r"^\s*(-?[0-9]+)\.0\s*$", r"\1", label)


def _possible_headers(path: Path, encoding: str) -> Iterator[Header]:
    for number, line in enumerate(islice(lines_of(path, encoding), _LINES_ABOVE_HEADER), 1):
        headers = []
        for delimiter in _DELIMITERS if line.strip() else ():
            for *_, cells in _parsed([line[:100_000]], delimiter, csv.QUOTE_MINIMAL):
                if isinstance(cells, list):
                    headers.append(Header(number, delimiter, [key_of(cell) for cell in cells], f"{delimiter} " in line))
        yield from sorted(headers, key=lambda header: -len(header.keys))


def _parsed(lines: Iterable[str], delimiter: str, quoting: Any) -> Iterator[tuple[int, int, list[str] | csv.Error]]:
    """The first and last line of each row, and its cells or what is wrong with it."""
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    while True:
        first, usual = reader.line_num + 1, csv.field_size_limit(LONGEST_LINE)
        cells: list[str] | csv.Error | None
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cells = error
        finally:
            csv.field_size_limit(usual)  # it holds for the whole process
        if cells is None:
            return
        yield first, reader.line_num, cells


def _repeats(cells: list[str], keys: list[str]) -> bool:
    """Files that were joined have their header again."""
    return len(cells) == len(keys) and all(key_of(cell[:200]) == key for cell, key in zip(cells, keys, strict=True))


def _joins_rows(cells: list[str], delimiter: str, width: int, *, spaced: bool) -> bool:
    """Whether each line of a row of several could be a row by itself, as when two stray quotes meet.

    Unless the file is `spaced` after its delimiters, one that a space follows is taken for punctuation.
    """
    lines = [line for line in delimiter.join(cells).split("\n") if line.strip()]
    separator = re.escape(delimiter) + ("" if spaced or delimiter == "\t" else "(?! )")
    parts = [[cell.strip() for cell in re.split(separator, line)] for line in lines]
    full = [len(own) >= width and not any(own[width:]) and sum(map(bool, own)) > 1 for own in parts]
    return sum(full) > 1 and (delimiter == "\t" or all(full))
