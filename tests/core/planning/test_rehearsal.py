"""--rehearse, and the estimates against it: one counts tensors, and the others are formulas."""

import json
import shlex
from pathlib import Path

import pytest
import torch

from benchmarks.speed.inputs import qwen3_5
from tests.sft import tiny
from tests.support import LOCAL, codes, errors, toolkit
from toolkit.planning.fake_tensors import Ledger
from toolkit.training.torch import task
from toolkit.training.torch.kernels import attention, loss
from toolkit_megatron.planning import memory as megatron_memory
from toolkit_sft.planning import memory as sft_memory

# A forward pass whose shapes depend on values, and an update whose shapes do not agree.
FAULTY = """
    @hookimpl(wrapper=True)
    def build_task():
        task = yield
        task.model[1].register_forward_hook(lambda _, args, out: out[out[:, 0] > 0])
        task.update = lambda rate: task.model[0].weight.grad @ task.model[2].weight.grad
        return task
"""


def rehearsed(*args, expect=0):
    """Uncompiled, as a rehearsal is. tests/test_pretend_gpu.py has the compiled layers' peaks."""
    args += ("--no-torch-compile",) * ("bigram" not in args)
    return json.loads(toolkit(*args, "--rehearse", "--json", expect=expect).stdout)


def estimated_tensors(planned):
    return planned["memory_per_device_bytes"] - planned["memory_parts"]["runtime"]


def test_the_ledger_counts_a_storage_once_and_until_it_is_freed():
    with torch._subclasses.FakeTensorMode(), Ledger() as ledger:
        large = torch.empty(2**40)
        view = large[:1]
        (large + 1).sum()
        del large
        assert (ledger.live, ledger.peak) == (4 * 2**40, 8 * 2**40 + 4)
        del view
        assert ledger.live == 0


def test_the_estimates_have_the_engines_constants():
    assert megatron_memory.BLOCK == attention.BLOCK
    for name in ("CHUNK_LOGITS", "GPU_CHUNK_LOGITS", "WIDENED_LOGITS"):
        assert getattr(megatron_memory, name) == getattr(sft_memory, name) == getattr(loss, name)
    assert megatron_memory.UNSHARDED_GRADIENTS == task._UNSHARDED_GRADIENTS


@pytest.mark.slow
@pytest.mark.thorough
def test_gemma2_is_traced_at_full_width_on_each_stage_of_a_pipeline(tmp_path):
    layout = "--num-layers 2 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
    planned = rehearsed("recipe", "gemma2-9b", "--hardware", "8xH100", *shlex.split(layout))
    first, last = planned["rehearsal"]["ranks"]
    assert [(trace["rank"], trace["last_rank"]) for trace in (first, last)] == [(0, 3), (4, 7)]
    # A quarter each of the embedding and of one layer, which has 198,195,200 parameters.
    assert first["parts"]["weights"] == pytest.approx(256_000 * 3584 + 198_195_200, rel=1e-4)
    peak = max(first["peak_bytes"], last["peak_bytes"])
    assert estimated_tensors(planned) == pytest.approx(peak, rel=0.1)
    assert any("for a GPU's attention kernel" in note for note in planned["rehearsal"]["stood_in"])
    assert [*tmp_path.iterdir()] == []


@pytest.mark.slow
def test_the_bit_transformer_is_traced_with_no_data():
    job = ["recipe", "bit-transformer", "--num-layers", 2]
    planned = rehearsed(*job, "--hardware", "4xL4")
    (trace,) = planned["rehearsal"]["ranks"]
    assert trace["parts"]["weights"] == pytest.approx(planned["parameters"]["total"], rel=1e-3)
    assert estimated_tensors(planned) == pytest.approx(trace["peak_bytes"], rel=0.1)


@pytest.mark.slow
def test_a_fine_tune_is_traced_from_the_models_config_alone():
    config = qwen3_5(layers=4)
    config.num_hidden_layers, config.layer_types = 2, config.layer_types[2:]
    config.save_pretrained("model")
    tiny.tokenizer("qwen3_5_nothink").save_pretrained("model")
    Path("model/pytorch_model.bin").touch()
    job = ["recipe", "qwen-lora-sft", "--model-name", "model", "--optim", "adamw_torch"]
    planned = rehearsed(*job, "--hardware", "2xL4")
    (trace,) = planned["rehearsal"]["ranks"]
    assert trace["parts"]["gradients"] == 4 * planned["parameters"]["trainable"]
    assert estimated_tensors(planned) == pytest.approx(trace["peak_bytes"], rel=0.15)


@pytest.mark.slow
@pytest.mark.thorough
def test_what_needs_values_is_named_and_a_shape_error_after_it_is_still_found(plugin):
    plugin("bigram")
    plugin("faulty", FAULTY)
    planned = rehearsed("recipe", "bigram", "--nproc", 2, expect=2)
    assert planned["rehearsal"]["not_traced"][0].startswith("forward and backward (site/faulty.py")
    assert planned["rehearsal"]["ranks"][0]["peak_bytes"] is None
    assert "rehearsal" in codes(planned, "warning")
    (error,) = errors(planned)
    assert "Rank 0 failed in the update (site/faulty.py, line 7)" in error["message"]
    assert "[16, 8] X [16, 8]" in error["message"]


def test_a_layout_that_preflight_refuses_is_not_rehearsed():
    planned = rehearsed(*LOCAL, "--tensor-model-parallel-size", 3, expect=2)
    assert (planned["rehearsal"], "divisibility" in codes(planned)) == (None, True)
