"""Core's own hooks. They are called last, after every plugin's."""

from typing import Any

from toolkit.findings import Finding
from toolkit.hookspecs import hookimpl
from toolkit.launch.launch import Launch
from toolkit.launch.torchrun import torchrun
from toolkit.preflight.checks import check_run
from toolkit.preflight.defaults import derive_defaults
from toolkit.preflight.machine import Machine
from toolkit.preflight.trackers import check_trackers
from toolkit.report import REPORT_FILE
from toolkit.runs.run import Run
from toolkit.settings.common import Settings


@hookimpl(trylast=True)
def derive_settings(run: Run[Settings]) -> dict[str, tuple[Any, str]]:
    return derive_defaults(run)


@hookimpl(trylast=True)
def preflight(run: Run[Settings], machine: Machine) -> list[Finding]:
    return [*check_run(run, machine), *check_trackers(run.trackers)]


@hookimpl(trylast=True)
def build_launcher(run: Run[Settings], machine: Machine) -> Launch:
    return torchrun(run, machine)


@hookimpl(trylast=True)
def on_finish(run: Run[Settings]) -> None:
    from toolkit.report.page import is_foreign, write_report

    if not is_foreign(target := run.folder / REPORT_FILE):  # A plugin may have written its own.
        write_report([run.folder], target)
