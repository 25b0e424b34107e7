"""Llama and Qwen3 under every layout, and what context parallelism and Muon promise."""

import shlex
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.megatron.test_training import assert_same_run
from tests.support import errors, plan, series, thorough, toolkit
from toolkit.plugins.registry import Registry
from toolkit_megatron.engines.torch.model import Decoder
from toolkit_megatron.engines.torch.muon import MuonWithAdamW
from toolkit_megatron.engines.torch.positions import Context
from toolkit_megatron.families.architecture import Architecture

# A vocabulary that no layout divides, matrices that TP2 × FSDP2 cuts unevenly, and short documents.
SMALL = shlex.split(
    "--profile local --num-layers 3 --hidden-size 32 --ffn-hidden-size 66 --kv-channels 8 "
    "--vocab-size 383 --seq-length 32 --global-batch-size 8 --micro-batch-size 2 --eval-iters 2 "
    "--precision fp32 --max-steps 6 --clip-grad 0.5 --split 97,3,0 --eval-steps 3 --save-steps 3"
)
JOBS = {
    "Llama, Adam": "llama3-8b --original-max-position-embeddings 16",
    "Llama, Muon": "llama3-8b --optimizer muon --no-untie-embeddings-and-output-weights",
    "Qwen3, Adam": "qwen3-8b",
    "Qwen3, Muon": "qwen3-8b --optimizer muon --reset-attention-mask",
    "Qwen2": "qwen3-8b --family qwen2 --reset-attention-mask --sliding-window 8",
    "Gemma3": "pretrain --family gemma3_text --sliding-window 8 --sliding-window-pattern LG",
}
LAYOUTS = {
    "TP2": "--nproc 2 --tensor-model-parallel-size 2",
    "FSDP2": "--nproc 2 --tensor-model-parallel-size 1",
    "PP2": "--nproc 2 --pipeline-model-parallel-size 2",
    "CP2": "--nproc 2 --context-parallel-size 2",
    "CP2 x TP2": "--nproc 4 --context-parallel-size 2 --tensor-model-parallel-size 2",
    "CP2 x PP2": "--nproc 4 --context-parallel-size 2 --pipeline-model-parallel-size 2",
    "CP2 x FSDP2": "--nproc 4 --context-parallel-size 2 --tensor-model-parallel-size 1",
    "CP4, recomputed": "--nproc 4 --context-parallel-size 4 --activation-checkpointing",
    "CP2, compiled": "--nproc 2 --context-parallel-size 2 --torch-compile",
}
CASES = [f"{job}: {layout}" for job in [*JOBS][:4] for layout in [*LAYOUTS][:5]]
CASES += ["Qwen2: TP2", "Qwen2: CP2 x PP2", "Qwen2: CP2, compiled", "Gemma3: CP4, recomputed"]
CASES += ["Qwen3, Muon: CP2 x FSDP2"]
QUICK = "Qwen3, Muon: CP2 x TP2"


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    """A job's command, and the folder of its run."""
    text = tmp_path_factory.mktemp("data") / "text.jsonl"
    rows = (" ".join(str(n * k % 97) for k in range(1 + n % 11)) for n in range(400))
    text.write_text("".join(f'{{"text": "{row}"}}\n' for row in rows))

    @cache
    def run(job):
        folder = tmp_path_factory.mktemp("one-process")
        command = ["recipe", *JOBS[job].split(), *SMALL, "--data-path", text]
        toolkit(*command, "--nproc", 1, "--output-dir", folder)
        return command, folder

    return run


def assert_same_losses(folder, reference, after=0):
    """For Muon, whose iteration in bf16 magnifies the rounding of a gradient's sum."""
    for kind in ("metrics", "eval"):
        expected = {step: x for step, x in series(reference, "loss", kind).items() if step >= after}
        assert series(folder, "loss", kind) == pytest.approx(expected, abs=1e-4), kind


@pytest.mark.slow
@pytest.mark.parametrize("case", [QUICK, *thorough(*(case for case in CASES if case != QUICK))])
def test_every_layout_trains_as_one_process_does(one_process, case):
    job, layout = case.split(": ")
    command, reference = one_process(job)
    said = toolkit(*command, *LAYOUTS[layout].split(), "--output-dir", "run").output
    assert ("compiled layers." in said) == ("compiled" in layout)
    assert_same = assert_same_losses if "Muon" in job else assert_same_run
    assert_same("run", reference)
    if layout == "CP2 x TP2":
        resume = ["--resume-from-checkpoint", "run/checkpoints/step-000003"]
        toolkit(*command, *resume, *LAYOUTS["PP2"].split(), "--output-dir", "resumed")
        assert_same("resumed", reference, after=4)


