"""The one rule by which an engine is given up.

An engine that is starting owes a report, and one that has been sent anything owes the end of a step. While it owes
something it has to show signs of life, and it has to deliver by a deadline. Only the engine can settle what it owes:
a caller who leaves or times out does not, and neither does a heartbeat.
"""

from dataclasses import dataclass
from typing import NamedTuple

from safeserve.core.errors import Failure
from safeserve.core.settings import Settings
from safeserve.diagnostics import remedies

_SLOWEST_STEPS = 5  # of the probe's, which is as long as a model with slow steps may be silent
_FIRST_STARTS = 3  # A replacement does less than the first engine did, but the machine may be busier.
_FIRST_IMPORTS = 20.0  # seconds for importing torch and loading a model with it, where that was never timed
_STARVED = 20  # A compile has the lowest priority, so on a busy machine it gets only a small share of a core.


class Limits(NamedTuple):
    silence: float  # seconds between two signs of life
    deadline: float  # seconds to deliver
    remedy: str  # for a missed deadline


def for_step(settings: Settings, slowest_step: float) -> Limits:
    """By the deadline, every request that the step began with has had its 504."""
    silence = max(settings.hang_timeout, _SLOWEST_STEPS * slowest_step)
    return Limits(silence, silence + settings.request_timeout, "If it was only slow, raise request_timeout.")


def for_start(settings: Settings, first_start: float | None, first_with_torch: bool = False) -> Limits:
    """`first_start` is how long the first engine took, once there has been one."""
    if first_start is None:
        return Limits(settings.hang_timeout, settings.start_timeout, "Raise start_timeout.")
    expected = first_start + (_FIRST_IMPORTS if first_with_torch else 0)
    return Limits(settings.hang_timeout, settings.hang_timeout + _FIRST_STARTS * expected, remedies.HUNG)


def for_trial(settings: Settings) -> Limits:
    return Limits(settings.hang_timeout, _STARVED * settings.compile_timeout, remedies.SLOW_COMPILE)


@dataclass
class Liveness:
    """What is known of one engine's progress."""

    owes_since: float | None
    alive_at: float

    def expect(self, now: float) -> None:
        if self.owes_since is None:
            self.owes_since = self.alive_at = now

    def delivered(self, now: float, owes_more: bool) -> None:
        self.owes_since = now if owes_more else None

    def failure(self, limits: Limits, now: float) -> Failure | None:
        if self.owes_since is None:
            return None
        if now - self.alive_at > limits.silence:
            return Failure(f"it hung, and timed out after {limits.silence:.0f} s without progress", remedies.HUNG)
        if now - self.owes_since > limits.deadline:
            return Failure(f"it kept running, and timed out after {limits.deadline:.0f} s", limits.remedy)
        return None
