"""The command that `toolkit resume` becomes."""

import os
from pathlib import Path

import pytest

from toolkit import Run, UserError
from toolkit.cli.runs import resume
from toolkit.plugins.registry import Registry
from toolkit.runs.run import write_run_file


@pytest.fixture
def resumed(monkeypatch):
    def resumed(name, given, *flags):
        recipe, commands = Registry.discover().find(name), []
        settings = recipe.settings(**{**recipe.values, **given, "output_dir": "run"})
        Path("run").mkdir()
        write_run_file(Run(name, settings, given=frozenset(given)), recipe.plugins[0].name)
        monkeypatch.setattr(os, "execv", lambda _, argv: commands.append(argv))
        resume("run", list(flags))
        return dict(word.split("=", 1) for word in commands[0] if "=" in word)

    return resumed


@pytest.mark.parametrize("change", ["--nproc=4", "--micro-batch-size=2", "--micro_batch_size=2"])
def test_another_layout_keeps_the_global_batch_and_not_the_accumulation(resumed, change):
    flags = resumed("qwen-lora-sft", {"gradient_accumulation_steps": 8, "gpu_count": 2}, change)
    assert flags["--global-batch-size"] == "16"
    assert "--gradient-accumulation-steps" not in flags
    assert ("--gpu-count" in flags) == (change != "--nproc=4")


def test_the_new_shell_says_where_node_0_is(resumed, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "new")
    flags = resumed("gemma2-9b", {"master_addr": "old", "master_port": 7000})
    assert ("--master-addr" in flags, flags["--master-port"]) == (False, "7000")


def test_a_config_file_that_would_lose_is_refused(resumed):
    with pytest.raises(UserError, match="outrank"):
        resumed("gemma2-9b", {}, "--config", "more.yaml")
