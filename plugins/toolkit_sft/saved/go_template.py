"""Rewrites a chat template in Go's template language, which is the one that Ollama runs.

A Jinja template is a program, so it is not translated. It is run on conversations of marks, and
the text between the marks is kept. The result is then checked on other conversations.
"""

import re
from collections.abc import Callable, Sequence
from itertools import product, takewhile
from operator import eq
from typing import NamedTuple

from toolkit import UserError
from toolkit_sft.data.conversation import Message

Render = Callable[[Sequence[Message]], str]

_SYSTEM, _THOUGHT = "xSYSTEMx", "xREASONx"
_MARK = re.compile(r"xTEXT\d+x")
_SPACE = " \t\n"
_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t"}
_SHOWN_CHARS = 60
# Go's templates have no trim and no arithmetic. `len (slice . 1)` is the index of the last byte.
_TRIMS = {
    "left": '{{ if and . (eq (slice . 0 1) " " "\\t" "\\n" "\\r") }}'
    '{{ template "left" (slice . 1) }}{{ else }}{{ . }}{{ end }}',
    "right": '{{ if and . (eq (slice . (len (slice . 1))) " " "\\t" "\\n" "\\r") }}'
    '{{ template "right" (slice . 0 (len (slice . 1))) }}{{ else }}{{ . }}{{ end }}',
    "both": '{{ if and . (eq (slice . 0 1) " " "\\t" "\\n" "\\r") }}'
    '{{ template "both" (slice . 1) }}{{ else }}{{ template "right" . }}{{ end }}',
}
_STRIPS: dict[str, Callable[[str], str]] = {
    "": str,
    "left": str.lstrip,
    "right": str.rstrip,
    "both": str.strip,
}


class _Slot(NamedTuple):
    """One place for a message: the text before it, and the sides on which it is trimmed."""

    before: str
    trim: str


class _Layout(NamedTuple):
    """The prompt of a conversation with a system message, or of one without."""

    only: _Slot  # A question that is both the first and the last.
    first: _Slot
    answer: _Slot
    reasoned: _Slot  # An answer that has reasoning.
    middle: _Slot
    last: _Slot
    end: str
    system_trim: str

    def written(self, messages: Sequence[Message]) -> str:
        """What the Go template gives for these messages."""
        system = messages[0].content if messages[0].role == "system" else ""
        turns, parts = messages[bool(system) :], []
        for at, message in enumerate(turns):
            if message.role == "assistant":
                slot = self.reasoned if message.reasoning else self.answer
            elif at == len(turns) - 1:
                slot = self.last if at else self.only
            else:
                slot = self.middle if at else self.first
            parts += [slot.before.replace(_THOUGHT, message.reasoning)]
            parts += [_STRIPS[slot.trim](message.content)]
        return "".join([*parts, self.end]).replace(_SYSTEM, _STRIPS[self.system_trim](system))


