"""Who is refused when the queue stands, against an engine that is only arithmetic."""

import random
from collections import Counter

import pytest

from safeserve.core.errors import Refusal
from safeserve.core.jobs import Result
from safeserve.core.settings import Settings
from safeserve.service.admission import Admission

SPEED, TICK = 1000, 0.005  # tokens a second; seconds


class Simulation:
    """The engine takes the oldest request first, which under overload is the worst order."""

    def __init__(self, sees_departures=True):
        self.admission, self.sees_departures = Admission(Settings(), 100), sees_departures
        self.open, self.outcomes, self.now, self.busy_since, self.count = {}, Counter(), 0.0, 0.0, 0

    def arrive(self, work, patience=1e9):
        self.count += 1
        speed = SPEED if self.open and self.now - self.busy_since >= 1 else None
        try:
            self.admission.admit(str(self.count), 10, work, speed, self.now)
        except Refusal:
            self.outcomes["refused"] += 1
            for name in self.admission.take_the_hopeless():
                self.admission.release(name, self.now)
                del self.open[name]
            return False
        self.open[str(self.count)] = [work, self.now + patience]
        return True

    def tick(self):
        self.now, room = self.now + TICK, SPEED * TICK
        for name in [name for name, (_, leaves) in self.open.items() if self.sees_departures and self.now > leaves]:
            self.admission.note_departure(name, self.now)
            self.admission.release(name, self.now)
            del self.open[name]
        while self.open and room > 0:
            name, entry = next(iter(self.open.items()))
            entry[0], room = entry[0] - room, room - entry[0]
            if entry[0] <= 0:
                self.admission.release(name, self.now, Result([], 0))
                self.outcomes["answered"] += self.now <= self.open.pop(name)[1]
        self.busy_since = self.busy_since if self.open else self.now

    def flood(self, seconds, times, work=15, patience=3):
        rng = random.Random(0)
        for _ in range(round(seconds / TICK)):
            for _ in range(sum(rng.random() < times * SPEED / work * TICK / 8 for _ in range(8))):
                self.arrive(work, patience)
            self.tick()
        return self.outcomes["answered"] * work / SPEED / seconds


@pytest.mark.parametrize(
    ("times", "work", "patience", "sees_departures"),
    [
        (2.5, 15, 3, True),
        (2.5, 15, 3, False),
        (1.2, 15, 3, True),
        (10, 15, 3, True),
        (2.5, 15, 0.4, True),
        (2.5, 400, 3, True),
    ],
)
def test_most_of_the_capacity_is_answered_however_much_more_comes(times, work, patience, sees_departures):
    simulation = Simulation(sees_departures)
    assert simulation.flood(25, times, work, patience) > 0.8
    assert simulation.outcomes["refused"] > 0


def test_nothing_is_refused_below_the_capacity():
    (simulation := Simulation()).flood(60, 0.9)
    assert simulation.outcomes["refused"] == 0


@pytest.mark.parametrize(
    ("callers", "work", "ramp"), [(1000, 15, 0), (300, 100, 0), (32, 2000, 20), (128, 50, 5), (200, 7, 0), (200, 9, 0)]
)
def test_patient_callers_who_wait_for_each_answer_are_never_refused(callers, work, ramp):
    simulation = Simulation()
    while simulation.now < 60:
        if round(simulation.now / TICK) % 60:  # Their answers come in batches, and so do their next requests.
            simulation.tick()
            continue
        while len(simulation.open) < (min(callers, callers * simulation.now / ramp) if ramp else callers):
            assert simulation.arrive(work)
        simulation.tick()


def test_a_bulk_request_gets_in_during_a_flood_and_a_burst_after_it():
    (simulation := Simulation()).flood(10, 2.5)
    assert not all(simulation.arrive(15) for _ in range(100))
    assert simulation.arrive(3000)
    simulation.flood(8, 0)
    assert all(simulation.arrive(15) for _ in range(500))


def test_small_requests_are_not_refused_for_a_flood_of_large_ones():
    (simulation := Simulation()).flood(10, 2.5, work=400, patience=1)
    assert not all(simulation.arrive(400) for _ in range(10))
    assert all(simulation.arrive(15) for _ in range(100))


def test_a_few_callers_who_leave_do_not_get_the_others_refused():
    simulation = Simulation()
    for step in range(6000):
        while len(simulation.open) < 200:
            assert simulation.arrive(15)
        assert step % 100 or step < 400 or simulation.arrive(15, patience=0.5)
        simulation.tick()


def test_the_pace_of_a_generators_small_batch_refuses_no_burst():
    admission = Admission(Settings(request_timeout=55), 100, generates=True)
    for number in range(500):
        admission.admit(str(number), 10, 256, None, number / 100, pace=100)
    with pytest.raises(Refusal, match="request_timeout"):
        admission.admit("in a backlog", 10, 256, 100, 5)
