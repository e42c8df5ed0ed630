"""What --data names, as parts for training and validation: files, or rows that come from elsewhere."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from truefit.core.arguments import counted
from truefit.core.errors import DataError
from truefit.recipes.finetune import data_sets, json_files, tables
from truefit.recipes.finetune.folders import entries_of, files_in, parts_of, require_existing, role_of
from truefit.recipes.finetune.read_context import ReadContext
from truefit.recipes.finetune.text_files import suffix_of
from truefit.recipes.finetune.wording import listed, say, shown

_PROSE = (".txt", ".text", ".md", ".markdown", ".rst")
_ROWS = (*tables.TABLES, *json_files.SUFFIXES, *data_sets.SUFFIXES)
_SUFFIXES = (*_PROSE, *_ROWS)
_ABOUT_THE_DATA = ("readme", "license")
_BOOKKEEPING = ("dataset_dict.json", "dataset_info.json", "dataset_infos.json")  # that of `datasets`
_SHARD = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?$")


@dataclass(frozen=True)
class TextSource:
    name: str
    files: Iterable[Path] = ()
    rows: Callable[[ReadContext], Iterator[tables.Row]] | None = None

    def __str__(self) -> str:
        return self.name


def training_parts(data: Path, given: Any) -> tuple[TextSource, TextSource | None]:
    """`given` is data in memory, for which `data` is only a name."""
    if (parts := _splits(data, given, "--data")) is None:
        return _whole(data, given), None
    if not any(role_of(path.name) == "train" for path in parts):
        if len(parts) != 1:
            raise _no_such_split(data, parts, "train")
        return next(iter(parts.values())), None
    train, validation = parts_of(data, {path: path.name for path in parts})
    return parts[train], parts[validation] if validation else None


def validation_part(data: Path, given: Any) -> TextSource:
    if (parts := _splits(data, given, "--val-data")) is None:
        return _whole(data, given)
    by_role = {role_of(path.name): source for path, source in parts.items()}
    if found := by_role.get("validation") or by_role.get("test") or (len(parts) == 1 and by_role.popitem()[1]):
        return found
    raise _no_such_split(data, parts, "validation")


def _no_such_split(data: Path, parts: Iterable[Path], role: str) -> DataError:
    return DataError(
        f"{shown(data)} has the splits {listed([path.name for path in parts])}, and none named {role}. Give one by "
        "itself: as its folder, as owner/name[split] on the Hub, or as a Dataset."
    )


def _splits(data: Path, given: Any, flag: str) -> dict[Path, TextSource] | None:
    """None if it is all one."""
    read = data_sets.given_rows
    if given is None and data_sets.is_hub_name(data, (*_SUFFIXES, *tables.NOT_READ)):
        given, read = data_sets.hub_splits(data), data_sets.hub_rows
    if isinstance(given, Mapping):
        if columns := [str(key) for key in given if not role_of(str(key)) and isinstance(given[key], list | str)]:
            raise DataError(f"{shown(data)} is a dict with {listed(columns)}. Give a list of rows, or a Dataset.")
        if "train" in given and (others := [str(key) for key in given if not role_of(str(key))]):
            say(f"Splits that are not used: {listed(others)}.")
            given = {key: split for key, split in given.items() if str(key) not in others}
        names = {data / str(key): (f"{shown(data)}[{shown(key)}]", split) for key, split in given.items()}
        return {path: TextSource(name, rows=partial(read, name, split)) for path, (name, split) in names.items()}
    if given is not None:
        return None
    require_existing(flag, data)
    entries = _data_in(data) if data.is_dir() else []
    if [entry.name for entry in entries] == ["data"] and entries[0].is_dir():  # as in a clone from the Hub
        entries = _data_in(entries[0])
    shards: dict[Path, list[Path]] = defaultdict(list)
    for entry in entries:
        shards[entry.with_name(_SHARD.sub("", _stem(entry)) or entry.name)].append(entry)
    if not any(role_of(path.name) == "train" for path in shards) and not (data / _BOOKKEEPING[0]).is_file():
        return None
    for path, files in shards.items():
        if files[1:] and not all(_SHARD.search(_stem(file)) for file in files):
            raise DataError(f"{listed([file.name for file in files])} could each be {shown(path)}. Keep one of them.")
    return {path: TextSource(shown(path if files[1:] else files[0]), _files(files)) for path, files in shards.items()}


def _whole(data: Path, given: Any) -> TextSource:
    if given is None:
        return TextSource(shown(data), _files([data]))
    return TextSource(shown(data), rows=partial(data_sets.given_rows, shown(data), given))


def _stem(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def _data_in(folder: Path) -> list[Path]:
    named = [entry for entry in entries_of(folder) if entry.is_dir() or suffix_of(entry) in _SUFFIXES]
    return [entry for entry in named if entry.stem.lower() not in _ABOUT_THE_DATA and entry.name not in _BOOKKEEPING]


def _files(paths: list[Path]) -> Iterator[Path]:
    """A file that is named is read whatever its name. Those in a folder are chosen by theirs."""
    others: list[str] = []
    for path in paths:
        has_rows = any(suffix_of(file) in _ROWS for file in files_in(path))
        for file in files_in(path):
            if file == path:
                yield file
            elif _is_bookkeeping(file) or (has_rows and file.stem.lower() in _ABOUT_THE_DATA):
                continue
            elif suffix_of(file) in _SUFFIXES:
                yield file
            else:
                others.append(file.name)
    if others:
        say(f"Passing over {counted(len(others), 'file')} not named as text or rows: {listed(others)}.")


def _is_bookkeeping(file: Path) -> bool:
    """`Dataset.map` leaves its caches in the folder that a data set was loaded from."""
    may_be = file.name == "state.json" or (file.name.startswith("cache-") and file.suffix == ".arrow")
    return file.name in _BOOKKEEPING or (may_be and os.path.lexists(file.with_name("dataset_info.json")))
