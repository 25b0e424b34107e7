"""The recipe end to end, on real workers."""

import io
import math
import shlex
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch

from tests.bit import reference
from tests.bit.support import TINY
from tests.support import TOOLKIT, errors, events, plan, series, toolkit
from toolkit.data import Text
from toolkit_bit.data.bits import encode
from toolkit_bit.engine.generate import load_model

pytestmark = pytest.mark.slow

TEXT = "\n".join(p.text for p in Text.find("builtin:python-reference").pieces(print)).encode()
# The held-out bytes make 19 rows, the last of them short, so one worker has no row at all.
HELD_OUT = TEXT[-200:]
RUN = [*TINY, "--dropout", 0.1, "--max-steps", 300, "--learning-rate", 0.01, "--eval-bytes", 200]
RUN += shlex.split("--micro-batch-size 20 --global-batch-size 40")
RUN += shlex.split("--telemetry-steps 75 --gate stop --gate-burn-in 30 --save-steps 227")
TIMED = ("time", "step_seconds", "tokens_per_second", "peak_memory_bytes")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "text"
    path.write_bytes(TEXT)
    return path


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("unbroken")
    said = toolkit(*RUN, "--data-path", text, "--output-dir", folder).stdout
    return folder, said


def numbers(folder):
    logged = events(folder, "metrics") + events(folder, "eval")
    return {(e["event"], e["step"]): {k: e[k] for k in e if k not in TIMED} for e in logged}


def test_two_workers_beat_the_order_0_entropy_and_the_gate_stays_quiet(unbroken):
    folder, _ = unbroken
    shares = [count / len(TEXT) for count in Counter(TEXT).values()]
    held_out = series(folder, "bits_per_byte", "eval")
    assert held_out[300] < -sum(share * math.log2(share) for share in shares) < held_out[0]
    assert events(folder, "start")[0]["world_size"] == 2
    assert events(folder, "finding") == []
    assert [e["step"] for e in events(folder) if "symbiosis" in e] == [80, 150, 230, 300]


def test_bits_per_byte_is_the_code_length_of_the_held_out_bytes(unbroken):
    folder, _ = unbroken
    model, config = load_model(folder)
    lengths = []
    for at in range(0, len(HELD_OUT), 11):
        bits = torch.from_numpy(encode(np.frombuffer(HELD_OUT[at : at + 11], np.uint8))).long()
        logits = reference.logits(model.state_dict(), config, bits[None], training=False)[0]
        lengths.append(-logits.softmax(-1)[range(len(bits)), bits].log2().view(-1, 9))
    by_place, last = torch.cat(lengths).mean(dim=0), events(folder, "eval")[-1]
    assert last["bits_per_byte"] == pytest.approx(by_place.sum().item(), abs=1e-5)
    assert last["parity_bits_per_byte"] == pytest.approx(by_place[8].item(), abs=1e-5)


def test_the_command_that_the_run_suggests_prints_a_sample(unbroken):
    command = shlex.split(unbroken[1].partition("Try it")[2])
    command[:1] = TOOLKIT
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("The ")
    assert "256 bytes, parity errors" in done.stderr


def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(unbroken, text):
    """Its checkpoint has a reading that the gate has seen and that has not yet been logged."""
    folder, _ = unbroken
    run = [*RUN, "--data-path", text, "--output-dir", "run"]
    resume = ["--resume-from-checkpoint", folder / "checkpoints/step-000227"]
    assert "differ" not in toolkit(*run, *resume).output
    assert numbers("run") == {key: row for key, row in numbers(folder).items() if key[1] > 227}
    assert "symbiosis" in numbers("run")["metrics", 230]
    for name in ("final/model.safetensors", "checkpoints/step-000300/gate.json"):
        assert Path("run", name).read_bytes() == (folder / name).read_bytes()
    wider = plan(*run, "--resume-from-checkpoint", "latest", "--d-model", 64)
    assert "The checkpoint has --d-model 32 (not 64)" in errors(wider)[0]["message"]


def test_a_run_that_collapses_is_saved_and_stopped(unbroken):
    """The healthy run goes on in bf16, on data that is one short cycle."""
    Path("cycle").write_bytes(b"ab" * 5000)
    run = [*RUN, "--data-path", "cycle", "--output-dir", "run", "--precision", "bf16"]
    run += ["--max-steps", 600, "--telemetry-steps", 10, "--resume-from-checkpoint", unbroken[0]]
    said = toolkit(*run, "--resume-with-changes", expect=1).output
    (finish,) = events("run", "finish")
    assert (finish["status"], finish["reason"]) == ("stopped", "gate")
    assert f"tripped at step {finish['step']}: the samples have collapsed" in said
    assert events("run", "checkpoint")[-1]["step"] == finish["step"]
    assert not Path("run/final").exists()


def parquet(*rows):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": rows}), stream)
    return stream.getvalue()


def test_wikitext_and_a_corpus_train_together_and_the_token_is_sent_but_not_stored(hub):
    config, token = "wikitext-103-raw-v1", "hf_" + "s3cret" * 5
    files = {
        f"{config}/train-00000-of-00001.parquet": parquet(*[" A line . \n", ""] * 100),
        f"{config}/validation-00000-of-00001.parquet": parquet(" Held out . \n"),
    }
    splits = [{"split": s, "path": f"{config}/{s}-*"} for s in ("train", "validation")]
    hub.add("Salesforce/wikitext", files, [{"config_name": config, "data_files": splits}])
    Path("mine.bin").write_bytes(bytes(range(200)))
    run = [*TINY, "--nproc", 1, "--max-steps", 2, "--output-dir", "run", "--data-path"]
    run += [3, f"hf:Salesforce/wikitext:{config}", 1, "mine.bin"]
    said = toolkit(*run, env={"HF_TOKEN": token}).output
    assert "1.3 KiB to train on" in said
    assert f"{13 + 10} B held out" in said
    assert {sent for path, sent in hub.requests if "wikitext" in path} == {f"Bearer {token}"}
    stored = [path.read_bytes() for path in Path("run").rglob("*") if path.is_file()]
    assert not any(token.encode() in content for content in [said.encode(), *stored])
