"""What `--init-adapter` names, and the settings that a run takes over from it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit import Checkpoint, Finding, Run, RunFolder, UserError
from toolkit.data import user_path
from toolkit_sft.data.store import TOKENIZER
from toolkit_sft.planning.base_model import commit_of
from toolkit_sft.settings import SftSettings

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# What gives the adapter's weights their meaning, by its name in peft's config.
_OWN = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}
_INHERITED = ("model_name", *_OWN, "modules_to_save", "load_in_4bit")
_UNSUPPORTED = (
    *("rank_pattern", "alpha_pattern", "lora_bias", "target_parameters"),
    *("layer_replication", "alora_invocation_tokens"),
)
_GIVE = "Give a peft adapter's folder, a run folder, or one of its checkpoints."


@dataclass(frozen=True)
class InitAdapter:
    path: Path
    """A peft adapter's folder, or a checkpoint."""
    settings: Mapping[str, Any]
    tokenizer: Path | None
    token_ids: list[int]
    """The tokens whose rows it trains."""
    base_digest: str | None


def find_adapter(name: str) -> InitAdapter:
    """A run stands for its `final/`, or for its last checkpoint if it has not completed."""
    path = user_path(name).absolute()
    if (run := RunFolder(path)).has_run:
        if not (run.final.is_dir() or run.checkpoints()):
            raise _refusal(name, "is a run that has saved nothing yet")
        path = run.final if run.final.is_dir() else run.checkpoints()[-1].path
    if checkpoint := Checkpoint.at(path):
        return _of_checkpoint(name, checkpoint)
    if (path / CONFIG).is_file():
        return _of_peft(name, path)
    if (path / "config.json").is_file():
        raise _refusal(name, "is a whole model, and no adapter", f"Pass --model-name {path}.")
    raise _refusal(name, "holds no adapter" if path.exists() else "does not exist")


def adapter_of(run: Run[SftSettings]) -> InitAdapter | None:
    """None for a resume and for an evaluation, which need only the run's own files."""
    is_new = not (run.resume or "evaluated_tokenizer" in run.prepared)
    with suppress(UserError):  # `findings` reports it.
        return find_adapter(name) if is_new and (name := run.settings.init_adapter) else None
    return None


def inherited(run: Run[SftSettings]) -> Iterator[tuple[str, Any, str]]:
    if run.settings.init_adapter and run.resume:
        then = run.resume.settings
        values, why = {n: then[n] for n in _INHERITED if n in then}, "as in the checkpoint"
    else:
        adapter = adapter_of(run)
        values, why = {**adapter.settings} if adapter else {}, "from --init-adapter"
    for name, value in values.items():
        yield name, tuple(value) if isinstance(value, list) else value, why


def findings(run: Run[SftSettings]) -> Iterator[Finding]:
    settings, name = run.settings, run.settings.init_adapter
    if not name or run.resume:
        return
    adapter = find_adapter(name)
    if (checkpoint := Checkpoint.at(adapter.path)) and (damage := checkpoint.damage()):
        raise _refusal(name, f"is damaged: {damage}", "Copy it again, or name another checkpoint.")
    for setting in _OWN:
        if (ours := getattr(settings, setting)) != (theirs := adapter.settings[setting]):
            flag = "--" + setting.replace("_", "-")
            message = f"{flag} is {ours}, but the adapter in {adapter.path} has {theirs}."
            yield Finding("error", "init-adapter", message, f"Drop {flag}.")
    if "lora_target_modules" in run.given:
        message = "--lora-target-modules has no effect: --init-adapter decides the layers."
        yield Finding("warning", "init-adapter", message)


def check_base(run: Run[SftSettings], digest: str) -> str | None:
    """A warning if the user chose another base than the adapter's. An error if nobody did."""
    if not (adapter := adapter_of(run)) or adapter.base_digest in (None, digest):
        return None
    message = f"{run.settings.model_name} is not the model that {adapter.path} was trained on."
    if "model_name" in run.given:
        return message
    raise UserError(message, "Restore it, or give --model-name to use it anyway.", code="model")


