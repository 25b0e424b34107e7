"""A stand-in for the Hugging Face hub on loopback, with as much of its API as we call."""

import base64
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
        self.tokens = {}  # The role of each token of the user "me", who is also in "team".
        self.private = {}  # By name, whether a model is private. Others are public.
        self.blobs = {}  # Uploaded large files, by their SHA-256.

    def add(self, name, files, configs=None):
        card = {"configs": configs} if configs else {}
        readme = f"---\n{yaml.safe_dump(card)}---\n".encode()
        self.datasets[name] = ({"README.md": readme, **files}, card)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        self.server.requests.append((path, self.headers.get("Authorization")))
        if path == "/api/whoami-v2" or path.endswith("/auth-check/write"):
            return self.do_POST()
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
        if status in (401, 404) and re.fullmatch("/api/models/[^/]+/[^/]+", path):
            self.send_header("X-Error-Code", "RepoNotFound")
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
        if match[1]:
            return commit, _info(match[2], commit, files, private=self.server.private.get(match[2]))
        return commit, files.get(match[5])

    def do_POST(self):
        path = unquote(urlparse(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if failing := [s for end, s in self.server.failures.items() if path.endswith(end) and s]:
            status, answer = failing[0].pop(), {"error": f"It failed for {token}"}
        elif path.startswith("/blobs/"):
            self.server.blobs[hashlib.sha256(body).hexdigest()] = body
            status, answer = 200, {}
        elif token not in self.server.tokens:
            status, answer = 401, {"error": f"{token} is not a token"}
        else:
            status, answer = self.change(path, body, self.server.tokens[token])
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text := json.dumps(answer).encode())))
        self.end_headers()
        self.wfile.write(text)

    def change(self, path, body, role):
        """The status and the answer of a request that needs a token."""
        hub, root = self.server, f"http://127.0.0.1:{self.server.server_port}"
        if path == "/api/whoami-v2":
            token = {"accessToken": {"role": role}}
            return 200, {"name": "me", "orgs": [{"name": "team"}], "auth": token}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            url = {"url": f"{root}/{(name := '{organization}/{name}'.format(**asked))}"}
            if name in hub.models:
                return 409, url
            hub.models[name] = {COMMIT: {}}
            hub.private[name] = asked.get("private") or asked.get("visibility") == "private"
            return 200, url
        if path.endswith("/objects/batch"):
            objects = [
                {**blob, "actions": {"upload": {"href": f"{root}/blobs/{blob['oid']}"}}}
                for blob in json.loads(body)["objects"]
            ]
            return 200, {"objects": objects}
        name, action = re.match(r"/api/models/([^/]+/[^/]+)/([^/]+)", path).groups()
        if not name.startswith(("me/", "team/")):
            return 403, {"error": "It is somebody else's"}
        if action == "preupload":
            files = [
                {
                    **file,
                    "shouldIgnore": False,
                    "uploadMode": "lfs" if file["size"] > 9999 else "regular",
                }
                for file in json.loads(body)["files"]
            ]
            return 200, {"files": files}
        if action == "commit":
            files = dict([*hub.models[name].values()][-1])
            for value in (json.loads(line)["value"] for line in body.splitlines()[1:]):
                is_large = "oid" in value
                files[value["path"]] = (
                    hub.blobs[value["oid"]] if is_large else base64.b64decode(value["content"])
                )
            hub.models[name][commit := hashlib.sha1(body).hexdigest()] = files
            return 200, {"commitUrl": f"{root}/{name}/commit/{commit}", "commitOid": commit}
        return 200, {}

    do_HEAD, do_PUT = do_GET, do_POST

    def log_message(self, *_):
        pass


def _tree(files):
    entries = [
        {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for name, data in files.items()
    ]
    return json.dumps(entries).encode()


def _info(name, commit, files, card=None, private=False):
    siblings = [{"rfilename": path, "size": len(data)} for path, data in files.items()]
    info = {
        "id": name,
        "sha": commit,
        "siblings": siblings,
        "cardData": card,
        "private": bool(private),
    }
    return json.dumps(info).encode()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub of the commands that this test runs."""
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")  # The stand-in takes large files by LFS.
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server
        server.shutdown()
