"""The API for programs and plugins. Importing it imports no ML framework.

Four more modules are public: `toolkit.data`, `toolkit.testing` and, inside workers,
`toolkit.training.torch` and `toolkit.training.torch.kernels`.
"""

from toolkit.api.jobs import Job, Plan, open_run, plan, start
from toolkit.hookspecs import hookimpl
from toolkit.launch.megatron import MegatronWatcher
from toolkit.launch.msrun import msrun
from toolkit.machine.detection import Accelerator, Machine
from toolkit.plugins.recipe import Recipe
from toolkit.plugins.registry import installed_families
from toolkit.plugins.values import Description, Family, Generation, Launch
from toolkit.runs.checkpoints import Checkpoint
from toolkit.runs.events import Metrics, Outcome
from toolkit.runs.folder import RunFolder
from toolkit.runs.run import Run
from toolkit.runs.status import Status
from toolkit.saved.model import Export, SavedModel
from toolkit.settings.blanks import blank
from toolkit.settings.common import Settings
from toolkit.settings.compiling import CompileSettings
from toolkit.settings.roles import Role
from toolkit.settings.yaml_files import Section, read_mapping
from toolkit.support.files import atomic_file, read_versioned, write_versioned
from toolkit.support.findings import Finding, UserError
from toolkit.support.probe import run_probe
from toolkit.support.units import size as size_text
from toolkit.training.objective import Answers, Objective
from toolkit.training.task import Tally, Task, Worker

__all__ = [
    "Accelerator",
    "Answers",
    "Checkpoint",
    "CompileSettings",
    "Description",
    "Export",
    "Family",
    "Finding",
    "Generation",
    "Job",
    "Launch",
    "Machine",
    "MegatronWatcher",
    "Metrics",
    "Objective",
    "Outcome",
    "Plan",
    "Recipe",
    "Role",
    "Run",
    "RunFolder",
    "SavedModel",
    "Section",
    "Settings",
    "Status",
    "Tally",
    "Task",
    "UserError",
    "Worker",
    "atomic_file",
    "blank",
    "hookimpl",
    "installed_families",
    "msrun",
    "open_run",
    "plan",
    "read_mapping",
    "read_versioned",
    "run_probe",
    "size_text",
    "start",
    "write_versioned",
]
