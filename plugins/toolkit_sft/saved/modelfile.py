"""Ollama's Modelfile: the prompt, the stop tokens and the sampling that suit the model."""

import json
from collections.abc import Callable
from typing import Any

from toolkit import Export, SavedModel
from toolkit_sft.saved.generation import raw_ids
from toolkit_sft.saved.go_template import GoTemplate, literal
from toolkit_sft.saved.loading import load_tokenizer, text_folder
from toolkit_sft.saved.prompts import Prompter, first_example

_OLLAMA_S_CONTEXT = 4096
_NO_TOOLS = (
    "The Modelfile leaves out tools, since Ollama writes their JSON with other spacing. "
    "For tool calls, serve --format gguf with llama-server."
)
_OTHER_FORM = (
    "The run's rows have more than a plain question, such as a system message, tools or "
    "chat_template_kwargs. Send Ollama the same system message, or add it as a SYSTEM line."
)


def write_modelfile(export: Export) -> None:
    saved = export.saved
    assert saved
    tokenizer = load_tokenizer(saved)
    if tokenizer.chat_template:
        template, stop = _chat_template(saved, tokenizer, export.say)
    else:
        export.say("The model has no chat template, so Ollama will continue the text that it gets.")
        start = _spelled(tokenizer, raw_ids(tokenizer, "a")).removesuffix("a")
        template, stop = literal(start) + "{{ .Prompt }}", None
    parameters = _parameters(saved, tokenizer, stop)
    lines = ["FROM ./model.gguf", f'TEMPLATE """{template}"""']
    lines += [f'PARAMETER stop "{token}"' for token in parameters["stop"]]
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items() if name != "stop"]
    # Ollama gets `template` and `params`, and not the Modelfile, when it pulls from the hub.
    files = {"Modelfile": "\n".join(lines) + "\n", "template": template}
    for name, text in {**files, "params": json.dumps(parameters, indent=2) + "\n"}.items():
        (export.folder / name).write_text(text, encoding="utf-8")


def _chat_template(
    saved: SavedModel, tokenizer: Any, say: Callable[[str], None]
) -> tuple[str, str]:
    """The Go template, and the token that ends a turn."""
    example = first_example(saved)
    prompter = Prompter(tokenizer, example)
    template = GoTemplate(
        lambda messages: _spelled(tokenizer, prompter.ids(messages)),
        prompter.tags,
        trims_answers=prompter.lead.isspace(),
    )
    if difference := template.spacing_difference():
        say(f"For a message that begins or ends with white space, {difference}.")
    if example and not template.fits(_spelled(tokenizer, example.prompt)):
        say(_OTHER_FORM)
    if "tools" in tokenizer.get_chat_template():
        say(_NO_TOOLS)
    return template.source(), prompter.end_of_turn


def _spelled(tokenizer: Any, ids: list[int]) -> str:
    """The text with every space that the tokenizer added, and without those that it dropped."""
    anchor = tokenizer("a", add_special_tokens=False).input_ids  # Decoding drops a leading space.
    start, whole = (
        tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        for tokens in (anchor, anchor + ids)
    )
    return whole.removeprefix(start)


def _parameters(saved: SavedModel, tokenizer: Any, end_of_turn: str | None) -> dict[str, Any]:
    """Ollama's own defaults would sample, and penalize repeats, whatever the model asks for."""
    path = text_folder(saved) / "generation_config.json"
    listed = json.loads(path.read_bytes()) if path.is_file() else {}
    config = {name: value for name, value in listed.items() if value is not None}
    ends = config.get("eos_token_id", [])
    stops = [
        end_of_turn,
        *tokenizer.convert_ids_to_tokens(ends if isinstance(ends, list) else [ends]),
    ]
    parameters = {
        "stop": [*dict.fromkeys(filter(None, [*stops, tokenizer.eos_token]))],
        "temperature": config.get("temperature", 1.0) if config.get("do_sample") else 0,
        "top_k": config.get("top_k", 50),
        "top_p": config.get("top_p", 1.0),
        "repeat_penalty": config.get("repetition_penalty", 1.0),
    }
    if saved.run and saved.run.settings.max_length > _OLLAMA_S_CONTEXT:
        parameters["num_ctx"] = saved.run.settings.max_length
    return parameters
