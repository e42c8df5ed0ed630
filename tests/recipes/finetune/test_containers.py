"""The same rows in each kind of file, folder and data set. No model is loaded here."""

import csv
import gzip
import json
import tracemalloc
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.recipes.finetune.toys import assistant, user, write_rows
from truefit import DataError
from truefit.recipes.finetune.read_context import ReadContext
from truefit.recipes.finetune.settings import TextSettings
from truefit.recipes.finetune.text_data import TextData


def calling(**arguments):
    return assistant("", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": arguments}}])


CHATS = [[user('é "}]\\'), assistant("a\nb")], [user("q"), calling(City="Oslo")], [user("q" * 40_000), calling(days=2)]]
ROWS = [{"messages": chat} for chat in CHATS]
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(name, content=None, given=None, **options):
        if content is not None:
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        settings = TextSettings(model="m", data=name, out="run", **options)
        with ReadContext(settings.out, skip_bad=settings.skip_bad) as context:
            data = TextData(settings, context, {"data": given})
            values = [value["messages"] if isinstance(value, dict) else value for _, value in data]
        call.classes, at = [list(data.samples.classes)[n] for n in data.samples.labels], data.samples.validation_from
        return values if at is None else (values[:at], values[at:])

    return call


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", ARRAY),
        ("a.json", json.dumps(ROWS)),
        ("a.JSON", ("\n" + ARRAY[:-2] + ",\n]\n" * 1).replace("\n", "\r\n").encode("utf-16")),
        ("a.jsonl", ARRAY.encode("utf-8-sig")),
        ("a.txt", ARRAY),
        ("a.json", "\n".join(json.dumps(row, indent=1) for row in ROWS)),
        ("a.json", json.dumps(ROWS[:1]) + "\n\ufeff" + json.dumps(ROWS[1:])),
        ("a.json.gz", gzip.compress(ARRAY.encode("utf-16"))),
        ("a.jsonl.GZ", gzip.compress(LINES.encode("utf-8-sig"))),
        ("a.gz", gzip.compress(LINES.encode())),
    ],
    ids=range(10),
)
def test_json_as_it_is_saved(name, content, read):
    assert read(name, content) == CHATS


@pytest.mark.parametrize("options", [{}, {"on_mixed_types": "use_json"}], ids=["structs", "json"])
def test_what_datasets_writes(options, read):
    data = datasets.Dataset.from_list(ROWS, **options)
    data.to_parquet("a.parquet")
    data.save_to_disk("saved", num_shards=2)
    datasets.load_from_disk("saved").map(lambda row: row)  # which leaves a cache there
    assert read("a.parquet") == read("saved") == CHATS
    for given in (data, data.to_iterable_dataset(), ROWS):
        assert read("<data>", given=given) == CHATS
    splits = datasets.DatasetDict(train=data.select([0, 1]), test=data.select([2]))
    splits.save_to_disk("splits")
    assert read("splits") == read("<data>", given=splits | {"unsupervised": data}) == (CHATS[:2], CHATS[2:])
    assert read("saved", val_data="splits") == (CHATS, CHATS[2:])
    datasets.DatasetDict(train_sft=data, test_sft=data).save_to_disk("odd")
    with pytest.raises(DataError, match="the splits 'test_sft', 'train_sft', and none named train"):
        read("odd")


def test_a_repository_by_its_folder_and_by_its_name(read, monkeypatch):
    (folder := Path("hub/owner/name/data")).mkdir(parents=True)
    (folder.parent / "README.md").write_text("# About\n")
    data = datasets.Dataset.from_list(ROWS)
    for index, name in enumerate(("train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001")):
        data.select([index]).to_parquet(folder / f"{name}.parquet")
    assert read("hub/owner/name") == (CHATS[:2], CHATS[2:])

    load = datasets.load_dataset
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset", lambda name, *a, **k: load(f"hub/{name}", *a, cache_dir="cache", **k))
    assert read("owner/name") == (CHATS[:2], CHATS[2:])
    assert read("owner/name:default[test]") == CHATS[2:]
    with pytest.raises(DataError, match="Cannot read owner/absent from the Hub"):
        read("owner/absent")
    for mistyped in ("hub/absent", "owner/name.jsonl", "absent"):
        with pytest.raises(DataError, match="there is no file or folder"):
            read(mistyped)


def test_classes_keep_the_names_that_datasets_has_for_them(read):
    data = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, 1]})
    data = data.cast_column("label", datasets.ClassLabel(names=["neg", "pos"]))
    data.to_parquet("a.parquet")
    for name, given in (("a.parquet", None), ("<data>", data.with_format("torch"))):
        assert (read(name, given=given), read.classes) == (["a", "b", "c"], ["pos", "neg", "pos"])


