"""A tokenizer whose tokenizer.json says more than its class in transformers, as SmolLM2's does."""

import json
from pathlib import Path

import tokenizers
import transformers
from tokenizers import pre_tokenizers

from tests.sft import tiny
from toolkit.data import Tokenizer
from toolkit.data.tokenizer_probe import tokenizer_files

TEXT = "list:\n\n1. served in 25 ms"


def name_class(folder, name, *without):
    path = Path(folder, "tokenizer_config.json")
    config = {k: v for k, v in json.loads(path.read_text()).items() if k not in without}
    path.write_text(json.dumps(config | {"tokenizer_class": name}))


def publish(folder, *without):
    """Returns the published tokenizer, as the tokenizers library runs it."""
    tokenizer = tiny.tokenizer("smollm2")
    steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.save_pretrained(folder)
    name_class(folder, "GPT2Tokenizer", *without)
    return tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")


def test_the_published_file_is_used_and_its_saved_copy_is_true_for_transformers_too():
    ids = publish("model", "eos_token").encode(TEXT).ids
    assert transformers.AutoTokenizer.from_pretrained("model")(TEXT).input_ids != ids
    assert Tokenizer.for_transformers("model")(TEXT).input_ids == ids

    ours = Tokenizer(tokenizer_files("model", revision=None))
    assert ours.encode([TEXT]) == [ids]
    assert ours.special_id("eos") == 0, "which only the class names"
    ours.save(Path("saved"))
    transformers.LlamaConfig().save_pretrained("saved")
    again = transformers.AutoTokenizer.from_pretrained("saved")
    assert (again(TEXT).input_ids, again.chat_template) == (ids, tiny.template("smollm2"))
    config = json.loads(Path("saved/tokenizer_config.json").read_text())
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast"


def test_a_class_that_agrees_with_the_file_is_kept():
    tiny.tokenizer("smollm2").save_pretrained("model")
    name_class("model", "GPT2Tokenizer")
    assert type(Tokenizer.for_transformers("model")) is transformers.GPT2Tokenizer
