"""Where a saved model is run."""

from collections.abc import Callable

from toolkit.findings import UserError
from toolkit.preflight.machine import Machine
from toolkit.runs.control import Control
from toolkit.trained.model import SavedModel


def choose_device(
    saved: SavedModel, wanted: str, machine: Machine, say: Callable[[str], None]
) -> str:
    has_gpu = any(accelerator.kind == "cuda" for accelerator in machine.accelerators)
    if wanted == "cuda" and not has_gpu:
        why = machine.accelerator_problem or ""
        raise UserError(
            f"--device cuda: this machine has no GPU. {why}".strip(), "Pass --device cpu."
        )
    if wanted != "auto":
        return wanted
    run = saved.run
    if not has_gpu or (run and run.settings.device == "cpu"):
        return "cpu"
    if run and Control(run.folder, 0).is_live():
        say("The run is training, so its GPUs' memory is left to it. --device cuda uses a GPU.")
        return "cpu"
    return "cuda"
