"""A watchdog on each node that stops MindSpeed if the driver dies. Else it would keep training."""

import pickle
import select
import subprocess
import sys
import time
from dataclasses import replace
from subprocess import DEVNULL, PIPE

from toolkit import Run, RunFolder
from toolkit_megatron.engines.mindspeed.saves import follow, release
from toolkit_megatron.engines.mindspeed.workers import ENDED, Workers, log_folder
from toolkit_megatron.settings import PretrainSettings

_POLL_SECONDS = 0.5


class Guard:
    def __init__(self, run: Run[PretrainSettings]) -> None:
        argv = [sys.executable, "-P", "-m", __name__]
        self._process = subprocess.Popen(
            argv, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True
        )
        assert self._process.stdin
        # A settings class extended by add-ons or another recipe is dynamic, so cannot be pickled.
        plain = PretrainSettings.model_construct(**dict(run.settings))
        pickle.dump(replace(run, settings=plain), self._process.stdin)
        self._process.stdin.flush()

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()


def _keep_watch() -> None:
    run: Run[PretrainSettings] = pickle.load(sys.stdin.buffer)
    node, workers = run.settings.node_rank, Workers(run)
    # The pipe closes however the driver ends.
    while not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
        if node and workers.have_ended():
            (log_folder(run, node) / ENDED).touch()  # Node 0 cannot see this node's processes.
            return
    workers.stop()
    while not workers.have_ended():
        time.sleep(_POLL_SECONDS)
    if node == 0:
        newest = next(reversed(RunFolder(run.folder).checkpoints()), None)
        adopted = [e for e in follow(replace(run, resume=newest)).poll() if "path" in e]
        for event in adopted[:-1]:
            release(run, event["step"])


if __name__ == "__main__":
    _keep_watch()
