"""The best checkpoint and an early stop, as the commands and the Python API show them."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.core.report.folders import Page
from tests.core.training.test_selection import CURVE, step_in_final
from tests.sft import tiny
from tests.support import events, series, toolkit
from toolkit import Outcome, open_run
from toolkit.cli import runs
from toolkit.saved.opening import open_saved
from toolkit.training.torch import read_weights

pytestmark = pytest.mark.slow


def test_an_early_stop_is_a_completed_run_until_its_patience_is_raised(plugin, capsys, monkeypatch):
    plugin("counter")
    monkeypatch.syspath_prepend("site")
    command = ["recipe", "counter", "--output-dir", "run", "--held-out", CURVE, "--max-steps", 20]
    command += ["--eval-steps", 2, "--keep-checkpoints", 1, "--resume-from-checkpoint", "auto"]
    command += ["--early-stopping-patience", 3]
    worse = "The last evaluation, at step 12, is worse: 7.0000."
    best = "step 6, held-out loss 3.0000: run/checkpoints/step-000006"

    summary = toolkit(*command).stdout.partition("Completed")[2]
    assert "at step 12 of 20 (stopped early, after 3 evaluations with no new best)" in summary
    assert (best in summary, worse in summary, step_in_final("run")) == (True, True, 12)
    assert open_run("run").wait() == Outcome("completed", 12, "early_stopping")
    assert (open_run("run").status().best_step, open_run("run").status().best_loss) == (6, 3)

    command.append("--load-best-model-at-end")
    assert "run/final, the weights of step 6" in toolkit(*command).stdout
    assert (step_in_final("run"), len(events("run", "metrics"))) == (6, 12)
    saved = open_saved("run").saved
    assert (saved.path.name, saved.step, saved.run.resume.step) == ("final", 6, 6)
    page = Page("run/report.html")
    assert page.summary()["Best checkpoint"] == "step 6: 3.0000"
    assert f"{worse} final/ holds the best" in page.text

    assert "is complete, so there is nothing to do" in toolkit(*command).stdout
    runs.resume("run")
    runs.runs([Path()])
    shown = capsys.readouterr().out
    for text in ("raise --early-stopping-patience", "completed (early_stopping)", best, worse):
        assert text in shown
    assert "3.0000 at 6 (last is worse)" in shown
    runs.status("run", as_json=True)
    runs_json = json.loads(capsys.readouterr().out)
    runs.runs([Path()], as_json=True)
    assert json.loads(capsys.readouterr().out) == [runs_json]
    assert (runs_json["best_step"], runs_json["best_loss"]) == (6, 3)

    toolkit(*command, "--early-stopping-patience", 4, "--stop-at-step", 13)
    assert open_saved("run").saved.step == 13
    toolkit("resume", "run")
    assert (open_run("run").status().step, step_in_final("run")) == (20, 14)


def test_a_fine_tune_that_overfits_stops_early_with_its_best_adapter_as_final():
    held_out = [{**row, "completion": "the cache was cold on that day"} for row in tiny.ROWS[:3]]
    command = ["recipe", "qwen-lora-sft", "--profile", "local", "--precision", "fp32"]
    command += ["--model-name", tiny.save_model("llama", "model"), "--output-dir", "run"]
    command += ["--train-file", tiny.write_rows("train.jsonl")]
    command += ["--dev-file", tiny.write_rows("dev.jsonl", held_out)]
    command += ["--max-steps", 200, "--learning-rate", 0.01, "--warmup-steps", 4]
    command += ["--global-batch-size", len(tiny.ROWS)]  # So that steps' losses are comparable.
    command += ["--eval-steps", 2, "--save-steps", 5, "--keep-checkpoints", 1]
    toolkit(*command, "--early-stopping-patience", 2, "--load-best-model-at-end")

    losses, trained = series("run", "loss", "eval"), series("run", "loss")
    best, last = min(losses, key=losses.get), max(trained)
    assert 0 < best == last - 4 < 100
    assert trained[last] < trained[1]
    assert losses[best] < losses[last]
    assert [series("run", "lr")[step] for step in (1, 3, 5)] == [0, 0.005, 0.01]

    final = load_file("run/final/adapter_model.safetensors")
    final = {name.replace(".weight", ".default.weight"): tensor for name, tensor in final.items()}
    for step in (best, last):
        stored = {name: torch.empty_like(tensor) for name, tensor in final.items()}
        read_weights(Path(f"run/checkpoints/step-{step:06}"), stored)
        assert all(torch.equal(final[name], stored[name]) for name in final) == (step == best)
    evaluated = json.loads(toolkit("eval", "run", "--json").stdout)
    assert (evaluated["step"], Path(evaluated["path"]).name) == (best, "final")
    assert evaluated["loss"] == pytest.approx(losses[best], abs=1e-5)
