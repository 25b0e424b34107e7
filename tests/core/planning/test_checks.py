import shutil
import socket
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import LOCAL, ROOT, codes, errors, plan, toolkit
from toolkit import Accelerator, Description, Machine, Run, Settings
from toolkit.api.launching import make_plan
from toolkit.machine import cuda_probe, detection
from toolkit.planning.capacity import check_fit
from toolkit.planning.checks import check_run
from toolkit.planning.plan import Request
from toolkit.plugins.registry import Registry
from toolkit.settings.resolve import Value

GIB = 2**30


def gpus(count, memory, bf16=True):
    return Machine(64, 512 * GIB, True, (Accelerator("cuda", "Card", memory * GIB, bf16),) * count)


def full_plan(on, **values):
    registry, flags = Registry.discover(), tuple(Value(*item, "flag") for item in values.items())
    return make_plan(registry, registry.find("gemma2-9b"), Request(flags=flags), on)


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
    assert planned["settings"]["torch_compile"]


def test_only_an_uncompiled_layer_is_held_to_one_queue_of_kernels():
    for compiled, queues in ((False, "1"), (True, None)):
        launch = full_plan(gpus(8, 80), torch_compile=compiled).launch
        assert launch.env.get("CUDA_DEVICE_MAX_CONNECTIONS") == queues


@pytest.mark.parametrize(
    ("on", "device", "expected"),
    [
        (Machine(2, GIB, cpu_bf16=True), "cpu", "bf16"),
        (Machine(2, GIB, cpu_bf16=False), "cpu", "fp32"),
        (gpus(8, 80), "cuda", "bf16"),
        (gpus(8, 32, bf16=False), "cuda", "fp16"),
    ],
)
def test_precision_auto_is_the_fastest_type_and_the_plan_says_so(on, device, expected):
    planned = full_plan(on, device=device, precision="auto")
    assert planned.run.settings.precision == expected
    assert "fastest" in planned.sources["precision"]


@pytest.mark.parametrize("cpu_bf16", [False, True])
def test_precision_auto_follows_the_device_that_an_engine_chooses(cpu_bf16):
    registry, values = Registry.discover(), (Value("engine", "mindspeed", "flag"),)
    request, on = Request("local", flags=values), Machine(2, GIB, cpu_bf16=cpu_bf16)
    planned = make_plan(registry, registry.find("gemma2-9b"), request, on)
    assert planned.sources["precision"] == "the fastest on these devices"
    assert (planned.run.settings.device, planned.run.settings.precision) == ("npu", "bf16")


@pytest.mark.parametrize("name", ["gemma2-9b", "qwen-lora-sft", "bit-transformer"])
def test_every_local_profile_chooses_its_precision(name):
    assert Registry.discover().find(name).profiles["local"]["precision"] == "auto"


def test_a_resume_keeps_its_checkpoint_s_precision_on_a_cpu_that_prefers_another():
    shutil.copytree(ROOT / "tests/stored/bit-v1", ".", dirs_exist_ok=True)
    registry = Registry.discover()
    flags = (Value("resume_from_checkpoint", "run", "flag"), Value("precision", "auto", "flag"))
    on = Machine(2, 8 * GIB, cpu_bf16=True)
    planned = make_plan(
        registry, registry.find("bit-transformer"), Request("local", flags=flags), on
    )
    assert planned.run.settings.precision == "fp32"
    assert planned.sources["precision"] == "as in the checkpoint"


def test_a_missing_compiler_refuses_a_flag_and_slows_a_gpu_run_with_a_warning():
    bare = replace(gpus(8, 80), compiling_needs={"cuda": "triton"})
    assert "compile" in codes(full_plan(bare, torch_compile=True).as_json())
    planned = full_plan(bare)
    assert planned.sources["torch_compile"] == "since it needs triton"
    assert "compile" in codes(planned.as_json(), "warning")


def test_compiled_kernels_are_kept_in_the_user_s_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    assert full_plan(gpus(8, 80)).launch.env["TORCHINDUCTOR_CACHE_DIR"].startswith(str(tmp_path))


def test_what_compiling_needs_is_found_on_this_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "true")
    assert "cpu" not in detection.detect_machine().compiling_needs
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(detection.sysconfig, "get_path", lambda _: str(tmp_path))
    needed = detection.detect_machine().compiling_needs["cpu"]
    assert needed == "a C++ compiler, such as g++ and Python.h, from python3-dev"


@pytest.mark.parametrize(
    ("major", "minor", "built_for", "runs"),
    [
        (7, 0, "sm_75 sm_80 sm_90 compute_120", False),
        (8, 9, "sm_75 sm_80 sm_86 sm_90", True),
        (12, 0, "sm_80 sm_90a", False),
        (12, 0, "sm_80 compute_90", True),
    ],
)
def test_a_card_that_this_torch_has_no_code_for_is_refused(major, minor, built_for, runs):
    problem = cuda_probe._missing_code(SimpleNamespace(major=major, minor=minor), built_for.split())
    on = replace(
        gpus(8, 80), accelerators=(Accelerator("cuda", "Card", 80 * GIB, True, problem),) * 8
    )
    assert ("devices" not in codes(full_plan(on).as_json())) == runs


def test_deterministic_sets_what_cublas_and_nccl_need():
    envs = [full_plan(gpus(8, 80), deterministic=on).launch.env for on in (False, True)]
    assert {"CUBLAS_WORKSPACE_CONFIG", "NCCL_ALGO"} <= envs[1].keys() - envs[0].keys()


def test_with_no_accelerator_only_a_bare_command_becomes_the_local_profile():
    bare = plan("recipe", "gemma2-9b", "--output-dir", "run")
    assert bare["profile"] == "local"
    assert "local-profile" in codes(bare, "warning")
    assert plan("recipe", "gemma2-9b", "--seed", 1)["profile"] is None
    assert plan("recipe", "gemma2-9b", env={"TP": "8"})["profile"] is None


@pytest.mark.slow
def test_a_gpu_driver_that_torch_cannot_use_is_reported_with_torchs_reason(monkeypatch):
    monkeypatch.setattr(detection, "_GPU_DRIVER_FILES", ("/dev/null",))
    found = detection.detect_machine()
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