def test_tables_hold_the_new_layouts_too(read):
    assert read("a.csv.gz", gzip.compress(b"Instruction;Input;Output\r\nq;;r\r\n")) == [[user("q"), assistant("r")]]
    assert read("a.tsv", "prompt\tchosen\trejected\nq\ta\tb\n") == [[["q", "a"], ["q", "b"]]]
    with Path("b.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], *([json.dumps(chat)] for chat in CHATS)])
    assert read("b.csv") == CHATS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", ARRAY[:-30], "row 3: the file is cut short"),
        ("a.json", ARRAY[:-2], "its array does not end"),
        ("a.json", '[\n{"text": "a"},\n{"text": b}]', "line 3, row 2: it is not JSON"),
        ("a.json", '[\n"a", "b"]', "line 2: .* is no JSON object"),
        ("a.json", '[{"text": "' + "a" * 10_100_000, "over 10,000,000 characters"),
        ("a.json", '{"data": [{"text": "a"}]}', "it has 'data', and needs"),
        ("a.json", ARRAY.encode("cp1252"), "row 1: it has bytes .* --encoding"),
        ("a.jsonl.gz", LINES, "not gzipped"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "cut short"),
        ("a.tar.gz", "", "Unpack it first"),
        ("a.parquet", "PAR1", r"Cannot read a\.parquet"),
    ],
    ids=range(11),
)
def test_a_broken_file_is_named(name, content, message, read):
    with pytest.raises(DataError, match=message):
        read(name, content)


def test_a_shared_mistake_is_one_error_and_an_odd_first_row_gets_the_blame(read):
    def error(rows):
        with pytest.raises(DataError) as found:
            read(write_rows(Path("a.jsonl"), rows))
        return str(found.value).splitlines()[1:-1]

    [line] = error([{"question": "q", "reply": "r"}] * 100)
    assert line.startswith("  a.jsonl, line 1: it has 'question', 'reply'") and line.endswith("at least 19 more.")
    [line] = error([{"text": "a"}, *ROWS[:2] * 20])
    assert line.startswith("  a.jsonl, line 1: it holds rows of text, and a.jsonl, line 2 holds messages")
    [line] = error([{"text": "a", "label": label} for label in ("Cat", *["cat", "dog"] * 20)])
    assert line.startswith("  a.jsonl, line 1: its class 'Cat' differs")


def test_files_that_only_share_a_word_with_the_new_layouts_are_read_as_before(read):
    assert read("a.csv", "text,label,conversation,rejected\na,0,7,no\nb,1,7,no\n") == ["a", "b"]
    assert read("a.jsonl", '{"prompt": "q", "completion": "r", "conversation": "c7"}') == [["q", "r"]]
    assert read("a.txt", "mail, messages, and output\n")[0] == "mail, messages, and output"


def test_a_key_that_is_not_used_is_named(read, capsys):
    read(write_rows(Path("a.jsonl"), [{"prompt": "q", "completion": "r", "score": 3, "note": None}]))
    assert "Keys that are not used: 'score'." in capsys.readouterr().err


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ","), ("a.csv", ";")])
def test_stray_quotes_do_not_join_rows(name, delimiter, read):
    texts = [{3: '"great', 12: 'it has 12"'}.get(n, "fine") for n in range(20)]
    lines = [f"text{delimiter}label", *(f"{text}{delimiter}{n % 2}" for n, text in enumerate(texts))]
    with pytest.raises(DataError, match="line 5 to 14: a quote joins these lines"):
        read(name, "\n".join(lines))
    letter = "Dear Ann, hello;\nthanks"
    assert read(name, f'text{delimiter}label\n"{letter}"{delimiter}0\nb{delimiter}1') == [letter, "b"]


@pytest.mark.parametrize(
    "labels", [("1.00", "0", "1", "0.00"), ("1,0", "0", "1", "0,0"), ("1", "-0", "+1", "0E+00", "1e0", "0")]
)
def test_one_number_is_one_class(labels, read):
    read("a.csv", "text;label\n" + "".join(f"a;{label}\n" for label in labels))
    assert read.classes == ["1", "0"] * (len(labels) // 2)


@pytest.mark.parametrize("labels", [("1", "1,000"), ("1", "01"), ("3.1", "3.10")])
def test_numbers_that_may_be_two_classes_are_refused(labels, read):
    with pytest.raises(DataError, match="in form alone"):
        read("a.csv", "text;label\n" + "".join(f"a;{label}\n" for label in labels))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.json.gz", "a.parquet"])
def test_memory_does_not_grow_with_the_file(name, tmp_path):
    rows = [{"text": f"{n} " + "word " * 1000} for n in range(4000)]
    if name == "a.parquet":
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / name, use_dictionary=False, write_batch_size=16)
    else:
        (tmp_path / name).write_bytes(gzip.compress(json.dumps(rows).encode(), 1))
    held_by_arrow = []

    class Watching(ReadContext):
        def spool(self):
            spool = super().spool()
            append = spool.append
            spool.append = lambda item: (held_by_arrow.append(pa.total_allocated_bytes()), append(item))
            return spool

    start = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        with Watching(tmp_path, skip_bad=False) as context:
            assert len(TextData(TextSettings(model="m", data=tmp_path / name, out=tmp_path), context).samples) == 4000
        assert tracemalloc.get_traced_memory()[1] + max(held_by_arrow) - start < 20_000_000 / 4
    finally:
        tracemalloc.stop()
