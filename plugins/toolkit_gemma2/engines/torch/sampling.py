"""`toolkit generate`, through transformers' Gemma2, which has a cache of keys and values."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from toolkit import Export, Generation, UserError
from toolkit.training.torch import stream_tokens
from toolkit_gemma2.export import export_weights
from toolkit_gemma2.weights.source import Source


def continue_text(source: Source, generation: Generation) -> None:
    if generation.system:
        raise UserError("A pretrained model has no system message.", "Drop --system.")
    if source.tokenizer is None:
        fix = "Put the files of the tokenizer that made its data in that folder."
        raise UserError(f"{source.folder} has no tokenizer, so it cannot read or write text.", fix)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # Its notes would land in the middle of the text.
    with TemporaryDirectory(prefix="toolkit-") as scratch:
        folder = source.folder
        if source.kind != "hf" or source.is_checkpoint:
            export_weights(Export(source.folder, "hf", folder := Path(scratch)))
        else:
            source.open(source.model({}))  # transformers would make up a missing tensor.
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.float32 if generation.device == "cpu" else "auto",
            device_map={"": generation.device},
        )
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    model.generation_config.do_sample = True  # A pretrained model's greedy text goes in circles.
    prompt = tokenizer(generation.prompt or "", verbose=False)["input_ids"]
    if not prompt:
        raise UserError("This model needs some text to start from.", "Give it with --prompt.")
    generation.write(generation.prompt or "")
    stream_tokens(model, tokenizer, prompt, generation)
