"""Several sources, raw text, the cache and packing, surveyed in this process."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path
from tempfile import mkdtemp
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors

from tests.sft import tiny
from tests.sft.tiny import ROWS, write_rows
from tests.support import plan, toolkit
from toolkit import UserError
from toolkit.data import documents
from toolkit_sft.data import scan, store
from toolkit_sft.data.batches import Packer, spread
from toolkit_sft.data.encoding import Encoder
from toolkit_sft.data.order import Order
from toolkit_sft.data.source import find_source, parse_sources
from toolkit_sft.data.survey import survey
from toolkit_sft.settings import SftSettings, load_recipe

PROSE = "".join(f"The cache of day {n} was flushed, and the queue drained.\n" for n in range(60))


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


def numbered(name, count, kind="q"):
    return write_rows(name, [{"prompt": f"{kind}{n}", "completion": "a"} for n in range(count)])


def prepared(train_file, tokenizer=None, **values):
    values = {**load_recipe().values, "dev_file": None, "dev_fraction": 0, **values}
    settings, scratch = SftSettings(**values | {"train_file": train_file}), Path(mkdtemp(dir="."))
    encoder = Encoder(tokenizer or tiny.tokenizer("smollm2"), settings)
    encoder.tokenizer.save_pretrained(scratch / store.TOKENIZER)
    found = survey(settings, scratch, encoder)
    problems = [f for f in found.findings(skip_invalid=False) if f.severity != "info"]
    made = SimpleNamespace(survey=found, settings=settings, problems=problems)
    if all(problem.severity != "error" for problem in problems):
        (folder := scratch / "prepared").mkdir()
        store.assemble(found.parts, scratch / store.TOKENIZER, folder)
        assert store.fingerprint(folder) == found.fingerprint
        made.train, made.dev = store.Split(folder, "train"), store.Split(folder, "dev")
        made.texts = lambda split: [encoder.tokenizer.decode(ids) for ids, _ in split]
    return made


def prompts(made, split):
    return [text.split("user\n")[1].split("<")[0] for text in made.texts(split)]


@pytest.mark.parametrize(
    ("text", "sources"),
    [
        ("my rows.jsonl", [("my rows.jsonl", None)]),
        ("it's missing.jsonl", [("it's missing.jsonl", None)]),
        ("2024 chats.jsonl", [("2024 chats.jsonl", None)]),
        ("a.csv 'my rows.jsonl' ./a.csv", [("a.csv", None), ("my rows.jsonl", None)]),
        ("0.3 typo 0.7 owner/name:x", [("typo", 0.3), ("owner/name:x", 0.7)]),
    ],
)
def test_a_name_with_spaces_is_one_source_and_a_list_is_several(text, sources):
    Path("2024 chats.jsonl").touch()
    assert parse_sources("--train-file", text) == sources


@pytest.mark.parametrize("text", ["0.3 a.csv b.csv", "0 a.csv 1 b.csv", "1 a.csv 2 a.csv"])
def test_bad_weights_are_refused_under_the_flag_s_name(text):
    with pytest.raises(UserError, match=r"^--train-file"):
        parse_sources("--train-file", text)


@pytest.mark.slow
def test_flags_and_files_give_plugins_one_string_and_the_plan_each_share(model_folder):
    numbered("a.jsonl", 10), numbered("my b.jsonl", 40, "r")
    Path("mix.yaml").write_text("train_file: [3, a.jsonl, 1, my b.jsonl]")
    recipe = "recipe", "qwen-lora-sft", "--profile=local", f"--model-name={model_folder('qwen2')}"
    flags = plan(*recipe, "--train-file", 3, "a.jsonl", "--train-file", 1, "my b.jsonl")
    assert flags["settings"]["train_file"] == "3 a.jsonl 1 'my b.jsonl'"
    shown = " ".join(toolkit(*recipe, "--config", "mix.yaml", "--dry-run").stdout.split())
    # 30 steps of 2 are 1.25 epochs of the 47 rows not held out. 75% of that goes to 9 rows.
    assert "10 rows 75% of the sequences, 75% of the loss; epochs: 4.9 my b.jsonl" in shown


def test_a_file_that_is_also_in_a_folder_has_no_held_out_row_in_training():
    numbered("all/a.jsonl", 20, "a"), numbered("all/b.jsonl", 20, "b")
    made = prepared("0.5 all 0.5 all/a.jsonl", dev_fraction=0.2)
    assert len(made.dev) == 12
    assert not {*prompts(made, made.dev)} & {*prompts(made, made.train)}


@pytest.mark.parametrize(
    ("rows", "kept"),
    [("[:3]", [0, 1, 2]), ("[-2:]", [7, 8]), ("[20%:50%]", [2, 3]), ("[7:99]", [7, 8])],
)
def test_a_slice_takes_those_rows_of_its_own_source(rows, kept):
    numbered("a.jsonl", 9, "a"), numbered("b.jsonl", 2, "b")
    made = prepared(f"a.jsonl{rows} b.jsonl")
    assert sorted(prompts(made, made.train)) == [*(f"a{n}" for n in kept), "b0", "b1"]


def test_a_sliced_name_may_have_a_space():
    Path("data").mkdir(), numbered("data/my rows.jsonl", 9, "a")
    made = prepared("data/my rows.jsonl[:2]")
    assert sorted(prompts(made, made.train)) == ["a0", "a1"]


def test_brackets_in_a_file_s_name_are_no_slice_and_prose_takes_none():
    numbered("a[:1]", 1), Path("notes.txt").write_text(PROSE)
    assert find_source("a[:1]", "train", print, ()).files == (Path("a[:1]"),)
    assert "plain text" in prepared("notes.txt[:5]").problems[0].message


def test_a_large_source_fills_the_quota_that_a_small_one_cannot():
    numbered("a.jsonl", 4, "a"), numbered("b.jsonl", 40, "b")
    made = prepared("0.9 a.jsonl 0.1 b.jsonl", max_train_rows=30)
    assert [share.rows for share in made.survey.shares] == [4, 26]


def test_a_markdown_table_is_prose():
    Path("notes.md").write_text("Some notes.\n\n| Input | Output |\n| --- | --- |\n| 1 | 2 |\n")
    made = prepared("notes.md")
    assert Path("notes.md").read_text() in made.texts(made.train)[0]


def test_a_shard_whose_name_is_not_utf_8_can_have_a_bad_row():
    write_rows("shards/caf\udce9.jsonl", [ROWS[0], {"prompt": "alone"}])
    assert "line 2" in toolkit("data", "check", "shards", expect=2).output


def test_each_stretch_of_a_run_follows_the_weights_and_no_row_repeats_early():
    numbered("a.jsonl", 7, "a"), numbered("b.jsonl", 93, "b")
    made = prepared("0.3 a.jsonl 0.7 b.jsonl", global_batch_size=10)
    names = prompts(made, made.train)
    steps = [[names[at] for at in Order(made.train, made.settings).batch(n)] for n in range(1, 21)]
    assert {sum(name[0] == "a" for name in step) for step in steps} == {3}
    for letter, size in (("a", 7), ("b", 93)):
        drawn = [name for step in steps for name in step if name[0] == letter]
        assert len({*drawn[:size]}) == size
    assert prepared("3 a.jsonl 7 b.jsonl").survey.fingerprint == made.survey.fingerprint
    assert prepared("4 a.jsonl 7 b.jsonl").survey.fingerprint != made.survey.fingerprint


def test_files_without_weights_and_a_folder_of_shards_are_their_concatenation():
    write_rows("whole.jsonl"), write_rows("shards/0.jsonl", ROWS[:3])
    write_rows("shards/1.jsonl", ROWS[3:])
    Path("shards/README.md").write_text("About the data")
    made = [*map(prepared, ("whole.jsonl", "shards/0.jsonl shards/1.jsonl", "shards"))]
    assert len({each.survey.fingerprint for each in made}) == 1
    assert not any(each.problems for each in made)


def test_a_folder_s_held_out_files_are_not_trained_on():
    for name in ("train-0", "train-1", "test-0"):
        numbered(f"set/{name}.jsonl", 1, name)
    made = prepared("set", dev_file="set")
    assert prompts(made, made.train) == ["train-00", "train-10"]
    assert prompts(made, made.dev) == ["test-00"]
    assert "not of the train split, and are not read: test-0.jsonl" in made.problems[0].message
    numbered("mine/a.jsonl", 1, "a"), numbered("mine/b.jsonl", 1, "b")
    made = prepared("mine", dev_file="mine/b.jsonl")
    assert prompts(made, made.train) == ["a0"]


def test_every_source_has_held_out_rows_whose_prompts_are_in_no_training_row():
    numbered("a.jsonl", 400)
    write_rows("b.jsonl", [{"prompt": f"q{n % 200}", "completion": f"{n}"} for n in range(400)])
    numbered("c.jsonl", 20, "c")
    made = prepared("a.jsonl c.jsonl b.jsonl", dev_fraction=0.1, max_dev_rows=22)
    assert np.diff(made.dev.starts).tolist() == [10, 2, 10]
    assert not {*prompts(made, made.dev)[:12]} & {*prompts(made, made.train)}


def test_the_held_out_rows_follow_the_seed_and_share_no_prompt_with_the_rest():
    write_rows("rows.jsonl", [{"prompt": f"{n % 50}", "completion": f"{n}"} for n in range(100)])
    one, again, other = (prepared("rows.jsonl", seed=n, dev_fraction=0.1) for n in (1, 1, 2))
    assert (len(one.train), len(one.dev)) == (90, 10)
    assert not {*prompts(one, one.train)} & {*prompts(one, one.dev)}
    assert prompts(again, again.dev) == prompts(one, one.dev) != prompts(other, other.dev)


@pytest.mark.parametrize(("text", "counts"), [("a b", [5, 15]), ("3 a 1 b", [15, 5])])
def test_a_sample_of_rows_follows_the_shares_and_leaves_the_held_out_rows_alone(text, counts):
    numbered("a", 100, "a"), numbered("b", 300, "b")
    made, whole = (prepared(text, dev_fraction=0.1, max_train_rows=n) for n in (20, None))
    assert np.diff(made.train.starts).tolist() == counts
    assert max(int(name[1:]) for name in prompts(made, made.train)) > 100, "not the first rows"
    assert made.texts(made.dev) == whole.texts(whole.dev)


def test_named_fields_apply_to_the_sources_that_have_them():
    write_rows("own.jsonl", [{"q": "Q", "a": "A"}]), write_rows("code.jsonl", [{"body": "x = 1"}])
    write_rows("usual.jsonl")
    named = {"prompt_field": "q", "completion_field": "a", "text_field": "body"}
    made = prepared("own.jsonl code.jsonl usual.jsonl", **named)
    assert [report.layout for report in made.survey.files] == ["q/a", "text", "prompt/completion"]
    (problem,) = prepared("own.jsonl usual.jsonl", **named).problems
    assert problem.message == '--text-field is "body", which fits no source.'


@pytest.mark.parametrize("has_bos", [False, True])
@pytest.mark.parametrize("name", ["book.txt", "book.jsonl", "book.csv"])
def test_each_token_of_a_long_text_is_supervised_once(name, has_bos, monkeypatch):
    monkeypatch.setattr(documents, "PIECE_CHARS", 700)
    contents = {".txt": PROSE, ".jsonl": json.dumps({"text": PROSE}), ".csv": f'text\n"{PROSE}"'}
    Path(name).write_text(contents[Path(name).suffix])
    tokenizer = tiny.tokenizer("smollm2")
    if has_bos:
        adds_bos = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 3)])
        tokenizer.backend_tokenizer.post_processor = adds_bos
    made = prepared(name, tokenizer, max_length=50)
    expected = [*tokenizer(PROSE).input_ids, tokenizer.eos_token_id]
    assert [token for ids, learnt in made.train for token in ids[learnt]] == expected[1:]
    assert max(len(ids) for ids, _ in made.train) == 50
    starts, lasts = ([ids[at] for ids, _ in made.train] for at in (0, -1))
    assert starts == ([3] * len(starts) if has_bos else [expected[0], *lasts[:-1]])
    assert (made.survey.train.rows, made.problems) == (1, [])
    assert len(prepared(name, tokenizer, max_length=50, dev_fraction=0.1).dev) >= 2


@pytest.mark.parametrize(
    ("content", "layout"),
    [
        ("Question\nWhat is it, then?\nAnswer\nA cache.\n", "text"),
        ("input, then output\nand so, on\n", "text"),
        ("prompt\tcompletion\nQ\tA\n", "prompt/completion"),
        ('{"prompt": "Q", "completion": "A"}\n', "prompt/completion"),
        ('[\n  {\n    "prompt": "Q",\n    "completion": "A"\n  }\n]\n', "prompt/completion"),
    ],
)
def test_a_txt_file_that_holds_examples_is_not_raw_text(content, layout):
    Path("rows.txt").write_text(content)
    assert prepared("rows.txt").survey.train.layout == layout


def test_text_that_is_half_of_an_example_or_has_a_template_is_not_taken_in_silence():
    write_rows("labelled.jsonl", [{"text": "Great film", "label": 1}])
    assert "--text-field text" in prepared("labelled.jsonl").problems[0].fix
    assert not prepared("labelled.jsonl", text_field="text").problems
    write_rows("chats.jsonl", [{"text": "<|im_start|>Hi<|endoftext|>"}, {"text": " "}])
    made = prepared("chats.jsonl")
    assert [problem.code for problem in made.problems] == ["templated-text"]
    assert made.texts(made.train) == ["<|im_start|>Hi<|endoftext|>"]


@pytest.fixture
def scans(monkeypatch):
    """The names of the sources that have been tokenized."""
    seen, real = [], scan.Scanner.scan
    monkeypatch.setattr(scan.Scanner, "scan", lambda *a: seen.append(a[1].name) or real(*a))
    return seen


def test_only_a_source_whose_tokens_would_change_is_tokenized_again(scans):
    write_rows("a.jsonl"), numbered("b.jsonl", 9)
    first = prepared("a.jsonl b.jsonl")
    assert prepared("a.jsonl b.jsonl").survey == first.survey
    prepared("1 b.jsonl 2 a.jsonl", seed=1, dev_fraction=0.5, max_train_rows=3)
    assert scans == ["a.jsonl", "b.jsonl"]
    was = Path("b.jsonl").stat()
    numbered("b.jsonl", 9, "r")
    os.utime("b.jsonl", ns=(was.st_atime_ns, was.st_mtime_ns))
    assert prepared("a.jsonl b.jsonl").survey.fingerprint != first.survey.fingerprint
    assert scans[2:] == ["b.jsonl"]
    for change in ({"max_completion_length": 3}, {"tokenizer": tiny.tokenizer("gemma")}):
        assert (
            prepared("a.jsonl", **change).survey.fingerprint
            != prepared("a.jsonl").survey.fingerprint
        )


def test_a_damaged_or_unwritable_cache_changes_nothing():
    write_rows("a.jsonl")
    expected = prepared("a.jsonl").survey.fingerprint
    cached = [path for path in Path(".cache").rglob("*") if path.is_file()]
    assert {"tokens.bin", "train.npy"} <= {path.name for path in cached}
    for path in cached:
        path.write_bytes(b"\1" * path.stat().st_size + b"\1")
        assert prepared("a.jsonl").survey.fingerprint == expected
    shutil.rmtree(".cache")
    Path(".cache").touch()
    assert prepared("a.jsonl").survey.fingerprint == expected


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_several_processes_give_what_one_gives(monkeypatch):
    rows = [*ROWS, {"prompt": "no answer"}, {"text": PROSE}] * 3
    write_rows("a.jsonl", rows)
    alone = prepared("a.jsonl").survey
    shutil.rmtree(".cache")
    monkeypatch.setattr(scan, "_BATCH_ROWS", 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
    real = scan._Reader.__call__
    monkeypatch.setattr(
        scan._Reader, "__call__", lambda *a: Path(f"{os.getpid()}.pid").touch() or real(*a)
    )
    assert prepared("a.jsonl").survey == alone
    assert not Path(f"{os.getpid()}.pid").exists()
    assert [problem.line for problem in alone.train.problems] == [8, 17, 26]


@given(
    st.lists(st.integers(2, 300), min_size=1, max_size=40),
    st.integers(1, 4),
    st.integers(1, 5),
    st.booleans(),
)
def test_passes_keep_the_samples_fit_the_budget_and_balance_the_ranks(lengths, size, ranks, padded):
    split = store.Split.in_memory([(np.zeros(n, int), np.ones(n, bool)) for n in lengths])
    packer = Packer.of(split, size, padded)
    shares = [*map(packer.pack, packer.shares(range(len(lengths)), ranks))]
    shares = [spread(passes, max(map(len, shares))) for passes in shares]
    assert len({*map(len, shares)}) == 1
    groups = [group for passes in shares for group in passes if group]
    assert Counter(at for group in groups for at in group) == Counter(range(len(lengths)))
    for held in ([lengths[at] for at in group] for group in groups):
        if padded:
            assert len(held) * max(held) <= size * max(lengths)
        else:
            assert sum(held) <= sum(sorted(lengths)[-size:])
    loads = [sum(lengths[at] for group in passes for at in group) for passes in shares]
    assert max(loads) - min(loads) <= max(lengths)


def test_short_examples_share_a_pass():
    split = store.Split.in_memory([(np.zeros(n, int), np.ones(n, bool)) for n in (100, *[20] * 10)])
    assert [*map(len, Packer.of(split, 1, False).pack(range(11)))] == [1, 5, 5]
