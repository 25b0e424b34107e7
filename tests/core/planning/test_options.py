"""The plan's verdict on memory and disk, and --hardware, --fit and --force."""

import json
import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import codes, errors, plan, toolkit
from toolkit import Checkpoint, Description, Machine, Run, Settings, UserError
from toolkit.api.launching import make_plan
from toolkit.machine.catalog import Hardware
from toolkit.planning import capacity
from toolkit.planning.plan import Request
from toolkit.plugins.registry import Registry
from toolkit.settings.resolve import Value

GIB = 2**30
LAPTOP = Machine(2, 8 * GIB)
# Each sample of a micro-batch needs a third of this machine, whatever its size.
GREEDY = """
    @hookimpl
    def describe(run, machine):
        parts = {"activations": run.settings.micro_batch_size * machine.memory_bytes // 3}
        return Description(peak_memory_parts=parts)
"""
COUNTER = ["recipe", "counter", "--nproc", 1, "--micro-batch-size", 8, "--global-batch-size", 8]


def planned_for(name, hardware, fit=False, force=False, **values):
    registry, flags = Registry.discover(), tuple(Value(*item, "flag") for item in values.items())
    request = Request(flags=flags, hardware=hardware, fit=fit, force=force)
    return make_plan(registry, registry.find(name), request, LAPTOP).as_json()


def verdicts(gib, **about):
    machine = Hardware.parse(f"{gib}GB").machine()
    found = capacity.check_memory(Settings(device="cuda"), machine, Description(**about))
    return [finding.severity for finding in found]


@pytest.mark.parametrize(
    ("text", "count", "gib"),
    [("4xL4", 4, 22.5), ("8 x h100", 8, 79.6), ("8x64GB", 8, 64), ("A100-40GB", 1, 40)],
)
def test_hardware_is_a_count_and_a_name_or_a_size(text, count, gib):
    devices = Hardware.parse(text).machine().accelerators
    assert [round(device.memory_bytes / GIB, 1) for device in devices] == [gib] * count


@pytest.mark.parametrize("text", ["", "0xL4", "-1xL4", "8x", "8x0GB", "8x64", "8xH101", "a\nb"])
def test_hardware_that_names_nothing_is_refused(text):
    with pytest.raises(UserError, match="names no machine"):
        Hardware.parse(text)


def test_an_estimate_refuses_only_well_above_the_device_and_warns_near_it():
    parts = {"weights": 19 * GIB}  # The runtime's makes it 20.
    found = [verdicts(gib, peak_memory_parts=parts) for gib in (16, 18, 22, 24)]
    assert found == [["error"], ["warning"], ["warning"], []]


def test_a_floor_alone_refuses_any_smaller_device_and_nothing_else():
    assert [verdicts(gib, memory_per_device_bytes=20 * GIB) for gib in (19.9, 20)] == [
        ["error"],
        [],
    ]


@pytest.mark.parametrize(
    ("values", "resumed_at", "count"),
    [({}, 0, 1), ({"save_steps": 30}, 0, 4), ({"save_steps": 30}, 50, 3), ({}, 100, 0)],
)
def test_the_disk_estimate_counts_the_checkpoints_that_are_left(values, resumed_at, count):
    run = Run("any", Settings(max_steps=100, **values), resume=Checkpoint(resumed_at, Path()))
    writing = capacity.Writing.of(run, Description(checkpoint_bytes=30, final_bytes=10))
    assert writing.total_bytes == 30 * count + 10


def test_the_number_of_checkpoints_to_keep_that_is_offered_fits_the_disk(monkeypatch):
    monkeypatch.setattr(capacity.shutil, "disk_usage", lambda _: SimpleNamespace(free=200))
    run, about = (
        Run("any", Settings(save_steps=1)),
        Description(checkpoint_bytes=30, final_bytes=10),
    )
    (warning,) = capacity.check_fit(run, LAPTOP, about)
    assert warning.fix.startswith("--keep-checkpoints 4 ")
    for kept, fits in ((4, True), (5, False)):
        pruned = replace(run, settings=Settings(save_steps=1, keep_checkpoints=kept))
        assert (not [*capacity.check_fit(pruned, LAPTOP, about)]) == fits


@pytest.mark.parametrize(
    ("name", "hardware"), [("gemma2-9b", "8xH100"), ("bit-transformer", "4xL4")]
)
def test_the_full_jobs_fit_their_own_hardware_with_no_data_here(name, hardware):
    planned = planned_for(name, hardware)
    assert (planned["profile"], errors(planned)) == (None, [])
    assert "memory" not in codes(planned, "warning")
    assert planned["memory_per_device_bytes"] == sum(planned["memory_parts"].values())


def test_data_that_the_user_names_must_still_be_there():
    assert codes(planned_for("gemma2-9b", "8xH100", data_path="typo")) == {"data"}


def test_a_bare_size_stands_for_the_kind_of_device_that_the_engine_needs():
    planned = planned_for("gemma2-9b", "8x64GB", engine="mindspeed")
    assert planned["settings"]["device"] == "npu"
    assert not codes(planned) & {"devices", "memory"}


