"""Axolotl's `datasets` entries: where the rows are, their type, and the prompt's format."""

import re
from pathlib import Path

from toolkit_import.configs import sources
from toolkit_import.configs.sources import IN_A_MESSAGE, ROLES, Source, Unknowable, expect
from toolkit_import.keys import Keys, Reasons
from toolkit_import.placeholders import is_unfilled

# Types with a prompt format of their own: the prompt's column, its second part, and the answer's.
_INSTRUCTIONS = {
    **dict.fromkeys(
        ("alpaca", "alpaca_chat", "alpaca_instruct"), ("instruction", "input", "output")
    ),
    "gpteacher": ("instruction", "input", "response"),
    "oasst": ("INSTRUCTION", None, "RESPONSE"),
    "summarizetldr": ("article", None, "summary"),
}
_ALPACA = ("alpaca", "alpaca:instruct")
# After "chatml." or "llama3.": the prompt's column. With none, it is detected.
_PAIRS = {"intel": "question", "icr": "input", "prompt_pairs": "prompt"}
_PAIRS |= dict.fromkeys(("ultra", "argilla_chat", "default"), "")
_RATED = {
    "argilla": "instruction",
    "intel": "question",
    "prompt_pairs": "prompt",
    "ultra": "prompt",
}
_FILE = re.compile(r"^[./~]|://|\.(jsonl?|csv|tsv|parquet|arrow|txt|gz|zst)$|/.*/", re.I)
_OWN_FORMAT = "its prompt format is not used. The same fields go through the model's chat template."
_NO_EFFECT: Reasons = {
    "ds_type": "A file's format is detected.",
    "trust_remote_code preprocess_shards": "The dataset's files are read directly.",
    "template_thinking_key": "The key for reasoning is found from the chat template.",
}
_UNSUPPORTED: Reasons = {
    "drop_system_message": "system messages are kept.",
    "split_thinking": "an answer's <think> block stays in its text.",
    "shards shards_idx": "every row is read. Put a slice such as [:25%] after the source.",
    "revision": "the dataset's latest files are read. Download that revision instead.",
    "message_field_training_detail": "a mask covers a whole message.",
    "conversation input_format": _OWN_FORMAT,
}


def translate(keys: Keys) -> None:
    splits = {"datasets": "train", "test_datasets": "train" if keys.has("rl") else "test"}
    entries = {key: keys.entries(key) for key in splits}
    every = [entry for each in entries.values() for entry in each]
    # One template serves all datasets, so Alpaca's fits only if every one has that type.
    is_alpaca = bool(every) and all(entry.section.get("type") in _ALPACA for entry in every)
    train, dev = ([_source(e, splits[key], is_alpaca) for e in entries[key]] for key in splits)
    origins = {"train_file": keys.origin("datasets"), "dev_file": keys.origin("test_datasets")}
    sources.write(keys, train, dev, origins)
    if not is_alpaca:
        return _template(keys)
    every[0].set("chat_template", "builtin:alpaca", "type")
    every[0].set("input_separator", "\n\n### Input:\n", "type")
    for key in ("chat_template", "chat_template_jinja"):
        keys.ignore(key, "The datasets have Alpaca's prompt, which is saved with the result.")


def _template(keys: Keys) -> None:
    name, jinja = keys.get("chat_template", str, ""), keys.get("chat_template_jinja", str, "")
    if jinja and name in ("", "jinja"):
        if "{" in jinja:
            message = "The chat template is written in the config. Save it as a file."
            keys.blank("chat_template", "chat_template_jinja", message)
            keys.origin("chat_template")
        else:
            path = str(keys.locate(jinja) or jinja)
            keys.set("chat_template", path, "chat_template_jinja", "chat_template")
    elif name and not name.startswith("tokenizer_default"):
        keys.doubt(
            "chat_template",
            f"The model's own chat template is used, and not Axolotl's {name}. If they differ, or "
            "the model has none, set chat_template to a Jinja file.",
        )
    elif "fallback" in name:
        keys.doubt("chat_template", "If the model has no chat template, set chat_template.")
    keys.ignore("chat_template", "The model's own template is used here too.")
    keys.ignore("chat_template_jinja", "chat_template names another.")


def _source(entry: Keys, split: str, is_alpaca: bool) -> Source:
    if not entry.has("path"):
        line = min(entry.section.lines.values(), default=1)
        entry.section.lines["path"], entry.section["path"] = line, None
        raise entry.error("path", "is missing", "Give the dataset's file, or its name on the hub.")
    source = Source(entry.line("path"), entry.get("path", str))
    try:
        _layout(entry, source, is_alpaca)
        _place(entry, source, split)
    except Unknowable as problem:
        source.problem = str(problem)
        entry.origin(*entry.section)
    _template(entry)
    entry.finish(_NO_EFFECT, _UNSUPPORTED)
    return source


def _place(entry: Keys, source: Source, default_split: str) -> None:
    path, files = source.label, entry.get("data_files", list, [])
    entry.origin("path", "data_files", "split", "name")
    local, split = entry.locate(path), entry.get("split", str)
    if files and not local and not _FILE.search(path) and "/" in path:
        raise Unknowable("takes only some files of a hub dataset. Download those")
    if files and not (local and local.is_file()):
        if files[1:] and "[" in (split or ""):
            raise Unknowable("takes one slice of several files. Give each file its own")
        for name in files:
            beside = str(Path(path, name))
            is_beside = not entry.locate(name) and entry.locate(beside)
            source.on_disk(entry, beside if is_beside else name, split or "train")
    elif local or _FILE.search(path) or is_unfilled(path):
        source.on_disk(entry, path, split or "train")
    else:
        source.on_hub(path, entry.get("name", str), split or default_split)


