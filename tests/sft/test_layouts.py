import json

import pytest

from toolkit_sft.data.conversation import BadRow, Message
from toolkit_sft.data.layouts import Layouts

USER, ASSISTANT = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "7"}
TOOL = {"name": "add", "parameters": {"type": "object"}}


def read(row, **fields):
    return Layouts(**fields).read(row).example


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
        ({"conversation": [{"human": "Q", "assistant": "7"}]}, "messages"),
        ({"prompt": "Q", "completion": [USER, ASSISTANT]}, "prompt/completion"),
        ({"prompt": "Q", "completion": "7", "label": True, "images": []}, "prompt/completion"),
        ({"messages": [USER, ASSISTANT], "chosen": [USER, ASSISTANT], "rejected": "8"}, "messages"),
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


def test_parts_may_hold_text_reasoning_and_calls_as_values():
    call = {"name": "add", "arguments": {"A": 7}}
    values = {"reasoning": "Hm", "text": "7", "tool_call": json.dumps(call)}
    parts = [{"type": kind, "value": value} for kind, value in values.items()]
    row = Layouts().read([USER, {**ASSISTANT, "content": parts}])
    assert row.example == read([USER, {**ASSISTANT, "thinking": "Hm", "tool_calls": [call]}])
    assert row.unread == []


def test_calls_with_a_role_of_their_own_join_the_turn_before_them():
    calls = [{"name": "add", "arguments": {"A": n}} for n in (1, 2)]
    results = [{"role": "tool_response", "content": text} for text in "ab"]
    apart = [{"role": "tool_call", "content": json.dumps(call)} for call in calls]
    for text, before in (("", []), ("7", [ASSISTANT])):
        together = {"role": "assistant", "content": text, "tool_calls": calls}
        conversation = read([USER, *before, *apart, *results, ASSISTANT])
        assert conversation == read([USER, together, *results, ASSISTANT])
        assert [m.answers.arguments for m in conversation.messages[2:4]] == [{"A": 1}, {"A": 2}]


def test_a_result_finds_its_call_by_the_tool_s_name():
    calling = {"role": "assistant", "tool_calls": [{"name": "add"}, {"name": "sub"}]}
    results = [{"role": "tool", "name": name, "content": "7"} for name in ("sub", "add")]
    messages = read([USER, calling, *results, ASSISTANT]).messages
    assert [message.answers.name for message in messages[2:4]] == ["sub", "add"]


def trained(row, **fields):
    messages = read(row, **fields).messages
    return [m.content for m in messages if m.role == "assistant" and m.trained]


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        *[(key, 0.0, 1.0) for key in ("weight", "loss_weight", "loss_scale", "loss_mask")],
        *[(key, False, True) for key in ("train", "training", "loss")],
        ("masked", True, False),
    ],
)
def test_other_trainers_masks_are_honoured(key, off, on):
    wrong = {**ASSISTANT, "content": "54"}
    row = [{**USER, key: off}, {**wrong, key: off}, USER, {**ASSISTANT, key: on}]
    assert trained(row) == ["7"]
    assert (Layouts().read(row).unread, Layouts().read(row).remarks) == ([], set())
    assert trained([USER, {**wrong, "content": [{"text": "54", key: off}]}, *row[2:]]) == ["7"]
    assert Layouts().read([{**USER, key: on}, ASSISTANT]).remarks == {"loss-on-prompt"}


def test_replies_in_a_prompt_are_context_and_those_in_alpaca_s_history_are_trained_on():
    prompt = [USER, {**ASSISTANT, "content": "54"}, USER]
    assert trained({"prompt": prompt, "completion": [ASSISTANT]}) == ["7"]
    assert trained({"messages": prompt, "answer": "7"}) == ["7"]
    assert trained({"instruction": "Q", "output": "7", "history": [["a", "b"]]}) == ["b", "7"]


