"""From a command line to a plan: settings, every finding, and the command that would launch."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from toolkit.machine.catalog import Hardware
from toolkit.machine.detection import Machine
from toolkit.planning.autofit import choose_savers
from toolkit.planning.capacity import (
    Room,
    Writing,
    check_fit,
    needed_bytes,
    peak_parts,
)
from toolkit.planning.checks import check_launch
from toolkit.planning.defaults import automatic_precision, derive_defaults, resumes_if_possible
from toolkit.plugins.hooks import Hooks
from toolkit.plugins.installed import InstalledRecipe
from toolkit.plugins.recipe import RecipeFile
from toolkit.plugins.registry import CORE
from toolkit.plugins.values import Description, Launch
from toolkit.runs.best import EARLY_STOP, Evaluations
from toolkit.runs.changes import changed_settings
from toolkit.runs.checkpoints import Checkpoint, find_checkpoint, list_checkpoints
from toolkit.runs.events import EXITED, last_finish
from toolkit.runs.folder import RUN_FILE, lacks_final
from toolkit.runs.run import Run, read_run_file
from toolkit.runs.slurm_job import own_job
from toolkit.settings import resolve
from toolkit.settings.common import WARM_UPS, Settings, redefines, warmup_count
from toolkit.settings.roles import MEMORY_SAVERS, with_role
from toolkit.settings.spellings import key, value_type
from toolkit.support.decoding import Notify
from toolkit.support.files import local_path, user_path
from toolkit.support.findings import Finding, Scope, UserError, has_errors
from toolkit.support.redaction import redact, redact_env, redact_texts

if TYPE_CHECKING:
    from toolkit.planning.rehearsal import Rehearsal

LOCAL = "local"
DETECTED = "found on this machine"  # The source of a device that was `auto`.
_SEVERITIES = ("error", "warning", "info")


@dataclass(frozen=True)
class Request:
    """What the user asked for. Only its settings are stored with the run."""

    profile: str | None = None
    config: str | Path | None = None
    flags: tuple[resolve.Value, ...] = ()
    extra_args: tuple[str, ...] = ()
    mistakes: tuple[Finding, ...] = ()  # Command-line arguments that could not be parsed.
    words: tuple[str, ...] = ()  # The request as a command line, each flag and value as one word.
    may_fall_back: bool = True  # A bare command with no accelerator becomes the local profile.
    hardware: str | None = None
    fit: bool = False
    rehearse: bool = False
    force: bool = False
    dry_run: bool = False

    @property
    def only_plans(self) -> bool:
        return self.hardware is not None or self.rehearse

    def given(self, settings: type[Settings], notify: Notify) -> list[resolve.Value]:
        """The values of --config, the environment and the flags, lowest precedence first."""
        if self.config == "":
            raise UserError("--config is empty.", "Is a shell variable unset?", code="config")
        config = resolve.from_config(local_path(self.config), notify) if self.config else []
        return [*config, *resolve.from_environment(settings, os.environ), *self.flags]


@dataclass
class Plan:
    recipe: InstalledRecipe
    machine: Machine
    hooks: Hooks
    request: Request
    profile: str | None
    run: Run[Settings] | None = None
    sources: dict[str, str] = field(default_factory=dict)
    description: Description = field(default_factory=Description)
    launch: Launch | None = None
    findings: list[Finding] = field(default_factory=list)
    hardware: Hardware | None = None
    fitted: dict[str, Any] = field(default_factory=dict)
    rehearsal: "Rehearsal | None" = None
    batch_script: str | None = None  # For sbatch, if the plan is to submit the run.
    fallback: Finding | None = None  # Says that a bare command has become the local profile.
    complete: bool = False  # `--resume-from-checkpoint auto` has found nothing left to do.

    @property
    def refused(self) -> bool:
        return has_errors(self.findings)

    @property
    def misread(self) -> bool:
        """Whether a setting was invalid or unknown, so that showing the plan would mislead."""
        return has_errors(self.findings, ["settings"])

    @property
    def submits(self) -> bool:
        return bool(self.run and self.run.options.slurm and not own_job())

    def drop_findings(self, *scopes: Scope) -> None:
        self.findings = [finding for finding in self.findings if finding.scope not in scopes]

    def estimate(self, settings: Settings) -> int:
        """A worker's peak bytes if the run had these settings."""
        assert self.run
        with redirect_stdout(sys.stderr):
            run = replace(self.run, settings=settings)
            about = self.hooks.call.describe(run=run, machine=self.machine)
        return needed_bytes(settings, about) or sys.maxsize

    def as_json(self, slurm_job: str | None = None) -> dict[str, Any]:
        settings, launch, about = self.run and self.run.settings, self.launch, self.description
        writing = self.run and Writing.of(self.run, about)
        of_loop = settings if settings and settings.uses_loop else None
        return {
            "recipe": self.recipe.lineage[0].name if self.recipe.base else self.recipe.name,
            "profile": self.profile or self.recipe.profile_for_hooks(None),
            "engine": of_loop and of_loop.engine,
            "settings": settings and redact_texts(settings.model_dump(mode="json")),
            "parameters": {
                "total": self.description.total_parameters,
                "trainable": self.description.trainable_parameters,
            },
            "world_size": settings and settings.world_size,
            "global_batch_size": of_loop and of_loop.global_batch_size,
            "memory_per_device_bytes": settings and needed_bytes(settings, about),
            "memory_parts": (settings and peak_parts(settings, about)) or None,
            "disk_bytes": writing and writing.total_bytes,
            "fitted": self.fitted,
            "rehearsal": self.rehearsal and self.rehearsal.model_dump(exclude={"findings"}),
            "findings": [asdict(finding) for finding in self.findings],
            "launch": launch
            and {
                "argv": redact_texts([redact(word, launch.env) for word in launch.argv]),
                "env": redact_env(launch.env),
            },
            **({"slurm": {"script": self.batch_script, "job": slurm_job}} if self.submits else {}),
        }


