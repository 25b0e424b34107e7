"""Hands a process that would import torch to `server.py`, which has imported it already.

Python runs this at start-up, since the tests put its folder on PYTHONPATH. A probe, a torch worker
or torchrun still gets a process of its own, with the same files, folder and environment. The
original only waits for it, and passes on no signal. So does a driver that has WARM_DRIVER set.
"""

import os
import sys

PROBES = ("toolkit_sft.", "toolkit.saved.", "toolkit.data.", "toolkit_megatron.engines.torch.")
WORKER, TORCHRUN = "toolkit.training.worker", "torch.distributed.run"
READ_AT_IMPORT = ("HF_", "TRANSFORMERS_", "TORCH", "CUDA_", "OMP_", "XDG_", "LD_")
SET_BY_TORCHRUN = ("TORCHELASTIC_", "TORCH_NCCL_")


def conditions():
    """A process goes to the server only if these are the same for both."""
    namespaces = [os.stat(f"/proc/self/ns/{kind}").st_ino for kind in ("mnt", "net")]  # noqa: PTH116
    variables = {
        name: text
        for name, text in os.environ.items()
        if name.startswith(READ_AT_IMPORT) and not name.startswith(SET_BY_TORCHRUN)
    }
    return [sys.prefix, namespaces, variables]


def hand_over(address, command):
    import io
    import json
    import socket

    question = ""
    if command[0] == "-c":
        sys.stdin = io.StringIO(question := sys.stdin.read())
        if not json.loads(question)[0].startswith(PROBES):
            return
    elif command[1] == WORKER:
        with open(command[2], "rb") as run_file:  # noqa: PTH123
            if json.load(run_file)["settings"].get("engine") != "torch":
                return
    with socket.socket(socket.AF_UNIX) as server, server.makefile("rwb") as stream:
        server.connect(address)
        socket.send_fds(server, [b"."], [1, 2])
        asked = [conditions(), os.getcwd(), dict(os.environ), sys.path, command, question]  # noqa: PTH109
        stream.write(json.dumps(asked).encode() + b"\n")
        stream.flush()
        if (reply := stream.readline()) != b"not here\n":
            os._exit(int(reply or 1))


if (_address := os.environ.get("WARM_SERVER")) and sys.orig_argv[1:2] == ["-P"]:
    _command = sys.orig_argv[2:]
    _trains = _command[:2] in (["-m", WORKER], ["-m", TORCHRUN]) and "WARM_WORKERS" in os.environ
    if _trains or _command[-1].endswith("_answer()"):
        hand_over(_address, _command)
    elif os.environ.pop("WARM_DRIVER", None) and _command[:2] == ["-m", "toolkit"]:
        if _command[2:3] == ["generate"]:  # It imports torch itself.
            hand_over(_address, _command)
        elif _command[2:3] != ["resume"]:  # Its exec would close the way back for the exit code.
            hand_over(f"{_address}-drivers", _command)
