"""`toolkit export` and `--load`, with torch's own reader and writer as the reference."""

import argparse
import enum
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

from tests.megatron.reference import reference_model
from tests.support import LOCAL, ROOT, errors, plan, toolkit
from toolkit import Export
from toolkit_megatron.saved.export import export_weights
from toolkit_megatron.weights import hugging_face

pytestmark = pytest.mark.slow


def export(source, kind, output, tensor=1, pipeline=1, expect=0):
    sizes = ["--tensor-model-parallel-size", tensor, "--pipeline-model-parallel-size", pipeline]
    return toolkit("export", source, "--format", kind, "--output", output, *sizes, expect=expect)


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


def test_megatron_s_own_arithmetic_on_the_shards_gives_the_model_s_logits(model):
    """Each rank computes its heads and its part of the MLP, and the ranks' results are summed."""
    export("hf", "megatron", "megatron", 2, 2)
    ids, config = torch.arange(0, 360, 30), model.config
    angles = torch.arange(len(ids))[:, None] * 10000 ** -(torch.arange(0, 16, 2) / 16)
    distance = torch.arange(len(ids))[:, None] - torch.arange(len(ids))

    def rotate(x):
        low, high = x.chunk(2, dim=-1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    def norm(x, weight):
        return F.rms_norm(x, (32,), 1 + weight, config.rms_norm_eps)

    def attention(x, weights, window):
        heads = []
        for *queries, key, value in (x @ weights["self_attention.linear_qkv"].T).T.view(
            2, 4, 16, -1
        ):
            for query in queries:
                scores = 2 * torch.tanh(rotate(query.T) @ rotate(key.T).T / 3 / 2)
                scores[(distance < 0) | (distance >= window)] = -torch.inf
                heads.append(scores.softmax(dim=-1) @ value.T)
        return torch.cat(heads, dim=-1) @ weights["self_attention.linear_proj"].T

    def mlp(x, weights):
        gate, up = (x @ weights["mlp.linear_fc1"].T).chunk(2, dim=-1)
        return (F.gelu(gate, approximate="tanh") * up) @ weights["mlp.linear_fc2"].T

    first, last = stages = [
        [torch.load(rank_file(r, stage), weights_only=True, mmap=True)["model"] for r in range(2)]
        for stage in range(2)
    ]
    x = torch.cat([rank["embedding.word_embeddings.weight"] for rank in first])[ids] * 32**0.5
    for stage in stages:
        for layer, window in enumerate([7, 99]):
            prefix = f"decoder.layers.{layer}."
            ranks = [{k.removeprefix(prefix)[:-7]: v for k, v in rank.items()} for rank in stage]
            h = norm(x, ranks[0]["input_layernorm"])
            x = x + norm(sum(attention(h, w, window) for w in ranks), ranks[1]["post_attn_norm"])
            h = norm(x, ranks[0]["pre_mlp_layernorm"])
            x = x + norm(sum(mlp(h, w) for w in ranks), ranks[1]["post_mlp_layernorm"])
    x = norm(x, last[0]["decoder.final_layernorm.weight"])
    logits = torch.cat([x @ rank["output_layer.weight"].T for rank in last], dim=-1)
    assert_close(3 * torch.tanh(logits / 3), model(ids[None]).logits[0], atol=1e-5, rtol=0)
    assert zipfile.ZipFile(rank_file(0, 0)).testzip() is None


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
