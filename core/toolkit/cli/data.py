"""`toolkit data`."""

from collections import ChainMap
from functools import cached_property
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from toolkit.cli.app import as_command
from toolkit.cli.output import show_findings, terminal
from toolkit.plugins.registry import Registry
from toolkit.support.files import local_path
from toolkit.support.findings import Finding, UserError, has_errors


class _WithPlugins(TyperGroup):
    """Plugins are loaded only once the command line has reached `data`."""

    @cached_property
    def _added(self) -> dict[str, Any]:
        added = ChainMap(*(dict(plugin.data_commands) for plugin in Registry.discover().usable))
        return {name: as_command(name, function) for name, function in added.items()}

    def list_commands(self, ctx: Any) -> list[str]:
        return sorted({*super().list_commands(ctx), *self._added})

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        return super().get_command(ctx, cmd_name) or self._added.get(cmd_name)


app = typer.Typer(cls=_WithPlugins, help="Check and prepare training data.", no_args_is_help=True)


@app.command()
def preprocess(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...", help="Text, JSONL or Parquet files, folders, or hub datasets."
        ),
    ],
    tokenizer: Annotated[str, typer.Option(help="A Hugging Face folder or hub name.")],
    output_prefix: Annotated[str, typer.Option(help="Writes PREFIX_text_document.bin and .idx.")],
    json_key: Annotated[str, typer.Option(help="The key or column that holds the text.")] = "text",
    append_eod: Annotated[
        bool, typer.Option("--append-eod", help="End each document with the EOS token.")
    ] = False,
) -> None:
    """Tokenize text into Megatron's .bin and .idx files."""
    from toolkit.data import Text, Tokenizer
    from toolkit.data.indexed import SUFFIX
    from toolkit.data.tokenizing import tokenize

    console = terminal()
    texts: list[Text] = []
    findings: list[Finding] = []
    for name in inputs:
        try:
            texts.append(Text.find(name, json_key))
            findings += texts[-1].check()
        except UserError as error:
            findings += error.findings
    try:
        loaded = Tokenizer.load(tokenizer)
    except UserError as error:
        findings += error.findings
    if has_errors(findings):
        raise UserError.of(findings)
    show_findings(console, findings)
    shown = {finding.message for finding in findings}

    def say(line: str) -> None:
        if line not in shown:
            console.print(line)

    prefix = local_path(output_prefix + SUFFIX)
    if old := [name for end in (".bin", ".idx") if local_path(name := f"{prefix}{end}").exists()]:
        console.print(f"This replaces {' and '.join(old)}, once the new files are complete.")
    tokenize(texts, loaded, prefix, say, append_eod)
    console.print(f"Wrote {prefix}.bin and {prefix}.idx")