def changes_its_base(config: Mapping[str, Any]) -> bool:
    """Whether peft alters the base's weights as it builds an adapter with this config."""
    return str(config.get("init_lora_weights")).startswith(("pissa", "olora", "corda", "loftq"))


def unlike_ours(config: Mapping[str, Any]) -> str | None:
    """What an adapter with this peft config has, that the recipe's own cannot."""
    if config["peft_type"] != "LORA":
        return f"is a {config['peft_type']} adapter"
    options = [key for key in _UNSUPPORTED if config.get(key)]
    options += ["bias"] * (config.get("bias", "none") != "none")
    options += [config["init_lora_weights"]] if changes_its_base(config) else []
    return f"uses peft's {options[0]}" if options else None


def token_ids(config: Mapping[str, Any]) -> list[int]:
    """The tokens whose rows an adapter with this peft config trains."""
    ids = config.get("trainable_token_indices") or []
    lists = ids.values() if isinstance(ids, dict) else [ids]
    return [*dict.fromkeys(int(at) for each in lists for at in each)]


def _of_checkpoint(name: str, checkpoint: Checkpoint) -> InitAdapter:
    then, prepared = checkpoint.settings, checkpoint.prepared
    if not then.get("lora_r"):
        fix = "Export it with `toolkit export --format merged`, and give that to --model-name."
        raise _refusal(name, "is a checkpoint with no adapter", fix)
    settings = {setting: then[setting] for setting in _INHERITED if setting in then}
    if weights := prepared.get("weights"):  # The name alone may mean another folder here.
        commit, is_named = commit_of(weights), not user_path(then["model_name"]).is_absolute()
        on_hub = commit and is_named and f"{then['model_name'].partition('@')[0]}@{commit}"
        settings["model_name"] = on_hub or weights
    tokenizer = RunFolder(checkpoint.path.parent.parent).prepared / TOKENIZER
    if not tokenizer.is_dir():
        problem = "has no tokenizer: that is in its run's prepared/"
        raise _refusal(name, problem, "Copy the whole run folder, or its final/.")
    ids = [row["id"] for row in prepared.get("vocabulary", {}).get("rows", ())]
    digest = prepared.get("input_digests", {}).get("model_name")
    return InitAdapter(checkpoint.path, settings, tokenizer, ids, digest)


def _of_peft(name: str, path: Path) -> InitAdapter:
    try:
        config = json.loads((path / CONFIG).read_bytes())
        base = config["base_model_name_or_path"]
        if what := unlike_ours(config):
            fix = "Merge it into its base with peft, and give that to --model-name."
            raise _refusal(name, f"{what}, which this recipe does not train", fix)
        settings = {ours: config.get(theirs, False) for ours, theirs in _OWN.items()}
        settings["modules_to_save"] = config.get("modules_to_save") or ()
        if base:
            is_pinned = config.get("revision") and not user_path(base).is_dir()
            settings["model_name"] = f"{base}@{config['revision']}" if is_pinned else base
        ids = token_ids(config)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _refusal(name, f"has a damaged {CONFIG} ({error!r})", "Copy it again.") from None
    if not (path / WEIGHTS).is_file():
        raise _refusal(name, f"has no {WEIGHTS}", "Save it again with peft, which writes that.")
    digest, run = None, RunFolder(path.parent)
    if path == run.final and (saved := run.checkpoints()):  # peft's config has neither of these.
        settings["load_in_4bit"] = saved[-1].settings.get("load_in_4bit", False)
        digest = saved[-1].prepared.get("input_digests", {}).get("model_name")
    tokenizer = path if (path / "tokenizer_config.json").is_file() else None
    return InitAdapter(path, settings, tokenizer, ids, digest)


def _refusal(name: str, problem: str, fix: str = _GIVE) -> UserError:
    return UserError(f"--init-adapter {name} {problem}.", fix, code="init-adapter")
