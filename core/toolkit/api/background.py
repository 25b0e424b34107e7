"""The process that plans and drives a run for `jobs.py`.

It reads the request from standard input, and replies in JSON lines until the launch. After that it
writes to `logs/driver-N.log`, and no longer depends on its caller.
"""

import atexit
import json
import os
import signal
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from toolkit.api.launching import launch, make_plan
from toolkit.api.resuming import enter_run
from toolkit.planning import plan as planning
from toolkit.plugins.registry import Registry
from toolkit.runs.events import Event
from toolkit.runs.folder import RunFolder
from toolkit.settings import spellings
from toolkit.settings.resolve import Value
from toolkit.slurm.submission import submit
from toolkit.support.findings import Finding, UserError, bad_path
from toolkit.support.redaction import LogMask, redact

_TEXT, _SWITCH = (str, "text"), (bool, "True or False")
# The keywords that are not settings, and what each takes.
_OWN: dict[str, tuple[type, str]] = {
    "profile": _TEXT,
    "config": _TEXT,
    "hardware": _TEXT,
    "extra_args": (list, "a list of words"),
}
_OWN |= dict.fromkeys(("fit", "rehearse", "force"), _SWITCH)


def plan(asked: dict[str, Any]) -> dict[str, Any]:
    return _plan(asked, dry_run=True).as_json()


def _plan(asked: dict[str, Any], dry_run: bool) -> planning.Plan:
    registry, values, warnings = Registry.discover(), asked["keywords"], []
    own: dict[str, Any] = {}
    if "resume" in asked:
        run = enter_run(registry, Path(asked["resume"]), values)
        recipe, warnings, values = run.recipe, run.warnings, run.values | values
        own = {"profile": run.profile, "extra_args": run.extra_args}
    else:
        recipe = registry.find_or_read(str(asked["recipe"]))
    own |= {n: values.pop(n) for n in _OWN if n in values and n not in recipe.settings.model_fields}
    own = {name: value for name, value in own.items() if value not in (None, False)}
    for name, value in own.items():
        if not isinstance(value, _OWN[name][0]):
            raise UserError(f"{name} is {value!r}, but must be {_OWN[name][1]}.", code="setting")
    extra_args = own.pop("extra_args", [])
    flags = tuple(Value(name, value, "flag") for name, value in values.items())
    words = tuple(spellings.as_flags(own | values))
    request = planning.Request(flags=flags, extra_args=(*map(str, extra_args),), words=words, **own)
    if request.only_plans and not dry_run:
        raise UserError("hardware and rehearse only make a plan.", "Give them to toolkit.plan.")
    made = make_plan(registry, recipe, request, dry_run=dry_run)
    made.findings += warnings
    for name, value in values.items() if made.submits else ():
        if not spellings.fits_a_flag(value):
            message = f"{name}={value!r} cannot be written as a flag of the Slurm job."
            fix = "Put it in a recipe file."
            made.findings.insert(0, Finding("error", "setting", message, fix))
    return made


class _Relay:
    """The driver's display: it reports to the caller until the launch, and then to a log."""

    log: Path | None = None

    def __init__(self) -> None:
        self._caller: Any = os.fdopen(os.dup(1), "wb", buffering=0)
        os.dup2(2, 1)  # What plugins print must not land among the replies.
        sys.stdout = sys.stderr  # Line-buffered, so that the log is masked as it is written.

    def reply(self, kind: str, content: object) -> None:
        if self._caller is None:
            return print(content)
        with suppress(BrokenPipeError):
            self._caller.write(json.dumps([kind, content]).encode() + b"\n")

    def say(self, text: str) -> None:
        self.reply("info", redact(text))

    def finding(self, finding: Finding) -> None:
        kind = "info" if finding.severity == "info" else "warning"
        self.reply(kind, redact(f"{finding.message} {finding.fix}".strip()))

    def event(self, event: Event) -> None:
        pass

    def launched(self) -> None:
        if self._caller and self.log:
            with self.log.open("ab") as stream:
                os.dup2(stream.fileno(), 1)
                os.dup2(stream.fileno(), 2)
            self.reply("started", str(self.log.parent.parent))
            self._caller.close()
            self._caller = None


def _drive(asked: dict[str, Any], relay: _Relay) -> None:
    made = _plan(asked, dry_run=False)
    if made.refused or made.run is None:
        raise UserError.of(finding for finding in made.findings if finding.severity == "error")
    for finding in made.findings:
        relay.finding(finding)
    if made.complete or made.submits:
        if not made.complete:
            submit(made)
        return relay.reply("started", str(made.run.folder))
    relay.log = RunFolder(made.run.folder).logs / f"driver-{made.run.settings.node_rank}.log"
    # At exit, since observers, their libraries and a traceback all write after the launch ends.
    atexit.register(LogMask(made.launch.env if made.launch else {}).apply, [relay.log])
    for error in launch(made, relay).errors:
        relay.finding(error)


def main() -> None:
    asked = json.load(sys.stdin.buffer)
    if os.fork():  # The caller reaps this process at once, and so never has a zombie.
        os._exit(0)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    relay = _Relay()
    try:
        _drive(asked, relay)
    except UserError as error:
        relay.reply("refused", [asdict(finding) for finding in error.findings])
    except OSError as error:
        if not error.filename:
            raise
        relay.reply("refused", [asdict(bad_path(error))])
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
