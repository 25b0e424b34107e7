"""`toolkit export`."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from toolkit.cli.output import short_path, terminal
from toolkit.saved.exporting import export_saved
from toolkit.saved.hub import Repository, find_export
from toolkit.support import files
from toolkit.support.findings import UserError

_SPLIT = "For a format that is split over workers."
_FORMATS = "merged, adapter, gguf, ollama, hf, or a plugin's, such as megatron."


def export(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run, a checkpoint, or a model's folder.")
    ],
    format: Annotated[str | None, typer.Option(metavar="NAME", help=_FORMATS)] = None,
    output: Annotated[
        str | None, typer.Option(metavar="PATH", help="A new folder, or gguf's new file.")
    ] = None,
    tensor_model_parallel_size: Annotated[int, typer.Option(min=1, help=_SPLIT)] = 1,
    pipeline_model_parallel_size: Annotated[int, typer.Option(min=1, help=_SPLIT)] = 1,
    dtype: Annotated[
        Literal["bf16", "fp16", "fp32", "q8_0"] | None,
        typer.Option(help="Default: the weights' own. q8_0 is for gguf and ollama."),
    ] = None,
    push_to_hub: Annotated[
        str | None,
        typer.Option(
            metavar="REPO",
            help="Upload to this private repository. With no --format, RUN is an earlier export.",
        ),
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Upload it for all to see.")] = False,
) -> None:
    """Hand a model to other tools: transformers, llama.cpp, Ollama, Megatron, or the hub."""
    layout = tensor_model_parallel_size, pipeline_model_parallel_size
    if public and push_to_hub is None:
        raise UserError("--public is for an upload.", "Add --push-to-hub REPO, or drop the flag.")
    if push_to_hub is not None and (format, output, dtype, layout) == (None, None, None, (1, 1)):
        earlier = find_export(run)
        return _upload(earlier, Repository.checked(push_to_hub, public))
    if format is None:
        raise UserError("--format is missing.", f"Choose from {_FORMATS}")
    if output is None:
        raise UserError("--output is missing.", "Name a new folder, or for gguf a new file.")
    repository = None if push_to_hub is None else Repository.checked(push_to_hub, public)
    saved = export_saved(run, format, output, layout, dtype, terminal(stderr=True).print)
    written = files.local_path(output).resolve()
    origin = f", from the checkpoint of step {saved.step:,}" if saved.is_checkpoint else ""
    terminal().print(f"Wrote {short_path(written)}{origin}")
    if format == "ollama" and (modelfile := written / "Modelfile").exists():
        terminal().print(f"Next: ollama create NAME -f {shlex.quote(short_path(modelfile))}")
    if repository:
        _upload(written, repository)


def _upload(export: Path, repository: Repository) -> None:
    again = ["toolkit", "export", short_path(export), "--push-to-hub", repository.name]
    again += ["--public"] if repository.public else []
    address = repository.upload(export, shlex.join(again), terminal(stderr=True).print)
    terminal().print(
        f"Uploaded to {address}, which is {'public' if repository.public else 'private'}"
    )
