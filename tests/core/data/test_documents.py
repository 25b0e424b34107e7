import gzip
import json
import os
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from toolkit import UserError
from toolkit.data import Text, cache_entry, cached_file
from toolkit.data.documents import PIECE_CHARS

DOCUMENTS = ["First\u2028still first", "Second: é\nwith two lines"]
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)


def read(name, key="text"):
    return [piece.text for piece in Text.find(name, key).pieces(lambda finding: None)]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", JSONL.encode()),
        ("a.jsonl", ("\ufeff" + JSONL.replace("\n", "\r\n\r\n")).encode()),
        ("a.JSONL", JSONL.replace('"text"', '"Text"').encode("utf-16")),
        ("a.json.gz", gzip.compress(JSONL.encode(), mtime=0)),
        ("a.json", json.dumps([{"text": text} for text in DOCUMENTS], indent=2).encode()),
        ("part-00000", JSONL.encode()),
    ],
)
def test_json_gives_the_same_documents_however_it_was_saved(name, data):
    Path(name).write_bytes(data)
    assert read(name) == DOCUMENTS


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


SKIPPABLE = b"\x50\x2a\x4d\x18\x04\0\0\0size"  # pzstd writes one before each frame.
# A frame that declares the 2 GiB window of `zstd --long=31`, and has one uncompressed block.
LONG_WINDOW = b"\x28\xb5\x2f\xfd\0\xa8" + (8 * len(JSONL.encode()) + 1).to_bytes(3, "little")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl.zst", zstd(JSONL[:9]) + zstd("") + zstd(JSONL[9:])),
        ("a.jsonl.zst", SKIPPABLE + zstd(JSONL[:9]) + SKIPPABLE + zstd(JSONL[9:])),
        ("a.jsonl.zst", LONG_WINDOW + JSONL.encode()),
        ("a.jsonl.zstd", zstd(JSONL)),
    ],
    ids=["frames", "pzstd", "long window", "zstd suffix"],
)
def test_zstd_shards_are_read_as_corpora_have_them_and_refused_if_cut_short(name, data):
    Path("data/chunk1").mkdir(parents=True)
    Path("data/chunk1", name).write_bytes(data)
    assert read("data") == DOCUMENTS
    Path("data/chunk1", name).write_bytes(data[:-3])
    with pytest.raises(UserError, match=f"{name} is a damaged zstd file"):
        read("data")


def test_parquet_gives_the_named_column_and_names_a_bad_row():
    table = pyarrow.table({"body": DOCUMENTS, "text": ["fine", None]})
    pyarrow.parquet.write_table(table, "a.parquet")
    assert read("a.parquet", "body") == DOCUMENTS
    with pytest.raises(UserError, match='row 2: "text" is null'):
        read("a.parquet")


def test_every_bad_record_is_named_by_line():
    bad = [
        '{"text": 3}',
        '{"text": "cut',
        "[1]",
        '{"body": "x"}',
        r'{"text": "\ud800"}',
        "[" * 9999,
    ]
    Path("a.jsonl").write_text("\n".join(['{"text": "fine"}', "", *bad]))
    assert [finding.message for finding in Text.find("a.jsonl").check()] == [
        'a.jsonl, line 3: "text" is 3, not a string.',
        "a.jsonl, line 4: not valid JSON (Unterminated string starting at column 10).",
        "a.jsonl, line 5: [1] is not a JSON object.",
        'a.jsonl, line 6: no key "text" (it has: body).',
        'a.jsonl, line 7: "text" holds half of a surrogate pair.',
        "a.jsonl, line 8: the record is nested more than 64 deep.",
    ]


def test_a_wrong_key_is_said_once():
    Path("a.jsonl").write_text('{"question": "q", "answer": "a"}\n' * 500)
    (finding,) = Text.find("a.jsonl").check()
    assert "it has: question, answer" in finding.message
    assert "--json-key" in finding.fix


def test_a_folder_is_read_in_order_and_what_it_skips_is_named():
    Path("data/b").mkdir(parents=True)
    for name in ("b/2.txt", "a.txt", "c.md", "README.md", "photo.png", ".hidden.txt"):
        Path("data", name).write_text(name)
    Path("data/b/loop").symlink_to("..")
    assert read("data") == ["a.txt", "b/2.txt", "c.md"]
    assert "README.md, photo.png." in Text.find("data").check()[0].message


@pytest.mark.parametrize("unit", ["A line of text.\n", "no_line_ends ", "无空格"])
def test_a_long_file_is_one_document_in_bounded_pieces(unit):
    text = unit * (3 * 2**20 // len(unit))
    Path("long.txt").write_text(text, encoding="utf-8")
    pieces = list(Text.find("long.txt").pieces(lambda finding: None))
    assert "".join(piece.text for piece in pieces) == text
    assert max(len(piece.text) for piece in pieces) <= PIECE_CHARS
    middle = [(False, False)] * (len(pieces) - 2)
    assert [(p.first, p.last) for p in pieces] == [(True, False), *middle, (False, True)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "holds no text"),
        ("a.csv", "text\nhello", "is a .csv table"),
        ("a.parquet", "hello", "cannot be read as Parquet"),
    ],
)
def test_a_file_with_nothing_to_train_on_is_refused(name, content, message):
    Path(name).write_text(content)
    assert message in Text.find(name).check()[0].message


def test_the_built_in_text_has_no_paragraph_twice():
    paragraphs = [
        p for document in read("builtin:python-reference") for p in document.split("\n\n")
    ]
    assert len(paragraphs) == len(set(paragraphs)) > 1000


def test_a_folder_gives_no_pipe_no_run_and_no_cache():
    for name in ("a.txt", "out/run.json", "out/final/README.txt", "out/b.txt", "tokens-v1/c.txt"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text('{"format_version": 1, "recipe": "any", "plugin": "any"}')
    cached_file(cache_entry("bytes-v1", "any", "."), [b"cached"])
    os.mkfifo("pipe.txt")
    text = Text.find(".")
    assert [*map(str, text.files)] == ["a.txt", "out/b.txt", "tokens-v1/c.txt"]
    assert text.skipped == (Path("pipe.txt"),)
    assert "pipe.txt" in text.check()[0].message
