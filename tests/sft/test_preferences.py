"""The preference recipes, as users run them, against TRL's trainers and the papers' formulas."""

import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
from transformers import FalconConfig, FalconForCausalLM

from tests.sft import reference, tiny
from tests.sft.preference_runs import (
    PAIRS,
    RATED,
    STEPS,
    by_formula,
    by_trl,
    fresh_adapter,
    in_order,
    tune,
)
from tests.support import errors, plan, series, toolkit
from toolkit_sft.engine.preferences import _turn_dropout_off

pytestmark = pytest.mark.slow

LOGGED = {"loss": "loss", "reward_chosen": "rewards/chosen", "reward_margin": "rewards/margins"}
ADAPTER = "final/adapter_model.safetensors"


def assert_follows(folder, steps, **more):
    for ours, theirs in (LOGGED | more).items():
        found = [*series(folder, ours).values()]
        assert found == pytest.approx([step[theirs] for step in steps], abs=1e-5), ours


def assert_resumes_bit_for_bit(recipe, model, whole, *flags):
    tune(recipe, model, "parts", *flags, "--stop-at-step", 1)
    toolkit("resume", "parts")
    for kind in ("metrics", "eval"):
        assert series("parts", "loss", kind) == series(whole, "loss", kind)
    assert Path("parts", ADAPTER).read_bytes() == Path(whole, ADAPTER).read_bytes()


def test_dpo_follows_trl_from_an_adapter_and_resumes_without_that_adapter(model_folder):
    model = model_folder("llama")
    reference.draw_adapter(reference.with_lora(tiny.load_base("llama", model))).save_pretrained(
        "sft"
    )
    flags = ["--init-adapter", "sft", "--beta", 0.3]
    tune("lora-dpo", model, "run", *flags)
    started = peft.PeftModel.from_pretrained(
        tiny.load_base("llama", model), "sft", is_trainable=True
    )
    steps = by_trl("DPO", started, in_order("run", PAIRS), beta=0.3)
    assert_follows("run", steps, reward_accuracy="rewards/accuracies")
    assert series("run", "loss")[1] == pytest.approx(math.log(2), abs=1e-7)
    assert series("run", "computed_tokens")[1] < 0.5 * series("run", "tokens")[1]
    margins = series("run", "reward_margin", "eval")
    assert margins[0] == 0 < margins[STEPS]

    tune("lora-dpo", model, "parts", *flags, "--stop-at-step", 1)
    shutil.rmtree("sft")
    toolkit("resume", "parts")
    assert series("parts", "loss") == series("run", "loss")
    assert Path("parts", ADAPTER).read_bytes() == Path("run", ADAPTER).read_bytes()
    measured = json.loads(toolkit("eval", "run", "--json", "--answers", 0).stdout)
    assert measured["reward_margin"] == pytest.approx(margins[STEPS], abs=1e-5)
    rated = tiny.write_rows("rated.jsonl", RATED)
    assert "evaluated on pairs" in toolkit("eval", "run", "--data", rated, expect=2).output


@pytest.mark.thorough
def test_the_reference_follows_a_resume_s_changes_and_has_no_dropout_to_differ_by(model_folder):
    shutil.copytree(model_folder("llama"), "model")
    config = json.loads(Path("model/config.json").read_text()) | {"attention_dropout": 0.3}
    Path("model/config.json").write_text(json.dumps(config))
    reference.draw_adapter(reference.with_lora(tiny.load_base("llama", "model"))).save_pretrained(
        "sft"
    )
    flags = ["--init-adapter", "sft", "--learning-rate", 1e-12]
    tune("lora-dpo", "model", "run", *flags, "--stop-at-step", 2)
    toolkit("resume", "run", "--lora-alpha", 8, "--resume-with-changes")
    losses = [*series("run", "loss").values(), *series("run", "loss", "eval").values()]
    assert losses == pytest.approx([math.log(2)] * (STEPS + 2), abs=1e-5)


