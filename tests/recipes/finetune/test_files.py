"""Files as people have them. No model is loaded here."""

import csv
import json
import struct
import tracemalloc
import unicodedata
import zlib
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from tests.recipes.finetune import toys
from truefit import DataError
from truefit.recipes.finetune.picture_data import PictureData
from truefit.recipes.finetune.pictures import open_picture
from truefit.recipes.finetune.read_context import BadSample, ReadContext
from truefit.recipes.finetune.samples import divide
from truefit.recipes.finetune.settings import ImageSettings, TextSettings
from truefit.recipes.finetune.text_data import Kind, TextData

ROWS = [('café, "très" bon', "é 1"), ("two\nlines; here", "b"), ("NA", "b")]
CLEAN = 'text,label\n"café, ""très"" bon",é 1\n"two\nlines; here",b\nNA,b\n'
JSON_LINES = "".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in ROWS)


@pytest.fixture
def texts(tmp_path):
    def read(name, content=None, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        settings = TextSettings(model="m", data=tmp_path / name, out=tmp_path / "run", **options)
        with ReadContext(settings.out, skip_bad=settings.skip_bad) as context:
            data = TextData(settings, context)
            values, names = [value for _, value in data], list(data.samples.classes)
        if data.kind is Kind.LABELLED:
            return [(value, names[label]) for value, label in zip(values, data.samples.labels, strict=True)]
        return values

    return read


def read_pictures(data, **options):
    settings = ImageSettings(model="m", data=data, out=data.parent / "run", **options)
    with ReadContext(settings.out, skip_bad=False) as context:
        found = PictureData(settings, context)
    return list(found.samples.classes), len(found.samples), found.samples.validation_from, found.digest.hexdigest()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("a.txt", JSON_LINES),
        ("A.CSV", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", CLEAN.replace("\n", "\r").encode("utf-16")),
        ("a.csv", 'Text of May;\n;\n LABEL ;Text;\né 1;"café, ""très"" bon";\n;;\n\nb ;"two\nlines; here";\nb;NA'),
        ("a.csv", CLEAN.replace("é 1", unicodedata.normalize("NFD", "é 1")) + "\ufeffText,Label\n"),
        ("a.txt", 'text\tlabel\r\n"café, ""très"" bon"\té 1\r\n"two\nlines; here"\tb\r\nNA\tb\r\n'.encode("utf-16")),
        ("a.jsonl", ("\n" + JSON_LINES.replace('"text"', '"Text"').replace("\n", "\r\n\r\n")).encode("utf-16")),
    ],
    ids=range(8),
)
def test_every_spelling_of_a_table_gives_the_same_rows(name, content, texts):
    limit = csv.field_size_limit()
    assert texts(name, content) == ROWS
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_wins_over_the_encoding_that_is_named(encoding, texts):
    assert texts("a.csv", f"\ufeff{CLEAN}".encode(encoding), encoding="cp1252") == ROWS
    assert texts("a.csv", CLEAN.encode(encoding), encoding=encoding) == ROWS


