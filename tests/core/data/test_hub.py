import io
import json
import os
import sys
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from tests.support import TINY, codes, errors, plan, toolkit
from toolkit import UserError
from toolkit.data import HubDataset, Text, Tokenizer, hub_client

SHARDS = [f"en/train-0000{n}-of-00002.parquet" for n in range(2)]
CONFIGS = {
    "en": {"data_files": [{"split": "train", "path": "en/train-*"}]},
    "fr": {"data_dir": "fr"},
}


def files(name, paths, configs=None, split="train"):
    with pytest.MonkeyPatch.context() as patch:
        sizes = paths if isinstance(paths, dict) else dict.fromkeys(paths, 0)
        listing = hub_client.Listing(sizes, configs or {})
        patch.setattr(hub_client, "listing_of", lambda repository: listing)
        return HubDataset.parse(name).files(split)


def test_a_path_is_never_taken_for_a_dataset():
    Path("data").mkdir()
    for name in ("data/train", "other/train.jsonl", "train", "./a/b", "a/b/c", "/a"):
        assert HubDataset.parse(name) is None
    assert HubDataset.parse("hf:data/train").repository == "data/train"
    assert HubDataset.parse("a/b::test") == HubDataset("a/b::test", "a/b", None, "test")


def test_splits_come_from_the_card_or_else_from_the_names():
    paths = ["README.md", "dataset_infos.json", *SHARDS, "fr/train.csv", "fr/dev.csv"]
    assert files("a/b:en", paths, CONFIGS) == SHARDS
    assert files("a/b:en", paths, CONFIGS, "validation") == []
    assert files("a/b:fr:validation", paths, CONFIGS) == ["fr/dev.csv"]
    copies = ["train_test/test.jsonl", "train_test/train.csv", "train_test/train.jsonl"]
    assert files("a/b", copies) == ["train_test/train.jsonl"]
    assert files("a/b", ["training/train.csv", "training/test.csv"]) == ["training/train.csv"]
    for name in ("shard", "Train"):
        assert files("a/b", [f"data/{name}{ONE}"]) == [f"data/{name}{ONE}"]
    assert files("a/b:default:validation", [f"data/valid{ONE}"]) == [f"data/valid{ONE}"]
    assert files("a/b", {"train.csv": 9000, "train_stats.json": 90}) == ["train.csv"]
    assert files("a/b", ["latest.jsonl", "loader.py"]) == ["latest.jsonl"]


