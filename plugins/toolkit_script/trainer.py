"""Makes transformers' `Trainer` report, save when asked to stop, and resume."""

from __future__ import annotations

import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from itertools import count
from numbers import Real
from pathlib import Path
from typing import Any

from transformers.trainer_callback import TrainerCallback

from toolkit_script import channel, report

_RENAMED = {"learning_rate": "lr"}


def extend(trainer_class: Any) -> None:
    train, calls = trainer_class.train, count(1)

    @wraps(train)
    def followed(self: Any, resume_from_checkpoint: Any = None, *more: Any, **named: Any) -> Any:
        call = next(calls)
        trial = more[0] if more else named.get("trial")
        if call > 1 or trial is not None:  # A run has one sequence of steps.
            for callback in self.callback_handler.callbacks[:]:
                if isinstance(callback, _Reporter):
                    self.remove_callback(callback)
            if channel.any_rank(channel.is_asked_to_stop()):  # During the first one's last step.
                channel.send("stopping")
                raise SystemExit(channel.STOPPED_STATUS)
            if call <= 2:
                _warn(
                    "The script trains again, or searches hyperparameters, and only a first plain "
                    "Trainer.train() is followed.",
                    "For its metrics and its resume, give each stage a run of its own.",
                )
            return train(self, resume_from_checkpoint, *more, **named)
        start = report.begin() or _whole(resume_from_checkpoint, self.args.output_dir)
        if report.begin() and self.args.load_best_model_at_end:
            _restore_best(start, self.args)
        reporter = _Reporter(self)
        self.add_callback(reporter)
        with reporter.training():
            return train(self, str(start) if isinstance(start, Path) else start, *more, **named)

    trainer_class.train = followed
    trainer_class._save_checkpoint = _kept(trainer_class._save_checkpoint)
    trainer_class.save_model = _noted(trainer_class.save_model)
    if hasattr(trainer_class, "_determine_best_metric"):
        trainer_class._determine_best_metric = _or_stopping(trainer_class._determine_best_metric)


def _reporter(trainer: Any) -> _Reporter | None:
    return next((c for c in trainer.callback_handler.callbacks if isinstance(c, _Reporter)), None)


def _kept(save: Any) -> Any:
    @wraps(save)
    def save_checkpoint(self: Any, *arguments: Any, **named: Any) -> Any:
        if reporter := _reporter(self):
            reporter.before_save()
        return save(self, *arguments, **named)

    return save_checkpoint


def _or_stopping(is_best: Any) -> Any:
    """With save_strategy="best", this result decides whether the step is saved."""

    @wraps(is_best)
    def determine_best_metric(self: Any, *arguments: Any, **named: Any) -> Any:
        reporter = _reporter(self)
        return is_best(self, *arguments, **named) or bool(reporter and reporter.is_stopping)

    return determine_best_metric


def _noted(save: Any) -> Any:
    """What the script saves after training becomes the run's `final/`."""

    @wraps(save)
    def save_model(self: Any, output_dir: Any = None, *more: Any, **named: Any) -> Any:
        reporter = _reporter(self)
        if not (reporter and reporter.has_ended and self.is_world_process_zero()):
            return save(self, output_dir, *more, **named)
        folder = Path(output_dir or self.args.output_dir).absolute()
        before = _stamps(folder)
        result = save(self, output_dir, *more, **named)
        written = [name for name, stamp in _stamps(folder).items() if stamp != before.get(name)]
        channel.send("final", folder=str(folder), names=written)
        return result

    return save_model


