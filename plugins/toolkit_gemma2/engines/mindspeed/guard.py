"""A process that waits for the driver to die. MindSpeed would not notice, and would train on."""

import pickle
import subprocess
import sys
import time
from subprocess import DEVNULL, PIPE

from toolkit import Run
from toolkit_gemma2.engines.mindspeed import workers
from toolkit_gemma2.engines.mindspeed.saves import Saves
from toolkit_gemma2.settings import Gemma2Settings


class Guard:
    def __init__(self, run: Run[Gemma2Settings]) -> None:
        argv = [sys.executable, "-P", "-m", __name__]
        self._process = subprocess.Popen(
            argv, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True
        )
        assert self._process.stdin
        pickle.dump(run, self._process.stdin)
        self._process.stdin.flush()

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()


def _stand_in() -> None:
    run: Run[Gemma2Settings] = pickle.load(sys.stdin.buffer)
    sys.stdin.buffer.read()  # The pipe closes however the driver ends.
    running = workers.find(workers.mark(run.folder, run.settings.node_rank))
    if not running:
        return
    workers.ask_to_save(running)
    while any(map(workers.is_alive, running)):
        time.sleep(0.1)
    steps = [int(path.name.partition("-")[2]) for path in run.folder.glob("checkpoints/step-*")]
    list(Saves(run, max(steps, default=0)).adopt())


if __name__ == "__main__":
    _stand_in()
