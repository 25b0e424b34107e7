"""examples/dpo, installed by pip as a third party's plugin, against TRL's own trainer."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.sft import reference, tiny
from tests.support import ROOT, errors, plan, series, toolkit
from toolkit import Worker
from toolkit.plugins.registry import Registry
from toolkit.runs.run import read_run_file, restore_run
from toolkit.testing import check_plugin
from toolkit.training.torch.distributed import process_group

pytestmark = pytest.mark.slow

SOURCE = ROOT / "examples/dpo"
# Of unequal lengths. The three held-out pairs leave one of two workers short.
PAIRS = [
    {"prompt": row["prompt"], "chosen": row["completion"], "rejected": "the disk " * (n % 3) + "!"}
    for n, row in enumerate(tiny.ROWS)
]
TRAIN, DEV = PAIRS[:4], PAIRS[4:]
STEPS, BETA, RATE = 4, 0.3, 2e-4


@pytest.fixture(scope="module", autouse=True)
def _installed(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, SOURCE], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        patch.syspath_prepend(site)
        yield


def trained_by_trl(folder):
    """Each step takes all the pairs, so their order does not matter."""
    import datasets
    import trl

    base = tiny.load_base("llama", folder)
    torch.manual_seed(42)
    config = trl.DPOConfig(
        beta=BETA,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_steps=STEPS,
        per_device_train_batch_size=len(TRAIN),
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
        report_to=[],
    )
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    train, dev = (
        datasets.Dataset.from_list(
            [{k: [{"role": roles[k], "content": row[k]}] for k in roles} for row in rows]
        )
        for rows in (TRAIN, DEV)
    )
    model, tokenizer = reference.with_lora(base), tiny.tokenizer("llama3")
    trainer = trl.DPOTrainer(
        model, args=config, train_dataset=train, eval_dataset=dev, processing_class=tokenizer
    )
    trainer.train()
    return model, trainer.state.log_history[:STEPS], trainer.evaluate()


def resumed_in_this_process(run_file, step):
    """The losses after `step`. A second launch would spend most of its time on imports."""
    registry, worker, losses = Registry.discover(), Worker(0, 1, 0, "cpu"), []
    recipe = registry.find("qwen-lora-dpo")
    run = restore_run(run_file, read_run_file(run_file), recipe.settings, 0)
    hooks = registry.hooks_for(recipe).call
    with process_group(worker, run.settings.seed):
        model = hooks.build_model(run=run, worker=worker)
        task = hooks.build_task(run=run, worker=worker, model=model, objective=None)
        task.load(run.folder / f"checkpoints/step-{step:06}")
        for later in range(step + 1, STEPS + 1):
            tally = task.backward(later, [task.train_samples(later)])
            task.scale_gradients(1 / tally.targets)
            task.update(RATE)
            losses.append(tally.loss / tally.targets)
    return losses


def test_two_workers_follow_trl_step_by_step_and_one_resumes_their_checkpoint():
    folder = tiny.save_model("llama", "model")
    flags = ["--profile", "local", "--model-name", folder, "--nproc", 2, "--beta", BETA]
    flags += ["--train-file", tiny.write_rows("train.jsonl", TRAIN)]
    flags += ["--dev-file", tiny.write_rows("dev.jsonl", DEV), "--learning-rate", RATE]
    flags += ["--lr-decay-style", "constant", "--lr-warmup-fraction", 0, "--precision", "fp32"]
    flags += ["--max-steps", STEPS, "--save-steps", 2, "--output-dir", "whole"]
    toolkit("recipe", "qwen-lora-dpo", *flags)
    model, steps, held_out = trained_by_trl(folder)

    names = {"loss": "loss", "grad_norm": "grad_norm", "reward_margin": "rewards/margins"}
    for ours, theirs in names.items():
        expected = [step[theirs] for step in steps]
        assert list(series("whole", ours).values()) == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert series("whole", "reward_margin")[STEPS] > 0.1
    for ours, theirs in {"loss": "eval_loss", "reward_margin": "eval_rewards/margins"}.items():
        assert series("whole", ours, "eval")[STEPS] == pytest.approx(held_out[theirs], rel=1e-4)
    resumed = resumed_in_this_process(Path("whole/run.json").absolute(), 2)
    assert resumed == pytest.approx([step["loss"] for step in steps[2:]], rel=1e-5)
    adapter = load_file("whole/final/adapter_model.safetensors")
    assert adapter.keys() == {
        name.replace(".default", "") for name in model.state_dict() if ".default." in name
    }
    assert json.loads(Path("whole/final/generation_config.json").read_text())["eos_token_id"]


def test_bad_pairs_and_settings_that_it_cannot_honour_are_refused():
    tiny.write_rows("pairs.jsonl", [PAIRS[0], {**PAIRS[1], "rejected": " "}])
    flags = ["--profile", "local", "--train-file", "pairs.jsonl", "--model-name", "./absent"]
    planned = plan("recipe", "qwen-lora-dpo", *flags, "--fsdp", "--lora-r", 0)
    messages = "\n".join(error["message"] for error in errors(planned))
    for part in ['pairs.jsonl, line 2: "rejected" holds no text', "not take --fsdp", "--lora-r 0"]:
        assert part in messages


def test_a_recipe_that_names_the_answer_may_have_rated_rows_but_a_user_s_flag_may_not():
    tiny.write_rows("pairs.jsonl", [{**pair, "label": False} for pair in PAIRS])
    flags = ["--profile", "local", "--train-file", "pairs.jsonl", "--model-name", "./absent"]
    assert "rated data" not in str(errors(plan("recipe", "qwen-lora-dpo", *flags)))
    flags += ["--completion-field", "chosen"]
    assert "rated data" in str(errors(plan("recipe", "qwen-lora-sft", *flags)))


def test_it_passes_the_plugin_checks_on_the_public_api_alone():
    check_plugin("dpo")
    code = "\n".join(path.read_text() for path in SOURCE.glob("src/*/*.py"))
    imported = set(re.findall(r"^\s*(?:from|import) (toolkit(?!_dpo)\S*)", code, re.M))
    assert imported == {"toolkit", "toolkit.data", "toolkit.training.torch"}
