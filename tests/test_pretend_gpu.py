"""The recipes at full width, down the GPU's branches, on a device that is not the CPU."""

import json

import pytest

from toolkit.plugins.registry import Registry
from toolkit_bit.planning import memory as bit_memory
from toolkit_megatron.planning import memory as megatron_memory

pytestmark = pytest.mark.slow

LONG = {"seq_length": 131_072, "context_parallel_size": 2, "activation_checkpointing": True}
ODD_VOCABULARY = {"vocab_size": 151_669, "tensor_model_parallel_size": 2}
PLANTED = """
import json, torch
from benchmarks.trace.step import trace
from toolkit_megatron.engines.torch import model

model.rotary_tables = lambda _, __, at, dtype: (torch.ones(len(at), 1, 128, dtype=dtype),) * 2
try:
    print(json.dumps(trace("gemma2", count=False, num_layers=1, torch_compile=False)))
except RuntimeError as error:
    print(json.dumps(str(error)))
"""


@pytest.fixture
def traced(with_triton):
    def traced(job, **changes):
        found = with_triton("-m", "benchmarks.trace.step", job, json.dumps(changes))
        assert not any(found["trials"].values()), found["trials"]
        return found

    return traced


def estimate(memory, name, **changes):
    recipe = Registry.discover().find(name)
    values = {**recipe.values, "data_path": ["zeros"], "torch_compile": True}
    values |= {"reshard_each_pass": False, **changes}
    return sum(memory.peak_parts(recipe.settings(**values)).values())


def test_gemma2_has_only_its_layers_collectives_in_a_micro_batch_and_never_waits(traced):
    found = traced("gemma2", num_layers=4)
    assert {"flex attention", "the fused loss", "compiled layers"} <= found["trials"].keys()
    # Two gathers and two scatters in each layer, each way. The embedding and the loss have five.
    assert found["micro_batch"]["collectives"] == 4 * 8 + 5
    assert "waits" not in found["micro_batch"]
    expected = estimate(megatron_memory, "gemma2-9b", num_layers=4)
    assert expected == pytest.approx(found["peak_bytes"], rel=0.1)


@pytest.mark.parametrize(
    ("recipe", "changes", "attention"),
    [
        ("llama3-8b", {}, "flash attention"),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in (
                ("llama3-8b", LONG, "flex attention"),
                ("qwen3-8b", {"optimizer": "muon", "reset_attention_mask": True}, "flex attention"),
                ("qwen3-8b", {**LONG, **ODD_VOCABULARY}, "flex attention"),
            )
        ),
    ],
)
def test_llama_and_qwen3_never_wait_and_peak_as_estimated(traced, recipe, changes, attention):
    changes = {"num_layers": 4, "reshard_each_pass": True, **changes}
    found = traced(recipe.removesuffix("-8b"), **changes)
    assert [name for name in found["trials"] if "attention" in name] == [attention]
    assert "waits" not in found["micro_batch"]
    assert estimate(megatron_memory, recipe, **changes) == pytest.approx(
        found["peak_bytes"], rel=0.1
    )


def test_the_bit_transformer_communicates_and_waits_once_a_step(traced):
    found = traced("bit", num_layers=6)
    assert len(found["trials"]) == 3
    assert not {"collectives", "waits"} & found["micro_batch"].keys()
    expected = estimate(bit_memory, "bit-transformer", num_layers=6)
    assert expected == pytest.approx(found["peak_bytes"], rel=0.1)


def test_the_fine_tune_takes_fla_and_sums_its_adapter_in_one_all_reduce(traced):
    found = traced("qwen", num_layers=4)
    tuned = {"flash-linear-attention", "variable-length attention", "the fast path"}
    assert tuned <= found["trials"].keys()
    assert not {"collectives", "waits"} & found["micro_batch"].keys()
    assert found["rest_of_step"]["collectives"] == 2, "and one for the gradients' norm"


def test_shared_prefixes_stay_on_the_device_and_a_branch_never_waits(traced):
    found = traced("qwen", num_layers=4, torch_compile=False, shared_prefixes=True)
    assert "shared prefixes" in found["trials"]
    assert not {"collectives", "waits"} & found["micro_batch"].keys()


@pytest.mark.thorough
def test_a_pair_costs_fewer_products_with_its_prompt_shared(traced):
    changes = {"num_layers": 4, "torch_compile": False, "dpo": True}
    shared, apart = (traced("qwen", shared_prefixes=on, **changes) for on in (True, False))
    assert shared["micro_batch"]["flops"] < 0.75 * apart["micro_batch"]["flops"]


@pytest.mark.thorough
def test_the_fine_tune_s_fallbacks_stay_on_the_device_too(traced):
    changes = {"fla": False, "torch_compile": False, "gradient_checkpointing": True}
    found = traced("qwen", count=False, num_layers=4, micro_batch_size=2, max_length=300, **changes)
    assert "flash-linear-attention" not in found["trials"]


def test_a_planted_cpu_tensor_is_caught(with_triton):
    assert "two devices, gpu:0 and cpu" in with_triton("-c", PLANTED)
