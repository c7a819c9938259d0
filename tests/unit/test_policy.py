"""The supervisor's policy, against engines that are only entries in a dict."""

import itertools
import signal

import pytest
from hypothesis import HealthCheck, given
from hypothesis import strategies as st

from properties import examples
from safeserve.core.errors import Failure, Kind, RequestError
from safeserve.core.jobs import GeneratedToken, Job, Result
from safeserve.core.modes import Need
from safeserve.core.options import SamplingParams
from safeserve.ipc.messages import (
    Beat,
    StepResult,
)
from safeserve.supervisor.policy import Role
from world import World

EVENTS = st.tuples(
    st.sampled_from(["submit"] * 3 + ["advance"] * 6 + ["poison", "one", "kill", "crash", "fail", "wait", "hang"]),
    st.integers(0, 3),
)
NATIVE = st.sampled_from([None, False, True])
_folders = itertools.count()


@examples(400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(EVENTS, min_size=10, max_size=80), st.booleans(), st.booleans(), NATIVE)
def test_any_order_of_events_answers_each_request_exactly_once(tmp_path, events, room, wait, native):
    world = World(tmp_path / str(next(_folders)), room=room, native=native, wait_for_compile=wait).at_trial()
    deaths_seen = dict.fromkeys(range(400), 0)
    for event, pick in events:
        numbers = list(world.plans)
        number = numbers[pick % len(numbers)] if numbers else None
        if event in ("kill", "crash", "fail", "hang"):
            for request in itertools.chain(*(world.held.values() if event == "hang" else [world.held.get(number, ())])):
                deaths_seen[request] += 1
        if event == "submit":
            world.submit(*(f"text {len(world.jobs) + place}" for place in range(pick + 1)))
        elif event == "poison":
            world.submit("poison")
        elif event in ("wait", "hang") or number is None:
            world.wait(25 if event == "hang" else 0)
        elif event in ("advance", "one"):
            world.advance(number, 1 if event == "one" else None)
        elif event == "fail":
            world.tell(number, Failure("it broke"))
        else:
            world.kill(number, signal.SIGKILL if event == "kill" else signal.SIGSEGV)
        assert room or len(world.plans) <= 1
    world.settle()
    assert sorted(number for number, _ in world.answers) == sorted(world.jobs)
    for number, outcome in world.answers:
        if isinstance(outcome, Result):
            assert outcome.predictions == world.jobs[number].texts != ["poison"]
        elif world.jobs[number].texts != ["poison"] and not world.policy.fatal:
            assert deaths_seen[number] >= 2, "only a request that was alone at two deaths may be blamed"
    assert len(world.plans) == (0 if world.policy.fatal else 1)


HANG, PATIENCE, SLOW = 10, 30, 8
# Engines of these kinds never deliver. The last one sends heartbeats, and the last two use a core.
STUCK = ("silent", "spinning", "beating")
KINDS = st.sampled_from(["sound", "sound", "slow", *STUCK])
SECONDS = st.tuples(st.sampled_from([None] * 8 + ["submit"] * 3 + ["kill", "sicken"]), st.integers(1, 40), KINDS)


