"""Reading texts, prompts, chats, pairs or labelled rows, and telling which of these the data holds."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from truefit.core.errors import DataError
from truefit.recipes.finetune import data_sets, json_files, tables
from truefit.recipes.finetune.read_context import BadSample, ReadContext
from truefit.recipes.finetune.record import revision_of
from truefit.recipes.finetune.rows import CHAT_KEYS, Kind, Reading, RowReader
from truefit.recipes.finetune.samples import Samples
from truefit.recipes.finetune.settings import TextSettings
from truefit.recipes.finetune.text_files import chunks_of, place, suffix_of
from truefit.recipes.finetune.text_sources import TextSource, training_parts, validation_part
from truefit.recipes.finetune.wording import cause_of, listed, quoted, say, shown

_JSON_ROW = re.compile(r'\s*(\{ *"[^\n]*\}[ \t]*(\n|$)|\[\s*\{\s*"[^"\n]*"\s*:)')
_ROWS_THAT_VOTE = 20
_MOST_UNUSED = 100


class TextData:
    """Each row of `samples` is JSON of where it stood and its value. In running text, null ends a file."""

    def __init__(self, settings: TextSettings, context: ReadContext, given: Mapping[str, Any] | None = None) -> None:
        """`given` has what is in memory, as "data" or "val_data"."""
        self._settings, self._context, given = settings, context, given or {}
        self.revision = revision_of(settings.out)
        self._reader = RowReader(settings.text_column, settings.label_column, revision=self.revision)
        self._usual: tuple[Kind, str] | None = None
        self._unused: dict[str, None] = {}
        self.samples = Samples(context)

        train, validation = training_parts(settings.data, given.get("data"))
        if settings.val_data is not None:
            validation = validation_part(settings.val_data, given.get("val_data"))
        self.samples.gather(self._read, train, validation)
        context.report_bad_samples()
        self.samples.require_enough(settings, "text")
        if self._unused:
            say(f"Keys that are not used: {listed(self._unused)}.")
        assert self._usual is not None
        self.kind: Kind = self._usual[0]

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return map(json.loads, self.samples.rows)

    def _read(self, source: TextSource) -> None:
        if source.rows:
            self._read_rows(source.rows(self._context))
        for file in source.files:
            self._read_file(file)

    def _read_file(self, file: Path) -> None:
        suffix, encoding = suffix_of(file), self._settings.encoding
        if suffix in data_sets.SUFFIXES:
            self._read_rows(data_sets.arrow_rows(file, self._context))
            return
        tables.refuse_other_formats(file)
        # Rows also come under the name of a text file: a spreadsheet saves a table with tabs that way.
        start = "" if suffix in (*tables.TABLES, *json_files.SUFFIXES) else next(chunks_of(file, encoding), "")
        may_be_table = self._settings.label_column or re.search("label|completion|output|chosen", start, re.IGNORECASE)
        if suffix in json_files.SUFFIXES or _JSON_ROW.match(start):
            self._read_rows(json_files.json_rows(file, encoding, self._context))
        elif suffix in tables.TABLES:
            self._read_rows(tables.table_rows(file, encoding, self._header(file), self._context))
        elif may_be_table and (header := tables.find_header(file, encoding, self._reader.suits)):
            self._read_rows(tables.table_rows(file, encoding, header, self._context))
        else:
            self._read_prose(file)

    def _header(self, file: Path) -> tables.Header:
        encoding, reader = self._settings.encoding, self._reader
        header = tables.find_header(file, encoding, reader.suits)
        header = header or tables.find_header(file, encoding, lambda keys: {reader.text, *CHAT_KEYS} & {*keys})
        if header is None:
            wanted = (
                f"{listed([reader.text, reader.label])}, or 'prompt' and 'completion', 'instruction' and 'output', or "
                "'chosen' and 'rejected'. Name other columns with --text-column and --label-column."
            )
            raise tables.missing_header(file, encoding, wanted)
        others = [key for key in header.keys if key and key != reader.text]
        if others and not (reader.suits(header.keys) or {*CHAT_KEYS} & {*others} or self._settings.text_column):
            raise DataError(
                f"{place(file, header.line)} has no column {quoted(reader.label)}. If one of {listed(others)} holds "
                "the class, name it with --label-column. To train a language model on the text, pass --text-column "
                "text."
            )
        return header

    def _read_prose(self, file: Path) -> None:
        if self._settings.label_column:
            raise DataError(f"{shown(file)} has no header with the column of --label-column. Give a CSV or JSONL file.")
        last = ""
        for chunk in chunks_of(file, self._settings.encoding):
            if last:
                self._add("", last)
            last = chunk if last else chunk.lstrip()
        if last:  # blank lines at either end make no difference
            self._require_one_kind(Kind.PROSE, shown(file), DataError)
            self._add("", last.rstrip() + "\n")
            self._add("", None)

    def _read_rows(self, rows: Iterator[tables.Row]) -> None:
        """What most of the first rows are is taken as meant, so that an odd first row gets the blame."""
        readings = self._readings(rows)
        first = list(islice(readings, _ROWS_THAT_VOTE))
        if first and self._usual is None:
            kind = Counter(reading.kind for _, reading in first).most_common(1)[0][0]
            self._usual = kind, next(where for where, reading in first if reading.kind is kind)
            self.samples.expect(reading.label for _, reading in first if reading.label)
        for where, reading in chain(first, readings):
            try:
                after_prose = self._usual is not None and self._usual[0] is Kind.PROSE
                self._require_one_kind(reading.kind, where, DataError if after_prose else BadSample)
                self._add(where, reading.value, reading.label)
            except BadSample as cause:
                self._context.bad_sample(where, cause)
            if len(self._unused) < _MOST_UNUSED:
                self._unused |= dict.fromkeys(reading.unused)

    def _readings(self, rows: Iterator[tables.Row]) -> Iterator[tuple[str, Reading]]:
        for where, row in rows:
            try:
                reading = self._reader.read(row)
            except BadSample as cause:
                self._context.bad_sample(where, cause)
            else:
                yield where, reading

    def _add(self, where: str, value: Any, label: str | None = None) -> None:
        try:
            row = json.dumps([where, value], ensure_ascii=False).encode()
        except UnicodeError:
            raise BadSample("it has an escape that stands for no character") from None
        except TypeError as error:
            raise BadSample(f"it holds what is neither text nor a number: {cause_of(error)}") from None
        self.samples.add(row, label)

    def _require_one_kind(self, kind: Kind, where: str, error: type[DataError]) -> None:
        usual, usual_place = self._usual = self._usual or (kind, where)
        if kind is not usual:
            subject = "it" if error is BadSample else where
            raise error(f"{subject} holds {kind.value}, and {usual_place} holds {usual.value}. Keep to one kind.")
