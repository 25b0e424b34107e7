"""Other models on a run's data, with transformers' own loss as the reference."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

from tests.core.saved.test_stored_models import open_stored
from tests.sft import tiny
from toolkit import UserError
from toolkit.cli import evaluate as command
from toolkit.cli.generate import generate
from toolkit.saved import evaluator
from toolkit.saved.exporting import export_saved
from toolkit_sft.data.store import Split
from toolkit_sft.saved.grading import _questions


@pytest.fixture(autouse=True)
def _a_run():
    open_stored("sft-v1")


@pytest.fixture
def evaluate(monkeypatch, capsys):
    """The command, with its worker in this process."""
    monkeypatch.setattr(command, "run_aloud", lambda _, *given: evaluator.evaluate(*given))

    def evaluate(name, **options):
        capsys.readouterr()
        command.evaluate(name, **{"answers": 0, "as_json": True, **options})
        out, err = capsys.readouterr()
        return json.loads(out) if out.startswith("{") else out, err

    return evaluate


def export(format):
    export_saved("run", format, format, (1, 1), None, lambda _: None)


def held_out_loss(model):
    dev = Split(Path("run/prepared"), "dev")
    rows = [map(torch.from_numpy, dev[index]) for index in range(len(dev))]
    losses = [
        (model(ids[None], labels=ids.where(wanted, -100)[None]).loss.item(), wanted.sum().item())
        for ids, wanted in rows
    ]
    return sum(loss * count for loss, count in losses) / sum(count for _, count in losses)


def test_the_base_and_each_export_are_measured_on_the_run_s_own_tokens(evaluate):
    export("merged")
    export("adapter")
    Path("rows.jsonl").unlink()
    figures, _ = evaluate("run", compare=["base", "merged", "adapter", "run"], answers=1)
    base = transformers.AutoModelForCausalLM.from_pretrained("model")
    before = held_out_loss(base)
    after = held_out_loss(peft.PeftModel.from_pretrained(base, "adapter"))
    assert abs(before - after) > 1e-3
    losses = [each["loss"] for each in (figures, *figures["compared"])]
    assert losses == pytest.approx([after, before, after, after, after], abs=1e-5)
    for other in figures["compared"]:
        assert (other["not_comparable"], other["answers"], other["exact_match"]) == (None, 1, 0)
    assert 'library_name: "peft"' in Path("adapter/README.md").read_text()
    with pytest.raises(UserError, match="a whole model, and no adapter"):
        export_saved("merged", "adapter", "again", (1, 1), None, print)


@pytest.mark.slow
def test_a_loss_over_other_tokens_is_marked_and_a_lone_model_needs_data(evaluate):
    tiny.save_model("qwen2", "other")
    table, said = evaluate("run", compare=["other", "base"], as_json=False)
    assert "The loss of other is not comparable" in said
    assert "The loss of base" not in said
    assert table.count("not comparable") == 1

    export("merged")
    with pytest.raises(UserError, match="no held-out data"):
        evaluate("merged")
    with pytest.raises(UserError, match="--compare needs a run"):
        evaluate("merged", compare=["base"])
    tiny.write_rows("few.jsonl", tiny.ROWS[:2])
    alone, run = (evaluate(name, data="few.jsonl")[0] for name in ("merged", "run"))
    assert (alone["recipe"], alone["samples"]) == (None, 2)
    assert alone["loss"] == pytest.approx(run["loss"], abs=1e-5)


def test_generate_asks_the_base_in_the_run_s_template(capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/prepared/tokenizer")
    Path("model/chat_template.jinja").write_text(tiny.template("gemma"))
    generate("run", prompt="Why?", max_tokens=9)
    own = capsys.readouterr().out
    generate("run", prompt="Why?", max_tokens=9, compare=["base"])
    out, err = capsys.readouterr()
    asked = [{"role": "user", "content": "Why?"}]
    ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    base = transformers.AutoModelForCausalLM.from_pretrained("model")
    drawn = base.generate(**ids, max_new_tokens=9)[0, -9:]
    assert out == own + tokenizer.decode(drawn) + "\n"
    assert "== base\nIt is given the run's chat template" in err


def test_raw_text_holds_no_question_to_score():
    examples = [([5, 6, 7, 8, 0], np.arange(5) >= start) for start in (1, 1, 3, 1)]
    tiny.write_tokens(Path(), [], examples)
    (question,) = _questions(Split(Path(), "dev"), [0], 1)
    assert (question.prompt, question.reference) == ([5, 6, 7], [8])


def test_a_source_s_loss_keeps_its_name():
    figures = {"loss": 1.0, "loss/base_[b]my_data.csv": 2.0}
    other = {"loss/base_[b]my_data.csv": 3.0, "not_comparable": "other tokens"}
    rows = command._figure_rows(figures, {"hub": other})
    assert rows[1] == ("loss/base_[b]my_data.csv", "2.0000  (hub: 3.0000, not comparable)")
