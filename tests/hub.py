"""A stand-in for the Hugging Face hub on loopback, with as much of its API as we call."""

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
        self.datasets, self.requests, self.served = {}, [], 0
        self.models = {}  # By name, the files of each commit. The last one is main.
        self.failures = {}  # The statuses with which to answer paths that end so, once each.

    def add(self, name, files, configs=None):
        card = {"configs": configs} if configs else {}
        readme = f"---\n{yaml.safe_dump(card)}---\n".encode()
        self.datasets[name] = ({"README.md": readme, **files}, card)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        self.server.requests.append((path, self.headers.get("Authorization")))
        commit, body = self.dataset(path) if "/datasets/" in path else self.model(path)
        status, etag = 404 if body is None else 200, hashlib.sha1(body or b"").hexdigest()
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            status, body = 206, body[int(span[1]) : int(span[2]) + 1]
        for end, statuses in self.server.failures.items():
            if path.endswith(end) and statuses:
                status, body = statuses.pop(), b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("ETag", f'"{etag}"')
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET":
            self.server.served += len(body or b"")
            self.wfile.write(body or b"")

    def dataset(self, path):
        match = re.match(r"(/api)?/datasets/([^/]+/[^/]+)(?:/resolve/[^/]+/(.+))?", path)
        files, card = self.server.datasets.get(match and match[2], ({}, None))
        if files and "/tree/" in path:
            return COMMIT, _tree(files)
        if files and match[1]:
            return COMMIT, _info(match[2], COMMIT, files, card)
        return COMMIT, files.get(match and match[3])

    def model(self, path):
        match = re.match(r"(/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", path)
        if not (commits := self.server.models.get(match and match[2])):
            return COMMIT, None
        commit = match[4] if match[4] in commits else [*commits][-1]
        files = commits[commit]
        if match[3] == "tree":
            return commit, _tree({} if match[5] else files)
        return commit, _info(match[2], commit, files) if match[1] else files.get(match[5])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def _tree(files):
    entries = [
        {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for name, data in files.items()
    ]
    return json.dumps(entries).encode()


def _info(name, commit, files, card=None):
    siblings = [{"rfilename": path, "size": len(data)} for path, data in files.items()]
    return json.dumps({"id": name, "sha": commit, "siblings": siblings, "cardData": card}).encode()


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
