"""`toolkit data check`: how a file of examples is read."""

import shlex
from typing import Annotated, Literal

import typer


def check(
    file: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Files, folders or hub datasets.")
    ],
    model_name: Annotated[
        str | None, typer.Option(help="Apply this model's template, and count its tokens.")
    ] = None,
    dev_file: Annotated[str | None, typer.Option(help="Check it too, and its overlap.")] = None,
    prompt_field: Annotated[str | None, typer.Option(help="The prompt's key or column.")] = None,
    completion_field: Annotated[
        str | None, typer.Option(help="The answer's key or column.")
    ] = None,
    text_field: Annotated[str | None, typer.Option(help="The key or column of raw text.")] = None,
    chat_template: Annotated[
        str | None,
        typer.Option(help="A Jinja file, or builtin:alpaca, in place of the model's own."),
    ] = None,
    max_length: Annotated[int | None, typer.Option(min=2, help="As in the recipe.")] = None,
    max_prompt_length: Annotated[int | None, typer.Option(min=1, help="As in the recipe.")] = None,
    max_completion_length: Annotated[
        int | None, typer.Option(min=1, help="As in the recipe.")
    ] = None,
    truncate: Annotated[
        Literal["middle", "head", "tail"], typer.Option(help="The part that a long prompt loses.")
    ] = "middle",
    skip_invalid: Annotated[
        bool, typer.Option("--skip-invalid", help="Count bad rows, and still exit with 0.")
    ] = False,
    recipe: Annotated[
        Literal["qwen-lora-sft", "lora-dpo", "lora-kto"] | None,
        typer.Option(help="Read the rows as this recipe does. Default: the one that they suit."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show how fine-tuning reads a file: its layout, lengths, problems and an example."""
    from toolkit_sft.data.check_view import show

    given = {
        "train_file": shlex.join(file) if file[1:] else file[0],
        "model_name": model_name,
        "dev_file": dev_file,
        "prompt_field": prompt_field,
        "completion_field": completion_field,
        "text_field": text_field,
        "chat_template": chat_template,
        "max_length": max_length,
        "max_prompt_length": max_prompt_length,
        "max_completion_length": max_completion_length,
        "truncate": truncate,
        "skip_invalid": skip_invalid,
    }
    given = {name: value for name, value in given.items() if value is not None}
    raise typer.Exit(show(given, as_json, recipe))
