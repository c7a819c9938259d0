"""Load and compile a model without a server, and say which compile modes work here."""

import argparse
import json
import os
import time

from safeserve.archives.source import open_model
from safeserve.cli import flags, report
from safeserve.core.errors import FatalError
from safeserve.core.log import log
from safeserve.core.settings import Settings
from safeserve.ipc.messages import ModelSpec, StartupReport
from safeserve.supervisor.supervisor import Status, Supervisor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [options]"
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("--json", action="store_true", help="print the status as JSON")
    flags.add_settings(parser)


def run(parsed: argparse.Namespace) -> int:
    try:
        with open_model(parsed.model, flags.given(parsed)) as source:
            settings = Settings(**source.checkpoint.chosen(os.environ, flags.given(parsed)))
            log.info("loading %s", parsed.model)
            status, _ = climb(ModelSpec(source.checkpoint.root, settings, version=source.checkpoint.version))
    except FatalError as error:
        if parsed.json:
            print(json.dumps({"ready": False, "settled": False, "mode": None, "attempts": [], "error": str(error)}))
        raise
    if parsed.json:
        print(json.dumps(status, indent=2))
    else:
        report.print_stack(status["stack"])
        report.print_ladder(status)
    return 0


def climb(model: ModelSpec) -> tuple[Status, StartupReport]:
    supervisor = Supervisor(model, report.Progress(), remember=False)
    try:
        supervisor.wait_until_ready()
        while not (status := supervisor.status())["settled"]:
            if status["error"]:
                raise FatalError(status["error"])
            time.sleep(0.1)
        assert supervisor.startup_report
        return status, supervisor.startup_report
    finally:
        supervisor.close()
