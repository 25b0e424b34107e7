"""The recipe end to end, on real workers."""

import os
import shlex
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import (
    TINY,
    errors,
    events,
    plan,
    processes_of,
    series,
    thorough,
    toolkit,
    wait_until,
)

pytestmark = pytest.mark.slow

# Three layers split unevenly over two stages, a clip that bites, and a held-out set whose last
# batch is short.
FP32 = [*TINY, *shlex.split("--precision fp32 --num-layers 3 --max-steps 6 --clip-grad 0.5")]
FP32 += shlex.split("--split 998,2,0 --eval-steps 3 --save-steps 3")
LAYOUTS = {
    "TP2": "--nproc 2 --tensor-model-parallel-size 2",
    "FSDP2 x 2": "--nproc 2 --tensor-model-parallel-size 1",
    "PP2": "--nproc 2 --pipeline-model-parallel-size 2",
    "TP2 x FSDP2": "--nproc 4 --tensor-model-parallel-size 2 --reshard-each-pass",
    "PP3": "--nproc 3 --pipeline-model-parallel-size 3",
    "TP2 x PP2, recomputed, no sequence parallel": (
        "--nproc 4 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 "
        "--activation-checkpointing --no-sequence-parallel"
    ),
}
RESUMED_AS = {
    "TP2": [LAYOUTS["FSDP2 x 2"]],
    "FSDP2 x 2": ["--nproc 1", "--nproc 4 --tensor-model-parallel-size 1"],
}


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-process")
    toolkit(*FP32, "--nproc", 1, "--output-dir", folder)
    return folder


def assert_same_run(folder, reference, after=0):
    for field, kind in (("loss", "metrics"), ("grad_norm", "metrics"), ("loss", "eval")):
        expected = {s: x for s, x in series(reference, field, kind).items() if s >= after}
        assert series(folder, field, kind) == pytest.approx(expected, abs=1e-4), (field, kind)
    assert set(series(folder, "tokens").values()) == {8 * 32}
    weights = (load_file(Path(run, "final/model.safetensors")) for run in (folder, reference))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)


@pytest.mark.parametrize("layout", [*[*LAYOUTS][:3], *thorough(*[*LAYOUTS][3:])])
def test_every_layout_trains_and_resumes_as_one_process_does(one_process, layout):
    toolkit(*FP32, *LAYOUTS[layout].split(), "--output-dir", "run")
    assert min(series(one_process, "grad_norm").values()) > 0.5, "the test must clip"
    assert_same_run("run", one_process)
    for number, other in enumerate(RESUMED_AS.get(layout, ())):
        resume = ["--resume-from-checkpoint", "run/checkpoints/step-000003"]
        toolkit(*FP32, *resume, *other.split(), "--output-dir", f"resumed-{number}")
        assert_same_run(f"resumed-{number}", one_process, after=4)


@pytest.mark.parametrize("layout", ["TP2", *thorough("FSDP2 x 2", "PP2")])
def test_compiled_layers_train_as_eager_ones_do(one_process, layout):
    said = toolkit(*FP32, *LAYOUTS[layout].split(), "--torch-compile", "--output-dir", "run").output
    assert "Checked and in use: the fused loss; compiled layers." in said
    assert_same_run("run", one_process)
    if layout == "FSDP2 x 2":
        resume = ["--resume-from-checkpoint", "run/checkpoints/step-000003", "--torch-compile"]
        said = toolkit(*FP32, *LAYOUTS[layout].split(), *resume, "--output-dir", "again").output
        assert "Checked and in use: the fused loss; compiled layers." in said
        assert series("again", "loss")[6] == series("run", "loss")[6]


def test_a_checkpoint_resumes_under_another_layout(one_process):
    resume = ["--resume-from-checkpoint", one_process / "checkpoints/step-000003"]
    layout = "--nproc 4 --tensor-model-parallel-size 1 --pipeline-model-parallel-size 2"
    toolkit(*FP32, *resume, *layout.split(), "--output-dir", "run")
    assert_same_run("run", one_process, after=4)


def test_a_checkpoint_of_another_shape_is_refused_before_launch(one_process):
    planned = plan(*FP32, "--resume-from-checkpoint", one_process, "--hidden-size", 64)
    assert "The checkpoint has --hidden-size 32 (not 64)" in errors(planned)[0]["message"]


def test_final_generates_through_transformers_alone(one_process):
    model, loading = AutoModelForCausalLM.from_pretrained(
        one_process / "final", output_loading_info=True
    )
    assert not any(loading.values())
    tokenizer = AutoTokenizer.from_pretrained(one_process / "final")
    prompt = tokenizer("The for statement", return_tensors="pt")
    text = tokenizer.decode(model.generate(**prompt, min_new_tokens=5, max_new_tokens=5)[0])
    assert text.startswith("<bos>The for statement")
    assert len(text) > len("<bos>The for statement")


def test_after_ctrl_c_a_resume_is_the_unbroken_run_bit_for_bit(start, tmp_path):
    """In bf16 on TP2, stopped in a later epoch, with the token cache lost in between."""
    Path("text.txt").write_text(" ".join(f"item {n * n % 97}," for n in range(250)))
    run = [*TINY, "--data-path", "text.txt", "--max-steps", 30, "--learning-rate", 0.01]
    run += ["--precision", "bf16", "--micro-batch-size", 8]
    said = toolkit(*run, "--output-dir", "unbroken").stdout
    samples = int(said.partition(" samples to train on")[0].rpartition("\n")[2])
    losses = series("unbroken", "loss", "eval")
    assert losses[30] < losses[0] - 2

    driver = start(*run, "--output-dir", "broken", "--data-cache-path", "cache")
    wait_until(lambda: len(events("broken", "metrics")) * 8 > samples)
    os.killpg(driver.pid, signal.SIGINT)
    assert driver.wait() == 130
    assert processes_of("broken") == []
    assert events("broken", "checkpoint")[-1]["step"] == max(series("broken", "loss")) < 30

    Path("cache").rename("lost")
    resume = ["--resume-from-checkpoint", "latest", "--data-cache-path", "cache"]
    said = toolkit(*run, "--output-dir", "broken", *resume).output
    assert "differ" not in said
    assert f"{losses[0]:.4f} -> {losses[30]:.4f}" in said  # The summary is of the whole run.
    for field in ("loss", "grad_norm", "lr"):
        assert series("broken", field) == series("unbroken", field)
    final = [Path(name, "final/model.safetensors").read_bytes() for name in ("broken", "unbroken")]
    assert final[0] == final[1]
