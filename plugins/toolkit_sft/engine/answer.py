"""A finished run answers its first held-out prompt, or one that you give."""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

from toolkit import Generation, SavedModel, UserError
from toolkit.training.torch import stream_tokens
from toolkit_sft.data.conversation import BadRow, Message
from toolkit_sft.data.store import PREPARED, Split
from toolkit_sft.data.template import Template
from toolkit_sft.engine.trained import load_trained


def generate(saved: SavedModel, generation: Generation) -> None:
    prepared = saved.run.folder / PREPARED if saved.run else None
    _answer(saved, generation, prepared, whole=not generation.prompt)


def _answer(saved: SavedModel, generation: Generation, prepared: Path | None, whole: bool) -> None:
    """`whole` shows all that the model sees, with the template's marks, and not only the answer."""
    model, tokenizer = load_trained(saved, generation.device)
    if generation.prompt:
        prompt = _asked(tokenizer, generation.prompt, generation.system)
    elif generation.system or not (prepared and prepared.is_dir()):
        raise UserError("There is no prompt to answer.", "Give one with --prompt.")
    else:
        splits = (Split(prepared, name) for name in ("dev", "train"))
        tokens, supervised = next(split for split in splits if len(split))[0]
        prompt = tokens[: supervised.argmax()].tolist()
    if whole:
        generation.write(tokenizer.decode(prompt))
    last = stream_tokens(model, tokenizer, prompt, generation)[-1]
    if whole and last in stop_tokens(model):
        generation.write(tokenizer.decode(last))


def stop_tokens(model: Any) -> list[int]:
    stops = model.generation_config.eos_token_id
    return stops if isinstance(stops, list) else [stops]


def _asked(tokenizer: Any, prompt: str, system: str | None) -> list[int]:
    """The tokens that training would have put before the answer."""
    if not tokenizer.chat_template:
        message = "The model has no chat template, so it cannot be asked."
        raise UserError(message, "Give a fine-tune, or an instruction-tuned model.")
    messages = [*([Message("system", system)] if system else []), Message("user", prompt)]
    try:
        text, _ = Template(tokenizer).split(messages, Message("assistant", "Yes"), ())
    except BadRow as error:
        raise UserError(f"The prompt cannot be used: {error.problem}.", error.fix) from None
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="The run folder.")
    parser.add_argument("prompt", nargs="?")
    arguments = parser.parse_args()
    final = arguments.run / "final"
    if not final.is_dir():
        parser.error(f"{final} does not exist. Give the folder of a run that has completed.")
    generation = Generation(
        arguments.prompt,
        write=partial(print, end="", flush=True),
        say=partial(print, file=sys.stderr),
        device="cuda" if torch.cuda.is_available() else "cpu",
    )
    try:
        _answer(SavedModel(final), generation, arguments.run / PREPARED, whole=True)
    except UserError as error:
        parser.error(f"{error} {error.findings[0].fix}")
    print()


if __name__ == "__main__":
    main()
