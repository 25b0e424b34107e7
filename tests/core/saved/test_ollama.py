"""`--format ollama`, with Ollama itself as the reader and transformers as the reference."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import gguf
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders

from tests.core.saved.test_gguf import save
from tests.sft import tiny
from tests.sft.test_templates import tokenizer_for
from tests.support import wait_until
from toolkit import Export, Run, SavedModel, UserError
from toolkit.saved.exporting import export_saved
from toolkit_sft.saved.modelfile import write_modelfile
from toolkit_sft.settings import SftSettings, load_recipe

TEXTS = [' Is "it" {{ .Full }}?\n', "No:\n\n1. café", "Why <not>? ", "It's 12345.", "\tAnd now?"]
SYSTEM = {"role": "system", "content": " Be brief.\n"}
# It has what a Modelfile or Go would misread, and it leaves out the tokenizer's BOS.
CUSTOM = (
    '"""{{ "{{ .System }}" }}\\ \u200b\u00a0{% for m in messages %}### {{ m.role }}: '
    "{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}### assistant:{% endif %}"
)


class Ollama:
    """A server on loopback, with a home of its own and its cloud features off."""

    def __init__(self, home):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.host = f"127.0.0.1:{free.getsockname()[1]}"
        self.env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": self.host}
        self.env["OLLAMA_NO_CLOUD"] = "1"

    @contextmanager
    def serving(self):
        with Path(self.env["HOME"], "log").open("w") as log:
            server = subprocess.Popen(["ollama", "serve"], env=self.env, stdout=log, stderr=log)
        try:
            wait_until(self._answers)
            yield self
        finally:
            server.terminate()
            server.wait()

    def create(self, folder):
        assert Path(folder, "model.gguf").is_file()  # Else Ollama would take it for a name to pull.
        argv = ["ollama", "create", "tuned", "-f", f"{folder}/Modelfile"]
        done = subprocess.run(argv, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def ask(self, path, most=1, **request):
        options = {"num_predict": most, "num_thread": 1, "num_ctx": 2048}
        body = json.dumps({"model": "tuned", "stream": False, "options": options, **request})
        return self._open(path, body.encode())

    def prompt(self, messages):
        answer = self.ask("chat", messages=messages, _debug_render_only=True)
        return answer["_debug_info"]["rendered_template"]

    def _answers(self):
        with suppress(OSError):
            return self._open("version")

    def _open(self, path, body=None):
        with build_opener(ProxyHandler({})).open(f"http://{self.host}/api/{path}", body) as answer:
            return json.load(answer)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not shutil.which("ollama"):
        pytest.skip("ollama is not on PATH")
    with Ollama(tmp_path_factory.mktemp("ollama")).serving() as server:
        yield server


@pytest.fixture(scope="module")
def any_gguf(tmp_path_factory):
    """Ollama renders a prompt only for a model that it has loaded."""
    folder = tmp_path_factory.mktemp("gguf")
    export(tiny.save_model("llama", folder / "model"), folder / "out")
    return folder / "out" / "model.gguf"


def export(model="model", output="out"):
    said = []
    export_saved(str(model), "ollama", str(output), (1, 1), None, said.append)
    return said


def modelfile(tokenizer, weights=None, trained_on=None):
    """Writes the Modelfile of a model, or of a run on one example. Returns its remarks."""
    tokenizer.save_pretrained("model")
    said, run, folder = [], None, Path("out")
    if trained_on:
        run = Run("qwen-lora-sft", SftSettings(**load_recipe().values, output_dir="run"))
        Path("run/prepared").mkdir(parents=True)
        prompt, answer = tokenizer(trained_on, add_special_tokens=False).input_ids
        example = prompt + answer, [False] * len(prompt) + [True] * len(answer)
        tiny.write_tokens(Path("run/prepared"), [example], [])
    folder.mkdir()
    saved = SavedModel(Path("model"), run=run)
    write_modelfile(Export(saved.path, "ollama", folder, saved=saved, say=said.append))
    if weights:
        shutil.copy(weights, folder)
    return said


def conversations():
    turns = [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(TEXTS)]
    return [[*system, *turns[:count]] for system in ([], [SYSTEM]) for count in (1, 3, 5)]


def rendered(tokenizer, messages, **options):
    options |= {"add_generation_prompt": True, "tokenize": False}
    return tokenizer.apply_chat_template(messages, **options)


@pytest.mark.parametrize(
    "name", ["smollm2", "qwen3", "qwen3_5_nothink", "llama3", "gemma3", "mistral", "phi4"]
)
def test_ollama_writes_the_prompts_of_a_published_template(name, ollama, any_gguf):
    tokenizer = tokenizer_for(name)
    assert all("tools" in remark for remark in modelfile(tokenizer, any_gguf))
    ollama.create("out")
    for messages in conversations():
        assert ollama.prompt(messages) == rendered(tokenizer, messages)
    # Ollama cuts a long chat anywhere, and a client may begin the answer.
    assert ollama.prompt(conversations()[2][1:]) == rendered(tokenizer, conversations()[2][2:])
    begun = ollama.prompt(conversations()[1][:2])
    assert begun == rendered(tokenizer, conversations()[0]) + TEXTS[1]


def test_a_run_on_reasoning_gets_the_prompt_that_opens_a_thought(ollama, any_gguf):
    tokenizer, messages = tokenizer_for("qwen3_5_nothink"), conversations()[2]
    prompt = rendered(tokenizer, [SYSTEM, messages[0]], enable_thinking=True)
    said = modelfile(tokenizer, any_gguf, [prompt, "Hm.\n</think>\n\nNo.<|im_end|>"])
    assert any("such as a system message" in remark for remark in said)
    ollama.create("out")
    messages[1]["thinking"] = messages[1]["reasoning_content"] = "Hm."
    expected = rendered(tokenizer, messages, enable_thinking=True)
    assert ollama.prompt(messages) == expected != rendered(tokenizer, messages)
    assert ollama.ask("chat", 9, messages=messages)["message"]["thinking"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "template"),
    [
        ("mistral", "mistral"),
        ("gemma2", CUSTOM),
        ("qwen3_5", "qwen3_5_nothink"),
        ("qwen2", None),
        ("qwen3_yarn", None),
        ("gemma3_wide_window", None),
    ],
    ids=["spaces-and-bos", "custom", "ollama-s-own-engine", "no-template", "yarn", "gemma3"],
)
def test_ollama_reads_the_same_tokens_and_gives_the_same_answer(case, template, ollama):
    model = save(case)
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    tokenizer.chat_template = template if template in (CUSTOM, None) else tiny.template(template)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    if case.startswith("qwen"):
        tokenizer.backend_tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save_pretrained("model")
    head = model.get_output_embeddings().weight.data
    for token in range(len(head)):  # Ollama reports nothing of a token that is half a character.
        head[token] *= tokenizer.decode(token).isalnum() and tokenizer.decode(token).isascii()
    model.save_pretrained("model")
    assert any("sliding layers" in remark for remark in export()) == ("gemma3" in case)
    assert sorted(p.name for p in Path("out").iterdir()) == [
        "Modelfile",
        "model.gguf",
        "params",
        "template",
    ]
    assert "tokenizer.chat_template" not in gguf.GGUFReader("out/model.gguf").fields
    ollama.create("out")

    asked = [SYSTEM, {"role": "user", "content": TEXTS[3]}]
    text = rendered(tokenizer, asked) if template else TEXTS[3]
    published = Tokenizer.from_file("model/tokenizer.json")
    ids = published.encode(text, add_special_tokens=not template).ids  # Plain text gets its BOS.
    request = {"prompt": TEXTS[3], "system": SYSTEM["content"] if template else ""}
    answer = ollama.ask("generate", logprobs=True, **request)
    assert answer["prompt_eval_count"] == len(ids)
    assert answer["context"][: len(ids) - 1] == ids[:-1]  # The last may merge with the answer.
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).max().item()
    assert answer["logprobs"][0]["logprob"] == pytest.approx(
        expected, abs=0.02
    )  # Its cache is fp16.