def build_plan(recipe: InstalledRecipe, hooks: Hooks, request: Request, machine: Machine) -> Plan:
    plan = Plan(recipe, machine, hooks, request, request.profile, findings=[*request.mistakes])
    try:
        run = _resolve(plan)
    except UserError as error:
        plan.findings += error.findings
        return plan
    plan.run = _derive(plan, run)  # The folder must be derived before a checkpoint is looked for.
    if automatic := resumes_if_possible(run):
        run = _decide_auto(plan, run, plan.run.folder)
        plan.run = _derive(plan, run)
    if resume := _find_resume(plan, plan.run):
        plan.run = _derive(plan, replace(run, resume=resume))
    plan.run = _save_memory(plan, plan.run)
    _check(plan, plan.run)
    if automatic and _is_complete(plan.run):
        plan.complete = True
        plan.drop_findings("folder", "disk")
        if not plan.run.resume:  # Its checkpoints were deleted, so nothing has compared settings.
            with _guarded(plan, "preflight", CORE):
                stored = read_run_file(plan.run.folder / RUN_FILE)
                plan.findings += changed_settings(plan.run, stored["settings"])
    return plan


def by_severity(findings: Iterable[Finding]) -> list[Finding]:
    """Errors first, without duplicates, since several hooks may report the same problem."""
    return sorted(dict.fromkeys(findings), key=lambda finding: _SEVERITIES.index(finding.severity))


