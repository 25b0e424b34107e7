"""Applies the model's chat template, and splits its output into prompt and completion."""

import inspect
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

from toolkit import UserError
from toolkit_sft.data import omissions, plain_text
from toolkit_sft.data.conversation import BadRow, Conversation, Message, ToolCall

_PLAIN = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content | trim }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
ALPACA = "builtin:alpaca"
# Stanford Alpaca's prompt. Its first sentence depends on whether the row has an input.
_ALPACA = (
    "{% set turns = messages | selectattr('role', 'in', ['user', 'assistant']) | list %}"
    "Below is an instruction that describes a task"
    "{% if turns and '\\n\\n### Input:\\n' in turns[0].content %}"
    ", paired with an input that provides further context{% endif %}"
    ". Write a response that appropriately completes the request."
    "{% for message in turns %}{% if message.role == 'user' %}"
    "{{ '\\n\\n### Instruction:\\n' + message.content }}"
    "{% else %}{{ '\\n\\n### Response:\\n' + message.content + eos_token }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}{{ '\\n\\n### Response:\\n' }}{% endif %}"
)
_OTHER = "Give a working one with --chat-template."
_THINKING, _NOT_THINKING = {"enable_thinking": True}, {"enable_thinking": False}

_MARK, _CONTEXT = "xMARKx", "xCONTEXTx"
_ASK, _REPLY = Message("user", "Hello"), Message("assistant", _MARK)
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}}
_FUNCTION = {"name": "look", "description": "xTOOLx", "parameters": _SCHEMA}
_TOOLS = ({"type": "function", "function": _FUNCTION},)
_CALL = ToolCall("look", {"key": _MARK}, "call00100")
_CALLING = Message("assistant", "", tool_calls=(_CALL,))
_RESULT = Message("tool", "xRESULTx", answers=_CALL)


class Turn(NamedTuple):
    prompt: str
    completion: str  # Up to and with the token that ends the turn.
    omits: bool  # Whether the prompt lacks some text that is in no earlier turn either.


class _Ending(NamedTuple):
    written: str  # The token with which the template ends a conversation's last turn, if any.
    generated: str  # What the model must write in its place.


def plain_template(tokenizer: Any, name: str | None = None) -> str:
    """Alpaca's, or one for a model that has none. It starts with BOS if the tokenizer adds BOS."""
    starts_with_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    return "{{ bos_token }}" * starts_with_bos + (_ALPACA if name == ALPACA else _PLAIN)


@cache
def _dated(template: str) -> str:
    """Replaces `strftime_now` with a fixed date, since a resume must see the same tokens."""
    now = r"""strftime_now\((["'])(.*?)\1\)"""
    return re.sub(now, lambda call: json.dumps(datetime(2025, 1, 1).strftime(call[2])), template)


