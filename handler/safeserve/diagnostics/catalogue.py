"""What an error message or an exit code means to the ladder."""

import signal

from safeserve.core.errors import Failure
from safeserve.diagnostics import remedies
from safeserve.diagnostics.entry import UNKNOWN, Rank, shows
from safeserve.diagnostics.failures import ENTRIES
from safeserve.diagnostics.failures.gpu import OUT_OF_MEMORY


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def is_out_of_memory(error: BaseException) -> bool:
    return shows(describe(error), (*OUT_OF_MEMORY, "_ALLOC_FAILED"))


def diagnose(text: str, remedy: str | None = None) -> Failure:
    """The line of an error that matters, with the catalogue's remedy, or else the one given."""
    lines = [line.strip() for line in text.splitlines() if line.strip()] or ["unknown error"]
    for entry in sorted(ENTRIES, key=lambda each: each.rank):
        if entry.given or entry.rank > Rank.SYMPTOM or entry.sure == UNKNOWN:
            continue
        if line := next((line for line in lines if shows(line, entry.signs)), None):
            return Failure(
                line[:300], entry.remedy, entry.rules_out, entry.lasting, entry.storage, outside=entry.outside
            )
    # torch's wrappers end their first line with a colon, and give the real error on the next.
    return Failure(" ".join(lines[: 2 if lines[0].endswith(":") else 1])[:300], remedy)


def with_causes(error: BaseException | None) -> str:
    texts: list[str] = []
    while error is not None and len(texts) < 8:
        texts.append(describe(error))
        error = error.__cause__ or error.__context__
    return "\n".join(texts)


def diagnose_exit(code: int | None) -> Failure:
    """For a process that ended without a word. A negative code is a signal; None is unknown."""
    if code is None:
        return Failure("the process ended", "See the log above.", outside=True)
    if code >= 0:
        return Failure(f"the process ended with exit code {code}", "See the log above.")
    name = next((member.name for member in signal.Signals if member == -code), f"signal {-code}")
    if -code in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        return Failure(f"the process was killed ({name})", remedies.IF_NOBODY_KILLED_IT, outside=True)
    cause = f"the process crashed with {name} ({signal.strsignal(-code)})"
    return Failure(cause, remedies.LEAVE_OUT, lasting=-code != signal.SIGBUS)  # SIGBUS: a mapped file was cut short
