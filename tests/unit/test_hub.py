"""What is asked of the Hub, and what its failures are called. The real client calls a local mirror."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from safeserve.archives import source
from safeserve.checkpoint import hub
from safeserve.core.errors import FatalError

OLD, NEW = "a" * 40, "b" * 40


class Mirror(BaseHTTPRequestHandler):
    """Has one model, and no route that lists a tree. A file holds its own name and commit."""

    def do_GET(self):
        mirror, path = self.server, self.path.partition("?")[0]
        if mirror.refusal:
            return self.reply(mirror.refusal[0], b"", {"X-Error-Code": mirror.refusal[1]})
        if "/tree/" in path:
            return self.reply(404, b"", {})
        if path.startswith("/api/"):
            revision = path.partition("/revision/")[2] or "main"
            siblings = [{"rfilename": name} for name in mirror.files]
            info = {"id": "owner/name", "sha": mirror.branches.get(revision, revision), "siblings": siblings}
            mirror.branches |= mirror.moves
            return self.reply(200, json.dumps(info).encode(), {})
        revision, _, name = path.partition("/resolve/")[2].partition("/")
        if name in mirror.lost:
            return self.reply(404, b"", {})
        commit = mirror.branches.get(revision, revision)
        body = mirror.bodies.get(name, f"{name} {commit}").encode()
        return self.reply(200, body, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.files = ["model.safetensors", "config.json", "1_Pooling/config.json", "onnx/config.json", "model.py"]
        server.branches, server.moves, server.lost, server.refusal = {"main": OLD, "v2": NEW}, {}, [], None
        server.bodies = {}
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(endpoint=url).model_info)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def files(folder):
    return {str(each.relative_to(folder)): each.read_text().split()[1] for each in folder.rglob("*") if each.is_file()}


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [((403, "GatedRepo"), "gated"), ((404, "RepoNotFound"), "HF_TOKEN"), ((404, "RevisionNotFound"), "revision")],
)
def test_a_failure_keeps_its_cause(mirror, refusal, cause):
    mirror.refusal = refusal
    with pytest.raises(FatalError, match=cause):
        hub.download("owner/name")


@pytest.mark.parametrize(("model", "name", "commit"), [("owner/name@v2", "name", NEW), ("bare", "bare", OLD)])
def test_a_mirror_without_tree_listings_gives_the_named_revision(mirror, monkeypatch, model, name, commit):
    opened = []
    monkeypatch.setenv("HF_MODEL_ID", "bare")
    monkeypatch.setattr(source, "inspect", opened.append)
    with source.open_model(model) as found:
        assert found.name == name
    assert files(opened[0]) == dict.fromkeys(["model.safetensors", "config.json", "1_Pooling/config.json"], commit)


def test_every_file_is_of_one_commit_though_the_branch_moves(mirror):
    mirror.moves = {"main": NEW}
    assert set(files(hub.download("owner/name")).values()) == {OLD}


@pytest.mark.parametrize(
    ("offered", "left"),
    [
        (["pytorch_model.bin"], []),
        (["pytorch_model.bin", "model_head.safetensors"], []),
        (["adapter_model.safetensors", "adapter_model.bin"], ["adapter_model.bin"]),
        (["model.safetensors", "pytorch_model.bin"], ["pytorch_model.bin"]),
        (["model.safetensors", "2_Dense/config.json", "2_Dense/pytorch_model.bin"], []),
    ],
)
def test_pickled_weights_are_fetched_only_where_there_are_no_others(mirror, offered, left):
    mirror.files = ["config.json", *offered]
    assert set(files(hub.download("owner/name"))) == set(mirror.files) - set(left)


@pytest.mark.parametrize("revision", [None, "v2", OLD])
def test_a_model_that_was_fetched_starts_while_the_hub_is_down(mirror, revision):
    mirror.moves = {"main": NEW, "v2": OLD}
    folder = hub.download("owner/name", revision=revision)
    mirror.refusal = (500, "")
    assert hub.download("owner/name", revision=revision) == folder


@pytest.mark.parametrize("revision", [None, OLD])
@pytest.mark.parametrize("lost", ["1_Pooling/config.json", "model.safetensors"])
def test_a_download_that_was_cut_short_is_refused_and_then_finished(mirror, tmp_path, lost, revision):
    mirror.lost = [lost]
    with pytest.raises(FatalError, match="the Hub did not give it"):
        hub.download("owner/name", revision=revision)
    assert list(tmp_path.rglob("model.safetensors")) == []
    mirror.lost = []
    assert lost in files(hub.download("owner/name", revision=revision))


def test_an_index_does_not_pass_for_the_shards_that_it_lists(mirror):
    shard = "pytorch_model-00001-of-00001.bin"
    mirror.files = ["config.json", "pytorch_model.bin.index.json", shard]
    mirror.bodies = {"pytorch_model.bin.index.json": json.dumps({"weight_map": {"weight": shard}})}
    assert (hub.download("owner/name") / shard).exists()


def test_a_repository_without_a_model_says_so(mirror):
    mirror.files = ["README.md"]
    with pytest.raises(FatalError, match=r"no config\.json"):
        hub.download("owner/name")
