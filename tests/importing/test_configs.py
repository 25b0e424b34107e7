"""What the keys of Axolotl's and LLaMA-Factory's files become. The configs are our own."""

import json
import os
from pathlib import Path

import pytest
import yaml

from tests.importing import config_corpus
from toolkit import UserError
from toolkit_import import configs
from toolkit_import.command import import_file
from toolkit_import.configs import sources
from toolkit_sft.data import kinds, layouts, messages

CHATS = {"path": "acme/chats", "type": "chat_template"}
AXOLOTL = {"base_model": "acme/model", "datasets": [CHATS], "learning_rate": "2e-4"}
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 2, "lora_target_linear": True}
FACTORY = {"model_name_or_path": "acme/model", "do_train": True, "dataset": "tickets"}
AUTO = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
INDEX = {
    "tickets": {"file_name": "tickets.json"},
    "qa": {"hf_hub_url": "acme/qa", "subset": "en", "columns": {"prompt": "q", "response": "a"}},
    "faq": {"hf_hub_url": "acme/faq", "columns": {"prompt": "ask", "response": "say"}},
    "photos": {"file_name": "p.json", "formatting": "sharegpt", "columns": {"images": "images"}},
    "odd": {"file_name": "o.json", "formatting": "sharegpt", "tags": {"user_tag": "client"}},
    "elsewhere": {"ms_hub_url": "acme/qa"},
    "broken": {"file_name": 3},
}


@pytest.fixture(autouse=True)
def _data():
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps(INDEX))
    Path("data/tickets.json").write_text('[{"instruction": "Why?", "output": "The cache."}]')


def read(base, name="job.yaml", **changes):
    Path(name).write_text(yaml.safe_dump({**base, **changes}, sort_keys=False))
    imported = configs.read(Path(name))
    if imported.extends != "script" and "<fill in" not in str(imported.values):
        config_corpus.check_values(imported)
    return imported


def said(imported):
    return "\n".join(problem.message for problem in imported.problems)


def has(imported, **expected):
    assert {name: imported.values.get(name, "absent") for name in expected} == expected


def test_llama_factory_s_defaults_are_written_out():
    imported = read(FACTORY, lora_rank=12)
    has(imported, lora_alpha=24, lora_dropout=0, learning_rate=5e-5, num_train_epochs=3)
    has(imported, lr_decay_style="linear", lr_warmup_fraction=0, optim="adamw_torch_fused")
    has(imported, micro_batch_size=8, gradient_accumulation_steps=1, global_batch_size="absent")
    has(imported, dev_file=None, dev_fraction=0, max_completion_length=2048, input_separator="\n")
    assert imported.origins["learning_rate"] == "LLaMA-Factory's default"
    assert imported.origins["lora_r"] == "line 4: lora_rank"
    assert "does not say how many" in said(imported)


def test_axolotl_s_defaults_are_written_out():
    imported = read(AXOLOTL)
    has(imported, lora_r=0, learning_rate=2e-4, max_length=512, num_train_epochs=1, seed=42)
    has(imported, lr_decay_style="cosine", lr_warmup_fraction=0.03, precision="auto")
    has(imported, train_file="hf:acme/chats::train", prompt_field="messages", dev_fraction=0)
    assert "drops rows over sequence_len" in said(imported)


def test_v1_has_defaults_of_its_own_and_a_list_of_datasets():
    Path("mix.yaml").write_text("a: {path: data/tickets.json, source: local, converter: alpaca}")
    imported = read({"model": "m", "train_dataset": "mix.yaml"}, peft_config={"name": "lora"})
    has(imported, train_file="data/tickets.json", lora_r=8, lora_alpha=16, lora_dropout=0.05)
    has(imported, weight_decay=0.01, lr_decay_style="constant", precision="bf16")
    Path("mix.yaml").write_text("a: {path: acme/pairs, split: prefs, converter: pair, size: 9}")
    imported = read({"model": "m", "train_dataset": "mix.yaml"})
    assert (imported.extends, imported.unsupported[0].name) == ("lora-dpo", "size of a")
    has(imported, train_file="hf:acme/pairs::prefs[:9]", lora_r=0)