def test_what_options_and_scripts_change(texts):
    assert texts("a.csv", CLEAN.encode("cp1252"), encoding="cp1252") == ROWS
    named = CLEAN.replace("text,label", "The Review,Stars")
    assert texts("a.csv", named, text_column="the review", label_column="stars") == ROWS
    assert texts("a.tsv", 'text\tlabel\n"Yes" I said\t1.0\nno\t2\n') == [('"Yes" I said', "1"), ("no", "2")]
    assert texts("a.csv", CLEAN + "a,b,c\n,b\n", skip_bad=True) == ROWS
    assert texts("a.csv", f"text,label\n{'a' * 200_000},1\nb,2")[0] == ("a" * 200_000, "1")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN + "well, yes,b\n", r"a\.csv, line 6: it has more cells"),
        ("a.csv", CLEAN + '"open,b\nnext,b\n', "line 6 to 7: a quote is not closed"),
        ("a.csv", CLEAN + "x,#N/A\n", "line 6: its 'label' is #N/A"),
        ("a.csv", CLEAN + "no label\n", "line 6: its 'label' is empty"),
        ("a.csv", CLEAN + "x,É 1.\n", "line 6: its class 'É 1.' differs from 'é 1'"),
        ("a.csv", CLEAN.encode("cp1252"), "line 2: it has bytes .* --encoding"),
        ("a.csv", CLEAN.encode("utf-16-le"), "line 1: it has a NUL"),
        ("a.csv", CLEAN.encode("utf-16")[:-1], "cut short"),
        ("a.csv", CLEAN.replace("label", "lable"), "line 1 has no column 'label'. If one of 'lable'"),
        ("a.csv", CLEAN.replace("text", "txet"), "line 1 has the columns 'txet', 'label'"),
        ("a.csv", "text,label,Label\n", "names 'label' twice"),
        ("a.csv", "text,label\n", "no text to train on"),
        ("a.csv", "text,label\na,b\nc,b\n", "one class"),
        ("a.csv", "text,label\n" + "".join(f"a,{n}\n" for n in range(30)), "30 classes for 30 texts"),
        ("a.jsonl", JSON_LINES + "{broken\n", "line 4: it is not JSON"),
        ("a.jsonl", JSON_LINES + '{"text": "a"}\n', "line 4: it holds rows of text, and .*line 1 holds texts with"),
        ("a.jsonl", JSON_LINES.replace("label", "lable"), "line 1: it has 'lable' and no 'label'"),
        ("a.jsonl", '{"prompt": "a", "completoin": "b"}', "line 1: it has 'prompt', 'completoin'"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .* no character"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}', "line 1: its 'label' is not text"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "no message from the assistant"),
        ("a.jsonl", '{"messages": [{"role": "asistant", "content": "a"}]}', "in message 1, its role is 'asistant'"),
        ("a.jsonl", '{"a": ' * 70 + "1" + "}" * 70, "nested over 64"),
        ("a.jsonl", '{"a": ' + "[" * 100_000, "nested over 64"),
        ("a.jsonl", "\n" + "a" * 10_000_001, "line 2 has over 10,000,000 characters"),
        ("a.txt", "a\n" * 20_000 + "\0", "line 20001: it has a NUL"),
        ("a.txt", " \n", "no text to train on"),
        ("a.xlsx", "PK", "Save it as CSV"),
    ],
    ids=lambda value: ascii(value[:12]),
)
def test_what_is_broken_or_ambiguous_is_named(name, content, message, texts):
    with pytest.raises(DataError, match=message):
        texts(name, content)


def test_a_folder_of_texts(texts, tmp_path):
    long = "some words,\n\nand more " * 2000
    files = {"b.TXT": long.replace("\n", "\r\n").encode("utf-16"), "a/é.md": b"first", "x.png": b"\0"}
    for name, content in (files | {".git/x.txt": b"\0", "__MACOSX/x.txt": b"\0", "._b.txt": b"\0"}).items():
        (tmp_path / "texts" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "texts" / name).write_bytes(content)
    chunks = texts("texts")
    assert "".join(chunk or "|" for chunk in chunks) == f"first\n|{long.rstrip()}\n|"
    assert all(chunk[0].isspace() for chunk in chunks[chunks.index(None) + 2 : -1])
    (tmp_path / "texts/a/loop").symlink_to(tmp_path / "texts")
    with pytest.raises(DataError, match="loop is a link to a folder that holds it"):
        texts("texts")


