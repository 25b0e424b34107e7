"""Generated conversations under every chat template that trl ships.

Each piece of text is a distinct word. The references are transformers' rendering of the row as
it was written, and a table of the tokens at which each family of models stops.
"""

import json
import random
import re
from importlib.metadata import distribution
from itertools import count, product
from pathlib import Path

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.sft import tiny
from tests.sft.test_encoding import CALLING, TOOLS, chat, encoder, runs, turns
from toolkit_sft.data.conversation import BadRow
from toolkit_sft.data.layouts import Layouts

pytestmark = pytest.mark.slow

FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
ROWS_EACH = 3
EOS = "<eos>"
THOUGHT = {"thinking": "Hm"}
# By the start of a template's name: what ends an answer, and a tool call if that is different.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<\uff5cend▁of▁sentence\uff5c>"],
    "gemma4_v[26]": ["<turn|>"],  # A tool's result has a turn of its own.
    "gemma4|diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>"],
    "llava": ["</s>"],
    "mistral": [EOS],
    "muse": ["<|eot|>"],
    "olmo3_instruct.*training": ["<|im_end|>"],
    "olmo3": [EOS, "<|im_end|>"],
    "phi3|phi4_mini": ["<|end|>"],
    "lfm2|nemotron|phi4|qwen|smollm2": ["<|im_end|>"],
}
SPECIAL = re.compile(
    r"<\|\w+\|?>|<\w+\|>|<\uff5c[^\uff5c]+\uff5c>|\[/?[A-Z_]+\]|<(?:start|end)_of_\w+>|</s>"
    r"|</?assistant>"
)
ORDINARY = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>"]
WORD = re.compile(r"w\d+z")
# What a prompt may end with, that a written answer does not start with.
PREFILL = re.compile(r"(</?think>|<turn\|>|<\|channel>thought|<channel\|>|\s)*")


def tokenizer_for(name):
    """A token for each byte, and for each of the template's marks."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bpe = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.decoder = decoders.ByteLevel()
    template = re.sub(r"strftime_now\(.*?\)", '"2025-01-01"', tiny.template(name))
    bpe.add_special_tokens(sorted({*SPECIAL.findall(template), "<|user|>", "<|assistant|>"}))
    bpe.add_tokens([AddedToken(tag, normalized=False) for tag in ORDINARY])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<bos>", eos_token=EOS, chat_template=template
    )


def generate(rng, richness):
    """A row in OpenAI's form. `richness` is the chance of each feature beyond a plain chat."""
    words, messages, tools = (f"w{n}z" for n in count()), [], []

    def maybe(share=1.0):
        return rng.random() < richness * share

    def text():
        return rng.choice([" ", "\n", ' "é日" ', "\n\n1. "]).join([next(words), next(words)])

    def reply(**fields):
        fields |= {"reasoning_content": text()} if maybe() else {}
        messages.append({"role": "assistant", **fields, **({"weight": 0} if maybe(0.3) else {})})

    def call():
        function = {"name": rng.choice(tools)["function"]["name"], "arguments": {"q": text()}}
        return {"type": "function", "id": f"id{rng.randrange(10**7):07}", "function": function}

    for _ in range(2 * maybe()):
        schema = {"type": "object", "properties": {"q": {"type": "string", "description": text()}}}
        function = {"name": f"tool{len(tools)}", "description": text(), "parameters": schema}
        tools.append({"type": "function", "function": function})
    for role, share in (("system", 1), ("developer", 0.4)):
        messages += [{"role": role, "content": text()}] * maybe(share)
    for exchange in range(rng.randint(1, 3)):
        messages += [{"role": "system", "content": text()}] * (exchange > 0 and maybe(0.2))
        messages.append({"role": "user", "content": text()})
        for _ in range(rng.randint(0, 2) if tools else 0):
            calls = [call() for _ in range(1 + maybe(0.6))]
            reply(content=text() if maybe(0.4) else "", tool_calls=calls)
            for made in calls:
                named = {"tool_call_id": made["id"], "name": made["function"]["name"]}
                messages.append({"role": "tool", "content": text(), **named})
        reply(content=text())
    messages[-1].pop("weight", None)
    return {"messages": messages, "tools": tools}


