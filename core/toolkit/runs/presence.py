"""Each driver's heartbeat: a file touched every second, since locks may not cross machines."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from toolkit.runs.control import Control
from toolkit.support import files

PULSE_SECONDS = 1
LOST_SECONDS = 60  # The silence after which a node counts as dead, with no other evidence.
_FILE = "driver.json"


@dataclass(frozen=True)
class Driver:
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    since: float = field(default_factory=time.time)


class Pulse:
    """Touches the heartbeat file and calls `also` every second, until this process ends."""

    def __init__(self, control: Control, also: Callable[[], None]) -> None:
        self._file, self._also = control.path / _FILE, also
        threading.Thread(target=self._beat, name="pulse", daemon=True).start()

    def _beat(self) -> None:
        while True:
            time.sleep(PULSE_SECONDS)
            with suppress(OSError):
                os.utime(self._file)
            with suppress(OSError):
                self._also()


def arrive(control: Control) -> None:
    files.write_json(control.path / _FILE, asdict(Driver()))


def leave(control: Control) -> None:
    with suppress(OSError):
        (control.path / _FILE).unlink()


def last_seen(control: Control) -> tuple[Driver, float] | None:
    """The node's driver and the time of its last heartbeat. None after a clean exit."""
    try:
        with (control.path / _FILE).open("rb") as stream:  # Opening it bypasses NFS's cache.
            return Driver(**json.load(stream)), os.fstat(stream.fileno()).st_mtime
    except (OSError, ValueError, TypeError):
        return None


def is_alive(control: Control) -> bool:
    """Whether any process of the node is alive: by locks on its host, else by the heartbeat."""
    if control.is_live():
        return True
    if (seen := last_seen(control)) is None:
        return False
    locks_tell = seen[0].host == socket.gethostname() and control.has_driver() is not None
    return not locks_tell and time.time() - seen[1] < LOST_SECONDS


def is_beating(control: Control) -> bool:
    """Like `is_alive`, but waits to see a new heartbeat, so a dead node can be replaced early."""
    if not is_alive(control):
        return False
    before = last_seen(control)
    for _ in range(5):
        if control.is_live() or last_seen(control) not in (before, None):
            return True
        time.sleep(PULSE_SECONDS)
    return False
