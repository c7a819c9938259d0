"""Measure a classifier on labelled rows, alone or against another version."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safeserve.archives.source import open_model
from safeserve.cli import file_flags, flags, report
from safeserve.core import extras
from safeserve.core.errors import FatalError
from safeserve.core.files import writing
from safeserve.core.log import log
from safeserve.wire.formats.media import replace_lone_surrogates

_MOST_ROWS = 5  # of each list, in a terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL FILE [options]"
    file_flags.add(parser, labelled=True)
    parser.add_argument("--against", metavar="OLD", help="another model, to show what changed and what regressed")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument("--report", type=Path, metavar="OUT.html", help="write the figures and plots as one HTML file")
    gates = parser.add_argument_group("exit with 1 if one of these is not met")
    for name in ("--min-accuracy", "--min-macro-f1", "--max-calibration-error"):
        gates.add_argument(name, type=flags.share, metavar="SHARE")
    text = "the accuracy that may be lost against OLD, or against float32 if --precision is lower"
    gates.add_argument("--max-accuracy-drop", type=flags.share, metavar="SHARE", help=text)
    gates.add_argument("--no-worse", action="store_true", help="any such loss has to be within chance")
    flags.add_settings(parser, flags.DECIDING)


def run(parsed: argparse.Namespace) -> int:
    extras.require("files", "eval works out statistics", "scipy", "sklearn")
    if parsed.report:
        extras.require("files", "--report draws plots", "matplotlib")
    from safeserve.tools.evaluation import measures, summary, truth
    from safeserve.tools.evaluation.examples import Examples
    from safeserve.tools.predict.answers import note_on_cuts

    given = flags.given(parsed)
    others = {"against": (parsed.against, given)} if parsed.against else {}
    if given.get("precision", "auto").lower() not in ("auto", "float32", "fp32"):
        others["against_float32"] = (parsed.model, given | {"precision": "float32"})
    if not others and (parsed.no_worse or parsed.max_accuracy_drop is not None):
        raise FatalError("--max-accuracy-drop and --no-worse need something to compare: --against or --precision.")
    if parsed.report and parsed.report.suffix.lower() not in (".html", ".htm"):
        raise FatalError(f"--report must end in .html; got {parsed.report}.")
    examples, scored = Examples(file_flags.given(parsed), parsed.label_column), {}
    for key, (model, settings) in {"": (parsed.model, given), **others}.items():
        with open_model(model, settings) as source:
            scored[key] = examples.scored_by(source, settings)
        if scored[key].multi_label != scored[""].multi_label:
            raise FatalError("A multi-label model cannot be compared with one that gives a single label.")
        truth.check_same(scored[""].truth, scored[key].truth, model)
    figures: dict[str, Any] = measures.measure(scored[""]) | {"file": examples.path.name, "left_out": examples.unusable}
    figures |= {key: measures.compare(scored[""], scored[key], examples) for key in others}
    figures["failed"] = list(_unmet(parsed, figures, [figures[key] for key in others]))
    if parsed.report:
        from safeserve.tools.evaluation.report import render

        names = {"": "this model", "against": "the old model", "against_float32": "in float32"}
        parsed.report.parent.mkdir(parents=True, exist_ok=True)
        page = render(figures, {names[key]: each for key, each in scored.items()})
        with writing(parsed.report):
            parsed.report.write_text(replace_lone_surrogates(page), encoding="utf-8")
        log.info("wrote %s", parsed.report)
    if parsed.json:
        print(json.dumps(figures, indent=2))
        if figures["truncated"]:
            log.warning("%s", note_on_cuts(figures["truncated"]))
    else:
        for section in summary.sections(figures, _MOST_ROWS):
            report.print_section(*section)
    if figures["failed"]:
        raise FatalError(" ".join(figures["failed"]))
    return 0


def _unmet(parsed: argparse.Namespace, figures: dict[str, Any], others: list[dict[str, Any]]) -> Iterator[str]:
    for name in ("accuracy", "macro_f1"):
        if (least := getattr(parsed, f"min_{name}")) is not None and figures[name] < least:
            yield f"{name} is {figures[name]:.4f}, and --min-{name.replace('_', '-')} is {least:g}."
    if (most := parsed.max_calibration_error) is not None and figures["calibration_error"] > most:
        yield f"calibration_error is {figures['calibration_error']:.4f}, and --max-calibration-error is {most:g}."
    for other in others:
        drop = -other["accuracy_change"]
        lost = f"The accuracy is {drop:.4f} below that of {other['model']} in {other['precision']}"
        if parsed.max_accuracy_drop is not None and drop > parsed.max_accuracy_drop:
            yield f"{lost}, and --max-accuracy-drop is {parsed.max_accuracy_drop:g}."
        if parsed.no_worse and drop > 0 and other["significant"]:
            yield f"{lost}, which is more than chance (--no-worse)."
