"""`toolkit generate`, through transformers' own model, which has a KV cache."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from toolkit import Export, Generation, UserError
from toolkit.data import Tokenizer
from toolkit.training.torch import dtype_of, stream_tokens
from toolkit_megatron.saved.export import export_weights
from toolkit_megatron.weights.folder import WeightsFolder


def continue_text(source: WeightsFolder, generation: Generation, precision: str | None) -> None:
    """`precision` is the run's, if the weights belong to one."""
    if generation.system:
        raise UserError("A pretrained model has no system message.", "Drop --system.")
    if source.tokenizer is None:
        fix = "Put the files of the tokenizer that made its data in that folder."
        raise UserError(f"{source.folder} has no tokenizer, so it cannot read or write text.", fix)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # Its notes would land in the middle of the text.
    with TemporaryDirectory(prefix="toolkit-") as scratch:
        folder = source.folder
        if source.kind != "hf" or source.checkpoint:
            export_weights(Export(source.folder, "hf", folder := Path(scratch)))
        else:
            source.open(source.model({}))  # Validate: transformers would init a missing tensor.
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=_dtype(generation.device, precision),
            use_kernels=False,  # On a GPU, transformers would download code from the hub.
            device_map={"": generation.device},
        )
        tokenizer = Tokenizer.for_transformers(str(folder), trust_remote_code=False)
    model.generation_config.do_sample = True  # A pretrained model's greedy text goes in circles.
    prompt = tokenizer(generation.prompt or "", verbose=False)["input_ids"]
    if not prompt:
        raise UserError("This model needs some text to start from.", "Give it with --prompt.")
    generation.write(generation.prompt or "")
    stream_tokens(model, tokenizer, prompt, generation)


def _dtype(device: str, precision: str | None) -> torch.dtype:
    """The dtype to sample in. Not the saved one: fp32 masters take 34 GiB for the 9B model."""
    if device == "cpu" or precision == "fp32":
        return torch.float32
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return dtype_of(precision or "bf16")
    return torch.float16 if precision == "fp16" else torch.float32  # Else fp16 might overflow.
