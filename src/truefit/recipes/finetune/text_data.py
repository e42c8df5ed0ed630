"""Reading texts, prompts, chats or labelled rows, and telling which of these the files hold."""

import json
import re
from collections.abc import Collection, Iterator
from enum import Enum
from pathlib import Path
from typing import Any

from truefit.core.arguments import counted
from truefit.core.errors import DataError
from truefit.recipes.finetune import tables
from truefit.recipes.finetune.folders import entries_of, files_in, parts_of, role_of
from truefit.recipes.finetune.read_context import BadSample, ReadContext
from truefit.recipes.finetune.samples import Samples
from truefit.recipes.finetune.settings import TextSettings
from truefit.recipes.finetune.text_files import chunks_of, place
from truefit.recipes.finetune.wording import listed, nearest, quoted, say, shown

_PROSE = (".txt", ".text", ".md", ".markdown", ".rst")
_SUFFIXES = (*_PROSE, *tables.TABLES, *tables.JSON_LINES)
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MOST_MESSAGES = 10_000
_JSON_ROW = re.compile(r'\s*\{ *"[^\n]*\}[ \t]*(\n|$)')


class Kind(Enum):
    PROSE = "running text"
    TEXTS = "rows of text"
    PROMPTS = "prompts and completions"
    CHATS = "messages"
    LABELLED = "texts with labels"


class TextData:
    """Each row of `samples` is JSON of where it stood and its value. In running text, null ends a file."""

    def __init__(self, settings: TextSettings, context: ReadContext) -> None:
        self._settings, self._context = settings, context
        self._text = tables.key_of(settings.text_column or "text")
        self._label = tables.key_of(settings.label_column or "label")
        self._first: tuple[Kind, str] | None = None
        self.samples = Samples(context)

        self.samples.gather(self._read, *_parts(settings.data), settings)
        context.report_bad_samples()
        self.samples.require_enough(settings, "text")
        assert self._first is not None
        self.kind: Kind = self._first[0]

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return map(json.loads, self.samples.rows)

    def _read(self, source: Path) -> None:
        others = []
        for file in files_in(source):
            if file == source or file.suffix.lower() in _SUFFIXES:
                self._read_file(file)
            else:
                others.append(file.name)
        if others:
            say(f"Passing over {counted(len(others), 'file')} not named as text, CSV or JSONL: {listed(others)}.")

    def _read_file(self, file: Path) -> None:
        tables.refuse_other_formats(file)
        suffix, encoding = file.suffix.lower(), self._settings.encoding
        # Rows also come under the name of a text file: a spreadsheet saves a table with tabs that way.
        start = "" if suffix in (*tables.TABLES, *tables.JSON_LINES) else next(chunks_of(file, encoding), "")
        may_be_table = self._settings.label_column or re.search("label|completion", start, re.IGNORECASE)
        if suffix in tables.JSON_LINES or _JSON_ROW.match(start):
            self._read_rows(tables.json_rows(file, encoding, self._context))
        elif suffix in tables.TABLES:
            self._read_rows(tables.table_rows(file, encoding, self._header(file), self._context))
        elif may_be_table and (header := tables.find_header(file, encoding, self._has_two_columns)):
            self._read_rows(tables.table_rows(file, encoding, header, self._context))
        else:
            self._read_prose(file)

    def _header(self, file: Path) -> tables.Header:
        encoding = self._settings.encoding
        header = tables.find_header(file, encoding, self._has_two_columns)
        header = header or tables.find_header(file, encoding, lambda keys: self._text in keys)
        if header is None:
            wanted = (
                f"{listed([self._text, self._label])}, or 'prompt' and 'completion'. "
                "Name other columns with --text-column and --label-column."
            )
            raise tables.missing_header(file, encoding, wanted)
        others = [key for key in header.keys if key and key != self._text]
        if others and not self._has_two_columns(header.keys) and not self._settings.text_column:
            raise DataError(
                f"{place(file, header.line)} has no column {quoted(self._label)}. If one of {listed(others)} holds the "
                "class, name it with --label-column. To train a language model on the text, pass --text-column text."
            )
        return header

    def _has_two_columns(self, keys: Collection[str]) -> bool:
        return {self._text, self._label} <= {*keys} or {"prompt", "completion"} <= {*keys}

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
        for where, row in rows:
            try:
                kind = self._kind_of(row)
                if self._first is not None:
                    self._require_one_kind(kind, where, DataError if self._first[0] is Kind.PROSE else BadSample)
                label = tables.label_in(row, self._label) if kind is Kind.LABELLED else None
                self._add(where, self._value(kind, row), label)
                self._first = self._first or (kind, where)
            except BadSample as cause:
                self._context.bad_sample(where, cause)

    def _add(self, where: str, value: Any, label: str | None = None) -> None:
        self.samples.add(json.dumps([where, value], ensure_ascii=False).encode(), label)

    def _require_one_kind(self, kind: Kind, where: str, error: type[DataError]) -> None:
        first, first_place = self._first = self._first or (kind, where)
        if kind is not first:
            subject = "it" if error is BadSample else where
            raise error(f"{subject} holds {kind.value}, and {first_place} holds {first.value}. Keep to one kind.")

    def _kind_of(self, row: Collection[str]) -> Kind:
        settings = self._settings
        if settings.label_column:
            return Kind.LABELLED
        if not settings.text_column:
            if "messages" in row:
                return Kind.CHATS
            if "prompt" in row and "completion" in row:
                return Kind.PROMPTS
        if self._label in row:
            return Kind.LABELLED
        if self._text not in row:
            raise BadSample(
                f"it has {listed(row) or 'no keys'}, and needs {quoted(self._text)}, or 'prompt' and 'completion', "
                "or 'messages'. --text-column and --label-column name other keys"
            )
        if not settings.text_column and (near := nearest(self._label, row)):
            raise BadSample(f"it has {quoted(near)} and no 'label'. Correct the key, or name it with --label-column")
        return Kind.TEXTS

    def _value(self, kind: Kind, row: dict[str, Any]) -> Any:
        if kind is Kind.CHATS:
            return _messages(row["messages"])
        if kind is Kind.PROMPTS:
            return ["" if row["prompt"] == "" else tables.text_in(row, "prompt"), tables.text_in(row, "completion")]
        text = tables.text_in(row, self._text)
        return text.strip() if kind is Kind.LABELLED else text


