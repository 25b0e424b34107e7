"""How the plan takes early stopping, the best model and a count of warm-up steps."""

from pathlib import Path

import pytest

from tests.core.settings import test_mistakes
from tests.support import LOCAL, codes, errors
from toolkit import Description, Launch, Run, Settings
from toolkit.api.resuming import enter_run
from toolkit.planning.capacity import Writing
from toolkit.planning.checks import check_launch
from toolkit.plugins.registry import Registry
from toolkit.runs.changes import changed_settings
from toolkit.runs.run import write_run_file
from toolkit.settings import spellings
from toolkit.settings.common import best_flags

command, plan = test_mistakes.command, test_mistakes.plan  # Fixtures that plan in-process.
BIT = ["recipe", "bit-transformer", "--profile", "local"]
FILE = "extends: bit-transformer\nprofile: local\nvalues:\n  "
BEST = "--load-best-model-at-end"


def warm_up(planned):
    assert not errors(planned)
    return planned["settings"]["lr_warmup_iters"], planned["settings"]["lr_warmup_fraction"]


@pytest.mark.parametrize("count", [0, 7])
def test_a_count_outranks_the_fraction_of_a_recipe_and_of_a_recipe_file(plan, count):
    Path("my.yaml").write_text(f"{FILE}lr_warmup_fraction: 0.3")
    for words in (BIT, ["recipe", "my.yaml"]):
        assert warm_up(plan(*words, "--warmup-steps", count)) == (count, 0)


def test_a_fraction_outranks_the_count_of_a_recipe_file(plan):
    Path("my.yaml").write_text(f"{FILE}warmup_steps: 7")
    assert warm_up(plan("recipe", "my.yaml")) == (7, 0)
    assert warm_up(plan("recipe", "my.yaml", "--lr-warmup-fraction", 0.2)) == (None, 0.2)
    assert warm_up(plan("recipe", "my.yaml", "--lr-warmup-fraction", 0)) == (None, 0)


def test_a_count_and_a_fraction_together_are_an_error_that_says_where_each_is_from(plan):
    Path("config.yaml").write_text("lr_warmup_fraction: 0.2")
    (error,) = errors(plan(*BIT, "--config", "config.yaml", "--lr-warmup-iters", 7))
    assert "--warmup-steps and --lr-warmup-fraction (from config.yaml" in error["message"]


def test_a_warm_up_as_long_as_the_run_gets_a_warning(plan):
    assert "schedule" in codes(plan(*BIT, "--warmup-steps", 9, "--max-steps", 9), "warning")


def test_a_resume_keeps_the_count_unless_it_gives_a_fraction(plan):
    registry, stored = Registry.discover(), plan(*BIT, "--warmup-steps", 7)["settings"]
    settings = registry.find("bit-transformer").settings(**stored | {"output_dir": "."})
    run = Run("bit-transformer", settings, "local", frozenset({"lr_warmup_iters"}))
    write_run_file(run, registry.find("bit-transformer").plugins[0].name)
    for flags, expected in (([], (7, 0)), (["--lr-warmup-fraction", 0.2], (None, 0.2))):
        values = enter_run(registry, Path.cwd(), flags[:1]).values
        assert warm_up(plan(*BIT, *spellings.as_flags(values), *flags)) == expected


def test_a_count_is_a_change_from_a_checkpoint_that_predates_the_setting():
    then = Settings().model_dump(exclude={"lr_warmup_iters"})
    assert not [*changed_settings(Run("any", Settings()), then)]
    (error,) = changed_settings(Run("any", Settings(lr_warmup_iters=3)), then)
    assert "--lr-warmup-iters was unset and is 3" in error.message


def test_a_recipe_s_own_settings_of_the_same_names_are_left_to_it():
    class Own(Settings):
        lr_warmup_iters: int = 9
        early_stopping_patience: int = 2
        load_best_model_at_end: bool = True

    assert (Own(lr_warmup_fraction=0.5).warmup_steps, best_flags(Own())) == (50, [])


def test_evaluations_follow_the_saves_where_no_interval_is_set(plan, plugin, monkeypatch):
    plugin("counter")
    monkeypatch.syspath_prepend("site")
    counter = ["recipe", "counter", BEST]
    assert plan(*counter, "--save-steps", 2)["settings"]["eval_steps"] == 2
    assert codes(plan(*counter)) == {"best"}
    patient = [*counter, "--eval-steps", 2, "--early-stopping-patience"]
    assert [codes(plan(*patient, n), "warning") for n in (1, 2)] == [set(), {"best"}]


def test_a_recipe_that_holds_nothing_out_is_refused(plan):
    assert codes(plan(*BIT, BEST, "--eval-bytes", 0)) == {"best"}
    assert codes(plan(*LOCAL, "--early-stopping-patience", 1, "--eval-iters", 0)) == {"best"}


def test_a_launcher_may_wrap_the_worker_but_not_replace_it():
    run = Run("any", Settings(load_best_model_at_end=True))
    assert not [*check_launch(run, Launch(["sh", "-c", " ".join(run.worker_argv)]))]
    (error,) = check_launch(run, Launch(["python", "train.py"]))
    assert error.message.startswith(f"{BEST} needs the toolkit's training loop")


def test_the_disk_estimate_allows_for_a_new_best_at_every_evaluation():
    settings = Settings(max_steps=21, save_steps=5, eval_steps=2, early_stopping_patience=1)
    writing = Writing.of(Run("any", settings), Description(checkpoint_bytes=1))
    assert writing.checkpoints == len({*range(5, 21, 5), *range(2, 21, 2), 21})
