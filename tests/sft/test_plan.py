"""The launcher's interface, and what preflight refuses."""

import json
from pathlib import Path

import pytest

from benchmarks.speed.inputs import qwen3_5
from tests.sft import tiny
from tests.support import codes, errors, plan, toolkit
from toolkit import Accelerator, Machine
from toolkit.api.launching import make_plan
from toolkit.planning.plan import Request
from toolkit.plugins.registry import Registry
from toolkit.settings.resolve import Value

RECIPE = ["recipe", "qwen-lora-sft"]
GPU = Accelerator("cuda", "L4", 22 * 2**30, True)
# Each variable of the launcher: its flag to the trainer, our setting, its default, another value.
LAUNCHER = {
    "MODEL_NAME": ("--model-name", "model_name", "Qwen/Qwen3.5-2B", "acme/b:1"),
    "LEARNING_RATE": ("--learning-rate", "learning_rate", 1e-5, 3e-4),
    "NUM_EPOCHS": ("--num-train-epochs", "num_train_epochs", 1.0, 0.5),
    "TRAIN_BS": ("--per-device-train-batch-size", "micro_batch_size", 1, 2),
    "EVAL_BS": ("--per-device-eval-batch-size", "per_device_eval_batch_size", 1, 3),
    "GRAD_ACC": ("--gradient-accumulation-steps", "gradient_accumulation_steps", 8, 5),
    "MAX_LENGTH": ("--max-length", "max_length", 4096, 2048),
    "MAX_PROMPT_LENGTH": ("--max-prompt-length", "max_prompt_length", 3584, 1000),
    "MAX_COMPLETION_LENGTH": ("--max-completion-length", "max_completion_length", 512, 64),
    "EVAL_STEPS": ("--eval-steps", "eval_steps", 50, 7),
    "SAVE_STEPS": ("--save-steps", "save_steps", 50, 9),
    "LOGGING_STEPS": ("--logging-steps", "logging_steps", 5, 2),
    "WARMUP_RATIO": ("--warmup-ratio", "lr_warmup_fraction", 0.03, 0.2),
    "WEIGHT_DECAY": ("--weight-decay", "weight_decay", 0.0, 0.1),
    "LORA_R": ("--lora-r", "lora_r", 16, 4),
    "LORA_ALPHA": ("--lora-alpha", "lora_alpha", 32, 8),
    "LORA_DROPOUT": ("--lora-dropout", "lora_dropout", 0.05, 0.0),
    "OPTIM_NAME": ("--optim", "optim", "paged_adamw_8bit", "adamw_torch"),
    "ATTN_IMPL": ("--attn-implementation", "attn_implementation", "sdpa", "eager"),
}


def planned(gpus=2, profile=None, **values):
    """In this process, for a machine with GPUs. The model is on a hub that cannot be reached."""
    registry, machine = Registry.discover(), Machine(8, 2**36, True, (GPU,) * gpus)
    request = Request(profile, flags=tuple(Value(*item, "flag") for item in values.items()))
    return make_plan(registry, registry.find("qwen-lora-sft"), request, machine).as_json()


@pytest.fixture(autouse=True)
def _rows():
    # Studies are remembered by their settings, so every test's file has the same rows.
    tiny.write_rows("data/train_sft.jsonl", [{"prompt": n, "completion": n} for n in range(1000)])


