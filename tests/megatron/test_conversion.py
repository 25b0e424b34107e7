"""`toolkit export` and `--load`, with torch's own reader and writer as the reference."""

import argparse
import enum
import json
import os
import pickle
import random
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.megatron.reference import FAMILIES, reference_model
from tests.support import LOCAL, ROOT, errors, plan, toolkit
from toolkit import Export, UserError
from toolkit_megatron.saved.export import export_weights
from toolkit_megatron.weights import hugging_face

pytestmark = pytest.mark.slow


def export(source, kind, output, tensor=1, pipeline=1, expect=0):
    sizes = ["--tensor-model-parallel-size", tensor, "--pipeline-model-parallel-size", pipeline]
    return toolkit("export", source, "--format", kind, "--output", output, *sizes, expect=expect)


def export_here(source, kind, output, tensor=1, pipeline=1):
    sizes = {"tensor_parallel": tensor, "pipeline_parallel": pipeline}
    export_weights(Export(Path(source), kind, Path(output), **sizes))


def assert_identical(folder, other):
    assert_close(*(load_file(f"{f}/model.safetensors") for f in (folder, other)), atol=0, rtol=0)


def rank_file(rank, stage=None):
    suffix = "" if stage is None else f"_{stage:03}"
    return Path(f"megatron/iter_0000001/mp_rank_{rank:02}{suffix}/model_optim_rng.pt")


@pytest.fixture
def model():
    reference = reference_model(num_hidden_layers=4, num_attention_heads=8, num_key_value_heads=4)
    reference.save_pretrained("hf")
    return reference


@pytest.mark.parametrize(("pipeline", "dtype"), [(1, torch.float32), (2, torch.bfloat16)])
def test_the_round_trip_is_bit_identical(model, pipeline, dtype):
    model.to(dtype).save_pretrained("hf")
    export("hf", "megatron", "megatron", 2, pipeline)
    export("megatron", "hf", "back")
    assert_identical("hf", "back")
    assert Path("back/config.json").read_text() == Path("hf/config.json").read_text()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("tied", "pipeline"), [(True, 3), (False, 3), (False, 1)])
def test_each_family_comes_back_bit_identical_and_unpadded(family, tied, pipeline):
    reference_model(family, vocab_size=383, tie_word_embeddings=tied).save_pretrained("hf")
    export_here("hf", "megatron", "megatron", 2, pipeline)
    export_here("megatron", "hf", "back")
    assert_identical("hf", "back")


