"""`final/`: an adapter that peft loads, or a whole model that transformers loads."""

import re
import shutil
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors import safe_open
from torch import Tensor

from toolkit_sft.planning.base_model import commit_of


def write_final(
    folder: Path, model: Any, weights: dict[str, Tensor], base: Path, tokenizer: Path
) -> None:
    if isinstance(model, PeftModel):
        model.active_peft_config.revision = commit_of(base)
        # peft wants a tied module's weight under both of its names.
        first = {parameter: name for name, parameter in model.named_parameters()}
        names = model.named_parameters(remove_duplicate=False)
        weights = {name: weights[first[p]] for name, p in names if first[p] in weights}
        model.save_pretrained(str(folder), state_dict=weights, save_embedding_layers=False)
    else:
        model.save_pretrained(folder, state_dict={**_never_loaded(model, base), **weights})
        for path in base.glob("*processor_config.json"):  # A vision tower is served with these.
            shutil.copyfile(path, folder / path.name)
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for path in folder.glob("*.safetensors"):
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors writes for the owner alone.


def _never_loaded(model: Any, base: Path) -> dict[str, Tensor]:
    """Tensors that transformers skips but inference servers use, such as Qwen3.5's `mtp.*`."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    kept = {}
    for path in sorted(base.glob("model*.safetensors")):
        with safe_open(path, framework="pt") as file:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                if any(re.search(pattern, key) for pattern in patterns):
                    kept[key] = file.get_tensor(key)
    return kept
