"""What msrun starts, in a Python that may lack the toolkit: a worker, or the script as scheduler.

The arguments are the script's directory, its NAME=VALUE variables, and its command.
"""

import json
import os
import signal
import sys

WORKER = "TOOLKIT_SCRIPT_WORKER"  # A worker's command, as JSON.
_VARIABLES = {"RANK": "RANK_ID", "WORLD_SIZE": "RANK_SIZE", "LOCAL_RANK": "DEVICE_ID"}


def main(directory: str, *words: str) -> None:
    if os.environ.get("MS_ROLE") == "MS_SCHED":
        # Slurm signals every process, and the workers need this one while they save.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
        os.chdir(directory)
        argv = ["env", *words]
    else:
        os.environ.update({ours: os.environ[theirs] for ours, theirs in _VARIABLES.items()})
        argv = json.loads(os.environ[WORKER])
    os.execvp(argv[0], argv)


if __name__ == "__main__":
    main(*sys.argv[1:])
