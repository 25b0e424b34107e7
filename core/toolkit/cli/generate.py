"""`toolkit generate`."""

import math
import sys
from typing import Annotated, Literal, TextIO

import typer

from toolkit.machine.detection import detect_machine
from toolkit.plugins.values import Generation
from toolkit.saved.opening import choose_device, open_saved, refuse_if_damaged
from toolkit.support.findings import UserError


def generate(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run, a checkpoint, or a model's folder.")
    ],
    prompt: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Text to continue, or for a fine-tune, to answer."),
    ] = None,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A fine-tune's system message.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="For a BitTransformer, bytes.")] = 256,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0 is greedy. Default: the model's own.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Fixes the sample.")] = 0,
    device: Annotated[Literal["auto", "cpu", "cuda"], typer.Option(help="Where to run.")] = "auto",
) -> None:
    """Stream text from a run's newest model, or from any checkpoint."""
    if temperature is not None and not math.isfinite(temperature):
        raise UserError(f"--temperature {temperature} is not a finite number.", "Try 0 or 1.")
    for flag, text in (("--prompt", prompt), ("--system", system)):
        if text and any("\ud800" <= character <= "\udfff" for character in text):
            raise UserError(f"{flag} is not valid UTF-8.", "Convert it, as with iconv.")
    opened, screen = open_saved(run), _Screen(sys.stdout)
    saved = opened.saved
    where = choose_device(saved, device, detect_machine(), screen.say)
    if saved.is_checkpoint:
        refuse_if_damaged(saved.path)
        screen.say(f"From the checkpoint of step {saved.step:,}.")
    asked = Generation(
        prompt, screen.write, screen.say, max_tokens, temperature, seed, system, where
    )
    try:
        done = opened.call("generate_text", saved=saved, generation=asked)
    finally:
        screen.end_line()
    if not done and saved.run:
        fix = "A plugin offers it through the hook generate_text."
        raise UserError(f"The recipe {saved.run.recipe} does not generate text.", fix)
    if not done:
        fix = "Give a run, its final/, a checkpoint, or a Hugging Face folder."
        raise UserError(f"{run} holds no model that a plugin generates from.", fix)


class _Screen:
    """The text goes to standard output, and remarks go between its lines, to standard error."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._in_line = stream, False

    def write(self, text: str) -> None:
        if self._stream.isatty():  # A terminal would act on generated control characters.
            text = "".join("\ufffd" if _is_control(c) else c for c in text)
        if text:
            print(text, end="", file=self._stream, flush=True)
            self._in_line = not text.endswith("\n")

    def say(self, remark: str) -> None:
        self.end_line()
        print(remark, file=sys.stderr)

    def end_line(self) -> None:
        if self._in_line:
            self.write("\n")


def _is_control(character: str) -> bool:
    return (character < " " or "\x7f" <= character <= "\x9f") and character not in "\n\t"
