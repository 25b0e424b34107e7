"""`toolkit chat`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from importlib import import_module

from toolkit.cli.generate import (
    Device,
    MaxTokens,
    Model,
    Screen,
    Seed,
    System,
    Temperature,
    open_for_sampling,
    refuse_if_not_utf8,
)
from toolkit.cli.output import show_findings, terminal
from toolkit.plugins.values import Generation
from toolkit.support.findings import UserError

_RESET = "/reset"
_KEYS = f"Ctrl+C ends an answer, {_RESET} starts again, Ctrl+D leaves. End a line with \\ to go on."

Messages = list[dict[str, str]]


def chat(
    run: Model,
    system: System = None,
    max_tokens: MaxTokens = 1024,
    temperature: Temperature = None,
    seed: Seed = 0,
    device: Device = "auto",
) -> None:
    """Talk to a fine-tune, in the template that it was trained with. Piped, a line is a turn."""
    refuse_if_not_utf8("--system", system)
    screen = Screen(sys.stdout)
    opened, where = open_for_sampling(run, device, screen)
    if not (answer := opened.call("open_chat", saved=opened.saved, device=where)):
        what = (
            f"The recipe {opened.saved.run.recipe} trains" if opened.saved.run else f"{run} holds"
        )
        fix = "`toolkit generate` continues text. To chat, give a fine-tune or an instruct model."
        raise UserError(f"{what} no chat model.", fix)
    hooks = next(hooks for hooks in opened.candidates if hooks.call.open_chat.get_hookimpls())

    def ask(messages: Messages, generation: Generation) -> None:
        with opened.blaming(hooks, "open_chat"):
            answer(messages, generation)

    sampling = Generation(
        None, screen.write, screen.say, max_tokens, temperature, seed, None, where
    )
    conversation = _Conversation(ask, sampling, system, screen)
    (_at_terminal if sys.stdin.isatty() else _from_pipe)(conversation, screen)


class _Conversation:
    def __init__(
        self,
        ask: Callable[[Messages, Generation], None],
        sampling: Generation,
        system: str | None,
        screen: Screen,
    ) -> None:
        self._ask, self._sampling, self._screen = ask, sampling, screen
        self._opening: Messages = [{"role": "system", "content": system}] if system else []
        self._exchanges: Messages = []

    def take(self, line: str) -> None:
        if line.strip() == _RESET:
            self._exchanges.clear()
            self._screen.say("The conversation starts again.")
        elif line.strip():
            refuse_if_not_utf8("The message", line)
            self._answer({"role": "user", "content": line})

    def _answer(self, question: dict[str, str]) -> None:
        """An interrupted answer is kept as far as it got. A turn with no answer is forgotten."""
        pieces: list[str] = []

        def write(text: str) -> None:
            pieces.append(text)
            self._screen.write(text)

        seed = self._sampling.seed + len(self._exchanges) // 2
        try:
            messages = [*self._opening, *self._exchanges, question]
            self._ask(messages, replace(self._sampling, write=write, seed=seed))
            if not pieces:
                self._screen.write("\n")  # So that every turn has a line of output.
        finally:
            self._screen.end_line()
            if (answer := "".join(pieces)).strip():
                self._exchanges += [question, {"role": "assistant", "content": answer}]


def _from_pipe(conversation: _Conversation, screen: Screen) -> None:
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            conversation.take(line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n"))
        except UserError as error:
            placed = (replace(f, message=f"Line {number}: {f.message}") for f in error.findings)
            raise UserError.of(placed) from None


def _at_terminal(conversation: _Conversation, screen: Screen) -> None:
    import_module("readline")  # It gives `input` line editing and a history.
    sys.stdin.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    screen.say(_KEYS)
    while True:
        try:
            conversation.take("\n".join(_typed_lines()))
        except UserError as error:
            show_findings(terminal(stderr=True), error.findings)
        except KeyboardInterrupt:
            screen.say("")
        except EOFError:
            return screen.say("")


def _typed_lines() -> Iterator[str]:
    with redirect_stdout(sys.stdout if sys.stdout.isatty() else sys.stderr):
        line = input(">>> ")
        while line.endswith("\\"):
            yield line[:-1]
            line = input("... ")
    yield line