@pytest.mark.parametrize("family", ["gemma2", "qwen2", "qwen3"])
def test_megatron_s_own_arithmetic_on_the_shards_gives_the_model_s_logits(family):
    """Each rank computes its heads and its part of the MLP, and the ranks' results are summed."""
    is_gemma = family == "gemma2"
    shape = {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 4}
    plain = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}, "vocab_size": 383}
    model = reference_model(family, **shape, **plain)
    assert model.config.tie_word_embeddings == is_gemma
    model.save_pretrained("hf")
    export_here("hf", "megatron", "megatron", 2, 2)
    ids, config = torch.arange(52, 383, 30), model.config
    angles = torch.arange(len(ids))[:, None] * 10000 ** -(torch.arange(0, 16, 2) / 16)
    distance = torch.arange(len(ids))[:, None] - torch.arange(len(ids))

    def rotate(x):
        low, high = x.chunk(2, dim=-1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    def norm(x, weight):
        if weight is None:
            return x
        return F.rms_norm(x, weight.shape, is_gemma + weight, config.rms_norm_eps)

    def attention(x, w, window):
        fused = F.linear(x, w["self_attention.linear_qkv"], w.get("self_attention.linear_qkv.bias"))
        heads = []
        for *queries, key, value in fused.view(-1, 2, 4, 16).permute(1, 2, 0, 3):
            keys = rotate(norm(key, w.get("self_attention.k_layernorm")))
            for query in queries:
                scores = rotate(norm(query, w.get("self_attention.q_layernorm"))) @ keys.T
                scores = 2 * torch.tanh(scores / 3 / 2) if is_gemma else scores / 4
                scores[(distance < 0) | (distance >= window)] = -torch.inf
                heads.append(scores.softmax(dim=-1) @ value)
        return torch.cat(heads, dim=-1) @ w["self_attention.linear_proj"].T

    def mlp(x, w):
        gate, up = (x @ w["mlp.linear_fc1"].T).chunk(2, dim=-1)
        gate = F.gelu(gate, approximate="tanh") if is_gemma else F.silu(gate)
        return (gate * up) @ w["mlp.linear_fc2"].T

    first, last = stages = [
        [torch.load(rank_file(r, stage), weights_only=True, mmap=True)["model"] for r in range(2)]
        for stage in range(2)
    ]
    x = torch.cat([rank["embedding.word_embeddings.weight"] for rank in first])[ids]
    x *= 32**0.5 if is_gemma else 1
    for layer, kind in enumerate(config.layer_types):
        prefix, window = f"decoder.layers.{layer % 2}.", 7 if kind == "sliding_attention" else 99
        ranks = [
            {k.removeprefix(prefix).removesuffix(".weight"): v for k, v in rank.items()}
            for rank in stages[layer // 2]
        ]
        h = norm(x, ranks[0]["input_layernorm"])
        x = x + norm(sum(attention(h, w, window) for w in ranks), ranks[1].get("post_attn_norm"))
        h = norm(x, ranks[0]["pre_mlp_layernorm"])
        x = x + norm(sum(mlp(h, w) for w in ranks), ranks[1].get("post_mlp_layernorm"))
    x = norm(x, last[0]["decoder.final_layernorm.weight"])
    logits = torch.cat([x @ rank["output_layer.weight"].T for rank in last], dim=-1)
    logits = 3 * torch.tanh(logits / 3) if is_gemma else logits
    assert_close(logits, F.pad(model(ids[None]).logits[0], (0, 1)), atol=1e-5, rtol=0)
    assert zipfile.ZipFile(rank_file(0, 0)).testzip() is None


@pytest.mark.parametrize(
    ("family", "pipeline", "changes", "named"),
    [
        ("qwen2", 1, {}, "linear_qkv.bias, which the model would drop"),
        ("qwen3", 1, {}, "q_layernorm.weight, which the model would drop"),
        ("gemma2", 1, {"tie_word_embeddings": True}, "post_attn_norm.weight, which the model"),
        ("llama", 1, {"tie_word_embeddings": True}, "an output layer of its own"),
        ("llama", 3, {"tie_word_embeddings": True}, "an output layer of its own"),
    ],
)
def test_weights_that_the_model_would_drop_are_refused(family, pipeline, changes, named):
    reference_model(family).save_pretrained("hf")
    export_here("hf", "megatron", "megatron", 2, pipeline)
    reference_model("llama", **changes).config.save_pretrained("megatron")
    with pytest.raises(UserError, match=named):
        export_here("megatron", "hf", "back")


def test_transformer_engine_s_names_for_the_norms_are_read():
    reference_model("qwen3").save_pretrained("hf")
    export_here("hf", "megatron", "megatron")
    saved = torch.load(rank_file(0))
    saved["model"] = {
        key.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_").replace(
            "pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"
        ): tensor
        for key, tensor in saved["model"].items()
    } | {"decoder.layers.0.mlp.linear_fc1._extra_state": torch.zeros(3, dtype=torch.uint8)}
    torch.save(saved, rank_file(0))
    export_here("megatron", "hf", "back")
    assert_identical("hf", "back")


def test_a_multimodal_model_s_text_weights_get_the_text_model_s_config():
    model = reference_model("gemma3_text")
    model.save_pretrained("hf")
    whole = {"model_type": "gemma3", "text_config": model.config.to_dict()}
    Path("hf/config.json").write_text(json.dumps(whole))
    export_here("hf", "megatron", "megatron")
    export_here("megatron", "hf", "back")
    ids, again = torch.arange(12)[None], AutoModelForCausalLM.from_pretrained("back")
    assert_close(again(ids).logits, model(ids).logits, atol=1e-5, rtol=0)


class ModelType(enum.Enum):
    encoder_or_decoder = 1


def test_a_checkpoint_as_training_saves_it_is_read_by_its_own_arguments(model, monkeypatch):
    """With objects of classes that are not installed, views of one buffer, and a padded table."""
    export("hf", "megatron", "megatron")
    Path("megatron/config.json").unlink()
    state = torch.load(rank_file(0))["model"]
    state["embedding.word_embeddings.weight"] = F.pad(state.pop(next(iter(state))), (0, 0, 0, 9))
    pieces = torch.cat([t.t().flatten() for t in state.values()]).split(
        [t.numel() for t in state.values()]
    )
    views = {
        k: piece.view(t.t().shape).t() for (k, t), piece in zip(state.items(), pieces, strict=True)
    }
    for view in list(views.values())[::2]:
        view.note = "With an attribute, torch wraps a tensor as MindSpore's adapter does."
    monkeypatch.setitem(sys.modules, "megatron.absent", argparse.Namespace(ModelType=ModelType))
    monkeypatch.setattr(ModelType, "__module__", "megatron.absent")
    sizes = {"num_layers": 4, "hidden_size": 32, "ffn_hidden_size": 48, "kv_channels": 16}
    sizes |= {"num_attention_heads": 8, "num_query_groups": 4, "vocab_size": 384}
    args = argparse.Namespace(**sizes, model_type=ModelType(1), params_dtype=torch.bfloat16)
    generators = [random.getstate(), np.random.get_state(), torch.get_rng_state()]
    model_state = {**views, "decoder.layers.0.mlp.linear_fc1._extra_state": None}
    torch.save({"args": args, "model": model_state, "rng_state": generators}, rank_file(0))
    export("megatron/iter_0000001", "hf", "back")
    assert_identical("hf", "back")
    assert AutoModelForCausalLM.from_pretrained("back").config.num_key_value_heads == 4


def test_a_pickle_s_code_is_never_run(model):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(Path("sprung").absolute()),)

    export("hf", "megatron", "megatron")
    torch.save({**torch.load(rank_file(0)), "args": Trap()}, rank_file(0))
    assert "asks to run posix.mkdir" in export("megatron", "hf", "back", expect=2).output
    assert "posix.mkdir" in errors(plan(*LOCAL, "--load", "megatron"))[0]["message"]
    assert sorted(map(str, Path().iterdir())) == ["hf", "megatron"]


