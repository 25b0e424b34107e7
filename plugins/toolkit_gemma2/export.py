"""The files beside the weights that let transformers open `final/`."""

import json
from pathlib import Path

from toolkit import Run
from toolkit.data import Tokenizer
from toolkit_gemma2.corpus import TOKENIZER_FOLDER
from toolkit_gemma2.settings import Gemma2Settings


def write_model_files(run: Run[Gemma2Settings], folder: Path) -> None:
    ids: dict[str, int | None] = {"pad": 0, "eos": 1, "bos": 2}  # Gemma's own.
    if run.prepared["has_tokenizer"]:
        tokenizer = Tokenizer.read(run.folder / TOKENIZER_FOLDER)
        tokenizer.save(folder)
        ids = {role: tokenizer.special_id(role) for role in ids}
    special = {f"{role}_token_id": token for role, token in ids.items()}
    config = {
        **run.settings.to_config(),
        **special,
        "initializer_range": run.settings.init_method_std,
        "dtype": "float32",  # The masters: a short run's updates are too small for bf16 to hold.
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    (folder / "generation_config.json").write_text(json.dumps(special, indent=2) + "\n")
