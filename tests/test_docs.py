import re
from pathlib import Path

import pytest

import toolkit as api
from tests.support import ROOT, codes, plan, series, toolkit
from toolkit import data, hookspecs
from toolkit.training import torch as torch_api

PAGE = (ROOT / "docs/plugins.md").read_text(encoding="utf-8")
EXTENDING, OWN_MODEL = re.findall(r"```python\n(.*?)```", PAGE, re.S)


def test_the_extending_example_plans_with_its_value_and_its_check(plugin):
    plugin("acme", EXTENDING)
    planned = plan("recipe", "acme-gemma", "--seed", 1)
    assert planned["settings"]["learning_rate"] == 3e-6
    assert "rare-saves" in codes(planned, "warning")


@pytest.mark.slow
def test_the_own_model_example_learns_on_two_workers(plugin):
    plugin("acme", OWN_MODEL)
    toolkit("recipe", "parity", "--nproc", 2, "--learning-rate", 0.05, "--output-dir", "run")
    losses = series("run", "loss")
    assert losses[20] < losses[1] / 10
    assert Path("run/final/model.safetensors").exists()


def test_every_hook_and_public_name_is_documented():
    hooks = [name for name, value in vars(hookspecs).items() if hasattr(value, "toolkit_spec")]
    assert sorted(re.findall(r"^\| `(\w+)\(", PAGE, re.M)) == sorted(hooks)
    for module in (api, data, torch_api):
        row = re.search(rf"^\| `{module.__name__}` \|(.*)", PAGE, re.M)[1]
        assert sorted(re.findall(r"`(\w+)`", row)) == sorted(module.__all__)
