"""One known failure: how it shows, what it means, and what to do."""

import functools
import re
from dataclasses import dataclass
from enum import IntEnum

from safeserve.core.modes import Need

CERTAIN, LIKELY, POSSIBLE, UNKNOWN = "certain", "likely", "possible", "unknown"
ANY_EXCEPTION = "Error: "  # In a log, this sign also stands for the last line of any traceback.
OWN_ERROR = "safeserve-error"  # the name of the entry for any error line of ours that no other entry knows


class Rank(IntEnum):
    """How much a line tells us. An earlier rank explains the later ones."""

    CAUSE = 0
    UNEXPLAINED = 1  # an exception that we do not know
    SYMPTOM = 2  # it follows from something else
    SILENT = 3  # nothing crashed, and requests are refused, or their answers are wrong or slow
    HARMLESS = 4


@dataclass(frozen=True)
class Entry:
    name: str
    signs: tuple[str, ...]  # fragments of one line, where * stands for any few characters
    cause: str
    remedy: str
    rank: Rank = Rank.CAUSE
    sure: str = CERTAIN
    sticky: bool | None = False  # the process cannot use its GPU again; None: only a test of the device tells
    given: tuple[str, ...] = ()  # it applies only if the same job also logs one of these
    rules_out: Need | None = None
    lasting: bool = False  # only where everything that the failure depends on is in the cache key
    storage: bool = False
    outside: bool = False


@functools.cache
def pattern(sign: str) -> re.Pattern[str]:
    return re.compile(".{0,300}?".join(map(re.escape, sign.split("*"))))


def shows(line: str, signs: tuple[str, ...]) -> bool:
    return any(pattern(sign).search(line) for sign in signs)
