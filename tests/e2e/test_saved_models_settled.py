"""Each kind of saved model in the mode that the ladder settles on, and the library layout on a real host."""

import contextlib
import dataclasses
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from sentence_transformers.sentence_transformer.modules import Pooling, Router

import generators
import harness
import hosts
import natives
from paths import FAULTS
from safeserve.checkpoint.folder import inspect
from safeserve.cli.main import main
from saved_models import CASES, TEXTS, close
from sentence_models import save, static, transformer
from served import Served


class Settled:
    def __init__(self, served, checkpoint):
        self._served = served
        info = served.supervisor.wait_until_ready()
        harness.wait_for(lambda: served.supervisor.status()["settled"], 900, "the ladder to settle")
        self.status = served.supervisor.status()
        self.status = dataclasses.asdict(info) | self.status
        families = generators.NATIVE if checkpoint.generates else natives.ENCODERS
        if info.obstacle:
            best = "eager"
        else:
            best = "native" if checkpoint.config["model_type"] in families and not checkpoint.sparse else "aot"
        assert self.status["mode"] == best, self.status["attempts"]

    def __call__(self, body, status=200):
        reply = self._served.ask(body)
        assert reply.status == status, reply
        return json.loads(reply.body)


# Each of these takes a compile of its own.
SLOW = ("splade", "setfit_on_a_t5_encoder", "t5_encoder")


@pytest.mark.parametrize(
    "check",
    [pytest.param(each, id=each.__name__, marks=[pytest.mark.slow] * (each.__name__ in SLOW)) for each in CASES],
)
def test_in_the_settled_mode(check, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(FAULTS))
    monkeypatch.setenv("ANY_SPEED", "1")
    with contextlib.ExitStack() as stack:

        def serve(folder, **settings):
            served = stack.enter_context(contextlib.closing(Served(folder, compile="auto", **settings)))
            return Settled(served, inspect(folder))

        check(tmp_path / "m", serve)


def test_an_archive_in_the_library_layout_loses_no_request_when_its_engine_is_killed(tmp_path):
    folder, archive = tmp_path / "m", tmp_path / "store/routed.mar"
    reference = save(folder, [Router.for_query_document([static()], [transformer(folder), Pooling(32)])])
    assert main(["package", str(folder), "-o", str(archive), "--no-compare"]) == 0
    with hosts.plain_torchserve(tmp_path, "--models", archive.name) as (server, _), ThreadPoolExecutor(1) as pool:

        def post(body):
            with contextlib.closing(harness.Client(server.port, timeout=120)) as client:
                return client.post(body, "/predictions/routed").json()

        status = post({"safeserve": "status"})
        assert (status["layout"], "Router" in status["layout_reason"]) == ("library", True)
        os.kill(status["engine_pid"], signal.SIGSTOP)
        reply = pool.submit(post, {"inputs": TEXTS})
        with pytest.raises(TimeoutError):
            reply.result(1)
        os.kill(status["engine_pid"], signal.SIGKILL)
        close(reply.result(), reference.encode(TEXTS))
        assert post({"safeserve": "status"})["restarts"] == 1
