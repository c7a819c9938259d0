"""The root cause in a log: the earliest line that explains the others, rather than the loudest."""

import dataclasses
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from safeserve.diagnostics.entry import OWN_ERROR, Entry, Rank
from safeserve.diagnostics.failures import ENTRIES
from safeserve.tools.diagnosis import logs
from safeserve.tools.diagnosis.logs import Hit

_MOST_JOBS = 1000
_NEAR = 60  # seconds
_EXCEPTION_NAME = re.compile(r"[A-Z]\w+(?=: |$)")
_OWN_WORDS = re.compile(r"(?<=safeserve: error: )\D{1,30}")
_HANDLED = re.compile(r"safeserve: warning: \S+ (skipped|failed|dropped)")


@dataclass
class Finding:
    entry: Entry
    hit: Hit
    clues: list[Hit] = field(default_factory=list)

    @property
    def handled(self) -> bool:
        """safeserve met it, and fell back."""
        return bool(_HANDLED.search(self.hit.text))

    @property
    def follows(self) -> bool:
        """It may be the effect of something else."""
        return self.entry.rank in (Rank.UNEXPLAINED, Rank.SYMPTOM)


@dataclass(frozen=True)
class Explanation:
    root: Finding | None
    effects: list[Finding]  # what followed from the root
    others: list[Finding]  # other incidents first, the gravest at their head
    notes: list[str]


def explain(stream: io.BufferedReader) -> Explanation:
    notes: list[str] = []
    findings = _findings(
        logs.find(logs.blocks(stream, notes), {sign for each in ENTRIES for sign in each.signs + each.given})
    )
    # Lines that a shipper wrote newest first, or merged from two files, are put in order by their times.
    timed = len({len(each.hit.time.split()[:2]) for each in findings}) == 1
    findings.sort(key=lambda each: (each.hit.time * timed, each.hit.line, each.hit.part))
    incidents = sorted(_incidents([each for each in findings if each.entry.rank < Rank.HARMLESS]), key=_gravity)
    harmless = [each for each in findings if each.entry.rank is Rank.HARMLESS]
    if not incidents:
        return Explanation(None, [], harmless, notes)
    root, *rest = incidents[0]
    effects = [each for each in rest if each.follows]
    others = [each for incident in incidents[1:] for each in incident if each is incident[0] or not each.follows]
    return Explanation(root, effects, others + [each for each in rest if not each.follows] + harmless, notes)


def _incidents(failures: list[Finding]) -> Iterator[list[Finding]]:
    """Each is its root, and then the findings that belong with that, in order."""

    def says_most(each: Finding) -> tuple[bool, Rank, int]:
        # Symptoms all follow from something unseen, so the catalogue's order counts for them, and not the log's.
        return each.handled, each.entry.rank, ENTRIES.index(each.entry) if each.entry.rank is Rank.SYMPTOM else 0

    while failures:
        root = min(failures, key=says_most)
        rest = [each for each in failures if each is not root]
        yield [root, *(each for each in rest if _belongs(each, root))]
        failures = [each for each in rest if not _belongs(each, root)]


def _belongs(finding: Finding, root: Finding) -> bool:
    """A known cause can show long after its line. An error that we do not know explains only what is near it."""
    if not _related(finding.hit, root.hit):
        return False
    times = finding.hit.seconds, root.hit.seconds
    return root.entry.rank is Rank.CAUSE or times[0] is None or times[1] is None or abs(times[0] - times[1]) <= _NEAR


def _gravity(incident: list[Finding]) -> tuple[bool, bool, Rank]:
    """An incident that cost a process comes before one that cost a request."""
    root = incident[0]
    return root.handled, not any(each.entry.sticky for each in incident), root.entry.rank


def _related(one: Hit, other: Hit) -> bool:
    return one.job == other.job or not one.job or not other.job


def _findings(hits: Iterator[Hit]) -> list[Finding]:
    """The earliest line of each known failure, and of each unknown exception, in each job."""
    clues: dict[tuple[str, str], Hit] = {}
    earliest: dict[tuple[int, str, str], Hit] = {}
    wanted = {sign for entry in ENTRIES for sign in entry.given}
    first_with = {
        sign: place for place, entry in reversed(list(enumerate(ENTRIES))) if not entry.given for sign in entry.signs
    }
    for _, group in itertools.groupby(hits, lambda hit: (hit.line, hit.part)):
        on_line = list(group)
        for hit in on_line:
            if hit.sign in wanted and len(clues) < _MOST_JOBS:
                clues.setdefault((hit.sign, hit.job), hit)
        if named := [hit for hit in on_line if hit.sign in first_with]:
            # An exception's own line says more than the log level in front of it.
            hit = min(
                named, key=lambda each: (ENTRIES[first_with[each.sign]].name == "requests-fail", first_with[each.sign])
            )
            entry = ENTRIES[first_with[hit.sign]]
            kind = _OWN_WORDS if entry.name == OWN_ERROR else _EXCEPTION_NAME
            varies = entry.rank is Rank.UNEXPLAINED or entry.name == OWN_ERROR
            name = kind.search(hit.text) if varies and len(earliest) < _MOST_JOBS // 10 else None
            known = earliest.get(key := (first_with[hit.sign], hit.job, name[0] if name else ""))
            if (known is None and len(earliest) < _MOST_JOBS) or (known and hit.time and hit.time < known.time):
                earliest[key] = hit
    return [_refined(ENTRIES[place], hit, list(clues.values())) for (place, *_), hit in earliest.items()]


def _refined(entry: Entry, hit: Hit, clues: list[Hit]) -> Finding:
    if entry.name == OWN_ERROR:
        return Finding(dataclasses.replace(entry, cause=hit.text.partition(hit.sign)[2]), hit)
    for special in ENTRIES:
        found = [clue for clue in clues if clue.sign in special.given and _related(clue, hit)]
        if found and hit.sign in special.signs:
            return Finding(special, hit, found[:1])
    return Finding(entry, hit)
