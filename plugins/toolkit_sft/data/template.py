"""Applies the model's chat template, and splits its output into prompt and completion."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from itertools import takewhile
from typing import Any

from toolkit import UserError
from toolkit_sft.data import plain_text
from toolkit_sft.data.conversation import BadRow, Conversation, Message, ToolCall

_PLAIN = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content | trim }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
_OTHER = "Give a working one with --chat-template."
_ANOTHER = "Pass another --chat-template"
_MARK = "xMARKx"
_ASK = Message("user", "Hello")
_THINKING: tuple[dict[str, bool], ...] = ({}, {"enable_thinking": True}, {"enable_thinking": False})

Tools = Sequence[dict[str, Any]]


def plain_template(tokenizer: Any) -> str:
    """A template for a model that has none. It starts with BOS if the tokenizer adds BOS."""
    starts_with_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    return "{{ bos_token }}" * starts_with_bos + _PLAIN


@cache
def _dated(template: str) -> str:
    """Replaces `strftime_now` with a fixed date, since a resume must see the same tokens."""
    now = r"""strftime_now\((["'])(.*?)\1\)"""
    return re.sub(now, lambda call: json.dumps(datetime(2025, 1, 1).strftime(call[2])), template)


class Template:
    """Probes which features the template supports: most silently drop the ones they lack."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._reasoning_key, self._arguments_as_text = "reasoning_content", False
        try:
            after = self._render([_ASK, Message("assistant", _MARK)], (), False).partition(_MARK)
        except BadRow as error:
            raise UserError(
                f"Given a greeting, {error.problem}.", _OTHER, code="template"
            ) from None
        if not after[1]:
            raise UserError("The chat template does not write answers.", _OTHER, code="template")
        added = [t for t in tokenizer.added_tokens_decoder.values() if t.content.strip()]
        self._added = {token.content for token in added}
        self.special_tokens = tuple(token.content for token in added if token.special)
        self.end_of_turn = self._first_ending(after[2])
        self.lacks = {
            feature
            for feature, works in (
                (plain_text.SYSTEM, self._writes_system),
                (plain_text.TOOLS, self._writes_tools),
                (plain_text.REASONING, self._writes_reasoning),
            )
            if not works()
        }

    def split(self, context: Sequence[Message], answer: Message, tools: Tools) -> tuple[str, str]:
        """The prompt, and the completion up to and with its end-of-turn token."""
        adapted = plain_text.adapt(Conversation((*context, answer), tuple(tools)), self.lacks)
        *before, last = adapted.messages
        prompt, completion = self._split(before, last, adapted.tools)
        if prompt.rstrip().endswith("<think>") and "</think>" not in completion:
            # The prompt opens a block that the template never closes, and strips from answers.
            thought = last.content.rpartition("</think>")[0].strip().removeprefix("<think>").strip()
            completion = f"{thought}\n</think>\n\n{completion.lstrip()}"
        written = "".join(completion.split())
        if any(
            "".join(part.split()) not in written for part in re.split("</?think>", last.content)
        ):
            raise BadRow("the chat template drops a part of the answer", _ANOTHER)
        text, ending, _ = completion.rpartition(self.end_of_turn)
        if not ending:  # A tool call may end with a token of its own, or a turn with none.
            text = completion.rstrip()
            own = last.tool_calls and text.endswith(self.special_tokens)
            ending = "" if own else self.end_of_turn
        if not text.strip():
            raise BadRow("the chat template writes nothing for an answer")
        return prompt, text + ending

    def _split(self, context: Sequence[Message], answer: Message, tools: Tools) -> tuple[str, str]:
        thought = answer.reasoning.strip()[:20]
        for options in _THINKING:
            prompt = self._render(context, tools, True, **options)
            whole = self._render([*context, answer], tools, False, **options)
            if whole.startswith(prompt) and thought in whole[len(prompt) :]:
                return prompt, whole[len(prompt) :]
        # The template renders the prompt differently for inference than before an answer.
        prompt = self._render(context, tools, True)
        whole = self._render([*context, answer], tools, False)
        marked = self._render([*context, Message("assistant", _MARK)], tools, False)
        pairs = zip(whole, marked.rpartition(_MARK)[0], strict=False)
        start = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        # Back up to the start of a tag if the texts diverge inside it, as <think> and <tool> do.
        near = whole[max(0, start - 40) : start]
        start -= len(cut[0]) if (cut := re.search(r"<[^<>\s]*$", near)) else 0
        if thought not in whole[start:]:
            raise BadRow("the chat template drops the reasoning", _ANOTHER)
        return prompt, whole[start:]

    def _render(
        self, messages: Sequence[Message], tools: Tools, is_prompt: bool, **options: bool
    ) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                [self._as_dict(message) for message in messages],
                tools=list(tools) or None,
                add_generation_prompt=is_prompt,
                tokenize=False,
                chat_template=_dated(self._tokenizer.get_chat_template(tools=list(tools) or None)),
                **options,
            )
        except Exception as error:  # A template is a program, and fails in any way.
            reason = " ".join(str(error).split()).rstrip(".")[:200]
            raise BadRow(f"the chat template fails on it ({reason})") from None

    def _as_dict(self, message: Message) -> dict[str, Any]:
        fields: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.reasoning:
            fields[self._reasoning_key] = message.reasoning
        if message.answers:
            fields |= {"name": message.answers.name, "tool_call_id": message.answers.id}
        for call in message.tool_calls:
            text = self._arguments_as_text and json.dumps(call.arguments, ensure_ascii=False)
            function = {"name": call.name, "arguments": text or call.arguments}
            entry = {"type": "function", "id": call.id, "function": function}
            fields.setdefault("tool_calls", []).append(entry)
        return fields

    def _first_ending(self, after_answer: str) -> str:
        """The first added token after an answer, or EOS if that comes straight after it."""
        eos = self._tokenizer.eos_token
        found = sorted((after_answer.find(t), -len(t), t) for t in self._added if t in after_answer)
        if not found and not eos:
            message = "Neither the chat template nor the tokenizer has a token that ends a turn."
            raise UserError(message, "Set eos_token in tokenizer_config.json.", code="template")
        return eos if not found or (eos and found[0][2] + eos in after_answer) else found[0][2]

    def _writes_system(self) -> bool:
        with suppress(BadRow):
            return _MARK in self._render([Message("system", _MARK), _ASK], (), True)
        return False

    def _writes_reasoning(self) -> bool:
        for key in ("reasoning_content", "thinking", "reasoning"):
            self._reasoning_key = key
            with suppress(BadRow):
                self._split([_ASK], Message("assistant", "Hi", reasoning=_MARK), ())
                return True
        return False

    def _writes_tools(self) -> bool:
        schema = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}}
        function = {"name": "look", "description": _MARK, "parameters": schema}
        tools = [{"type": "function", "function": function}]
        call = ToolCall("look", {"key": _MARK}, "call00100")
        calling = Message("assistant", "", tool_calls=(call,))
        result = Message("tool", f"Result {_MARK}", answers=call)
        for as_text in (False, True):
            self._arguments_as_text = as_text
            with suppress(BadRow):
                prompt, completion = self._split([_ASK], calling, tools)
                later = self._render([_ASK, calling, result], tools, True)
                written = _MARK in prompt and _MARK in completion and result.content in later
                if written and repr(call.arguments) not in completion:  # JSON, not Python.
                    return True
        return False