class Template:
    """Probes which features the template supports: most silently drop the ones they lack."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters}
        self._reasoning_key, self._arguments_as_text = "reasoning_content", False
        self._content_as_parts = self._hides_empty_content = False
        self._shapes: dict[str, bool] = {}
        added = [t for t in tokenizer.added_tokens_decoder.values() if t.content.strip()]
        self.special_tokens = tuple(token.content for token in added if token.special)
        longest_first = sorted((token.content for token in added), key=len, reverse=True)
        self._token = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._check_greeting()
        self._after_answer = self._answer_ending()
        self.end_of_turn = self._after_answer.generated.lstrip()
        self.lacks = {
            feature
            for feature, works in (
                (plain_text.SYSTEM, self._writes_system),
                (plain_text.LATER_SYSTEM, self._writes_later_system),
                (plain_text.TOOLS, self._writes_tools),
                (plain_text.REASONING, self._writes_reasoning),
            )
            if not works()
        }
        self._after_call = self._after_answer
        if plain_text.TOOLS not in self.lacks:
            self._hides_empty_content = self._writes_empty_content()
            self._after_call = self._call_ending()

    def split(self, conversation: Conversation) -> Turn:
        """The turn of the last message. Losing a part of it, or a whole message, is a `BadRow`."""
        if reserved := self._reserved & conversation.options.keys():
            raise BadRow(f'"chat_template_kwargs" cannot set "{min(reserved)}"', "Remove it")
        conversation = plain_text.adapt(conversation, self.lacks)
        if (shape := omissions.shape(conversation)) not in self._shapes:
            self._shapes[shape] = self._check_shape(conversation)
        prompt, completion = self._turn(conversation)
        omits = (
            self._shapes[shape]
            or any(omissions.lost_roles(conversation.messages[:-1], prompt))
            or omissions.loses_definitions(conversation, prompt)
            or any(name not in str(self._tokenizer.chat_template) for name in conversation.options)
        )
        return Turn(prompt, completion, omits)

    def _check_shape(self, conversation: Conversation) -> bool:
        """Whether an untrained reply loses text, as its reasoning does in most templates."""
        messages = omissions.marked(conversation.messages)
        prompt, _ = self._turn(replace(conversation, messages=messages))
        lost = {*omissions.lost_roles(messages[:-1], prompt)}
        if roles := lost - {"assistant"}:
            problem = f'the chat template drops a message from "{min(roles)}"'
            raise BadRow(problem, omissions.ANOTHER)
        return bool(lost)

    def _turn(self, conversation: Conversation) -> tuple[str, str]:
        answer = conversation.messages[-1]
        prompt, completion = self._split(conversation)
        if prompt.rstrip().endswith("<think>") and "</think>" not in completion:
            # The prompt opens a block that the template never closes, and strips from answers.
            thought = answer.content.rpartition("</think>")[0].strip().removeprefix("<think>")
            completion = f"{thought.strip()}\n</think>\n\n{completion.lstrip()}"
        ending = self._after_call if answer.tool_calls else self._after_answer
        is_ended = ending.written and ending.written in completion
        text = completion.rpartition(ending.written)[0] if is_ended else completion.rstrip()
        omissions.check_answer(answer, text + ending.generated)
        if not text.strip():
            raise BadRow("the chat template writes nothing for an answer")
        return prompt, text + ending.generated

    def _split(self, conversation: Conversation) -> tuple[str, str]:
        """Prefers the mode, thinking or not, whose prompt the written answer continues."""
        *context, answer = conversation.messages
        modes: tuple[dict[str, bool], ...] = ({}, _NOT_THINKING)
        if answer.reasoning:
            modes = (_THINKING, {})
        elif "</think>" in answer.content:
            modes = ({}, _THINKING)
        tools, thought = conversation.tools, answer.reasoning.strip()[:20]
        completions: dict[str, str] = {}
        for mode in modes:
            options = mode | conversation.options
            if (prompt := self._render(context, tools, True, options)) in completions:
                continue
            whole = self._render(conversation.messages, tools, False, options)
            is_exact, completion = whole.startswith(prompt), whole[len(prompt) :]
            if not is_exact:
                is_exact, completion = self._align(replace(conversation, options=options))
            if thought in completion:
                if is_exact:
                    return prompt, completion
                completions[prompt] = completion
        if not completions:
            raise BadRow("the chat template drops the reasoning", omissions.ANOTHER)
        return next(iter(completions.items()))

    def _align(self, conversation: Conversation) -> tuple[bool, str]:
        """Whether the answer continues the end of its prompt, and its text from there on.

        A template may rewrite earlier turns once an answer follows, so only what comes after the
        context's last text is compared. A prompt may also end with more, such as "<think>".
        """
        *context, answer = conversation.messages
        tools, options = conversation.tools, conversation.options
        marked = omissions.marked(context, _CONTEXT)
        opening, written = (
            self._render(messages, tools, is_prompt, options).rpartition(_CONTEXT)[2]
            for messages, is_prompt in ((marked, True), ((*marked, answer), False))
        )
        if written.startswith(opening):
            return True, written[len(opening) :]
        pairs = zip(opening, written, strict=False)
        start = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        # Back up to the start of a tag if the texts diverge inside it, as <think> and <tool> do.
        start -= len(cut[0]) if (cut := re.search(r"<[^<>\s]*$", written[:start][-40:])) else 0
        return False, written[start:]

    def _render(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]] = (),
        is_prompt: bool = False,
        options: dict[str, Any] | None = None,
    ) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                [self._as_dict(message) for message in messages],
                tools=list(tools) or None,
                add_generation_prompt=is_prompt,
                tokenize=False,
                chat_template=_dated(self._tokenizer.get_chat_template(tools=list(tools) or None)),
                **options or {},
            )
        except Exception as error:  # A template is a program, and fails in any way.
            reason = " ".join(str(error).split()).rstrip(".")[:200]
            raise BadRow(f"the chat template fails on it ({reason})") from None

    def _as_dict(self, message: Message) -> dict[str, Any]:
        fields: dict[str, Any] = {"role": message.role, "content": message.content}
        if self._content_as_parts:
            fields["content"] = [{"type": "text", "text": message.content}]
        if self._hides_empty_content and message.tool_calls and not message.content:
            del fields["content"]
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

    def _check_greeting(self) -> None:
        problems = []
        for as_parts in (False, True):  # Some vision models' templates read only lists of parts.
            self._content_as_parts = as_parts
            try:
                if _MARK in (text := self._render([_ASK, _REPLY])) and repr(_MARK) not in text:
                    return
                problems.append("The chat template does not write answers.")
            except BadRow as error:
                problems.append(f"Given a greeting, {error.problem}.")
        raise UserError(problems[0], _OTHER, code="template")

    def _after_mark(self, *messages: Message) -> str:
        tools = _TOOLS if messages[0].tool_calls else ()
        with suppress(BadRow):
            is_prompt = messages[-1].role != "assistant"
            return self._render([_ASK, *messages], tools, is_prompt).rpartition(_MARK)[2]
        return ""

    def _answer_ending(self) -> _Ending:
        eos = self._tokenizer.eos_token
        last, followed = self._after_mark(_REPLY), self._after_mark(_REPLY, _ASK)
        if not (run := re.search(f"(?:{self._token.pattern})+", last)):
            # GLM's turns have no ending: the model stops by writing the next speaker's token.
            if generated := self._next_token(followed, last.rstrip()) or eos:
                return _Ending("", generated)
            message = "Neither the chat template nor the tokenizer has a token that ends a turn."
            raise UserError(message, "Set eos_token in tokenizer_config.json.", code="template")
        tokens = self._token.findall(run[0])
        if tokens[1:] and tokens[-1] == eos and run[0] not in followed:
            tokens.pop()  # That EOS ends the conversation, and the turn has ended before it.
        if eos in tokens:
            return _Ending(eos, eos)
        # If text follows the run, its later tokens begin the next turn.
        token = tokens[0] if last[run.end() :].strip() else tokens[-1]
        return _Ending(token, token)

    def _call_ending(self) -> _Ending:
        """A turn of tool calls ends with the token that the template writes before a result."""
        last, followed = self._after_mark(_CALLING), self._after_mark(_CALLING, _RESULT)
        written, usual = self._after_answer
        if written and written in last:
            call = last.rpartition(written)[0]
            return _Ending(written, self._next_token(followed, call) or usual)
        own = self._token.findall(last)[-1:]
        if written and own and own[0] in self.special_tokens and last.rstrip().endswith(own[0]):
            return _Ending(own[0], own[0])
        return _Ending("", self._next_token(followed, last.rstrip()) or usual)

    def _next_token(self, text: str, before: str) -> str:
        """The added token that comes straight after `before` in `text`, with any space between."""
        found = re.compile(rf"\s*(?:{self._token.pattern})").match(text, len(before))
        return found[0] if found and text.startswith(before) else ""

    def _writes_system(self) -> bool:
        with suppress(BadRow):
            return _MARK in self._render([Message("system", _MARK), _ASK], (), True)
        return False

    def _writes_later_system(self) -> bool:
        system = Message("system", _MARK)
        with suppress(BadRow):
            marked = omissions.marked([system, system, _ASK, _REPLY, system, _ASK])
            prompt = self._render(marked, (), True)
            return all(message.content in prompt for message in marked)
        return False

    def _writes_empty_content(self) -> bool:
        """Whether a call's empty text gets marks of its own, which a model would not generate."""
        texts = []
        with suppress(BadRow):
            for hides in (False, True):
                self._hides_empty_content = hides
                texts.append(self._render([_ASK, _CALLING], _TOOLS).partition(_MARK))
            (with_text, *rest), (without, *same) = texts
            return len(without) < len(with_text) and rest == same
        return False

    def _writes_reasoning(self) -> bool:
        for key in ("reasoning_content", "thinking", "reasoning"):
            self._reasoning_key = key
            with suppress(BadRow):
                self._split(Conversation((_ASK, Message("assistant", "Hi", reasoning=_MARK))))
                return True
        return False

    def _writes_tools(self) -> bool:
        for as_text in (False, True):
            self._arguments_as_text = as_text
            with suppress(BadRow):
                prompt, completion = self._split(Conversation((_ASK, _CALLING), _TOOLS))
                later = self._render([_ASK, _CALLING, _RESULT], _TOOLS, True)
                written = "xTOOLx" in prompt and _MARK in completion and _RESULT.content in later
                if written and repr(_CALL.arguments) not in completion:  # JSON, not Python.
                    return True
        return False
