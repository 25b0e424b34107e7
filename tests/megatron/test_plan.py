import shlex
from pathlib import Path

import pytest

from tests.support import LOCAL, codes, errors, plan, toolkit
from toolkit.data.indexed import write_tokens

FULL = ["recipe", "gemma2-9b"]
# Every flag that the MindSpeed launcher passes, with its value.
LAUNCHER = shlex.split("""
    --master_addr localhost --node_rank 0 --worker_num 8 --local_worker_num 8 --log_dir=msrun_log
    --join=False --cluster_time_out=300 --bind_core=True
    --num-layers 42 --hidden-size 3584 --ffn-hidden-size 14336 --vocab-size 256000
    --num-attention-heads 16 --group-query-attention --num-query-groups 8 --kv-channels 256
    --seq-length 8192 --max-position-embeddings 8192 --interleave-sliding-window 4096
    --query-pre-attn-scalar 256 --output-logit-softcapping 30.0 --make-vocab-size-divisible-by 1
    --normalization RMSNorm --norm-epsilon 1e-06 --add-rmsnorm-offset --post-norm --gelu-tanh
    --input-embeds-norm --position-embedding-type rope --disable-bias-linear
    --attention-dropout 0.0 --hidden-dropout 0.0 --attention-softmax-in-fp32 --init-method-std 0.01
    --tensor-model-parallel-size 8 --pipeline-model-parallel-size 1 --sequence-parallel
    --use-distributed-optimizer --distributed-backend nccl --ai-framework mindspore --bf16
    --spec mindspeed_llm.tasks.models.spec.gemma2_spec layer_spec --use-mcore-models
    --use-flash-attn --use-fused-rmsnorm --use-fused-rotary-pos-emb --no-masked-softmax-fusion
    --no-gradient-accumulation-fusion --no-load-optim --no-load-rng --initial-loss-scale 4096
    --tokenizer-type PretrainedFromHF --tokenizer-padding-side left --split 100,0,0
    --micro-batch-size 1 --global-batch-size 64 --train-iters 2000
    --lr 1.25e-6 --min-lr 1.25e-7 --lr-decay-style cosine --lr-warmup-fraction 0.01
    --weight-decay 1e-1 --clip-grad 1.0 --adam-beta1 0.9 --adam-beta2 0.95
    --log-interval 1 --save-interval 2000 --eval-interval 1000 --eval-iters 0
""")


@pytest.fixture(autouse=True)
def _corpus():
    with write_tokens(Path("corpus_text_document"), 256_000) as writer:
        writer.add([2, 5000, 1] * 3000, ends_document=True)


def test_the_full_plan_is_the_9b_job():
    planned = plan(*FULL, "--data-path", "corpus")
    assert planned["parameters"] == {"total": 9_241_705_984, "trainable": 9_241_705_984}
    assert (planned["world_size"], planned["global_batch_size"]) == (8, 64)
    assert (planned["engine"], planned["profile"]) == ("torch", None)
    assert "--nproc-per-node=8" in planned["launch"]["argv"]


def test_the_full_job_is_refused_with_its_reasons_and_a_command_that_is_not():
    said = toolkit(*FULL, "--data-path", "corpus", expect=2).output
    assert "needs 8 CUDA devices; this machine has none" in said
    assert not Path("outputs").exists()
    (command,) = [line.split() for line in said.splitlines() if line.strip().startswith("toolkit")]
    assert not errors(plan(*command[1:]))


def test_the_launchers_flags_are_all_accepted_and_are_the_defaults():
    pasted, default = (plan(*FULL, *flags, "--data-path", "corpus") for flags in (LAUNCHER, []))
    assert pasted["settings"] == default["settings"] | {"worker_num": 8}
    assert errors(pasted) == errors(default)
    (named,) = [f["message"] for f in pasted["findings"] if f["code"] == "no-effect"]
    assert {"--spec", "--ai-framework", "--no-load-optim"} < set(named.split())


def test_the_launchers_variables_are_settings():
    env = {"TP": "4", "PP": "2", "NPUS_PER_NODE": "4", "NNODES": "2", "NODE_RANK": "1"}
    env |= {"MASTER_ADDR": "node0", "CKPT_SAVE_DIR": "saved", "DATA_PATH": "1 corpus 3 corpus.bin"}
    planned = plan(*FULL, env=env)
    assert codes(planned) <= {"devices", "memory", "disk"}
    settings = planned["settings"]
    assert (settings["tensor_model_parallel_size"], settings["output_dir"]) == (4, "saved")
    rendezvous = {"--nnodes=2", "--node-rank=1", "--master-addr=node0", "--master-port=6000"}
    assert rendezvous < set(planned["launch"]["argv"])


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("--normalization LayerNorm", "setting"),
        ("--attention-dropout 0.1", "setting"),
        ("--split 0,100", "setting"),
        ("--worker_num 4", "layout"),
        ("--tensor-model-parallel-size 4", "divisibility"),
        ("--seq-length 127", "divisibility"),
        ("--tensor-model-parallel-size 2 --nproc 1", "layout"),
        ("--pipeline-model-parallel-size 5", "layout"),
        ("--pipeline-model-parallel-size 2 --micro-batch-size 16", "layout"),
        ("--data-path corpus --vocab-size 4096", "vocabulary"),
        ("--data-path 0.5 corpus corpus", "data"),
        ("--data-path 0 corpus", "data"),
        ("--no-train-tokenizer", "tokenizer"),
        ("--load ./absent", "load"),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_honoured_is_an_error(flags, code):
    assert codes(plan(*LOCAL, *flags.split())) == {code}


@pytest.mark.parametrize(
    ("flags", "workers", "tensor", "micro_batch"),
    [
        ("", 2, 2, 16),
        ("--nproc 1", 1, 1, 16),
        ("--nproc 4", 4, 2, 8),
        ("--tensor-model-parallel-size 1", 2, 1, 8),
        ("--pipeline-model-parallel-size 2", 2, 1, 8),
        ("--pipeline-model-parallel-size 2 --tensor-model-parallel-size 2", 4, 2, 8),
    ],
)
@pytest.mark.slow
def test_the_layout_follows_what_the_user_gave(flags, workers, tensor, micro_batch):
    planned = plan(*LOCAL, *flags.split())
    assert not errors(planned)
    names = ("nproc", "tensor_model_parallel_size", "micro_batch_size")
    assert [planned["settings"][name] for name in names] == [workers, tensor, micro_batch]
