"""The service over a real supervisor and real engines, with no host."""

import contextlib
import json
import shutil
import signal

import pytest

import harness
import models
from answers import assert_right
from safeserve.wire.message import CSV
from served import Served


@pytest.fixture(scope="module")
def served(tiny):
    with contextlib.closing(Served(tiny, max_open_requests=3)) as served:
        yield served


def test_a_word_is_answered_before_the_work_and_the_megabytes_that_came_first(served, tiny):
    served.signal_engine(signal.SIGSTOP)
    try:
        served.open("busy", {"inputs": models.texts(1200)})  # about 20 steps
        served.open("large", {"inputs": ["my card " * 60] * 12_000})
        served.open("word", {"inputs": "refund"})
    finally:
        served.signal_engine(signal.SIGCONT)
    [(name, reply)] = served.service.collect(None).items()
    assert name == "word"
    assert_right(tiny, "refund", json.loads(reply.body)[0], 1e-4)
    served.service.keep_only([])
    assert served.supervisor.status()["open_requests"] == 0


def test_what_does_not_fit_is_refused_and_counted_and_the_status_still_comes(served):
    served.outcomes()
    served.signal_engine(signal.SIGSTOP)
    try:
        replies = [served.open(str(number), {"inputs": "a"}) for number in range(5)]
        assert replies[:3] == [None] * 3
        assert {(each.status, each.headers["Retry-After"]) for each in replies[3:]} == {(503, "1")}
        assert json.loads(served.ask({"safeserve": "status"}).body)["open_requests"] == 3
        assert served.ask({"inputs": "a" * 7_000_000}).status == 413
        served.service.keep_only(["0"])
    finally:
        served.signal_engine(signal.SIGCONT)
    assert served.service.collect(None)["0"].status == 200
    assert served.outcomes() == {"overloaded": 2, "abandoned": 2, "too_large": 1, "ok": 1}


def test_a_skipped_line_and_a_cut_text_are_both_in_the_warning(served):
    reply = served.ask(f"id,text\n1,a\n\n3,{'card ' * 100}", CSV)
    assert len(json.loads(reply.body)) == 2
    assert "line 3" in reply.warning
    assert "1 of the 2 texts were cut" in reply.warning


def test_a_frozen_engine_is_replaced_though_every_request_times_out_first(tiny):
    with contextlib.closing(Served(tiny, request_timeout=2, hang_timeout=5)) as served:
        served.signal_engine(signal.SIGSTOP)
        assert served.ask({"inputs": "a"}).status == 504
        harness.wait_for(lambda: served.ask({"inputs": "a"}).status == 200, 40, "an answer")
        assert served.supervisor.status()["restarts"] == 1


def test_a_backlog_refuses_more_large_work_but_no_small_work_and_leaves_no_trace(tiny):
    large = {"inputs": ["my card " * 30] * 20_000}
    with contextlib.closing(Served(tiny, request_timeout=120, max_open_bytes=10**9, batch_tokens=64)) as served:
        served.open("first", large)
        harness.wait_for(lambda: served.supervisor.speed, 120, "the backlog")
        refused = next(filter(None, (served.open(str(number), large) for number in range(100))))
        assert "would hold this one up" in json.loads(refused.body)["error"]
        assert served.ask({"inputs": "a"}).status == 200
        served.service.keep_only([])
        harness.wait_for(lambda: not served.supervisor.speed, 60, "the engine to idle")
        assert [served.open(str(number), large) for number in range(3)] == [None] * 3


def test_files_that_change_under_an_engine_never_change_its_answers(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    weights, other = folder / "model.safetensors", models.save_classifier(tmp_path / "other", initializer_range=0.5)
    with contextlib.closing(Served(folder)) as served:
        before = served.ask({"inputs": "my card"})
        (folder / "notes.json").write_text("{}")
        weights.touch()
        served.signal_engine(signal.SIGKILL)
        assert served.ask({"inputs": "my card"}) == before

        with weights.open("r+b") as file:
            file.write((other / weights.name).read_bytes())
        assert served.ask({"inputs": "my card"}) == before
        served.signal_engine(signal.SIGKILL)
        refused = served.ask({"inputs": "my card"})
    assert refused.status == 503
    assert "model.safetensors has changed or gone since the model was proven" in json.loads(refused.body)["error"]
