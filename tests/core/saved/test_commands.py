"""`eval`, `generate` and `export` on a third party's recipe, which knows nothing of them."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from tests.support import events, toolkit, wait_until
from toolkit import Run, SavedModel
from toolkit.saved.model_card import write_card
from toolkit_sft.settings import SftSettings, load_recipe

SHIPPER = """
    import json

    @hookimpl
    def register_recipes():
        return [Recipe("shipper", "Counts, and ships.", extends="counter")]

    @hookimpl
    def prepare(run):
        (run.folder / "made-by-prepare").touch()
        print("a plugin's own noise")
        return {"data_fingerprint": open("data.txt").read()}

    @hookimpl
    def generate_text(saved, generation):
        if not saved.run:
            return None
        print("a plugin's own noise")
        generation.write(f"{generation.prompt} {saved.step} {saved.path.name}")
        generation.say("a remark")
        return 1 / generation.temperature > 0

    @hookimpl
    def export_model(export):
        (export.folder / "config.json").write_text(json.dumps(export.format))
        return True
"""


@pytest.fixture(autouse=True)
def _plugins(plugin):
    plugin("counter")
    plugin("shipper", SHIPPER)
    Path("data.txt").write_text("first")


def evaluated(*args):
    return json.loads(toolkit("eval", *args, "--json").stdout)


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in (Path(folder), *Path(folder).rglob("*"))}


def test_eval_repeats_the_runs_own_figures_from_a_moved_folder_and_writes_nothing(monkeypatch):
    flags = ["--save-steps", 3, "--eval-steps", 3, "--global-batch-size", 4]
    toolkit("recipe", "shipper", *flags, "--output-dir", "run")
    *_, halfway, last = events("run", "eval")
    Path("elsewhere").mkdir()
    shutil.move("run", "elsewhere/moved")
    monkeypatch.chdir("elsewhere")  # data.txt is where the run began.
    before = snapshot("moved")
    for name, event in (("", last), ("final", last), ("checkpoints/step-000003", halfway)):
        figures = evaluated(f"moved/{name}")
        assert all(figures[key] == event[key] for key in ("step", "loss", "weight"))
    assert snapshot("moved") == before

    Path("../data.txt").write_text("second")
    done = toolkit("eval", "moved")
    assert "The data has changed" in done.stderr
    assert "loss    5.0000" in done.stdout


def test_a_live_run_stands_for_its_newest_checkpoint_and_not_an_older_final(start):
    run = ["recipe", "counter", "--output-dir", "run"]
    toolkit(*run)
    longer = ["--max-steps", 9999, "--save-steps", 7, "--step-seconds", 0.3]
    driver = start(*run, *longer, "--resume-from-checkpoint", "latest")
    wait_until(lambda: len(events("run", "checkpoint")) > 1)
    figures = evaluated("run")
    assert figures["step"] % 7 == 0
    assert figures["weight"] == sum(range(8 * figures["step"]))
    driver.send_signal(signal.SIGINT)
    assert driver.wait() == 130


def test_a_recipe_without_the_hooks_says_what_it_cannot_do():
    toolkit("recipe", "counter", "--output-dir", "run")
    for command, said in (
        (["eval", "run", "--data", "data.txt"], "only on its own held-out data"),
        (["generate", "run", "--prompt", "a"], "counter does not generate text"),
        (["export", "run", "--format", "gguf", "--output", "out"], "does not export its model"),
        (["eval", "."], "belongs to no run"),
        (["eval", "run", "--compare", "base"], "counter does not compare"),
        (["chat", "run"], "counter trains no chat model"),
        (["generate", "."], "holds no model"),
        (["generate", "absent"], "'absent' is not a run folder"),
    ):
        assert said in toolkit(*command, expect=2).stderr
    assert not list(Path().glob("*out*"))
    Path("run/checkpoints/step-000006/weight.json").write_text("")
    assert "is damaged" in toolkit("generate", "run/checkpoints/step-000006", expect=2).stderr
    assert "is evaluated from a checkpoint" in toolkit("eval", "run", expect=2).stderr
    shutil.rmtree("run/checkpoints")
    shutil.rmtree("run/final")
    assert "has no checkpoint and no final/" in toolkit("eval", "run", expect=2).stderr


def test_a_plugin_generates_and_exports_and_the_card_keeps_secrets_and_paths_out():
    note = "https://me:hunter2@example.org/data?key=hunter3"
    places = ["--output-dir", Path("run").absolute(), "--mirror-to", Path("store").absolute()]
    toolkit("recipe", "shipper", "--note", note, *places)
    done = toolkit("generate", "run", "--prompt", "[b]Hi", "--temperature", 1)
    assert done.stdout == "[b]Hi 6 final\n"
    assert "a remark" in done.stderr
    failed = toolkit("generate", "run", "--temperature", 0, expect=2)
    assert "Plugin shipper failed in generate_text" in failed.stderr

    export = ["export", "run", "--format", "merged", "--output", "out"]
    toolkit(*export, env={"ACME_TOKEN": "example.org"})
    card = Path("out/README.md").read_text()
    assert "recipe `shipper` for 6 steps" in card
    assert f"| 6 | 5.0000 | {sum(range(48))} |" in card
    assert "max_steps: 6\n" in card
    assert not any(secret in card for secret in ("hunter", "example.org", str(Path.cwd())))


def test_a_plugin_s_own_chat_command_and_ollama_format_are_still_its_own(plugin):
    source = """
        @hookimpl
        def register_commands():
            return {"chat": lambda: print("the plugin's chat")}

        @hookimpl
        def register_export_formats():
            return ["ollama"]
    """
    plugin("earlier", source)
    assert toolkit("chat").stdout == "the plugin's chat\n"
    toolkit("recipe", "shipper", "--output-dir", "run")
    toolkit("export", "run", "--format", "ollama", "--output", "out")
    assert [path.read_text() for path in Path("out").iterdir()] == ['"ollama"']


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("0.3 /home/me/a.jsonl 0.7 '/home/me/my data/b.csv'", "0.3 a.jsonl 0.7 b.csv"),
        ("/home/me/a.jsonl ~/b.csv org/name", "a.jsonl b.csv org/name"),
        ("/home/me/my data/it's.csv", "it's.csv"),
        ("/home/me/my data/a.csv", "a.csv"),
    ],
)
def test_the_card_shows_no_folder_of_a_blend_or_of_a_source_s_loss(value, shown):
    Path("run").mkdir()
    event = {"event": "eval", "step": 1, "loss": 2.0, "loss//home/me/a|b.jsonl": 3.0}
    Path("run/events.jsonl").write_text(json.dumps(event) + "\n")
    settings = SftSettings(**{**load_recipe().values, "train_file": value, "output_dir": "run"})
    write_card(SavedModel(Path("run/final"), 1, Run("qwen-lora-sft", settings)), Path())
    card = Path("README.md").read_text()
    assert f'train_file: "{shown}"\n' in card
    assert "| step | loss | loss/a\\|b.jsonl |" in card
    assert "home" not in card
