"""The built-in server as tests call it, and a small model for each of its routes."""

import contextlib
import http.client
import json
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

import harness
import models
from harness import free_port

KEY = "s3cret-Key"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)

    @property
    def message(self):
        return self.json()["message"]


def call(server, path, body=None, method=None, headers=AUTHORIZED):
    """A GET, or with a body a POST."""
    content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=300)) as connection:
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, content, {"Content-Type": "application/json", **headers})
        reply = connection.getresponse()
        return Answer(reply.status, reply.headers, reply.read())


@contextlib.contextmanager
def serve(home, *arguments, env=None):
    """Yields once the port is open. A clean exit has no traceback in its log."""
    port = free_port()
    command = [harness.BIN / "safeserve", "serve", *arguments, "--port", port]
    with harness.Server(command, port, home, {"TMPDIR": str(home), **(env or {})}) as server:
        harness.wait_for(lambda: "serving on" in server.log or server.process.poll() is not None, 400, "the port")
        assert server.process.poll() is None, server.log
        yield server
    assert "Traceback" not in server.log


def status(server, name):
    """Without loading the model. It is empty if there is none of that name."""
    return call(server, f"/v1/models/{name}").json().get("status", {})


def wait(server, name, seconds=180, **wanted):
    harness.wait_for(lambda: status(server, name).items() >= wanted.items(), seconds, f"{name} to have {wanted}")
    return status(server, name)


def metric(server, name, **labels):
    families = text_string_to_metric_families(call(server, "/metrics").body.decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if sample.labels.items() >= labels.items())


def save_one_of_each(home):
    """Their folders, by name."""
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling
    from sentence_transformers.sparse_encoder.modules import SpladePooling

    from sentence_models import save, transformer

    prompts = {"query": "query: "}
    save(home / "embedder", [transformer(home / "embedder"), Pooling(32, "mean"), Normalize()], prompts=prompts)
    body = transformer(home / "sparse", head="MaskedLM", transformer_task="fill-mask")
    save(home / "sparse", [body, SpladePooling()], "SparseEncoder", max_active_dims=20)
    models.save_classifier(home / "classifier")
    models.save_classifier(home / "reranker", id2label={0: "LABEL_0"})
    models.save_generator(home / "generator", "llama")
    (home / "generator/chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}\n{% endfor %}")
    return {name: home / name for name in ("classifier", "embedder", "sparse", "reranker", "generator")}
