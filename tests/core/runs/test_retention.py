from pathlib import Path

from toolkit import Run, Settings
from toolkit.launch.cleanup import tidy
from toolkit.runs.checkpoints import list_checkpoints
from toolkit.runs.control import Control
from toolkit.runs.events import EventReader, append_event
from toolkit.runs.retention import Retention

RUN = Run("any", Settings(output_dir="run"))


def save(held_out):
    """A checkpoint for each of the losses, from step 1."""
    Path("run").mkdir()
    for step, loss in enumerate(held_out, 1):
        Path("new").mkdir()
        Path("new/weights").write_text("good")
        RUN.add_checkpoint(step, Path("new"))
        append_event(RUN.folder, "eval", step=step, loss=loss)


def left_after_pruning(count, seen):
    Retention(RUN.folder, count).prune(seen)
    return [checkpoint.step for checkpoint in list_checkpoints(RUN.folder)]


def test_the_last_and_the_best_stay_and_so_does_what_observers_have_not_seen():
    save([5, 1, None, 3, 4, 2, 6])
    assert left_after_pruning(0, seen=7) == [1, 2, 3, 4, 5, 6, 7]
    assert left_after_pruning(2, seen=5) == [2, 4, 5, 6, 7]
    assert left_after_pruning(1, seen=7) == [2, 7]


def test_a_damaged_checkpoint_takes_the_place_of_no_good_one():
    save([1, 2, 3, 4, 5])
    for step in (1, 5):
        Path(f"run/checkpoints/step-00000{step}/weights").write_text("evil")
    assert left_after_pruning(1, seen=5) == [2, 4, 5]


def test_a_loss_from_a_course_that_was_abandoned_makes_no_checkpoint_the_best():
    save([2, 1, 3])
    append_event(RUN.folder, "start", step=1)
    assert left_after_pruning(1, seen=3) == [1, 3]


def test_a_checkpoint_whose_event_a_crash_lost_is_announced_at_the_resume():
    save([1, 2])
    append_event(RUN.folder, "checkpoint", step=1, path="checkpoints/step-000001")
    resumed = Run("any", RUN.settings, resume=list_checkpoints(RUN.folder)[-1])
    tidy(resumed, Control(RUN.folder, 0))
    events = [event for event, _ in EventReader(RUN.folder).read()]
    assert [event["step"] for event in events if event["event"] == "checkpoint"] == [1, 2]
