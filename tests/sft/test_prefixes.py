"""Shared prefixes against plain transformers and peft, which take each sequence alone."""

import json
import random
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.sft import reference, tiny
from tests.sft.one_step import ALONE, build_task, on_two_workers, one_step
from tests.support import ROOT, errors, plan, series, toolkit
from toolkit.training.torch.distributed import process_group
from toolkit_sft.data import prefixes
from toolkit_sft.data.order import Order
from toolkit_sft.data.store import Split
from toolkit_sft.engine.branches import Branches
from toolkit_sft.engine.fast import tree_attention
from toolkit_sft.planning import sharing
from toolkit_sft.settings import SftSettings

pytestmark = pytest.mark.filterwarnings("ignore:Paged")

FAMILIES = ["llama", "qwen3", "qwen3_5", "gemma2"]


def forest(seed=0):
    """Three levels, duplicates, a row that is a prefix of others, and splits inside answers."""
    draw = random.Random(seed)

    def tokens(count, supervised):
        return [(draw.randrange(10, tiny.VOCABULARY), supervised) for _ in range(count)]

    system = tokens(70, False)
    rows = [tokens(30, False) + tokens(5, True)]
    for _ in range(2):
        asked = system + tokens(draw.randint(50, 70), False) + tokens(6, True)
        rows += [asked + tokens(count, True) for count in (1, 40, 55, 60, 50)]
        further = asked + tokens(20, True)
        rows += [further, further, further + tokens(18, False) + tokens(30, True)]
    rows += [system + tokens(2, True), system + tokens(3, False) + tokens(1, True)]
    rows.append([(token, at > 60) for at, (token, _) in enumerate(system)])  # Another mask.
    draw.shuffle(rows)
    return [[*map(list, zip(*row, strict=True))] for row in rows]


def expected(name, folder, lora=True):
    model = tiny.load_base(name, folder)
    model = reference.draw_adapter(reference.with_lora(model)) if lora else model
    pairs = ((torch.tensor([ids]), torch.tensor([learnt])) for ids, learnt in forest())
    loss = reference.backward(model.train(), [(ids, ids.where(on, -100)) for ids, on in pairs])
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {"held_out": loss, "loss": loss, **gradients}


def job(folder, **values):
    return {"model_name": str(folder), "sequences": forest(), "shared_prefixes": True, **values}


def assert_shared_and_same(ours, theirs):
    assert ours.pop("computed_tokens") < 0.45 * sum(len(ids) for ids, _ in forest())
    del ours["norm"]
    assert_close(ours, theirs, atol=1e-5, rtol=0)


@pytest.fixture
def _alone():
    with process_group(ALONE, 0):
        yield


@pytest.mark.slow
@pytest.mark.usefixtures("_alone")
@pytest.mark.parametrize("name", [*FAMILIES, "qwen3_5_recurrent_last", "gemma3", "olmo2"])
def test_trunks_and_whole_trees_give_the_gradients_of_sequences_apart(name, model_folder):
    theirs = expected(name, model_folder(name))
    for values in ({}, {"gradient_checkpointing": True}, {"micro_batch_size": 16}):
        task = build_task(**job(model_folder(name), **values))
        passes = task.grouping(True).shared([[at] for at in range(len(task.train))])
        is_nested = any(branch.branches for each in passes for branch in each.branches)
        assert is_nested == ("micro_batch_size" not in values)
        assert_shared_and_same(one_step(task), theirs)


@pytest.mark.slow
@pytest.mark.usefixtures("_alone")
def test_a_full_fine_tune_weights_the_head_s_gradient_by_the_counts(model_folder):
    ours = one_step(build_task(**job(model_folder("llama"), lora_r=0)))
    assert_shared_and_same(ours, expected("llama", model_folder("llama"), lora=False))


@pytest.mark.slow
@pytest.mark.usefixtures("_alone")
def test_a_loss_that_a_plugin_has_wrapped_is_still_the_one_trained_on(model_folder):
    task = build_task(**job(model_folder("llama")))
    own = task.loss
    task.loss = lambda *args: replace(found := own(*args), total=2 * found.total)
    theirs = expected("llama", model_folder("llama"))
    assert one_step(task)["loss"] == pytest.approx(2 * theirs["loss"], abs=1e-5)
    assert "a plugin has replaced the loss" in str(task.startup_findings())


def test_a_long_block_with_fewer_key_heads_than_threads_has_sdpa_s_gradients(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    node, example = prefixes.Node(0, 300, sample=0), (np.arange(300), np.ones(300, bool))
    batch = Branches([prefixes.Link(node, None)], lambda _: [example], torch.device("cpu"))
    qkv = [torch.randn(300, heads, 8, requires_grad=True) for heads in (6, 2, 2)]
    ours = tree_attention.attend(batch, tree_attention.Scores(0.3, 0, None), False, *qkv)
    theirs = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in qkv), is_causal=True, scale=0.3, enable_gqa=True
    ).transpose(0, 1)
    grads = (torch.autograd.grad(out.square().sum(), qkv) for out in (ours, theirs))
    assert_close(*grads, atol=1e-5, rtol=1e-5)


