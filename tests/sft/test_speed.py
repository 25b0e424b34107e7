"""What the plan says of the fast path and of compiling."""

import pytest
import transformers

from tests.sft import tiny
from toolkit import Machine, Run
from toolkit_sft.planning import derive, fast_path
from toolkit_sft.settings import SftSettings, load_recipe


def settings(**values):
    return SftSettings(**{**load_recipe().values, **values})


@pytest.mark.parametrize(
    ("kind", "values", "reason"),
    [
        ("llama", {}, None),
        ("qwen3", {}, None),
        ("mistral", {"sliding_window": 512}, None),
        ("gemma2", {"attn_implementation": "eager"}, None),
        ("gemma3_text", {"hidden_activation": "relu"}, "activation is not gelu_pytorch_tanh"),
        ("phi3", {"resid_pdrop": 0.1}, "dropout"),
        ("qwen3_moe", {}, "this is a qwen3_moe"),
        ("llama", {"attention_dropout": 0.1}, "dropout"),
        ("llama", {"attn_implementation": "eager"}, "this run has eager"),
    ],
)
def test_the_plan_says_why_a_model_is_off_the_fast_path(kind, values, reason):
    config = transformers.AutoConfig.for_model(kind, **{"attn_implementation": "sdpa", **values})
    findings = list(fast_path.slow_paths(settings(), fast_path.why_plain(config), False))
    assert [reason in finding.message for finding in findings] == [True] * bool(reason)


def test_a_gpu_run_is_told_what_to_install(monkeypatch):
    monkeypatch.setattr(fast_path, "find_spec", lambda module: None)
    (finding,) = fast_path.slow_paths(settings(), None, has_linear_attention=True)
    assert finding.fix == "pip install flash-linear-attention"
    assert not list(fast_path.slow_paths(settings(device="cpu"), None, has_linear_attention=True))


@pytest.mark.slow
def test_only_a_long_run_with_a_compiler_is_compiled(model_folder):
    tiny.write_rows("fast_path.jsonl")
    values = {"model_name": str(model_folder("llama")), "train_file": "fast_path.jsonl"}
    values |= {"device": "cpu", "num_train_epochs": None}

    def compiling(steps, **needs):
        run = Run("qwen-lora-sft", settings(**values, max_steps=steps))
        return derive.derive(run, Machine(2, 2**33, compiling_needs=needs)).get("torch_compile")

    assert compiling(100) is None
    assert compiling(10**8)[0] is True
    assert compiling(10**8, cpu="g++") == (False, "since it needs g++")