@examples(300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(SECONDS, min_size=20, max_size=120), st.lists(KINDS, min_size=1, max_size=6), st.integers(1, 40))
def test_waiting_work_gets_an_answer_or_a_new_engine_in_time(tmp_path, script, later_kinds, last_patience):
    """A second at a time. Each caller leaves after its own patience, and after the script they come without end."""
    world = World(tmp_path / str(next(_folders)), hang_timeout=HANG, request_timeout=PATIENCE, compile_timeout=50)
    world.at_trial()
    kinds, leaves_at, owes_since, submitted_at = {}, {}, {}, {}
    later, served_at, sickened = itertools.cycle(later_kinds), 0, set()

    for event, patience, kind in [*script, *[("submit", last_patience, None)] * 60]:
        serving = world.policy.engine(Role.SERVING)
        if event == "submit":
            leaves_at[len(world.jobs)], submitted_at[len(world.jobs)] = world.now + patience, world.now
            world.submit(f"text {len(world.jobs)}")
        elif event == "kill" and serving:
            world.kill(serving.number)
        elif event == "sicken" and serving:
            sickened.update([serving.number] if serving.number in owes_since else [])  # in the middle of a step
            kinds[serving.number] = kind
        for request in [request for request, then in leaves_at.items() if then == world.now]:
            world.leave(request)
        for number in list(world.plans):
            if number not in world.plans:
                continue
            if number not in kinds:
                kinds[number] = "sound" if number == 1 else next(later)
            kind, loading = kinds[number], number not in world.serving
            if loading or world.held[number]:
                owes_since.setdefault(number, world.now)
            if kind != "silent":
                world.cpu[number] = world.cpu.get(number, 0) + 1
            if kind == "sound" or (kind == "slow" and world.now - owes_since.get(number, world.now) >= SLOW):
                owes_since.pop(number, None)
                world.advance(number)
            elif kind in ("slow", "beating"):
                world.tell(number, Beat())
        trial, before = world.policy.engine(Role.TRIAL), [each for each in world.plans if each in kinds]
        world.wait(1)

        for number in before:
            if number not in world.plans and kinds[number] not in STUCK and number not in sickened:
                assert world.policy.fatal or number not in world.serving or number not in owes_since, "it was healthy"
            elif number in world.plans and not (trial and trial.number == number):
                beats = number in world.serving and (kinds[number] == "beating" or number in sickened)
                assert world.now - owes_since.get(number, world.now) <= HANG + 1 + (PATIENCE if beats else 0)
        answered = {number for number, _ in world.answers}
        assert all(number in answered or world.now - then <= PATIENCE for number, then in submitted_at.items())
        served_at = world.now if world.policy.engine(Role.SERVING) else served_at
        assert world.policy.fatal or world.now - served_at <= 3 * HANG + 2


def test_a_replacement_that_spins_while_loading_is_replaced_and_then_the_server_gives_up(tmp_path):
    world = World(tmp_path, compile=("eager",))
    world.runnable = True
    world.wait(10)
    world.settle().kill(world.number(Role.SERVING))
    lost_at, starts = world.now, {}
    for _ in range(200):
        starts.update((number, world.now - lost_at) for number in world.plans if number not in starts)
        world.wait(1)
    assert list(starts.values()) == [0, 51, 103]  # Each has hang_timeout and three times the first start.
    assert "no engine could be started in 150 s" in world.policy.fatal.cause


def test_a_frozen_engine_is_replaced_though_its_callers_keep_leaving(tmp_path):
    world = World(tmp_path, request_timeout=15).settle()
    world.submit("a")
    world.wait(16)
    assert (len(world.policy.ledger), world.policy.restarts) == (0, 0)
    world.wait(5)
    assert world.policy.restarts == 1


def test_a_compile_that_is_starved_for_good_is_given_up(tmp_path):
    world = World(tmp_path, compile_timeout=100).at_trial()
    world.runnable = True
    world.wait(2001)
    assert world.outcomes["aot"] == "failed"


def _after_two_quick_kills(tmp_path):
    world = World(tmp_path, compile=("eager",)).settle()
    world.submit(*(f"text {number}" for number in range(16)))
    for _ in range(2):
        world.kill(world.number(Role.SERVING))
        world.advance(world.number(Role.STARTING))
    world.submit("new")
    return world, world.number(Role.SERVING)


def test_generations_share_an_engine_again_once_each_has_made_a_token(tmp_path):
    world, engine = _after_two_quick_kills(tmp_path)
    for count in range(1, 17):
        assert len(world.held[engine]) == count
        world.tell(
            engine, StepResult({}, {number: [GeneratedToken(0, 1, "a", None, False)] for number in world.held[engine]})
        )
    assert len(world.held[engine]) == 17


def test_long_requests_share_an_engine_again_once_each_has_run_for_a_second(tmp_path):
    world, engine = _after_two_quick_kills(tmp_path)
    for _ in range(16):
        world.wait(1)
        world.tell(engine, StepResult({}))
    assert len(world.held[engine]) == 17


def test_a_request_that_kills_engines_late_in_its_work_is_found_all_the_same(tmp_path):
    world = World(tmp_path, compile=("eager",)).settle()
    world.submit("a", "poison", "b")
    for _ in range(30):
        if serving := world.policy.engine(Role.SERVING):
            world.wait(2)
            world.tell(serving.number, StepResult({}))
        world.advance(next(iter(world.plans)))
    outcomes = dict(world.answers)
    assert [type(outcomes[number]) for number in range(3)] == [Result, RequestError, Result]


def test_parameters_that_kill_engines_do_not_ban_their_text(tmp_path):
    def submit(number, **config):
        world.policy.submit({number: Job(["poison"], SamplingParams(config).copies())}, world.now)

    world = World(tmp_path).settle()
    submit(0, num_beams=16)
    world.settle()
    submit(1, num_beams=16)  # with another seed
    submit(2)
    assert ([number for number, _ in world.answers], len(world.policy.ledger)) == ([0, 1], 1)


