"""Gives any Hugging Face model or adapter a run, so that it is measured as a fine-tune is."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft

from toolkit import Run, RunFolder, SavedModel, Settings, UserError
from toolkit_sft.data.store import TOKENIZER
from toolkit_sft.engine.model import build_on_meta, caps_scores
from toolkit_sft.planning.base_model import context_length
from toolkit_sft.planning.init_adapter import token_ids, unlike_ours
from toolkit_sft.planning.inspection import READ_AS
from toolkit_sft.saved.kinds import ADOPTED, base_folder, is_adapter
from toolkit_sft.saved.loading import as_final, load_tokenizer
from toolkit_sft.settings import Data, Model, SftSettings, kind_of, load_recipe

_OF_THE_MODEL = Model.model_fields.keys() - Settings.model_fields.keys()


def adopt(
    saved: SavedModel | None, like: SavedModel | None, scratch: Path, say: Callable[[str], None]
) -> SavedModel:
    """If the model can read the tokens that `like` stored, its run has the folder of `like`'s."""
    run = like.run if like else None
    if saved is None:
        assert like
        assert run
        saved = SavedModel(base_folder(like))
        values = run.settings.model_dump(include={"load_in_4bit", "trust_remote_code"})
    else:
        values = _loaded_with(saved)
    if run:
        values |= run.settings.model_dump(include={*Data.model_fields})
    path = as_final(saved, scratch / "final")
    weights = str(base_folder(saved) if is_adapter(saved) else path)
    settings = _settings({**values, "model_name": weights, "output_dir": str(scratch)})
    prepared: dict[str, Any] = {"weights": weights, ADOPTED: True}
    if run:
        prepared[READ_AS] = kind_of(run.settings)
    if is_adapter(saved):
        ids = token_ids(vars(peft.PeftConfig.from_pretrained(str(path))))
        rows = [{"id": at} for at in ids]
        prepared["vocabulary"] = {"size": len(load_tokenizer(saved)), "rows": rows}
    own = Run(f"sft:{load_recipe().name}", settings, prepared=prepared)
    adopted = SavedModel(path, saved.step, own)
    if not (like and run):
        return adopted

    tokens = run.prepared.get("data_fingerprint")
    if saved.run and saved.run.prepared.get("data_fingerprint") != tokens:
        say("Its run had other data, so it may have trained on the rows that are held out here.")
    own = replace(own, given=run.given & Data.model_fields.keys())
    if settings.max_length == run.settings.max_length and _reads_tokens_of(like, adopted, say):
        settings = settings.model_copy(update={"output_dir": str(run.folder)})
        own = replace(own, settings=settings, prepared={**prepared, "data_fingerprint": tokens})
    return replace(adopted, run=own)


def _loaded_with(saved: SavedModel) -> dict[str, Any]:
    """The settings that load these weights. A whole model is left with the recipe's adapter.

    That starts at zero, so it changes nothing. With none, the model would be held in fp32.
    """
    if saved.run:
        wanted = _OF_THE_MODEL if is_adapter(saved) else {"trust_remote_code"}
        return saved.run.settings.model_dump(include=wanted)
    if not is_adapter(saved):
        return {}
    config: Any = peft.PeftConfig.from_pretrained(str(saved.path))
    if what := unlike_ours(vars(config)):
        message = f"The adapter in {saved.path} {what}, so it cannot be measured as it is."
        raise UserError(message, "Merge it into its base model, and give that folder.")
    return {
        "lora_r": config.r,
        "modules_to_save": config.modules_to_save or (),
        **{name: getattr(config, name) for name in ("lora_alpha", "use_rslora", "use_dora")},
    }


def _settings(values: dict[str, Any]) -> SftSettings:
    alone = {"optim": "adamw_torch", "chat_template": None}
    settings = SftSettings(**{**load_recipe().values, **values, **alone})
    config = build_on_meta(settings.model_copy(update={"attn_implementation": ""})).config
    positions = context_length(settings.model_name) or settings.max_length
    return settings.model_copy(
        update={
            "attn_implementation": "eager" if caps_scores(config) else config._attn_implementation,
            "max_length": min(positions, settings.max_length),
        }
    )


def _reads_tokens_of(like: SavedModel, model: SavedModel, say: Callable[[str], None]) -> bool:
    assert like.run
    if not (RunFolder(like.run.folder).prepared / TOKENIZER).is_dir():
        return False
    wanted, own = load_tokenizer(like), load_tokenizer(model)
    if not wanted.get_vocab().items() <= own.get_vocab().items():
        say("Its vocabulary is not the run's, so it reads with its own tokenizer and template.")
        return False
    if wanted.chat_template != own.chat_template:
        say("It is given the run's chat template, which is not its own.")
    return True
