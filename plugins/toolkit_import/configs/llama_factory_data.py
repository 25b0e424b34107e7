"""LLaMA-Factory's dataset names, as its dataset_info.json defines them, and its templates."""

import json
from pathlib import Path
from typing import Any

from toolkit import UserError
from toolkit_import.configs import sources
from toolkit_import.configs.sources import IN_A_MESSAGE, ROLES, Source, Unknowable, expect
from toolkit_import.files import read_json
from toolkit_import.keys import Keys

_INFO = "dataset_info.json"
_MEDIA = ("images", "videos", "audios")
# Once an entry has "columns", those that it leaves out are not read.
_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output"}
_COLUMNS |= {"messages": "conversations"}
_TAGS = {
    "role_tag": IN_A_MESSAGE["role"],
    "content_tag": IN_A_MESSAGE["content"],
    "user_tag": ROLES["user"],
    "assistant_tag": ROLES["assistant"],
    "system_tag": ROLES["system"],
    "observation_tag": ROLES["tool"],
    "function_tag": ROLES["call"],
}
_OWN_FORMATS = ("default", "alpaca", "vicuna", "empty", "fewshot")


def translate(keys: Keys) -> None:
    train, dev = (_sources(keys, key) for key in ("dataset", "eval_dataset"))
    origins = {
        "train_file": keys.origin("dataset", "dataset_dir", "max_samples"),
        "dev_file": keys.origin("eval_dataset"),
    }
    sources.write(keys, train, dev, origins)
    if any(source.joins_input for source in (*train, *dev)):
        keys.set("input_separator", "\n")
    if keys.get("mix_strategy", str, "concat") == "concat":
        keys.ignore("mix_strategy", "The recipe does the same.")
        keys.ignore("interleave_probs", "mix_strategy is concat.")
    else:
        _interleave(keys, train)
    if keys.has("tokenized_path"):
        message = "If tokenized_path exists, LLaMA-Factory trains on it. The recipe reads dataset."
        keys.doubt("tokenized_path", message)
    _template(keys)


def find_index(keys: Keys) -> Path | None:
    return keys.locate(f"{keys.get('dataset_dir', str, 'data')}/{_INFO}")


def _template(keys: Keys) -> None:
    name = keys.get("template", str)
    if name in _OWN_FORMATS:
        reason = "the model's own chat template is used. Set chat_template to a Jinja file."
        keys.reject("template", reason)
    elif name:
        keys.doubt(
            "template",
            f"The model's own chat template is used, and not LLaMA-Factory's {name}. Their default "
            "system prompts and <think> blocks may differ: toolkit data check prints an example.",
        )
    if not keys.get("enable_thinking", bool, True):
        keys.doubt("enable_thinking", "A row's reasoning is trained on here, if it has any.")
    keys.ignore("enable_thinking", "A row's reasoning is trained on here too.")
    if not keys.get("ignore_pad_token_for_loss", bool, True):
        keys.reject("ignore_pad_token_for_loss", "padding is never trained on.")
    keys.ignore("ignore_pad_token_for_loss", "The recipe does the same.")


def _interleave(keys: Keys, train: list[Source]) -> None:
    try:
        weights = [*map(float, keys.get("interleave_probs", list, [1] * len(train)))]
    except ValueError:
        weights = []
    if len(weights) != len(train):
        raise keys.error("interleave_probs", "does not fit dataset", "Give a number for each.")
    if isinstance(names := keys.out.values["train_file"], list):
        blend = [str(word) for pair in zip(weights, names, strict=False) for word in pair]
        origin = keys.origin("dataset", "max_samples", "mix_strategy", "interleave_probs")
        keys.out.set("train_file", blend, origin)
    keys.origin("interleave_probs")
    keys.reject("mix_strategy", "the shares are kept, but an epoch has the rows of all sources.")


