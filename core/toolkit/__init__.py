"""The plugin author's API. Importing it imports no ML framework.

Four more modules are public: `toolkit.data`, `toolkit.testing` and, inside workers,
`toolkit.training.torch` and `toolkit.training.torch.kernels`.
"""

from toolkit.export import Export
from toolkit.findings import Finding, UserError
from toolkit.hookspecs import hookimpl
from toolkit.launch.launch import Launch
from toolkit.preflight.description import Description
from toolkit.preflight.machine import Accelerator, Machine
from toolkit.probe import run_probe
from toolkit.recipe import Recipe
from toolkit.runs.checkpoints import Checkpoint
from toolkit.runs.events import Metrics, Outcome
from toolkit.runs.run import Run
from toolkit.settings.common import Settings
from toolkit.settings.compiling import CompileSettings
from toolkit.trained.model import Generation, SavedModel
from toolkit.training.task import Tally, Task, Worker
from toolkit.units import size as size_text

__all__ = [
    "Accelerator",
    "Checkpoint",
    "CompileSettings",
    "Description",
    "Export",
    "Finding",
    "Generation",
    "Launch",
    "Machine",
    "Metrics",
    "Outcome",
    "Recipe",
    "Run",
    "SavedModel",
    "Settings",
    "Tally",
    "Task",
    "UserError",
    "Worker",
    "hookimpl",
    "run_probe",
    "size_text",
]
