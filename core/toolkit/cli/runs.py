"""`toolkit runs`, `status`, `stop` and `resume`: from any terminal that sees the run folder."""

import json
import shlex
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from toolkit import units
from toolkit.cli.output import short_path, show_rows, terminal
from toolkit.files import user_path
from toolkit.findings import UserError
from toolkit.launch import slurm
from toolkit.runs import index, presence
from toolkit.runs.control import Stop
from toolkit.runs.status import Status, node_controls, read_status

_Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or just its name.")]
_Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def runs(
    folders: Annotated[
        list[Path] | None,
        typer.Argument(help="Where to look. Default: all that you started, and outputs/."),
    ] = None,
    as_json: _Json = False,
) -> None:
    """List runs, the newest last, and say which are live."""
    places = [user_path(folder) for folder in folders or ()]
    if missing := [place for place in places if not place.is_dir()]:
        raise UserError(f"{missing[0]} is not a folder.", "Check the path.")
    found = {run for place in places for run in index.runs_under(place)}
    listed = [read_status(folder) for folder in (found if places else index.known_runs())]
    listed.sort(key=lambda run: run.updated)
    if as_json:
        return print(json.dumps(list(map(asdict, listed)), indent=2))
    if not listed:
        return print("No runs were found. `toolkit list` shows the recipes that start one.")
    rows = [("STATE", "STEP", "LOSS", "UPDATED", "RECIPE", "RUN")]
    for run in listed:
        loss = "-" if run.loss is None else f"{run.loss:.4f}"
        place = short_path(Path(run.folder))
        place = place if place.isprintable() else repr(place)
        rows.append((run.state, _steps(run), loss, _ago(run.updated), run.recipe or "-", place))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def status(run: _Run, as_json: _Json = False) -> None:
    """Show how far a run is, and whether it is live."""
    found = read_status(index.find_run(run))
    if as_json:
        return print(json.dumps(asdict(found), indent=2))
    return _show(found)


def stop(
    run: _Run,
    wait: Annotated[bool, typer.Option(help="Return only once it has saved and ended.")] = True,
) -> None:
    """Ask a run to save after its current step and end. A queued job is cancelled."""
    folder = index.find_run(run)
    if not (found := read_status(folder)).live:
        print("The run is not live, so there is nothing to stop.")
        return _show(found)
    print("Asked the run to save and stop.", flush=True)
    asked = False
    while found.live:
        # Again each time, in case that it is just restarting or being requeued.
        alive = [control for control in node_controls(folder) if presence.is_alive(control)]
        for control in alive:
            if control.written_stop() is not Stop.TOOLKIT_STOP:
                control.request_stop(Stop.TOOLKIT_STOP)
        asked = asked or bool(alive)
        job = None if alive else slurm.live_job(folder)
        # Once its drivers have been asked, a running job is about to end by itself.
        if job and job.state != slurm.ENDING and not (asked and job.state == "RUNNING"):
            slurm.cancel(job)
            print(f"Cancelled Slurm job {job.id}.")
        if not wait:
            return None
        time.sleep(2 if found.slurm_job else 0.2)
        found = read_status(folder)
    return _show(found)


def resume(
    run: _Run,
    flags: Annotated[
        list[str] | None,
        typer.Argument(metavar="FLAGS", help="The recipe's flags to change, such as --nproc 4."),
    ] = None,
) -> None:
    """Go on from a run's last good checkpoint, with the settings that it stored.

    It runs in the directory that the run was started from, and relative paths start there.
    """
    from toolkit.runs.relaunch import relaunch

    found = read_status(index.find_run(run))
    # Other nodes may be waiting for this one. If it is itself live, the plan refuses it.
    joins = len(node_controls(Path(found.folder))) > 1 or (
        found.state == "starting" and any(flag.startswith("--node") for flag in flags or ())
    )
    if found.live and not joins and "--dry-run" not in (flags or ()):
        fix = f"Wait for it, or run: toolkit stop {shlex.quote(run)}"
        raise UserError(f"{found.folder} is {found.state}.", fix, code="folder-in-use")
    if found.state == "completed" and not flags:
        print("The run is complete. To train it further, add --max-steps N.")
        return _show(found)
    relaunch(Path(found.folder), flags or [])


resume.context_settings = {"ignore_unknown_options": True}  # type: ignore[attr-defined]


def _show(run: Status) -> None:
    folder = short_path(Path(run.folder))
    why = f" ({run.reason})" if run.reason and run.state != "completed" else ""
    rows = [
        ("Run", folder),
        ("Recipe", run.recipe),
        ("State", run.state + why),
        ("Step", _steps(run)),
        ("Loss", run.loss is not None and f"{run.loss:.4f}"),
        ("Checkpoint", "none" if run.checkpoint_step is None else f"step {run.checkpoint_step:,}"),
        ("Updated", _ago(run.updated)),
        ("Driver", run.pid and f"process {run.pid} on {run.host}"),
        ("Slurm job", run.slurm_job),
    ]
    if run.state in ("failed", "dead") and (logs := Path(run.folder, "logs")).exists():
        rows.append(("Logs", short_path(logs)))
    if not run.live and run.state != "completed" and run.recipe:
        rows.append(("Resume", shlex.join(["toolkit", "resume", folder])))
    show_rows(terminal(), [(label, str(text)) for label, text in rows if text])


def _steps(run: Status) -> str:
    return f"{run.step or 0:,}/{run.max_steps:,}" if run.max_steps else "-"


def _ago(moment: float) -> str:
    seconds = max(0, time.time() - moment)
    for unit, size in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= size:
            return f"{units.counted(int(seconds // size), unit)} ago"
    return f"{units.counted(int(seconds), 'second')} ago"