def _layout(entry: Keys, source: Source, is_alpaca: bool) -> None:
    recipe = entry.out.extends
    if isinstance(entry.section.get("type"), dict):
        return _user_defined(entry, source)
    kind = entry.get("type", str, "")
    family, _, variant = kind.partition(".")
    entry.origin("type")
    if family == "chat_template" and recipe != "lora-kto":
        _chat(entry, source, is_whole=variant == "argilla_chat")
    elif recipe != "qwen-lora-sft" and family in ("chatml", "llama3"):
        _preferences(entry, source, family, variant or "default")
    elif recipe == "qwen-lora-sft" and kind == "completion":
        source.text(entry.get("field", str, "text"))
        entry.origin("field")
    elif recipe == "qwen-lora-sft" and (columns := _INSTRUCTIONS.get(kind.partition(":")[0])):
        prompt, extra, answer = columns
        source.prompt_and_answer(prompt, answer, extra)
        if not is_alpaca:
            entry.reject("type", _OWN_FORMAT)
    elif kind:
        entry.check_spelling("type", ("chat_template", "completion", *_INSTRUCTIONS))
        raise entry.leave("type", "Axolotl's own reader of the rows")
    else:
        raise entry.leave("path", "training on rows that are already tokenized")


def _chat(entry: Keys, source: Source, is_whole: bool) -> None:
    if not is_whole:  # Else "chosen" and "rejected" hold the prompt too.
        source.conversation(entry.get("field_messages", str, "messages"))
    source.column("tools", entry.get("field_tools", str, "tools"))
    source.column("system", entry.get("field_system", str, "system"))
    if entry.out.extends == "lora-dpo":
        source.column("chosen", entry.get("field_chosen", str, "chosen"))
        source.column("rejected", entry.get("field_rejected", str, "rejected"))
    names = entry.inner("message_property_mappings")
    for part in ("role", "content"):
        name = names.get(part, str) or entry.get(f"message_field_{part}", str)
        expect(name, IN_A_MESSAGE[part], f"a message's {part}")
    names.origin("role", "content")
    names.finish({}, {"*": "the recipe reads a message's keys under their usual names."})
    expect(entry.get("field_thinking", str), IN_A_MESSAGE["reasoning"], "a message's reasoning")
    expect(entry.get("message_field_training", str), IN_A_MESSAGE["mask"], "a message's mask")
    roles = entry.inner("roles")
    for role in roles.section:
        for name in roles.get(role, list, []):
            expect(name, ROLES.get(role, (role,)), f"the {role} role")
    entry.origin(
        *("field_messages", "field_tools", "field_system", "field_chosen", "field_rejected"),
        *(
            "field_thinking",
            "message_field_role",
            "message_field_content",
            "message_field_training",
        ),
    )
    trained = {name.lower() for name in entry.get("roles_to_train", list, ["assistant"])}
    if not trained <= {*ROLES["assistant"]} or entry.section.get("roles_to_train") == []:
        entry.reject("roles_to_train", "the loss covers the assistant's turns, and no others.")
    entry.ignore("roles_to_train", "The recipe does the same.")
    for key in ("train_on_eos", "train_on_eot"):
        if entry.get(key, str, "turn") != "turn":
            entry.reject(key, "the token that ends each trained turn is trained on, and no other.")
        entry.ignore(key, "The recipe does the same.")


def _preferences(entry: Keys, source: Source, family: str, variant: str) -> None:
    is_rated = entry.out.extends == "lora-kto"
    if (prompt := (_RATED if is_rated else _PAIRS).get(variant)) is None:
        raise entry.leave("type", "Axolotl's own reader of the rows")
    source.columns.add("system")
    if prompt:
        source.prompt_and_answer(prompt, "completion" if is_rated else None)
    message = f"The model's own chat template is used, and not Axolotl's {family} format. If "
    entry.doubt("type", message + "they differ, set chat_template to a Jinja file.")


def _user_defined(entry: Keys, source: Source) -> None:
    kind, recipe = entry.inner("type"), entry.out.extends
    source.column("system", kind.get("field_system", str, "system"))
    if recipe == "qwen-lora-sft":
        prompt = kind.get("field_instruction", str, "instruction")
        uses_input = "{input}" in kind.get("format", str, "{input}")
        extra = kind.get("field_input", str, "input" if prompt == "instruction" else None)
        answer = kind.get("field_output", str, "output")
        source.prompt_and_answer(prompt, answer, extra if uses_input else None)
    elif recipe == "lora-dpo":
        source.prompt_and_answer(kind.get("field_prompt", str, "prompt"), None)
        source.column("chosen", kind.get("field_chosen", str, "chosen"))
        source.column("rejected", kind.get("field_rejected", str, "rejected"))
    else:
        answer = kind.get("field_completion", str, "completion")
        source.prompt_and_answer(kind.get("field_prompt", str, "prompt"), answer)
        source.column("label", kind.get("field_label", str, "label"))
    kind.origin(*(key for key in kind.section if key.startswith("field_")))
    kind.finish({}, {"*format system_prompt": "only the row's own fields are in the prompt."})
    entry.reject("type", _OWN_FORMAT)
