"""The add-on's hooks. A run that has no mirror does not import fsspec."""

import json
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from toolkit import Checkpoint, Finding, Outcome, Run, Settings, UserError, hookimpl, open_run
from toolkit_mirror.settings import MirrorSettings, typed_url

if TYPE_CHECKING:
    from toolkit_mirror.background import Mirror

TOOLKIT_API_VERSION = 1

_mirrors: dict[Path, "Mirror"] = {}


@hookimpl
def register_settings() -> type[Settings]:
    return MirrorSettings


@hookimpl
def register_commands() -> dict[str, Callable[..., None]]:
    return {"mirror": mirror}


@hookimpl
def preflight(run: Run[MirrorSettings]) -> list[Finding]:
    if not (url := run.settings.mirror_to) or run.settings.node_rank:  # Only node 0 copies.
        return []
    from toolkit_mirror.index import Receipt, index_to_extend
    from toolkit_mirror.store import Store, StoreError
    from toolkit_mirror.upload import check_start

    try:
        index = index_to_extend(store := Store(url), run.folder)
        findings = []
        if run.resume or not run.settings.resume_from_checkpoint:  # Else core has refused it.
            start = run.resume.step if run.resume else None
            findings = check_start(store, index, run.folder, start)
        store.test_writing(leave_no_folder=run.dry_run)
    except UserError as error:
        found = replace(error.findings[0], scope="folder")
        found = replace(found, message=f"--mirror-to: {found.message}")
        # An outage must not keep a run from going on, as when Slurm requeues it.
        if isinstance(error, StoreError) and run.resume and Receipt.read(run.folder).revisions:
            fix = f"{found.fix} The run goes on, and the copy is retried."
            found = replace(found, severity="warning", fix=fix)
        return [found]
    return findings


@hookimpl
def on_metrics(run: Run[MirrorSettings]) -> None:
    _mirror_of(run)  # It claims the store, and copies prepared/, ahead of the first checkpoint.


@hookimpl
def on_checkpoint(run: Run[MirrorSettings], checkpoint: Checkpoint) -> Future[None] | None:
    return found.copy(checkpoint) if (found := _mirror_of(run)) else None


@hookimpl(trylast=True)  # It waits for the store, and other plugins should not.
def on_finish(run: Run[MirrorSettings], outcome: Outcome) -> None:
    if found := _mirror_of(run):
        from toolkit_mirror.upload import History

        if History.of(run.folder).ended:  # Else this is an earlier launch's end, replayed.
            found.finish(outcome.status == "failed")


@hookimpl(trylast=True)  # It takes any URL, so an add-on for one kind of URL goes first.
def fetch_run(url: str, folder: Path | None, say: Callable[[str], None]) -> Path:
    from toolkit_mirror.fetch import fetch

    return fetch(typed_url(url, "The URL"), folder, say)


def mirror(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or just its name.")],
    to: Annotated[
        str | None, typer.Option(metavar="URL", help="Where to. Default: the run's --mirror-to.")
    ] = None,
) -> None:
    """Copy to a run's mirror whatever is missing there."""
    from toolkit_mirror.background import damage_error
    from toolkit_mirror.index import RUN_FILE
    from toolkit_mirror.store import Store
    from toolkit_mirror.upload import Upload

    folder = open_run(run).folder
    try:
        stored = json.loads((folder / RUN_FILE).read_bytes())
        settings, given = dict(stored["settings"]), "keep_checkpoints" in stored["given"]
    except (OSError, ValueError, KeyError, TypeError):
        message = f"{folder / RUN_FILE} is missing or damaged."
        raise UserError(message, "Give a run that has been launched.", code="run") from None
    if (url := settings.get("mirror_to") if to is None else to) is None:
        raise UserError(f"{folder} has no --mirror-to.", "Give --to URL.", code="mirror")
    store = Store(typed_url(url, "--to"))
    keep = settings.get("keep_checkpoints") or (0 if given else None)
    if damaged := Upload(store, folder, keep, say=print).run():
        raise damage_error(damaged)
    print(f"{store.url} is up to date.")


def _mirror_of(run: Run[MirrorSettings]) -> "Mirror | None":
    if (url := run.settings.mirror_to) and run.folder not in _mirrors:
        from toolkit_mirror.background import Mirror

        _mirrors[run.folder] = Mirror(run, url)
    return _mirrors.get(run.folder)