@pytest.mark.parametrize(
    ("base", "keys", "expected"),
    [
        (AXOLOTL, {"lr_scheduler": "constant", "warmup_steps": 9}, {"lr_warmup_fraction": 0}),
        (AXOLOTL, {"warmup_steps": 0.2, "warmup_ratio": 0.5}, {"lr_warmup_fraction": 0.2}),
        (AXOLOTL, {"warmup_steps": 1}, {"lr_warmup_iters": 2}),
        (AXOLOTL, {"cosine_min_lr_ratio": 0.1}, {"min_lr": 2e-5}),
        (AXOLOTL, {"micro_batch_size": 2, "batch_size": 8}, {"gradient_accumulation_steps": 4}),
        (AXOLOTL, {"micro_batch_size": 3, "sample_packing": True}, {"tokens_per_worker": 1536}),
        (AXOLOTL, {"val_set_size": 20}, {"max_dev_rows": 20}),
        (AXOLOTL, {"bf16": "auto", "fp16": True}, {"precision": "fp16"}),
        (AXOLOTL, {"bf16": False}, {"precision": "fp32"}),
        (AXOLOTL, {"revision_of_model": "v2"}, {"model_name": "acme/model@v2"}),
        (AXOLOTL, {"tokens": ["<a>"], "fsdp": ["x"]}, {"add_tokens": ["<a>"], "fsdp": True}),
        (AXOLOTL, {**LORA, "load_in_4bit": True, "fsdp": ["x"]}, {"fsdp": "absent"}),
        (AXOLOTL, {**LORA, "rl": "ipo", "lora_dropout": 0.1}, {"lora_dropout": 0, "beta": 0.1}),
        (AXOLOTL, {**LORA, "lora_model_dir": "old"}, {"init_adapter": "old", "lora_r": "absent"}),
        (AXOLOTL, {"test_datasets": [CHATS]}, {"dev_file": "hf:acme/chats::test"}),
        (FACTORY, {"max_steps": 7, "num_train_epochs": 2}, {"num_train_epochs": "absent"}),
        (FACTORY, {"warmup_steps": 0, "warmup_ratio": 0.1}, {"lr_warmup_fraction": 0.1}),
        (FACTORY, {"lora_target": "q_proj, up"}, {"lora_target_modules": ["q_proj", "up"]}),
        (FACTORY, {"quantization_bit": 4}, {"load_in_4bit": True}),
        (FACTORY, {"stage": "dpo", "pref_loss": "simpo"}, {"beta": 0.1, "simpo_gamma": 0.5}),
        (FACTORY, {"stage": "kto", "kto_rejected_weight": 2}, {"undesirable_weight": 2}),
        (FACTORY, {"deepspeed": {"zero_optimization": {"stage": 3}}}, {"fsdp": True}),
        (FACTORY, {"deepspeed": {"optimizer": {"type": "AdamW", "params": AUTO}}}, {}),
        (FACTORY, {"add_tokens": "<repo_name>, b"}, {"add_tokens": ["<repo_name>", "b"]}),
        (AXOLOTL, {"tokens": [" a", "b,c"]}, {"add_tokens": [" a", "b,c"]}),
        (FACTORY, {"ray_num_workers": 4}, {"nproc": 4}),
    ],
)
def test_a_key_becomes_its_setting(base, keys, expected):
    imported = read(base, **keys)
    has(imported, **expected)
    assert not imported.unsupported


@pytest.mark.parametrize(
    ("base", "key", "value"),
    [
        (AXOLOTL, "train_on_inputs", True),
        (AXOLOTL, "optimizer", "lion_8bit"),
        (AXOLOTL, "lr_scheduler", "rex"),
        (AXOLOTL, "plugins", ["acme.Plugin"]),
        (AXOLOTL, "neftune_noise_alpha", 5),
        (AXOLOTL, "made_up", False),
        (AXOLOTL, "relora_steps", 150),
        (AXOLOTL, "max_packed_sequence_len", 2048),
        (FACTORY, "packing", "${PACK}"),
        (FACTORY, "mask_history", True),
        (FACTORY, "use_galore", True),
        (FACTORY, "quantization_bit", 8),
        (FACTORY, "packing", True),
        (FACTORY, "template", "alpaca"),
        (FACTORY, "deepspeed", {"optimizer": {"type": "Lamb"}}),
    ],
)
def test_what_changes_the_maths_is_a_problem_on_its_line(base, key, value):
    imported = read(base, **{key: value})
    [note] = imported.unsupported
    assert note.name.startswith(key)
    assert Path("job.yaml").read_text().splitlines()[note.line - 1].startswith(key)
    assert imported.values["unresolved"] == [f"line {note.line}: {note.name}: {note.reason}"]
    assert note.line in [each["line"] for each in imported.as_json()["problems"]]


