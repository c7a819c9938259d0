"""What every probe shares: its texts and its verdicts."""

import random

from safeserve.core.errors import Failure
from safeserve.diagnostics import catalogue, remedies
from safeserve.ipc.messages import PrecisionTrial

ROUNDS = 3  # with different inputs, since a CUDA graph may have frozen those that it was captured with
_WORDS = (
    "how do I find the new policy for my card when a payment is late and why was this report not sent to our team "
    "great terrible film service slow happy refund open document 42 please thanks yesterday ? , . café 東京"
)


class Rejected(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(str(failure))
        self.failure = failure


def as_failure(error: Exception, remedy: str | None = None) -> Failure:
    """`remedy` is for an error that the catalogue does not know."""
    return error.failure if isinstance(error, Rejected) else catalogue.diagnose(catalogue.with_causes(error), remedy)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def wrong_numbers(where: str, how: str) -> Rejected:
    return Rejected(Failure(f"wrong numbers for {where}: {how}", remedies.LEAVE_OUT, lasting=True))


def text(words: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(_WORDS.split(), k=words))


def precision_warnings(asked: str, trials: list[PrecisionTrial], chosen: str) -> list[str]:
    """What came of the precision that was asked for."""
    found = []
    for trial in (each for each in trials if each.precision == asked):
        if trial.outcome != "passed":
            again = " `safeserve check` tries it again." if trial.cached else ""
            found.append(f"{asked} is not used, and the model runs in {chosen}: {trial.cause}.{again}")
        elif trial.error:
            found.append(f"{asked} {trial.deviation}.")
    return found
