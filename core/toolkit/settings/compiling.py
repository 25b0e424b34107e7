"""`--torch-compile`, for the recipes that compile their layers."""

import math
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from toolkit.settings.common import Settings

if TYPE_CHECKING:
    from toolkit.machine.detection import Machine

# Tokens × parameters on one worker: half an hour on two CPU cores, or five minutes on an H100.
_REPAYS_COMPILING = {"cpu": 5e13, "cuda": 1e16}


class CompileSettings(Settings):
    """`Settings` with `--torch-compile`. Core checks for the compiler, and keeps its cache."""

    heading: ClassVar[str] = "Compiling"
    free_on_resume: ClassVar[tuple[str, ...]] = ("torch_compile",)

    torch_compile: bool | None = Field(
        None, description="Compile the layers. Default: if the run is long enough to repay it."
    )

    def derive_compiling(
        self, machine: "Machine", parameters: int, tokens_per_sample: float
    ) -> dict[str, tuple[Any, str]]:
        """For `derive_settings`: turns `torch_compile` on if it is unset and the run is long."""
        tokens = self.max_steps * self.global_batch_size * tokens_per_sample
        long = tokens * parameters / self.world_size >= _REPAYS_COMPILING.get(self.device, math.inf)
        if self.torch_compile is not None or not long:
            return {}
        if needed := machine.compiling_needs.get(self.device):
            return {"torch_compile": (False, f"since it needs {needed}")}
        return {"torch_compile": (True, "since the run is long enough to repay it")}


def compiles(settings: Settings) -> bool:
    return isinstance(settings, CompileSettings) and bool(settings.torch_compile)
