"""The MindSpeed engine's command and checks, and its watcher under real msrun."""

import json
import os
import shlex
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.megatron.reference import reference_model
from tests.megatron.test_plan import LAUNCHER
from tests.support import LOCAL, codes, errors, events, plan, series, toolkit, wait_until
from toolkit.data import Text, Tokenizer
from toolkit.data.indexed import write_tokens
from toolkit_megatron.engines.msrun import free_port

pytestmark = pytest.mark.slow

FULL = ["recipe", "gemma2-9b", "--mindspeed-dir", "checkout", "--data-path", "corpus"]
SMALL = [*LOCAL, "--engine", "mindspeed", "--mindspeed-dir", "checkout", "--load", "model"]
SMALL += ["--seq-length", 32, "--global-batch-size", 8, "--output-dir", "run"]
LATEST = ["--resume-from-checkpoint", "latest"]
EXAMPLE = Path("checkout/examples/mindspore/gemma2/pretrain_gemma2_9b_ms.sh")
CHIP = """\
| {0}     910B3               | {1:13} | 97.6        52                0    / 0             |
| 0                         | 0000:C{0}:00.0  | 0           0    / 0          3525 / 65536         |
+===========================+===============+====================================================+
"""


def install_npu_smi(healths):
    table = "".join(CHIP.format(number, health) for number, health in enumerate(healths))
    Path("bin/npu-smi").write_text(f"#!/bin/sh\ncat <<'END'\n{table}END\n")
    Path("bin/npu-smi").chmod(0o755)


@pytest.fixture(autouse=True)
def _ascend_machine(tmp_path, monkeypatch):
    for folder in (EXAMPLE.parent, "checkout/mindspeed_llm", "bin"):
        Path(folder).mkdir(parents=True)
    EXAMPLE.touch()
    shutil.copy(Path(__file__).with_name("pretend_mindspeed.py"), "checkout/pretrain_gpt.py")
    install_npu_smi(["OK"] * 8)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    with write_tokens(Path("corpus_text_document"), 256_000) as writer:
        writer.add([2, 5000, 1] * 3000, ends_document=True)
    yield
    for process in its_processes():
        process.kill()


@pytest.fixture
def small():
    reference_model().save_pretrained("model")
    return [*SMALL, "--master-port", free_port()]


def its_processes():
    mark = str(Path("run").resolve())
    found = psutil.process_iter(["environ"])
    return [p for p in found if mark in (p.info["environ"] or {}).get("TOOLKIT_MINDSPEED_RUN", "")]


def flags_of(words):
    flags = {}
    for word in words:
        if word.startswith("--"):
            flag, _, value = word.partition("=")
            values = flags[flag] = [value] if value else []
        else:
            values.append(
                float(word) if word.replace(".", "").replace("e-", "").isdigit() else word
            )
    return flags


def saved():
    return sorted(int(path.name[5:]) for path in Path("run/checkpoints").glob("step-*"))


