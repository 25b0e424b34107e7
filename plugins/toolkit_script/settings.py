"""The settings of `toolkit recipe script`."""

import re
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from toolkit import Role, Settings


def _assignments(items: tuple[str, ...]) -> tuple[str, ...]:
    if not all(re.match(r"[A-Za-z_][A-Za-z0-9_]*=", item) for item in items):
        raise ValueError("each item must be NAME=VALUE")
    return items


class ScriptSettings(Settings):
    heading: ClassVar[str] = "The script"
    uses_loop: ClassVar[bool] = False
    main_settings: ClassVar[tuple[str, ...]] = (
        *("launcher", "env", "working_dir", "output_dir", "resume_from_checkpoint"),
        *("nproc", "nnodes", "max_restarts", "hang_timeout", "report_to", "slurm"),
    )
    # Preflight compares the command itself, since it may also come from after `--`.
    free_on_resume: ClassVar[tuple[str, ...]] = ("command", "env", "launcher", "working_dir")

    command: tuple[str, ...] = Field(
        (), description="The script and its arguments, for a recipe file. What follows -- wins."
    )
    env: Annotated[tuple[str, ...], AfterValidator(_assignments)] = Field(
        (), description="Variables for the script, each NAME=VALUE. Export secrets instead."
    )
    launcher: Literal["torchrun", "msrun", "none"] = Field(
        "torchrun", description="What starts the workers. 'none' if the command starts its own."
    )
    working_dir: Annotated[str | None, Role.PATH] = Field(
        None, min_length=1, description="Where the script runs. Default: the current directory."
    )
    device: Literal["auto", "cpu", "cuda", "npu"] = Field(  # type: ignore[assignment]
        "auto", description="The devices to check for, and to ask Slurm for."
    )