@pytest.mark.thorough
@pytest.mark.parametrize("value", [None, True, False, 2, "text", "${X}", ["a"], {"a": 1}])
def test_no_value_of_any_key_is_lost_or_gives_a_traceback(value):
    """Every quoted word in the reader's source is tried as a key."""
    code = "".join(path.read_text() for path in Path(configs.__file__).parent.glob("*.py"))
    words = sorted({word for word in code.split('"') if word.isidentifier() and word.islower()})
    refusals = []
    for base in ({**AXOLOTL, **LORA}, FACTORY, {"model": "m", "train_dataset": "a.jsonl"}):
        for key in words:
            Path("job.yaml").write_text(json.dumps({key: None} | base | {key: value}, indent=1))
            try:
                out = configs.read(Path("job.yaml"))
            except UserError as error:
                refusals.append(str(error))
                continue
            lines = {each.line for each in (*out.problems, *out.no_effect)}
            texts = " ".join([*out.origins.values(), *out.remarks]).lower()
            is_nested = isinstance(value, dict) and (3 in lines or "line 3:" in texts)
            assert 2 in lines or "line 2:" in texts or is_nested or out.extends == "script", key
    assert all("job.yaml" in refusal for refusal in refusals)


def test_max_samples_keeps_the_first_rows_of_each_dataset():
    imported = read(FACTORY, dataset="tickets, qa", max_samples=5)
    has(imported, train_file=["data/tickets.json[:5]", "hf:acme/qa:en:train[:5]"])
    has(imported, prompt_field="q", completion_field="a")


def test_interleaving_keeps_its_shares():
    keys = {"mix_strategy": "interleave_over", "interleave_probs": "0.2,0.8"}
    blend = ["0.2", "data/tickets.json", "0.8", "hf:acme/qa:en:train"]
    has(read(FACTORY, dataset="tickets,qa", **keys), train_file=blend)


def test_data_is_found_in_a_folder_above_the_config(monkeypatch, tmp_path):
    Path("examples").mkdir(), monkeypatch.chdir("examples")
    has(read(FACTORY), train_file=str(tmp_path / "data/tickets.json"))
    has(read(FACTORY, stage="rm"), working_dir=str(tmp_path))


def test_a_column_that_only_the_recipe_would_read_is_reported():
    Path("data/tickets.json").write_text('[{"instruction": "a", "output": "b", "system": "c"}]')
    assert 'reads its column "system"' in said(read(FACTORY))


@pytest.mark.parametrize(
    ("base", "keys", "setting", "message"),
    [
        (FACTORY, {"dataset": "typo"}, "train_file", "is not in data/dataset_info.json"),
        (FACTORY, {"dataset_dir": "gone"}, "train_file", "which is not here"),
        (FACTORY, {"dataset": "odd"}, "train_file", 'calls its user_tag "client"'),
        (FACTORY, {"dataset": "elsewhere"}, "train_file", "another hub"),
        (FACTORY, {"dataset": "qa,faq"}, "train_file", "has its text in ask and say"),
        (FACTORY, {"model_name_or_path": "/path/to/model"}, "model_name", "placeholder"),
        (FACTORY, {"learning_rate": "${LR}"}, "learning_rate", "placeholder"),
        (FACTORY, {"output_dir": "YOUR_OUTPUT_DIR"}, "output_dir", "placeholder"),
        (FACTORY, {"lora_target": "{{ layers }}"}, "lora_target_modules", "placeholder"),
        (FACTORY, {"model_revision": "$REVISION"}, "model_name", "placeholder"),
        (AXOLOTL, {"warmup_steps": "${N}"}, "lr_warmup_fraction", "placeholder"),
        (AXOLOTL, {"tokens": ["${A}"]}, "add_tokens", "placeholder"),
        (FACTORY, {"adapter_name_or_path": "a,b"}, "model_name", "merges adapters"),
        (AXOLOTL, {"datasets": [{**CHATS, "data_files": "a.json"}]}, "train_file", "some files"),
        (AXOLOTL, {"datasets": [{**CHATS, "path": "s3://b/a.json"}]}, "train_file", "a URL"),
        (AXOLOTL, {**LORA, "lora_alpha": None}, "lora_alpha", "no default"),
        (AXOLOTL, {"chat_template_jinja": "{{ messages }}"}, "chat_template", "Save it"),
    ],
)
def test_what_cannot_be_known_is_a_blank_and_a_problem(base, keys, setting, message):
    imported = read(base, **keys)
    assert "<fill in: " in str(imported.values[setting])
    assert any(message in problem.message and problem.line for problem in imported.problems)


