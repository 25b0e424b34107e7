"""Uploads and hub names. Each command is a process of its own, which knows only the stand-in."""

import os
import shlex
import shutil
from pathlib import Path

import pytest

from tests.hub import COMMIT
from tests.support import ROOT, toolkit

TOKEN = "hf_writesSecretly"
SHIPPER = """
    @hookimpl
    def register_export_formats():
        return ["crate"]

    @hookimpl
    def export_model(export):
        (export.folder / "model.safetensors").write_bytes(b"weights" * 9999)
        (export.folder / "config.json").write_text("{}")
        return True

    @hookimpl
    def generate_text(saved, generation):
        generation.write(" ".join(sorted(path.name for path in saved.path.iterdir())))
        return True
"""
CRATE = ["export", "model", "--format", "crate", "--output", "my crate"]


@pytest.fixture(autouse=True)
def _logged_in(hub, plugin, monkeypatch):
    """As `hf auth login` leaves it: in a file, and in no variable."""
    plugin("shipper", SHIPPER)
    hub.tokens |= {TOKEN: "write", "hf_onlyReads": "read"}
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    Path(os.environ["HF_HOME"]).mkdir()
    Path(os.environ["HF_HOME"], "token").write_text(TOKEN)
    Path("model").mkdir()


def newest(hub, name):
    return [*hub.models[name].values()][-1]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_a_failed_upload_keeps_the_export_and_gives_the_command_that_finishes_it(hub):
    hub.failures["/commit/main"] = [400]
    failed = toolkit(*CRATE, "--push-to-hub", "tuned", expect=2)
    assert "It failed for <redacted>" in failed.stderr
    assert TOKEN not in failed.output
    written = contents("my crate")

    Path("my crate/.env").write_text("the user's own")
    done = toolkit(*shlex.split(failed.stderr.splitlines()[-1])[1:])
    assert done.stdout.endswith("/me/tuned, which is private\n")
    assert newest(hub, "me/tuned") == written
    assert hub.private == {"me/tuned": True}


def test_a_gguf_file_goes_up_alone_and_publicly_only_on_request(hub):
    Path("tuned.gguf").write_bytes(b"GGUF")
    hub.models["team/open"] = {COMMIT: {"old.gguf": b"GGUF"}}
    push = ["export", "tuned.gguf", "--push-to-hub"]
    assert "team/open exists, and is public" in toolkit(*push, "team/open", expect=2).stderr
    assert len(hub.models["team/open"]) == 1
    assert "earlier weights" in toolkit(*push, "team/open", "--public").stderr
    toolkit(*push, "team/new", "--public")
    assert newest(hub, "team/new") == {"tuned.gguf": b"GGUF"}
    assert hub.private == {"team/new": False}


def test_a_repository_that_turns_out_to_be_public_after_the_export_gets_nothing(hub):
    hub.models["me/open"] = {COMMIT: {}}
    hub.failures["/api/models/me/open"] = [401]  # At first, the hub says that there is none.
    assert "is public" in toolkit(*CRATE, "--push-to-hub", "me/open", expect=2).stderr
    assert (hub.models["me/open"], hub.blobs) == ({COMMIT: {}}, {})
    assert Path("my crate/model.safetensors").exists()


def test_the_token_and_the_name_are_checked_before_anything_is_exported(hub):
    hub.models["them/theirs"], hub.private["them/theirs"] = {COMMIT: {}}, True
    for name, token, said in (
        ("me/a b", TOKEN, "OWNER/NAME"),
        ("me/a", "hf_expiredLongAgo", "did not confirm the token"),
        ("me/a", "hf_onlyReads", "may only read"),
        ("them/a", TOKEN, "Choose from me, team"),
        ("them/theirs", TOKEN, "cannot be written to"),
        ("me/a", "", "needs a token"),
    ):
        Path(os.environ["HF_HOME"], "token").write_text(token)
        refused = toolkit(*CRATE, "--push-to-hub", name, expect=2)
        assert said in refused.stderr
        assert "hf_" not in refused.output
    assert not Path("my crate").exists()
    assert [*hub.models] == ["them/theirs"]


def test_a_run_folder_is_never_uploaded_as_it_is(hub):
    shutil.copytree(ROOT / "tests" / "stored" / "sft-v1", ".", dirs_exist_ok=True)
    shutil.copytree("model", "run/final")
    for name in ("run", "run/final", "."):
        assert "not an export" in toolkit("export", name, "--push-to-hub", "a", expect=2).stderr
    Path("model.gguf").touch()
    assert "also holds" in toolkit("export", ".", "--push-to-hub", "a", expect=2).stderr
    assert not hub.requests


def test_an_adapter_of_a_local_base_waits_for_the_base_s_hub_name(hub):
    Path("model/adapter_model.safetensors").write_bytes(b"weights")
    for base, code in (("/home/me/base", 2), ("me/base", 0)):
        Path("model/adapter_config.json").write_text(f'{{"base_model_name_or_path": "{base}"}}')
        toolkit("export", "model", "--push-to-hub", "a", expect=code)
        assert ("me/a" in hub.models) == (code == 0)


def test_a_hub_name_is_downloaded_without_its_code_and_a_mistyped_path_is_not_looked_up(hub):
    names = ["config.json", "model.safetensors", "chat_template.jinja", "own.py", "model.onnx"]
    hub.models["them/chatty"] = {COMMIT: dict.fromkeys(names, b"{}")}
    assert "is not a folder" in toolkit("generate", "model/chatty", expect=2).stderr
    assert not hub.requests
    assert toolkit("generate", "them/chatty").stdout.split() == sorted(names[:3])
    assert "the hub did not give it" in toolkit("chat", "them/absent", expect=2).stderr
