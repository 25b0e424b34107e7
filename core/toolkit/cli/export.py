"""`toolkit export`."""

from typing import Annotated, Literal

import typer

from toolkit.cli.output import short_path, terminal
from toolkit.saved.exporting import export_saved
from toolkit.support import files

_SPLIT = "For a format that is split over workers."


def export(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run, a checkpoint, or a model's folder.")
    ],
    format: Annotated[
        str, typer.Option(metavar="NAME", help="hf, merged, gguf, or a plugin's, such as megatron.")
    ],
    output: Annotated[str, typer.Option(metavar="PATH", help="A new folder, or gguf's new file.")],
    tensor_model_parallel_size: Annotated[int, typer.Option(min=1, help=_SPLIT)] = 1,
    pipeline_model_parallel_size: Annotated[int, typer.Option(min=1, help=_SPLIT)] = 1,
    dtype: Annotated[
        Literal["bf16", "fp16", "fp32", "q8_0"] | None,
        typer.Option(help="Default: the weights' own. q8_0 is for gguf."),
    ] = None,
) -> None:
    """Hand a model to other tools: transformers and its servers, llama.cpp, or Megatron."""
    layout = tensor_model_parallel_size, pipeline_model_parallel_size
    saved = export_saved(run, format, output, layout, dtype, terminal(stderr=True).print)
    origin = f", from the checkpoint of step {saved.step:,}" if saved.is_checkpoint else ""
    terminal().print(f"Wrote {short_path(files.local_path(output).resolve())}{origin}")
