"""A stand-in for the Hugging Face hub on loopback, with as much of its API as datasets need."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest
import yaml

COMMIT = "1" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.datasets, self.requests = {}, []

    def add(self, name, files, configs=None):
        card = {"configs": configs} if configs else {}
        readme = f"---\n{yaml.safe_dump(card)}---\n".encode()
        self.datasets[name] = ({"README.md": readme, **files}, card)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        self.server.requests.append((path, self.headers.get("Authorization")))
        match = re.match(r"(/api)?/datasets/([^/]+/[^/]+)(?:/resolve/[^/]+/(.+))?", path)
        files, card = self.server.datasets.get(match and match[2], ({}, None))
        body = files.get(match and match[3])
        if files and match[1]:
            siblings = [{"rfilename": name} for name in files]
            info = {"id": match[2], "sha": COMMIT, "siblings": siblings, "cardData": card}
            body = json.dumps(info).encode()
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("ETag", f'"{hashlib.sha1(body or b"").hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub of the commands that this test runs."""
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server
        server.shutdown()
