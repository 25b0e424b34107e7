"""MindSpeed's command for each family, beside its launchers' flags, and what it cannot run."""

import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.megatron.reference import reference_model
from tests.megatron.test_conversion import export_here, rank_file
from tests.megatron.test_mindspeed import flags_of
from toolkit import Run
from toolkit.data.indexed import write_tokens
from toolkit_megatron.engines.mindspeed import command, launch, limits
from toolkit_megatron.families.config import read_config
from toolkit_megatron.settings import PretrainSettings, load_recipe
from toolkit_megatron.weights import pretrained

# The flags that decide the maths of a layer, in MindSpeed-LLM's launchers.
SHAPING = shlex.split("""
    --swiglu --gelu-tanh --post-norm --add-rmsnorm-offset --input-embeds-norm --qk-layernorm --spec
    --add-qkv-bias --untie-embeddings-and-output-weights --rotary-base --rope-scaling-type
    --rope-scaling-factor --low-freq-factor --high-freq-factor --original-max-position-embeddings
    --rope-scaling-original-max-position-embeddings --sliding-window --interleave-sliding-window
    --query-pre-attn-scalar --output-logit-softcapping --tokenizer-padding-side --pre-tockens
""")
UNTIED = "--swiglu --untie-embeddings-and-output-weights "
LLAMA31 = UNTIED + (
    "--rotary-base 500000 --rope-scaling-type llama3 --rope-scaling-factor 8.0 "
    "--low-freq-factor 1.0 --high-freq-factor 4.0 --original-max-position-embeddings 8192"
)
QWEN3 = UNTIED + "--rotary-base 1000000 --qk-layernorm "
QWEN3 += "--spec mindspeed_llm.tasks.models.spec.qwen3_spec layer_spec"
YARN = {"rope_scaling_type": "yarn", "rope_scaling_factor": 4}
YARN |= {"original_max_position_embeddings": 1024}
MISTRAL = {"family": "mistral", "untie_embeddings_and_output_weights": True}
MISTRAL |= {"interleave_sliding_window": 4096, "sliding_window_pattern": "L"}
RESET, SPLIT = {"reset_attention_mask": True}, {"context_parallel_size": 2}


def run_of(recipe, **given):
    values = load_recipe("pretrain").values | load_recipe(recipe).values
    values |= {"engine": "mindspeed", "device": "npu", "output_dir": "run", "train_tokenizer": True}
    run = Run(recipe, PretrainSettings(**values | given), given=frozenset(given))
    derived = {name: value for name, (value, _) in launch.derive(run).items() if name not in given}
    return replace(run, settings=run.settings.model_copy(update=derived))


def loading(family, **changes):
    config = reference_model(family, **changes).config.to_dict()
    return read_config(config).model_dump() | {"seq_length": 32, "attn_logit_softcapping": 0}


def flags(recipe, **given):
    return flags_of(command.arguments(run_of(recipe, **given)))


def said(run, severity="error"):
    return " ".join(f"{f.message} {f.fix}" for f in limits.check(run) if f.severity == severity)


def check_out_v2_2():
    Path("pretrain_gpt.py").write_text("plain = not args.reset_position_ids")
    attention = Path("mindspeed_llm/core/transformer/custom_dot_product_attention.py")
    attention.parent.mkdir(parents=True)
    attention.write_text("LAYOUT = '(s b) h d'")


@pytest.mark.parametrize(
    ("recipe", "given", "expected"),
    [
        ("llama3-8b", {}, LLAMA31),
        ("llama3-8b", {"seq_length": 131072, **SPLIT}, LLAMA31 + " --pre-tockens 131072"),
        ("qwen3-8b", {}, QWEN3),
        ("pretrain", {"family": "llama"}, "--swiglu"),
        (
            "pretrain",
            {"family": "qwen2", "add_qkv_bias": True, **YARN},
            "--swiglu --add-qkv-bias --rope-scaling-type yarn --rope-scaling-factor 4 "
            "--rope-scaling-original-max-position-embeddings 1024",
        ),
        # MindSpeed's window leaves out the query, and transformers' includes it.
        ("pretrain", {**MISTRAL, "seq_length": 8192}, UNTIED + "--sliding-window 4095"),
        ("pretrain", {**MISTRAL, "seq_length": 4096, **SPLIT}, UNTIED),
    ],
)
def test_the_model_s_flags_are_its_launcher_s(recipe, given, expected):
    passed = flags(recipe, **given)
    assert {flag: passed[flag] for flag in SHAPING if flag in passed} == flags_of(expected.split())
    assert passed["--transformer-impl"] == ["local"]
    assert not said(run_of(recipe, **given))