def _sources(keys: Keys, key: str) -> list[Source]:
    found = [Source(keys.line(key), name) for name in keys.get(key, list, [])]
    folder, most = keys.get("dataset_dir", str, "data"), keys.get("max_samples", int)
    index = find_index(keys)
    entries = _read_index(index) if index and found else {}
    for source in found:
        try:
            if folder == "ONLINE":
                entry: Any = {"hf_hub_url": source.label}
            elif folder.startswith("REMOTE:"):
                raise Unknowable(f"is defined on the hub, in {folder}. Look up its files there")
            elif not index:
                problem = (
                    f"is defined in {folder}/{_INFO}, which is not here. Import the file from "
                )
                raise Unknowable(problem + "where you run LLaMA-Factory, or look up its files")
            elif (entry := entries.get(source.label)) is None:
                raise Unknowable(f"is not in {index}. Look up its files")
            _check(entry, source.label, index)
            _layout(keys, key, entry, source)
            _place(keys, entry, source, index.parent if index else Path(folder))
            _limit(keys, key, source, entry.get("num_samples"), most)
        except Unknowable as problem:
            source.problem = str(problem)
    return found


def _read_index(path: Path) -> dict[str, Any]:
    fix = "It must be a JSON object with an entry for each dataset."
    try:
        entries = read_json(path)
    except json.JSONDecodeError as error:
        message = f"{path}, line {error.lineno}: not valid JSON ({error.msg})."
        raise UserError(message, fix, code="import") from None
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read ({error}).", fix, code="import") from None
    if not isinstance(entries, dict):
        raise UserError(f"{path} does not name datasets.", fix, code="import")
    return entries


def _check(entry: Any, name: str, index: Path | None) -> None:
    kinds = {"columns": dict, "tags": dict, "ranking": bool, "num_samples": int}
    if not isinstance(entry, dict):
        wrong = ["its value"]
    else:
        wrong = [k for k, v in entry.items() if not isinstance(v, kinds.get(k, str) | None)]
        for group in {"columns", "tags"} - {*wrong}:
            names = entry.get(group) or {}
            wrong += [k for k, v in names.items() if not isinstance(v, str | None)]
    if wrong:
        message = f'{index}: in the entry "{name}", {wrong[0]} has the wrong type.'
        raise UserError(message, "Write it as LLaMA-Factory's data/README.md does.", code="import")


def _layout(keys: Keys, key: str, entry: dict[str, Any], source: Source) -> None:
    columns = entry.get("columns") or _COLUMNS
    if any(map(columns.get, _MEDIA)):
        raise keys.leave(key, "training on images, video or audio")
    is_pair = bool(entry.get("ranking"))
    if (formatting := entry.get("formatting") or "alpaca") == "alpaca":
        answer = None if is_pair else columns.get("response")
        if not columns.get("prompt") or not (is_pair or answer):
            raise Unknowable('lacks a "prompt" or a "response" column. Add it')
        source.prompt_and_answer(columns["prompt"], answer, columns.get("query"))
        source.column("history", columns.get("history"))
    elif formatting in ("sharegpt", "openai"):
        source.conversation(columns.get("messages") or "conversations")
        for tag, name in (entry.get("tags") or {}).items():
            expect(name, _TAGS.get(tag, (name,)), f"its {tag}")
    else:
        raise keys.leave(key, f"a reader of its own for {source.label}")
    if formatting == "openai":
        reason = 'LLaMA-Factory adds "detailed thinking off" to its system prompts.'
        keys.out.reject(source.line, f"The formatting openai of {source.label}", reason)
    for meaning in ("system", "tools", *["chosen", "rejected"] * is_pair):
        source.column(meaning, columns.get(meaning))
    if keys.out.extends == "lora-kto":
        source.column("label", columns.get("kto_tag"))


def _place(keys: Keys, entry: dict[str, Any], source: Source, folder: Path) -> None:
    split = entry.get("split") or "train"
    if repository := entry.get("hf_hub_url"):
        if entry.get("folder"):
            raise Unknowable("is one folder of a hub dataset. Download that")
        source.on_hub(repository, entry.get("subset"), split)
    elif entry.keys() & {"ms_hub_url", "om_hub_url", "script_url", "cloud_file_name"}:
        raise Unknowable("comes from another hub, a script or a bucket. Save it as a file")
    elif name := entry.get("file_name"):
        source.on_disk(keys, str(folder / name), split)
    else:
        raise Unknowable('has no "file_name". Look up its files')


def _limit(keys: Keys, key: str, source: Source, drawn: int | None, most: int | None) -> None:
    """`max_samples` keeps the first rows of each dataset, and `num_samples` draws at random."""
    if not (counts := [count for count in (drawn, most) if count is not None]):
        return
    source.keep_first(min(counts))
    if drawn is not None:
        reason = "the first rows are read, with no random draw and no repeats."
        keys.out.reject(keys.line(key), f"num_samples of {source.label}", reason)
