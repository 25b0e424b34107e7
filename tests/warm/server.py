"""Imports once, and forks for each caller in `sitecustomize.py`.

One server has torch, transformers and peft. Another has only what a driver imports.
"""

import atexit
import gc
import json
import os
import runpy
import socket
import socketserver
import sys
import threading
from importlib import import_module
from io import StringIO

import numpy as np
from sitecustomize import conditions

from toolkit.plugins.registry import Registry
from toolkit.support import probe

CONDITIONS = conditions()
DRIVER_S = (
    *(f"toolkit.cli.{name}" for name in ("app", "recipe", "runs")),
    *(f"toolkit_{name}.plugin" for name in ("bit", "megatron", "mirror", "script", "sft")),
    *(f"toolkit_{name}.planning.checks" for name in ("bit", "megatron", "sft")),
    *("toolkit.launch.driver", "toolkit.report.page"),
)
WORKER_S = (
    "toolkit_sft.engine.probe",
    "toolkit_sft.engine.task",
    "toolkit.training.torch",
    "torch.distributed.launcher",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
)


class Caller(socketserver.StreamRequestHandler):
    def handle(self):
        _, outputs, _, _ = socket.recv_fds(self.request, 1, 2)
        theirs, folder, env, sys.path, command, question = json.loads(self.rfile.readline())
        if theirs != CONDITIONS:
            return self.wfile.write(b"not here\n")
        for number, descriptor in enumerate(outputs, 1):
            os.dup2(descriptor, number)
        if command[1] == "toolkit":  # It reconfigures the streams, which must know their files.
            sys.stdout, sys.stderr = (os.fdopen(number, "w", 1) for number in (1, 2))
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(env)
        sys.stdin, sys.argv = StringIO(question), command[1:]
        # Forks must not agree by accident, where fresh processes would differ.
        np.random.seed()
        if torch := sys.modules.get("torch"):
            torch.seed()
        threading.Thread(target=self.end_with_the_caller, daemon=True).start()
        code = 0
        try:
            if question:
                probe._answer()
            else:
                runpy.run_module(command[1], run_name="__main__", alter_sys=True)
        except SystemExit as ending:
            code = ending.code or 0
        if command[1] == "toolkit":
            atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        return self.wfile.write(b"%d\n" % code)

    def end_with_the_caller(self):
        self.request.recv(1)
        os._exit(1)


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    def verify_request(self, *_):
        """The first caller pays for the imports, so that a run with none does not."""
        if not gc.get_freeze_count():
            for name in DRIVER_S if self.server_address.endswith("-drivers") else WORKER_S:
                import_module(name)
            Registry.discover()
            gc.freeze()
        return True


if __name__ == "__main__":
    gc.set_threshold(probe.IMPORT_THRESHOLD)
    with Server(sys.argv[1], Caller) as server:
        print(flush=True)
        threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
        server.serve_forever()