@pytest.mark.slow
def test_a_resume_cannot_change_the_optimizer_or_the_mask(one_process):
    command, folder = one_process("Qwen3, Muon")
    changes = ["--optimizer", "adam", "--no-reset-attention-mask", "--output-dir", "other"]
    said = str(errors(plan(*command, "--resume-from-checkpoint", folder, *changes)))
    assert "has the state of --optimizer muon" in said
    assert "--reset-attention-mask was True" in said


@pytest.mark.slow
@pytest.mark.thorough
def test_the_document_mask_reaches_the_workers(one_process):
    masked, unmasked = (series(one_process(f"Qwen3, {o}")[1], "loss")[1] for o in ("Muon", "Adam"))
    assert abs(masked - unmasked) > 1e-3


@contextmanager
def as_rank(rank, ranks):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield init_device_mesh("cpu", (ranks,))
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_the_ranks_share_the_positions_and_the_causal_work_equally(ranks):
    places = []
    for rank in range(ranks):
        with as_rank(rank, ranks) as mesh:
            places.append(Context(mesh).own(torch.arange(48)[None])[0])
    assert sorted(torch.cat(places).tolist()) == list(range(48))
    assert len({int((own + 1).sum()) for own in places}) == 1


@pytest.mark.parametrize("recipe", ["llama3-8b", "qwen3-8b"])
def test_under_cp2_a_rank_keeps_at_most_60_percent_of_the_activations(recipe):
    found = Registry.discover().find(recipe)
    model = Decoder(Architecture(**{**found.values, **found.profiles["local"]}))

    def kept_bytes():
        storages, ids = {}, model.context.own(torch.zeros(1, 1024, dtype=torch.long))

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(ids, ids)
        weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
        return sum(storage.nbytes() for at, storage in storages.items() if at not in weights)

    alone = kept_bytes()
    with as_rank(1, 2) as mesh:
        model.context = Context(mesh)
        model._cache.clear()
        print(share := kept_bytes() / alone)
    assert 0.4 < share <= 0.6


def test_on_one_rank_our_muon_is_torch_s_bit_for_bit():
    torch.manual_seed(0)
    ours = [torch.randn(shape, requires_grad=True) for shape in ((24, 8), (8, 16), (8,))]
    theirs, how = (
        [p.detach().clone().requires_grad_() for p in ours],
        {"lr": 0.1, "weight_decay": 0.1},
    )
    with as_rank(0, 1):
        mesh = init_device_mesh("cpu", (1, 1, 1))
        optimizers = (
            MuonWithAdamW(torch.optim.AdamW(ours, **how), ours[:2], mesh),
            torch.optim.Muon(theirs[:2], **how, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(theirs[2:], **how),
        )
        for _ in range(3):
            for mine, other in zip(ours, theirs, strict=True):
                mine.grad = torch.randn_like(mine)
                other.grad = mine.grad.clone()
            for optimizer in optimizers:
                optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.thorough
def test_given_the_same_gradients_so_it_is_on_uneven_shards(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torchrun = [sys.executable, "-P", "-m", "torch.distributed.run", "--nproc-per-node=4"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, *rendezvous, Path(__file__).with_name("sharded_muon.py")], check=True
    )


@pytest.mark.slow
def test_a_sequence_too_long_for_one_card_is_split_and_a_short_one_is_not():
    def layout(length):
        planned = plan("recipe", "llama3-8b", "--hardware", "8xH100", "--seq-length", length)
        assert not errors(planned)
        assert planned["parameters"]["total"] == 8_030_261_248
        return planned["settings"]["context_parallel_size"]

    assert (layout(8192), layout(131_072)) == (1, 2)


@pytest.mark.slow
@pytest.mark.thorough
def test_llama3_8b_rehearses_at_131072_tokens_on_8_h100s():
    job = shlex.split("recipe llama3-8b --hardware 8xH100 --seq-length 131072 --rehearse")
    planned = plan(*job)
    (rank,) = planned["rehearsal"]["ranks"]
    assert not {"memory", "rehearsal"} & {finding["code"] for finding in planned["findings"]}
    assert rank["peak_bytes"] == pytest.approx(planned["memory_per_device_bytes"], rel=0.1)
    assert not Path("outputs").exists()
