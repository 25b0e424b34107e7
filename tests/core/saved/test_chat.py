"""`toolkit chat`, with transformers' own template and greedy search as the reference."""

import io
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.core.saved.test_stored_models import open_stored
from tests.sft import tiny
from tests.sft.test_templates import tokenizer_for
from tests.support import TOOLKIT
from toolkit import UserError
from toolkit.cli.chat import chat
from toolkit.cli.generate import generate
from toolkit_sft.saved import generation
from toolkit_sft.saved.prompts import Prompter

SYSTEM = {"role": "system", "content": "Be brief."}
ECHO = """
    import time

    @hookimpl
    def open_chat(saved):
        def answer(messages, generation):
            if messages[-1]["content"] == "long":
                raise UserError("Too long.")
            generation.write(f"<{'|'.join(m['content'] for m in messages)}>".replace("\\n", "+"))
            while messages[-1]["content"] == "ramble":
                time.sleep(0.01)

        return answer
"""


@pytest.fixture
def talk(monkeypatch, capsys):
    def talk(lines, name="model", **options):
        capsys.readouterr()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines)))
        chat(name, **{"max_tokens": 6, **options})
        return capsys.readouterr()

    return talk


def save_talker(**changes):
    """A random model that writes only letters, so that an answer is one line."""
    model, tokenizer = (
        tiny.load_base("qwen2", tiny.save_model("qwen2", "model")),
        tiny.tokenizer("smollm2"),
    )
    for token, row in enumerate(model.lm_head.weight.data):
        row *= tokenizer.decode(token).isalpha() and tokenizer.decode(token).isascii()
    model.config.update(changes)
    model.save_pretrained("model")

    def answer(*texts):
        turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
        ids = tokenizer.apply_chat_template([SYSTEM, *turns], add_generation_prompt=True).input_ids
        drawn = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=6)
        return tokenizer.decode(drawn[0, len(ids) :])

    return answer


def test_each_piped_line_is_answered_after_the_turns_before_it_by_a_model_loaded_once(
    talk, monkeypatch
):
    answer, loads, load = save_talker(), [], generation.load_trained
    monkeypatch.setattr(generation, "load_trained", lambda *given: loads.append(1) or load(*given))
    said = talk(b"\xef\xbb\xbfWhy?\r\n\nAnd then?\n/reset\nAnd then?", system=SYSTEM["content"])
    first = answer("Why?")
    expected = [first, answer("Why?", first, "And then?"), answer("And then?")]
    assert said.out.splitlines() == expected
    assert (len({*expected}), len(loads)) == (3, 1)
    with pytest.raises(UserError, match="Line 2: The message is not valid UTF-8"):
        talk(b"Why?\ncaf\xe9")


def test_a_turn_ends_at_the_template_s_token_though_the_generation_config_lacks_it(talk):
    model = tiny.load_base("phi", tiny.save_model("phi", "model"))
    model.lm_head.bias.data[tiny.SPECIAL.index("<|im_end|>")] = 99
    model.save_pretrained("model")
    assert talk(b"Hello\n").out == "\n"


def test_a_chat_that_outgrows_the_context_forgets_its_oldest_turns_and_says_so(talk):
    answer = save_talker(max_position_embeddings=72)
    said = talk(b"One?\nTwo?\nThree?\n", system=SYSTEM["content"])
    first, second, third = said.out.splitlines()
    assert second == answer("One?", first, "Two?")
    assert (
        third == answer("Two?", second, "Three?") != answer("One?", first, "Two?", second, "Three?")
    )
    assert said.err.count("no longer sees the first 1 of your 3 messages") == 1
    with pytest.raises(UserError, match=r"Line 1: The prompt has .* 72 positions"):
        talk(b"x y " * 99)


def test_a_checkpoint_s_first_answer_is_that_of_generate(talk, capsys):
    open_stored("sft-v1")
    sampling = {"max_tokens": 6, "temperature": 1.0, "seed": 3}
    generate("run", prompt="Why?", **sampling)
    assert capsys.readouterr().out == talk(b"Why?", "run", **sampling).out


@pytest.mark.parametrize("version", ["bit-v1", "v1"])
def test_a_pretraining_run_is_no_chat_model(version, talk):
    open_stored(version)
    with pytest.raises(UserError, match="trains no chat model"):
        talk(b"Why?", "run")


def test_a_model_with_no_template_does_not_chat_but_continues_text(talk, capsys):
    tiny.save_model("gpt2", "model")
    with pytest.raises(UserError, match="not a chat model"):
        talk(b"Why?")
    generate("model", prompt="The disk", max_tokens=6)
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    ids = tokenizer("The disk", return_tensors="pt").input_ids
    drawn = tiny.load_base("gpt2", "model").generate(ids, max_new_tokens=6)
    assert capsys.readouterr().out == tokenizer.decode(drawn[0]) + "\n"


@pytest.mark.parametrize(
    ("name", "generated"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\nNo."),
        ("qwen3_5_think", "Hm.\n</think>\n\nNo."),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>No.",
        ),
    ],
)
def test_an_earlier_answer_s_reasoning_is_told_from_its_text(name, generated):
    reply = Prompter(tokenizer_for(name), None).reply(generated)
    assert (reply.reasoning, reply.content) == ("Hm.", "No.")


def test_at_a_terminal_ctrl_c_ends_an_answer_and_ctrl_d_leaves(plugin):
    plugin("echo", ECHO)
    Path("model").mkdir()
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([*TOOLKIT, "chat", "model"], **streams) as process:
        os.close(theirs)

        def until(end):
            shown = b""
            while end not in shown:
                shown += os.read(ours, 1)
            return shown

        def send(line, end=b">>> "):
            os.write(ours, line)
            return until(end)

        try:
            until(b">>> ")
            send(b"ramble\n", b"<ramble>")
            process.send_signal(signal.SIGINT)
            until(b">>> ")
            assert b"Too long." in send(b"long\n")
            send(b"two\\\n", b"... ")
            assert b"<ramble|<ramble>|two+lines>" in send(b"lines\n")
            send(b"/reset\n")
            assert b"<again>" in send(b"again\n")
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