def test_the_request_that_kills_engines_is_found_and_then_refused_for_a_while(tmp_path):
    world = World(tmp_path).settle()
    world.submit("a", "poison", "b")
    outcomes = dict(world.settle().answers)
    assert [type(outcomes[number]) for number in range(3)] == [Result, RequestError, Result]
    assert outcomes[1].kind is Kind.MODEL_FAILED
    assert (world.mode, world.policy.restarts) == ("aot", 4)
    world.submit("poison")
    assert world.answers[-1] == (3, outcomes[1])
    world.wait(601)
    world.submit("poison")
    assert len(world.policy.ledger) == 1


def test_a_mode_that_fails_where_eager_succeeds_is_dropped(tmp_path):
    world = World(tmp_path).settle()
    world.submit("a")
    world.kill(world.number(Role.SERVING), signal.SIGSEGV)
    assert world.settle().outcomes == {"aot": "dropped", "default": "passed"}


def test_a_kill_from_outside_is_not_the_modes_fault_but_slows_the_climb(tmp_path):
    world, waits = World(tmp_path).settle(), []
    for _ in range(4):
        world.submit("a")
        began = world.now
        world.kill(world.number(Role.SERVING))
        assert world.settle().mode == "aot"
        waits.append(world.now - began)
    assert waits == sorted(waits)
    assert waits[-1] >= 8


def test_a_switch_lets_the_old_engine_finish(tmp_path):
    world = World(tmp_path).at_trial()
    old = world.number(Role.SERVING)
    world.advance(world.number(Role.TRIAL))
    world.submit("a")
    world.advance(world.number(Role.TRIAL))
    assert (world.mode, world.number(Role.RETIRING)) == ("aot", old)
    world.advance(old)
    assert old not in world.plans
    assert world.answers == [(0, Result(["a"], 1))]


def test_a_failure_removes_every_mode_that_shares_its_cause_and_is_remembered(tmp_path):
    world = World(tmp_path, device="cuda").at_trial()
    world.advance(world.number(Role.TRIAL))
    world.tell(world.number(Role.TRIAL), Failure("kernel image is invalid", "Mend it.", Need.TRITON, lasting=True))
    expected = {"reduce-overhead": "failed", "default": "skipped", "cuda-graphs": "passed"}
    assert world.settle().outcomes == expected
    again = World(tmp_path, device="cuda").settle()
    assert (again.outcomes, [plan.mode for plan in again.started]) == (expected, ["eager", "cuda-graphs"])
    assert World(tmp_path, device="cuda", remember=False).settle().mode == "reduce-overhead"
    assert World(tmp_path, device="cuda").settle().mode == "reduce-overhead"


def test_the_compile_deadline_is_in_cpu_time_and_is_not_remembered(tmp_path):
    world = World(tmp_path, compile_timeout=100).at_trial()
    builder = world.number(Role.TRIAL)
    for seconds in range(1, 101):
        world.cpu[builder] = seconds
        world.wait(15)
    assert builder in world.plans
    world.cpu[builder] = 101
    world.wait(1)
    assert world.settle().outcomes == {"aot": "failed", "default": "passed"}
    assert World(tmp_path).settle().mode == "aot"


def test_a_killed_compiler_is_started_again_but_not_for_ever(tmp_path):
    world = World(tmp_path).at_trial()
    for _ in range(3):
        assert world.policy.engine(Role.TRIAL).plan.mode == "aot"
        world.kill(world.number(Role.TRIAL))
    assert world.settle().mode == "default"


def test_a_full_cache_moves_the_build_to_the_next_folder(tmp_path):
    world = World(tmp_path).at_trial()
    world.tell(world.number(Role.TRIAL), Failure("No space left on device", storage=True))
    assert (world.settle().mode, world.started[-1].cache_folder.name) == ("aot", "second")


def test_without_room_for_two_it_climbs_first_and_gives_up_in_time(tmp_path):
    world = World(tmp_path, room=False, start_timeout=20).at_trial()
    assert not world.policy.ready
    assert world.policy.engine(Role.SERVING) is None
    world.wait(16)
    assert (world.settle().mode, world.policy.ready) == ("eager", True)
    assert "start_timeout" in world.policy.ladder.attempts[1].remedy


