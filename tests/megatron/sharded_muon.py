"""One rank of `test_layouts.py`: Muon on the shards of TP2 × FSDP2, against torch's own."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy

from toolkit.plugins.registry import Registry
from toolkit_megatron.engines.torch import weights
from toolkit_megatron.engines.torch.model import Decoder
from toolkit_megatron.engines.torch.muon import MuonWithAdamW
from toolkit_megatron.engines.torch.parallelize import build_mesh, parallelize

dist.init_process_group("gloo")
recipe = Registry.discover().find("llama3-8b")
values = {**recipe.values, **recipe.profiles["local"], "nproc": 4, "num_layers": 1}
values |= {"data_path": (), "precision": "fp32", "hidden_size": 35, "ffn_hidden_size": 66}
settings = recipe.settings(**values)
whole, mesh = Decoder(settings), build_mesh(settings)
parallelize(sharded := copy.deepcopy(whole), settings, mesh, MixedPrecisionPolicy())

ours, theirs = ([p for p in m.layers.parameters() if p.ndim == 2] for m in (sharded, whole))
how = {"lr": 0.1, "weight_decay": 0.1}
optimizers = (
    MuonWithAdamW(torch.optim.AdamW(sharded.parameters(), **how), ours, mesh),
    torch.optim.Muon(theirs, **how, adjust_lr_fn="match_rms_adamw"),
)
for model, matrices, optimizer in zip((sharded, whole), (ours, theirs), optimizers, strict=True):
    weights.fill(model, weights.random_weights(0, 1.0, norm_offset=False))
    for step in (1, 2, 3):
        gradients = torch.nn.ParameterList(torch.zeros_like(matrix) for matrix in matrices)
        weights.fill(gradients, weights.random_weights(step, 1.0, norm_offset=False))
        for matrix, gradient in zip(matrices, gradients, strict=True):
            matrix.grad = gradient.detach()
        optimizer.step()
torch.testing.assert_close([matrix.full_tensor() for matrix in ours], theirs, rtol=0, atol=0)
dist.destroy_process_group()