def test_scores_beyond_fp16_s_range_stay_finite():
    node = prefixes.Node(0, 4, sample=0)
    example = np.arange(4), np.ones(4, bool)
    batch = Branches([prefixes.Link(node, None)], lambda _: [example], torch.device("cpu"))
    q = torch.full((4, 1, 128), 24.0, dtype=torch.float16)
    out = tree_attention.attend(batch, tree_attention.Scores(128**-0.5, 0, 9), False, q, q, q)
    assert_close(out, q)


def test_the_estimate_sees_a_pass_of_many_answers_under_one_prompt():
    is_answer = np.arange(1100) >= 1000
    split = Split.in_memory([(np.where(is_answer, at + 1, 0), is_answer) for at in range(12)])
    passes = prefixes.Sharer.of(split, 1, prefixes.CPU_COSTS).arrange([[at] for at in range(12)])
    # The room is 1,650 tokens: the prompt, and six answers that see a copy of its keys.
    assert [*sharing._held(split, passes)] == [(1, 1, 0), (594, 7, 2000), (594, 7, 2000)]


@pytest.mark.slow
def test_a_released_run_resumes_unshared_and_in_its_own_order():
    shutil.copytree(ROOT / "tests/stored/sft-olmo2-v1", ".", dirs_exist_ok=True)
    command = ["recipe", "qwen-lora-sft", "--profile", "local", "--config", "config.yaml"]
    command += ["--output-dir", "run", "--resume-from-checkpoint", "latest"]
    settings = plan(*command)["settings"]
    assert (settings["shared_prefixes"], settings["shuffle_unit"]) == (False, "sequences")
    assert "would reorder" in str(errors(plan(*command, "--shuffle-unit", "rows")))


@pytest.mark.slow
def test_two_workers_share_too(model_folder):
    results = on_two_workers([job(model_folder(name)) for name in FAMILIES])
    for name, ours in zip(FAMILIES, results, strict=True):
        assert_shared_and_same(ours, expected(name, model_folder(name)))


@pytest.mark.slow
@pytest.mark.usefixtures("_alone")
@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_bf16_stays_as_near_to_fp32_as_it_does_unshared(name, model_folder):
    theirs = expected(name, model_folder(name))

    def error(shares):
        values = {"precision": "bf16", "shared_prefixes": shares}
        ours = one_step(build_task(**job(model_folder(name), **values)))
        names = [key for key in theirs if "lora" in key]
        return torch.cat([(ours[key] - theirs[key]).flatten() for key in names]).norm()

    assert error(True) < 1.5 * error(False)


@pytest.mark.slow
@pytest.mark.usefixtures("_alone")
@pytest.mark.parametrize("name", ["llama", "qwen3_5", "mistral_windowed"])
def test_the_gpu_s_gathers_and_padded_batches_give_the_same(name, model_folder, monkeypatch):
    """The flash kernel is replaced by its definition."""

    def attention(q, k, v, at_q, at_k, *_, scale, window_size_left=10**9, window_size_right=0):
        outs = []
        queries, keys, values = (
            q.split(at_q.diff().tolist()),
            *(x.split(at_k.diff().tolist()) for x in (k, v)),
        )
        for each in zip(queries, keys, values, strict=True):
            rows, columns = len(each[0]), len(each[1])
            back = torch.arange(columns - rows, columns)[:, None] - torch.arange(columns)
            mask = (back >= -window_size_right) & (back <= window_size_left)
            heads = (x.transpose(0, 1) for x in each)
            out = torch.nn.functional.scaled_dot_product_attention(
                *heads, mask, scale=scale, enable_gqa=True
            )
            outs.append(out.transpose(0, 1))
        return torch.cat(outs), *[torch.zeros(1)] * 4

    def gradients(grad, q, k, v, _out, _lse, *sizes, **options):
        with torch.enable_grad():
            qkv = [x.detach().requires_grad_() for x in (q, k, v)]
            return torch.autograd.grad(attention(*qkv, *sizes, **options)[0], qkv, grad)

    kernels = {"_flash_attention_forward": attention, "_flash_attention_backward": gradients}
    monkeypatch.setattr(tree_attention, "_aten", type("Aten", (), kernels))
    task = build_task(**job(model_folder(name), micro_batch_size=2, shared_prefixes=False))
    task.model.shares_prefixes, task.model.fast.attention.has_varlen = True, True
    task.settings = task.settings.model_copy(update={"shared_prefixes": True})
    monkeypatch.setattr(Branches, "on_cpu", property(lambda _: False, lambda *_: None), False)
    assert_shared_and_same(one_step(task), expected(name, model_folder(name)))


