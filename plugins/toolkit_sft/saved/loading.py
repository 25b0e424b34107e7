"""Opens a saved fine-tune outside its run, as a plain transformers or peft model."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import peft
import torch
import transformers

from toolkit import RunFolder, SavedModel, UserError
from toolkit.data import Tokenizer
from toolkit.training.torch import dtype_of, read_weights
from toolkit_sft.data.store import TOKENIZER
from toolkit_sft.engine.export import write_final
from toolkit_sft.engine.init_weights import read_adapter, refuse_if_untied
from toolkit_sft.engine.linear_attention import leave_fla_out
from toolkit_sft.engine.model import (
    auto_class,
    build_on_meta,
    caps_scores,
    keep_weights_unscaled,
    load_model,
    make_trainable,
)
from toolkit_sft.engine.vocabulary import grow, tables, without_table_copies
from toolkit_sft.planning.init_adapter import token_ids
from toolkit_sft.planning.inspection import Vocabulary
from toolkit_sft.saved.kinds import base_folder, is_adapter, is_adopted, on_one_worker

_OF_THE_ADAPTER = re.compile(r"\.(lora_|modules_to_save\.|trainable_tokens_delta)")


def as_final(saved: SavedModel, scratch: Path) -> Path:
    """A checkpoint is written to `scratch` as the `final/` that it would have become."""
    if not (saved.is_checkpoint and saved.run):
        return saved.path
    tokenizer, base = text_folder(saved), base_folder(saved)
    settings = on_one_worker(saved.run.settings, model_name=str(base), device="cpu")
    model: Any
    vocabulary = Vocabulary.stored_by(saved.run)
    if settings.lora_r:
        with torch.device("meta"):
            model = make_trainable(build_on_meta(settings), settings, saved.path, vocabulary)
        trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        weights = {name: torch.empty(p.shape, device="cpu") for name, p in trained}
        read_weights(saved.path, weights)
    else:
        model = load_model(settings, str(base), "cpu", vocabulary=vocabulary)
        trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        read_weights(saved.path, {name: p.detach() for name, p in trained})
        weights = model.state_dict()
    scratch.mkdir(exist_ok=True)
    write_final(scratch, model, weights, base, tokenizer)
    return scratch


def load_adapter(model: Any, final: Path) -> None:
    """Loads adapter weights into a peft model. peft itself would skip those that do not match."""
    weights = read_adapter(final)
    refuse_if_untied(model, final, weights)
    places = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    shapes = [{(key, t.shape) for key, t in side.items()} for side in (weights, places)]
    if unmatched := shapes[0] ^ shapes[1]:
        message = f"The adapter in {final} does not fit its base model, at {min(unmatched)[0]}."
        raise UserError(message, "Put back the base model that it was trained on.")
    for name, module in model.named_modules():
        if _OF_THE_ADAPTER.search(name) and any(
            p.is_meta for p in module.parameters(recurse=False)
        ):
            module.to_empty(device="cpu", recurse=False)  # A copy to the meta device does nothing.
    result: Any = peft.set_peft_model_state_dict(model, weights)
    # peft renames some families' keys as it loads them, and then skips them.
    names = {
        name: name.replace(".default.", ".") for name in result.missing_keys if ".lora_" in name
    }
    model.load_state_dict({name: weights[key] for name, key in names.items()}, strict=False)


def trusts_code(saved: SavedModel) -> bool:
    return bool(saved.run and saved.run.settings.trust_remote_code)


def load_base(saved: SavedModel, folder: Path, device: str, precision: str | None = None) -> Any:
    """Loads the base model, quantized to NF4 if the adapter was trained that way."""
    transformers.logging.disable_progress_bar()
    if saved.run and saved.run.settings.load_in_4bit:
        changes = {"model_name": str(folder), "device": device.partition(":")[0]}
        settings = on_one_worker(saved.run.settings, **changes, modules_to_save=())
        if precision:
            settings = settings.model_copy(update={"precision": precision})
        adapted: Any = load_model(settings, str(folder), device)
        return adapted.unload().eval()
    trust = {"trust_remote_code": trusts_code(saved)}
    config = transformers.AutoConfig.from_pretrained(folder, **trust)
    keep_weights_unscaled(config)
    model = auto_class(config).from_pretrained(
        folder,
        config=config,
        dtype=dtype_of(precision) if precision else "auto",
        device_map={"": device},
        attn_implementation="eager" if caps_scores(config) else None,  # sdpa leaves the cap out.
        use_kernels=False,
        **trust,
    )
    if device == "cpu":
        leave_fla_out(model)
    return model


def load_trained(saved: SavedModel, device: str, precision: str | None = None) -> Any:
    """The model, with the generation config that training saved."""
    transformers.logging.set_verbosity_error()  # Its notes would land in the middle of the text.
    trained_in = saved.run.settings.precision if saved.run else None
    precision = precision or ("fp32" if device == "cpu" else trained_in)
    with final_folder(saved) as final:
        base = base_folder(saved) if is_adapter(saved) else final
        model = load_base(saved, base, device, precision)
        if ((home := text_folder(saved)) / "generation_config.json").is_file():
            model.generation_config = transformers.GenerationConfig.from_pretrained(home)
        return with_adapter(model, final) if is_adapter(saved) else model


def load_tokenizer(saved: SavedModel) -> Any:
    transformers.logging.set_verbosity_error()
    tokenizer = Tokenizer.for_transformers(text_folder(saved), trust_remote_code=trusts_code(saved))
    # Given a config.json and no vocabulary, transformers makes up an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        fix = "Put the files of its tokenizer in that folder."
        raise UserError(f"{saved.path} has no tokenizer, so it cannot read or write text.", fix)
    return tokenizer


def text_folder(saved: SavedModel) -> Path:
    """Where the tokenizer, the chat template and the generation config are."""
    if saved.run:
        stored = RunFolder(saved.run.folder).prepared / TOKENIZER
        if saved.is_checkpoint and not stored.is_dir():
            message = f"{saved.path} has no tokenizer: that is in its run's prepared/."
            raise UserError(message, "Copy the whole run folder, or its final/.")
        if saved.is_checkpoint or (is_adopted(saved) and stored.is_dir()):
            return stored
    lacks_one = is_adapter(saved) and not any(saved.path.glob("tokenizer*"))
    return base_folder(saved) if lacks_one else saved.path


def with_adapter(base: Any, final: Path) -> Any:
    """The base's tables grow to hold the adapter's new tokens."""
    config: Any = peft.PeftConfig.from_pretrained(str(final))
    ids, weights = token_ids(vars(config)), read_adapter(final)
    whole = (weights.get(f"base_model.model.{name}.weight", ()) for name in tables(base))
    grow(base, max(max(ids, default=-1) + 1, *map(len, whole)))
    model = peft.get_peft_model(base, config)
    load_adapter(model, final)
    without_table_copies(model)
    return model.eval()


@contextmanager
def final_folder(saved: SavedModel, parent: Path | None = None) -> Iterator[Path]:
    transformers.logging.disable_progress_bar()
    with TemporaryDirectory(prefix="toolkit-", dir=parent) as scratch:
        yield as_final(saved, Path(scratch))