def renderings(tokenizer, row, end):
    """Each (prompt, whole text) that a server could make for the message at `end`."""

    def spelled(message, as_text, as_parts, bare):
        message = json.loads(json.dumps(message).replace('"developer"', '"system"'))
        if thought := message.get("reasoning_content"):
            message |= {"thinking": thought, "reasoning": thought}
        for call in message.get("tool_calls", ()) if as_text else ():
            arguments = call["function"]["arguments"]
            call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
        if bare and not message["content"]:
            return {key: value for key, value in message.items() if key != "content"}
        parts = [{"type": "text", "text": message["content"]}]
        return message | {"content": parts} if as_parts else message

    thinks = "reasoning_content" in row["messages"][end]
    modes = [{"enable_thinking": True}, {}] if thinks else [{}, {"enable_thinking": False}]
    for as_parts, bare, as_text, mode in product(*[(False, True)] * 3, modes):
        messages = [spelled(m, as_text, as_parts, bare) for m in row["messages"][: end + 1]]
        options = {"tools": row["tools"] or None, "tokenize": False, **mode}
        try:
            prompt = tokenizer.apply_chat_template(
                messages[:-1], add_generation_prompt=True, **options
            )
            yield prompt, tokenizer.apply_chat_template(messages, **options)
        except Exception:
            yield None, ""


def words_of(value):
    return WORD.findall(value if isinstance(value, str) else json.dumps(value))


def template_loses_text(tokenizer, row):
    """Whether, in some spelling, it fails or leaves out a word that no earlier turn has taught."""
    taught = 0
    for at, message in enumerate(row["messages"]):
        if message["role"] == "assistant" and "weight" not in message:
            due = {*words_of([row["tools"], row["messages"][taught : at + 1]])}
            _, whole = next(renderings(tokenizer, row, at))
            if not due <= {*words_of(whole)}:
                return True
            taught = at + 1
    return False


def check_turn(prompt, answer, candidates, stops):
    """`answer`, without its last token, must be all that the template writes beyond `prompt`."""
    whole = None
    for text in (text for given, text in candidates if given == prompt):
        is_exact = text.startswith(prompt + answer.rstrip())
        whole = text if is_exact else whole or text
        if is_exact:
            break
    assert whole, f"inference would not give this prompt: {prompt}"
    if answer.rstrip() not in whole:  # The template leaves the block that its prompt opens open.
        assert prompt.rstrip().endswith("<think>")
        answer = answer.removeprefix("\n</think>\n\n")
    before, found, after = whole.rpartition(answer.rstrip())
    assert found
    assert not after.strip() or after.lstrip().startswith((*stops, EOS))
    assert not words_of(after)
    if before != prompt:  # It rewrites earlier turns, or its prompt opens or closes a thought.
        tail, header = WORD.split(prompt)[-1], WORD.split(before)[-1].rstrip()
        assert tail.startswith(header)
        assert PREFILL.fullmatch(tail, len(header))


def check_row(name, using, row):
    """Returns how the row fared."""
    tokenizer = using.tokenizer
    try:
        encoding = using.encode(Layouts().read(row).example)
    except BadRow:
        assert template_loses_text(tokenizer, row)
        return "refused"
    remarks = encoding.remarks
    found = [(tokenizer.decode(prompt), answer) for prompt, answer in runs(using, encoding)]
    trained = [
        (at, message)
        for at, message in enumerate(row["messages"])
        if message["role"] == "assistant" and "weight" not in message
    ]
    stops = next(tokens for start, tokens in STOPS.items() if re.match(start, name))
    is_rewritten = bool(remarks - {"template-omits"})  # As plain text, which a warning says.
    for (prompt, answer), (at, message) in zip(found, trained, strict=True):
        assert sorted(words_of(answer)) == sorted(words_of(message))
        stop = stops[-1] if "tool_calls" in message and "tools" not in remarks else stops[0]
        assert answer.endswith(stop)
        assert answer.count(stop) == 1
        tail = WORD.split(prompt)[-1]
        assert (tail + answer).rfind("<think>") <= (tail + answer).rfind("</think>")
        if not is_rewritten:
            check_turn(prompt, answer.removesuffix(stop), renderings(tokenizer, row, at), stops)
    if not {*words_of(row)} <= {*words_of(found)}:
        assert "template-omits" in remarks
    elif "template-omits" in remarks:
        assert template_loses_text(tokenizer, row)
    return "rewritten" if is_rewritten else "exact"


