"""The gate's settings. They stand apart so that `toolkit list` need not import numpy."""

from typing import ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

Action = Literal["warn", "stop", "off"]


class Limits(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)
    heading: ClassVar[str] = "The gate's limits"

    gate_c_floor: float = Field(0.3, ge=0, le=1, description="A lower C means collapse.")
    gate_s_floor: float = Field(0.25, ge=0, le=1, description="A lower S means noise.")
    gate_smoothing: float = Field(
        0.7, ge=0, lt=1, description="The share of the average that outlasts each reading."
    )