def test_a_saved_argument_that_is_no_number_is_named(model):
    export("hf", "megatron", "megatron")
    Path("megatron/config.json").unlink(missing_ok=True)
    args = argparse.Namespace(num_layers=(4,))
    torch.save({**torch.load(rank_file(0)), "args": args}, rank_file(0))
    assert "impossible num_layers" in export("megatron", "hf", "back", expect=2).output
    (error,) = errors(plan(*LOCAL, "--load", "megatron"))
    assert "impossible num_layers" in error["message"]


def test_a_key_that_is_too_deep_to_print_is_passed_over(model):
    export("hf", "megatron", "megatron")
    with zipfile.ZipFile(rank_file(0)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    deep = pickle.NONE + pickle.TUPLE1 * 5000 + pickle.NONE + pickle.SETITEM
    with zipfile.ZipFile(rank_file(0), "w") as archive:
        for name, content in members.items():
            is_pickle = name.endswith(".pkl")  # Its last two opcodes come after the model.
            archive.writestr(name, content[:-2] + deep + content[-2:] if is_pickle else content)
    export("megatron", "hf", "back")
    assert_identical("back", "hf")


def test_what_cannot_be_exported_is_refused_and_leaves_nothing(model):
    assert "3 does not divide" in export("hf", "megatron", "out", 3, expect=2).output
    assert "is not an empty folder" in export("hf", "hf", "hf", expect=2).output
    assert "holds no model" in export(".", "hf", "out", expect=2).output
    export("hf", "megatron", "megatron", 2)
    os.truncate(rank_file(1), 9999)
    assert "may be half written" in export("megatron", "hf", "out", expect=2).output
    shutil.rmtree(rank_file(1).parent)
    assert "the model needs [384, 32]" in export("megatron", "hf", "out", expect=2).output
    assert sorted(map(str, Path().iterdir())) == ["hf", "megatron"]


def test_a_large_model_is_written_in_shards(model, monkeypatch):
    monkeypatch.setattr(hugging_face, "SHARD_BYTES", 100_000)
    export_weights(Export(Path("hf"), "hf", Path("sharded")))
    assert len(list(Path("sharded").glob("model-*.safetensors"))) > 2
    again = AutoModelForCausalLM.from_pretrained("sharded")
    assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_checkpoint_of_ours_goes_through_megatron_into_a_new_run():
    shutil.copytree(ROOT / "tests/stored/v1/run", "run")
    export("run", "megatron", "megatron", 2)
    toolkit(
        *LOCAL, "--load", "megatron", "--nproc", 1, "--max-steps", 1, "--lr", 0, "--save", "new"
    )
    final = load_file("new/final/model.safetensors")
    stored = {
        "model": {key.removeprefix("model."): torch.empty_like(t) for key, t in final.items()}
    }
    torch.distributed.checkpoint.load(
        stored, checkpoint_id="run/checkpoints/step-000002", no_dist=True
    )
    assert_close({f"model.{key}": t for key, t in stored["model"].items()}, final, atol=0, rtol=0)
    theirs, ours = (
        AutoTokenizer.from_pretrained(f) for f in ("run/prepared/tokenizer", "new/final")
    )
    assert ours.get_vocab() == theirs.get_vocab()
