"""Our loss and gradients on `tiny.ROWS`. As a script under torchrun, for each job in a file."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.distributed.tensor import DTensor

from tests.sft import tiny
from tests.sft.reference import draw_adapter
from tests.support import ROOT
from toolkit import Run, Worker
from toolkit.training.loop import split_batch
from toolkit.training.torch.distributed import process_group
from toolkit_sft.data.store import TOKENIZER, assemble
from toolkit_sft.engine import probe
from toolkit_sft.engine.model import model_of
from toolkit_sft.engine.task import SftTask
from toolkit_sft.settings import SftSettings, load_recipe

ALONE = Worker(0, 1, 0, "cpu")


def build_task(worker=ALONE, sequences=None, **values):
    """`sequences`, each ids and which of them are supervised, take the place of the rows."""
    recipe = load_recipe()
    plain = {"lora_dropout": 0, "clip_grad": 0, "dev_fraction": 0, "train_file": "rows.jsonl"}
    plain |= {"output_dir": f"rank-{worker.rank}", "nproc": worker.world_size, "precision": "fp32"}
    plain["shared_prefixes"] = False
    if "gemma2" in values["model_name"]:
        plain["attn_implementation"] = "eager"
    settings = SftSettings(**{**recipe.values, **recipe.profiles["local"], **plain, **values})
    run = Run("qwen-lora-sft", settings, prepared={"weights": settings.model_name})
    (run.folder / "prepared").mkdir(parents=True, exist_ok=True)
    if sequences:
        tiny.write_tokens(run.folder / "prepared", sequences, sequences)
        return SftTask(run, worker, draw_adapter(model_of(run, "cpu")))
    wanted = settings.model_dump(include={*probe._Settings.model_fields})
    with TemporaryDirectory() as scratch:
        found = probe.study(wanted, scratch, with_model=False)
        parts = [*map(Path, found["survey"]["parts"])]
        assemble(parts, Path(scratch, TOKENIZER), run.folder / "prepared")
    run = replace(run, prepared={**run.prepared, "vocabulary": found["tokenizing"]["vocabulary"]})
    return SftTask(run, worker, draw_adapter(model_of(run, "cpu")))


def one_step(task):
    """An evaluation comes first, as in a run."""
    worker, size = task.worker, task.settings.micro_batch_size
    task.dev = task.train
    batches = split_batch(range(len(task.train)), size, worker.rank, worker.world_size)
    held_out = task.evaluate(batches)
    tally = task.backward(1, task.arrange_samples(range(len(task.train))) or batches)
    shares = task.exchange([held_out.loss, tally.loss, tally.targets])
    held_out, loss, targets = map(sum, zip(*shares, strict=True))
    norm = task.scale_gradients(1 / targets)
    gradients = {
        name: p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad
        for name, p in task.model.model.named_parameters()
        if p.requires_grad
    }
    losses = {"held_out": held_out / targets, "loss": loss / targets}
    metrics = dict(task.metrics("metrics", loss))
    if not task.settings.shared_prefixes:
        del metrics["computed_tokens"]
    return {**losses, **metrics, "norm": norm, **gradients}


def on_two_workers(jobs):
    Path("jobs.json").write_text(json.dumps(jobs))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*torchrun, "-m", __name__, "jobs.json"], env=env, check=True)
    return torch.load("results.pt")


if __name__ == "__main__":
    worker = Worker(int(os.environ["RANK"]), 2, 0, "cpu")
    with process_group(worker, 0):
        jobs = json.loads(Path(sys.argv[1]).read_text())
        results = [one_step(build_task(worker, **job)) for job in jobs]
    if worker.rank == 0:
        torch.save(results, "results.pt")
