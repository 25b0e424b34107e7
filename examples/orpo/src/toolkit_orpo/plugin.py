"""The recipe and its hook. lora-dpo does the rest, from reading the pairs to exporting."""

from typing import Any, Literal

from pydantic import Field

from toolkit import Objective, Recipe, Run, Settings, hookimpl

TOOLKIT_API_VERSION = 1


class OrpoSettings(Settings):
    loss_type: Literal["orpo"] = Field("orpo", description="This recipe has one loss.")
    beta: float = Field(0.1, ge=0, description="The weight of the odds ratio: the paper's lambda.")


@hookimpl
def register_recipes() -> list[Recipe]:
    summary = "Fine-tune on chosen answers and away from rejected ones, in one stage."
    return [Recipe("lora-orpo", summary, extends="lora-dpo", extra_settings=OrpoSettings)]


@hookimpl
def build_objective(run: Run[Any]) -> Objective:
    from toolkit_orpo.objective import Orpo  # Only the workers import torch.

    return Orpo(run.settings.beta)
