"""How each node's driver learns, through the run folder, what has become of the others."""

import json
import time
from contextlib import suppress
from dataclasses import asdict, replace

from toolkit.launch.endings import NOT_BEGUN
from toolkit.launch.hangs import Stopwatch
from toolkit.runs import presence
from toolkit.runs.control import Control
from toolkit.support import files
from toolkit.support.findings import Finding

_SUSPECT_SECONDS = 8  # After a worker fails, a node that is silent this long counts as lost.
_SETTLE_SECONDS = 25


class Peers:
    """Watches the other nodes. With `nodes` 0, as on one machine, it does nothing."""

    def __init__(self, control: Control, node: int, nodes: int) -> None:
        self._control, self._node = control, node
        self._silence = {other: Stopwatch() for other in range(nodes) if other != node}
        self._hosts: dict[int, str] = {}
        self._next_check = 0.0

    def check(self) -> list[Finding]:
        """The errors of another node that has failed or gone silent, if any."""
        if not self._silence or time.monotonic() < self._next_check:
            return []
        self._next_check = time.monotonic() + presence.PULSE_SECONDS
        return self._look(presence.LOST_SECONDS)[0]

    def announce(self, causes: list[Finding]) -> None:
        """Tell the other nodes that this one has ended, with the errors that only it can see."""
        if self._silence:
            with suppress(OSError):
                ending = self._control.endings / f"node-{self._node}.json"
                files.write_json(ending, [asdict(self._for_others(cause)) for cause in causes])

    def settle(self) -> list[Finding]:
        """Wait for another node's failure, which a local connection error may only reflect."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        while True:
            causes, undecided = self._look(_SUSPECT_SECONDS)
            if causes or not undecided or time.monotonic() > deadline:
                return causes
            time.sleep(0.1)

    def _for_others(self, cause: Finding) -> Finding:
        if cause.code == NOT_BEGUN:
            return cause
        return replace(cause, message=f"On node {self._node}: {cause.message}")

    def _look(self, patience: float) -> tuple[list[Finding], int]:
        ended = {path.name: path for path in self._control.endings.glob("node-*.json")}
        undecided = 0
        for node, silence in self._silence.items():
            if ending := ended.get(f"node-{node}.json"):
                with suppress(OSError):  # Node 0 may have cleared it for the next attempt.
                    if causes := json.loads(ending.read_bytes()):
                        return [Finding(**cause) for cause in causes], 0
                continue
            if seen := presence.last_seen(Control(self._control.folder, node)):
                self._hosts[node] = seen[0].host
            if (seconds := silence.unchanged_for(seen)) > patience:
                message = (
                    f"Node {node} ({self._hosts.get(node, 'host unknown')}) is lost: "
                    f"it has given no sign of life for {seconds:.0f} seconds."
                )
                fix = "Once it is back or replaced, resume on every node."
                return [Finding("error", "node-lost", message, fix)], 0
            undecided += 1
        return [], undecided
