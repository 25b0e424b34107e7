"""Whole runs of the command, on tiny models."""

import json
import shlex
import signal
import subprocess
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint import FileSystemReader

from tests.sft import reference, tiny
from tests.support import TOOLKIT, events, series, thorough, toolkit, wait_until
from toolkit.data import shuffled

pytestmark = pytest.mark.slow

LOCAL = ["recipe", "qwen-lora-sft", "--profile", "local", "--train-file", "rows.jsonl"]
LOCAL += ["--precision", "fp32"]


@pytest.fixture(autouse=True)
def _rows():
    tiny.write_rows("rows.jsonl")


def test_the_launcher_s_job_follows_a_plain_loop_through_a_short_step(model_folder):
    """With the launcher's files, variables and output folder, and two and a half epochs."""
    Path("model").symlink_to(folder := model_folder("qwen3_5"))
    tiny.write_rows("data/train_sft.jsonl")
    tiny.write_rows("data/dev_sft.jsonl", dev := tiny.ROWS[:3])
    env = {"MODEL_NAME": "model", "GRAD_ACC": "2", "NUM_EPOCHS": "2.5", "LEARNING_RATE": "1e-3"}
    env |= {"LORA_DROPOUT": "0", "OPTIM_NAME": "adamw_torch", "LOGGING_STEPS": "1"}
    toolkit("recipe", "qwen-lora-sft", "--device", "cpu", "--precision", "fp32", env=env)
    run = "outputs/model_full_log_sft"

    base = tiny.load_base("qwen3_5", folder)
    torch.manual_seed(42)
    model = reference.with_lora(base)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 1, 5)
    examples, losses = list(reference.examples("qwen3_5", folder)), {}
    for step, positions in enumerate([(0, 4), (4, 7), (7, 11), (11, 14), (14, 18)], 1):
        batch = [examples[shuffled(at, 7, 42)] for at in range(*positions)]
        losses[step] = reference.backward(model, batch)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    assert series(run, "loss") == pytest.approx(losses, abs=1e-5)
    assert events(run, "start")[0]["world_size"] == 2

    trained = peft.AutoPeftModelForCausalLM.from_pretrained(f"{run}/final", is_trainable=True)
    loss = reference.backward(trained, list(reference.examples("qwen3_5", folder, dev)))
    assert series(run, "loss", "eval")[5] == pytest.approx(loss, abs=1e-5)


def test_a_sharded_adapter_teaches_the_whole_qwen3_5_to_answer_and_stop(model_folder):
    folder = model_folder("qwen3_5_whole")
    tiny.write_rows("rows.jsonl", [{"prompt": f"Log {n}", "completion": "ok"} for n in range(8)])
    flags = ["--nproc", 2, "--fsdp", "--max-steps", 20, "--learning-rate", 0.02]
    done = toolkit(*LOCAL, "--model-name", folder, *flags, "--output-dir", "run")

    tokenizer = transformers.AutoTokenizer.from_pretrained("run/final")
    asked = [{"role": "user", "content": "Log 9"}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    config = transformers.GenerationConfig.from_pretrained("run/final", max_new_tokens=8)

    def answer(model):
        tokens = model.generate(**prompt, generation_config=config)
        return tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :])

    base = tiny.load_base("qwen3_5_whole", folder)
    assert "ok" not in answer(base)
    assert answer(peft.PeftModel.from_pretrained(base, "run/final")) == "ok<|im_end|>"
    assert answer(peft.AutoPeftModel.from_pretrained("run/final")) == "ok<|im_end|>"
    published = load_file(folder / "model.safetensors")
    for key in load_file("run/final/adapter_model.safetensors"):
        assert key.removeprefix("base_model.model.").split(".lora_")[0] + ".weight" in published
    text_only = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with pytest.raises(ValueError, match="not found in the base model"):
        peft.PeftModel.from_pretrained(text_only, "run/final")

    command = shlex.split(done.stdout.partition("Try it")[2].splitlines()[0])
    command[:1] = TOOLKIT
    assert subprocess.check_output(command, text=True).endswith("</think>\n\nok<|im_end|>\n")


