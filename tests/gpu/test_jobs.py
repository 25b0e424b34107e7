"""The real jobs on one device: at full size with `--gpu`, and otherwise small, on the CPU."""

import json
import math
import shlex
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks.speed.inputs import qwen3_5
from tests.sft import tiny
from tests.support import events, series, toolkit
from toolkit.planning.capacity import MARGIN
from toolkit.testing import check_recipe

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

PRETRAINING = "--data-path builtin:python-reference --nproc 1"
GEMMA2 = f"{PRETRAINING} --train-tokenizer --num-layers 2 --split 95,5,0 --eval-iters 1"
SMALL_GEMMA2 = (
    f"{GEMMA2} --hidden-size 32 --ffn-hidden-size 64 --kv-channels 16 --num-attention-heads 4 "
    "--num-query-groups 2 --vocab-size 384 --seq-length 300 --interleave-sliding-window 100"
)
BIT = f"{PRETRAINING} --eval-bytes 1024"
SMALL_BIT = f"{BIT} --num-layers 2 --d-model 32 --num-heads 2 --dim-feedforward 64 --seq-length 99"
FINE_TUNE = "--train-file rows.jsonl --gpu-count 0 --max-dev-rows 1 --optim paged_adamw_8bit"


@pytest.fixture(scope="module")
def on_gpu(request):
    return request.config.getoption("--gpu")


@pytest.fixture(scope="module")
def device(on_gpu):
    """The flags of every job."""
    name = "cuda" if on_gpu else "cpu"
    return shlex.split(f"--device {name} --precision auto --learning-rate 1e-4 --logging-steps 1")


@pytest.fixture(scope="module")
def small_qwen(tmp_path_factory):
    return tiny.save_model("qwen3_5", tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module")
def qwen(on_gpu, small_qwen, tmp_path_factory):
    """Qwen3.5-2B with random weights."""
    if not on_gpu:
        return small_qwen
    folder = tmp_path_factory.mktemp("qwen")
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(qwen3_5(24), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tiny.tokenizer("qwen3_5_nothink").save_pretrained(folder)
    del model
    torch.cuda.empty_cache()
    return folder


@pytest.fixture(autouse=True)
def _rows(on_gpu):
    """On a GPU, longer than the launcher's limits, so that each sequence has 4,096 tokens."""
    times = 1000 if on_gpu else 5
    rows = [
        {"prompt": f"disk {n} is full. " * times, "completion": "Free some space. " * times}
        for n in range(24)
    ]
    tiny.write_rows("rows.jsonl", rows)


@pytest.fixture
def train(on_gpu, device, fresh_workers):
    """The workers are fresh: a fork's peak memory leaves out library pages that it never reads."""

    def train(recipe, flags, micro_batch, tuned):
        """Trains three steps of two passes, and holds the plan's estimate against the real peak."""
        flags = [*shlex.split(flags), *device, "--max-steps", 3, "--output-dir", "run"]
        flags += ["--global-batch-size", 2 * micro_batch, "--micro-batch-size", micro_batch]
        compiles = ["--torch-compile"] if on_gpu and tuned else []
        planned = json.loads(
            toolkit("recipe", recipe, *flags, *compiles, "--json").stdout.split("\n")[0]
        )
        said = [event["message"] for event in events("run", "finding")]
        # On Hopper, fla's backward pass raises under Triton 3.4 to 3.7.0, and is rightly left out.
        assert not [line for line in said if "goes on without" in line and "Hopper" not in line]
        for name in tuned if on_gpu else ():
            assert name in said[-1]
        assert all(map(math.isfinite, series("run", "loss").values()))
        held_out = series("run", "loss", "eval")
        assert held_out[3] < held_out[0]

        last = events("run", "metrics")[-1]
        # A GPU's peak is torch's own count, which leaves out the context.
        estimate = planned["memory_per_device_bytes"] - planned["memory_parts"]["runtime"] * on_gpu
        peak, speed = last["peak_memory_bytes"], last["tokens_per_second"]
        print(
            f"peak {peak / 2**30:.2f} GiB, estimate {estimate / 2**30:.2f}; {speed:,.0f} tokens/s"
        )
        print(*said, sep="\n")
        if on_gpu or not torch.version.cuda:  # Else CUDA's unused libraries are most of the peak.
            assert estimate == pytest.approx(peak, rel=MARGIN)
        return planned

    return train


def test_every_kernel_agrees_with_its_reference():
    said = toolkit("doctor", "--test", expect=None).stdout
    print(said)
    failed = [line for line in said.splitlines() if "FAILED" in line and "Hopper" not in line]
    assert not failed
    assert ["the", "fused", "loss", "ok"] in [line.split() for line in said.splitlines()]


def test_the_fine_tune_with_paged_8_bit_adamw(train, qwen, on_gpu):
    tuned = ["the fast path", "the fused loss", "after DeltaNet", "after attention"]
    planned = train("qwen-lora-sft", f"{FINE_TUNE} --model-name {qwen}", 1, tuned)
    if on_gpu:
        assert planned["parameters"]["trainable"] == 16_819_200
        assert min(series("run", "tokens").values()) > 2 * 4000


def test_qlora(train, qwen):
    train(
        "qwen-lora-sft",
        f"{FINE_TUNE} --model-name {qwen} --load-in-4bit",
        1,
        ["the fast path", "after attention"],
    )


def test_the_680m_bit_transformer(train, on_gpu):
    tuned = ["compiled attention", "compiled feed-forward", "compiled stream arithmetic"]
    planned = train("bit-transformer", BIT if on_gpu else SMALL_BIT, 4, tuned)
    assert (planned["parameters"]["total"] == 679_630_848) == on_gpu


def test_gemma2_s_widths_at_8192_tokens(train, on_gpu):
    """With one tensor-parallel rank's share of the vocabulary, so that it fits in 24 GB."""
    flags = f"{GEMMA2} --vocab-size 32000" if on_gpu else SMALL_GEMMA2
    train("gemma2-9b", flags, 1, ["flex attention", "the fused loss", "compiled layers"])


@pytest.mark.parametrize(
    ("recipe", "more", "attention"),
    [
        ("llama3-8b", "", "flash attention"),
        ("qwen3-8b", "--reset-attention-mask --optimizer muon", "flex attention"),
    ],
)
def test_llama3_s_and_qwen3_s_widths(train, on_gpu, recipe, more, attention):
    flags = f"{GEMMA2} --vocab-size 32000" if on_gpu else SMALL_GEMMA2.rpartition(" --inter")[0]
    train(recipe, f"{flags} {more}", 1, [attention, "the fused loss", "compiled layers"])


@pytest.mark.parametrize("recipe", ["gemma2-9b", "bit-transformer", "qwen-lora-sft"])
def test_a_deterministic_run_stops_and_resumes_bit_for_bit(recipe, device, small_qwen):
    flags = {
        "gemma2-9b": SMALL_GEMMA2,
        "bit-transformer": f"{SMALL_BIT} --dropout 0.1",
        "qwen-lora-sft": f"{FINE_TUNE} --model-name {small_qwen} --max-length 256 --fsdp",
    }[recipe]
    more = ["--global-batch-size", 2, "--micro-batch-size", 1]
    more += ["--precision", "fp16"] * (recipe == "bit-transformer")
    more += ["--torch-compile"] * (recipe == "gemma2-9b" and "cuda" in device)
    found = check_recipe(recipe, *shlex.split(flags), *device, *more, "--deterministic", folder=".")
    assert [event["step"] for event in found if event["event"] == "metrics"] == [1, 2, 3, 4]
    assert Path("resumed/final").is_dir()
