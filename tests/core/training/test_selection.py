"""Early stopping and the best model, on a task whose held-out loss follows a script."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.core.training.test_loop import BIGRAM
from tests.plugins.counter import Counter, CounterSettings
from tests.support import events, series, toolkit
from toolkit import Run, UserError, Worker
from toolkit.launch.cleanup import tidy
from toolkit.runs.best import Best
from toolkit.runs.checkpoints import find_checkpoint, list_checkpoints
from toolkit.runs.control import Control
from toolkit.runs.retention import Retention
from toolkit.training.loop import Loop
from toolkit.training.torch import read_weights

# By step, from 0. Every second step is evaluated: 4 is worse than 2, 6 is the best, 10 equals it,
# and patience runs out at 12. The odd steps are lower still, and must not count.
CURVE = "9 0 5 0 6 0 3 0 4 0 3 0 7 0 2 0 8 0 8 0 8"
JOB = {"max_steps": 20, "eval_steps": 2, "save_steps": 5, "held_out": CURVE}
BOTH = {"early_stopping_patience": 3, "load_best_model_at_end": True}


class Killed(BaseException):
    pass


class Mortal(Counter):
    """Dies in the nth of its calls that take time."""

    calls_left = -1

    def tick(self):
        self.calls_left -= 1
        if self.calls_left == 0:
            raise Killed

    def backward(self, step, micro_batches):
        self.tick()
        return super().backward(step, micro_batches)

    def metrics(self, event, loss):
        if event == "eval":
            self.tick()
        return super().metrics(event, loss)

    def save(self, folder):
        super().save(folder)
        self.tick()

    def export(self, folder):
        super().export(folder)
        self.tick()


def train(folder="run", start="latest", kind=Mortal, dies_at=-1, keep=0, **values):
    """One launch, with what the driver does around it. Returns its last step and final/'s."""
    settings = CounterSettings(output_dir=folder, **JOB | BOTH | values)
    Path(folder).mkdir(exist_ok=True)
    resumes = start != "latest" or saved(folder)
    resume = find_checkpoint(start, Path(folder).absolute()) if resumes else None
    run, task = Run("counter", settings, resume=resume), kind(settings)
    task.calls_left = dies_at
    tidy(run, Control(run.folder, 0))
    try:
        Loop(run, Worker(0, 1, 0, "cpu"), task, lambda: None).train()
    finally:
        Retention(run.folder, keep, selects=True).prune(seen=99)
    finish = events(folder)[-1]
    return finish["step"], step_in_final(folder) if finish["status"] == "completed" else None


def step_in_final(folder):
    weight, _ = json.loads(Path(folder, "final/weight.json").read_text())
    return next(step for step in range(99) if sum(range(step * 8)) == weight)


def saved(folder="run"):
    return [checkpoint.step for checkpoint in list_checkpoints(Path(folder))]


def warnings(folder="run"):
    return " ".join(finding["message"] for finding in events(folder, "finding"))


def test_it_stops_when_patience_runs_out_and_saves_each_new_best_on_the_way():
    assert train() == (12, 6)
    assert saved() == [2, 5, 6, 10, 12]
    assert [event["step"] for event in events("run", "eval")] == [0, 2, 4, 6, 8, 10, 12]
    assert events("run")[-1]["reason"] == "early_stopping"
    assert not warnings()


def test_each_flag_works_alone():
    assert train("patient", load_best_model_at_end=False) == (12, 12)
    assert train("best", early_stopping_patience=0) == (20, 14)
    assert train("last", early_stopping_patience=0, max_steps=7) == (7, 7)


def test_a_kill_at_any_moment_changes_neither_the_last_step_nor_the_model():
    for moment in range(1, 26):  # 12 steps, 7 evaluations, 5 checkpoints and final/.
        with pytest.raises(Killed):
            train(f"run-{moment}", dies_at=moment, keep=1)
        assert train(f"run-{moment}", keep=1) == (12, 6), moment
        assert saved(f"run-{moment}") == [6, 12]
    assert train(dies_at=26) == (12, 6)


@pytest.mark.parametrize("halt", ["stop_at_step", "object_at"])
def test_nor_does_a_stop_at_any_step(halt):
    for step in range(1, 12):
        assert train(**{halt: step}, keep=1) == (step, None)
    assert train(keep=1) == (12, 6)
    assert [event["step"] for event in events("run", "eval")] == [0, 2, 4, 6, 8, 10, 12]


def test_a_background_save_of_the_best_holds_that_step():
    class InTheBackground(Counter):
        def begin_background_save(self, folder):
            weight = self.weight
            return lambda: (folder / "weight.json").write_text(json.dumps(weight))

    assert train(kind=InTheBackground) == (12, 6)
    assert saved() == [2, 5, 6, 10, 12]


