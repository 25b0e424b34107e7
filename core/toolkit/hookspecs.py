"""The hooks. An entry point in the group `toolkit.plugins` names a module that implements some.

A run calls its plugins in this order: add-ons (plugins with no recipes), the recipe's own plugin,
the plugins of the recipes that it extends, and core. An implementation may omit arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from concurrent.futures import Future

    from toolkit import (
        Checkpoint,
        Description,
        Export,
        Family,
        Finding,
        Generation,
        Launch,
        Machine,
        Metrics,
        Objective,
        Outcome,
        Recipe,
        Run,
        SavedModel,
        Settings,
        Task,
        Worker,
    )

API_VERSION = 1
"""A plugin may declare the version that it needs as `TOOLKIT_API_VERSION`."""

hookspec = pluggy.HookspecMarker("toolkit")
hookimpl = pluggy.HookimplMarker("toolkit")


# In the driver, before launch. Import no framework here.


@hookspec
def register_recipes() -> list[Recipe] | None:
    """The recipes that this plugin owns."""


@hookspec
def register_settings() -> type[Settings] | None:
    """An add-on's own settings. Each field becomes a flag of every recipe: `run.settings.NAME`.

    Every field needs a default, and a name that core and other add-ons do not use. If a recipe has
    a setting of the same name, the add-on is left out of that recipe's runs, with a warning.
    """


@hookspec
def register_schedules() -> Mapping[str, Callable[[float], float]] | None:
    """An add-on's values for `--lr-decay-style`, by name.

    Each function maps the fraction of the decay completed, from 0 to 1, to the learning rate's
    position in its range: 1 is `--learning-rate`, and 0 is `--min-lr`.
    """


@hookspec
def register_families() -> list[Family] | None:
    """More model families for `pretrain` and the recipes that extend it."""


@hookspec
def register_commands() -> Mapping[str, Callable[..., None]] | None:
    """Extra `toolkit` commands by name, as Typer functions. Of core's, only `chat` gives way."""


@hookspec
def register_export_formats() -> list[str] | None:
    """More values for `toolkit export --format`, which this plugin's `export_model` writes."""


@hookspec
def register_data_commands() -> Mapping[str, Callable[..., None]] | None:
    """Subcommands of `toolkit data` by name, each a function with Typer's annotations."""


@hookspec
def register_trackers() -> list[str] | None:
    """The `--report-to` names that this add-on handles. A name that none handles is refused.

    The add-on's observers act when `run.trackers` holds one of them.
    """


@hookspec(firstresult=True)
def fetch_run(url: str, folder: Path | None, say: Callable[[str], None]) -> Path | None:
    """For `toolkit resume URL`: make a run folder from the URL, and return its path.

    Only add-ons are asked, and the first result wins. Return None for a URL that is not yours.
    `folder` is where the run must go, or None to choose. Raise `UserError` rather than overwrite.
    """


@hookspec
def derive_settings(run: Run[Any], machine: Machine) -> Mapping[str, tuple[Any, str]] | None:
    """Settings that follow from others, as `{name: (value, reason)}`.

    The plan shows each with its reason. A setting that the user gave is never replaced. On a
    resume it runs twice: before the checkpoint is chosen, and again with `run.resume` set.
    """


@hookspec
def preflight(run: Run[Any], machine: Machine) -> list[Finding] | None:
    """Every problem that can be found before launch. It runs in dry runs too, so write nothing."""


@hookspec(firstresult=True)
def describe(run: Run[Any], machine: Machine) -> Description | None:
    """What the plan says about the model and the data. The first result wins."""


@hookspec(firstresult=True)
def build_launcher(run: Run[Any], machine: Machine) -> Launch | None:
    """The command that starts the workers. The first result wins.

    Core's is torchrun, or `run.worker_argv` itself if there is one worker.

    It is called for the plan, with `run.prepared` empty, and again just before the launch.
    """


@hookspec
def prepare(run: Run[Any], say: Callable[[str], None]) -> Mapping[str, Any] | None:
    """Slow work that must happen once before launch, such as tokenizing. Dry runs skip it.

    `say` shows a line of progress. The result must be JSON values; workers find it in
    `run.prepared`. A resume compares two keys with the checkpoint's: `data_fingerprint`, and
    `input_digests`, which maps "data", or a setting's name, to the `content_digest` of its files.
    """


# In each worker.


@hookspec(firstresult=True)
def build_model(run: Run[Any], worker: Worker) -> Any:
    """The model, or None to leave it to the next plugin."""


@hookspec(firstresult=True)
def build_objective(run: Run[Any]) -> Objective | None:
    """The loss of a recipe that extends `lora-dpo` or `lora-kto`. The first result wins."""