@pytest.mark.parametrize(
    ("count", "visible", "workers", "passes"), [(0, "0", 1, 16), (1, "1", 1, 16), (2, "0,1", 2, 8)]
)
def test_each_gpu_count_gives_the_launcher_s_job(count, visible, workers, passes):
    found = planned(gpu_count=count)
    expected = {setting: default for _, setting, default, _ in LAUNCHER.values()}
    expected |= {"gradient_accumulation_steps": passes, "nproc": workers, "precision": "bf16"}
    expected |= {"train_file": "data/train_sft.jsonl", "dev_file": "data/dev_sft.jsonl"}
    expected |= {"output_dir": "outputs/Qwen_Qwen3.5-2B_full_log_sft", "global_batch_size": 16}
    assert {name: found["settings"][name] for name in expected} == expected
    assert found["settings"]["max_steps"] == 60, "950 rows in steps of 16"
    env = found["launch"]["env"]
    assert (env["CUDA_VISIBLE_DEVICES"], env["TOKENIZERS_PARALLELISM"]) == (visible, "false")
    assert env["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    assert codes(found) == {"model"}
    assert found["parameters"] == {"total": None, "trainable": None}


@pytest.mark.slow
def test_every_variable_and_every_flag_of_the_launcher_is_honoured():
    from_variables = plan(*RECIPE, env={name: str(row[3]) for name, row in LAUNCHER.items()})
    flags = [word for flag, _, _, value in LAUNCHER.values() for word in (flag, value)]
    settings = plan(*RECIPE, *flags, "--bf16")["settings"]
    assert settings == from_variables["settings"]
    assert all(settings[setting] == value for _, setting, _, value in LAUNCHER.values())
    assert (settings["global_batch_size"], settings["max_steps"]) == (2 * 5 * 2, 24)
    assert settings["output_dir"] == "outputs/acme_b_1_full_log_sft"


@pytest.mark.slow
def test_the_plan_spells_out_gpu_0_and_the_split():
    shown = toolkit(*RECIPE, "--gpu-count", 0, "--dry-run", expect=2).stdout
    assert "--gpu-count 0 means GPU 0" in shown
    assert "50 rows, split off with seed 42, since data/dev_sft.jsonl is not there" in shown


def test_the_job_keeps_to_its_gpus_and_the_user_s_variables(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "mine")
    monkeypatch.setenv("CONDA_PREFIX", "/conda")
    monkeypatch.setenv("LD_LIBRARY_PATH", "/mine")
    env = planned(gpu_count=1)["launch"]["env"]
    assert (env["CUDA_VISIBLE_DEVICES"], env["PYTORCH_CUDA_ALLOC_CONF"]) == ("6", "mine")
    assert env["LD_LIBRARY_PATH"].split(":")[::3] == ["/conda/lib", "/mine"]
    assert "CUDA_VISIBLE_DEVICES" not in planned(4, nproc=4)["launch"]["env"]


@pytest.mark.parametrize(
    ("values", "batch"),
    [
        ({"nproc": 4}, (1, 4, 16)),
        ({"micro_batch_size": 2}, (2, 8, 32)),
        ({"global_batch_size": 64, "micro_batch_size": 4}, (4, 8, 64)),
        ({"global_batch_size": 64, "gradient_accumulation_steps": 2}, (16, 2, 64)),
    ],
)
def test_the_batch_sizes_follow_from_those_given(values, batch):
    settings = planned(4, **values)["settings"]
    names = ("micro_batch_size", "gradient_accumulation_steps", "global_batch_size")
    assert tuple(settings[name] for name in names) == batch


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gpus": 1, "gpu_count": 1}, "means GPU 1, the second"),
        ({"gpu_count": 3}, "it must be 0, 1 or 2"),
        ({"gpu_count": 0, "nproc": 2}, "disagree"),
        ({"global_batch_size": 6, "gradient_accumulation_steps": 2}, "× accumulation 2 ×"),
        ({"fsdp": True, "load_in_4bit": True}, "cannot shard"),
        ({"lora_r": 0, "use_dora": True}, "needs an adapter"),
        ({"dev_file": "data/dev_sft.jsonl"}, "data/dev_sft.jsonl does not exist"),
        ({"train_file": "data/train.jsonl"}, "data/train.jsonl does not exist"),
        ({"model_name": "./qwen"}, "./qwen does not exist"),
    ],
)
def test_what_cannot_work_is_refused(values, message):
    assert any(message in finding["message"] for finding in errors(planned(**values)))


def test_a_bare_command_runs_the_local_profile_only_without_the_default_file():
    assert "devices" in codes(planned(gpus=0))
    Path("data/train_sft.jsonl").unlink()
    found = planned(gpus=0)
    assert (found["profile"], found["settings"]["train_file"]) == ("local", "builtin:log-triage")


@pytest.mark.slow
def test_qwen3_5_2b_has_an_adapter_on_all_186_linear_layers():
    qwen3_5(layers=24).save_pretrained("model")
    tiny.tokenizer("qwen3_5_nothink").save_pretrained("model")
    shown = toolkit(*RECIPE, "--model-name", "model", "--dry-run", expect=2).stdout
    assert "on 186 linear layers" in shown
    assert f"{1_881_825_088 + 16_819_200:,}, of which 16,819,200 are trained" in shown
    assert "model.safetensors is missing" in shown
    assert not Path("outputs").exists()


@pytest.mark.slow
def test_problems_of_the_model_and_the_rows_come_together(model_folder):
    tools = {"prompt": "a", "completion": "b", "tools": [{"name": "add"}]}
    twice = [{"role": role, "content": "a"} for role in ("user", "user", "assistant")]
    tiny.write_rows("rows.jsonl", [tools, twice, {"prompt": "a"}])
    flags = ["--train-file", "rows.jsonl", "--model-name", model_folder("gemma2")]
    found = plan(*RECIPE, "--profile", "local", *flags, "--lora-target-modules", "q_prog")
    text = json.dumps(found["findings"])
    assert "Did you mean q_proj?" in text
    assert "line 2: the chat template fails on it (Conversation roles must alternate" in text
    assert "line 3: no prompt with an answer" in text
    assert "chat template cannot express tools" in text
