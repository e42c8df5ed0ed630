"""Finding the pictures and their classes, in folders or a table, and opening each once before training."""

import os
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path

import psutil
import xxhash

from truefit.core.arguments import counted, format_bytes
from truefit.core.errors import DataError
from truefit.recipes.finetune import json_files, pictures, tables
from truefit.recipes.finetune.folders import entries_of, files_in, parts_of, role_of
from truefit.recipes.finetune.read_context import BadSample, ReadContext
from truefit.recipes.finetune.samples import Samples
from truefit.recipes.finetune.settings import ImageSettings
from truefit.recipes.finetune.text_files import MOST_NESTING, suffix_of
from truefit.recipes.finetune.wording import listed, say, shown

_Found = tuple[str, Path, str]  # where it is named, the file, and its class

_PATH_COLUMNS = ("path", "file", "filename", "file_name", "filepath", "file_path", "image_path", "image")
_LABEL_COLUMNS = ("label", "labels", "class", "category")
_PROGRESS_EVERY = 10_000


class PictureData:
    """Each row of `samples` is a path.

    Attributes:
        side: what large pictures are shrunk to on opening.
        decode_memory: the most that opening one takes.
        digest: of the pixels, so that a resumed run notices other data, and not other names.
    """

    def __init__(self, settings: ImageSettings, context: ReadContext) -> None:
        self._settings, self._context = settings, context
        self.samples, self.digest = Samples(context), xxhash.xxh3_128()
        self.side = max(pictures.USUAL_SIDE, 2 * (settings.image_size or 0))
        self.decode_memory = self._others = 0
        self._first_other = ""

        train, validation = _parts(settings.data)
        self.samples.gather(self._read, train, settings.val_data or validation)
        if self._others:
            say(f"Passing over {counted(self._others, 'file')} not named as a picture, such as {self._first_other}.")
        context.report_bad_samples()
        self.samples.require_enough(settings, "picture")

    def path(self, index: int) -> Path:
        return Path(os.fsdecode(self.samples.rows[index]))

    def _read(self, source: Path) -> None:
        for where, path, label in self._in_folders(source) if source.is_dir() else self._in_table(source):
            try:
                self._add(path, label)
            except BadSample as cause:
                self._context.bad_sample(where, cause)

    def _add(self, path: Path, label: str) -> None:
        memory, budget = pictures.memory_to_decode(path, self.side), self._settings.memory
        if budget and memory > max(budget // 10, 10**7) and memory > budget - psutil.Process().memory_info().rss:
            raise BadSample(f"opening it takes {format_bytes(memory)}, too much for --memory. Make it smaller")
        picture = pictures.open_picture(path, self.side)
        self.samples.add(os.fsencode(path), label)
        self.digest.update(picture.tobytes() + self.samples.labels[-1:].tobytes())
        self.decode_memory = max(self.decode_memory, memory)
        if len(self.samples) % _PROGRESS_EVERY == 0:
            say(f"Checked {len(self.samples):,} pictures.")

    def _in_folders(self, root: Path) -> Iterator[_Found]:
        if not _folders_in(root):
            raise DataError(
                f"{shown(root)} has no folders. Put the pictures of each class into a folder named for it, or give "
                "--data a CSV file with the columns path and label."
            )
        for entry in entries_of(root):
            count = 0
            for file in filter(self._is_picture, files_in(entry)):
                count += 1
                if file == entry:
                    self._context.bad_sample(shown(file), "it is in the folder of no class")
                else:
                    # Bytes in a name that are not UTF-8 could not be saved as a label.
                    yield shown(file), file, os.fsencode(entry.name).decode(errors="backslashreplace")
            if not count and entry.is_dir() and self.samples.validation_from is None:
                self._context.bad_sample(shown(entry), "this class has no picture")

    def _is_picture(self, file: Path) -> bool:
        if file.suffix.lower().strip() in pictures.SUFFIXES:
            return True
        self._others, self._first_other = self._others + 1, self._first_other or shown(file)
        return False

    def _in_table(self, table: Path) -> Iterator[_Found]:
        settings = self._settings
        tables.refuse_other_formats(table)
        if table.suffix.lower() in pictures.SUFFIXES:
            raise DataError(f"{shown(table)} is one picture. Give a folder with a folder for each class, or a CSV.")
        paths = (tables.key_of(settings.path_column),) if settings.path_column else _PATH_COLUMNS
        labels = (tables.key_of(settings.label_column),) if settings.label_column else _LABEL_COLUMNS
        if suffix_of(table) in json_files.SUFFIXES:
            rows = json_files.json_rows(table, settings.encoding, self._context)
        elif header := tables.find_header(
            table, settings.encoding, lambda keys: {*paths} & {*keys} and {*labels} & {*keys}
        ):
            rows = tables.table_rows(table, settings.encoding, header, self._context)
        else:
            wanted = f"{listed([paths[0], labels[0]])}. Name others with --path-column and --label-column."
            raise tables.missing_header(table, settings.encoding, wanted)
        for where, row in rows:
            try:
                name = tables.text_in(row, _column(where, row, paths, "--path-column"))
                label = tables.label_in(row, _column(where, row, labels, "--label-column"))
            except BadSample as cause:
                self._context.bad_sample(where, cause)
            else:
                path = _file_named(name, table.parent)
                yield f"{where}: {shown(str(path)[:1000])}", path, label


def _folders_in(folder: Path) -> list[Path]:
    return [entry for entry in entries_of(folder) if os.path.isdir(entry)]  # noqa: PTH112


def _parts(data: Path) -> tuple[Path, Path | None]:
    """A folder named train that holds pictures and no folders is a class, as of vehicles."""
    for _ in range(MOST_NESTING):
        folders = _folders_in(data) if data.is_dir() else []
        if any(role_of(folder.name) == "train" and _folders_in(folder) for folder in folders):
            return parts_of(data, {folder: folder.name for folder in folders})
        if len(folders) > 1 and all(role_of(folder.name) for folder in folders):
            raise DataError(
                f"{shown(data)} has {listed([folder.name for folder in folders])}, and no train folder with a folder "
                "for each class in it. Add that, or give --data a CSV file with the columns path and label."
            )
        if len(folders) != 1 or not _folders_in(folders[0]) or _has_pictures(folders[0]) or _has_pictures(data):
            break
        data = folders[0]  # unpacking an archive often adds a folder around all
    return data, None


def _has_pictures(folder: Path) -> bool:
    return any(entry.suffix.lower() in pictures.SUFFIXES for entry in entries_of(folder))


def _column(where: str, row: Collection[str], names: tuple[str, ...], flag: str) -> str:
    present = [name for name in names if name in row]
    if len(present) > 1 and names[0] not in present:
        raise DataError(f"{where}: any of {listed(present)} could be the {names[0]}. Choose with {flag}.")
    return present[0] if present else names[0]


def _file_named(name: str, folder: Path) -> Path:
    """The table may have been written on Windows, and the files named on macOS."""
    plain = name.strip().replace("\\", "/")
    spellings = (name, plain, unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain))
    return next((folder / each for each in spellings if os.path.lexists(folder / each)), folder / plain)
