"""The folder through which a script's processes talk to the worker that started them.

This module, `report`, `trainer` and `startup` run inside the script. Its Python may be as old as
3.9 and lack the toolkit, so they import only each other and the standard library.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

HOME = ".script"  # In the run folder. It holds a channel for each worker, and these three.
SAVING = "saving"  # Names the Trainer's checkpoint folder for as long as that is being written.
RAISED = "raised-"  # And a rank that has raised. The oldest tells a cause from its effects.
WATCHING = "watching"  # Rank 0's worker knows where this launch's lines begin in the logs.
# The files of a channel: the script's records, the worker's request, and the script's heartbeat.
RECORDS, STOP, BEAT = "records.jsonl", "stop", "beat"
CHANNEL, RESUME = "TOOLKIT_SCRIPT_CHANNEL", "TOOLKIT_RESUME_FROM"
TRAINER_STATE, MANIFEST = "trainer_state.json", "checkpoint.json"
STOPPED_STATUS = 128 + signal.SIGTERM
_BEAT_SECONDS = 0.5
_FINISH_SECONDS = 0.2


def folder() -> Path | None:
    """None outside a run."""
    return Path(os.environ[CHANNEL]) if os.environ.get(CHANNEL) else None


def send(kind: str, **fields: Any) -> None:
    if channel := folder():
        line = json.dumps({"kind": kind, "pid": os.getpid(), **fields}) + "\n"
        with (channel / RECORDS).open("ab", buffering=0) as stream:  # One write, so none is split.
            stream.write(line.encode())


def report_exceptions() -> None:
    """For a process that trains. What a script's helper raises may not be the script's failure."""
    show, pid = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], *details: Any) -> None:
        if (channel := folder()) and os.getpid() == pid and kind is not KeyboardInterrupt:
            with suppress(OSError):
                # Where the log will have it. Its text may hold a secret, and only logs are masked.
                place = {"name": kind.__name__, "at": os.fstat(2).st_size}
                if launcher_rank() is not None:
                    channel.with_name(f"{RAISED}{rank()}").write_text(json.dumps(place))
                send("raised", **place)
        show(kind, *details)

    sys.excepthook = hook


def launcher_rank() -> int | None:
    """As torchrun and its like, msrun or mpirun gave it."""
    names = ("RANK", "RANK_ID", "OMPI_COMM_WORLD_RANK")
    given = (os.environ.get(name, "") for name in names if os.environ.get("MS_ROLE") != "MS_SCHED")
    return next((int(text) for text in given if text.isdecimal()), None)


def rank() -> int:
    """A script that spawns its own ranks gives them no variable."""
    dist = _distributed()
    return dist.get_rank() if dist else launcher_rank() or 0


def _distributed() -> Any:
    dist: Any = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def staging(step: int) -> Path:
    """Where to gather a checkpoint's files. The next launch deletes what is left of it."""
    channel = Path(os.environ[CHANNEL])
    return channel.parents[1] / "checkpoints" / f".step-{step:06}.script.partial"


def is_whole(folder: Path, ranks: int = 1) -> bool:
    """Whether a Trainer has finished a checkpoint: each rank's RNG state, and then its own."""
    try:
        json.loads((folder / TRAINER_STATE).read_bytes())
    except (OSError, ValueError):
        return False
    import zipfile

    states = {path.name for path in folder.glob("rng_state_*.pth")}
    if ranks > 1:
        states |= {f"rng_state_{at}.pth" for at in range(ranks)}
    paths = (*folder.glob("rng_state.pth"), *(folder / name for name in states))
    return all(map(zipfile.is_zipfile, paths))


def is_asked_to_stop() -> bool:
    return Path(os.environ[CHANNEL], STOP).exists()


def any_rank(flag: bool) -> bool:
    """Whether `flag` is true on any rank of torch.distributed. It waits for them all."""
    if not ((dist := _distributed()) and dist.get_world_size() > 1):
        return flag
    torch = sys.modules["torch"]
    count = torch.tensor(int(flag), device=_device(torch, dist))
    dist.all_reduce(count)
    return bool(count.item())


def let_collectives_finish() -> None:
    """For `atexit`. A gloo thread that frees its last tensors as Python shuts down aborts it."""
    if "torch.distributed" in sys.modules:  # A destroyed group's threads live while it is held.
        time.sleep(_FINISH_SECONDS)  # That thread only needs the GIL for a moment.


def _device(torch: Any, dist: Any) -> str:
    """Where the default process group takes its tensors."""
    if hasattr(dist, "get_backend_config"):
        kinds = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    else:  # Before torch 2.
        kinds = [{"nccl": "cuda", "hccl": "npu"}.get(dist.get_backend(), "cpu")]
    if "cpu" in kinds:
        return "cpu"
    devices: Any = getattr(torch, kinds[0], None)
    if not hasattr(devices, "memory_allocated") or devices.memory_allocated():
        return kinds[0]
    # The script never set its current device, and NCCL refuses two ranks on one.
    places = [devices.current_device(), *range(devices.device_count())]
    return f"{kinds[0]}:{max(places, key=devices.memory_allocated)}"


def _obey_only_the_parent() -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)  # As torch's data loaders do.


class Listener:
    """While one is open, the worker asks this process to stop, and does not signal it."""

    def __init__(self) -> None:
        self._signalled, self._beat_at = False, 0.0
        self._handles = threading.current_thread() is threading.main_thread() and (
            signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        )
        if self._handles:  # Slurm signals every process of a job.
            signal.signal(signal.SIGTERM, self._note_signal)
            os.register_at_fork(after_in_child=self._shield_child)
        report_exceptions()
        send("listening")

    def beat(self) -> None:
        if (now := time.monotonic()) >= self._beat_at and (channel := folder()):
            self._beat_at = now + _BEAT_SECONDS
            with suppress(OSError):
                (channel / BEAT).touch()

    def should_stop(self) -> bool:
        self.beat()
        return any_rank(self._signalled or is_asked_to_stop())

    def close(self) -> None:
        self._handles = False
        self._restore_signal()
        send("deaf")

    def _note_signal(self, *_: object) -> None:
        self._signalled = True

    def _shield_child(self) -> None:
        """A data loader that died of Slurm's SIGTERM would end the script before it saves."""
        self._restore_signal()
        if self._handles and sys.platform == "linux":
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            threading.Thread(target=_obey_only_the_parent, daemon=True).start()

    def _restore_signal(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._note_signal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
