"""A worker's side: runs the user's command, relays what it reports, and judges how it ended."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from toolkit import Outcome, Run, RunFolder, UserError, Worker
from toolkit_script import channel, command, megatron, planning, startup
from toolkit_script.settings import ScriptSettings

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 30  # After its exception, a script may wait for ever on a thread or a collective.
_CAUSE_SECONDS = 1  # For a rank that died with no exception to be reported before its effects.
_LAST_LINES = 5
_TAIL_BYTES = 2**12
_TRACEBACK_BYTES = 2**20
_OUR_FIELDS = ("time", "folder", "max_steps")  # Of an event. A script's metric gets another name.
_IDENTITY = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


class Script:
    def __init__(
        self,
        run: Run[ScriptSettings],
        worker: Worker,
        emit: Callable[[Mapping[str, Any]], None],
        progress: Callable[[], None],
    ) -> None:
        self._run, self._worker, self._emit, self._progress = run, worker, emit, progress
        name = f"node-{run.settings.node_rank}-{uuid.uuid4().hex[:12]}"
        self._channel = run.folder / channel.HOME / name
        self._read_bytes = 0
        self._log_start = _size(self._log(worker.rank))
        self._activity = self._look_for_activity()
        last_log = self._log(worker.world_size - 1)
        self._megatron = megatron.watcher(run, last_log) if worker.rank == 0 else None
        self._is_megatron = megatron.is_megatron(run)
        self._step = self._saved = run.resume.step if run.resume else 0
        self._length: dict[str, int] = {}  # `max_steps`, once the script has told it.
        self._final: Mapping[str, Any] | None = None
        # The script's Python processes: each rank's first, a launcher's, and those that listen.
        self._ranks: dict[int, psutil.Process] = {}
        self._outer: dict[int, psutil.Process] = {}
        self._listening: dict[int, psutil.Process] = {}
        self._raised: dict[int, float] = {}  # When each process had an uncaught exception.
        self._exception: Mapping[str, Any] | None = None  # Where the log has the first.
        self._agreed: set[int] = set()  # The processes that are stopping as they were asked to.
        self._asked = self._signalled = False

    def follow(self, stop_request: Callable[[], str | None]) -> Outcome:
        home = self._channel.parent
        home.mkdir(exist_ok=True)
        if self._worker.rank == 0:
            (home / channel.WATCHING).touch()
        while not (reason := stop_request()) and home / channel.WATCHING not in home.iterdir():
            time.sleep(_POLL_SECONDS)
        if reason:
            return Outcome("stopped", self._step, reason)
        with self._started() as process:
            signal.signal(signal.SIGUSR2, lambda *_: self._signal(self._python(), signal.SIGUSR2))
            # A launcher or a shell may exit at a signal while its ranks are still saving.
            while process.poll() is None or (self._asked and self._python()):
                self._read()
                if not self._asked and (reason := stop_request()):
                    self._ask_to_stop(process, reason)
                if time.monotonic() - self._raised.get(process.pid, math.inf) > _EXIT_SECONDS:
                    raise self._explain(1)
                time.sleep(_POLL_SECONDS)
            self._read()
        return self._judge(process.returncode, reason or stop_request())

    @contextmanager
    def _started(self) -> Iterator[subprocess.Popen[bytes]]:
        self._channel.mkdir()
        (self._channel / channel.RECORDS).touch()
        argv = megatron.adapted(self._run, command.executable(self._run))
        reaper = [sys.executable, "-P", "-m", f"{__package__}.reaper", str(self._channel)]
        with subprocess.Popen(reaper, stdin=subprocess.PIPE, start_new_session=True):
            try:
                process = subprocess.Popen(
                    argv,
                    env=self._environment(),
                    cwd=command.directory(self._run),
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,
                )
            except OSError as error:
                fix = "If it is a script, begin the command with the program that runs it."
                raise UserError(f"Cannot start {argv[0]}: {error.strerror}.", fix) from None
            yield process

    def _environment(self) -> dict[str, str]:
        run, settings = self._run, self._run.settings
        env = {"PYTHONUNBUFFERED": "1", **os.environ, "PATH": command.search_path(run)}
        if settings.launcher == "none":
            env = {name: value for name, value in env.items() if name not in _IDENTITY}
            env[startup.LOGS] = str(RunFolder(run.folder).logs)
            # As ms-swift, LLaMA-Factory and most shell scripts read them.
            if settings.world_size > 1:
                env["NPROC_PER_NODE"] = str(settings.nproc)
            if settings.nnodes > 1:
                env |= {"NNODES": str(settings.nnodes), "NODE_RANK": str(settings.node_rank)}
            if port := planning.port(settings) or settings.master_port:
                env |= {"MASTER_ADDR": settings.master_addr, "MASTER_PORT": str(port)}
        env |= command.variables(run)
        site = str(Path(__file__).with_name("site"))
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (site, env.get("PYTHONPATH"))))
        env |= {channel.CHANNEL: str(self._channel), "TOOLKIT_RUN_FOLDER": str(run.folder)}
        env.pop(channel.RESUME, None)
        return env | ({channel.RESUME: str(run.resume.path)} if run.resume else {})

    def _ask_to_stop(self, process: subprocess.Popen[bytes], reason: str) -> None:
        self._asked = True
        (self._channel / channel.STOP).touch()
        if _alive(self._listening):
            return
        self._signalled = True
        if reason in ("SIGINT", "toolkit stop") and not self._is_megatron:
            with suppress(OSError):  # The whole process group, as a terminal does.
                os.killpg(process.pid, signal.SIGINT)
        elif targets := self._python():  # Not their data loaders, which a save may still need.
            self._signal(targets, signal.SIGTERM)
            if process.pid not in {*self._ranks, *self._outer}:
                process.terminate()  # A shell, which would go on to its next command.
        else:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGTERM)

    def _python(self) -> list[psutil.Process]:
        """The processes that train, as far as that is known."""
        return _alive(self._listening) or _alive(self._ranks) or _alive(self._outer)

    @staticmethod
    def _signal(processes: list[psutil.Process], number: int) -> None:
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(number)

    def _read(self) -> None:
        with (self._channel / channel.RECORDS).open("rb") as stream:
            stream.seek(self._read_bytes)
            lines = stream.read().split(b"\n")[:-1]
        for line in lines:
            self._read_bytes += len(line) + 1
            self._take(json.loads(line))
        for event in self._megatron.poll() if self._megatron else ():
            if event["event"] == "metrics" and not (event["step_seconds"] or self._is_megatron):
                continue  # Any script may print "iteration 1/9 |".
            if self._megatron and self._megatron.max_steps:
                self._length = {"max_steps": self._megatron.max_steps}
            self._step = max(self._step, event["step"])
            self._saved = event["step"] if event["event"] == "checkpoint" else self._saved
            self._emit({**event, **self._length})
        if self._activity != (activity := self._look_for_activity()):
            self._activity = activity
            self._progress()

    def _take(self, record: Mapping[str, Any]) -> None:
        kind, pid = record["kind"], record["pid"]
        self._step = record.get("step", self._step)
        if kind in ("metrics", "eval"):
            values = {f"{n}_" if n in _OUR_FIELDS else n: v for n, v in record["values"].items()}
            self._emit({**values, "event": kind, "step": self._step, **self._length})
        elif kind == "checkpoint":
            self._add_checkpoint(record)
        elif kind == "length":
            self._length = {"max_steps": record["max_steps"]}
        elif kind == "warning":
            self._warn(record["message"], record["fix"])
        elif kind == "final":
            self._final = record
        elif kind == "raised":
            self._raised[pid] = time.monotonic()
            self._exception = self._exception or record
        elif kind == "stopping":
            self._agreed.add(pid)
        elif kind == "deaf":
            self._listening.pop(pid, None)
        else:
            if record.get("ranked") and not self._ranks:
                self._check_count(record["ranks"])
            started = self._ranks if record.get("ranked") else self._outer
            with suppress(psutil.Error):
                (self._listening if kind == "listening" else started)[pid] = psutil.Process(pid)

    def _check_count(self, ranks: str | None) -> None:
        if ranks not in (None, str(planned := self._worker.world_size)):
            message = f"The command has started {ranks} ranks, and the plan has {planned}."
            self._warn(message, "Give --nproc and --nnodes, which say whose logs to follow.")

    def _add_checkpoint(self, record: Mapping[str, Any]) -> None:
        step, staged = record["step"], self._run.folder / "checkpoints" / record["staged"]
        if step <= self._saved and (step or self._run.resume):  # The run has this step already.
            return shutil.rmtree(staged, ignore_errors=True)
        path = self._run.add_checkpoint(step, staged).path.relative_to(self._run.folder)
        self._saved, limit = step, {"keep": record["keep"]} if record.get("keep") else {}
        event = {"event": "checkpoint", "step": step, "path": str(path)}
        return self._emit({**event, **limit, **self._length})

    def _look_for_activity(self) -> tuple[int, ...]:
        """Most trainers print on the first rank or the last, and that must count on every node."""
        ranks = (0, self._worker.rank, self._worker.world_size - 1)
        beat = self._channel / channel.BEAT
        own = beat.stat().st_mtime_ns if beat.exists() else 0
        return own, *map(_size, [RunFolder(self._run.folder).events, *map(self._log, ranks)])

    def _judge(self, status: int, reason: str | None) -> Outcome:
        # Slurm's SIGTERM may end the script before this worker has passed anything on.
        interrupted = self._signalled or (reason is not None and not self._asked and status != 0)
        crashed = self._agreed & self._raised.keys()
        if (interrupted or self._agreed) and not crashed:
            if self._step > self._saved:
                start = f"step {self._saved:,}" if self._saved else "the beginning"
                message = f"The script stopped at step {self._step:,} with no checkpoint there."
                self._warn(message, f"A resume starts from {start}.")
            return Outcome("stopped", self._step, reason or "SIGTERM")
        if status != 0:
            raise self._explain(status)
        flag = megatron.exit_flag(self._run)
        if flag and 0 < self._saved < self._length.get("max_steps", 0):
            return Outcome("stopped", self._step, flag)
        if self._final and self._worker.rank == 0:
            self._copy_final(Path(self._final["folder"]), self._final["names"])
        return Outcome("completed", self._step, "")

    def _explain(self, status: int) -> UserError:
        rank, exception = self._worker.rank, self._exception
        if self._raised and status > 0 and self._worker.world_size > 1:
            time.sleep(_CAUSE_SECONDS)
        if status > 0 and (self._raised or self._run.settings.launcher == "none"):
            marks = self._channel.parent.glob(f"{channel.RAISED}*")
            first = min(marks, key=lambda mark: mark.stat().st_mtime_ns, default=None)
            if first:
                rank, exception = int(first.name.removeprefix(channel.RAISED)), None
                with suppress(OSError, ValueError):
                    exception = json.loads(first.read_bytes())
        log = self._log(rank) if self._log(rank).exists() else self._log(self._worker.rank)
        fix = f"See {log}"
        if status == -signal.SIGKILL:
            message = "The script was killed (SIGKILL), often a sign of too little memory."
        elif status < 0:
            message = f"The script crashed: {signal.strsignal(-status)}."
        elif not (exception and (message := _raised(log, exception, self._log_start))):
            with log.open("rb") as stream:
                stream.seek(max(self._log_start, _size(log) - _TAIL_BYTES))
                lines = stream.read().decode(errors="replace").strip().splitlines()[-_LAST_LINES:]
            message = "\n".join([f"The script exited with status {status}.", *lines])
        return UserError(f"Rank {rank}: {message}", fix, code="worker")

    def _copy_final(self, source: Path, names: list[str]) -> None:
        """Not linked, since the script's next run would write over these files in place."""
        final = RunFolder(self._run.folder).final
        if source.resolve().is_relative_to(final.resolve()):
            return
        if not (present := [name for name in names if (source / name).is_file()]):
            return
        partial = final.with_name(f".final.{uuid.uuid4().hex[:8]}.partial")
        try:
            partial.mkdir()
            for name in present:
                shutil.copyfile(source / name, partial / name)
                self._progress()
            self._run.add_final(partial)
        except (OSError, UserError) as error:  # The script has done its work all the same.
            shutil.rmtree(partial, ignore_errors=True)
            self._warn(f"The model was not copied to {final}: {error}", f"It is in {source}.")

    def _warn(self, message: str, fix: str) -> None:
        finding = {"severity": "warning", "code": "script", "message": message, "fix": fix}
        self._emit({"event": "finding", **finding})

    def _log(self, rank: int) -> Path:
        return RunFolder(self._run.folder).logs / f"rank-{rank}.log"


def _raised(log: Path, exception: Mapping[str, Any], launch_start: int) -> str:
    """The exception's own lines. Not the log's last traceback, which is often of a destructor."""
    with log.open("rb") as stream:
        stream.seek(exception["at"] or max(launch_start, _size(log) - _TRACEBACK_BYTES))
        text = stream.read(_TRACEBACK_BYTES).decode(errors="replace")
    text = re.sub(r"(?m)^\[rank\d+\]: ?", "", text)  # As torch.distributed prints a traceback.
    text = re.sub(r"(?m)^Exception ignored.*\nTraceback.*\n(?:[ \t].*\n)*.*", "", text)
    name = re.escape(exception["name"])
    found = re.findall(rf"(?m)^(?:[\w.<>]+\.)?{name}(?::.*|$)(?:\n[ \t].*)*", text)
    return "\n".join(line[:500] for line in found[-1].splitlines()[:_LAST_LINES]) if found else ""


def _alive(processes: Mapping[int, psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in list(processes.values()):
        with suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