@pytest.mark.parametrize(
    ("base", "keys", "program"),
    [
        (FACTORY, {"stage": "ppo"}, "llamafactory-cli"),
        (FACTORY, {"dataset": "tickets,photos"}, "llamafactory-cli"),
        (FACTORY, {"finetuning_type": "freeze"}, "llamafactory-cli"),
        (AXOLOTL, {"rl": "grpo"}, "axolotl"),
        (AXOLOTL, {"model_type": "AutoModelForSequenceClassification"}, "axolotl"),
        (AXOLOTL, {"processor_type": "AutoProcessor"}, "axolotl"),
        (AXOLOTL, {"datasets": [{**CHATS, "type": "my_module.load"}]}, "axolotl"),
    ],
)
def test_another_job_keeps_its_own_tool(base, keys, program, tmp_path):
    imported = read(base, **keys)
    assert (imported.extends, imported.argv) == ("script", None)
    has(imported, command=[program, "train", str(tmp_path / "job.yaml")], launcher="none")
    assert "none of our recipes" in said(imported)


def test_a_pipe_that_a_config_names_is_not_waited_for():
    os.mkfifo("pipe.json"), os.mkfifo("pipe.yaml"), os.mkfifo("dataset_info.json")
    assert "cannot be read" in said(read(AXOLOTL, deepspeed="pipe.json"))
    assert read({"model": "m", "train_dataset": "pipe.yaml"}).has_blanks
    with pytest.raises(UserError, match="not a file"):
        read(FACTORY, dataset_dir=".")


def test_llama_factory_s_json_is_a_config_too(capsys):
    Path("job.json").write_text(json.dumps({**FACTORY, "learning_rate": 1e-5}))
    import_file("job.json", as_json=True)
    assert json.loads(capsys.readouterr().out)["values"]["learning_rate"] == 1e-5


def test_secrets_are_not_copied():
    keys = {"hf_token": "hunter2a", "wandb_api_key": "hunter2b", "odd": {"password": "hunter2c"}}
    keys["datasets"] = [{**CHATS, "path": "https://me:hunter2e@host/a.json?sig=hunter2f"}]
    imported = read(AXOLOTL, **keys, mlflow_tracking_uri="https://me:hunter2d@host")
    assert "hunter2" not in repr(imported)
    assert [problem.kind for problem in imported.problems].count("secret") == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base_model: a\ndatasets: [", "job.yaml, line 2: not valid YAML"),
        ("base_model: a\nsequence_len: long", "line 2: sequence_len is long"),
        ("base_model: a\ndatasets: a.json", "line 2: datasets is not a list of entries"),
        ("base_model: a\ndatasets:\n- type: alpaca", "line 3: datasets.path is missing"),
        ("base_model: !!python/name:os.system", "line 1: not valid YAML"),
        ("model_name_or_path: a\nexport_dir: b", "trains nothing"),
        ("model_name_or_path: a\ndataset: broken", '"broken", file_name has the wrong type'),
        ("model_name_or_path: a\ndataset: b\nstage: SFT", "line 3: stage is SFT, which"),
        ("num_processes: 8", "is not a training config"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(text, message):
    Path("job.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        configs.read(Path("job.yaml"))


def test_the_names_that_need_no_renaming_are_those_that_the_fine_tune_reads():
    for group in ("PROMPTS", "ANSWERS", "CONVERSATIONS"):
        assert getattr(sources, group) == getattr(layouts, group)
    for role, names in sources.ROLES.items():
        assert {messages._ROLES[name] for name in names} == {role.replace("call", "function_call")}
    assert all(kinds.chosen_key({name: "a"}) for name in sources.COLUMNS["chosen"])
    assert all(kinds.rejected_key({name: "a"}) for name in sources.COLUMNS["rejected"])
    assert sources.COLUMNS["label"] == kinds.RATINGS
    assert sources.IN_A_MESSAGE["content"] == messages._TEXT
    assert sources.IN_A_MESSAGE["reasoning"] == messages._REASONING
    assert all(messages._MASKS[name] for name in sources.IN_A_MESSAGE["mask"])


def test_the_count_includes_examples_that_do_not_import():
    read(AXOLOTL, "plain.yaml"), read(AXOLOTL, "grpo.yaml", rl="grpo")
    read(AXOLOTL, "inputs.yaml", train_on_inputs=True), read(FACTORY, "typo.yaml", dataset="typo")
    Path("bad.yaml").write_text("base_model: a\nsequence_len: long")
    assert config_corpus.report(".")[1:5] == [
        "  4 text-only examples: full 3, LoRA 1",
        "  3 (75%) extend one of our recipes",
        "  2 (50%) with no blank",
        "  1 (25%) with no blank and no unsupported key",
    ]
