"""The hooks. Every command imports this file, so torch is imported only inside build_task."""

from pydantic import Field

from toolkit import Recipe, Settings, hookimpl
from toolkit.data import Text


class ByteSettings(Settings):
    data_path: str = Field("builtin:python-reference", description="A text file or a folder.")
    context: int = Field(8, ge=1, description="The bytes from which the next is predicted.")
    width: int = Field(128, ge=1, description="Hidden units.")


@hookimpl
def register_recipes():
    values = {"max_steps": 100, "logging_steps": 10, "save_steps": 50}
    values |= {"micro_batch_size": 256, "global_batch_size": 256, "learning_rate": 0.01}
    profiles = {"local": {"device": "cpu"}}
    return [Recipe("demo", "Predicts the next byte of a text.", ByteSettings, values, profiles)]


@hookimpl
def preflight(run):
    return Text.find(run.settings.data_path).check()


@hookimpl
def build_task(run, worker):
    from toolkit_demo.task import NextByte, make_model

    return NextByte(run, worker, make_model(run.settings))
