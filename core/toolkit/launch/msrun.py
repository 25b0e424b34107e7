"""MindSpore's launcher."""

import shutil
import socket
from collections.abc import Mapping, Sequence

from toolkit.plugins.values import Launch
from toolkit.runs.folder import RunFolder
from toolkit.runs.run import Run
from toolkit.settings.common import Settings

_DEFAULT_PORT = 8118  # msrun's own.


def msrun(
    run: Run[Settings],
    command: Sequence[str],
    *,
    env: Mapping[str, str] | None = None,
    options: Sequence[str] = (),
) -> Launch:
    """For `build_launcher`: MindSpore's msrun, which starts `command` for each worker.

    It also starts it once as the scheduler, with `MS_ROLE=MS_SCHED`. msrun is looked for on the
    `PATH` of `env`, if that has one, and writes its logs to `logs/msrun-NODE/`.
    """
    settings, env = run.settings, {**(env or {})}
    port = settings.master_port or (_DEFAULT_PORT if settings.nnodes > 1 else _free_port())
    argv = [
        shutil.which("msrun", path=env.get("PATH")) or "msrun",
        *("--master_addr", settings.master_addr),
        *("--node_rank", str(settings.node_rank)),
        *("--worker_num", str(settings.world_size)),
        *("--local_worker_num", str(settings.nproc)),
        *("--master_port", str(port)),
        f"--log_dir={RunFolder(run.folder).logs / f'msrun-{settings.node_rank}'}",
        "--join=True",  # Else it exits with 0 at once, whatever becomes of the workers.
        *options,
        *command,
    ]
    if settings.master_addr in ("localhost", "127.0.0.1"):
        env.setdefault("MS_WORKER_IP", "127.0.0.1")
    return Launch(argv, env, rendezvous_port=port if settings.nnodes > 1 else None)


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
