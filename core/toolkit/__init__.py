"""The plugin author's API. Importing it imports no ML framework.

Two more modules are public: `toolkit.data` and, inside workers, `toolkit.training.torch`.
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
from toolkit.training.task import Tally, Task, Worker
from toolkit.units import size as size_text

__all__ = [
    "Accelerator",
    "Checkpoint",
    "Description",
    "Export",
    "Finding",
    "Launch",
    "Machine",
    "Metrics",
    "Outcome",
    "Recipe",
    "Run",
    "Settings",
    "Tally",
    "Task",
    "UserError",
    "Worker",
    "hookimpl",
    "run_probe",
    "size_text",
]
