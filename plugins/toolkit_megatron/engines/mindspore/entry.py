"""The program that msrun starts: once as its scheduler, and once for each worker.

The arguments are the worker's command line, without the leading `python`.
"""

import os
import signal
import sys

# What the toolkit's worker reads, and msrun's names for the same.
_VARIABLES = {"RANK": "RANK_ID", "WORLD_SIZE": "RANK_SIZE", "LOCAL_RANK": "DEVICE_ID"}


def schedule() -> None:
    """Runs MindSpore's rendezvous scheduler, which exits after all the workers do."""
    # A job scheduler signals every process, and the workers need this one while they save.
    # Block signals before importing mindspore, so that its threads inherit the mask.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    import mindspore as ms
    from mindspore import communication

    ms.set_device("CPU")
    communication.init()


def become_worker(arguments: list[str]) -> None:
    identity = {ours: os.environ[theirs] for ours, theirs in _VARIABLES.items()}
    os.execve(sys.executable, [sys.executable, *arguments], {**os.environ, **identity})


if __name__ == "__main__":
    if os.environ.get("MS_ROLE") == "MS_SCHED":
        schedule()
    else:
        become_worker(sys.argv[1:])
