"""The default launcher: torchrun, or for a lone worker its own command."""

import os
import shlex
import sys
from importlib.metadata import version

from toolkit.machine.detection import Machine
from toolkit.plugins.values import Launch
from toolkit.runs.run import Run
from toolkit.settings.common import RunOptions, Settings
from toolkit.settings.compiling import CompileSettings, compiles
from toolkit.support.findings import UserError

_DEFAULT_PORT = 29500
_SAVE_SECONDS = 1800
# torchrun's variables, for plugins and libraries that read them.
_ALONE = {
    **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "MASTER_PORT"), "0"),
    **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "1"),
    "MASTER_ADDR": "127.0.0.1",
}
_DETERMINISTIC = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "NCCL_ALGO": "Ring",
    "FLASH_ATTENTION_DETERMINISTIC": "1",
}


def torchrun(run: Run[Settings], machine: Machine) -> Launch:
    settings = run.settings
    if run.extra_args and settings.uses_loop:
        raise UserError(
            f"The torch engine has no trainer to pass these to: {shlex.join(run.extra_args)}",
            "Drop the `--`, or what follows it.",
            code="extra-args",
        )
    env = {
        name: os.environ.get(name, value) for name, value in _defaults(settings, machine).items()
    }
    if settings.world_size == 1:  # torchrun would only add its own import of torch.
        return Launch(run.worker_argv, env | _ALONE)
    port = None
    if settings.nnodes == 1:
        # Port 0 lets the kernel choose, so two runs cannot race for one port.
        rendezvous = [
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint=127.0.0.1:{settings.master_port or 0}",
            "--rdzv-conf=is_host=1",
            "--local-addr=127.0.0.1",
        ]
    else:
        port = settings.master_port or _DEFAULT_PORT
        rendezvous = [
            f"--node-rank={settings.node_rank}",
            f"--master-addr={settings.master_addr}",
            f"--master-port={port}",
        ]
    argv = [
        *_patient_torchrun(),
        f"--nnodes={settings.nnodes}",
        f"--nproc-per-node={settings.nproc}",
        *rendezvous,
        "--no-python",
        run.worker_argv[0],
        # torchrun reads these as templates, in which $local_rank is replaced and $$ is one $.
        *(word.replace("$", "$$") for word in run.worker_argv[1:]),
    ]
    return Launch(argv, env, rendezvous_port=port)


def _defaults(settings: Settings, machine: Machine) -> dict[str, str]:
    """Default environment variables for the workers. The user's own values win."""
    # torchrun's own default of one thread would leave a CPU run's other cores idle.
    env = {"OMP_NUM_THREADS": str(max(1, machine.cpu_count // settings.nproc))}
    if settings.device == "cpu":
        # Huge pages for large tensors: a new one is otherwise mostly page faults.
        env["THP_MEM_ALLOC_ENABLE"] = "1"
    if settings.device == "cuda" and RunOptions.of(settings).deterministic:
        env |= _DETERMINISTIC
    if compiles(settings) or (settings.device == "cuda" and isinstance(settings, CompileSettings)):
        from toolkit.data import default_cache

        # torch's own default is under /tmp, which a reboot empties.
        env["TORCHINDUCTOR_CACHE_DIR"] = str(default_cache() / "compiled")
    if settings.nnodes == 1:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        env |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return env


def _patient_torchrun() -> list[str]:
    """A scheduler's SIGTERM reaches torchrun too, which would kill the workers 30 s into a save."""
    command = [sys.executable, "-P", "-m", "torch.distributed.run"]
    if [*map(int, version("torch").split(".")[:2])] >= [2, 13]:
        return [*command, f"--shutdown-timeout={_SAVE_SECONDS}"]
    # Older torchrun lacks the flag, so make it ignore SIGTERM. The driver and workers handle it.
    ignoring = ["sh", "-c", 'trap "" TERM; exec "$@"', "sh"]
    return [*ignoring, *command, "--signals-to-handle=SIGINT,SIGHUP,SIGQUIT"]