def test_fit_lowers_the_micro_batch_first_and_recomputes_only_if_it_must():
    refused = planned_for(
        "gemma2-9b", "8xH100", micro_batch_size=16, activation_checkpointing=False
    )
    (refusal,) = errors(refused)
    fitted = planned_for("gemma2-9b", "8xH100", fit=True, micro_batch_size=16)
    assert fitted["fitted"] == {"micro_batch_size": 4, "global_batch_size": 64}
    assert "--micro-batch-size=4" in refusal["fix"]
    tight = planned_for("gemma2-9b", "8x64GB", micro_batch_size=4, activation_checkpointing=False)
    assert "memory" in codes(tight, "warning")

    smaller = planned_for("gemma2-9b", "8x32GB", fit=True)
    assert smaller["settings"]["activation_checkpointing"]
    assert "memory" not in codes(smaller) | codes(smaller, "warning")
    assert planned_for("gemma2-9b", "8xH100", fit=True)["fitted"] == {}
    assert codes(planned_for("gemma2-9b", "8xT4", fit=True, precision="fp32")) == {"memory"}


def test_memory_savers_are_on_only_where_memory_needs_them_and_the_user_did_not_choose():
    def savers(hardware, **values):
        settings = planned_for("gemma2-9b", hardware, **values)["settings"]
        return settings["reshard_each_pass"], settings["activation_checkpointing"]

    assert savers("8xH100") == (False, False)
    assert savers("8x64GB", tensor_model_parallel_size=2) == (True, False)
    assert savers("8xH100", tensor_model_parallel_size=1) == (True, True)
    assert savers("8x32GB") == (False, True)
    assert savers("8x32GB", activation_checkpointing=False) == (True, False)
    assert savers("8xH100", activation_checkpointing=True) == (False, True)


def test_with_no_estimate_or_an_extension_s_own_value_a_saver_stays_as_the_recipe_has_it(
    plugin, monkeypatch, tmp_path
):
    source = """
        @hookimpl
        def register_recipes():
            values = {"activation_checkpointing": True}
            heavy = Recipe("heavy", values=values, extends="gemma2-9b")
            return [heavy, Recipe("unknown", extends="gemma2-9b")]

        @hookimpl
        def describe(run):
            return Description() if run.recipe == "unknown" else None
    """
    plugin("extensions", source)
    monkeypatch.syspath_prepend(tmp_path / "site")
    for name, expected in {"heavy": [False, True], "unknown": [True, False]}.items():
        settings = planned_for(name, "8xH100")["settings"]
        assert [settings["reshard_each_pass"], settings["activation_checkpointing"]] == expected


def test_a_plugin_s_own_code_is_excused_by_its_scope(plugin):
    source = """
        @hookimpl
        def preflight():
            here = Finding("error", "no-mount", "The scratch disk is not mounted.", scope="host")
            return [here, Finding("error", "policy", "Not on Fridays.")]
    """
    plugin("site_rules", source)
    assert codes(plan("recipe", "gemma2-9b", "--hardware", "8xH100")) == {"policy"}


def test_fit_raises_an_accumulation_that_was_given():
    values = {"micro_batch_size": 256, "gradient_accumulation_steps": 3}
    planned = planned_for("bit-transformer", "4xL4", fit=True, **values)
    settings = planned["settings"]
    assert not errors(planned)
    assert settings["micro_batch_size"] < 256
    assert settings["micro_batch_size"] * settings["gradient_accumulation_steps"] == 256 * 3
    assert settings["global_batch_size"] == 256 * 3 * 4


def test_force_overrides_memory_and_nothing_else():
    assert codes(planned_for("gemma2-9b", "4xV100", precision="fp16")) == {"memory", "devices"}
    forced = planned_for("gemma2-9b", "4xV100", precision="fp16", force=True)
    assert (codes(forced), "memory" in codes(forced, "warning")) == ({"devices"}, True)


@pytest.mark.slow
def test_a_fitted_run_keeps_its_values_when_it_is_resumed(plugin):
    plugin("counter")
    plugin("greedy", GREEDY)
    said = toolkit(*COUNTER, "--fit", "--output-dir", "run", "--stop-at-step", 1).stdout
    assert "micro_batch_size from 8 to 2" in said
    again = [word for word in shlex.split(said.partition("Resume")[2])[1:] if word != "--fit"]
    assert plan(*again)["settings"]["micro_batch_size"] == 2
    assert plan("resume", "run")["settings"]["micro_batch_size"] == 2


def test_planning_for_other_hardware_starts_nothing_and_gives_slurm_the_fitted_values(tmp_path):
    job = ["recipe", "gemma2-9b", "--micro-batch-size", 16, "--slurm", "--json"]
    script = json.loads(toolkit(*job, "--hardware", "8xH100", "--fit").stdout)["slurm"]["script"]
    assert "--micro-batch-size 4" in script
    assert "--hardware" not in script.replace("--output-dir", "").replace(str(tmp_path), "")
    assert [*tmp_path.iterdir()] == []


def test_a_recipes_own_settings_of_these_names_keep_their_flags(plugin):
    source = """
        class Own(Settings):
            force: float = 0
            fit: str = "loose"
            hardware: str = "any"
            rehearse: bool = False
        @hookimpl
        def register_recipes():
            return [Recipe("own", "Has four settings.", Own)]
    """
    plugin("own", source)
    planned = plan("recipe", "own", "--force", 9.8, "--fit=snug", "--hardware", "tpu", "--rehearse")
    values = [planned["settings"][name] for name in ("force", "fit", "hardware", "rehearse")]
    assert (values, planned["rehearsal"], errors(planned)) == ([9.8, "snug", "tpu", True], None, [])
