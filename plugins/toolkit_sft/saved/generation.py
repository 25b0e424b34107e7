"""`toolkit generate` and `toolkit chat` for a fine-tune, or for any Hugging Face model."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

from toolkit import Generation, SavedModel, UserError
from toolkit.training.torch import stream_tokens
from toolkit_sft.data.conversation import Message
from toolkit_sft.data.store import Split
from toolkit_sft.saved.loading import load_tokenizer, load_trained
from toolkit_sft.saved.prompts import Prompter, first_example, stored_splits

_OPENING_TOKENS = 32


def generate(saved: SavedModel, generation: Generation) -> None:
    """Answers `--prompt`, or the first held-out prompt. A model of raw text continues it."""
    tokenizer, splits, example = load_tokenizer(saved), stored_splits(saved), first_example(saved)
    prompter = None
    if not generation.prompt:
        if generation.system or not splits:
            raise UserError("There is no prompt to answer.", "Give one with --prompt.")
        prompt = example.prompt if example else _opening(splits[0])
        shown = tokenizer.decode(prompt)
    elif tokenizer.chat_template and (example or generation.system or not splits):
        system = [Message("system", generation.system)] if generation.system else []
        prompter = Prompter(tokenizer, example)
        prompt, shown = prompter.ids([*system, Message("user", generation.prompt)]), ""
    elif generation.system:
        raise UserError("A model with no chat template has no system message.", "Drop --system.")
    else:
        why = "was trained on raw text" if tokenizer.chat_template else "has no chat template"
        generation.say(f"The model {why}, so it continues the prompt.")
        prompt, shown = raw_ids(tokenizer, generation.prompt), generation.prompt
    model = load_trained(saved, generation.device)
    if prompter:
        _stop_at(prompter.end_of_turn, model, tokenizer)
    generation.write(shown)
    last = stream_tokens(model, tokenizer, prompt, generation)[-1]
    if not generation.prompt and last in stop_tokens(model):
        generation.write(tokenizer.decode(last))


class Chat:
    def __init__(self, saved: SavedModel, device: str) -> None:
        self._tokenizer = load_tokenizer(saved)
        if not self._tokenizer.chat_template:
            fix = "`toolkit generate` continues text with it. To chat, fine-tune it first."
            raise UserError("This is not a chat model: it has no chat template.", fix)
        self._prompter = Prompter(self._tokenizer, first_example(saved))
        self._model = load_trained(saved, device)
        _stop_at(self._prompter.end_of_turn, self._model, self._tokenizer)

    def answer(self, messages: Sequence[Mapping[str, str]], generation: Generation) -> None:
        turns = [
            self._prompter.reply(message["content"])
            if message["role"] == "assistant"
            else Message(message["role"], message["content"])
            for message in messages
        ]
        stream_tokens(self._model, self._tokenizer, self._fitting(turns, generation), generation)

    def _fitting(self, messages: list[Message], generation: Generation) -> list[int]:
        """Drops the oldest exchanges until the answer has room. The system message stays."""
        starts = [at for at, message in enumerate(messages) if message.role == "user"]

        def prompt(dropped: int) -> list[int]:
            return self._prompter.ids(messages[: starts[0]] + messages[starts[dropped] :])

        positions = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        if not positions:
            return prompt(0)
        most = positions - min(generation.max_tokens, positions // 2)
        dropped = bisect_left(range(len(starts) - 1), True, key=lambda n: len(prompt(n)) <= most)
        if len(ids := prompt(dropped)) < positions and dropped:
            generation.say(
                f"The conversation has outgrown the model's {positions:,} positions. "
                f"It no longer sees the first {dropped:,} of your {len(starts):,} messages."
            )
        return ids


def stop_tokens(model: Any) -> list[int]:
    stops = model.generation_config.eos_token_id
    return stops if isinstance(stops, list) else [stops]


def _stop_at(end_of_turn: str, model: Any, tokenizer: Any) -> None:
    """Other trainers often leave a model with its base's generation config."""
    stops = [*stop_tokens(model), tokenizer.get_vocab().get(end_of_turn)]
    model.generation_config.eos_token_id = [*dict.fromkeys(s for s in stops if s is not None)]


def _opening(texts: Split) -> list[int]:
    tokens, _ = texts[0]
    return tokens[: min(_OPENING_TOKENS, len(tokens) // 2)].tolist()


def raw_ids(tokenizer: Any, text: str) -> list[int]:
    """With BOS if the tokenizer adds it, but never with EOS."""
    bos = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    return bos + tokenizer(text, add_special_tokens=False, verbose=False).input_ids
