"""Streams text from a transformers model."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from toolkit.plugins.values import Generation
from toolkit.support.findings import UserError

_CONTEXT_TOKENS = 4  # Decoded alone, the first token would lose its space under SentencePiece.


def stream_tokens(
    model: Any, tokenizer: Any, prompt: Sequence[int], generation: Generation
) -> list[int]:
    """Stream the continuation of `prompt` as it is sampled, using `model.generation_config`.

    Returns the new tokens, including the stop token, which is not written.
    """
    config = deepcopy(model.generation_config)
    config.max_length, config.max_new_tokens = None, _room(model, len(prompt), generation)
    config.num_beams = config.num_return_sequences = 1
    config.use_cache = True
    if generation.temperature is not None:
        # Below this temperature the division overflows, and sampling is greedy anyway.
        config.do_sample = generation.temperature > 1e-5
        config.temperature = generation.temperature if config.do_sample else None
    stops = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    streamer = _Streamer(tokenizer, prompt, stops, generation.write)
    ids = torch.tensor([prompt], device=model.device)
    torch.manual_seed(generation.seed)
    model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        generation_config=config,
        streamer=streamer,
    )
    if streamer.drawn[-1] not in stops:
        limit = "--max-tokens" if len(streamer.drawn) == generation.max_tokens else "the context"
        generation.say(f"Cut off after {len(streamer.drawn):,} tokens, by {limit}.")
    return streamer.drawn


def _room(model: Any, used: int, generation: Generation) -> int:
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    # YaRN and dynamic RoPE scaling extend the context past max_position_embeddings.
    stretched = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    if not positions or stretched in ("yarn", "dynamic"):
        return generation.max_tokens
    if used >= positions:
        message = f"The prompt has {used:,} tokens, and the model has {positions:,} positions."
        raise UserError(message, "Shorten it.")
    return min(generation.max_tokens, positions - used)


class _Streamer:
    """A transformers streamer: `put` gets the prompt and then each token, and `end` is last."""

    def __init__(
        self, tokenizer: Any, prompt: Sequence[int], stops: list[int], write: Callable[[str], None]
    ) -> None:
        self.drawn: list[int] = []
        self._tokenizer, self._stops, self._write = tokenizer, stops, write
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        self._shown = len(self._text())

    def put(self, tokens: Tensor) -> None:
        if tokens.ndim == 1:  # The prompt is [1, S].
            self.drawn += tokens.tolist()
            self._show(self._text().rstrip("\ufffd"))  # A character may span several tokens.

    def end(self) -> None:
        self._show(self._text())

    def _text(self) -> str:
        ids = self._context + [token for token in self.drawn if token not in self._stops]
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _show(self, text: str) -> None:
        if new := text[self._shown :]:
            self._write(new)
            self._shown = len(text)
