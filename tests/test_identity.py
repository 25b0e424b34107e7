"""A run goes on only from what it was made from."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.bit.support import settings as bit_settings
from tests.support import LOCAL, ROOT, errors, plan, toolkit
from toolkit import Run, UserError
from toolkit.data.indexed import write_tokens
from toolkit.runs.changes import changed_data
from toolkit.runs.checkpoints import read_manifest, write_manifest
from toolkit.runs.run import write_run_file
from toolkit.saved.opening import open_saved
from toolkit_bit.data import corpus as bit
from toolkit_megatron.data import corpus as gemma2
from toolkit_megatron.settings import PretrainSettings, load_recipe
from toolkit_sft.saved.kinds import base_folder


def gemma2_settings(**values):
    recipe = load_recipe("gemma2-9b")
    return PretrainSettings(**{**recipe.values, **recipe.profiles["local"], **values})


def saved(prepare, settings):
    """The run, as a resume from its first checkpoint begins it."""
    run = Run("any", settings)
    run.folder.mkdir()
    run = replace(run, prepared=prepare(run, print))
    write_run_file(run, "any")
    Path("new").mkdir()
    return replace(run, resume=run.add_checkpoint(1, Path("new")), prepared={})


def objections(prepare, run):
    return [f.message for f in changed_data(replace(run, prepared=prepare(run, print)))]


def flip(path, at):
    with Path(path).open("r+b") as stream:
        stream.seek(at, 0 if at >= 0 else 2)
        (byte,) = stream.read(1)
        stream.seek(-1, 1)
        stream.write(bytes([byte ^ 1]))


def test_one_changed_token_is_seen_where_the_fingerprint_does_not_sample():
    with write_tokens(Path("p"), 300) as writer:
        writer.add(np.ones(6_000_000, int).tolist(), True)
    run = saved(gemma2.prepare_corpus, gemma2_settings(data_path=("p",), output_dir="run"))
    assert objections(gemma2.prepare_corpus, run) == []
    flip("p.bin", 2 * 70_000)
    assert gemma2.prepare_corpus(run, print)["data_fingerprint"] == run.resume.data_fingerprint
    assert "The data differs" in objections(gemma2.prepare_corpus, run)[0]


@pytest.mark.parametrize(
    ("prepare", "settings"),
    [(gemma2.prepare_corpus, gemma2_settings), (bit.prepare_corpus, bit_settings)],
)
def test_only_a_run_of_the_first_release_keeps_its_corpus_when_other_files_are_chosen(
    prepare, settings
):
    Path("data").mkdir()
    for name in "ab":
        Path(f"data/{name}.txt").write_text("".join(f"{name} is {n}. " for n in range(3000)))
    run = saved(prepare, settings(data_path=("data",), output_dir="run", data_cache_path="cache"))
    Path("data/b.txt").unlink()
    assert "The data differs" in objections(prepare, run)[0]

    for path, key in (("run/run.json", "prepared"), (run.resume.path / "checkpoint.json", None)):
        stored = json.loads(Path(path).read_text())
        del (stored[key] if key else stored)["input_digests" if key else "prepared"]
        Path(path).write_text(json.dumps(stored))
    other_key = replace(run, settings=run.settings.model_copy(update={"json_key": "body"}))
    assert "The data differs" in objections(prepare, other_key)[0]
    for step in (2, 3):
        assert objections(prepare, run) == []
        Path("new").mkdir()
        run = replace(run, prepared=prepare(run, print))
        run = replace(run, resume=run.add_checkpoint(step, Path("new")))
        Path("data/c.txt.gz").write_bytes(b"\x1f\x8b\x08 is refused, as some inputs once were not")


@pytest.mark.slow
def test_load_refuses_a_checkpoint_with_one_bit_flipped():
    shutil.copytree(ROOT / "tests" / "stored" / "v1", ".", dirs_exist_ok=True)
    checkpoint = Path("run/checkpoints/step-000002")
    write_manifest(checkpoint, 2, read_manifest(checkpoint))  # It predates checksums.
    flip(next(checkpoint.glob("*.distcp")), -9)
    found = errors(plan(*LOCAL, "--config", "config.yaml", "--load", "run"))
    assert "does not match its checksum" in " ".join(error["message"] for error in found)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_hub_model_keeps_its_commit_and_a_changed_base_is_refused(hub):
    stored = ROOT / "tests" / "stored" / "sft-v1"
    files = {path.name: path.read_bytes() for path in (stored / "model").iterdir()}
    first, second = "a" * 40, "b" * 40
    hub.models["acme/base"] = {first: files}
    flags = ["--config", stored / "config.yaml", "--train-file", stored / "rows.jsonl"]
    flags += ["--model-name", "acme/base", "--output-dir", "run", "--stop-at-step", 1]
    toolkit("recipe", "qwen-lora-sft", "--profile", "local", *flags)

    hub.models["acme/base"][second] = dict.fromkeys(files, b"{}")
    toolkit("resume", "run")
    assert json.loads(Path("run/final/adapter_config.json").read_text())["revision"] == first
    base = base_folder(open_saved("run").saved)
    assert base.name == first

    flip(base / "model.safetensors", -2)
    with pytest.raises(UserError, match="The base model acme/base has changed"):
        base_folder(open_saved("run").saved)
    said = toolkit("resume", "run", "--max-steps", 9, expect=2).output
    assert "The files of --model-name acme/base differ" in " ".join(said.split())
