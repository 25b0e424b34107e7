"""`--add-tokens`, `--modules-to-save` and `--init-adapter`, with peft alone as the reference."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from tests.sft import reference, tiny
from tests.sft.one_step import ALONE, build_task, one_step
from tests.support import codes, errors, events, plan, series, toolkit
from toolkit import Export, SavedModel
from toolkit.training.torch.distributed import process_group
from toolkit.training.torch.kernels import loss as chunked
from toolkit_sft.saved.loading import load_trained
from toolkit_sft.saved.merge import export_merged

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

LOCAL = ["recipe", "qwen-lora-sft", "--profile", "local", "--train-file", "rows.jsonl"]
LOCAL += ["--dev-file", "dev.jsonl", "--precision", "fp32", "--nproc", 1, "--learning-rate", 0.01]
# The tiny tables have 8 spare rows, so these fill them and go beyond.
NEW = [f"<tag{n}>" for n in range(10)]
ROWS = [
    {"prompt": f"{row['prompt']}{NEW[n]}", "completion": f"{NEW[-n - 1]}{row['completion']}"}
    for n, row in enumerate(tiny.ROWS)
]


@pytest.fixture(autouse=True)
def _rows():
    tiny.write_rows("rows.jsonl", ROWS[:5])
    tiny.write_rows("dev.jsonl", ROWS[5:])
    with process_group(ALONE, 0):
        yield


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("llama", {}),
        ("qwen3_5", {"add_tokens": [*NEW, "<|im_end|>"]}),
        ("gemma2", {}),
        ("phi", {}),
        ("llama", {"modules_to_save": ["lm_head", "norm"]}),
        ("qwen3_5", {"modules_to_save": ["embed_tokens"]}),
        ("qwen3", {"modules_to_save": ["down_proj"], "add_tokens": []}),
    ],
    ids=["untied", "tied", "scaled", "biased", "whole-head", "whole-tied", "whole-linear"],
)
def test_peft_alone_gives_the_same_loss_and_gradients_and_merging_keeps_the_logits(
    name, values, model_folder, monkeypatch
):
    monkeypatch.setattr(chunked, "CHUNK_LOGITS", 5 * tiny.VOCABULARY)
    final, merged = Path("final"), Path("merged")
    values = {"add_tokens": NEW, "model_name": str(model_folder(name)), **values}
    task = build_task(**values, micro_batch_size=3)
    for parameter in task.model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter) * parameter.requires_grad
    final.mkdir()
    task.export(final)
    ours = one_step(task)
    assert task.model.loss, "the logits are made in chunks"

    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(
        final, is_trainable=True, attn_implementation="eager"
    )
    loss = reference.backward(theirs, examples := [*reference.examples(name, final, ROWS[:5])])
    gradients = {key: p.grad for key, p in theirs.named_parameters() if p.requires_grad}
    norm = torch.nn.utils.get_total_norm(gradients.values()).item()
    assert_close(
        ours, {"held_out": loss, "loss": loss, "norm": norm, **gradients}, atol=1e-5, rtol=0
    )
    if "modules_to_save" not in values:
        beside = {key: g for key, g in gradients.items() if ".lora_" not in key}
        assert {g.shape for g in beside.values()} == {(len(values["add_tokens"]), 32)}

    merged.mkdir()
    export_merged(Export(final, "merged", merged, saved=SavedModel(final), say=print))
    whole = transformers.AutoModelForCausalLM.from_pretrained(merged, attn_implementation="eager")
    with torch.no_grad():
        expected = theirs(input_ids=examples[0][0]).logits
        for model in (whole, load_trained(SavedModel(final), "cpu")):
            assert_close(model(input_ids=examples[0][0]).logits, expected, atol=2e-5, rtol=0)


def test_a_new_token_starts_as_the_mean_of_its_spelling_and_a_trained_one_as_it_was(model_folder):
    folder = model_folder("llama")
    task = build_task(model_name=str(folder), add_tokens=["<tag3>", "<|eot_id|>"])
    tokenizer, stored = tiny.tokenizer(None), load_file(folder / "model.safetensors")
    pieces, old = tokenizer.encode("<tag3>"), tokenizer.convert_tokens_to_ids("<|eot_id|>")
    rows = [p for name, p in task.model.named_parameters() if "trainable_tokens" in name]
    for ours, key in zip(rows, ["model.embed_tokens.weight", "lm_head.weight"], strict=True):
        assert_close(ours.data, torch.stack([stored[key][pieces].mean(dim=0), stored[key][old]]))


@pytest.mark.parametrize("fault", ["zero", "twin"])
def test_the_plan_warns_of_an_untrained_end_of_turn_and_its_flag_mends_it(fault, model_folder):
    shutil.copytree(model_folder("qwen2"), "base")
    assert "untrained-token" not in codes(plan(*LOCAL, "--model-name", "base"), "warning")
    weights = load_file("base/model.safetensors")
    weights["lm_head.weight"][2] = weights["lm_head.weight"][1] * (fault == "twin")
    save_file(weights, "base/model.safetensors")
    findings = plan(*LOCAL, "--model-name", "base")["findings"]
    (warning,) = (finding for finding in findings if finding["code"] == "untrained-token")
    assert warning["fix"].endswith("--add-tokens '<|im_end|>'")
    mended = plan(*LOCAL, "--model-name", "base", "--add-tokens", "<|im_end|>")
    assert "untrained-token" not in codes(mended, "warning")


def test_a_new_run_starts_where_an_adapter_ended_and_then_needs_it_no_more(model_folder):
    first = ["--model-name", model_folder("llama"), "--lora-r", 4, "--add-tokens", *NEW]
    first += ["--lora-target-modules", "q_proj", "down_proj", "--max-steps", 4, "--save-steps", 2]
    toolkit(*LOCAL, *first, "--eval-steps", 2, "--output-dir", "first")
    earlier = series("first", "loss", "eval")
    assert earlier[4] < earlier[2] < earlier[0]

    again = [*LOCAL, "--max-steps", 2, "--init-adapter"]
    more = ["--add-tokens", "<x>", "--output-dir", "b"]
    assert "Warning" not in toolkit(*again, "first/checkpoints/step-000002", *more).output
    # The new token's logit takes a little of the probability.
    assert series("b", "loss", "eval")[0] == pytest.approx(earlier[2], abs=0.01)
    toolkit(*again, "first", "--output-dir", "whole")
    assert series("whole", "loss", "eval")[0] == pytest.approx(earlier[4], abs=1e-6)
    assert [*series("whole", "loss")] == [1, 2]

    toolkit(*again, "first/final", "--stop-at-step", 1, "--output-dir", "broken")
    shutil.rmtree("first")
    toolkit("resume", "broken")
    ends = (load_file(f"{run}/final/adapter_model.safetensors") for run in ("whole", "broken"))
    assert_close(*ends, atol=0, rtol=0)
    toolkit("export", "broken/checkpoints/step-000002", "--format", "merged", "--output", "m")
    asked = [
        "--data",
        "dev.jsonl",
        "--answers",
        0,
        "--json",
        "--compare",
        "m",
        "--compare",
        "whole",
    ]
    measured = json.loads(toolkit("eval", "broken", *asked).stdout)
    losses = [figures["loss"] for figures in (measured, *measured["compared"])]
    assert losses == pytest.approx([events("whole", "eval")[-1]["loss"]] * 3, abs=1e-5)


def test_an_adapter_that_peft_saved_is_taken_with_its_own_settings(model_folder):
    folder = model_folder("qwen2")
    options = {"r": 2, "use_rslora": True, "target_modules": ["v_proj"]}
    model = reference.draw_adapter(reference.with_lora(tiny.load_base("qwen2", folder), **options))
    model.save_pretrained("theirs")
    toolkit(*LOCAL, "--init-adapter", "theirs", "--max-steps", 1, "--output-dir", "run")
    loss = reference.backward(model, [*reference.examples("qwen2", folder, ROWS[5:])])
    assert series("run", "loss", "eval")[0] == pytest.approx(loss, abs=1e-5)

    def refusal(*flags):
        return " ".join(error["message"] for error in errors(plan(*LOCAL, *flags)))

    assert "--lora-r is 8, but" in refusal("--init-adapter", "theirs", "--lora-r", 8)
    assert "is a whole model" in refusal("--init-adapter", folder, "--model-name", folder)
    tied = model_folder("qwen3_5")
    for name, options, said in (
        ("untied", {"modules_to_save": ["embed_tokens", "lm_head"]}, "unties the head"),
        ("pissa", {"init_lora_weights": "pissa", "r": 2}, "uses peft's pissa"),
    ):
        reference.with_lora(tiny.load_base("qwen3_5", tied), **options).save_pretrained(name)
        assert said in refusal("--init-adapter", name)
    other = model_folder("gpt2")
    assert "does not fit" in refusal("--init-adapter", "theirs", "--model-name", other)
