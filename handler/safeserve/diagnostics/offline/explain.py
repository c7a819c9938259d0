"""The root cause in a log: the earliest line that explains the others, rather than the loudest."""

import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from safeserve.diagnostics.entry import Entry, Rank
from safeserve.diagnostics.failures import ENTRIES
from safeserve.diagnostics.offline import logs
from safeserve.diagnostics.offline.logs import Hit

_MOST_JOBS = 1000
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


@dataclass(frozen=True)
class Explanation:
    root: Finding | None
    effects: list[Finding]  # what followed from the root
    others: list[Finding]
    notes: list[str]


def explain(stream: io.BufferedReader) -> Explanation:
    notes: list[str] = []
    findings = _findings(
        logs.find(logs.blocks(stream, notes), {sign for each in ENTRIES for sign in each.signs + each.given})
    )
    # Lines that a shipper wrote newest first, or merged from two files, are put in order by their times.
    timed = len({len(each.hit.time.split()[:2]) for each in findings}) == 1
    findings.sort(key=lambda each: (each.hit.time * timed, each.hit.line, each.hit.part))
    failures = [each for each in findings if each.entry.rank < Rank.HARMLESS]
    root = min(failures, key=lambda each: (each.handled, each.entry.rank), default=None)
    if (
        root and root.entry.rank is Rank.SYMPTOM
    ):  # The one that says most, since all of them follow from something unseen.
        root = min(
            (each for each in failures if each.entry.rank is Rank.SYMPTOM), key=lambda each: ENTRIES.index(each.entry)
        )
    effects, others = [], []
    for each in findings:
        follows = each.entry.rank in (Rank.UNEXPLAINED, Rank.SYMPTOM)
        if root and follows and each is not root and _related(each.hit, root.hit):
            effects.append(each)
        elif each is not root and not (follows and _has_cause(each, findings)):
            others.append(each)
    return Explanation(root, effects, others, notes)


def _related(one: Hit, other: Hit) -> bool:
    return one.job == other.job or not one.job or not other.job


def _has_cause(effect: Finding, findings: list[Finding]) -> bool:
    return any(each.entry.rank < effect.entry.rank and _related(each.hit, effect.hit) for each in findings)


def _findings(hits: Iterator[Hit]) -> list[Finding]:
    """The earliest line of each known failure in each job."""
    clues: dict[tuple[str, str], Hit] = {}
    earliest: dict[tuple[int, str], Hit] = {}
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
            known = earliest.get(key := (first_with[hit.sign], hit.job))
            if (known is None and len(earliest) < _MOST_JOBS) or (known and hit.time and hit.time < known.time):
                earliest[key] = hit
    return [_refined(ENTRIES[place], hit, list(clues.values())) for (place, _), hit in earliest.items()]


def _refined(entry: Entry, hit: Hit, clues: list[Hit]) -> Finding:
    for special in ENTRIES:
        found = [clue for clue in clues if clue.sign in special.given and _related(clue, hit)]
        if found and hit.sign in special.signs:
            return Finding(special, hit, found[:1])
    return Finding(entry, hit)
