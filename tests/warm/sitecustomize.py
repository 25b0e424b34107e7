"""Hands a probe that would import transformers to `server.py`, which has imported it already.

Python runs this at start-up, since the tests put its folder on PYTHONPATH. The probe still gets a
process of its own, with the same files, folder and environment. Workers are never handed over.
"""

import os
import sys

HANDED_OVER = ("toolkit_sft.", "toolkit.saved.", "toolkit.data.", "toolkit_gemma2.engines.torch.")
READ_AT_IMPORT = ("HF_", "TRANSFORMERS_", "TORCH", "CUDA_", "OMP_", "XDG_", "LD_")


def conditions():
    """A probe goes to the server only if these are the same for both."""
    namespaces = [os.stat(f"/proc/self/ns/{kind}").st_ino for kind in ("mnt", "net")]  # noqa: PTH116
    variables = {name: text for name, text in os.environ.items() if name.startswith(READ_AT_IMPORT)}
    return [sys.prefix, namespaces, variables]


def hand_over(address):
    import io
    import json
    import socket

    sys.stdin = io.StringIO(question := sys.stdin.read())
    if not json.loads(question)[0].startswith(HANDED_OVER):
        return
    with socket.socket(socket.AF_UNIX) as server, server.makefile("rwb") as stream:
        server.connect(address)
        socket.send_fds(server, [b"."], [1, 2])
        asked = [conditions(), os.getcwd(), dict(os.environ), sys.path, question]  # noqa: PTH109
        stream.write(json.dumps(asked).encode() + b"\n")
        stream.flush()
        if (reply := stream.readline()) != b"not here\n":
            os._exit(0 if reply else 1)


if sys.orig_argv[-1].endswith("_answer()") and "WARM_PROBES" in os.environ:
    hand_over(os.environ["WARM_PROBES"])
