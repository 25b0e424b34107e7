"""Kills what is left of a script once its worker has ended, however that happened."""

import shutil
import signal
import sys
from contextlib import suppress

from toolkit_script.channel import CHANNEL


def main(channel: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # Slurm signals every process.
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.read()  # The pipe closes when the worker is done, or dies.
    import psutil

    for _ in range(2):  # A launcher may start one more meanwhile.
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(CHANNEL) == channel:
                    process.kill()
    shutil.rmtree(channel, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