@pytest.mark.parametrize("name", NAMES)
def test_every_word_is_kept_or_reported_and_each_turn_is_what_inference_needs(name):
    using, rng = encoder(tokenizer_for(name), prompt=10**5, most=10**5), random.Random(name)
    assert check_row(name, using, generate(rng, richness=0)) == "exact"
    for _ in range(ROWS_EACH - 1):
        check_row(name, using, generate(rng, richness=0.6))


def encoded(name, messages, **fields):
    using = encoder(tokenizer_for(name))
    row = {"messages": messages, "tools": TOOLS, **fields}
    found = [(using.tokenizer.decode(prompt), answer) for prompt, answer in turns(using, row)]
    return found, using.encode(Layouts().read(row).example).remarks


def test_an_answer_keeps_its_channel_where_the_template_drops_earlier_reasoning():
    (_, (_, answer)), _ = encoded("gptoss", [CALLING[0], CALLING[1] | THOUGHT, *CALLING[2:]])
    assert answer == "<|channel|>final<|message|>One<|return|>"


def test_a_second_call_that_the_template_drops_makes_a_bad_row_even_if_it_is_the_same():
    twice = CALLING[1] | {"tool_calls": CALLING[1]["tool_calls"] * 2}
    with pytest.raises(BadRow, match="drops one of a turn's tool calls"):
        encoded("gptoss", [CALLING[0], twice])


@pytest.mark.parametrize("name", ["gptoss", "qwen3_vl", "deepseek_r1_distill"])
def test_a_developer_message_that_the_template_would_drop_joins_the_system_prompt(name):
    told = [{"role": "system", "content": "Be brief"}, {"role": "developer", "content": "French"}]
    ((prompt, _),), remarks = encoded(name, [*told, *chat("Hi", "Oui")], tools=[])
    assert "Be brief\n\nFrench" in prompt
    assert remarks == {"later-system"}


def test_a_turn_with_no_ending_stops_at_the_next_speaker_s_token_and_so_does_generation():
    using = encoder(tokenizer_for("glm4moe"))
    calling, answer = (text for _, text in turns(using, {"messages": CALLING, "tools": TOOLS}))
    assert calling.endswith("</tool_call><|observation|>")
    assert answer.endswith("One<|user|>")
    encoded = using.encode(Layouts().read({"messages": CALLING, "tools": TOOLS}).example)
    assert using.tokenizer.convert_ids_to_tokens(encoded.stop_ids[::-1]) == STOPS["glm"]


def test_a_call_with_no_text_is_not_taught_an_empty_message():
    ((_, calling),), _ = encoded("inkling", CALLING[:2])
    assert calling.startswith("add<|content_invoke_tool_json|>")


def test_thinking_is_turned_on_only_for_an_answer_with_reasoning():
    ((prompt, _),), _ = encoded("gemma4_v5", [CALLING[0], CALLING[3] | THOUGHT])
    assert "<|think|>" in prompt
    ((prompt, answer),), _ = encoded("gemma4_v10", chat("Hi", "Ok"))
    assert "<|think|>" not in prompt
    assert (prompt.endswith("<|channel>thought\n<channel|>"), answer) == (True, "Ok<turn|>")


def test_a_row_s_template_variables_are_used_or_reported():
    def given(**options):
        return encoded("gptoss", chat("Hi", "Ok"), chat_template_kwargs=options)

    ((prompt, _),), remarks = given(reasoning_effort="high")
    assert ("Reasoning: high" in prompt, remarks) == (True, set())
    assert given(verbosity="low")[1] == {"template-omits"}
    with pytest.raises(BadRow, match='cannot set "chat_template"'):
        given(chat_template="{{ 1 }}")