def test_more_patience_trains_a_finished_run_further_and_the_same_patience_does_not():
    train()
    assert train(max_steps=30) == (12, 6)
    assert train(early_stopping_patience=4) == (20, 14)


def test_going_back_forgets_the_evaluations_of_the_abandoned_steps():
    train()
    other = "9 0 5 0 6 0 7 0 8 0 1"
    assert train(start="run/checkpoints/step-000005", held_out=other) == (8, 2)
    assert Best.find(Path("run")).step == 2


@pytest.mark.parametrize("step", [5, 6, 10, 12])
def test_a_resume_into_another_folder_takes_the_best_along_and_can_lose_the_original(step):
    train("first")
    with suppress(Killed):
        train("second", start=f"first/checkpoints/step-{step:06}", dies_at=1, keep=1)
    assert saved("second")[-1] == step
    shutil.rmtree("first")
    assert train("second", keep=1) == (12, 6)
    assert (saved("second"), Best.find(Path("second")).step) == ([6, 12], 6)


def test_a_checkpoint_copied_alone_keeps_its_count_and_says_that_the_best_is_missing():
    train("first")
    train("stranger", held_out="9 0 5 0 4 0 1")
    shutil.copytree("first/checkpoints/step-000010", "copies/step-000010")
    shutil.copytree("stranger/checkpoints/step-000006", "copies/step-000006")
    assert train(start="copies/step-000010") == (12, 10)
    assert "best step, 6, is missing or damaged. final/ holds step 10" in warnings()


def test_a_damaged_best_gives_way_to_the_next_best_with_a_warning():
    train(stop_at_step=11)
    Path("run/checkpoints/step-000006/weight.json").write_text("1234")
    assert train() == (12, 10)
    assert "best step, 6, is missing or damaged" in warnings()


def test_the_flags_can_be_added_to_a_run_that_began_without_them():
    assert train(early_stopping_patience=0, load_best_model_at_end=False) == (20, 20)
    assert [*Best.find(Path("run")).remarks()] == [
        "The last evaluation, at step 20, is worse: 8.0000.",
        "Step 14 was better, at 2.0000, but has no checkpoint.",
    ]
    assert train() == (20, 10)


def test_a_best_that_only_final_still_holds_is_not_replaced_by_a_worse_one():
    assert train() == (12, 6)
    shutil.rmtree("run/checkpoints/step-000006")
    assert train(held_out="9 0 5 0 6 0 3 0 4 0 3 0 7 0 8", early_stopping_patience=4) == (14, 6)


@pytest.mark.parametrize("flags", [{}, dict.fromkeys(BOTH, 0)], ids=["with flags", "without"])
def test_losses_on_other_held_out_data_are_not_compared(flags):
    class WithMoreHeldOut(Counter):
        def eval_samples(self):
            return range(12)

    train(stop_at_step=7, **flags)
    assert train(kind=WithMoreHeldOut, held_out="0 0 0 0 0 0 0 0 30 0 20 0 40") == (16, 10)
    assert "held-out samples differs" in warnings()
    assert Best.find(Path("run")).step == 10


def test_the_untrained_model_is_a_baseline_and_never_the_best():
    assert train(held_out="1 0 5 0 4 0 6") == (10, 4)
    assert "The model was better before training, at 1.0000." in Best.find(Path("run")).remarks()


def test_a_loss_that_is_not_finite_is_never_the_best_and_uses_up_patience():
    train(held_out="9 0 nan 0 4 0 -inf 0 nan", stop_at_step=9)
    assert train(held_out="9 0 nan 0 4 0 -inf 0 nan") == (10, 4)
    assert train("all", held_out="nan") == (6, 6)
    assert "No evaluation gave a finite loss" in warnings("all")
    assert Best.find(Path("all")) is None


def test_a_task_with_no_held_out_data_is_refused_before_its_first_step():
    class WithNone(Counter):
        def eval_samples(self):
            return ()

    with pytest.raises(UserError, match="no held-out data"):
        train(kind=WithNone)
    assert not events("run", "metrics")


@pytest.mark.slow
def test_two_workers_stop_together_and_export_the_best_checkpoint(plugin):
    plugin("bigram")
    flags = ["--max-steps", 20, "--eval-steps", 1, "--keep-checkpoints", 1, "--nproc", 2]
    toolkit(*BIGRAM, *flags, "--early-stopping-patience", 2, "--load-best-model-at-end")
    losses = series("run", "loss", "eval")
    best = min([*losses][1:], key=losses.get)
    assert saved() == [best, best + 2]
    final = load_file("run/final/model.safetensors")
    expected = {name: torch.empty_like(tensor) for name, tensor in final.items()}
    read_weights(list_checkpoints(Path("run"))[0].path, expected)
    torch.testing.assert_close(final, expected, rtol=0, atol=0)
