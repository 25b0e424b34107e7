"""Imports torch, transformers and peft once, and forks for each probe of `sitecustomize.py`."""

import gc
import json
import os
import socket
import socketserver
import sys
import threading
from importlib import import_module
from io import StringIO

from sitecustomize import conditions

from toolkit.support import probe

CONDITIONS = conditions()


class Probe(socketserver.StreamRequestHandler):
    def handle(self):
        _, outputs, _, _ = socket.recv_fds(self.request, 1, 2)
        theirs, folder, env, sys.path, question = json.loads(self.rfile.readline())
        if theirs != CONDITIONS:
            return self.wfile.write(b"not here\n")
        for number, descriptor in enumerate(outputs, 1):
            os.dup2(descriptor, number)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(env)
        sys.stdin = StringIO(question)
        threading.Thread(target=self.end_with_the_caller, daemon=True).start()
        probe._answer()
        sys.stderr.flush()
        return self.wfile.write(b"done\n")

    def end_with_the_caller(self):
        self.request.recv(1)
        os._exit(1)


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    def verify_request(self, *_):
        """The first probe pays for the imports, so that a run with none does not."""
        for name in ("toolkit_sft.engine.probe", "toolkit.training.torch"):
            import_module(name)
        gc.freeze()
        return True


if __name__ == "__main__":
    gc.set_threshold(probe.IMPORT_THRESHOLD)
    with Server(sys.argv[1], Probe) as server:
        print(flush=True)
        threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
        server.serve_forever()
