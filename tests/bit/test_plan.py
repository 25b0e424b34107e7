import pytest

from tests.bit.support import FULL, LOCAL
from tests.support import codes, errors, plan

BUILT_IN = ["--data-path", "builtin:python-reference"]


def test_the_full_plan_is_the_launchers_job():
    planned = plan(*FULL, "--seed", 0, env={"NCCL_DEBUG": "WARN"})
    assert planned["parameters"]["total"] == 679_630_848
    assert (planned["world_size"], planned["global_batch_size"]) == (4, 512)
    assert (planned["settings"]["micro_batch_size"], planned["settings"]["seq_length"]) == (4, 2048)
    env = planned["launch"]["env"]
    assert (env["PYTORCH_CUDA_ALLOC_CONF"], env["NCCL_DEBUG"]) == ("max_split_size_mb:512", "WARN")
    (unreachable,) = (found for found in errors(planned) if found["code"] == "hub")
    assert "wikitext" in unreachable["message"]
    assert "local copy with --data-path" in unreachable["fix"]


def test_the_launchers_own_spellings_work():
    words = "--nproc_per_node=2 --master_port=29511 --nnodes=2 --node_rank=1 --world-size 4"
    words += " --port 29511 --gradient-accumulation-steps 3"
    planned = plan(*LOCAL, *words.split())
    assert errors(planned) == []
    assert (planned["world_size"], planned["global_batch_size"]) == (4, 4 * 3 * 8)
    assert (planned["settings"]["master_port"], planned["settings"]["node_rank"]) == (29511, 1)


def test_the_world_size_sets_the_workers_and_accumulation_divides_a_given_batch():
    words = "--world-size 3 --global-batch-size 12 --gradient-accumulation-steps 2"
    planned = plan(*LOCAL, *words.split())
    assert errors(planned) == []
    assert (planned["settings"]["nproc"], planned["settings"]["micro_batch_size"]) == (3, 2)


def test_flags_that_contradict_each_other_are_all_reported():
    words = "--nproc 2 --world-size 4 --num-heads 5 --global-batch-size 16 --micro-batch-size 8"
    planned = plan(*LOCAL, *words.split(), "--gradient-accumulation-steps", 3)
    assert codes(planned) == {"layout", "shape", "batch"}


@pytest.mark.parametrize(("data", "severity"), [([], "error"), (BUILT_IN, "warning")])
def test_the_placeholder_token_is_an_error_where_it_would_be_sent(data, severity):
    planned = plan(*FULL, "--seed", 0, *data, env={"HF_TOKEN": "your-token-here"})
    assert "hf-token" in codes(planned, severity)
