"""Turns signals into requests that a loop can act on when it is ready."""

import os
import signal
import time
from types import FrameType

from toolkit.runs.control import Stop

STACK_SIGNAL = signal.SIGUSR2  # A worker dumps its threads' stacks on it, even from C code.


# `timeout` and `uv run` pass on a signal that their child has received already.
_ECHO_SECONDS = 0.2


class Signals:
    """From its creation on, collects SIGINT, SIGTERM and SIGHUP in `received`.

    With `patient`, only the first counts: a scheduler repeats its signal, and ends with SIGKILL.
    """

    def __init__(self, patient: bool = False) -> None:
        self.received: list[Stop] = []
        self._last = -_ECHO_SECONDS
        self._patient = patient
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Ignored under nohup.
            numbers.append(signal.SIGHUP)
        self._before = {number: signal.signal(number, self._receive) for number in numbers}
        # A forked child, such as a data loader, must still be able to be terminated.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))

    def restore(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _receive(self, number: int, _frame: FrameType | None) -> None:
        echo = time.monotonic() - self._last < _ECHO_SECONDS
        # A repeated signal aborts the save, but SIGHUP from a closing terminal must not.
        if not self.received or not (self._patient or echo or number == signal.SIGHUP):
            self.received.append(Stop(number))
            self._last = time.monotonic()
