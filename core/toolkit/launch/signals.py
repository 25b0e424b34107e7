"""Turns signals into requests that a loop can act on when it is ready."""

import os
import signal
import time
from types import FrameType

from toolkit.runs.control import Stop

# `timeout` and `uv run` pass on a signal that their child has received already.
_ECHO_SECONDS = 0.2


class Signals:
    """From its creation on, collects SIGINT, SIGTERM and SIGHUP in `received`."""

    def __init__(self) -> None:
        self.received: list[Stop] = []
        self._last = -_ECHO_SECONDS
        signal.signal(signal.SIGINT, self._receive)
        signal.signal(signal.SIGTERM, self._receive)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Ignored under nohup.
            signal.signal(signal.SIGHUP, self._receive)
        # A forked child, such as a data loader, must still be able to be terminated.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))

    def _receive(self, number: int, _frame: FrameType | None) -> None:
        echo = time.monotonic() - self._last < _ECHO_SECONDS
        # A terminal that closes during a save is no request to abandon it.
        if not self.received or not (echo or number == signal.SIGHUP):
            self.received.append(Stop(number))
            self._last = time.monotonic()
