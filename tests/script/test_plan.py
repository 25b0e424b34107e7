"""What the recipe offers, shows and refuses."""

import re
from pathlib import Path

import pytest

from tests.script.support import written
from tests.support import toolkit
from toolkit import Machine
from toolkit.api.launching import make_plan
from toolkit.planning.plan import Request
from toolkit.plugins.registry import Registry
from toolkit.settings.resolve import Value

OF_THE_LOOP = "max.steps|learning.rate|batch|precision|Schedule|Engine|seed|tf32|warmup|--fit"


def plan(*words, recipe="script", **values):
    written("")
    registry, flags = Registry.discover(), tuple(Value(*item, "flag") for item in values.items())
    request = Request(flags=flags, extra_args=words)
    return make_plan(registry, registry.find_or_read(recipe), request, Machine(2, 2**33))


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--help-all"],
        *(
            pytest.param(flags, marks=pytest.mark.thorough)
            for flags in (["--help"], ["--print-schema"], ["--dry-run", "--", "train.py"])
        ),
    ],
)
def test_nothing_of_the_loop_is_shown(flags):
    written("")
    output = toolkit("recipe", "script", *flags).output
    assert "nproc" in output or "1 worker" in output
    assert not re.findall(OF_THE_LOOP, output.replace("sbatch", ""))


@pytest.mark.parametrize(
    ("words", "values", "said"),
    [
        ([], {}, "There is no command"),
        (["trian.py"], {}, "'trian.py' is not in"),
        (["python train.py"], {}, "a word of its own"),
        (["x" * 5000], {}, "long"),
        (["--nproc", "2"], {}, "go before `--`"),
        (["train.py"], {"working_dir": "nowhere"}, "--working-dir nowhere is not a folder"),
        (["train.py"], {"env": ["A"]}, "NAME=VALUE"),
        (["train.py"], {"max_steps": 3}, "no setting named max_steps"),
        (["train.py"], {"device": "npu"}, "needs 1 Ascend NPU"),
        (["python", "-m", "deepspeed"], {"launcher": "torchrun", "nproc": 2}, "--launcher none"),
        (["train.py"], {"launcher": "msrun", "env": ["HF_TOKEN=abcdefghij"]}, "Export HF_TOKEN"),
    ],
)
def test_bad_input_is_refused_with_its_fix(words, values, said):
    planned = plan(*words, **values)
    assert any(said in f.message + f.fix for f in planned.findings if f.severity == "error")
    assert "abcdefghij" not in str(planned.as_json())
    assert "plugin" not in {finding.code for finding in planned.findings}


def test_what_follows_the_dashes_replaces_a_recipe_file_s_command():
    Path("mine.yaml").write_text("extends: script\nvalues: {command: [train.py, --lr, 0.5]}")
    assert plan(recipe="mine.yaml").description.rows["Script"] == "train.py --lr 0.5"
    replaced = plan("train.py", recipe="mine.yaml")
    assert replaced.description.rows["Script"] == "train.py"
    assert any("replaces" in finding.message for finding in replaced.findings)


def test_a_command_that_starts_its_own_workers_is_started_once():
    planned = plan("python", "-m", "accelerate.commands.launch", "train.py", nproc=2)
    assert not planned.refused
    assert planned.launch.argv == planned.run.worker_argv


def test_the_command_s_own_count_of_workers_is_the_plan_s():
    words = ["python", "-m", "torch.distributed.run", "--nproc_per_node=4", "train.py"]
    assert plan(*words).run.settings.nproc == 4


def test_a_slurm_job_gets_the_command():
    script = plan("train.py", "a b", slurm=True, nproc=2, device="cuda").batch_script
    assert "--gres=gpu:2" in script
    assert "-- train.py 'a b' &" in script
