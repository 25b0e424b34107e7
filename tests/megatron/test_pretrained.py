import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.megatron.reference import reference_model
from tests.support import LOCAL, codes, errors, plan, series, toolkit
from toolkit.data import Text, Tokenizer


@pytest.fixture
def model():
    made = reference_model()
    made.save_pretrained("model")
    return made


@pytest.mark.slow
def test_load_gives_the_model_its_shape_and_a_conflicting_flag_is_refused(model):
    assert plan(*LOCAL, "--load", "model")["parameters"]["total"] == model.num_parameters()
    (error,) = errors(plan(*LOCAL, "--load", "model", "--num-layers", 2))
    assert "--load model has --num-layers 3 (not 2)" in error["message"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llama"}, "which a llama model would drop"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ({"intermediate_size": 64}, "has shape [48, 32]; the model needs [64, 32]"),
    ],
)
def test_a_model_that_is_not_ours_is_refused(model, change, message):
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert message in errors(plan(*LOCAL, "--load", "model"))[0]["message"]


@pytest.mark.slow
def test_a_missing_tensor_or_a_truncated_file_is_refused(model):
    path = Path("model/model.safetensors")
    save_file({k: v for k, v in load_file(path).items() if k != "model.norm.weight"}, "less")
    Path("less").replace(path)
    assert "norm.weight is missing" in errors(plan(*LOCAL, "--load", "model"))[0]["message"]
    path.write_bytes(path.read_bytes()[:-100])
    assert "is damaged" in errors(plan(*LOCAL, "--load", "model"))[0]["message"]


def test_a_model_that_cannot_be_reached_has_no_parameter_count():
    planned = plan(*LOCAL, "--load", "nobody/nothing")
    assert (codes(planned), planned["parameters"]["total"]) == ({"load"}, None)


@pytest.mark.slow
@pytest.mark.thorough
def test_from_a_hub_model_on_four_workers_a_step_is_transformers_own(tmp_path, monkeypatch):
    """Sharded files, TP2 × FSDP2, and a corpus that is exactly one global batch."""
    repository = tmp_path / "hub" / "models--acme--tiny"
    snapshot = repository / "snapshots" / ("0" * 40)
    theirs = reference_model()
    theirs.save_pretrained(snapshot, max_shard_size="40KB")
    Tokenizer.train([Text.find("builtin:python-reference")], 384).save(snapshot)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    monkeypatch.setenv("HF_HUB_CACHE", str(repository.parent))

    text = " ".join(f"value {number}" for number in range(200))
    ids = AutoTokenizer.from_pretrained(snapshot)(text).input_ids
    Path("text.txt").write_text(text)
    rows = torch.tensor([*ids, 1]).unfold(0, 65, 64)[:4]
    share = 260 / (len(ids) + 1)  # Of the tokens, enough for four samples and not five.
    flags = f"--split {share},0,{1 - share} --seq-length 64 --global-batch-size 4 --max-steps 1"
    flags += " --precision fp32 --nproc 4 --lr 0 --load acme/tiny --data-path text.txt"
    toolkit(*LOCAL, *flags.split(), "--output-dir", "run")

    loss = cross_entropy(theirs(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in theirs.parameters()])
    assert series("run", "loss")[1] == pytest.approx(loss.item(), abs=1e-5)
    assert series("run", "grad_norm")[1] == pytest.approx(norm.item(), abs=1e-5)

    shutil.rmtree(repository)
    final = AutoModelForCausalLM.from_pretrained("run/final", attn_implementation="eager")
    assert torch.equal(final(rows).logits, theirs(rows).logits)
    assert AutoTokenizer.from_pretrained("run/final")(text).input_ids == ids
