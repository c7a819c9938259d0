"""On real TorchServe, with the fake GPU: the CUDA ladder, and each way in which an engine is lost."""

import contextlib

import pytest

import drill
import harness
import models
from answers import assert_right
from paths import FAULTS

TEXTS = models.texts(60)


def on_fake_gpu(model, home, *flags):
    env = {"PYTHONPATH": str(FAULTS), "FAULTS_DIR": str(home), "CC": "/nonexistent"}
    flags = ["--precision=float32", "--batch-tokens=128", "--hang-timeout=4", *flags]
    return harness.safeserve(model, home, *flags, env=env)


@contextlib.contextmanager
def settled(model, home, *flags):
    with on_fake_gpu(model, home, *flags) as server:
        server.wait(settled=True)
        yield drill.Target(server, False, home, models.tokenizer().convert_tokens_to_ids(drill.POISON))


@pytest.fixture(scope="module")
def on_graphs(tiny, tmp_path_factory):
    """Its tests leave it serving from CUDA graphs."""
    with settled(tiny, tmp_path_factory.mktemp("graphs")) as target:
        yield target


@pytest.fixture(scope="module")
def eager(tiny, tmp_path_factory):
    with settled(tiny, tmp_path_factory.mktemp("eager"), "--compile=off") as target:
        yield target


@pytest.fixture
def target(tiny, tmp_path):
    """For a test that does lasting damage."""
    with settled(tiny, tmp_path) as target:
        yield target


def survives(target, model, fault):
    """Returns how many engines the fault cost."""

    def right(call):
        assert_right(model, call.text, call.response.json()[0])
        return True

    before = target.server.status()["restarts"]
    damage = drill.inflict(target, fault, 8, TEXTS, right)
    assert (damage.lost, damage.stuck) == (0, False)
    return target.server.status()["restarts"] - before


def test_without_triton_the_ladder_lands_on_the_native_graphs(on_graphs):
    status = on_graphs.server.status()
    assert (status["device"], status["mode"], status["stack"]["sm"]) == ("cuda", "native", 75)
    outcomes = {each["mode"]: each["outcome"] for each in status["attempts"]}
    assert outcomes == {"reduce-overhead": "skipped", "default": "skipped", "native": "passed"}


def test_a_request_of_many_passes_survives_the_reuse_of_the_output_buffer(on_graphs, tiny):
    for text, answer in zip(TEXTS, on_graphs.server.post({"inputs": TEXTS}).json(), strict=True):
        assert_right(tiny, text, answer)


def test_out_of_memory_costs_no_engine(on_graphs, tiny):
    assert survives(on_graphs, tiny, drill.out_of_memory) == 0


def test_a_kill_during_the_switch_loses_nothing_and_the_mode_comes_back(on_graphs, tiny):
    assert survives(on_graphs, tiny, drill.kill_during_the_switch) == 2
    assert on_graphs.server.wait(settled=True)["mode"] == "native"


def test_a_mode_that_spoils_the_device_is_dropped(target, tiny):
    assert survives(target, tiny, drill.sticky_error) == 1
    status = target.server.wait(settled=True)
    [native] = [each for each in status["attempts"] if each["mode"] == "native"]
    assert (status["mode"], native["outcome"]) == ("cuda-graphs", "dropped")
    assert "CUBLAS_STATUS_EXECUTION_FAILED" in native["cause"]


def test_the_same_message_costs_an_engine_only_when_the_device_stays_broken(eager, tiny):
    assert survives(eager, tiny, lambda target: target.once("glitch")) == 0
    assert survives(eager, tiny, drill.sticky_error) == 1


@pytest.mark.parametrize(("fault", "engines"), [(drill.kill, 1), (drill.kill_twice, 2), (drill.freeze, 1)])
def test_a_lost_engine_loses_no_request(eager, tiny, fault, engines):
    assert survives(eager, tiny, fault) == engines


def test_the_fork_server_is_replaced_too(eager, tiny):
    def kill_both(target):
        engine = target.engine()
        target.process("safeserve-fork").kill()
        engine.kill()

    assert survives(eager, tiny, kill_both) == 1


def test_only_the_request_that_crashes_engines_fails(eager, tiny):
    assert survives(eager, tiny, drill.poison_request) == 4


@pytest.mark.slow
def test_when_no_engine_can_start_any_more_the_server_exits_with_the_cause(target):
    family = target.server.family()
    (target.faults / "unusable").touch()
    drill.kill(target)
    reply = target.server.post({"inputs": "my card"})
    assert (reply.status, reply.json()["type"]) == (503, "unavailable")
    assert target.server.process.wait(60) == 1
    assert "The GPU cannot be used" in target.server.log.splitlines()[-1]
    harness.wait_for(lambda: not harness.alive(family), 10, "every process to end")


def test_without_room_for_two_engines_the_first_answer_comes_from_the_best_mode(tiny, tmp_path):
    (tmp_path / "small").touch()
    with on_fake_gpu(tiny, tmp_path) as server:
        status = server.wait()
        assert (status["mode"], status["settled"]) == ("native", True)
