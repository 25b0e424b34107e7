"""The plan's last line: a finished run answers its first held-out prompt, or one that you give."""

import argparse
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from toolkit_sft.data.store import PREPARED, Split
from toolkit_sft.engine.model import auto_class

_MOST_TOKENS = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="The run folder.")
    parser.add_argument("prompt", nargs="?")
    arguments = parser.parse_args()
    final = arguments.run / "final"
    if not final.is_dir():
        parser.error(f"{final} does not exist. Give the folder of a run that has completed.")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # Its notes would land in the middle of the text.
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(final, trust_remote_code=False)
    if arguments.prompt:
        asked = [{"role": "user", "content": arguments.prompt}]
        ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    else:
        splits = (Split(arguments.run / PREPARED, name) for name in ("dev", "train"))
        tokens, supervised = next(split for split in splits if len(split))[0]
        ids = tokens[: supervised.argmax()].tolist()
    prompt = torch.tensor([ids], device="cuda" if torch.cuda.is_available() else "cpu")
    model = _load(final, str(prompt.device))
    print(tokenizer.decode(ids), end="", flush=True)
    model.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        generation_config=transformers.GenerationConfig.from_pretrained(
            final, max_new_tokens=_MOST_TOKENS
        ),
        streamer=transformers.TextStreamer(tokenizer, skip_prompt=True),
    )


def _load(final: Path, device: str) -> Any:
    is_adapter = (final / "adapter_config.json").exists()
    base = (
        peft.PeftConfig.from_pretrained(str(final)).base_model_name_or_path if is_adapter else final
    )
    config = transformers.AutoConfig.from_pretrained(str(base))
    model = auto_class(config).from_pretrained(base, device_map={"": device})
    return peft.PeftModel.from_pretrained(model, final) if is_adapter else model


if __name__ == "__main__":
    main()
