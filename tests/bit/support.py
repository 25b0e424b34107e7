"""Small settings and models, and a stored one that has been trained."""

import shlex
from pathlib import Path

import torch

from toolkit_bit.engine.model import BitTransformer
from toolkit_bit.plugin import register_recipes
from toolkit_bit.settings import BitSettings

STORED = Path(__file__).parent / "stored" / "v1"
FULL = ["recipe", "bit-transformer"]
LOCAL = [*FULL, "--profile", "local"]
TINY = LOCAL + shlex.split("--num-layers 2 --d-model 32 --dim-feedforward 64 --seq-length 100")
TINY += ["--precision", "fp32"]


def settings(profile="local", **values):
    (recipe,) = register_recipes()
    merged = {**recipe.values, **recipe.profiles.get(profile, {}), **values}
    merged["precision"] = merged["precision"].replace("auto", "fp32")
    if isinstance(merged["data_path"], str):
        merged["data_path"] = [merged["data_path"]]
    return BitSettings(**merged)


def random_model(**values):
    """Its norms and its head are random too, so that no gradient is small by symmetry."""
    torch.manual_seed(0)
    model = BitTransformer(settings(**{"d_model": 32, "dim_feedforward": 64, **values}))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name or "head" in name:
                parameter += 0.2 * torch.randn_like(parameter)
    return model


def random_bits(*shape):
    return torch.randint(2, shape, generator=torch.Generator().manual_seed(1))