def test_the_command_is_the_launcher_s_but_for_the_listed_departures(tmp_path):
    Path("bin/npu-smi").unlink()
    Tokenizer.train([Text.find("builtin:python-reference")], 300).save(Path("tokenizer"))
    paths = ["--tokenizer-name-or-path", "tokenizer", "--save", "run", "--load", "./weights"]
    flags = ["--engine", "mindspeed", "--master-port", 6000, "--dry-run", "--json"]
    planned = json.loads(toolkit(*FULL, *paths, *flags, "--", "--mine", "a b", expect=2).stdout)
    msrun, *argv = planned["launch"]["argv"]
    assert Path(msrun).name == "msrun"
    assert argv.pop(argv.index("--bind_core=True") + 1) == "pretrain_gpt.py"
    assert flags_of(argv) == flags_of(LAUNCHER) | {
        "--master_port": [6000],
        "--data-path": [f"{tmp_path}/corpus_text_document"],
        "--tokenizer-name-or-path": [f"{tmp_path}/tokenizer"],
        "--load": ["./weights"],
        "--save": [f"{tmp_path}/run/mindspeed"],
        "--log_dir": [f"{tmp_path}/run/logs/msrun-0"],
        "--join": ["True"],
        "--padded-vocab-size": [256000],
        "--exit-signal-handler": [],
        "--data-cache-path": [f"{tmp_path}/run/mindspeed/data-index"],
        "--num-workers": [0],
        "--mine": ["a b"],
    }
    assert planned["launch"]["env"]["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"
    assert any("needs 8 Ascend NPUs" in finding["message"] for finding in errors(planned))


def test_npus_and_a_checkout_choose_the_engine_and_a_newer_one_names_its_format():
    EXAMPLE.write_text("--bf16 --ckpt-format torch")
    planned = plan(*FULL, "--nnodes", 2, "--node-rank", 1, "--master-addr", "node0")
    assert (planned["engine"], planned["settings"]["device"]) == ("mindspeed", "npu")
    expected = "--master_addr node0 --node_rank 1 --worker_num 16 --local_worker_num 8"
    assert shlex.join(planned["launch"]["argv"][1:9]) == expected
    assert flags_of(planned["launch"]["argv"][1:])["--ckpt-format"] == ["torch"]
    assert plan(*FULL[:2], *FULL[4:])["engine"] == "torch"


def test_it_gets_a_count_of_warm_up_steps_and_refuses_what_needs_our_loop():
    flags = ["--warmup-steps", 2000, "--early-stopping-patience", 1, "--load-best-model-at-end"]
    planned = plan(*FULL, *flags)
    given = flags_of(planned["launch"]["argv"][1:])
    assert (given["--lr-warmup-iters"], given.get("--lr-warmup-fraction")) == ([2000], None)
    said = " ".join(finding["message"] for finding in errors(planned))
    for flag in ("--early-stopping-patience", "--load-best-model-at-end"):
        assert f"{flag} needs the toolkit's training loop" in said
    assert "needs a warm-up that ends before the run does" in said


def test_every_problem_of_the_machine_and_the_command_is_reported_at_once():
    install_npu_smi(["OK", "Alarm"])
    EXAMPLE.unlink()
    Path("empty").mkdir()
    flags = ["--load", "empty", "--pipeline-model-parallel-size", 4, "--precision", "fp32"]
    env = {"ASCEND_HOME_PATH": "", "CKPT_SAVE_DIR": "your model save ckpt path"}
    planned = plan(*FULL, "--engine", "mindspeed", *flags, env=env)
    assert codes(planned) >= {"devices", "checkout", "cann", "load", "placeholder", "mindspeed"}
    said = " ".join(finding["message"] for finding in errors(planned))
    for problem in ("NPU 1 is in the state Alarm", "holds no checkpoint", "needs bf16"):
        assert problem in said
    assert "cannot share 42 layers among 4 stages" in said
    assert "needs a tokenizer" in said


def test_ctrl_c_saves_and_the_resume_loads_the_optimizer_and_completes(small, start, plugin):
    plugin("seen", "@hookimpl\ndef on_checkpoint(checkpoint):\n    print('seen', checkpoint.step)")
    driver = start(*small, "--max-steps", 9999, "--save-steps", 3)
    wait_until(lambda: events("run", "checkpoint"))
    os.killpg(driver.pid, signal.SIGINT)
    assert driver.wait() == 130
    last = max(series("run", "loss"))
    assert saved() == sorted({*range(3, last, 3), last})
    assert f"seen {last}" in driver.stdout.read()
    assert not its_processes()

    toolkit(*small, *LATEST, "--max-steps", last + 2, env={"PRETEND_LAUNCH": "1"})
    assert not [*Path("run").rglob("*.partial"), *Path("run").glob("mindspeed")]
    assert [event["step"] for event in events("run", "metrics")] == list(range(1, last + 3))
    first = events("run", "metrics")[0]
    fields = ("loss", "lr", "grad_norm", "tokens_per_second")
    assert [first[name] for name in fields] == [100, 6.25e-8, 1.234, 8 * 32 / 0.25]
    assert series("run", "loss", "eval") == {last + 2: 2.5}
    assert [event["status"] for event in events("run", "finish")] == ["stopped", "completed"]
    before, after = (load_file(f"{f}/model.safetensors") for f in ("model", "run/final"))
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    ids = AutoTokenizer.from_pretrained("run/final")("The", return_tensors="pt").input_ids
    assert AutoModelForCausalLM.from_pretrained("run/final")(ids).logits.isfinite().all()


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_another_family_stops_resumes_and_ends_with_its_weights_unpadded(family):
    model = reference_model(family, vocab_size=383, use_sliding_window=False)
    model.save_pretrained("model")
    flags = ["recipe", "pretrain", *SMALL[2:], "--master-port", free_port(), "--max-steps", 2]
    flags += ["--tensor-model-parallel-size", 2]
    toolkit(*flags, "--stop-at-step", 1)
    toolkit(*flags, *LATEST, env={"PRETEND_LAUNCH": "1"})
    assert saved() == [1, 2]
    final = AutoModelForCausalLM.from_pretrained("run/final", attn_implementation="eager")
    ids = torch.arange(32)[None]
    torch.testing.assert_close(final(ids).logits, model(ids).logits, atol=0, rtol=0)


def test_a_failure_gives_its_own_error_at_once_and_a_half_written_save_is_not_taken(small):
    env = {"PRETEND": "die-while-saving", "HF_TOKEN": "hf_secret_value"}
    said = toolkit(*small, "--save-steps", 2, expect=1, env=env).output
    died = Path("run/logs/msrun-0/worker_1.log").stat().st_mtime
    assert time.time() - died < 15
    assert "Rank 1: OSError: No space left on device; my token is <redacted>" in said
    assert saved() == [2]
    assert Path("run/mindspeed/iter_0000004").exists()
    assert not its_processes()
    assert not errors(plan(*small, "--save-steps", 2, *LATEST))


def test_a_killed_driver_s_job_saves_and_ends(small, start):
    driver = start(*small, "--max-steps", 9999, "--save-steps", 0)
    wait_until(lambda: events("run", "metrics"))
    driver.kill()
    wait_until(lambda: saved() and not its_processes())
    argv = plan(*small, "--max-steps", 9999, *LATEST)["launch"]["argv"]
    assert Path(argv[argv.index("--load") + 1]).name == f"step-{saved()[0]:06}"
    assert not {"--no-load-optim", "--no-load-rng"} & set(argv)


def test_two_nodes_agree_on_a_stop_at_a_step(small, start):
    flags = [*small, "--nnodes", 2, "--nproc", 1, "--stop-at-step", 3]
    drivers = [start(*flags, "--node-rank", rank) for rank in range(2)]
    assert [driver.wait() for driver in drivers] == [0, 0]
    assert all("at step 3 of 200 (stop_at_step)" in driver.stdout.read() for driver in drivers)
    assert (saved(), list(series("run", "loss"))) == ([3], [1, 2, 3])


def test_another_node_s_failure_ends_both_with_its_error(small, start, monkeypatch):
    monkeypatch.setenv("PRETEND", "die-while-saving")
    monkeypatch.setenv("HF_TOKEN", "none")
    flags = [*small, "--nnodes", 2, "--nproc", 1, "--save-steps", 1]
    drivers = [start(*flags, "--node-rank", rank) for rank in range(2)]
    assert drivers[0].wait(60) == 1
    assert "Rank 1: OSError: No space left" in drivers[0].stdout.read()
    for process in its_processes():  # On one machine, node 1 has a scheduler that holds msrun up.
        process.kill()
    assert drivers[1].wait(60) == 1
    assert "Rank 1: OSError: No space left" in drivers[1].stdout.read()


def test_a_save_that_fails_after_ctrl_c_is_a_failure(small, start, monkeypatch):
    monkeypatch.setenv("PRETEND", "die-while-saving")
    monkeypatch.setenv("HF_TOKEN", "none")
    driver = start(*small, "--save-steps", 30)
    wait_until(lambda: 31 in series("run", "loss"))
    driver.send_signal(signal.SIGINT)
    assert driver.wait() == 1
    assert "No space left" in driver.stdout.read()


def test_a_driver_killed_before_the_workers_start_leaves_nothing(small, start):
    driver = start(*small, "--max-steps", 9999)
    wait_until(its_processes)
    driver.kill()
    wait_until(lambda: not its_processes(), 30)


def test_a_folder_in_the_way_of_the_saves_is_not_emptied(small):
    Path("run/mindspeed").mkdir(parents=True)
    assert codes(plan(*small)) == {"save-folder"}
