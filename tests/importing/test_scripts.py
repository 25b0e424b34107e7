"""`toolkit import` on bash launchers: the recipe, its blanks, its account of the flags."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.importing import corpus
from tests.importing.real_bash import started, trainer_arguments
from tests.support import ROOT, codes, plan, toolkit
from toolkit import UserError
from toolkit.plugins.registry import Registry
from toolkit.settings.resolve import resolve
from toolkit_import import scripts
from toolkit_import.command import import_file
from toolkit_import.recipe_file import render

LLAMA = """#!/bin/bash
export CUDA_DEVICE_MAX_CONNECTIONS=1
GPUS=4
DATA="your data path"
SHAPE="--num-layers 4 --hidden-size 768 --num-attention-heads 12 --seq-length 512
    --swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope
    --attention-dropout 0 --hidden-dropout 0.0 --use-flash-attn"
torchrun --nproc_per_node $GPUS --master_port 6000 pretrain_gpt.py $SHAPE \\
    --tokenizer-type HuggingFaceTokenizer --tokenizer-model tok --data-path $DATA \\
    --micro-batch-size 2 --global-batch-size $((GPUS * 8)) --lr 3e-4 --train-iters 100 --bf16"""
TRL = """accelerate launch --num_processes 2 trl/scripts/dpo.py --model_name_or_path a/b \\
    --dataset_name acme/pairs --use_peft --lora_target_modules q_proj v_proj \\
    --warmup_steps 10 --dataloader_num_workers 2 --output_dir out"""
# The launchers that the recipes were made from. They are not in the repository.
_FOLDER = Path(os.environ.get("ORIGINAL_LAUNCHERS", ROOT.parent / "shared/launchers"))
ORIGINALS = {path.stem: path for path in _FOLDER.glob("*.sh")}


@pytest.fixture(scope="module")
def registry():
    return Registry.discover()


@pytest.fixture
def resolved(registry):
    """What the recipe file gives a run, once its blanks are replaced by `filling`."""

    def read(imported, filling=None):
        text = render(imported, "run.sh")
        text = re.sub("<fill in: [^>]*>", filling, text) if filling else text
        Path("recipe.yaml").write_text(text, "utf-8")
        recipe = registry.find_or_read("recipe.yaml")
        return resolve(recipe.settings, recipe.layers(None))

    return read


def imported(text, **options):
    Path("run.sh").write_text(text, "utf-8")
    return scripts.read(Path("run.sh"), **options)


def problems(result):
    return [(each["line"], each["message"]) for each in result.as_json()["problems"]]


def test_the_command_writes_a_recipe_that_is_refused_until_it_is_filled_in(tmp_path):
    Path("train.py").touch()
    Path("run.sh").write_text(
        "touch a; echo b > b; X=$(touch c); `touch d`; eval 'touch e'; source <(touch f)\n"
        "cat <<E > g\n$(touch h)\nE\nrm train.py\n"
        "torchrun --nproc_per_node 2 train.py --seed $(date +%s) --lr 1e-4\n"
    )
    result = json.loads(toolkit("import", "run.sh", "--output", "r.yaml", "--json").stdout)
    assert {path.name for path in tmp_path.iterdir()} == {"run.sh", "train.py", "r.yaml"}
    assert [*result] == ["extends", "values", "argv", "env", "problems"]
    assert result["argv"] == ["--seed", "<fill in: the output of $(date …)>", "--lr", "1e-4"]
    assert [each["line"] for each in result["problems"] if "date" in each["message"]] == [6]
    assert "blank" in codes(plan("recipe", "./r.yaml"))
    Path("r.yaml").write_text(re.sub("<fill in: [^>]*>", "7", Path("r.yaml").read_text("utf-8")))
    planned = plan("recipe", "./r.yaml")
    assert (codes(planned), planned["world_size"]) == (set(), 2)
    assert planned["settings"]["command"] == ["train.py", "--seed", "7", "--lr", "1e-4"]


def test_output_replaces_a_file_only_when_forced(capsys):
    Path("run.sh").write_text(LLAMA + " --num-experts 8")
    Path("mine.yaml").write_text("mine")
    with pytest.raises(UserError, match=r"mine\.yaml exists already"):
        import_file("run.sh", "mine.yaml")
    assert Path("mine.yaml").read_text() == "mine"
    import_file("run.sh", "mine.yaml", extends="pretrain", force=True)
    for text in (capsys.readouterr().out, Path("mine.yaml").read_text()):
        assert "line 10: --num-experts 8: the recipe trains dense models" in text
        assert "--use-flash-attn (line 7)" in text


@pytest.mark.parametrize("more", ["--num-experts 8 --fp8-format hybrid", "--use-flash-attn $MORE"])
def test_a_recipe_that_would_train_something_else_is_refused_until_the_user_accepts(more, registry):
    def findings():
        recipe = registry.find_or_read("r.yaml")
        return resolve(recipe.settings, recipe.layers(None)).findings

    Path("run.sh").write_text(LLAMA.replace("your data path", "text.txt") + f" {more}")
    import_file("run.sh", "r.yaml", extends="pretrain")
    lines = Path("r.yaml").read_text("utf-8").splitlines()
    for item in [line for line in lines if line.startswith('    - "line ')]:
        [finding] = findings()
        assert (finding.severity, finding.code) == ("error", "unresolved")
        assert json.loads(item.removeprefix("    - ")) in finding.message
        lines.remove(item)
        Path("r.yaml").write_text("\n".join(lines), "utf-8")
    assert "  unresolved:" in "".join(lines)
    assert findings() == []


@pytest.mark.parametrize(
    ("text", "recipe", "named"),
    [
        (TRL, "qwen-lora-sft", "trl/scripts/dpo.py"),
        ("swift pt --model m", "qwen-lora-sft", "swift pt"),
        ("swift rlhf --model m", "lora-dpo", None),
        ("trl sft --torch_dtype bfloat16", "qwen-lora-sft", "--torch_dtype bfloat16"),
        ("trl sft --logging_dir logs -lr 3e-4", "qwen-lora-sft", "-lr 3e-4"),
        ("trl sft --max_steps -1 --dataset_name answers", "qwen-lora-sft", None),
        ("trl sft --dataset_name chats", "qwen-lora-sft", "chats without --assistant_only_loss"),
        ("trl sft --dataset_name chats --assistant_only_loss", "qwen-lora-sft", None),
        ("cd chats; trl sft --deepspeed ds.json", "qwen-lora-sft", "--deepspeed ds.json"),
        ("python sft.py --do_train False", "qwen-lora-sft", "--do_train False"),
    ],
)
def test_another_job_than_the_recipe_s_is_unsupported(text, recipe, named):
    for folder, row in (("chats", {"messages": []}), ("answers", {"prompt": "a"})):
        Path(folder).mkdir(), Path(folder, "train.jsonl").write_text(json.dumps(row))
    Path("chats/ds.json").write_text('{"optimizer": {"type": "Lamb"}}')
    names = [note.name for note in imported(text, extends=recipe).unsupported]
    assert names == ([named] if named else [])


def test_a_split_of_a_local_dataset_becomes_its_files():
    Path("d").mkdir(), Path("d/test.jsonl").touch(), Path("d/latest.jsonl").touch()
    text = "trl sft --dataset_name d --eval_strategy steps"
    values = imported(text).values
    assert (values["train_file"], values["dev_file"]) == ("d", "d/test.jsonl")
    assert "<fill in: " in imported(f"{text} --dataset_test_split other").values["dev_file"]


def test_a_prompt_is_no_placeholder():
    assert not imported("S='Your name is Bob.'; python train.py --system \"$S\"").problems
    assert imported("P='your port id, if one is busy'; python train.py --port $P").has_blanks


def test_megatron_s_defaults_are_carried_over_with_its_flags(resolved, tmp_path):
    result = imported(LLAMA)
    assert result.extends == "pretrain"
    assert result.argv == trainer_arguments(started("run.sh", tmp_path))
    assert result.env == {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    assert problems(result) == [(4, 'DATA is "your data path", a placeholder.')]
    assert [finding.code for finding in resolved(result).findings] == ["blank"]
    filled = resolved(result, "text.txt")
    expected = {
        "nproc": 4,
        "global_batch_size": 32,
        "learning_rate": 3e-4,
        "data_path": ("text.txt",),
        "ffn_hidden_size": 2048,
        "kv_channels": 64,
        "num_query_groups": 12,
        "min_lr": 0,
        "weight_decay": 0.01,
        "adam_beta2": 0.999,
        "lr_decay_style": "linear",
        "lr_warmup_fraction": 0,
        "split": "969,30,1",
        "sequence_parallel": False,
    }
    assert (filled.findings, filled.settings.model_dump(include={*expected})) == ([], expected)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("--bf16", "--bf16 --rotary-percent 0.5", "--rotary-percent 0.5"),
        ("--bf16", "--bf16 --some-new-loss", "--some-new-loss"),
        ("--bf16", "--bf16 --lr-decay-style inverse-square-root", "inverse-square-root"),
        ("--bf16", "--bf16 --load last", "--load last"),
        ("--hidden-dropout 0.0", "", "Leaving out --hidden-dropout"),
        ("--use-flash-attn", "--use-flash-attn $EXTRA", "unknown"),
    ],
)
def test_what_our_recipe_cannot_do_keeps_the_command(old, new, named):
    result = imported(LLAMA.replace(old, new))
    assert (result.extends, result.values["command"][0]) == ("script", "pretrain_gpt.py")
    assert named in result.remarks[0]


@pytest.mark.parametrize(("text", "recipe"), [(LLAMA, "pretrain"), (TRL, "lora-dpo")])
def test_every_flag_is_accounted_for_in_the_file(text, recipe):
    text += " --save_strategy no --unheard-of 1"
    file = render(imported(text, extends=recipe), "run.sh")
    assert [flag for flag in re.findall(r"--[\w-]+", text) if flag not in file] == []


def test_trl_s_own_script_becomes_ours_with_trl_s_defaults(resolved):
    result = imported(TRL)
    assert (result.extends, result.problems) == ("lora-dpo", [])
    expected = {
        "nproc": 2,
        "train_file": "acme/pairs",
        "dev_file": None,
        "lr_warmup_iters": 10,
        "learning_rate": 1e-6,
        "micro_batch_size": 8,
        "num_train_epochs": 3,
        "max_length": 1024,
        "lora_r": 16,
        "lora_dropout": 0,
        "lora_target_modules": ("q_proj", "v_proj"),
        "optim": "adamw_torch_fused",
        "precision": "bf16",
        "gradient_accumulation_steps": 1,
    }
    found = resolved(result)
    assert (found.findings, found.settings.model_dump(include={*expected})) == ([], expected)


def test_a_user_s_own_trainer_is_kept_unless_they_ask_for_ours(resolved):
    text = "python tune_sft.py --model_name_or_path m --data_path d.json --lora_r 8 --fp16 True"
    kept = imported(text)
    assert (kept.extends, kept.values["command"]) == ("script", text.split())
    ours = imported(text, extends="qwen-lora-sft")
    blanks = {name for name, value in ours.values.items() if "fill in" in str(value)}
    assert blanks == {"max_length", "lora_alpha", "lora_dropout"}
    settings = resolved(ours).settings
    assert (settings.train_file, settings.lora_r, settings.precision) == ("d.json", 8, "fp16")


def test_ms_swift_is_kept_and_has_its_own_defaults_when_ours_is_asked_for(resolved):
    text = "NPROC_PER_NODE=2 swift sft --model m --dataset a.jsonl b.jsonl --max_length 64"
    assert imported(text).values["env"] == ["NPROC_PER_NODE=2"]
    found = resolved(imported(text, extends="qwen-lora-sft"))
    expected = {"nproc": 2, "train_file": "a.jsonl b.jsonl", "lora_r": 8, "learning_rate": 1e-4}
    expected |= {"weight_decay": 0.1, "adam_beta2": 0.95, "lr_decay_style": "cosine"}
    assert (found.findings, found.settings.model_dump(include={*expected})) == ([], expected)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        (
            "msrun --worker_num=16 --local_worker_num 8 --node_rank 1 --join=True t.py --lr 1",
            {"launcher": "msrun", "nproc": 8, "node_rank": 1, "nnodes": 2},
        ),
        (
            "export WORLD_SIZE=2; cd /w; nohup env A=1 python -m torch.distributed.run "
            "--standalone --nproc-per-node=2 t.py --lr 1 > log &",
            {"launcher": "torchrun", "nproc": 2, "env": ["A=1"], "working_dir": "/w"},
        ),
    ],
)
def test_a_launcher_s_options_become_settings(text, values):
    assert imported(text).values == {**values, "command": ["t.py", "--lr", "1"]}


@pytest.mark.parametrize(
    "start",
    [
        "deepspeed --num_gpus 8",
        "torchrun --nproc_per_node gpu",
        "torchrun --nnodes 2 --rdzv_backend c10d",
        "python -m torch.distributed.launch --nproc_per_node 2",
        "srun -n 8 python -u",
    ],
)
def test_a_launcher_that_we_cannot_replace_stays_in_the_command(start):
    result = imported(text := f"{start} t.py --lr 1")
    assert result.values == {"launcher": "none", "command": text.split()}
    assert result.argv == ["--lr", "1"]


def test_a_choice_of_commands_that_only_a_run_could_make_is_left_to_the_user():
    text = "python prepare.py\nif [ -d x ]; then\n python train.py a\nelse\n python train.py b\nfi"
    undecided = imported(text)
    assert undecided.has_blanks
    assert [line for line, message in problems(undecided) if "--command N" in message] == [2]
    chosen = imported(text, number=2)
    assert (chosen.argv, chosen.problems) == (["b"], [])
    assert any("prepare.py (line 1)" in remark for remark in chosen.remarks)


def test_a_script_that_insists_on_arguments_gets_blanks_for_them():
    result = imported('[ $# -ge 1 ] || exit 1\npython train.py --model "$1" --lr ${2:-3}')
    assert result.argv == ["--model", "<fill in: argument 1>", "--lr", "3"]


def test_flags_that_a_broken_line_cuts_off_are_reported():
    result = imported("python train.py \\\n # --a 1 \\\n --lr 2")
    assert result.argv == []
    assert problems(result)[0][0] == 3
    assert "Bash takes --lr for a command" in problems(result)[0][1]


def test_a_file_that_the_script_writes_for_its_trainer_is_reported():
    result = imported("F=ds.json\ncat > $F <<E\n{}\nE\npython train.py --deepspeed=$F")
    assert problems(result) == [
        (2, "The script writes ds.json for the trainer. Write it yourself.")
    ]


@pytest.mark.parametrize("extends", [None, "qwen-lora-sft"])
def test_no_secret_is_copied(extends):
    result = imported(
        f"""export WANDB_API_KEY=s3cr3tA; DB_PASSWORD=${{DB_PASSWORD:-s3cr3tB}}; T=s3cr3tC
        export HF_TOKEN=$T https_proxy=http://$USER:s3cr3tD@proxy:80 OTHER=$T
        wandb login s3cr3tE; ID=$(curl -u me:s3cr3tF host); MY_TOKEN_2=s3cr3tGs3cr3tGs3cr3t
        (source https://me:s3cr3tH@host/env.sh)
        python train.py --hub_token s3cr3tI --api-key=s3cr3tJ --db ${{DB_PASSWORD:0:6}} --id $ID \\
          --model_name_or_path https://me:s3/cr3tK@host/m --data_path 's3://b/d?sig=s3cr3tL' \\
          --json '{{"password": "s3cr3tM"}}' --cmd 'run --token s3cr3tN' --x hf_{"s3cr3t" * 5} \\
          --url 'https://me:s3cr3tO@host/d?sig=s3cr3tP' --hubToken s3cr3tQ \\
          --yaml 'token: s3cr3tR' --hook https://hooks.slack.com/services/T0/B0/s3cr3tS \\
          --words '{{"password": "two s3cr3ts"}}' \\
          --y $MY_TOKEN_2 --eos_token '</s>' --max_tokens 100000""",
        extends=extends,
    )
    assert "cr3t" not in render(result, "run.sh") + json.dumps(result.as_json())
    assert result.argv[-4:] == ["--eos_token", "</s>", "--max_tokens", "100000"]
    assert {1, 2, 5, 6, 7} <= {each.line for each in result.problems if each.kind == "secret"}


def test_a_user_s_text_stays_text_in_the_file(resolved):
    texts = [
        "no",
        "010",
        "1e3",
        "1:30",
        "a: b # c",
        "*x",
        "- y",
        "",
        "~",
        "é\n\t\x1b\x85\u2028",
        "null",
    ]
    quoted = " ".join(f"'{text}'" for text in texts)
    result = imported(f"python train.py {quoted}; 'odd\nname: 1' x")
    assert resolved(result).settings.command == ("python", "train.py", *texts)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_script_saved_on_windows_gives_the_same(encoding):
    clean = imported(LLAMA)
    Path("run.sh").write_bytes(LLAMA.replace("\n", "\r\n").encode(encoding))
    assert scripts.read(Path("run.sh")) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "run.sh: the script starts no trainer"),
        ("cd x\nbash go.sh 8", "line 2: the script starts no trainer. It runs go.sh"),
        ("\nllamafactory-cli train a.yaml", "line 2: the job is described in a.yaml"),
        ("axolotl train a.yml", "Run: toolkit import a.yml"),
        ("#!/usr/bin/env python3\nprint(1)", "line 1: this is a python3 script"),
        ("\npython train.py\xa0--lr 1", "line 2: U+00A0"),
    ],
)
def test_a_file_that_is_no_launcher_gets_an_error_that_says_why(text, message):
    with pytest.raises(UserError) as caught:
        imported(text)
    assert message in f"{caught.value} {caught.value.findings[0].fix}"


@pytest.mark.thorough
def test_listing_recipes_loads_no_parser():
    imports = toolkit("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "toolkit_import.command" in imports
    assert "tree_sitter" not in imports


def test_the_corpus_command_counts_each_outcome(capsys, tmp_path):
    for name, text in {
        "complete": "python t.py --lr 1",
        "placeholder": LLAMA,
        "input": "python t.py --lr $LR",
        "unknown": "if [ -f a ]; then A=1; fi\npython t.py --lr $A",
        "refused": "ARGS='--lr 1'",
        "other": "ls",
    }.items():
        Path(f"{name}.sh").write_text(text)
    assert corpus.main([str(tmp_path)]) == 0
    rows = [re.sub(r"\(.*?\)", "", line).split() for line in capsys.readouterr().out.split("\n")]
    assert ["all", "5", "1", "1", "1", "1", "1", "0"] in rows
    assert ["straight-line", "4", "1", "1", "1", "0", "1", "0"] in rows


if ORIGINALS:

    @pytest.mark.parametrize(
        ("name", "usual", "recipe"),
        [
            ("gemma2_9b_mindspeed", "gemma2-9b", "gemma2-9b"),
            ("qwen_lora_sft", "script", "qwen-lora-sft"),
            ("bit_transformer", "script", "bit-transformer"),
        ],
    )
    def test_the_original_launchers_import_as_their_recipes(
        name, usual, recipe, resolved, registry, tmp_path
    ):
        result = scripts.read(ORIGINALS[name])
        commands = started(ORIGINALS[name], tmp_path, "cd() { :; }", {"CONDA_PREFIX": "conda"})
        assert (result.extends, result.argv) == (usual, trainer_arguments(commands))
        ours, installed = scripts.read(ORIGINALS[name], recipe), registry.find(recipe)
        theirs = resolve(installed.settings, installed.layers(None)).settings
        differ = {key for key, value in resolved(ours).settings if value != getattr(theirs, key)}
        # The recipes derive these.
        assert differ <= {"output_dir", "gradient_accumulation_steps", "workers"}
        assert ours.unsupported == []