class GoTemplate:
    """`render` gives the prompt that follows a conversation. `tags` surround a model's reasoning.

    With `trims_answers`, white space at the start of an earlier answer is dropped.
    """

    def __init__(self, render: Render, tags: tuple[str, str] | None, trims_answers: bool) -> None:
        self._render, self._tags, self._trims_answers = render, tags, trims_answers
        self._layouts = {system: self._layout(system) for system in ("", _SYSTEM)}
        if difference := self._difference("{}"):
            raise _inexpressible(difference)

    def spacing_difference(self) -> str | None:
        """Where a prompt would differ if its messages began and ended with white space."""
        return self._difference(f"{_SPACE}{{}}{_SPACE}")

    def fits(self, prompt: str) -> bool:
        """Whether it has the form of a plain question, with no system message."""
        plain = self._layouts[""]
        opens = prompt.startswith((plain.only.before, plain.first.before))
        return opens and prompt.endswith(plain.end)

    def source(self) -> str:
        plain, system = (self._message(layout) for layout in self._layouts.values())
        lines = [
            '{{ $previous := "" }}',
            "{{ range $i, $m := .Messages }}",
            "  {{ $last := eq (len (slice $.Messages $i)) 1 }}",
            # Ollama drops the oldest messages of a long chat, which may leave an answer first.
            '  {{ if or (eq $m.Role "user") (and $previous (eq $m.Role "assistant")) }}',
            *_indented(_indented(_either("$.System", system, plain))),
            "    {{ $previous = $m.Role }}",
            "  {{ end }}",
            "{{ end }}",
            '{{ if eq $previous "user" }}',
            *_indented(_either("$.System", *map(_end, reversed(self._layouts.values())))),
            "{{ end }}",
        ]
        text = "\n".join(lines)
        lines += [
            f'{{{{ define "{name}" }}}}{body}{{{{ end }}}}'
            for name, body in _TRIMS.items()
            if f'template "{name}"' in text or (name == "right" and 'template "both"' in text)
        ]
        if self._tags and not re.search(r'[{}"]', "".join(self._tags)):
            # Ollama looks for this, and then gives its clients the reasoning apart from the answer.
            opening, closing = self._tags
            thought = f"{{{{ if false }}}}{opening}{{{{ .Thinking }}}}{closing}{{{{ end }}}}"
            lines.append(f"{{{{ range .Messages }}}}{thought}{{{{ end }}}}")
        return "\n".join(line.replace("{{", "{{-", 1) for line in lines)

    def _message(self, layout: _Layout) -> list[str]:
        def put(slot: _Slot) -> list[str]:
            return [_go(slot.before, layout) + _value("$m.Content", slot.trim)]

        question = _either(
            "$previous",
            _either("$last", put(layout.last), put(layout.middle)),
            _either("$last", put(layout.only), put(layout.first)),
        )
        earlier = _either("$m.Thinking", put(layout.reasoned), put(layout.answer))
        answer = _either("$last", put(_Slot(layout.end, "")), earlier)  # The model continues it.
        turn = _either('eq $m.Role "user"', question, answer)
        # Ollama joins messages of one role, but not across a system message.
        return _either("eq $m.Role $previous", put(_Slot("\n\n", "")), turn)

    def _layout(self, system: str) -> _Layout:
        (only,), end, system_trim = self._slots(system, 1)
        (first, answer, middle, _, last), *_ = self._slots(system, 5)
        (_, reasoned, *_), *_ = self._slots(system, 5, _THOUGHT if self._tags else "")
        if self._trims_answers:
            answer = answer._replace(trim=_trim(True, answer.trim in ("right", "both")))
        return _Layout(only, first, answer, reasoned, middle, last, end, system_trim)

    def _slots(self, system: str, count: int, thought: str = "") -> tuple[list[_Slot], str, str]:
        """Each message's slot, the text after the last, and how the system message is trimmed."""
        marks = [f"xTEXT{at}x" for at in range(count)]
        text = self._render(_conversation(system, marks, thought))
        if _MARK.findall(text) != marks:
            raise _inexpressible("it repeats, reorders or changes messages")
        *before, end = _MARK.split(text)
        padded = [f"\t{mark}\t" for mark in marks]
        spaced = self._render(_conversation(system and f"\t{system}\t", padded, thought))
        trims = [_trim(f"\t{m}" not in spaced, f"{m}\t" not in spaced) for m in (*marks, system)]
        return [*map(_Slot, before, trims)], end, trims[-1] if system else ""

    def _difference(self, form: str) -> str | None:
        thoughts = ("", "Let me see.") if self._tags else ("",)
        for system, count, thought in product(("", "Be brief."), (1, 3, 5, 9), thoughts):
            texts = [
                f'Line {at} of "{count}",\n\nthe café <b> & {at * "x"}.' for at in range(count)
            ]
            # An answer is as the model wrote it, so only the user's texts are given white space.
            texts = [text if at % 2 else form.format(text) for at, text in enumerate(texts)]
            messages = _conversation(system and form.format(system), texts, thought)
            wanted = self._render(messages)
            given = self._layouts[system and _SYSTEM].written(messages)
            if wanted != given:
                same = sum(takewhile(bool, map(eq, wanted, given)))
                at = max(0, same - _SHOWN_CHARS // 3)
                wanted, given = (repr(text[at : at + _SHOWN_CHARS]) for text in (wanted, given))
                return f"training has {wanted} where Ollama would have {given}"
        return None


def literal(text: str) -> str:
    """An action that writes `text`. Unescaped, a Modelfile would lose some characters."""
    escaped = (_ESCAPES.get(c) or (c if c.isprintable() else f"\\U{ord(c):08x}") for c in text)
    return text and '{{ "' + "".join(escaped) + '" }}'


def _conversation(system: str, texts: Sequence[str], thought: str) -> list[Message]:
    turns = [
        Message("assistant", text, thought) if at % 2 else Message("user", text)
        for at, text in enumerate(texts)
    ]
    return [Message("system", system), *turns] if system else turns


def _trim(left: bool, right: bool) -> str:
    return ("", "left", "right", "both")[left + 2 * right]


def _go(text: str, layout: _Layout) -> str:
    values = {
        _SYSTEM: _value("$.System", layout.system_trim),
        _THOUGHT: _value("$m.Thinking", "both"),
    }
    parts = re.split(f"({_SYSTEM}|{_THOUGHT})", text)
    return "".join(values.get(part) or literal(part) for part in parts)


def _end(layout: _Layout) -> list[str]:
    return [_go(layout.end, layout)] if layout.end else []


def _value(name: str, trim: str) -> str:
    return f'{{{{ template "{trim}" {name} }}}}' if trim else f"{{{{ {name} }}}}"


def _either(condition: str, then: list[str], otherwise: list[str]) -> list[str]:
    if then == otherwise:
        return then
    opening = f"{{{{ if {condition} }}}}"
    return [opening, *_indented(then), "{{ else }}", *_indented(otherwise), "{{ end }}"]


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _inexpressible(why: str) -> UserError:
    return UserError(
        f"The chat template cannot be written for Ollama: {why}.",
        "Export --format gguf, and serve it with llama-server, which runs the template as it is.",
        code="template",
    )
