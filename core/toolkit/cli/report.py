"""`toolkit report`."""

from pathlib import Path
from typing import Annotated

import typer

from toolkit.cli.output import short_path, terminal
from toolkit.runs.folder import REPORT_FILE, RUN_FILE
from toolkit.runs.index import find_run
from toolkit.support import files
from toolkit.support.findings import UserError


def report(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="Folders or names. Several are overlaid.")
    ],
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help=f"Default: {REPORT_FILE} in the run's folder, or here for several runs.",
        ),
    ] = None,
) -> None:
    """Write one offline HTML page with the curves and the settings of runs."""
    from toolkit.report.page import is_foreign, write_report

    folders = list(dict.fromkeys(map(_folder, runs)))
    target = (folders[0] if len(folders) == 1 else Path.cwd()) / REPORT_FILE
    if output is not None:
        target = files.local_path(output).resolve()
    named_page = output is not None and target.suffix == ".html" and target.is_file()
    if is_foreign(target) and not named_page:
        message = f"{short_path(target)} exists, and is not a report."
        raise UserError(message, "Name a new file with --output, such as --output runs.html.")
    write_report(folders, target)
    terminal().print(f"Wrote {short_path(target)}")


def _folder(run: str) -> Path:
    folder = find_run(run).resolve()
    if not (folder / RUN_FILE).exists():
        message = f"{run} has not started training, so it has nothing to report."
        raise UserError(message, "`toolkit status` shows where it is.", code="run")
    return folder
