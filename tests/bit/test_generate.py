"""The command, on a `final/` of the first format. Never regenerate `stored/v1`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.bit.reference import summed_loss
from tests.bit.support import STORED
from toolkit_bit.data.bits import decode, encode
from toolkit_bit.engine.generate import load_model, main
from toolkit_bit.engine.sampler import Sampler


@pytest.fixture
def generate(capsys):
    def generate(*args, expect=0):
        assert main(list(map(str, args))) == expect
        return capsys.readouterr()

    return generate


def test_a_stored_model_gives_the_loss_that_its_own_release_did():
    bits = torch.from_numpy(encode(np.frombuffer(b"The value of the expression", np.uint8)))
    bits = bits.long()[None]
    assert summed_loss(load_model(STORED)[0](bits), bits).item() == pytest.approx(72.3951, abs=1e-3)


def test_it_prints_the_prompt_and_the_sample_and_counts_parity_errors(generate):
    said = generate(STORED, "--prompt", "Thé ", "--max-bytes", 100, "--seed", 3)
    sampler = Sampler(load_model(STORED)[0], "Thé ".encode(), seed=3)
    data, wrong = decode(sampler.take(100).bits[0])
    assert said.out == f"Thé {data.tobytes().decode(errors='replace')}\n"
    assert said.err.startswith(f"100 bytes, parity errors: {wrong.sum()} ")
    assert 0 < wrong.sum() < 20


def test_the_gate_withholds_noise_unless_told_only_to_warn(generate):
    weights = load_file(shutil.copytree(STORED / "final", Path("noise")) / "model.safetensors")
    save_file({**weights, "head.weight": weights["head.weight"] * 0}, "noise/model.safetensors")
    stopped = generate("noise", "--prompt", "The", expect=1)
    assert stopped.out == "The\n"
    assert "The gate stopped generation: the predictions are little better" in stopped.err
    warned = generate("noise", "--gate", "warn", "--max-bytes", 30)
    assert len(warned.out) > 20
    assert "warning  The gate tripped" in warned.err


def test_the_gate_stops_greedy_decoding_once_it_cycles(generate):
    said = generate(STORED, "--temperature", 0, "--max-bytes", 2000, expect=1)
    assert "constant or a cycle" in said.err
    assert len(said.out) < 500


def test_a_folder_that_cannot_be_used_is_explained(generate):
    assert "holds no finished BitTransformer" in generate("absent", expect=2).err
    config = shutil.copytree(STORED / "final", Path("final")) / "config.json"
    values = json.loads(config.read_text())
    for change, said in (
        ({"format_version": 2}, "Upgrade training-toolkit"),
        ({"d_model": "wide"}, "config.json is damaged"),
        ({"num_layers": 7}, "cannot be loaded"),
    ):
        config.write_text(json.dumps(values | change))
        assert said in generate(".", expect=2).err