def _parts(data: Path) -> tuple[Path, Path | None]:
    entries = [e for e in entries_of(data) if e.is_dir() or e.suffix.lower() in _SUFFIXES] if data.is_dir() else []
    if not any(role_of(entry.stem) == "train" for entry in entries):
        return data, None
    return parts_of(data, {entry: entry.stem for entry in entries if entry.stem.lower() not in ("readme", "license")})


def _messages(value: Any) -> list[dict[str, str]]:
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise BadSample('its messages must be a list, as in [{"role": "user", "content": "..."}, ...]')
    if len(value) > _MOST_MESSAGES:
        raise BadSample(f"it has over {_MOST_MESSAGES:,} messages, the limit")
    messages = []
    for number, message in enumerate(value, 1):
        try:
            messages.append(_message(message))
        except BadSample as cause:
            raise BadSample(f"in message {number}, {cause}") from None
    if not any(message["role"] == "assistant" for message in messages):
        raise BadSample("it has no message from the assistant, so nothing to learn")
    return messages


def _message(message: dict[str, Any]) -> dict[str, str]:
    role, content = tables.text_in(message, "role").strip().lower(), message.get("content")
    if role not in _ROLES:
        raise BadSample(f"its role is {quoted(role)}, and must be one of {listed(_ROLES)}")
    if message.get("tool_calls"):
        raise BadSample("it has tool_calls, which are not read. Write the call into its content")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        message = {"content": "".join(tables.text_in(part, "text") for part in content)}
    is_blank = role != "assistant" and isinstance(content, str) and not content.strip()
    return {"role": role, "content": message["content"] if is_blank else tables.text_in(message, "content")}