def test_keys_that_are_not_used_are_listed_at_every_level():
    call = {"type": "function", "id": "a", "function": {"name": "add", "strict": True}}
    asked = {"role": "user", "name": "Ann", "content": [{"type": "text", "text": "Q", "lang": "x"}]}
    row = {"messages": [asked, {**ASSISTANT, "tool_calls": [call]}], "image": "nginx:1.27"}
    unread = ["image", "lang (in a part)", "name (in a message)", "strict (in a tool call)"]
    assert Layouts().read(row).unread == unread


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        ({"prompt": "Q", "chosen": "7", "rejected": "8"}, "--completion-field chosen"),
        ({"prompt": [USER], "chosen": [ASSISTANT], "rejected": "8"}, "--completion-field chosen"),
        ({"messages": [USER], "chosen": ASSISTANT, "rejected": "8"}, "--completion-field chosen"),
        ({"chosen": [USER, ASSISTANT], "rejected": [USER]}, "--prompt-field chosen"),
        ({"messages": [USER, ASSISTANT], "rejected_response": "8"}, "--prompt-field messages"),
        ({"query": "Q", "response": "7", "rejected_response": "8"}, "--completion-field response"),
    ],
)
def test_preference_data_is_named_and_the_advice_reads_its_chosen_answers(row, advice):
    with pytest.raises(BadRow, match="this is preference data") as refusal:
        read(row)
    assert refusal.value.fix.endswith(advice)
    flag, key = advice.split()
    assert said(row, **{flag[2:].replace("-", "_"): key}) == [("user", "Q"), ("assistant", "7")]


def test_a_label_of_0_may_be_a_class_so_it_earns_a_warning():
    assert Layouts().read({"prompt": "Q", "answer": "7", "label": 0}).remarks == {"zero-label"}
    assert said({"prompt": "Q", "label": False}, completion_field="label")[1][1] == "false"


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("text", "not an object"),
        ({"body": "a", "id": 1}, r"no prompt with an answer is found \(the row has: body, id\)"),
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
        ({"messages": [USER, ASSISTANT], "label": False}, "rated data"),
        ({"prompt": "Q", "completion": "A", "label": "FALSE"}, "rated data"),
        ({"messages": [USER, ASSISTANT], "images": ["a.jpg"]}, 'needs media: it has "images"'),
        ({"prompt": "<audio>Q", "completion": "A", "audios": ["17"]}, "needs media"),
        ({"prompt": "<img>a/b.png</img>Q", "completion": "A"}, "needs media"),
        ([USER, {**ASSISTANT, "loss_scale": 2}], "the loss_scale 2"),
        ([USER, {**ASSISTANT, "train": True, "masked": True}], "partly in the loss"),
        ([USER, {**ASSISTANT, "content": [{"text": "a", "train": 0}, "b"]}], "partly in the loss"),
        ([USER, {**ASSISTANT, "train_detail": [{"train": False}]}], "cannot be applied"),
        ([{**USER, "content": [{"type": "image_url"}]}, ASSISTANT], "part of type 'image_url'"),
        ([USER, {**ASSISTANT, "tool_calls": [{"name": "f", "arguments": "{"}]}], "not valid JSON"),
    ],
)
def test_a_bad_row_says_what_is_wrong(row, problem):
    with pytest.raises(BadRow, match=problem):
        read(row)


@pytest.mark.parametrize("nothing", [False, [], ""])
def test_an_empty_value_is_no_reasoning_and_no_rejected_answer(nothing):
    row = {"messages": [USER, {**ASSISTANT, "thinking": nothing}], "rejected": nothing}
    assert read(row).messages[-1] == Message("assistant", "7")


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"messages": [{**USER, "images": ["a.png"]}, ASSISTANT]}, "needs media"),
        ({"messages": [USER, {**ASSISTANT, "kto_tag": False}]}, "rated data"),
        ({"messages": [USER, ASSISTANT], "weight": 0}, "leaves the row out"),
        ({"messages": [USER, {**ASSISTANT, "thinking": True}]}, "is a switch"),
        (
            {
                "messages": [USER, {**ASSISTANT, "thinking": "hm"}],
                "chat_template_kwargs": {"enable_thinking": False},
            },
            "turns thinking off",
        ),
    ],
)
def test_what_changes_a_rows_meaning_is_refused_at_any_level(row, problem):
    with pytest.raises(BadRow, match=problem):
        read(row)


def test_a_recipe_that_names_the_fields_itself_may_read_rated_rows():
    row = {"prompt": "Q", "completion": "7", "label": False}
    assert Layouts("prompt", "completion", reads_others=True).read(row).unread == ["label"]
