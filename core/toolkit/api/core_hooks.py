"""Core's own hooks. All but `on_finish` are called after every plugin's."""

from typing import Any

from toolkit.hookspecs import hookimpl
from toolkit.launch.torchrun import torchrun
from toolkit.machine.detection import Machine
from toolkit.planning.checks import check_run
from toolkit.planning.defaults import derive_defaults
from toolkit.plugins.values import Launch
from toolkit.runs.folder import RunFolder
from toolkit.runs.run import Run
from toolkit.settings.common import Settings
from toolkit.slurm.checks import check_job, check_queue, derive_job
from toolkit.support.findings import Finding


@hookimpl(trylast=True)
def derive_settings(run: Run[Settings]) -> dict[str, tuple[Any, str]]:
    return derive_defaults(run) | derive_job(run)


@hookimpl(trylast=True)
def preflight(run: Run[Settings], machine: Machine) -> list[Finding]:
    return [*check_run(run, machine), *check_queue(run), *check_job(run)]


@hookimpl(trylast=True)
def build_launcher(run: Run[Settings], machine: Machine) -> Launch:
    return torchrun(run, machine)


@hookimpl(tryfirst=True)
def on_finish(run: Run[Settings]) -> None:
    from toolkit.report.page import is_foreign, write_report

    if not is_foreign(target := RunFolder(run.folder).report):  # A plugin may write its own.
        write_report([run.folder], target)
