"""`toolkit generate`, and what `toolkit chat` shares with it."""

import gc
import math
import sys
from tempfile import TemporaryDirectory
from typing import Annotated, Literal, TextIO

import typer

from toolkit.machine.detection import detect_machine
from toolkit.plugins.values import Generation
from toolkit.saved.comparison import adopted, open_other
from toolkit.saved.hub import located
from toolkit.saved.opening import Opened, choose_device, open_saved, refuse_if_damaged
from toolkit.support.findings import UserError


def _finite(temperature: float | None) -> float | None:
    if temperature is not None and not math.isfinite(temperature):
        raise UserError(f"--temperature {temperature} is not a finite number.", "Try 0 or 1.")
    return temperature


Model = Annotated[
    str, typer.Argument(metavar="RUN", help="A run, a checkpoint, a model's folder or a hub name.")
]
Others = Annotated[
    list[str] | None,
    typer.Option(
        metavar="MODEL", help="Give the same input to base, or to any other RUN. May be repeated."
    ),
]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A fine-tune's system message.")]
MaxTokens = Annotated[int, typer.Option(min=1, help="In one answer. For a BitTransformer, bytes.")]
Temperature = Annotated[
    float | None,
    typer.Option(min=0, callback=_finite, help="0 is greedy. Default: the model's own."),
]
Seed = Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Fixes the sample.")]
Device = Annotated[Literal["auto", "cpu", "cuda"], typer.Option(help="Where to run.")]


def generate(
    run: Model,
    prompt: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Text to continue, or for a fine-tune, to answer."),
    ] = None,
    system: System = None,
    max_tokens: MaxTokens = 256,
    temperature: Temperature = None,
    seed: Seed = 0,
    device: Device = "auto",
    compare: Others = None,
) -> None:
    """Stream text from a run's newest model, or from any other model."""
    refuse_if_not_utf8("--prompt", prompt)
    refuse_if_not_utf8("--system", system)
    screen = Screen(sys.stdout)
    opened, where = open_for_sampling(run, device, screen)
    others = {name: open_other(name, screen.say) for name in compare or ()}
    asked = Generation(
        prompt, screen.write, screen.say, max_tokens, temperature, seed, system, where
    )
    if others:
        screen.say(f"== {run}")
    _stream(run, opened, asked, screen)
    for name, other in others.items():
        gc.collect()  # One model at a time is in memory.
        screen.say(f"== {name}")
        with TemporaryDirectory(prefix="toolkit-") as scratch:
            _stream(name, adopted(other, opened, scratch, screen.say), asked, screen)


def open_for_sampling(name: str, device: str, screen: "Screen") -> tuple[Opened, str]:
    """The model, and the device to run it on."""
    opened = open_saved(located(name, screen.say))
    where = choose_device(opened.saved, device, detect_machine(), screen.say)
    if opened.saved.is_checkpoint:
        refuse_if_damaged(opened.saved.path)
        screen.say(f"From the checkpoint of step {opened.saved.step:,}.")
    return opened, where


def refuse_if_not_utf8(what: str, text: str | None) -> None:
    if text and any("\ud800" <= character <= "\udfff" for character in text):
        raise UserError(f"{what} is not valid UTF-8.", "Convert it, as with iconv.")


def _stream(name: str, opened: Opened, asked: Generation, screen: "Screen") -> None:
    saved = opened.saved
    try:
        done = opened.call("generate_text", saved=saved, generation=asked)
    finally:
        screen.end_line()
    if not done and saved.run:
        fix = "A plugin offers it through the hook generate_text."
        raise UserError(f"The recipe {saved.run.recipe} does not generate text.", fix)
    if not done:
        fix = "Give a run, its final/, a checkpoint, or a Hugging Face folder."
        raise UserError(f"{name} holds no model that a plugin generates from.", fix)


class Screen:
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
