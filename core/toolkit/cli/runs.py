"""`toolkit runs`, `status`, `stop` and `resume`: from any terminal that sees the run folder."""

import json
import os
import shlex
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from toolkit.api.jobs import Job, is_finished, refuse_if_live, stop_run
from toolkit.cli.output import short_path, show_findings, show_rows, terminal
from toolkit.runs import index
from toolkit.runs.best import EARLY_STOP, Best
from toolkit.runs.events import EXITED, last_completion
from toolkit.runs.folder import RunFolder
from toolkit.runs.status import Status, read_status, with_best
from toolkit.settings import spellings
from toolkit.support import files, units
from toolkit.support.files import is_url, local_path
from toolkit.support.findings import UserError
from toolkit.support.redaction import redact

_TOOLKIT = (sys.executable, "-P", "-m", "toolkit")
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
    places = [local_path(folder) for folder in folders or ()]
    if missing := [place for place in places if not place.is_dir()]:
        raise UserError(f"{missing[0]} is not a folder.", "Check the path.")
    found = {run for place in places for run in index.runs_under(place)}
    bests = {folder: Best.find(folder) for folder in (found if places else index.known_runs())}
    listed = [with_best(read_status(folder), best) for folder, best in bests.items()]
    listed.sort(key=lambda run: run.updated)
    if as_json:
        return print(json.dumps(list(map(asdict, listed)), indent=2))
    if not listed:
        return print("No runs were found. `toolkit list` shows the recipes that start one.")
    rows = [("STATE", "STEP", "LOSS", "BEST HELD-OUT", "UPDATED", "RECIPE", "RUN")]
    for run in listed:
        loss = "-" if run.loss is None else f"{run.loss:.4f}"
        place = short_path(Path(run.folder))
        place = place if place.isprintable() else repr(place)
        best, ago = _briefly(bests[Path(run.folder)]), _ago(run.updated)
        rows.append((run.state, _steps(run), loss, best, ago, run.recipe or "-", place))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def status(run: _Run, as_json: _Json = False) -> None:
    """Show how far a run is, and whether it is live."""
    folder = index.find_run(run)
    if as_json:
        return print(json.dumps(asdict(Job(folder).status()), indent=2))
    return _show(read_status(folder))


def stop(
    run: _Run,
    wait: Annotated[bool, typer.Option(help="Return only once it has saved and ended.")] = True,
) -> None:
    """Ask a run to save after its current step and end. A queued job is cancelled."""
    folder = index.find_run(run)
    live = read_status(folder).live
    nothing = "The run is not live, so there is nothing to stop."
    print("Asked the run to save and stop." if live else nothing, flush=True)
    stop_run(folder, wait, print)
    if wait or not live:
        _show(read_status(folder))


def resume(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run folder, its name, or its mirror's URL.")
    ],
    flags: Annotated[
        list[str] | None,
        typer.Argument(metavar="FLAGS", help="The recipe's flags to change, such as --nproc 4."),
    ] = None,
) -> None:
    """Go on from a run's last good checkpoint, with the settings that it stored.

    It runs in the directory that the run was started from, and relative paths start there.
    A run at a URL is fetched first, into --output-dir if you give one.
    """
    flags = flags or []
    if not is_url(run):
        folder = index.find_run(run)
    else:
        wanted, flags = _take_output_dir(flags)
        if "--dry-run" in flags:  # The plan needs the checkpoint, but a dry run leaves nothing.
            place = files.nearest_existing(wanted.parent) if wanted else Path.cwd()
            with TemporaryDirectory(prefix=".dry-run-", dir=place) as scratch:
                argv = [*_TOOLKIT, *_resuming(_fetch(run, Path(scratch)), flags)]
                raise typer.Exit(subprocess.call(argv))
        folder = _fetch(run, wanted)
    found = read_status(folder)
    if "--dry-run" not in flags:
        refuse_if_live(found, flags)
    if is_finished(found) and not flags:
        early = found.reason == EARLY_STOP
        further = "raise --early-stopping-patience" if early else "add --max-steps N"
        advice = "" if found.reason == EXITED else f" To train it further, {further}."
        print(f"The run is complete.{advice}")
        return _show(found)
    words = _resuming(Path(found.folder), flags)
    os.execv(sys.executable, [*_TOOLKIT, *words])


resume.context_settings = {"ignore_unknown_options": True}  # type: ignore[attr-defined]