def test_dropout_that_a_model_reads_from_its_config_is_off_and_is_saved_as_it_was():
    sizes = {"vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = FalconForCausalLM(FalconConfig(**sizes, hidden_dropout=0.5, attention_dropout=0.5))
    ids = torch.arange(12)[None]
    expected = model.eval()(ids).logits
    _turn_dropout_off(model.train())
    assert torch.equal(model(ids).logits, expected)
    assert model.config.hidden_dropout == 0.5


def test_kto_follows_trl_on_two_workers(model_folder):
    model, flags = model_folder("llama"), ["--nproc", 2, "--undesirable-weight", 2]
    tune("lora-kto", model, "run", *flags)
    steps = by_trl("KTO", fresh_adapter(model), in_order("run", RATED), undesirable_weight=2.0)
    for ours in ("loss", "kl"):
        assert [*series("run", ours).values()] == pytest.approx([s[ours] for s in steps], abs=1e-5)
    assert max(series("run", "kl").values()) > 0.1


def test_ipo_follows_trl_without_sharing(model_folder):
    model, flags = model_folder("llama"), ["--loss-type", "ipo", "--beta", 0.5]
    tune("lora-dpo", model, "run", *flags, "--no-shared-prefixes")
    assert_follows(
        "run",
        by_trl("DPO", fresh_adapter(model), in_order("run", PAIRS), loss_type="ipo", beta=0.5),
    )


def test_simpo_follows_its_paper_on_the_plain_path(model_folder):
    model = model_folder("llama")
    tune("lora-dpo", model, "run", "--loss-type", "simpo", "--simpo-gamma", 0.7, "--no-fast-path")
    expected = by_formula(
        fresh_adapter(model),
        in_order("run", PAIRS),
        lambda chosen, rejected: -F.logsigmoid(2 * chosen - 2 * rejected - 0.7),
    )
    assert [*series("run", "loss").values()] == pytest.approx(expected, abs=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("recipe", "name", "flags"),
    [
        ("lora-dpo", "qwen3_5", ["--loss-type", "ipo", "--lora-dropout", 0.1]),
        ("lora-dpo", "gemma2", ["--loss-type", "simpo", "--precision", "bf16"]),
        ("lora-dpo", "llama", ["--load-in-4bit", "--nproc", 2]),
        ("lora-kto", "qwen3", ["--gradient-checkpointing", "--precision", "bf16"]),
        ("lora-kto", "llama", ["--fsdp", "--nproc", 2]),
    ],
)
def test_each_loss_resumes_bit_for_bit(recipe, name, flags, model_folder):
    tune(recipe, model_folder(name), "run", *flags)
    assert_resumes_bit_for_bit(recipe, model_folder(name), "run", *flags)


@pytest.mark.thorough
@pytest.mark.parametrize("recipe", ["lora-dpo", "lora-kto"])
def test_a_sharded_full_tune_has_the_losses_of_one_worker(recipe, model_folder):
    flags = ["--lora-r", 0, "--learning-rate", 1e-4]
    tune(recipe, model_folder("llama"), "one", *flags)
    tune(recipe, model_folder("llama"), "two", *flags, "--fsdp", "--nproc", 2)
    for kind in ("metrics", "eval"):
        assert series("two", "loss", kind) == pytest.approx(series("one", "loss", kind), abs=1e-5)


def test_settings_that_cannot_work_are_refused_together():
    rows = tiny.write_rows("rows.jsonl", [RATED[0], {"prompt": "a", "completion": "b"}])
    flags = ["--train-file", rows, "--model-name", "./absent", "--global-batch-size", 1]
    found = plan("recipe", "lora-kto", "--profile", "local", *flags, "--router-aux-loss-coef", 1)
    for part in ("line 2: there is no rating", "a step has only one", "no --router-aux-loss-coef"):
        assert part in str(errors(found))
    assert "good answers count 1 and bad ones 0" in str(found["findings"])
