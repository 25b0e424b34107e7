"""What the MindSpeed engine may delete, and flags that depend on no checkout."""

from pathlib import Path

import pytest

from toolkit import Run, UserError
from toolkit.plugins.registry import Registry
from toolkit.settings.resolve import Value, resolve
from toolkit_megatron.engines.mindspeed import command, saves


def run_with(**values):
    recipe = Registry.discover().find("gemma2-9b")
    flags = [Value(*item, "flag") for item in {"output_dir": ".", **values}.items()]
    resolved = resolve(recipe.settings, recipe.layers(None) + flags)
    assert not resolved.findings
    return Run("gemma2-9b", resolved.settings, given=resolved.given)


def make(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def test_only_what_mindspeed_wrote_is_deleted_from_its_save_folder():
    run = run_with()
    saves.start_afresh(run)
    ours = ["iter_0000002/mp_rank_00/a.pt", "data-index/a.npy", "latest_checkpointed_iteration.txt"]
    theirs = ["mindspeed/iter_0000002.best/a.pt", "mindspeed/notes.txt"]
    make(*(f"mindspeed/{name}" for name in ours), *theirs)
    for clear in (saves.discard, saves.start_afresh):
        clear(run)
        assert sorted(str(path) for path in Path().rglob("[!.]*") if path.is_file()) == theirs


def test_a_save_folder_with_nothing_else_in_it_goes():
    saves.start_afresh(run_with())
    make("mindspeed/iter_0000002/a.pt")
    saves.discard(run_with())
    assert list(Path().iterdir()) == []


def test_a_save_folder_that_appears_after_the_plan_is_left_alone():
    make("mindspeed/iter_0000002/a.pt")
    saves.discard(run_with())
    with pytest.raises(UserError, match="not the toolkit's"):
        saves.start_afresh(run_with())
    assert Path("mindspeed/iter_0000002/a.pt").exists()


def test_the_newer_launcher_s_format_flag_is_taken_and_passed_on():
    assert "--ckpt-format torch" in " ".join(command.arguments(run_with(ckpt_format="torch")))
    assert "--ckpt-format" not in command.arguments(run_with())