def test_context_parallelism_and_the_schedule_are_passed():
    passed = flags("qwen3-8b", **SPLIT, lr_decay_style="WSD", lr_decay_iters=1500)
    expected = (
        "--context-parallel-size 2 --context-parallel-algo megatron_cp_algo --lr-decay-style WSD "
        "--lr-decay-iters 1500 --lr-wsd-decay-iters 150"
    )
    assert passed.items() >= flags_of(expected.split()).items()
    assert passed["--lr-wsd-decay-style"] == [run_of("qwen3-8b").settings.lr_wsd_decay_style]


def test_documents_are_kept_apart_by_the_flag_that_the_release_reads():
    def resets():
        return [flag for flag in flags("qwen3-8b", **RESET) if flag.startswith("--reset")]

    two_samples = run_of("qwen3-8b", **RESET, micro_batch_size=2)
    assert (resets(), said(two_samples)) == (["--reset-attention-mask"], "")
    check_out_v2_2()
    assert resets() == ["--reset-position-ids"]
    assert "Pass --micro-batch-size 1" in said(two_samples)
    assert "YaRN for heads of 128" in said(run_of("qwen3-8b", **YARN, kv_channels=64))


def test_documents_with_no_end_token_are_refused(monkeypatch):
    tokenizer = SimpleNamespace(special_id={"eos": 1}.get)  # Loading a real one takes seconds.
    monkeypatch.setattr(pretrained, "load_tokenizer", lambda _: tokenizer)
    given = {**RESET, "tokenizer_name_or_path": "tokenizer"}
    for name, end in (("bare", 99), ("ended", 1)):
        with write_tokens(Path(name), 300) as writer:
            for _ in range(2):
                writer.add([50, 60, end], ends_document=True)
        assert ("--append-eod" in said(run_of("qwen3-8b", **given, data_path=[name]))) == (
            end == 99
        )


@pytest.mark.parametrize(
    ("family", "given", "named"),
    [
        ("gemma3_text", {}, "gemma3_text has --rope-local-base-freq"),
        ("qwen2", {}, "--sliding-window-pattern GLL"),
        ("llama", {"optimizer": "muon"}, "--optimizer muon"),
        ("llama", {"rope_scaling_type": "linear"}, "--rope-scaling-type linear"),
        ("llama", {"rotary_base": 0.5}, "whole --rotary-base"),
        ("llama", {"lr_decay_style": "WSD", "lr_wsd_decay_style": "minus_sqrt"}, "minus_sqrt"),
        ("llama", RESET | SPLIT, "--reset-attention-mask with --context-parallel-size"),
        ("mistral", SPLIT, "no sliding window under --context-parallel-size"),
        ("gemma2", SPLIT, "no sliding window under --context-parallel-size"),
        ("gemma2", RESET, "drops the window"),
    ],
)
def test_what_mindspeed_would_run_differently_is_refused_by_name(family, given, named):
    problems = said(run_of("pretrain", **loading(family) | given))
    assert named in problems
    assert "--engine torch" in problems


def test_another_family_s_spec_is_refused_and_a_lost_window_is_a_warning():
    gemma2_s = PretrainSettings.model_fields["spec"].default
    assert "would build other norms" in said(run_of("llama3-8b", spec=gemma2_s))
    assert not said(run_of("gemma2-9b"), "warning")
    assert "first and last" in said(run_of("gemma2-9b", pipeline_model_parallel_size=3), "warning")


def test_the_padded_vocabulary_is_that_of_the_weights_that_mindspeed_loads():
    reference_model("llama", vocab_size=383).save_pretrained("hf")
    given = loading("llama", vocab_size=383) | {"tensor_model_parallel_size": 2}
    given["make_vocab_size_divisible_by"] = 128
    assert flags("pretrain", **given)["--padded-vocab-size"] == [512]
    launch.prepare_folders(run := run_of("pretrain", **given, load="hf"))
    passed = flags_of(command.arguments(run))
    shards = [torch.load(path)["model"] for path in Path(*passed["--load"]).rglob("*.pt")]
    rows = sum(len(shard["output_layer.weight"]) for shard in shards)
    assert passed["--padded-vocab-size"] == [rows] == [384]
    assert "pads the vocabulary by 1," in said(run, "warning")

    export_here("hf", "megatron", "megatron", 2)
    for rank in range(2):
        state = torch.load(rank_file(rank))["model"]
        for key in ("embedding.word_embeddings.weight", "output_layer.weight"):
            state[key] = torch.zeros(320, 32)
        fused = "decoder.layers.0.mlp.linear_fc1.layer_norm_weight"
        state[fused] = state.pop("decoder.layers.0.pre_mlp_layernorm.weight")
        torch.save({"model": state}, rank_file(rank))
    assert flags("pretrain", **given, load="megatron")["--padded-vocab-size"] == [640]
    assert "Transformer Engine's names" in said(run_of("pretrain", **given, load="megatron"))