def _take_output_dir(flags: list[str]) -> tuple[Path | None, list[str]]:
    """The value of `--output-dir`, and the other flags."""
    folder, rest, words = None, [], iter(flags)
    for word in words:
        name, equals, value = word.partition("=")
        if not (word.startswith("--") and spellings.key(name) == spellings.key("output_dir")):
            rest.append(word)
        elif (value := value if equals else next(words, "")) and not value.startswith("--"):
            folder = local_path(value).absolute()
        else:
            raise UserError("--output-dir needs a value.", "Name a folder.", code="setting")
    return folder, rest


def _fetch(url: str, folder: Path | None) -> Path:
    from toolkit.api.resuming import fetch_run
    from toolkit.plugins.registry import Registry

    def say(text: str) -> None:
        print(redact(text), file=sys.stderr, flush=True)  # Standard output may be for --json.

    return fetch_run(Registry.discover(), url, folder, say)


def _resuming(folder: Path, flags: list[str]) -> list[str]:
    """The arguments of `toolkit recipe`: the stored settings, and then `flags`."""
    import yaml

    from toolkit.api.resuming import enter_run
    from toolkit.plugins.registry import Registry

    changed = (word.partition("=")[0] for word in flags if word.startswith("--"))
    run = enter_run(Registry.discover(), folder, changed)
    show_findings(terminal(stderr=True), run.warnings)
    words = ["recipe", run.recipe.name, *(["--profile", run.profile] if run.profile else [])]
    # A field of several types, such as `str | bool`, has no switch.
    kinds = {name: spellings.value_type(run.recipe.settings, name) for name in run.values}
    in_file = {
        name: value
        for name, value in run.values.items()
        if not spellings.fits_a_flag(value) or (isinstance(value, bool) and kinds[name] is str)
    }
    if in_file:
        config = folder / ".control" / "resume.yaml"
        config.parent.mkdir(exist_ok=True)
        files.write_text(config, yaml.safe_dump(in_file))
        words += ["--config", str(config)]
    words += spellings.as_flags({n: value for n, value in run.values.items() if n not in in_file})
    return [*words, *flags, *(["--", *run.extra_args] if run.extra_args else [])]


def _show(run: Status) -> None:
    folder = short_path(Path(run.folder))
    telling = run.reason and (run.state != "completed" or run.reason == EARLY_STOP)
    why = f" ({run.reason})" if telling else ""
    rows = [
        ("Run", folder),
        ("Recipe", run.recipe),
        ("State", run.state + why),
        ("Step", _steps(run)),
        ("Loss", run.loss is not None and f"{run.loss:.4f}"),
        ("Checkpoint", "none" if run.checkpoint_step is None else f"step {run.checkpoint_step:,}"),
        *best_rows(Path(run.folder)),
        ("Updated", _ago(run.updated)),
        ("Driver", run.pid and f"process {run.pid} on {run.host}"),
        ("Slurm job", run.slurm_job),
    ]
    if run.state == "completed" and RunFolder(Path(run.folder)).final.exists():
        rows.append(model_row(Path(run.folder)))
    if run.state in ("failed", "dead") and (logs := RunFolder(Path(run.folder)).logs).exists():
        rows.append(("Logs", short_path(logs)))
    if not run.live and run.state != "completed" and run.recipe:
        rows.append(("Resume", shlex.join(["toolkit", "resume", folder])))
    show_rows(terminal(), [(label, str(text)) for label, text in rows if text])


def best_rows(folder: Path) -> list[tuple[str, str]]:
    """The row that names the best checkpoint, if there is one."""
    if not (best := Best.find(folder)):
        return []
    text = f"step {best.step:,}, held-out loss {best.loss:.4f}: {short_path(best.path)}"
    return [("Best", "\n".join([text, *best.remarks()]))]


def model_row(folder: Path) -> tuple[str, str]:
    """The row for `final/`. It names the step if the run chose it."""
    step = last_completion(folder).get("final_step")
    held = f", the weights of step {step:,}" if isinstance(step, int) else ""
    return "Model", short_path(RunFolder(folder).final) + held


def _briefly(best: Best | None) -> str:
    if best is None:
        return "-"
    return f"{best.loss:.4f} at {best.step:,}" + " (last is worse)" * best.last_is_worse


def _steps(run: Status) -> str:
    if not run.max_steps:
        return f"{run.step:,}" if run.step else "-"
    return f"{run.step or 0:,}/{run.max_steps:,}"


def _ago(moment: float) -> str:
    seconds = max(0, time.time() - moment)
    for unit, size in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= size:
            return f"{units.counted(int(seconds // size), unit)} ago"
    return f"{units.counted(int(seconds), 'second')} ago"
