import json
from pathlib import Path

import pytest

from tests.support import toolkit
from toolkit import UserError
from toolkit.data import HubDataset
from toolkit.data import hub as hub_module

SHARDS = [f"en/train-0000{n}-of-00002.parquet" for n in range(2)]
CONFIGS = {
    "en": {"data_files": [{"split": "train", "path": "en/train-*"}]},
    "fr": {"data_dir": "fr"},
}


def files(name, paths, configs=None, split="train"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hub_module, "_listing", lambda repository: (paths, configs or {}))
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
    assert files("a/b", ["latest.jsonl", "loader.py"]) == ["latest.jsonl"]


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
