import json
from pathlib import Path

import pytest

from tests.sft.tiny import ROWS, write_rows
from tests.support import toolkit
from toolkit_sft.planning.inspection import untokenized
from toolkit_sft.settings import SftSettings, load_recipe


def check(*args, expect=0):
    return json.loads(toolkit("data", "check", *args, "--json", expect=expect).stdout)


def surveyed(**values):
    values = {**load_recipe().values, "train_file": "rows.jsonl", "dev_file": None, **values}
    return untokenized(SftSettings(**values))


def test_json_names_every_bad_row_by_line_and_counts_the_rest():
    mixed = [*ROWS[:2], {"prompt": "a", "completion": None}, {"prompt": ["a"], "completion": "b"}]
    write_rows("rows.jsonl", [*mixed, ROWS[0]])
    found = check("rows.jsonl", expect=2)
    assert (found["format"], found["rows"], found["duplicates"]) == ("prompt/completion", 3, 1)
    assert [problem["line"] for problem in found["problems"]] == [3, 4]
    assert check("rows.jsonl", "--skip-invalid")["problems"] == found["problems"]


@pytest.mark.parametrize(
    ("content", "line", "message"),
    [("", None, "holds no rows"), ('prompt,completion\na,b\n"c,d\n', 3, "end cannot be found")],
)
def test_a_problem_of_the_whole_file_cannot_be_skipped(content, line, message):
    Path("rows.csv").write_text(content)
    (problem,) = check("rows.csv", "--skip-invalid", expect=2)["problems"]
    assert problem["line"] == line
    assert message in problem["message"]


def test_users_text_is_shown_as_text():
    write_rows("rows.jsonl", [{"prompt": "[bold]a\x1b[2J", "completion": "b", "id": 1}])
    shown = toolkit("data", "check", "rows.jsonl", "--dev-file", "rows.jsonl").stdout
    assert "user: [bold]a\\x1b[2J\nassistant: [[b]]" in shown
    assert "these fields are not used: id" in shown
    assert "1 of the 1 rows of rows.jsonl have a prompt" in shown


@pytest.mark.slow
def test_with_a_model_it_counts_tokens_and_what_would_be_cut(model_folder):
    write_rows("rows.jsonl", [*ROWS, {"prompt": "log " * 999, "completion": "x" * 99}])
    found = check("rows.jsonl", "--model-name", model_folder("gpt2"), "--max-completion-length", 24)
    assert found["cut"] == {"prompts": 1, "completions": 1}
    assert sum(bar["count"] for bar in found["lengths"]) == 8
    assert 505 < found["lengths"][-1]["to"] <= 512, "the model has 512 positions"
    assert found["example"][1] == {"text": " the cache .<|endoftext|>", "supervised": True}


def test_many_rows_with_one_problem_share_a_message_that_names_them_all():
    write_rows("rows.jsonl", [*[{"body": "a"}] * 30, ROWS[0], {"body": "a"}])
    (finding,) = surveyed().findings(skip_invalid=False)
    assert finding.message.startswith("rows.jsonl, lines 1-30, 32: no prompt with an answer")
    *_, count = surveyed().findings(skip_invalid=True)
    assert count.message == "rows.jsonl: 31 of 32 rows are skipped as invalid."


def test_findings_stay_brief_however_many_rows_are_bad():
    pair = {"prompt": "a", "chosen": "b", "rejected": "c"}
    write_rows("rows.jsonl", [pair, ROWS[0]] * 300)
    (finding,) = surveyed().findings(skip_invalid=False)
    assert finding.message.startswith("rows.jsonl, lines 1, 3, 5, 7, 9 and 295 more: this is pref")
    Path("rows.jsonl").write_text(json.dumps([pair] * 30))
    assert next(surveyed().findings(False)).message.startswith("rows.jsonl, line 1 (30 rows): ")
    write_rows("rows.jsonl", [ROWS[0], *({f"key{n}": "a"} for n in range(300))])
    *listed, rest = surveyed().findings(skip_invalid=False)
    assert (len(listed), rest.message) == (20, "rows.jsonl: 280 more rows are invalid.")


def test_a_remark_on_a_row_becomes_a_warning():
    write_rows("rows.jsonl", [{**ROWS[0], "label": 0}, {**ROWS[1], "label": 1}])
    warned = {f.code: f.message for f in surveyed().findings(False) if f.severity == "warning"}
    assert warned["zero-label"].startswith("rows.jsonl, 1 of 2 rows")


def test_a_few_prompts_with_many_answers_are_split_by_row():
    write_rows("rows.jsonl", [{"prompt": f"{n % 4}", "completion": f"{n}"} for n in range(400)])
    found = surveyed(max_dev_rows=12)
    assert (found.train_sequences, found.dev_rows) == (388, 12)
