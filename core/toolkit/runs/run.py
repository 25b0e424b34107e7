"""One run: what hooks receive, and `run.json`, which is all that a worker is given."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Generic, TypeVar

from toolkit.runs.checkpoints import Checkpoint, checkpoint_path, write_manifest
from toolkit.runs.folder import FINAL, RUN_FILE
from toolkit.settings.common import RunOptions, Settings
from toolkit.settings.spellings import flag
from toolkit.support import files, ownership
from toolkit.support.files import local_path
from toolkit.support.findings import Finding
from toolkit.support.redaction import redact_values, unset_secrets, with_references, with_secrets

FORMAT_VERSION = 1
_LIBRARIES = (
    "training-toolkit",
    "torch",
    "transformers",
    "peft",
    "bitsandbytes",
    "tokenizers",
    "safetensors",
    "numpy",
)

SettingsT = TypeVar("SettingsT", bound=Settings, covariant=True)


@dataclass(frozen=True)
class Run(Generic[SettingsT]):
    """One run, as hooks receive it.

    Attributes:
        recipe: The recipe's name.
        settings: An instance of the recipe's settings class.
        profile: The value of `--profile`.
        given: The names of the settings that the user gave, and not the recipe or a default.
        extra_args: What followed `--` on the command line, for a launcher that starts an external
            trainer.
        resume: The checkpoint that this launch starts from.
        prepared: What the `prepare` hooks returned.
        dry_run: Whether it is only being planned, so that a hook should download little.
    """

    recipe: str
    settings: SettingsT
    profile: str | None = None
    given: frozenset[str] = frozenset()
    extra_args: tuple[str, ...] = ()
    resume: Checkpoint | None = None
    prepared: Mapping[str, Any] = field(default_factory=dict)
    dry_run: bool = False

    @property
    def folder(self) -> Path:
        """The run folder, as an absolute path."""
        return local_path(self.settings.output_dir or "").absolute()

    @property
    def options(self) -> RunOptions:
        """Core's options, such as `hang_timeout`, even if the recipe has a setting of that name."""
        return RunOptions.of(self.settings)

    @property
    def trackers(self) -> tuple[str, ...]:
        """The names in `--report-to`. Empty if the recipe has its own setting of that name."""
        return self.options.report_to

    @property
    def worker_argv(self) -> list[str]:
        """The command that a launcher runs once for each worker."""
        # -P: a file in the user's folder must not shadow a package.
        return [sys.executable, "-P", "-m", "toolkit.training.worker", str(self.folder / RUN_FILE)]

    def shareable_settings(self) -> dict[str, Any]:
        """The settings as JSON values, with secrets and URLs' credentials masked."""
        return redact_values(self.settings.model_dump(mode="json"))

    def add_checkpoint(self, step: int, written: Path) -> Checkpoint:
        """For an external trainer: move the complete folder `written` into `checkpoints/`."""
        seal_checkpoint(self, step, written)
        path = checkpoint_path(self.folder, step)
        path.parent.mkdir(exist_ok=True)
        ownership.publish(self.folder, written, path)
        return Checkpoint(step, path)

    def add_final(self, written: Path) -> None:
        """For an external trainer: make the complete folder `written` the run's `final/`."""
        ownership.publish(self.folder, written, self.folder / FINAL)


def merged(prepared: Mapping[str, Any], result: Mapping[str, Any]) -> dict[str, Any]:
    """Add one `prepare` hook's result. It adds to `input_digests`, and replaces any other key."""
    digests = {**prepared.get("input_digests", {}), **result.get("input_digests", {})}
    return {**prepared, **result, **({"input_digests": digests} if digests else {})}


def seal_checkpoint(run: Run[Settings], step: int, folder: Path, **more: Any) -> None:
    """Write the manifest, which records what a resume compares, once all else is in `folder`."""
    facts = {
        "recipe": run.recipe,
        "settings": with_references(run.settings.model_dump(mode="json")),
        "add_on_settings": _add_on_settings(run.settings),
        "data_fingerprint": run.prepared.get("data_fingerprint"),
        "prepared": with_references(dict(run.prepared)),
    }
    write_manifest(folder, step, facts | more)


def library_versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": sys.version.split()[0]}
    for name in _LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = None
    with suppress(metadata.PackageNotFoundError):  # An extra, so its absence is no fault.
        versions["mindspore"] = metadata.version("mindspore")
    return versions


def write_run_file(run: Run[Settings], plugin: str) -> None:
    stored = {
        "format_version": FORMAT_VERSION,
        "recipe": run.recipe,
        "plugin": plugin,
        "profile": run.profile,
        "settings": with_references(run.settings.model_dump(mode="json")),
        "add_on_settings": _add_on_settings(run.settings),
        "given": sorted(run.given),
        "extra_args": with_references(run.extra_args),
        "working_directory": str(Path.cwd()),  # What relative paths in the settings start from.
        "resume": run.resume and {"step": run.resume.step, "path": str(run.resume.path)},
        "data_fingerprint": run.prepared.get("data_fingerprint"),
        "prepared": with_references(dict(run.prepared)),
        "versions": library_versions(),
    }
    files.write_json(run.folder / RUN_FILE, stored)


def read_run_file(path: Path) -> dict[str, Any]:
    with files.read_versioned(path, FORMAT_VERSION, "recipe", "plugin", "settings") as stored:
        return with_secrets(stored)


def missing_secrets(run: Run[Settings]) -> Iterator[Finding]:
    """Errors for the stored settings that refer to a secret variable which is not set here."""
    values = {flag(name): value for name, value in run.settings.model_dump(mode="json").items()}
    for name, value in {**values, "What follows --": run.extra_args}.items():
        for variable in unset_secrets(value):
            message = f"{name} held the value of ${variable}, which is not stored and is not set."
            yield Finding("error", "secret", message, f"Export {variable} on every node.")


def restore_run(
    path: Path, stored: Mapping[str, Any], settings: type[SettingsT], node_rank: int
) -> Run[SettingsT]:
    resume = stored["resume"]
    # Node 0 wrote the file, and the folder may have been moved since.
    here = {"output_dir": str(path.parent), "node_rank": node_rank}
    return Run(
        recipe=stored["recipe"],
        settings=settings.model_validate({**known_settings(stored, settings), **here}),
        profile=stored["profile"],
        given=frozenset(stored["given"]),
        extra_args=tuple(stored["extra_args"]),
        resume=Checkpoint(resume["step"], Path(resume["path"])) if resume else None,
        prepared=stored["prepared"],
    )


def known_settings(stored: Mapping[str, Any], settings: type[Settings]) -> dict[str, Any]:
    """The settings in a run file or a manifest, without those of uninstalled add-ons."""
    values, here = dict(stored["settings"]), {*settings._add_on_fields}
    if values.get("lr_decay_style") in settings._schedules:
        here.add("lr_decay_style")
    gone = {*stored.get("add_on_settings", ())} - here
    return {name: value for name, value in values.items() if name not in gone}


def _add_on_settings(settings: Settings) -> list[str]:
    scheduled = settings.lr_decay_style in settings._schedules
    return [*settings._add_on_fields, *["lr_decay_style"] * scheduled]
