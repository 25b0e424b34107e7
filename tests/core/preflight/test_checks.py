import socket
from pathlib import Path

import pytest

from tests.support import LOCAL, codes, errors, plan, toolkit
from toolkit import Accelerator, Description, Machine, Run, Settings
from toolkit.preflight import machine
from toolkit.preflight.checks import check_run
from toolkit.preflight.fit import check_fit
from toolkit.preflight.plan import Request, make_plan
from toolkit.registry import Registry

GIB = 2**30


def gpus(count, memory, bf16=True):
    return Machine(64, 512 * GIB, True, (Accelerator("cuda", "Card", memory * GIB, bf16),) * count)


def full_plan(on):
    registry = Registry.discover()
    return make_plan(registry, registry.find("gemma2-9b"), Request(), on)


@pytest.mark.parametrize(
    ("on", "expected"),
    [
        (gpus(8, 80), {"data"}),
        (gpus(4, 80), {"data", "devices"}),
        (gpus(8, 16), {"data", "memory"}),
        (gpus(8, 32, bf16=False), {"data", "bf16"}),
    ],
)
def test_with_gpus_a_bare_command_is_the_full_job_and_is_checked_against_them(on, expected):
    planned = full_plan(on).as_json()
    assert planned["profile"] is None
    assert codes(planned) - {"disk"} == expected
    assert planned["launch"]["env"]["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"


def test_with_no_accelerator_only_a_bare_command_becomes_the_local_profile():
    bare = plan("recipe", "gemma2-9b", "--output-dir", "run")
    assert bare["profile"] == "local"
    assert "local-profile" in codes(bare, "warning")
    assert plan("recipe", "gemma2-9b", "--seed", 1)["profile"] is None
    assert plan("recipe", "gemma2-9b", env={"TP": "8"})["profile"] is None


@pytest.mark.slow
def test_a_gpu_driver_that_torch_cannot_use_is_reported_with_torchs_reason(monkeypatch):
    monkeypatch.setattr(machine, "_GPU_DRIVER_FILES", ("/dev/null",))
    found = machine.detect_machine()
    assert found.accelerators == ()
    assert "Error" in found.accelerator_problem


def test_a_dry_run_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    toolkit(*LOCAL, "--dry-run")
    assert list(tmp_path.iterdir()) == []


def test_a_batch_that_does_not_divide_is_refused_with_one_that_does():
    run = Run("any", Settings(nproc=3, micro_batch_size=2, global_batch_size=16, device="cpu"))
    (finding,) = check_run(run, gpus(0, 0))
    assert finding.fix == "--global-batch-size 18 would divide."


def test_a_checkpoint_larger_than_the_disk_is_refused():
    found = check_fit(Run("any", Settings()), gpus(0, 0), Description(checkpoint_bytes=2**70))
    assert [(finding.severity, finding.code) for finding in found] == [("error", "disk")]


def test_a_busy_port_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert codes(plan(*LOCAL, "--master-port", server.getsockname()[1])) == {"port"}


def test_an_output_folder_under_a_file_is_refused():
    Path("file").touch()
    assert codes(plan(*LOCAL, "--output-dir", "file/run")) == {"output-dir"}


def test_arguments_for_a_foreign_trainer_are_refused_by_the_torch_engine():
    said = toolkit(*LOCAL, "--dry-run", "--", "--swap-attention", expect=2).output
    assert "no trainer to pass these to: --swap-attention" in said


def test_secrets_in_a_launchers_command_stay_out_of_the_plan(plugin):
    source = """
        import os
        @hookimpl
        def build_launcher():
            token = os.environ["HF_TOKEN"]
            return Launch(["submit", f"--auth={token}"], {"WANDB_API_KEY": "k", "MODE": "fast"})
    """
    plugin("cluster", source)
    planned = plan(*LOCAL, env={"HF_TOKEN": "hf_not_a_real_one"})
    assert not errors(planned)
    assert planned["launch"] == {
        "argv": ["submit", "--auth=<redacted>"],
        "env": {"WANDB_API_KEY": "<redacted>", "MODE": "fast"},
    }