def _resolve(plan: Plan) -> Run[Settings]:
    recipe, request = plan.recipe, plan.request
    plan.findings += recipe.warnings
    given = request.given(recipe.settings, plan.findings.append)
    profile = request.profile or recipe.profile_for_hooks(None)
    bare = not (profile or request.mistakes or request.extra_args) and all(
        value.key == "output_dir" for value in (*recipe.layers(None), *given) if value.given
    )
    data_files = filter(None, map(recipe.values.get, recipe.settings.data_settings))
    if (
        bare
        and not any(user_path(name).exists() for name in data_files)
        and request.may_fall_back
        and not request.only_plans
        and not plan.machine.accelerators
        and LOCAL in recipe.profiles
    ):
        plan.profile = LOCAL
        message = "This machine has no accelerator, so this runs the local profile: a small model."
        if plan.machine.accelerator_problem:
            message += f" {plan.machine.accelerator_problem}"
        plan.fallback = Finding("warning", "local-profile", message)

    layers = recipe.layers(plan.profile) + given
    resolved = resolve.resolve(recipe.settings, layers, _stored_settings(layers))
    plan.sources = resolved.sources
    plan.findings += resolved.findings
    # Store the run under the recipe that the file extends, so it resumes without the file.
    name = (recipe.base or recipe).name
    profile = recipe.profile_for_hooks(plan.profile)
    run = Run(
        name,
        resolved.settings,
        profile,
        resolved.given,
        request.extra_args,
        dry_run=request.dry_run,
    )
    return _with_one_warm_up(plan, run, recipe.layers(plan.profile), given)


def _with_one_warm_up(
    plan: Plan, run: Run[Settings], recipe: list[resolve.Value], request: list[resolve.Value]
) -> Run[Settings]:
    """Of a count and a fraction, the request's outranks a recipe file's, and that a recipe's."""
    if warmup_count(run.settings) is None:
        return run
    kind = type(run.settings)
    ranks = {v.key: int(v.given) for v in resolve.under_field_names(kind, recipe, [])}
    ranks |= {v.key: 2 for v in resolve.under_field_names(kind, request, [])}
    count, fraction = (ranks.get(name, -1) for name in WARM_UPS)
    if count == fraction > 0 and run.settings.lr_warmup_fraction:
        sources = [plan.sources[name] for name in WARM_UPS]
        where = [f" (from {source})" * (source != "flag") for source in sources]
        message = f"--warmup-steps{where[0]} and --lr-warmup-fraction{where[1]} are both given."
        plan.findings.append(Finding("error", "setting", message, "Keep one of the two."))
    if count < fraction:
        return _with_values(plan, run, {"lr_warmup_iters": (None, "for --lr-warmup-fraction")})
    return _with_values(plan, run, {"lr_warmup_fraction": (0.0, "for --warmup-steps")})


def _stored_settings(values: Iterable[resolve.Value]) -> dict[str, Any]:
    """The settings of the run that `--output-dir` holds, if any."""
    folders = [value.value for value in values if key(value.key) == key("output_dir")]
    with suppress(UserError, IndexError, TypeError, ValueError):
        return dict(read_run_file(user_path(folders[-1]) / RUN_FILE)["settings"])
    return {}


def _derive(plan: Plan, run: Run[Settings]) -> Run[Settings]:
    if run.settings.device == "auto":
        known = get_args(value_type(type(run.settings), "device"))
        device = next((a.kind for a in plan.machine.accelerators if a.kind in known), "cpu")
        run = _with_values(plan, run, {"device": (device, DETECTED)})
    automatic = run.settings.precision == "auto" and not redefines(run.settings, "precision")
    if automatic:
        run = replace(run, given=run.given - {"precision"})  # An engine may know better.
        run = _with_automatic_precision(plan, run)
    if isinstance(file := plan.recipe.lineage[0], RecipeFile) and run.settings.output_dir is None:
        derived = derive_defaults(replace(run, recipe=file.name, profile=plan.profile))
        run = _with_values(plan, run, {"output_dir": derived["output_dir"]})
    for plugin, derive in plan.hooks.each("derive_settings"):
        with _guarded(plan, "derive_settings", plugin):
            for derived in derive(run=run, machine=plan.machine):
                free = {name: entry for name, entry in derived.items() if name not in run.given}
                run = _with_values(plan, run, free)
                automatic = automatic and "precision" not in free
                if automatic and "device" in free:
                    run = _with_automatic_precision(plan, run)
    return run


def _with_automatic_precision(plan: Plan, run: Run[Settings]) -> Run[Settings]:
    precision, reason = automatic_precision(run, plan.machine)
    plan.sources["precision"] = reason
    return _with_values(plan, run, {"precision": (precision, reason)})


