"""Load a model and climb the ladder, with no server. Fills the cache."""

import argparse
import json
import os
import time

from safeserve.archives.source import open_model
from safeserve.cli import flags, report
from safeserve.core.errors import StartError
from safeserve.core.log import log
from safeserve.core.settings import Settings
from safeserve.ipc.messages import Findings, Model
from safeserve.supervisor.supervisor import Status, Supervisor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("--json", action="store_true", help="print the status as JSON")
    flags.add_settings(parser)


def run(parsed: argparse.Namespace) -> int:
    try:
        with open_model(parsed.model, flags.given(parsed)) as source:
            settings = Settings(**source.checkpoint.chosen(os.environ, flags.given(parsed)))
            log.info("loading %s", parsed.model)
            status, _ = climb(Model(source.checkpoint.root, settings, version=source.checkpoint.version))
    except StartError as error:
        if parsed.json:
            print(json.dumps({"ready": False, "settled": False, "mode": None, "attempts": [], "error": str(error)}))
        raise
    if parsed.json:
        print(json.dumps(status, indent=2))
    else:
        report.print_stack(status["stack"])
        report.print_ladder(status)
    return 0


def climb(model: Model) -> tuple[Status, Findings]:
    supervisor = Supervisor(model, report.Progress(), remember=False)
    try:
        supervisor.wait_until_ready()
        while not (status := supervisor.status())["settled"]:
            if status["error"]:
                raise StartError(status["error"])
            time.sleep(0.1)
        assert supervisor.findings
        return status, supervisor.findings
    finally:
        supervisor.close()
