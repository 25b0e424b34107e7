"""Which tokens are supervised, with the published chat templates."""

import re
from itertools import groupby

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.sft import tiny
from toolkit_sft.data.conversation import BadRow
from toolkit_sft.data.encoding import Encoder
from toolkit_sft.data.layouts import Layouts
from toolkit_sft.data.template import plain_template
from toolkit_sft.settings import Data

pytestmark = pytest.mark.slow

END = "<|im_end|>"
TOOLS = [{"name": "add", "description": "Adds", "parameters": {"type": "object", "properties": {}}}]
CALLING = [
    {"role": "user", "content": "Add"},
    {"role": "assistant", "tool_calls": [{"name": "add", "arguments": '{"a": 1}'}]},
    {"role": "tool", "content": "RESULT"},
    {"role": "assistant", "content": "One"},
]


def chat(*texts):
    return [
        {"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)
    ]


def encoder(tokenizer, prompt=3584, completion=512, most=4096, truncate="middle"):
    tokenizer = tiny.tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
    lengths = {"max_prompt_length": prompt, "max_completion_length": completion, "max_length": most}
    return Encoder(tokenizer, Data(train_file="rows", truncate=truncate, **lengths))


def turns(using, row):
    """For each supervised run: all the ids before it, and its text."""
    return runs(using, using.encode(Layouts().read(row).example))


def runs(using, encoded):
    found = []
    for sequence in encoded.sequences:
        for learnt, run in groupby(range(len(sequence.ids)), sequence.supervised.__getitem__):
            first, *rest = run
            if learnt:
                text = using.tokenizer.decode(sequence.ids[first : first + 1 + len(rest)])
                found.append((sequence.ids[:first], text))
    return found


def inference(using, messages, **options):
    return using.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, **options
    ).input_ids


@pytest.mark.parametrize(
    ("template", "before", "ending", "sequences"),
    [
        ("smollm2", "", END, 1),
        ("llama3", "", "<|eot_id|>", 2),  # Its prompt's last token splits once text follows.
        ("gemma", "", "<end_of_turn>", 1),
        ("qwen3_5_nothink", "", END, 2),
        ("qwen3", "<think>\n\n</think>\n\n", END, 2),
    ],
)
def test_each_answer_and_its_ending_follow_what_inference_sees(template, before, ending, sequences):
    using, messages = encoder(template), chat("Hi", "Hello", "And?", "Bye")
    assert turns(using, messages) == [
        (inference(using, messages[:1]), f"{before}Hello{ending}"),
        (inference(using, messages[:3]), f"{before}Bye{ending}"),
    ]
    encoded = using.encode(Layouts().read(messages).example)
    assert len(encoded.sequences) == sequences
    assert {*encoded.stop_ids} == {tiny.SPECIAL.index(ending)}


def test_tokens_do_not_merge_across_the_end_of_the_prompt():
    using, messages = encoder("smollm2"), chat("Hi", "\n\nHello")
    prompt = inference(using, messages[:1])
    assert using.tokenizer.apply_chat_template(messages).input_ids[: len(prompt)] != prompt
    assert turns(using, messages) == [(prompt, f"\n\nHello{END}")]


def test_sentencepiece_adds_no_space_before_an_answer_and_no_second_bos():
    pieces = ["<unk>", "<s>", "</s>", "▁", "\n", *":AUabeinrstx", ":a"]
    bpe = Tokenizer(
        models.BPE({p: i for i, p in enumerate(pieces)}, [(":", "a")], unk_token="<unk>")
    )
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.Metaspace(), decoders.Fuse()
    bpe.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = plain_template(tokenizer).replace(": {{", ":{{")
    ((prompt, answer),) = turns(encoder(tokenizer), chat("x", "ab"))
    assert (prompt[0], prompt.count(1), answer) == (1, 1, "ab</s>")


@pytest.mark.parametrize(("template", "count"), [("gemma", 1), ("llama3", 1), ("smollm2", 0)])
def test_bos_is_what_the_template_gives(template, count):
    tokenizer = tiny.tokenizer(template)
    adds_bos = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 3)])
    tokenizer.backend_tokenizer.post_processor = adds_bos
    assert turns(encoder(tokenizer), chat("Hi", "Hello"))[0][0].count(3) == count


def test_a_turn_of_no_weight_is_context_only():
    messages = chat("a", "b", "c", "d")
    messages[1]["weight"] = 0
    assert [text for _, text in turns(encoder("smollm2"), messages)] == [f"d{END}"]


@pytest.mark.parametrize("reply", [{"reasoning": "Hm"}, {"content": "<think>\nHm\n</think>\n\nOk"}])
def test_reasoning_follows_the_prompt_that_turns_thinking_on(reply):
    using, (asked, answer) = encoder("qwen3_5_nothink"), chat("Hi", "Ok")
    prompt = inference(using, [asked], enable_thinking=True)
    assert turns(using, [asked, answer | reply]) == [(prompt, f"Hm\n</think>\n\nOk{END}")]


