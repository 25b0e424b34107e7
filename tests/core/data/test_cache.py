import json
from pathlib import Path

import pytest
from megatron.core.datasets.indexed_dataset import IndexedDataset
from transformers import AutoTokenizer

from tests.support import toolkit
from toolkit import UserError
from toolkit.data import Text, Tokenizer, cached_tokens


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


def test_a_bad_record_beyond_preflights_reach_is_named_and_caches_nothing(tokenizer):
    Path("a.jsonl").write_text((json.dumps({"text": "word " * 1000}) + "\n") * 900 + "oops\n")
    text = Text.find("a.jsonl")
    assert text.check() == []
    with pytest.raises(UserError, match="line 901"):
        cached_tokens(text, tokenizer, print, Path("cache"))
    assert [path for path in Path("cache").rglob("*") if path.is_file()] == []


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
    toolkit("data", "preprocess", "a.jsonl", *flags)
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
