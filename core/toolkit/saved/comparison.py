"""Opens a model under another's run, so that both are given the same data."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

from toolkit.plugins.registry import Registry
from toolkit.saved.hub import located
from toolkit.saved.opening import Opened, open_saved, refuse_if_damaged
from toolkit.support.findings import UserError

BASE = "base"
OF_BASE = "base_"  # The prefix of a metric of the base model.


def open_other(name: str, say: Callable[[str], None]) -> Opened | None:
    """A value of `--compare`. None stands for the run's base model."""
    return None if name == BASE else open_saved(located(name, say))


def adopted(
    model: Opened | None, like: Opened | None, scratch: str, say: Callable[[str], None]
) -> Opened:
    """`model` with a run that reads the data of `like`. With no `model`, the base of `like`."""
    asked = like or model
    assert asked
    if like and not like.saved.run:
        message = f"--compare needs a run, and {like.saved.path} belongs to none."
        raise UserError(message, "Name the run first, and this model after --compare.")
    if model and model.saved.is_checkpoint:
        refuse_if_damaged(model.saved.path)
    saved = asked.call(
        "adopt_model",
        saved=model and model.saved,
        like=like and like.saved,
        scratch=Path(mkdtemp(dir=scratch)),
        say=say,
    )
    if saved is None and like and like.saved.run:
        other = model.saved.path if model else "a base model"
        message = f"The recipe {like.saved.run.recipe} does not compare its model with {other}."
        raise UserError(message, "Give each to the command in turn.")
    if saved is None:
        message = f"{asked.saved.path} belongs to no run, and holds no model that a plugin reads."
        raise UserError(message, "Give a run, a checkpoint, a Hugging Face folder or a hub name.")
    registry = Registry.discover()
    recipe = registry.find(saved.run.recipe)
    settings = recipe.settings.model_validate(saved.run.settings.model_dump())  # With add-ons'.
    saved = replace(saved, run=replace(saved.run, settings=settings))
    return Opened(saved, [registry.hooks_for(recipe)], asked.working_directory)
