from typing import Annotated

import pytest

from toolkit import Role, Run, Settings
from toolkit.plugins.registry import Registry
from toolkit.runs.changes import changed_settings, free_settings
from toolkit.slurm.checks import check_job


class Listing(Settings):
    free_on_resume = ("shards",)
    shards: int = 1
    width: int = 1


class Older(Listing):
    """It says nothing of its fields, and has its own meaning for two of core's names."""

    depth: int = 1
    slurm: bool = False
    keep_checkpoints: str = "some"


@pytest.mark.parametrize(
    ("change", "given", "severities"),
    [
        ({"shards": 2, "nproc": 2, "micro_batch_size": 2}, True, []),
        ({"width": 2}, True, ["error"]),
        ({"global_batch_size": 2}, True, ["error"]),
        ({"width": 2, "resume_with_changes": True}, True, ["warning"]),
        ({"depth": 2}, True, ["warning"]),
        ({"max_steps": 200}, True, ["warning"]),
        ({"max_steps": 200}, False, ["error"]),
    ],
)
def test_which_changes_a_resume_may_make(change, given, severities):
    run = Run("any", Older(**change), given=frozenset(change if given else ()))
    found = changed_settings(run, Older().model_dump(mode="json"))
    assert [finding.severity for finding in found] == severities


def test_a_field_has_its_role_by_declaring_it_or_by_a_name_that_was_released():
    class Own(Settings):
        passes: Annotated[float, Role.EPOCHS] = 1
        num_train_epochs: float = 1

    for name in ("passes", "num_train_epochs"):
        longer = Run("any", Own(max_steps=200), given=frozenset([name]))
        assert [f.severity for f in changed_settings(longer, Own().model_dump())] == ["warning"]


def test_a_recipes_own_setting_keeps_its_name():
    settings = Older(slurm=True, slurm_time="nonsense", max_restarts=2)
    core = Run("any", settings).options
    assert (core.slurm, core.keep_checkpoints, core.max_restarts) == (False, 0, 2)
    assert list(check_job(Run("any", settings))) == []


@pytest.mark.parametrize(
    ("recipe", "free", "fixed"),
    [
        ("gemma2-9b", "tensor_model_parallel_size", "seq_length"),
        ("qwen-lora-sft", "gradient_checkpointing", "lora_alpha"),
        ("bit-transformer", "workers", "dropout"),
    ],
)
def test_each_recipe_says_what_is_free(recipe, free, fixed):
    assert {free, fixed} & free_settings(Registry.discover().find(recipe).settings) == {free}
