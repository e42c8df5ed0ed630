"""Reading the rows of Parquet and Arrow files, of data sets in memory, and of those on the Hub."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from truefit.core.errors import ConfigError, DataError, TruefitError
from truefit.recipes.finetune.json_files import parsed
from truefit.recipes.finetune.read_context import BadSample, ReadContext
from truefit.recipes.finetune.tables import Row, keyed
from truefit.recipes.finetune.text_files import opened_bytes, suffix_of
from truefit.recipes.finetune.wording import cause_of, quoted, shown

SUFFIXES = (".parquet", ".pq", ".arrow", ".feather")

_HUB_NAME = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(?::([\w.-]+))?(?:\[(\w+)\])?")
_ROWS_AT_ONCE, _BUFFER = 64, 1 << 20


def arrow_rows(path: Path, context: ReadContext) -> Iterator[Row]:
    _require("pyarrow", 'pip install "truefit[hf]"')
    with opened_bytes(path) as file, _explained(shown(path), "Save it again."):
        schema, batches = _batches(file, path)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from _rows(shown(path), rows, _class_names(schema), {field.name: field.type for field in schema}, context)
    import_module("pyarrow").default_memory_pool().release_unused()


def given_rows(name: str, data: Any, context: ReadContext) -> Iterator[Row]:
    """Of a `datasets.Dataset`, a stream of that library's, or any iterable of mappings."""
    features = getattr(data, "features", None) or {}
    classes = {key: feature.names for key, feature in features.items() if hasattr(feature, "names")}
    return _rows(name, data, classes, {}, context, is_arrow=hasattr(data, "features"))


def is_hub_name(data: Path, suffixes: Iterable[str]) -> bool:
    """A mistyped path is not to be sent to the Hub."""
    match = _HUB_NAME.fullmatch(data.as_posix())
    return match is not None and not os.path.lexists(match[1]) and suffix_of(data) not in suffixes


def hub_splits(name: Path) -> Mapping[str, Any]:
    """`name` is owner/name, and may go on with :subset and with [split]."""
    _require("datasets", "pip install datasets", f"There is no file or folder {shown(name)}. ")
    match = _HUB_NAME.fullmatch(name.as_posix())
    assert match is not None
    owner, repository, subset, split = match.groups()
    way_out = "No file or folder has that name. Check the spelling and the network; a subset goes after a colon."
    with _explained(f"{shown(name)} from the Hub", way_out):
        found = import_module("datasets").load_dataset(f"{owner}/{repository}", subset, split=split, streaming=True)
    return {split: found} if split else found


def hub_rows(name: str, data: Any, context: ReadContext) -> Iterator[Row]:
    with _explained(name, "Check the network, and run again."):
        yield from given_rows(name, data, context)


def as_row(
    row: Any, types: Mapping[str, Any] = {}, classes: Mapping[str, list[str]] = {}, *, is_arrow: bool = True
) -> dict[str, Any]:
    """`types` are Arrow's, and `classes` the names of the numbers in some columns."""
    if not isinstance(row, Mapping):
        raise BadSample(f'it is a {type(row).__name__}, and must be a dict such as {{"text": "..."}}')
    plain = {str(key): _plain(value, types.get(key), is_arrow) for key, value in row.items()}
    for key, names in classes.items():
        if isinstance(index := plain.get(key), int):  # -1 stands for no class
            plain[key] = names[index] if 0 <= index < len(names) else None
    return keyed(plain)


def _batches(file: Any, path: Path) -> tuple[Any, Iterable[Any]]:
    """Nothing is mapped, since mapped pages would count against the budget."""
    if suffix_of(path) in (".parquet", ".pq"):
        table = import_module("pyarrow.parquet").ParquetFile(file, buffer_size=_BUFFER, pre_buffer=False)
        return table.schema_arrow, table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
    ipc, has_index = import_module("pyarrow.ipc"), file.read(6) == b"ARROW1"
    file.seek(0)
    reader = ipc.open_file(file) if has_index else ipc.open_stream(file)
    whole = map(reader.get_batch, range(reader.num_record_batches)) if has_index else reader
    return reader.schema, (b.slice(at, _ROWS_AT_ONCE) for b in whole for at in range(0, len(b), _ROWS_AT_ONCE))


def _class_names(schema: Any) -> dict[str, list[str]]:
    """`datasets` stores a class as its number, and the names beside the table."""
    with suppress(LookupError, ValueError, TypeError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            key: f["names"] for key, f in features.items() if isinstance(f, dict) and f.get("_type") == "ClassLabel"
        }
    return {}


def _rows(
    name: str,
    rows: Iterable[Any],
    classes: dict[str, list[str]],
    types: dict[str, Any],
    context: ReadContext,
    *,
    is_arrow: bool = True,
) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        try:
            plain = as_row(row, types, classes, is_arrow=is_arrow)
        except BadSample as cause:
            context.bad_sample(f"{name}, row {number}", cause)
        else:
            yield f"{name}, row {number}", plain


def _plain(value: Any, kind: Any, is_arrow: bool) -> Any:
    """As JSON has it. Arrow gives each struct the keys of all the others, as nulls, which a template would show."""
    if isinstance(value, str):
        return parsed(value) if getattr(kind, "extension_name", None) == "arrow.json" else value
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), kind, is_arrow)
    if isinstance(value, Mapping):
        kept = ((key, item) for key, item in value.items() if item is not None or not is_arrow)
        return {key: _plain(item, None if kind is None else kind[key].type, is_arrow) for key, item in kept}
    if isinstance(value, list | tuple):
        if hasattr(kind, "item_type"):  # a map comes as pairs
            return {key: _plain(item, kind.item_type, is_arrow) for key, item in value}
        return [_plain(item, getattr(kind, "value_type", None), is_arrow) for item in value]
    return value


def _require(module: str, command: str, start: str = "") -> None:
    if find_spec(module) is None:
        raise ConfigError(f"{start}Reading such data needs {quoted(module)}. Run: {command}")


@contextmanager
def _explained(what: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except (TruefitError, MemoryError):
        raise
    except Exception as error:  # files from elsewhere fail in errors of many classes
        raise DataError(f"Cannot read {what}: {cause_of(error)}. {way_out}") from None
