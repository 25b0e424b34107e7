import re
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, errors, plan, series, toolkit
from toolkit import Run, Settings
from toolkit.planning.checks import check_trackers
from toolkit_trackers.plugin import preflight


def run_with(*names):
    return Run("demo", Settings(report_to=names))


@pytest.mark.parametrize(
    ("words", "names"),
    [
        (["wandb, mlflow,", "wandb"], ("wandb", "mlflow")),
        (["none"], ()),
        (["wandb", "none"], ()),
    ],
)
def test_commas_and_repeats_mean_the_same_and_none_cancels(words, names):
    assert run_with(*words).trackers == names


def test_a_recipes_own_report_to_is_left_to_it():
    class Own(Settings):
        report_to: str = "wandb,slack"

    run = Run("demo", Own())
    assert (run.settings.report_to, run.trackers, preflight(run)) == ("wandb,slack", (), [])


def test_a_misspelt_name_refuses_the_run(plugin):
    plugin("counter")
    (error,) = errors(plan("recipe", "counter", "--report-to", "tensorboard,mlfow"))
    assert (error["code"], error["fix"]) == ("tracker", "Did you mean mlflow?")


def test_a_name_is_refused_while_its_add_on_is_off(monkeypatch):
    assert not list(check_trackers(["tensorboard"]))
    monkeypatch.setenv("TOOLKIT_DISABLE_PLUGINS", "trackers")
    (error,) = check_trackers(["tensorboard"])
    assert error.fix.endswith("TOOLKIT_DISABLE_PLUGINS has turned off: trackers.")


@pytest.mark.parametrize(("name", "module"), [("wandb", "wandb"), ("mlflow", "alembic")])
def test_a_missing_library_is_named_with_its_extra(monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    (error,) = preflight(run_with(name))
    assert error.severity == "error"
    assert error.message.endswith(f"{module}.")
    assert ".[trackers]" in error.fix


@pytest.mark.slow
def test_wandb_needs_a_login_unless_it_is_offline(monkeypatch):
    assert preflight(run_with("wandb")) == []
    monkeypatch.setenv("WANDB_MODE", "ofline")
    assert "ofline" in preflight(run_with("wandb"))[0].message
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_BASE_URL", "http://localhost:9")
    assert "wandb login" in preflight(run_with("wandb"))[0].fix
    Path("netrc").write_text(f"machine localhost:9 login user password {'a' * 40}\n")
    monkeypatch.setenv("NETRC", str(Path("netrc").absolute()))
    assert preflight(run_with("wandb")) == []
    monkeypatch.delenv("WANDB_BASE_URL")
    assert "wandb login" in preflight(run_with("wandb"))[0].fix
    Path("netrc").write_text(f"machine api.wandb.ai login user password {'a' * 40}\n")
    assert preflight(run_with("wandb")) == []


@pytest.mark.slow
def test_the_manuals_own_tracker_gets_the_metrics(plugin):
    (source,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/reference/reports.md").read_text(), re.S
    )
    plugin("counter")
    plugin("acme", source)
    toolkit("recipe", "counter", "--report-to", "csv", "--output-dir", "run")
    rows = [f"{step},{loss}" for step, loss in series("run", "loss").items()]
    assert Path("run/loss.csv").read_text().split() == rows