@pytest.mark.parametrize("thought", ["", "Hm"])
def test_a_think_block_that_the_prompt_opens_is_closed(thought):
    using, (asked, answer) = encoder("deepseek_r1_distill"), chat("Hi", "Ok")
    ((prompt, text),) = turns(using, [asked, answer | {"reasoning": thought}])
    assert using.tokenizer.decode(prompt).endswith("<think>\n")
    assert text.startswith(f"{thought}\n</think>\n\nOk")


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        ("llama3_1", {**CALLING[1], "content": "Let me see."}),
        ("qwen3_5_nothink", {"role": "assistant", "content": "Write <think> and </think> there"}),
    ],
)
def test_an_answer_that_the_template_would_lose_a_part_of_is_a_bad_row(template, reply):
    with pytest.raises(BadRow, match="drops a part of the answer"):
        turns(encoder(template), {"messages": [CALLING[0], reply], "tools": TOOLS})


def test_a_template_s_date_is_the_same_on_every_day():
    using = encoder("llama3_2")
    assert "01 Jan 2025" in using.tokenizer.decode(turns(using, chat("Hi", "Ok"))[0][0])


@pytest.mark.parametrize(
    ("template", "call", "remarks"),
    [
        ("qwen3_5_nothink", "<function=add>\n<parameter=a>\n1\n</parameter>\n</function>", set()),
        ("smollm2", '{"name": "add", "arguments": {"a": 1}}', {"tools"}),
    ],
)
def test_calls_are_supervised_and_their_results_are_not(template, call, remarks):
    using, row = encoder(template), {"messages": CALLING, "tools": TOOLS}
    (first, calling), (second, answer) = turns(using, row)
    assert (calling, answer) == (f"<tool_call>\n{call}\n</tool_call>{END}", f"One{END}")
    assert "Adds" in using.tokenizer.decode(first)
    assert "<tool_response>\nRESULT" in using.tokenizer.decode(second)
    assert using.encode(Layouts().read(row).example).remarks == remarks


def test_a_system_prompt_is_kept_where_the_template_has_no_such_role():
    using = encoder("gemma")
    ((prompt, _),) = turns(using, {"system": "Be brief", "prompt": "Hi", "completion": "Ok"})
    assert prompt == inference(using, chat("Be brief\n\nHi"))


@pytest.mark.parametrize(
    ("part", "kept"),
    [("middle", "START.*QUESTION"), ("head", "[^S]*QUESTION"), ("tail", "START[^Q]*")],
)
def test_a_long_prompt_loses_content_and_never_the_template(part, kept):
    using = encoder("qwen3_5_nothink", prompt=120, truncate=part)
    row = {"system": "Be brief", "prompt": f"START {'é日 log ' * 900} QUESTION", "completion": "Ok"}
    ((prompt, answer),) = turns(using, row)
    start = re.escape(f"<|im_start|>system\nBe brief{END}\n<|im_start|>user\n")
    end = re.escape(f"{END}\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
    assert re.fullmatch(start + kept + end, text := using.tokenizer.decode(prompt))
    assert "\ufffd" not in text
    assert 112 <= len(prompt) <= 120
    assert answer == f"Ok{END}"


def test_a_cut_answer_is_not_taught_to_stop():
    using = encoder("smollm2", completion=10)
    ((_, answer),) = turns(using, chat("Hi", "x" * 10))
    assert answer == "x" * 10
    assert turns(using, chat("Hi", "x" * 9))[0][1] == "x" * 9 + END


def test_a_long_chat_loses_its_oldest_exchanges_whole():
    using = encoder("llama3", prompt=200)
    found = turns(using, messages := chat(*(f"message number {n}" for n in range(60))))
    assert [text for _, text in found] == [f"{m['content']}<|eot_id|>" for m in messages[1::2]]
    assert found[-1][0] in [inference(using, messages[start:-1]) for start in range(2, 56, 2)]


def test_a_budget_that_the_template_alone_fills_is_a_bad_row():
    with pytest.raises(BadRow, match="leave no room"):
        turns(encoder("smollm2", prompt=20), chat("Hi", "Ok"))


@given(
    st.lists(st.tuples(st.integers(1, 400), st.integers(1, 150)), min_size=1, max_size=4),
    st.integers(60, 300),
    st.integers(1, 100),
    st.integers(120, 400),
)
def test_every_turn_is_supervised_within_every_budget(sizes, prompt, completion, most):
    using = encoder("gemma", prompt, completion, most)
    messages = chat(*(text for asked, said in sizes for text in ("é" * asked, "x" * said)))
    found = turns(using, messages)
    assert len(found) == len(sizes)
    for (before, answer), (_, said) in zip(found, sizes, strict=True):
        length = len(using.tokenizer(answer).input_ids)
        assert len(before) <= prompt
        assert min(said + 1, completion, most // 2) <= length <= min(completion, most - len(before))
        assert answer.endswith("<end_of_turn>") == (length == said + 1)
