"""Preference data as people have it."""

import json

import pytest

from tests.sft import tiny
from tests.support import toolkit
from toolkit_sft.data import preferences
from toolkit_sft.data.conversation import BadRow
from toolkit_sft.data.encoding import Encoder
from toolkit_sft.data.layouts import Layouts
from toolkit_sft.settings import Data


def said(role, text):
    return {"role": role, "content": text}


def turn(speaker, text):
    return {"from": speaker, "value": text}


ASKED, GOOD, BAD = said("user", "Why?"), said("assistant", "Disk."), said("assistant", "No idea.")
EARLIER = [said("system", "Be brief."), said("user", "Hi"), said("assistant", "Hello")]
CALL = {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {}}]}
RESULT = said("tool", "full")
TEXTS = {"chosen": "Disk.", "rejected": "No idea."}
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Why?\n\nAssistant:"
ONE_TURN = {
    "strings": {"prompt": "Why?", **TEXTS},
    "messages": {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
    "implicit": {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
    "implicit strings": {key: f"Why? {text}" for key, text in TEXTS.items()},
    "a table's cells": {"Chosen": json.dumps([ASKED, GOOD]), "Rejected": json.dumps([ASKED, BAD])},
    "UltraFeedback": {"prompt": "Why?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}
    | {"messages": [ASKED, GOOD]},
    "repeated": {"prompt": "Why?", **{key: f"Why? {text}" for key, text in TEXTS.items()}},
    "HH, cut before the reply": {"prompt": "Human: Why?\n\n"}
    | {key: f"Assistant: {text}" for key, text in TEXTS.items()},
    "Alpaca": {"instruction": "Why?", "input": "", **TEXTS},
    "StackExchange": {"question": "Why?", "response_j": "Disk.", "response_k": "No idea."},
    "ms-swift": {"messages": [ASKED, GOOD], "rejected_response": "No idea."},
    "ms-swift, whole": {"messages": [ASKED, GOOD], "rejected_messages": [ASKED, BAD]},
    "ms-swift, older": {"query": "Why?", "response": "Disk.", "rejected_response": "No idea."},
    "OpenAI": {"input": {"messages": [ASKED]}, "preferred_output": [GOOD]}
    | {"non_preferred_output": [BAD]},
}
SEVERAL_TURNS = {
    "explicit": {"prompt": [*EARLIER, ASKED], **TEXTS},
    "implicit": {"chosen": [*EARLIER, ASKED, GOOD], "rejected": [*EARLIER, ASKED, BAD]},
    "prompt, then more": {"prompt": EARLIER, "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
    "history": {"system": "Be brief.", "history": [["Hi", "Hello"]], "question": "Why?", **TEXTS},
    "ShareGPT": {
        "conversations": [turn("human", "Hi"), turn("gpt", "Hello"), turn("human", "Why?")]
    }
    | {"system": "Be brief.", "chosen": turn("gpt", "Disk."), "rejected": turn("gpt", "No idea.")},
    "HH": {"system": "Be brief.", **{key: f"{TRANSCRIPT} {text}" for key, text in TEXTS.items()}},
    "HH, explicit": {"system": "Be brief.", "prompt": TRANSCRIPT}
    | {key: f" {text}" for key, text in TEXTS.items()},
}


def read(row, kind="pairs", **fields):
    found = preferences.read(Layouts(kind=kind, **fields), row)
    answers = [
        [(said(m.role, m.content), m.role == "assistant" and m.trained) for m in each.messages]
        for each in found.answers
    ]
    return answers, found.ratings, found.unread


def after(context, *answers):
    return [[*((message, False) for message in context), (answer, True)] for answer in answers]


@pytest.mark.parametrize("kind", ["pairs", "rated"])
@pytest.mark.parametrize("row", ONE_TURN.values(), ids=ONE_TURN)
def test_each_layout_gives_the_same_pair(row, kind):
    assert read(row, kind) == (after([ASKED], GOOD, BAD), [True, False], [])


@pytest.mark.parametrize("row", SEVERAL_TURNS.values(), ids=SEVERAL_TURNS)
def test_earlier_turns_are_context(row):
    assert read(row)[0] == after([*EARLIER, ASKED], GOOD, BAD)


@pytest.mark.parametrize(
    ("label", "is_good"), [(True, True), ("False", False), (1.0, True), (-1, False)]
)
def test_only_the_last_reply_is_rated(label, is_good):
    for row in (
        {"messages": [*EARLIER, ASKED, GOOD]},
        {"prompt": [*EARLIER, ASKED], "completion": "Disk."},
        {"system": "Be brief.", "prompt": TRANSCRIPT, "completion": "Disk."},
        {"system": "Be brief.", "history": [["Hi", "Hello"]], "query": "Why?", "output": "Disk."},
    ):
        assert read(row | {"label": label}, "rated") == (
            after([*EARLIER, ASKED], GOOD),
            [is_good],
            [],
        )


def test_a_rating_covers_a_whole_completion_and_outranks_a_stray_rejected():
    row = {"prompt": EARLIER[:2], "completion": [EARLIER[2], ASKED, GOOD], "label": False}
    (messages,), ratings, unread = read(row | {"rejected": "0", "kto_tag": False}, "rated")
    assert [is_scored for _, is_scored in messages] == [False, False, True, False, True]
    assert (ratings, unread) == ([False], ["rejected"])


def test_a_rating_covers_the_completion_s_field_and_nothing_else():
    asked = [EARLIER[1], EARLIER[2] | {"weight": 1}, ASKED]
    row = {"prompt": asked, "completion": "Disk.", "label": False}
    assert read(row, "rated")[0] == after([*EARLIER[1:], ASKED], GOOD)
    row = {"history": [["Hi", "Hello"]], "prompt": "Why?", "completion": [CALL, RESULT, GOOD]}
    (messages,) = read(row | {"label": True}, "rated")[0]
    assert [is_scored for _, is_scored in messages] == [False, False, False, True, False, True]


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected", "expected"),
    [
        ("Hello", "Hello! Can I help?", "Hello.", None),
        ("Hi", "Hi there", "Hiya", None),
        ("天空是", "天空是蓝色的", "天空是绿色的", None),
        ("Why?", "Why?\r\nDisk", "Why?\tNo", ["Disk", "No"]),
        ("def f():\n", "def f():\n    pass", "def f():\n  ...", ["    pass", "  ..."]),
        ("def f():", "def f():\n    pass", "def f(): ...", ["    pass", "..."]),
    ],
)
def test_a_prompt_is_removed_from_the_answers_only_as_whole_words(
    prompt, chosen, rejected, expected
):
    row = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    found = preferences.read(Layouts(kind="pairs"), row)
    assert [a.messages[-1].content for a in found.answers] == (expected or [chosen, rejected])
    assert found.remarks == {"repeated-prompt" if expected else "kept-prompt"}


def test_only_the_named_prompt_is_removed_from_the_answers():
    row = {"q": "Why?", "prompt": "The", "chosen": "The disk", "rejected": "The fan"}
    found = preferences.read(Layouts(prompt_field="q", kind="pairs"), row)
    assert [a.messages[-1].content for a in found.answers] == ["The disk", "The fan"]


def test_an_answer_that_is_all_of_the_common_start_keeps_its_last_word():
    found = preferences.read(Layouts(kind="pairs"), {"chosen": "It is ", "rejected": "It is red"})
    assert [[m.content for m in a.messages] for a in found.answers] == [
        ["It", "is "],
        ["It", "is red"],
    ]


@pytest.mark.parametrize(
    ("key", "context", "start"),
    [
        ("messages", EARLIER, [ASKED]),
        ("messages", [ASKED, CALL], [RESULT]),
        ("prompt", [ASKED, CALL], [RESULT, CALL, RESULT]),
        ("prompt", [ASKED, EARLIER[2]], [ASKED]),
    ],
)
def test_a_context_that_the_answers_continue_is_kept_whole(key, context, start):
    row = {key: context, "chosen": [*start, GOOD], "rejected": [*start, BAD]}
    whole = {name: [*context, *row[name]] for name in TEXTS}
    assert read(row) == read(whole)


def test_a_fine_tune_reads_printed_messages_as_text_and_says_so():
    row = Layouts().read({"prompt": "Show one.", "completion": str([GOOD])})
    assert (row.example.messages[-1].content, row.remarks) == (str([GOOD]), {"printed-messages"})


def test_a_prompt_that_only_starts_like_a_transcript_is_text():
    assert read({"prompt": "Human: hi", **TEXTS})[0] == after(
        [said("user", "Human: hi")], GOOD, BAD
    )


def test_the_rejected_answer_cannot_be_named_as_the_chosen():
    with pytest.raises(BadRow, match="both the chosen and the rejected"):
        read(ONE_TURN["strings"], completion_field="rejected")


def test_named_fields_are_used_and_others_are_reported():
    row = {"log": "Why?", "best": "Disk.", "rejected": "No idea.", "score": 3, "label": False}
    found = read(row, prompt_field="log", completion_field="best")
    assert found == (after([ASKED], GOOD, BAD), [True, False], ["label", "score"])
    assert read({**ONE_TURN["implicit"], "prompt": "Something else"})[2] == ["prompt"]


@pytest.mark.parametrize(
    ("row", "kind", "message"),
    [
        ({"prompt": "a", "completion": "b"}, "pairs", "no rejected answer"),
        ({"prompt": "a", "completion": "b", "label": True}, "pairs", "lora-kto"),
        ({"prompt": "a", "completion": "b", "label": 3}, "rated", '"label" is 3'),
        ({"text": "a", "label": True}, "rated", "raw text"),
        ({"prompt": "a", "chosen": " ", "rejected": "b"}, "pairs", '"chosen" is empty'),
        ({"log": "a", "chosen": "The disk", "rejected": "The cache"}, "pairs", "--prompt-field"),
        ({"chosen": [ASKED, GOOD], "rejected": [said("user", "Eh?"), BAD]}, "pairs", "message 1"),
        ({"chosen": [ASKED, GOOD], "rejected": [ASKED]}, "pairs", "nothing to learn"),
        ({"chosen": "", "rejected": "b"}, "pairs", '"chosen" is empty'),
        ({"prompt": "a", "all": ["b", "c"], "chosen": "0", "rejected": "1"}, "pairs", "indices"),
        ({"prompt": "a", "chosen": str([GOOD]), "rejected": str([BAD])}, "pairs", "not JSON"),
        ({"chosen": f"{[ASKED, GOOD]}\n", "rejected": f"{[ASKED, BAD]}\n"}, "pairs", "not JSON"),
        (
            {key: [*EARLIER[1:], ASKED, GOOD] for key in ("messages", "chosen")}
            | {"rejected": [EARLIER[1], BAD, ASKED, BAD]},
            "pairs",
            "only some",
        ),
        (
            {"prompt": [said("system", "Other."), ASKED]}
            | {"chosen": [EARLIER[0], ASKED, GOOD], "rejected": [EARLIER[0], ASKED, BAD]},
            "pairs",
            "only some",
        ),
        ({"prompt": [EARLIER[0], ASKED], **ONE_TURN["implicit"]}, "pairs", "only some"),
        ({"messages": [EARLIER[0], ASKED, GOOD], **ONE_TURN["implicit"]}, "pairs", "only some"),
        (
            {"messages": [*EARLIER, ASKED, BAD | {"weight": 0}], "label": False},
            "rated",
            "weight of 0",
        ),
        ({"prompt": [ASKED, GOOD], **ONE_TURN["implicit"]}, "pairs", "holds an answer"),
        ({"prompt": "a", "output": "b", "label": True, "kto_tag": False}, "rated", "contradict"),
        ({"prompt": "<image>", "images": ["a.png"], **TEXTS}, "pairs", "media"),
    ],
)
def test_a_bad_row_says_why(row, kind, message):
    with pytest.raises(BadRow) as caught:
        read(row, kind)
    assert message in f"{caught.value.problem}. {caught.value.fix}"


def test_both_answers_follow_the_same_shortened_prompt():
    row = {"prompt": "disk " * 200, "chosen": "the cache " * 15, "rejected": "no"}
    limits = Data.model_construct(max_length=100, max_prompt_length=95, max_completion_length=50)
    answers = preferences.read(Layouts(kind="pairs"), row).answers
    encoder = Encoder(tiny.tokenizer("llama3"), limits)

    def prompts(sequences):
        return {tuple(each.ids[: each.supervised.index(True)]) for each in sequences}

    assert len(prompts(encoder.encode(answer).sequences[0] for answer in answers)) == 2
    sequences = encoder.encode_answers(answers).sequences
    assert len(prompts(sequences)) == 1
    assert max(len(each.ids) for each in sequences) <= 100


def test_data_check_shows_both_answers_and_names_the_recipe():
    tiny.write_rows(
        "pairs.jsonl", [ONE_TURN["strings"], {"prompt": "a", "chosen": "b", "rejected": "b"}]
    )
    shown = toolkit("data", "check", "pairs.jsonl").output
    for part in (
        "[[Disk.]]",
        "[[No idea.]]",
        "lora-dpo",
        "1 of 2 rows: the chosen and the rejected",
    ):
        assert part in shown
    assert (
        "lora-dpo"
        in toolkit("data", "check", "pairs.jsonl", "--recipe", "qwen-lora-sft", expect=2).output
    )
