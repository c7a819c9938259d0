"""What every probe shares: its texts and its verdicts."""

import math
import random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from safeserve.core.errors import Failure
from safeserve.diagnostics import catalogue, remedies
from safeserve.engine import racing

if TYPE_CHECKING:  # The mode native probes without torch.
    from safeserve.engine.modes import Mode

ROUNDS = 3  # with different inputs, since a CUDA graph may have frozen those that it was captured with
_WORTH_SWITCHING = 1.03
_WORDS = (
    "how do I find the new policy for my card when a payment is late and why was this report not sent to our team "
    "great terrible film service slow happy refund open document 42 please thanks yesterday ? , . café 東京"
)

T = TypeVar("T")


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


def run_compiled(mode: "Mode", where: str, work: Callable[[], T]) -> T:
    """Does the work and, in a fast mode, proves that its compiled code ran."""
    runs_before = mode.runs
    result = work()
    if mode.compiled and mode.runs == runs_before:
        remedy = "Unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE, or name a backend that compiles."
        raise Rejected(Failure(f"compiling did nothing: no compiled code ran for {where}", remedy))
    return result


def require_faster(eager: Sequence[Callable[[], object]], fast: Sequence[Callable[[], object]]) -> float:
    return require_gain(speedup(*racing.race(eager, fast)))


def require_gain(gain: float, to_beat: float = 1.0) -> float:
    if gain < _WORTH_SWITCHING * to_beat:
        verdict = "slower than" if gain < to_beat else "no faster than"
        rival = "eager" if to_beat == 1 else "the mode that serves"
        remedy = "This needs no action. To skip this attempt, leave the mode out of the compile setting."
        raise Rejected(Failure(f"{verdict} {rival}: it ran at {gain:.2f} times eager's speed", remedy))
    return gain


def speedup(before: list[float], after: list[float]) -> float:
    return round(math.prod(old / new for old, new in zip(before, after, strict=True)) ** (1 / len(before)), 2)