def _save_memory(plan: Plan, run: Run[Settings]) -> Run[Settings]:
    """Sets the memory savers that the user left unset. With no estimate, they stay as they are."""
    extensions = (v for r in plan.recipe.lineage[:-1] for v in (r.values, *r.profiles.values()))
    chosen = run.given.union(*extensions)
    savers = with_role(type(run.settings), *MEMORY_SAVERS, implied=False)
    free = [name for name in savers if name not in chosen]
    if not (free and (room := Room.find(run.settings, plan.machine))):
        return run
    with suppress(Exception), redirect_stdout(sys.stderr):  # `_check` reports a failing `describe`.
        if plan.hooks.call.describe(run=run, machine=plan.machine).peak_memory_parts:
            # `--fit` first tries smaller micro-batches, which cost less.
            needed = (
                [] if plan.request.fit else choose_savers(run.settings, free, room, plan.estimate)
            )
            values = dict.fromkeys(free, (False, "since memory has room"))
            return _with_values(
                plan, run, values | dict.fromkeys(needed, (True, "to fit in memory"))
            )
    return run


def _with_values(
    plan: Plan, run: Run[Settings], derived: dict[str, tuple[Any, str]]
) -> Run[Settings]:
    values = run.settings.model_dump()
    now = dict(run.settings) | values  # A dump can leave out a setting that is unset.
    changed = {name: entry for name, entry in derived.items() if entry[0] != now[name]}
    layers = [resolve.Value(name, value, "recipe") for name, value in values.items()]
    layers += [resolve.Value(name, value, reason) for name, (value, reason) in changed.items()]
    resolved = resolve.resolve(type(run.settings), layers)
    plan.findings += resolved.findings
    plan.sources.update({name: reason for name, (_, reason) in changed.items()})
    return replace(run, settings=resolved.settings)


def _decide_auto(plan: Plan, run: Run[Settings], folder: Path) -> Run[Settings]:
    start = "latest" if list_checkpoints(folder) else None
    return _with_values(plan, run, {"resume_from_checkpoint": (start, "from auto")})


def _is_complete(run: Run[Settings]) -> bool:
    """Whether the folder already holds the end that these settings would reach."""
    finish, options = last_finish(run.folder) or {}, run.options
    if finish.get("reason") == EXITED:
        return True
    if finish.get("status") != "completed" or lacks_final(run.folder, finish.get("step")):
        return False
    if ("final_step" in finish) != options.load_best_model_at_end:
        return False
    if finish.get("step") == run.settings.max_steps:
        return True
    stopped_early = finish.get("reason") == EARLY_STOP
    return stopped_early and Evaluations.of_run(run.folder).exhaust(options.early_stopping_patience)


def _find_resume(plan: Plan, run: Run[Settings]) -> Checkpoint | None:
    if wanted := run.settings.resume_from_checkpoint:
        with _guarded(plan, "preflight", CORE):
            # Only node 0 verifies checksums. The other nodes adopt its choice.
            return find_checkpoint(wanted, run.folder, checksums=run.settings.node_rank == 0)
    return None


def _check(plan: Plan, run: Run[Settings]) -> None:
    for plugin, preflight in plan.hooks.each("preflight"):
        with _guarded(plan, "preflight", plugin):
            for findings in preflight(run=run, machine=plan.machine):
                plan.findings += [_expect(finding, Finding) for finding in findings]
    with _guarded(plan, "describe"):
        if described := plan.hooks.call.describe(run=run, machine=plan.machine):
            plan.findings += check_fit(run, plan.machine, _expect(described, Description))
            plan.description = described
    with _guarded(plan, "build_launcher"):
        plan.launch = _expect(plan.hooks.call.build_launcher(run=run, machine=plan.machine), Launch)
    if plan.launch:
        plan.findings += check_launch(run, plan.launch)


def _expect(value: object, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"it returned a {type(value).__name__}, not a toolkit.{kind.__name__}")
    return value


@contextmanager
def _guarded(plan: Plan, hook: str, plugin: str | None = None) -> Iterator[None]:
    """A hook's exception becomes a finding, and what it prints stays out of our JSON."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        plan.findings += plan.hooks.explain(hook, error, plugin)
