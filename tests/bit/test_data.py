"""From `--data-path` to rows of bits."""

import gzip
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from tests.bit.support import settings
from toolkit import Run, UserError
from toolkit_bit.data.bits import decode
from toolkit_bit.data.corpus import prepare_corpus
from toolkit_bit.data.samples import ByteFile, Samples
from toolkit_bit.planning.checks import check

BINARY = np.random.default_rng(0).bytes(2000)
RECORDS = "".join(json.dumps({"text": f"línea {n}"}) + "\n" for n in range(50)).encode()
LINES = "".join(f"línea {n}\n" for n in range(50)).encode()


def prepare(*data_path, **values):
    chosen = settings(data_path=data_path, data_cache_path="cache", **values)
    return prepare_corpus(Run("bit-transformer", chosen), print)


def bytes_of(name, **values):
    return Path(prepare(name, **values)["corpus"][0]["path"]).read_bytes()


def samples_of(*data_path, **values):
    corpus = [ByteFile(**file) for file in prepare(*data_path, **values)["corpus"]]
    return Samples(corpus, settings(**values))


def rows(samples, positions, training=True):
    bits, real = samples.batch(positions, training)
    whole = [row[: count // 9 * 9] for row, count in zip(bits, real.sum(axis=1), strict=True)]
    return [decode(row)[0].tobytes() for row in whole]


def findings(*data_path, **values):
    given = frozenset({"data_path", *values})
    return check(Run("bit-transformer", settings(data_path=data_path, **values), given=given))


@pytest.mark.parametrize(
    "content",
    [BINARY, bytes(100), "汉字 العربية 🙂\r\n".encode() * 9, "wide".encode("utf-16") * 9, RECORDS],
    ids=["binary", "zeros", "scripts", "utf-16", "json"],
)
def test_any_file_is_its_own_bytes_and_is_not_copied(content):
    Path("file.txt").write_bytes(content)
    assert findings("file.txt") == []
    assert bytes_of("file.txt") == content
    assert not Path("cache").exists()


def test_a_folder_is_its_files_in_order_each_read_by_its_kind():
    Path("data/b").mkdir(parents=True)
    Path("data/a.bin").write_bytes(BINARY)
    Path("data/b/c.jsonl").write_bytes(RECORDS)
    Path("data/b/loop").symlink_to("..")
    Path("data/d.txt.gz").write_bytes(gzip.compress(b"packed"))
    pyarrow.parquet.write_table(pyarrow.table({"text": ["x\n", "", "y"]}), "data/e.parquet")
    Path("data/f.json").write_text('[{"text": "z"}]')
    Path("data/empty").touch()
    Path("data/.hidden").write_text("no")
    assert findings("data") == []
    assert bytes_of("data") == BINARY + LINES + b"packed" + b"x\ny\nz\n"
    assert bytes_of("data/b/c.jsonl", raw_bytes=True) == RECORDS


def test_the_cache_is_reused_until_a_file_changes(capsys):
    Path("a.jsonl").write_bytes(RECORDS)
    first, again = prepare("a.jsonl"), prepare("a.jsonl")
    assert first == again
    assert capsys.readouterr().out.count("Gathering") == 1
    Path("a.jsonl").write_bytes(RECORDS.replace(b"7", b"8"))
    assert bytes_of("a.jsonl") == LINES.replace(b"7", b"8")
    assert prepare("a.jsonl")["data_fingerprint"] != first["data_fingerprint"]


def test_jsonl_with_no_text_is_read_as_bytes_with_a_warning():
    content = RECORDS.replace(b"text", b"body")
    Path("a.jsonl").write_bytes(content)
    (found,) = findings("a.jsonl")
    assert (found.severity, 'no key "text"' in found.message) == ("warning", True)
    assert bytes_of("a.jsonl") == content
    assert bytes_of("a.jsonl", json_key="body") == LINES
    assert [found.severity for found in findings("a.jsonl", json_key="bdy")] == ["error"]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.txt", b"", "a.txt is empty"),
        ("a.txt", b"short", "a.txt has 5 bytes; --seq-length 288 needs 34"),
        ("a.jsonl", RECORDS + b"{oops\n", "a.jsonl, line 51"),
        ("a.jsonl", b"A title\n" + RECORDS, "a.jsonl, line 1"),
        ("a.parquet", BINARY, "cannot be read as Parquet"),
        ("a.gz", gzip.compress(BINARY, mtime=0)[:-50], "a.gz is a damaged gzip file"),
    ],
    ids=["empty", "short", "record", "first record", "parquet", "gzip"],
)
def test_a_bad_file_is_named_and_leaves_nothing_in_the_cache(name, content, said):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=said):
        prepare(name)
    assert not any(path.is_file() for path in Path("cache").rglob("*"))


def test_preflight_names_every_path_that_is_wrong():
    Path("folder").mkdir()
    Path("folder/link").symlink_to("nowhere")
    missing, broken = findings("absent.txt", "folder")
    assert "absent.txt does not exist" in missing.message
    assert "Cannot read folder/link" in broken.message


def test_held_out_bytes_count_once_and_are_never_trained_on():
    Path("a").write_bytes(b"t" * 1900 + BINARY[:100])
    samples = samples_of("a", seq_length=100)
    assert b"".join(rows(samples, range(samples.eval_count), training=False)) == BINARY[:100]
    bits, real = samples.batch(range(3000), training=True)
    assert real.all()
    assert (bits == bits[0]).all()
    assert samples_of("a", eval_bytes=7).eval_bytes == 7
    assert samples_of("a", eval_bytes=0).eval_count == 0


def test_an_epoch_repeats_no_byte_and_the_next_is_cut_elsewhere():
    Path("a").write_bytes(BINARY)
    samples = samples_of("a", seq_length=90, eval_bytes=0)
    first, second = ([BINARY.index(r) for r in rows(samples, range(n, n + 199))] for n in (0, 199))
    assert sorted(first) == list(range(min(first), min(first) + 1990, 10)) != first
    assert min(first) != min(second)


def test_the_smallest_file_that_preflight_accepts_gives_whole_rows():
    Path("a").write_bytes(BINARY[:34])
    assert findings("a") == []
    assert samples_of("a").batch(range(20), training=True)[1].all()


def test_sources_mix_by_their_weights_or_else_by_their_sizes():
    Path("a").write_bytes(b"a" * 3000)
    Path("b").write_bytes(b"b" * 1000)
    for words, of_a in ((["a", "b"], 75), (["0.1", "a", "0.9", "b"], 10)):
        counts = Counter(row[:1] for row in rows(samples_of(*words), range(100)))
        assert counts == {b"a": of_a, b"b": 100 - of_a}


def test_the_order_of_rows_is_that_of_earlier_releases():
    """Resumed runs depend on it."""
    Path("a").write_bytes(bytes(range(256)))
    drawn = rows(samples_of("a", seq_length=90, seed=3), [0, 1, 2, 50, 10**9])
    assert [row[0] for row in drawn] == [15, 155, 25, 12, 77]
