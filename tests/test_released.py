"""What was written against a release keeps working. `test_stored.py` has what it stored."""

import shutil
from pathlib import Path

import pytest

from tests.sft import tiny
from tests.support import ROOT, errors, plan, series, toolkit
from tests.surface import REQUIRED, surface
from toolkit.testing import check_plugin, check_recipe

pytestmark = pytest.mark.slow

RELEASED = ROOT / "tests" / "released"


def test_no_name_argument_hook_flag_or_key_has_gone_and_nothing_new_is_required():
    then, now = {*(RELEASED / "surface.txt").read_text().splitlines()}, {*surface()}
    assert sorted(fact for fact in then - now if f" {REQUIRED} " not in fact) == []
    demands = (fact for fact in now - then if f" {REQUIRED} " in fact)
    assert sorted(fact for fact in demands if fact.split()[0] in then) == []


@pytest.fixture
def install(plugin):
    def install(name):
        plugin(name, "", distribution=f"old_{name}")
        point = f"[toolkit.plugins]\n{name} = toolkit_{name}.plugin\n"
        Path(f"site/old_{name}-1.2.dist-info/entry_points.txt").write_text(point)
        shutil.copytree(RELEASED / f"toolkit_{name}", f"site/toolkit_{name}")
        check_plugin(name)

    return install


def test_its_scaffold_trains_and_resumes_unedited(install):
    install("demo")
    assert check_recipe("demo", "--device", "cpu", folder=".")[-1]["status"] == "completed"


def test_its_dpo_example_trains_unedited(install):
    install("dpo")
    pairs = [{"prompt": f"Log {n}", "chosen": "ok", "rejected": "the disk"} for n in range(4)]
    rows, model = tiny.write_rows("pairs.jsonl", pairs), tiny.save_model("llama", "model")
    flags = ["--model-name", model, "--train-file", rows, "--dev-file", rows, "--max-steps", 3]
    toolkit("recipe", "qwen-lora-dpo", "--profile", "local", *flags, "--output-dir", "run")
    margins = series("run", "reward_margin", "eval")
    assert margins[0] == 0 < margins[3]


def test_its_dpo_example_may_have_rated_rows_where_a_user_s_flag_may_not(install):
    install("dpo")
    tiny.write_rows(
        "pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c", "label": False}]
    )
    flags = ["--profile", "local", "--train-file", "pairs.jsonl", "--model-name", "./absent"]
    assert "rated data" not in str(errors(plan("recipe", "qwen-lora-dpo", *flags)))
    flags += ["--completion-field", "chosen"]
    assert "rated data" in str(errors(plan("recipe", "qwen-lora-sft", *flags)))