@given(
    st.lists(
        st.lists(
            st.tuples(st.integers(0, 2), st.sampled_from([1, 20, 90])), min_size=1, max_size=5
        ),
        min_size=1,
        max_size=14,
    ),
    st.integers(1, 3),
    st.integers(1, 3),
)
def test_any_forest_is_covered_once_and_within_the_room(rows, size, ranks):
    rows = [[9, *(token for token, count in runs for _ in range(count))] for runs in rows]
    split = Split.in_memory([(np.array(row), np.arange(len(row)) > 0) for row in rows])
    sharer, learnt = prefixes.Sharer.of(split, size, prefixes.CPU_COSTS), Counter()

    def walk(passes, past, held):
        for each in passes:
            assert held + each.tokens <= sharer.room
            known = dict(past)
            for node, parent in each.links:
                own = rows[node.sequences[0][0]][node.start : node.end]
                known[node] = [*known.get(parent, ()), *own]
                assert all(rows[sample][: node.end] == known[node] for sample, _ in node.sequences)
                learnt.update(
                    (s, at) for s, _ in node.sequences for at in range(node.start, node.end)
                )
            walk(each.branches, known, held + each.tokens)

    for share in sharer.shares(range(len(rows)), ranks):
        walk(sharer._passes(share), {}, 0)
    assert learnt == Counter((s, at) for s, row in enumerate(rows) for at in range(len(row)))


def test_a_chat_s_sequences_stay_together_in_every_epoch():
    split = Split.in_memory([(np.zeros(2, int), np.ones(2, bool))] * 12)
    split.rows = np.array([0, 3, 4, 9, 12])
    values = {"seed": 1, "global_batch_size": 12}
    order = Order(split, SftSettings.model_construct(**values))
    # These are part of the stored format: a resume must take the same samples.
    assert order.batch(1) == [3, 4, 5, 6, 7, 8, 0, 1, 2, 9, 10, 11]
    assert order.batch(2) == [9, 10, 11, 3, 4, 5, 6, 7, 8, 0, 1, 2]


def planned(*flags):
    local = ["recipe", "qwen-lora-sft", "--profile", "local", "--dev-fraction", 0]
    return " ".join(toolkit(*local, *flags, "--dry-run").output.split())


@pytest.mark.slow
def test_the_plan_and_data_check_say_what_a_run_then_saves(model_folder):
    turns = [
        {"role": "user", "content": "What broke? " * 9},
        {"role": "assistant", "content": "It."},
    ]
    tiny.write_rows("chats.jsonl", [{"messages": turns * count} for count in (3, 5)])
    flags = ["--model-name", model_folder("qwen3"), "--train-file", "chats.jsonl"]
    check = toolkit("data", "check", "chats.jsonl", *flags[:2], "--json")
    flags += ["--global-batch-size", 8, "--max-steps", 2]
    flags += ["--precision", "fp32", "--lora-dropout", 0]
    local = ["recipe", "qwen-lora-sft", "--profile", "local", "--dev-fraction", 0, *flags]
    said = toolkit(*local, "--output-dir", "shared").output
    toolkit(*local, "--output-dir", "apart", "--no-shared-prefixes")
    assert series("shared", "loss") == pytest.approx(series("apart", "loss"), abs=1e-5)
    tokens = series("shared", "tokens")
    assert tokens == series("apart", "tokens") == series("apart", "computed_tokens")
    saved = 1 - series("shared", "computed_tokens")[1] / tokens[1]
    assert saved > 0.5
    assert f"saves {saved:.0%} of the tokens" in " ".join(said.split())
    assert json.loads(check.stdout)["shared_prefix_saving"] > 0.3
    assert "under --fsdp, all workers" in planned(*flags, "--fsdp")


@pytest.mark.slow
def test_data_with_nothing_to_share_takes_the_usual_passes(model_folder):
    Path("rows.jsonl").write_text("".join(f'{{"text": "{n} disk"}}\n' for n in range(9)))
    shown = planned("--model-name", model_folder("qwen3"), "--train-file", "rows.jsonl")
    assert "not shared; that would save 0% of the tokens" in shown


@pytest.mark.thorough
def test_a_gpu_s_plan_counts_no_short_prefix_where_attention_is_unfused(model_folder):
    rows = [{"prompt": "ab" * 60 + str(n), "completion": "It."} for n in range(64)]
    flags = ["--train-file", tiny.write_rows("rows.jsonl", rows), "--hardware", "1xH100"]
    flags += ["--device", "cuda", "--global-batch-size", 16, "--micro-batch-size", 8]
    for name, precision, is_shared in [
        ("llama", "bf16", True),
        ("llama", "fp32", False),
        ("gemma2", "bf16", False),
    ]:
        shown = planned(*flags, "--model-name", model_folder(name), "--precision", precision)
        assert ("shared, which saves" if is_shared else "not shared; that would save 0%") in shown
