"""A real S3 server on loopback, and a link to it that can stall."""

import os
import shutil
import socket
import subprocess
import threading
import uuid
from contextlib import suppress

import pytest

from tests.support import wait_until

KEY, SECRET = "dummy-access-key", "dummy/secret+key"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(autouse=True)
def _no_cloud(monkeypatch):
    """Whatever a test does, the client has nothing to look up, and reaches only this machine."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    variables = {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def minio_port(tmp_path_factory):
    if not (program := shutil.which("minio")):
        pytest.skip("needs minio, which .ci/run installs")
    home, port = tmp_path_factory.mktemp("minio"), free_port()
    env = {"HOME": str(home), "PATH": os.defpath}
    env |= {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    env |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
    argv = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", home / "data"]

    def is_ready():
        assert server.poll() is None, (home / "log").read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as link:
            link.sendall(b"GET /minio/health/cluster HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
            return b" 200 " in link.recv(64)

    with (
        (home / "log").open("w") as log,
        subprocess.Popen(argv, env=env, stdout=log, stderr=log) as server,
    ):
        try:
            wait_until(is_ready, 60)
            yield port
        finally:
            server.kill()


@pytest.fixture
def bucket(_no_cloud, minio_port, monkeypatch):
    """The URL of a new bucket."""
    from pyarrow.fs import S3FileSystem

    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint := f"http://127.0.0.1:{minio_port}")
    client = S3FileSystem(
        access_key=KEY,
        secret_key=SECRET,
        region="us-east-1",
        endpoint_override=endpoint,
        allow_bucket_creation=True,
    )
    client.create_dir(name := uuid.uuid4().hex)
    return f"s3://{name}"


class Link:
    """Passes requests on, but stalls in the body of an upload that matches `stall_at`."""

    def __init__(self, port):
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.stall_at, self.stalled = None, threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = (
                    self._listener.accept()[0],
                    socket.create_connection(("127.0.0.1", self._port)),
                )
                self._sockets += ends
                for pair in (ends, ends[::-1]):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass, args=pair, daemon=True).start()

    def _pass(self, source, target):
        passed = None
        with suppress(OSError):
            while block := source.recv(2**12):
                if block.startswith(b"PUT "):
                    passed = 0 if self.stall_at and self.stall_at.search(block) else None
                if passed is not None and (passed := passed + len(block)) > 2**13:
                    return self.stalled.set()
                target.sendall(block)
            target.shutdown(socket.SHUT_WR)

    def cut(self):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()


@pytest.fixture
def link(minio_port):
    yield (made := Link(minio_port))
    made.cut()
