"""Make a classifier's scores say how often it is right, and find the threshold below which it says "unsure"."""

import argparse
import os
from pathlib import Path

from safeserve.archives.source import open_model
from safeserve.checkpoint import calibration
from safeserve.cli import file_flags, flags
from safeserve.core import extras
from safeserve.core.errors import FatalError
from safeserve.core.files import writing
from safeserve.core.log import log

_SUSPICIOUS = 0.995  # an accuracy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL FILE [--accuracy SHARE] [options]"
    file_flags.add(parser, labelled=True, model_help="the model's folder, into which calibration.json is written")
    text = "how often an answer that is not unsure has to be right, such as 0.95; without it no threshold is set"
    parser.add_argument("--accuracy", type=flags.share, metavar="SHARE", help=text)
    flags.add_settings(parser, flags.READING)


def run(parsed: argparse.Namespace) -> int:
    extras.require("files", "calibrate works out statistics", "scipy", "sklearn")
    from safeserve.tools.evaluation import fitting, measures
    from safeserve.tools.evaluation.examples import Examples
    from safeserve.tools.predict.answers import note_on_cuts

    if parsed.accuracy in (0, 1):
        raise FatalError(
            "--accuracy must be above 0 and below 1, since no number of rows can show that a model never errs."
        )
    if not Path(parsed.model).expanduser().is_dir():
        raise FatalError(f"{parsed.model} is not a folder. Calibrate the model's folder, and then package that.")
    given = flags.given(parsed) | {"calibration": "false"}
    with open_model(parsed.model, given) as source:
        path = source.checkpoint.root / calibration.FILE_NAME
        if source.fixed:
            raise FatalError(f"{parsed.model} is in the Hub's cache, which others share. Calibrate a copy.")
        if calibration.is_foreign(path):
            raise FatalError(f"{path} was written by another tool, and is not overwritten. Rename it.")
        examples = Examples(file_flags.given(parsed), parsed.label_column)
        before = examples.scored_by(source, given)
    if before.multi_label and parsed.accuracy:
        raise FatalError("--accuracy is for a model that gives one label. Leave it out, to fit the temperature alone.")
    temperature = fitting.fit_temperature(before)
    after, right = fitting.at_temperature(before, temperature), before.right
    threshold = fitting.fit_threshold(after.confidence, right, parsed.accuracy) if parsed.accuracy else None
    weights = calibration.weights_digest(before.identity.sums)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with writing(path):
        draft.write_text(
            calibration.Calibration(
                temperature, threshold, parsed.accuracy, len(right), weights, before.parameters
            ).as_text()
        )
        draft.replace(path)
    errors = [measures.calibration_error(*measures.decisions(each)) for each in (before, after)]
    print(f"On {len(right):,} rows the accuracy is {right.mean():.2%}.")
    print(f"A temperature of {temperature:g} takes the calibration error from {errors[0]:.4f} to {errors[1]:.4f}.")
    if threshold is not None:
        sure = measures.answered(after.confidence, right, threshold)
        print(f"A threshold of {threshold:g} answers {sure['coverage']:.1%} of them, {sure['accuracy']:.2%} correctly.")
    print(f"Wrote {path}. A server reads it at its next start.")
    if before.parameters:
        print(f"It holds only with {calibration.as_flags(before.parameters)}. Serve and package the model with that.")
    if before.truncated:
        log.warning("%s", note_on_cuts(before.truncated))
    if examples.unusable:
        log.warning("%s", f"rows that were left out for lack of a text or a label: {examples.unusable:,}")
    if right.mean() >= _SUSPICIOUS:
        log.warning("the model is right on almost every row; if it was trained on them, calibrate on others")
    return 0