def test_the_stop_tokens_and_the_sampling_are_the_model_s_own(ollama, any_gguf):
    tokenizer = tiny.tokenizer("llama3")
    sampling = {"do_sample": True, "temperature": 0.5, "top_p": 0.75, "eos_token_id": [2]}
    transformers.GenerationConfig(**sampling).save_pretrained("model")
    modelfile(tokenizer, any_gguf)
    ollama.create("out")
    shown = ollama.ask("show")
    stops = ["<|eot_id|>", "<|im_end|>", "<|endoftext|>"]
    values = {"temperature": 0.5, "top_k": 50, "top_p": 0.75, "repeat_penalty": 1}
    expected = [*(("stop", stop) for stop in stops), *values.items()]
    read = [line.split() for line in shown["parameters"].splitlines()]
    assert {(name, json.loads(value)) for name, value in read} == {*expected}
    assert json.loads(Path("out/params").read_text()) == {"stop": stops, **values}
    assert Path("out/template").read_text() == shown["template"]


@pytest.mark.parametrize(
    ("part", "said"),
    [
        ("{{ loop.index }}. {{ m.content }}", r"training has .*>3\. .* would have .*>5\. "),
        ("{{ m.content | replace('\"', '') }}", "training has"),
        ("{{ m.content }} {{ m.content if m.role == 'user' }}", "it repeats"),
    ],
    ids=["numbered", "rewritten", "repeated"],
)
def test_a_template_that_go_cannot_express_is_refused_and_nothing_is_left(part, said):
    tiny.save_model("llama", "model")
    template = f"{{% for m in messages %}}{part}{{{{ eos_token }}}}{{% endfor %}}"
    Path("model/chat_template.jinja").write_text(template)
    with pytest.raises(UserError, match=f"cannot be written for Ollama: {said}"):
        export()
    assert [*Path().iterdir()] == [Path("model")]