class _Reporter(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer, self.has_ended = trainer, False
        self._listener: channel.Listener | None = None
        self._is_asked = self.is_stopping = False
        self._saved_step = self._evaluated_step = -1
        self._can_resume = True
        self._logged: tuple[int, float, int] = (0, 0.0, 0)  # The step, the time and the tokens.

    @contextmanager
    def training(self) -> Iterator[None]:
        try:
            yield
            self.has_ended = True
        finally:
            vars(self._trainer).pop("_run_epoch", None)
            if self._listener:
                self._listener.close()
            self._listener = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._listener = self._listener or channel.Listener()
        self._logged = state.global_step, time.monotonic(), state.num_input_tokens_seen
        channel.send("length", max_steps=state.max_steps, step=state.global_step)
        if state.global_step >= state.max_steps:
            # Resumed from its last step in the middle of an epoch, the Trainer would take one more.
            self._trainer._run_epoch = lambda *_, **__: None
        if args.save_only_model:
            fix = "Turn it off to resume exactly."
            _warn("With save_only_model, a resume starts with a new optimizer and schedule.", fix)

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        if self._listener:
            self._listener.beat()

    on_prediction_step = on_substep_end

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._listener
        # After the last step, the script is left to finish.
        self._is_asked = self._listener.should_stop() and state.global_step < state.max_steps
        # A resume would skip what the epoch's end still has to do, such as an evaluation.
        if self._is_asked and state.epoch % 1:
            self.is_stopping = control.should_save = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._is_asked and not control.should_training_stop:
            self.is_stopping = control.should_save = True

    def on_log(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        if not state.is_world_process_zero:
            return
        logs = {str(n): float(v) for n, v in named["logs"].items() if isinstance(v, Real)}
        if "loss" in logs:
            values = {_RENAMED.get(name, name): value for name, value in logs.items()}
            channel.send("metrics", step=state.global_step, values=self._speed(state) | values)
        # With several evaluation sets, each logs an eval_NAME_loss of its own.
        elif losses := [name for name in logs if re.fullmatch(r"eval_(.+_)?loss", name)]:
            # After training, it may be of other data, or of the best checkpoint's weights.
            is_repeat = state.global_step == self._evaluated_step or args.load_best_model_at_end
            if self.has_ended and is_repeat:
                return
            self._evaluated_step = state.global_step
            values = {n[5:]: value for n, value in logs.items() if n.startswith("eval_")}
            values = {n: v for n, v in values.items() if not n.endswith(("runtime", "per_second"))}
            values.setdefault("loss", logs[losses[0]])
            channel.send("eval", step=state.global_step, values=values)

    def _speed(self, state: Any) -> dict[str, float]:
        now = state.global_step, time.monotonic(), state.num_input_tokens_seen
        steps, seconds, tokens = (now[at] - self._logged[at] for at in range(3))
        self._logged = now
        speed = {"step_seconds": seconds / steps} if steps else {}
        return speed | ({"tokens_per_second": tokens / seconds} if tokens else {})

    def before_save(self) -> None:
        args, folder = self._trainer.args, self._folder()
        if self._trainer.is_world_process_zero():
            _note().write_text(str(folder))
        if args.local_process_index == 0:
            # Writing over an earlier save in place would change the checkpoints linked to it.
            for file in _files(folder):
                with suppress(FileNotFoundError):
                    if file.stat().st_nlink > 1:
                        _move(file, _aside(folder) / file.relative_to(folder))
        channel.any_rank(False)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, leads = state.global_step, state.is_world_process_zero
        is_new, self._saved_step = step > self._saved_step, step
        folder, staged = self._folder(), channel.staging(step)
        channel.any_rank(False)  # Every rank has written its part.
        if leads:
            _note().unlink(missing_ok=True)
        # A subclass may save elsewhere, or too little to resume from.
        if channel.any_rank(leads and not (folder / channel.TRAINER_STATE).is_file()):
            if self._can_resume:
                message = f"{folder} has no {channel.TRAINER_STATE}, so the run cannot keep it."
                _warn(message, "For a resume, let the Trainer's own _save_checkpoint run.")
            is_new = self._can_resume = False
        if leads and is_new:
            _gather(folder, staged)
        channel.any_rank(False)
        if is_new and not leads and args.local_process_index == 0:
            _gather(folder, staged)  # What is only on this node's disk.
        channel.any_rank(False)
        if leads and is_new:
            channel.send("checkpoint", step=step, staged=staged.name, keep=args.save_total_limit)
        if args.local_process_index == 0:
            _put_back(folder)
        # If a callback has just ended the training, a resume would train on.
        if self.is_stopping and not control.should_training_stop:
            channel.send("stopping", step=step)
            channel.any_rank(False)  # A launcher kills the other ranks once one has exited.
            # What follows train() in the script would treat the model as fully trained.
            raise SystemExit(channel.STOPPED_STATUS)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        channel.send("length", max_steps=state.max_steps, step=state.global_step)

    def _folder(self) -> Path:
        name = f"checkpoint-{self._trainer.state.global_step}"
        return Path(self._trainer.args.output_dir, name).absolute()


def _whole(asked: Any, output_dir: str) -> Any:
    """The checkpoint that the script asks for, or if that is half written, the last before it."""
    if not asked or not (asked is True or Path(asked).is_dir()):
        return asked
    parent = Path(output_dir) if asked is True else Path(asked).parent
    found = (path for path in parent.glob("checkpoint-*") if path.name[11:].isdecimal())
    saved = sorted(found, key=lambda path: int(path.name[11:]))
    wanted = saved[-1] if asked is True and saved else parent / Path(str(asked)).name
    if wanted not in saved or channel.is_whole(wanted):
        return asked
    start = next(filter(channel.is_whole, reversed(saved[: saved.index(wanted)])), None)
    instead = f"from {start}" if start else "from the beginning"
    _warn(
        f"The script asked to resume from {wanted}, which is half written.", f"It starts {instead}."
    )
    return start


def _restore_best(start: Path, args: Any) -> None:
    """The Trainer forgets a best checkpoint that is not in output_dir, as on a new machine."""
    state = start / channel.TRAINER_STATE
    named = state.is_file() and json.loads(state.read_bytes()).get("best_model_checkpoint")
    best = Path(named or ".")
    if args.local_process_index == 0 and not best.is_dir():
        step = best.name.rpartition("-")[2]
        kept = start.with_name(f"step-{step:0>6}")
        if kept.is_dir() and best.parent.resolve() == Path(args.output_dir).resolve():
            partial = best.with_name(f".{best.name}.restoring-{channel.rank()}")
            _gather(kept, partial)
            (partial / channel.MANIFEST).unlink(missing_ok=True)
            with suppress(OSError):  # Another node was first.
                partial.rename(best)
            shutil.rmtree(partial, ignore_errors=True)
        else:
            message = f"The best checkpoint so far, {best}, is gone."
            _warn(message, "Unless a later one is better, the script ends with its last weights.")
    channel.any_rank(False)


def _aside(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.replaced")


def _put_back(folder: Path) -> None:
    """What the save did not write again may be the user's own."""
    aside = _aside(folder)
    with suppress(OSError):  # Another node may be doing the same.
        for file in _files(aside):
            if not (target := folder / file.relative_to(aside)).exists():
                _move(file, target)
        shutil.rmtree(aside)


def _move(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    file.replace(target)


def _gather(source: Path, staged: Path) -> None:
    """Hard links cost no time or space, and outlast the Trainer's own pruning."""
    for file in _files(source):
        if not (target := staged / file.relative_to(source)).exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(file, target)
            except OSError:  # Another file system, or one with no hard links.
                shutil.copyfile(file, target)


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _stamps(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("*") if path.is_file()}


def _note() -> Path:
    return Path(os.environ[channel.CHANNEL]).with_name(channel.SAVING)


def _warn(message: str, fix: str) -> None:
    if channel.rank() == 0:
        channel.send("warning", message=message, fix=fix)