ONE = "-00000-of-00001.parquet"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("paths", "declared"),
    [
        (["data/a.jsonl", "data/test/b.jsonl"], "data/*"),
        (["data/a.jsonl", "data/x/y/b.jsonl", "c.jsonl"], ["data/**"]),
        (["a.jsonl", "x/b.jsonl", "c.csv"], {"train": "**/*.jsonl", "test": ["c.csv"]}),
        ([f"data/train_sft{ONE}", f"data/train_gen{ONE}", f"data/test_sft{ONE}"], None),
        (["train.jsonl.zst", "test.jsonl.zst"], None),
        (["train/chunk1/a.jsonl.zstd", "test/chunk1/a.jsonl.zstd"], None),
        (["train/part.jsonl", "test/train_like.jsonl"], None),
        (["my-train.csv", "my-dev.csv", "stats.json"], None),
    ],
)
def test_the_splits_are_those_that_datasets_chooses(paths, declared):
    from datasets import data_files

    for path in map(Path("hub").joinpath, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    root = str(Path("hub").absolute())
    patterns = data_files.sanitize_patterns(declared or data_files.get_data_patterns(root))
    theirs = data_files.DataFilesDict.from_patterns(patterns, root)
    for split in {*map(str, theirs), "train"}:
        expected = sorted(path.removeprefix(f"{root}/") for path in theirs.get(split, ()))
        assert files("a/b", paths, {"default": {"data_files": declared}}, split) == expected


@pytest.mark.parametrize(
    ("name", "paths", "message"),
    [
        ("a/b", SHARDS, "several configurations"),
        ("a/b:de", SHARDS, "no configuration de"),
        ("a/b:en:test", SHARDS, "no split test"),
        ("a/b:en", SHARDS[:1], "only 1 of its 2 files"),
        ("a/b:en", ["loader.py"], "has no Parquet"),
    ],
)
def test_what_cannot_be_told_is_refused(name, paths, message):
    with pytest.raises(UserError, match=message):
        files(name, paths, CONFIGS)


@pytest.mark.slow
def test_a_dataset_is_fetched_and_then_works_offline(hub):
    row = b'{"question": "q", "answer": "a"}\n'
    card = [{"config_name": "main", "data_files": [{"split": "train", "path": "main/*"}]}]
    hub.add("acme/sums", {"main/a.jsonl": row, "main/b.jsonl": row * 2, "c.jsonl": row}, card)
    for env in ({}, {"HF_HUB_OFFLINE": "1"}):
        assert (
            json.loads(toolkit("data", "check", "acme/sums", "--json", env=env).stdout)["rows"] == 3
        )
    assert "the hub did not give" in toolkit("data", "check", "acme/other", expect=2).stderr


@pytest.mark.slow
def test_an_interrupted_download_is_finished_or_refused(hub):
    row = b'{"question": "q", "answer": "a"}\n'
    hub.add("acme/sums", {f"{name}.jsonl": row for name in "abcd"})
    check = ["data", "check", "acme/sums", "--json"]
    hub.failures = {"/c.jsonl": [403] * 10}  # However often the command asks.
    toolkit(*check, expect=2)
    offline = toolkit(*check, expect=2, env={"HF_HUB_OFFLINE": "1"})
    assert "the hub did not give" in offline.output
    hub.failures = {"/api/datasets/acme/sums": [429], "/d.jsonl": [429]}
    assert json.loads(toolkit(*check).stdout)["rows"] == 4
    assert not any(hub.failures.values())


@pytest.mark.slow
def test_a_plan_reads_only_the_start_of_a_large_dataset_and_a_run_reads_it_all(hub):
    rows = [{"body": os.urandom(500).hex()} for _ in range(12_000)]
    table = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows), table, row_group_size=500)
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    for name, content in (("jsonl", lines), ("parquet", table.getvalue())):
        hub.add(f"acme/{name}", {f"train.{name}": content})
        hub.served = 0
        (error,) = errors(plan(*TINY, "--data-path", f"hf:acme/{name}"))
        assert f"acme/{name}/train.{name}" in error["message"]
        assert 'no key "text"' in error["message"]
        assert 0 < hub.served < 0.7 * len(content)
    row = json.dumps({"question": "q", "answer": "a" * 7000}).encode() + b"\n"
    hub.add("acme/chats", {"train.jsonl": row * 10_000})
    hub.served = 0
    found = plan(
        "recipe", "qwen-lora-sft", "--train-file", "acme/chats", "--model-name", "./absent"
    )
    assert "sample" in codes(found, "warning")
    assert hub.served < 5 << 20
    hub.add("acme/small", {"train.jsonl.zst": pyarrow.compress(lines[:101_300], "zstd", True)})
    text = "from toolkit.data import Text; print(len([*Text.find('acme/small', 'body').pieces(0)]))"
    assert toolkit("-c", text, command=[sys.executable]).stdout == "100\n"


@pytest.mark.thorough
def test_preprocess_gives_the_same_files_for_zstd_shards_on_the_hub_as_for_their_text(hub):
    Tokenizer.train([Text.find("builtin:python-reference")], 300).save(Path("tokenizer"))
    lines = [json.dumps({"text": f"Statement {n}."}).encode() + b"\n" for n in range(4)]
    frames = [pyarrow.compress(line, "zstd", asbytes=True) for line in lines]
    Path("plain.jsonl").write_bytes(b"".join(lines[:3]))
    shards = {
        "train/chunk1/a.jsonl.zst": frames[0] + frames[1],
        "train/chunk2/a.jsonl.zstd": frames[2],
        "validation/chunk1/a.jsonl.zst": frames[3],
    }
    hub.add("acme/web", shards)
    for name, prefix in (("plain.jsonl", "a"), ("acme/web", "b")):
        toolkit("data", "preprocess", name, "--tokenizer", "tokenizer", "--output-prefix", prefix)
    for end in ("_text_document.bin", "_text_document.idx"):
        assert Path(f"a{end}").read_bytes() == Path(f"b{end}").read_bytes()
