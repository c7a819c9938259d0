"""The host adapter and the service, between TorchServe's own context and a supervisor that the test plays."""

import json

import pytest
from ts.context import Context, RequestProcessor

from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import LabelScores, Result
from safeserve.core.settings import Settings
from safeserve.hosts.jvm.batches import BatchHandler
from safeserve.ipc.messages import ModelInfo
from safeserve.service.hooks import Hooks
from safeserve.service.metrics import Metrics
from safeserve.service.service import Service


class Played:
    """Labels each text with itself. It fails the text "bad", and holds back those in `slow`."""

    model_version, files_version, speed, pace = "7", None, None, None

    def __init__(self):
        self.texts, self.slow, self.cancelled = [], set(), []

    def wait_until_ready(self):
        return ModelInfo("text-classification", "float32", "packed", 64, ["a"])

    def submit(self, jobs, on_news):
        self.texts += [job.texts[0] for job in jobs]
        return list(range(len(self.texts) - len(jobs), len(self.texts)))

    def collect(self, wanted, seconds):
        ready = {number: self.texts[number] for number in wanted if self.texts[number] not in self.slow}
        failure = RequestError(Kind.MODEL_FAILED, "made the model fail.", index=0)
        return {
            number: failure if text == "bad" else Result([LabelScores([(text, 1.0)], False)], 1)
            for number, text in ready.items()
        }

    def cancel(self, number):
        self.cancelled.append(self.texts[number])


@pytest.fixture
def supervisor():
    return Played()


def host(supervisor, continuous):
    """Gives a function from a batch, by request id, to the status and the body of each reply."""
    handler = BatchHandler(Service(supervisor, Settings(), Metrics(), Hooks(None)), continuous)

    def call(**batch):
        context = Context("m", "", {}, len(batch), None, "0.12.0")
        context.request_ids = dict(enumerate(batch))
        context.request_processor = [RequestProcessor({"Content-Type": "application/json"}) for _ in batch]
        bodies = handler.handle([{"body": json.dumps({"inputs": each}).encode()} for each in batch.values()], context)
        assert all(context.get_response_headers(place)["X-Safeserve-Model"] == "7" for place in context.request_ids)
        return {
            name: (context.get_response_status(place)[0], json.loads(bodies[place]))
            for place, name in context.request_ids.items()
        }

    return call


def test_each_request_of_a_batch_gets_its_own_status_and_body(supervisor):
    replies = host(supervisor, continuous=False)(a="one", b=None, c=["bad"], d="two")
    assert [status for status, _ in replies.values()] == [200, 400, 500, 200]
    assert [replies[name][1][0]["label"] for name in "ad"] == ["one", "two"]
    assert replies["c"][1]["error"] == "inputs[0] made the model fail."


def test_a_request_that_the_host_sends_again_is_run_once_and_holds_up_no_other(supervisor):
    call, supervisor.slow = host(supervisor, continuous=True), {"long"}
    assert list(call(a="long", b="short")) == ["b"]
    assert list(call(c="next", a="long")) == ["c"]
    supervisor.slow = set()
    assert call(a="long") == {"a": (200, [{"label": "long", "score": 1.0}])}
    assert supervisor.texts == ["long", "short", "next"]


def test_a_request_that_the_host_has_dropped_is_cancelled(supervisor):
    call, supervisor.slow = host(supervisor, continuous=True), {"long"}
    assert call(a="long") == {}
    call(b="short")
    assert supervisor.cancelled == ["long"]