def test_wait_for_compile_holds_readiness_but_not_past_its_limit(tmp_path):
    world = World(tmp_path, wait_for_compile=True, start_timeout=20).at_trial()
    assert not world.policy.ready
    world.wait(16)
    assert (world.policy.ready, world.mode) == (True, "eager")
    assert world.settle().mode == "aot"


def test_a_model_that_cannot_load_is_fatal_at_once(tmp_path):
    world = World(tmp_path)
    world.tell(1, Failure("no weights"))
    assert (world.policy.fatal.cause, world.plans) == ("no weights", {})


def test_replacements_back_off_and_then_give_up(tmp_path):
    world = World(tmp_path).settle()
    world.submit("a")
    world.kill(world.number(Role.SERVING))
    starts = []
    while not world.policy.fatal:
        if world.plans:
            starts.append(world.now)
            world.tell(world.number(Role.STARTING), Failure("the GPU is gone"))
        else:
            world.wait(0.5)
    assert [later - earlier for earlier, later in itertools.pairwise(starts)] == [0, 0.5, 1, 2, 4, 8]
    [(_, error)] = world.answers
    assert error.kind is Kind.UNAVAILABLE
    assert "the GPU is gone" in error.message


def test_a_late_request_gets_a_504_and_is_cancelled(tmp_path):
    world = World(tmp_path, request_timeout=5).settle()
    world.submit("a")
    world.wait(6)
    assert world.answers[0][1].kind is Kind.TIMEOUT
    assert world.held == {world.number(Role.SERVING): {}}


@pytest.mark.parametrize(("slowest_step", "restarts"), [(0.1, 1), (10, 0)])
def test_silence_is_a_hang_unless_the_model_is_that_slow(tmp_path, slowest_step, restarts):
    world = World(tmp_path)
    world.slowest_step = slowest_step
    world.settle().wait(1000)  # an idle engine owes nothing
    world.submit("a")
    world.wait(21)
    assert world.policy.restarts == restarts


@pytest.mark.parametrize(("runnable", "outcome"), [(True, "passed"), (False, "failed")])
def test_a_builder_that_gets_no_cpu_has_hung_only_if_it_wants_none(tmp_path, runnable, outcome):
    world = World(tmp_path).at_trial()
    world.runnable = runnable
    world.wait(21)
    assert world.settle().outcomes["aot"] == outcome


def _started(world):
    return [plan.mode + " build" * plan.build for plan in world.started]


def test_native_starts_in_eagers_place_once_its_answers_are_stored(tmp_path):
    assert _started(World(tmp_path, native=False).settle()) == ["native", "eager", "native"]
    warm = World(tmp_path, native=True).settle()
    assert (_started(warm), warm.outcomes) == (["native"], {"native": "passed"})


@pytest.mark.parametrize(("kills", "modes"), [(1, ["native"]), (2, ["native", "eager", "native"])])
def test_a_killed_native_engine_needs_torch_only_if_a_request_sees_two_deaths(tmp_path, kills, modes):
    world = World(tmp_path, native=True).settle()
    world.submit("a")
    for _ in range(kills):
        world.kill(world.number(Role.SERVING))
        world.advance(world.number(Role.STARTING))
    assert (_started(world.settle())[1:], world.answers) == (modes, [(0, Result(["a"], 1))])


def test_native_is_dropped_if_it_fails_where_eager_succeeds(tmp_path):
    world = World(tmp_path, native=True).settle()
    world.submit("a")
    world.kill(world.number(Role.SERVING), signal.SIGSEGV)
    assert world.settle().outcomes == {"native": "dropped", "aot": "passed"}


@pytest.mark.parametrize(("seconds", "engines"), [(75, 2), (85, 3)])
def test_the_first_engine_with_torch_gets_time_to_import_it(tmp_path, seconds, engines):
    world = World(tmp_path, native=True).settle()
    world.runnable = True
    world.kill(world.number(Role.SERVING), signal.SIGSEGV)
    world.wait(seconds)
    assert len(world.started) == engines


def test_on_a_gpu_captured_graphs_serve_while_triton_compiles(tmp_path):
    world = World(tmp_path, device="cuda").settle()
    steps = [(plan.mode, plan.build, plan.to_beat) for plan in world.started]
    expected = [
        ("eager", False, 1),
        ("cuda-graphs", False, 1),
        ("reduce-overhead", True, 2),
        ("reduce-overhead", False, 2),
    ]
    assert steps == expected
