"""A small Hub on loopback, with one model, for the real client."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

OLD, NEW = "a" * 40, "b" * 40


class Mirror(BaseHTTPRequestHandler):
    """A file holds its own name and commit, unless it is given a body."""

    def do_GET(self):
        mirror, path = self.server, self.path.partition("?")[0]
        if mirror.stalls:
            return mirror.closing.wait(120)
        if mirror.refusal:
            return self.reply(mirror.refusal[0], b"", {"X-Error-Code": mirror.refusal[1]})
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(self.body(name, OLD)), "oid": OLD} for name in mirror.files
            ]
            return self.reply(200, json.dumps(tree).encode(), {}) if mirror.has_trees else self.reply(404, b"", {})
        if path.startswith("/api/"):
            revision = path.partition("/revision/")[2] or "main"
            siblings = [{"rfilename": name} for name in mirror.files]
            info = {"id": "owner/name", "sha": mirror.branches.get(revision, revision), "siblings": siblings}
            mirror.branches |= mirror.moves
            return self.reply(200, json.dumps(info).encode(), {})
        revision, _, name = path.partition("/resolve/")[2].partition("/")
        if name in mirror.lost:
            return self.reply(404, b"", {})
        body = self.body(name, commit := mirror.branches.get(revision, revision))
        return self.reply(200, body, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()})

    do_HEAD = do_GET

    def body(self, name, commit):
        return self.server.bodies.get(name, f"{name} {commit}".encode())

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Mirror)
        self.url, self.closing = f"http://127.0.0.1:{self.server_port}", threading.Event()
        self.files = ["model.safetensors", "config.json", "1_Pooling/config.json", "onnx/config.json", "model.py"]
        self.branches, self.moves, self.bodies, self.lost = {"main": OLD, "v2": NEW}, {}, {}, []
        self.refusal, self.stalls, self.has_trees = None, False, False

    def publish(self, folder):
        self.bodies = {str(each.relative_to(folder)): each.read_bytes() for each in folder.rglob("*") if each.is_file()}
        self.files = list(self.bodies)


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    """For this process and its children, with a cache of its own."""
    with Hub() as server:
        monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(endpoint=server.url).model_info)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()
