import json

import pytest

from toolkit_sft.data.conversation import BadRow, Message
from toolkit_sft.data.layouts import Layouts

USER, ASSISTANT = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "7"}
TOOL = {"name": "add", "parameters": {"type": "object"}}


def read(row, **fields):
    return Layouts(**fields).read(row).conversation


def said(row, **fields):
    return [(message.role, message.content) for message in read(row, **fields).messages]


@pytest.mark.parametrize(
    ("row", "layout"),
    [
        ({"messages": [USER, ASSISTANT]}, "messages"),
        ([USER, ASSISTANT], "messages"),
        ({"Messages": json.dumps([USER, ASSISTANT])}, "messages"),
        (
            {"messages": [{"Role": "USER", "Content": "Q"}, {"role": " Model", "content": 7}]},
            "messages",
        ),
        (
            {"messages": [{**USER, "content": [{"type": "text", "text": "Q"}]}, ASSISTANT]},
            "messages",
        ),
        ({"messages": [{**USER, "tool_calls": None}, ASSISTANT], "prompt": "Q"}, "messages"),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "GPT", "value": "7"}]},
            "sharegpt",
        ),
        ({"prompt": "Q", "completion": "7", "messages": None}, "prompt/completion"),
        ({"prompt": [USER], "completion": [ASSISTANT]}, "prompt/completion"),
        (
            {"prompt": json.dumps([USER]), "completion": json.dumps([ASSISTANT])},
            "prompt/completion",
        ),
        ({"messages": [USER], "answer": 7}, "messages/answer"),
        ({" Question": "Q", "ANSWER": 7}, "question/answer"),
        ({"instruction": "Q", "input": float("nan"), "output": "7", "system": ""}, "alpaca"),
        ({"input": "Q", "output": "7"}, "input/output"),
    ],
)
def test_each_layout_is_detected_and_gives_the_same_conversation(row, layout):
    assert Layouts().read(row).layout == layout
    assert read(row).messages == (Message("user", "Q"), Message("assistant", "7"))


def test_alpaca_keeps_its_input_history_and_system_prompt():
    row = {"instruction": "Q", "input": "I", "output": 0, "system": "S", "history": [["a", "b"]]}
    turns = [("user", "a"), ("assistant", "b"), ("user", "Q\n\nI"), ("assistant", "0")]
    assert said(row) == [("system", "S"), *turns]


def test_named_fields_win_and_the_others_are_listed():
    row = {"Log": "L", "verdict": False, "input": "P", "completion": "C", "note": ""}
    fields = {"prompt_field": "log", "completion_field": "Verdict"}
    assert said(row, **fields) == [("user", "L"), ("assistant", "false")]
    assert Layouts(**fields).read(row).unread == ["input", "completion"]
    assert said({"chat": [USER, ASSISTANT], "answer": "x"}, prompt_field="chat")[-1][1] == "7"


def test_tool_calls_are_the_same_as_objects_and_as_json_text():
    def openai(arguments):
        call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
        calling = {"role": "assistant", "content": None, "tool_calls": [call]}
        messages = [USER, calling, {"role": "tool", "content": "7"}, ASSISTANT]
        return {"messages": messages, "tools": [{"type": "function", "function": TOOL}]}

    call = json.dumps({"name": "add", "arguments": {"A": 7}})
    turns = [("human", "Q"), ("function_call", call), ("observation", "7"), ("gpt", "7")]
    sharegpt = {"conversations": [{"from": who, "value": text} for who, text in turns]}
    conversation = read({**sharegpt, "tools": json.dumps([TOOL])})
    assert conversation == read(openai({"A": 7})) == read(openai('{"A": 7}'))
    assert conversation.messages[2].answers.arguments == {"A": 7}


def test_reasoning_is_the_same_as_a_field_and_as_a_part():
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "7"}]
    as_part = read([USER, {**ASSISTANT, "content": parts}])
    assert as_part == read([USER, {**ASSISTANT, "reasoning_content": "Hm"}])
    assert as_part.messages[1] == Message("assistant", "7", reasoning="Hm")


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("text", "not an object"),
        ({"text": "a", "id": 1}, r"no prompt with an answer is found \(the row has: text, id\)"),
        ({"prompt": "Q", "completion": None}, '"completion" is null'),
        ({"prompt": "Q", "completion": ["a", "b"]}, r"\"completion\" is \['a', 'b'\], not text"),
        ({"prompt": "Q", "completion": float("inf")}, "is inf, not text"),
        ({"prompt": " ", "completion": "A"}, '"prompt" is empty'),
        ({"prompt": "Q", "completion": "\ud800"}, "surrogate"),
        ({"prompt": "Q", "Prompt": "R", "completion": "A"}, "twice, in two spellings"),
        ({"question": "Q", "answer": "A", "response": "B"}, "could each be the answer"),
        (
            {"messages": [USER, ASSISTANT], "prompt": "P", "output": "A"},
            "could each be the example",
        ),
        ({"messages": []}, "no messages"),
        ({"messages": "hello"}, "not valid JSON"),
        ({"messages": "[" * 99 + "]" * 99}, "nested more than 64 deep"),
        ({"messages": [USER, ASSISTANT] * 501}, "over 1,000 messages"),
        ([USER, ASSISTANT, USER], 'the last message is from "user"'),
        ([ASSISTANT, USER, ASSISTANT], "the first message"),
        ([USER, {**ASSISTANT, "role": "critic"}], "message 2 has the role 'critic'"),
        ([USER, {**ASSISTANT, "weight": 0}], "weight of 0"),
        ([{**USER, "content": [{"type": "image_url"}]}, ASSISTANT], "part of type 'image_url'"),
        ([USER, {**ASSISTANT, "tool_calls": [{"name": "f", "arguments": "{"}]}], "not valid JSON"),
    ],
)
def test_a_bad_row_says_what_is_wrong(row, problem):
    with pytest.raises(BadRow, match=problem):
        read(row)
