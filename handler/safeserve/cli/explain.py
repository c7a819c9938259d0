"""Find the root cause in a log from TorchServe, MMS, SageMaker, TGI or any Python process."""

import argparse
import json
import sys
import textwrap
from typing import Any

from safeserve.core.errors import FatalError
from safeserve.diagnostics.entry import CERTAIN, LIKELY, POSSIBLE, UNKNOWN, Rank
from safeserve.tools.diagnosis.explain import Explanation, Finding, explain

_HEADINGS = {CERTAIN: "Cause", LIKELY: "Likely cause", POSSIBLE: "Possible cause (not sure)", UNKNOWN: "Cause unknown"}
_RESTART = {
    True: "Needed. The process cannot go on after this.",
    False: "Not needed by the process, though a fix may take one.",
    None: "The log does not say. If every later request fails, restart.",
}
_MOST_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a log, which may be gzipped, or - for standard input")
    parser.add_argument("--json", action="store_true", help="print the explanation as JSON")


def run(parsed: argparse.Namespace) -> int:
    try:
        with open(sys.stdin.fileno() if parsed.file == "-" else parsed.file, "rb") as stream:  # noqa: PTH123
            found = explain(stream)
    except OSError as error:
        raise FatalError(f"{parsed.file} cannot be read: {error.strerror}.") from None
    if parsed.json:
        report = {
            "root_cause": found.root and _as_json(found.root),
            "effects": list(map(_as_json, found.effects)),
            "others": list(map(_as_json, found.others)),
            "notes": found.notes,
        }
        print(json.dumps(report, indent=2))
    else:
        _print(found)
    return 0


def _as_json(finding: Finding) -> dict[str, Any]:
    entry = finding.entry
    return {
        "name": entry.name,
        "cause": entry.cause,
        "confidence": entry.sure,
        "restart_needed": entry.sticky and not finding.handled,
        "fix": entry.remedy,
        "job": finding.hit.job or None,
        "evidence": [{"line": hit.line, "text": hit.text} for hit in [finding.hit, *finding.clues]],
    }


def _print(found: Explanation) -> None:
    def section(title: str, *paragraphs: str) -> None:
        if paragraphs:
            print(f"{title}:")
            for each in paragraphs:
                print(
                    textwrap.fill(
                        each,
                        110,
                        initial_indent="  ",
                        subsequent_indent="    ",
                        break_on_hyphens=False,
                        break_long_words=False,
                    )
                )

    def quoted(finding: Finding) -> list[str]:
        lines = []
        for hit in [finding.hit, *finding.clues]:
            # Prefixes come first, so a long line keeps its end.
            text = hit.text if len(hit.text) <= 330 else "..." + hit.text[-330:]
            lines.append(f"line {hit.line}: {text}")
        return lines

    def named(finding: Finding) -> str:
        hit, entry = finding.hit, finding.entry
        job = f" ({hit.job})" if hit.job else ""
        if entry.rank is Rank.UNEXPLAINED:
            return f"line {hit.line}{job}: {hit.text[-200:]}"
        return f"line {hit.line}{job}: {entry.cause} {entry.remedy}"

    if root := found.root:
        job = f", in {root.hit.job}" if root.hit.job else ""
        section(_HEADINGS[root.entry.sure] + job, root.entry.cause)
        section("Shown by", *quoted(root))
        section(
            "Restart",
            "Not needed. safeserve fell back to another mode." if root.handled else _RESTART[root.entry.sticky],
        )
        section("Fix", root.entry.remedy)
        section(
            "Other errors, which probably follow from it", *(quoted(each)[0] for each in found.effects[:_MOST_SHOWN])
        )
    else:
        print("No failure found in this log.")
    section("Also in the log", *map(named, found.others[:_MOST_SHOWN]))
    section("Note", *found.notes)
