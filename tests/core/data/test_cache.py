import hashlib
import json
import os
from pathlib import Path

import pytest
from megatron.core.datasets.indexed_dataset import IndexedDataset
from transformers import AutoTokenizer

from tests.support import toolkit
from toolkit import UserError
from toolkit.data import (
    Text,
    TokenFile,
    Tokenizer,
    cache,
    cache_entry,
    cached_file,
    cached_tokens,
    content_digest,
)
from toolkit.data.indexed import write_tokens


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train([Text.find("builtin:python-reference")], 600)


@pytest.fixture
def reference(tokenizer):
    tokenizer.save(Path("tokenizer"))
    return AutoTokenizer.from_pretrained("tokenizer")


def test_a_trained_tokenizer_has_gemmas_special_ids_and_loses_no_text(reference):
    assert (reference.pad_token_id, reference.eos_token_id, reference.bos_token_id) == (0, 1, 2)
    text = "Tabs\tand  spaces , 中文 and 🙂\n"
    assert reference.decode(reference(text).input_ids) == "<bos>" + text


def test_a_long_document_in_pieces_gets_the_tokens_of_the_whole(tokenizer, reference):
    text = "".join(f"Line {number}, of the statement. \n\n" for number in range(30_000))
    Path("long.txt").write_text(text)
    file = cached_tokens(Text.find("long.txt"), tokenizer, print)
    assert file.sequence_count > 2
    assert file.tokens.tolist() == [*reference(text).input_ids, 1]


def test_text_is_tokenized_once_until_it_changes_or_the_cache_is_damaged(tokenizer):
    def tokenized():
        said = []
        return cached_tokens(Text.find("a.txt"), tokenizer, said.append, Path("cache")), bool(said)

    Path("a.txt").write_text("one thing")
    first, worked = tokenized()
    assert (worked, tokenized()[1]) == (True, False)
    fingerprint = first.fingerprint()
    Path(f"{first.prefix}.idx").write_bytes(b"")
    again, worked = tokenized()
    assert (worked, again.fingerprint()) == (True, fingerprint)
    Path("a.txt").write_text("and another")
    assert tokenized()[0].fingerprint() != fingerprint


@pytest.mark.parametrize("sealed", [True, False], ids=["sealed", "of the first release"])
def test_a_cache_entry_that_was_zeroed_or_cut_is_made_again(tokenizer, sealed):
    def tokens(said):
        file = cached_tokens(Text.find("a.txt"), tokenizer, said.append, "cache")
        if not sealed:
            next(Path("cache").rglob("*.digest")).unlink()
        return file.files[1], file.tokens.tolist()

    Path("a.txt").write_text("A statement and an expression. " * 2000)
    path, whole = tokens([])
    content = path.read_bytes()
    assert (tokens(said := []), said) == ((path, whole), [])
    flipped = [bytes([content[0] ^ 1]) + content[1:]] * sealed
    for damaged in (content[:99], content[:4096] + bytes(4096) + content[8192:], *flipped):
        path.write_bytes(damaged)
        assert tokens([])[1] == whole


def test_a_cached_file_is_written_once_unless_it_is_damaged():
    path = cache_entry("test-v1", "any", "cache")
    assert cached_file(path, [b"one"]).read_bytes() == b"one"
    assert cached_file(path, [b"two"]).read_bytes() == b"one"
    path.write_bytes(b"on")
    assert cached_file(path, [b"two"]).read_bytes() == b"two"


def test_a_digest_sees_any_change_and_reads_an_unchanged_large_file_once(monkeypatch):
    content = bytearray(20 << 20)
    (path := Path("large")).write_bytes(content)
    parts = (hashlib.sha256(part).digest() for part in (content[: 16 << 20], content[16 << 20 :]))
    stored_format = hashlib.sha256(hashlib.sha256(b"".join(parts)).digest()).hexdigest()
    assert content_digest([path]) == stored_format
    with monkeypatch.context() as patch:
        patch.delattr(cache, "_hash")
        assert content_digest([path]) == stored_format
    dates = path.stat()
    content[17_000_001] = 1
    path.write_bytes(content)
    os.utime(path, ns=(dates.st_atime_ns, dates.st_mtime_ns))
    assert content_digest([path]) != stored_format


def test_a_crash_between_the_renames_leaves_no_mismatched_pair(monkeypatch):
    def write(*documents):
        with write_tokens(Path("p"), 9) as writer:
            for ids in documents:
                writer.add(ids, True)

    write([1], [2, 3])
    rename = Path.replace
    monkeypatch.setattr(Path, "replace", lambda a, b: 1 / 0 if b.suffix == ".idx" else rename(a, b))
    with pytest.raises(ZeroDivisionError):
        write([4, 5], [6])
    with pytest.raises(UserError, match=r"Cannot read p\.idx"):
        TokenFile(Path("p"))
    monkeypatch.setattr(Path, "replace", rename)
    write([1])
    Path("p/cache").mkdir(parents=True)  # As Megatron leaves it.
    assert TokenFile.find(Path("p")) == Path("p")


def test_a_bad_record_beyond_preflights_reach_is_named_and_makes_no_entry(tokenizer):
    Path("a.jsonl").write_text((json.dumps({"text": "word " * 1000}) + "\n") * 900 + "oops\n")
    text = Text.find("a.jsonl")
    assert text.check() == []
    with pytest.raises(UserError, match="line 901"):
        cached_tokens(text, tokenizer, print, Path("cache"))
    assert [path for path in Path("cache").rglob("[!.]*") if path.is_file()] == []


@pytest.mark.slow
@pytest.mark.parametrize("ending", [[], [1]])
def test_preprocess_writes_what_transformers_encodes_for_megatron_to_read(reference, ending):
    texts = ["The first document.", "And the second, é."]
    Path("a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    flags = [
        "--tokenizer",
        "tokenizer",
        "--output-prefix",
        "out/p",
        *["--append-eod"] * len(ending),
    ]
    Path("out").mkdir()
    if ending:
        Path("out/p_text_document.bin").write_text("older")
    said = toolkit("data", "preprocess", "a.jsonl", *flags).output
    assert ("This replaces out/p_text_document.bin" in said) == bool(ending)
    written = IndexedDataset("out/p_text_document")
    assert [ids.tolist() for ids in written[:]] == [reference(t).input_ids + ending for t in texts]


@pytest.mark.slow
def test_preprocess_reports_bad_input_and_a_bad_tokenizer_together():
    Path("model").mkdir()
    Path("model/config.json").write_text('{"model_type": "gemma2"}')
    flags = ["--tokenizer", "model", "--output-prefix", "p"]
    said = toolkit("data", "preprocess", "absent.txt", *flags, expect=2).output
    assert "absent.txt does not exist" in said
    assert "Cannot load the tokenizer model" in said