@pytest.mark.parametrize(
    "layout", [["--bf16"], *thorough(["--nproc", 2, "--fsdp"])], ids=["one", "sharded"]
)
def test_resume_in_the_second_epoch_is_exact_with_dropout_and_8_bits(layout, model_folder, start):
    command = [*LOCAL, "--model-name", model_folder("llama"), *layout, "--lora-r", 32]
    command += ["--lora-dropout", 0.2, "--max-steps", 60, "--save-steps", 5]
    driver = start(*command, "--output-dir", "run")
    wait_until(lambda: len(events("run", "metrics")) >= 7)
    driver.send_signal(signal.SIGINT)
    assert driver.wait() == 130
    unbroken, last = series("run", "loss"), events("run", "finish")[0]["step"]

    again = ["--output-dir", "again", "--stop-at-step", last]
    toolkit(*command, *again, "--resume-from-checkpoint", "run/checkpoints/step-000005")
    assert series("again", "loss") == {step: unbroken[step] for step in range(6, last + 1)}
    ours, theirs = (Path(f"{run}/checkpoints/step-{last:06}") for run in ("again", "run"))
    for path in theirs.glob("*.distcp"):
        assert (ours / path.name).read_bytes() == path.read_bytes()
    stored = FileSystemReader(ours).read_metadata().state_dict_metadata
    assert torch.uint8 in {entry.properties.dtype for entry in stored.values()}
    assert all("lora_" in key for key in stored), "the frozen base is not saved"


def test_a_full_fine_tune_keeps_every_tensor_of_the_base(tmp_path):
    weights = tiny.save_model("qwen3_5_whole", "model") / "model.safetensors"
    before = {**load_file(weights), "mtp.fc.weight": torch.randn(4, 4)}
    save_file({key: tensor.clone() for key, tensor in before.items()}, weights, {"format": "pt"})
    before = {key: tensor.clone() for key, tensor in load_file(weights).items()}
    flags = ["--lora-r", 0, "--max-steps", 2, "--dev-file", "rows.jsonl", "--output-dir", "run"]
    toolkit(*LOCAL, "--model-name", "model", *flags)

    after = load_file("run/final/model.safetensors")
    assert after.keys() == before.keys()
    for key, tensor in before.items():
        assert torch.equal(after[key], tensor) == key.startswith(("mtp.", "model.visual.")), key
    model = tiny.load_base("qwen3_5_whole", "run/final")
    loss = reference.backward(model, list(reference.examples("qwen3_5_whole", "run/final")))
    assert series("run", "loss", "eval")[2] == pytest.approx(loss, abs=1e-5)
    stops = json.loads(Path("run/final/generation_config.json").read_text())["eos_token_id"]
    assert stops[0] == tiny.SPECIAL.index("<|im_end|>")


def test_a_weighted_mix_with_raw_text_resumes_bit_for_bit_and_scores_each_source(model_folder):
    text = "The cache was flushed, and the queue drained. " * 3
    tiny.write_rows("notes/text.jsonl", [{"text": f"{n}. {text[: 9 * n]}"} for n in range(1, 15)])
    tiny.write_rows("held/chats.jsonl", chats := tiny.ROWS[:3])
    Path("held/prose.txt").write_text(text)
    folder = model_folder("qwen2")
    words = *LOCAL[:4], "--model-name", folder, "--precision", "fp32", "--nproc", 2
    words += ("--train-file", 0.6, "rows.jsonl", 0.4, "notes", "--max-steps", 6)
    words += ("--dev-file", "held/chats.jsonl", "held/prose.txt", "--global-batch-size", 8)
    toolkit(*words, "--output-dir", "whole", "--save-steps", 3)
    toolkit(
        *words, "--output-dir", "again", "--resume-from-checkpoint", "whole/checkpoints/step-000003"
    )
    weights = (Path(run, "final/adapter_model.safetensors") for run in ("whole", "again"))
    assert len({path.read_bytes() for path in weights}) == 1

    trained = peft.AutoPeftModelForCausalLM.from_pretrained("whole/final", is_trainable=True).eval()
    tokenizer = tiny.tokenizer(None)
    ids = torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]])
    of_chats = reference.backward(trained, [*reference.examples("qwen2", folder, chats)])
    last = events("whole", "eval")[-1]
    assert last["loss/chats.jsonl"] == pytest.approx(of_chats, abs=1e-5)
    assert last["loss/prose.txt"] == pytest.approx(trained(ids, labels=ids).loss.item(), abs=1e-5)
