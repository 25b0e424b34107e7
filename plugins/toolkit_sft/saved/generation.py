"""`toolkit generate` for a fine-tune: answers `--prompt`, or the first held-out prompt."""

from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

from toolkit import Generation, RunFolder, SavedModel, UserError
from toolkit.training.torch import stream_tokens
from toolkit_sft.data.conversation import BadRow, Conversation, Message
from toolkit_sft.data.store import Split
from toolkit_sft.data.template import Template
from toolkit_sft.saved.loading import load_trained


def generate(saved: SavedModel, generation: Generation) -> None:
    prepared = RunFolder(saved.run.folder).prepared if saved.run else None
    example = _first_prompt(prepared) if prepared and prepared.is_dir() else []
    whole = not generation.prompt  # Then show the held-out prompt too, with the template's marks.
    model, tokenizer = load_trained(saved, generation.device)
    if generation.prompt:
        prompt = _asked(tokenizer, generation.prompt, generation.system, example)
    elif generation.system or not example:
        raise UserError("There is no prompt to answer.", "Give one with --prompt.")
    else:
        prompt = example
    if whole:
        generation.write(tokenizer.decode(prompt))
    last = stream_tokens(model, tokenizer, prompt, generation)[-1]
    if whole and last in stop_tokens(model):
        generation.write(tokenizer.decode(last))


def stop_tokens(model: Any) -> list[int]:
    stops = model.generation_config.eos_token_id
    return stops if isinstance(stops, list) else [stops]


def _first_prompt(prepared: Path) -> list[int]:
    splits = (Split(prepared, name) for name in ("dev", "train"))
    tokens, supervised = next(split for split in splits if len(split))[0]
    return tokens[: supervised.argmax()].tolist()


def _asked(tokenizer: Any, prompt: str, system: str | None, example: list[int]) -> list[int]:
    """The tokens that training would have put before the answer.

    A template may open a turn with thinking or without. The form closer to `example` is taken.
    """
    if not tokenizer.chat_template:
        message = "The model has no chat template, so it cannot be asked."
        raise UserError(message, "Give a fine-tune, or an instruction-tuned model.")
    messages = [*([Message("system", system)] if system else []), Message("user", prompt)]
    template, forms = Template(tokenizer), []
    for reasoning in ("", "Hm"):
        try:
            turn = template.split(Conversation((*messages, Message("assistant", "Yes", reasoning))))
            forms.append(tokenizer(turn.prompt, add_special_tokens=False, verbose=False).input_ids)
        except BadRow as error:
            if not forms:
                raise UserError(f"The prompt cannot be used: {error.problem}.", error.fix) from None

    def shared(ids: list[int]) -> int:
        """How many tokens match at the start, and at the end."""
        return sum(sum(takewhile(bool, map(eq, ids[::way], example[::way]))) for way in (1, -1))

    return max(forms, key=shared)