def test_a_class_only_in_the_validation_file(texts, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.csv").write_text(CLEAN)
    (tmp_path / "data/Dev.csv").write_text("text,label\na,b\na,c\n")
    with pytest.raises(DataError, match=r"Dev\.csv, line 3: its class 'c' is found only in the validation"):
        texts("data")


def test_memory_does_not_grow_with_the_text(tmp_path):
    data = toys.write_rows(tmp_path / "a.jsonl", [{"text": "word " * 2000}] * 1000)
    tracemalloc.start()
    try:
        with ReadContext(tmp_path, skip_bad=False) as context:
            assert len(TextData(TextSettings(model="m", data=data, out=tmp_path), context).samples) == 1000
        assert tracemalloc.get_traced_memory()[1] < data.stat().st_size / 10
    finally:
        tracemalloc.stop()


def test_each_class_is_held_out_in_proportion():
    labels = [0] * 100 + [1] * 4 + [2]
    train, held = divide(105, None, labels, TextSettings(model="m", data="d", out="o"), 1000)
    assert Counter(labels[index] for index in held) == {0: 10, 1: 1}
    assert sorted([*train, *held]) == list(range(105))


def test_litter_wrappers_and_tables_give_the_same_pictures(tmp_path):
    clean = read_pictures(toys.write_pictures(tmp_path / "clean", 2))
    assert clean[:3] == (list(toys.COLOURS), 6, None)
    messy = toys.write_pictures(tmp_path / "my data/unpacked", 2)
    (messy / "red/1.png").rename(messy / "red/1 é.PNG")
    (messy / "green é").rename(messy / unicodedata.normalize("NFD", "green é"))
    for name in ("red/Thumbs.db", ".DS_Store", "../__MACOSX/red/0.png", ".hidden/0.png", "red/._0.png", "notes.txt"):
        (messy / name).parent.mkdir(parents=True, exist_ok=True)
        (messy / name).write_bytes(b"\0")
    assert read_pictures(messy.parent) == clean

    rows = [
        f"{name};unpacked\\{name}\\{n}.png".replace("red\\1.png", "red\\1 é.PNG") for name in clean[0] for n in (0, 1)
    ]
    (table := messy.parent / "list.csv").write_text("\r\n".join(["Photos", "Class;File Name", *rows]), "utf-16")
    assert read_pictures(table) == clean
    (messy / "blue/1.png").unlink()
    with pytest.raises(DataError, match=r"list\.csv, line 4: .*1\.png: there is no such file"):
        read_pictures(table)


def test_train_is_a_class_or_a_part(tmp_path):
    vehicles = toys.write_pictures(tmp_path / "vehicles", 1)
    (vehicles / "red").rename(vehicles / "train")
    assert read_pictures(vehicles)[0] == ["blue", "green é", "train"]
    for part in ("train", "test"):
        toys.write_pictures(tmp_path / "parts" / part, 1)
    assert read_pictures(tmp_path / "parts")[1:3] == (6, 3)
    toys.write_pictures(tmp_path / "parts/vaildation", 1)
    with pytest.raises(DataError, match="not clear what vaildation is for"):
        read_pictures(tmp_path / "parts")


def test_every_mode_opens_as_a_viewer_shows_it(tmp_path):
    levels = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
    levels[0, 0] = 255
    grey, turned = Image.fromarray(levels), Image.Exif()
    turned[0x0112] = 6
    clear = grey.convert("RGBA")
    clear.putpixel((0, 0), (0, 0, 0, 0))
    for name, picture, options in [
        ("grey.png", grey, {}),
        ("palette.gif", grey.convert("P"), {}),
        ("clear.png", clear, {}),
        ("print.tif", grey.convert("CMYK"), {}),
        ("deep.png", Image.fromarray(levels.astype(np.uint16) * 257), {}),
        ("turned.png", grey.transpose(Image.Transpose.ROTATE_90), {"exif": turned}),
    ]:
        picture.save(tmp_path / name, **options)
        assert np.array_equal(open_picture(tmp_path / name, 512), np.dstack([levels] * 3)), name


def test_large_pictures_are_shrunk_or_refused(tmp_path):
    Image.new("RGB", (400, 300)).save(tmp_path / "photo.jpg")
    assert open_picture(tmp_path / "photo.jpg", 70).size == (100, 75)
    Image.new("L", (1, 1)).save(file := tmp_path / "vast.png")
    png = bytearray(file.read_bytes())
    for side in (13_000, 60_000):
        png[16:24] = struct.pack(">II", side, side)
        png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
        file.write_bytes(png)
        with pytest.raises(BadSample, match="over 150,000,000 pixels"):
            open_picture(file, 512)