@hookspec(firstresult=True)
def build_task(
    run: Run[Any], worker: Worker, model: Any, objective: Objective | None
) -> Task | None:
    """The task that trains `model`, given `build_objective`'s result. The first result wins."""


@hookspec(firstresult=True)
def run_trainer(
    run: Run[Any],
    worker: Worker,
    emit: Callable[[Mapping[str, Any]], None],
    progress: Callable[[], None],
    stop_request: Callable[[], str | None],
) -> Outcome | None:
    """All of a worker's work, if its settings' `uses_loop` is False. The first result wins.

    On rank 0, `emit` writes a `metrics`, `eval`, `checkpoint` or `finding` event. Core writes
    `start`, and `finish` once every worker has returned "completed" or "stopped". To fail, raise
    `UserError`, with the code "worker" if a restart may help. A run in which no worker of a node
    calls `progress` for `--hang-timeout` is ended. `stop_request` gives the reason to stop, if any.
    A `checkpoint` event's `keep` is the default for `--keep-checkpoints`, and any event's
    `max_steps` is the run's length.
    """


# Observers, on a thread of the driver. One that raises or is slow never stops training. If the
# driver is killed, the resume replays the events, so some may arrive twice.


@hookspec
def on_metrics(run: Run[Any], metrics: Metrics) -> None:
    """A training step was logged."""


@hookspec
def on_eval(run: Run[Any], metrics: Metrics) -> None:
    """An evaluation ended."""


@hookspec
def on_checkpoint(run: Run[Any], checkpoint: Checkpoint) -> Future[Any] | None:
    """A checkpoint is complete on disk. If this raises, it is kept and delivered again later.

    For slow work, return a `concurrent.futures.Future`, so that other observers do not wait. The
    checkpoint is kept until that succeeds, and a failure counts as if this had raised. The driver
    does not wait for it before it exits, so wait in `on_finish`.
    """


@hookspec
def on_finish(run: Run[Any], outcome: Outcome) -> None:
    """The run completed, stopped or failed. Its `report.html` has been written."""


# After training. All are optional, and the first result wins.


@hookspec(firstresult=True)
def export_model(export: Export) -> bool | None:
    """For `toolkit export`: write the model and return True, or None to leave it to the next.

    The format "merged" is a whole model that transformers opens. Core adds the model card to it,
    and makes GGUF from it. For "ollama", write only a `Modelfile` that is `FROM ./model.gguf`, or
    leave that to the plugin that reads the merged model.
    """


@hookspec(firstresult=True)
def generate_text(saved: SavedModel, generation: Generation) -> bool | None:
    """For `toolkit generate`: write the text and return True, or None to leave it to the next.

    It may import a framework. Like `export_model`, it is also asked about folders that belong to no
    run (`saved.run` is None), which may be another plugin's.
    """


@hookspec(firstresult=True)
def open_chat(
    saved: SavedModel, device: str
) -> Callable[[Sequence[Mapping[str, str]], Generation], None] | None:
    """For `toolkit chat`: load the model, and return a function that answers one turn.

    That function gets the messages so far, each with a `role` and a `content`, and writes its
    answer through the `Generation`. Return None for a model that is not this plugin's.
    """


@hookspec(firstresult=True)
def adopt_model(
    saved: SavedModel | None, like: SavedModel | None, scratch: Path, say: Callable[[str], None]
) -> SavedModel | None:
    """Return `saved` with a made-up run, of an installed recipe whose hooks then handle it.

    For `--compare`, that run should read the same data as the run of `like`, and a `saved` of None
    stands for the base model of `like`. For `toolkit eval` on a model that belongs to no run,
    `like` is None. `scratch` is an empty folder that lasts as long as the result is in use.
    """


@hookspec(firstresult=True)
def prepare_evaluation(
    saved: SavedModel, run: Run[Any], data: str | None, say: Callable[[str], None]
) -> Run[Any] | None:
    """For `toolkit eval`: return `dataclasses.replace(run, ...)`, set up for evaluating `data`.

    `run` has one worker and an empty scratch folder. `build_model` and `build_task` get the result.
    `prepare` is skipped if its `prepared` has a `data_fingerprint`. Weights are loaded from its
    `resume`, if that is set. If no plugin answers, `prepare` is called and `--data` is refused.
    """


@hookspec(firstresult=True)
def score_answers(
    saved: SavedModel, run: Run[Any], count: int, say: Callable[[str], None]
) -> Mapping[str, float] | None:
    """For `toolkit eval`: metrics from generating answers to at most `count` held-out samples.

    It is called with the run that was just evaluated, in the same process.
    """
