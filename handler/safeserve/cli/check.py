"""Load a model without a server, say which compile modes work here, and compare it with its library."""

import argparse
import dataclasses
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
from safeserve.tools.comparison.compare import compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [options]"
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("--json", action="store_true", help="print the status as JSON")
    flags.add_no_compare(parser)
    flags.add_settings(parser, (*flags.RUNNING, "cache_dir"))


def run(parsed: argparse.Namespace) -> int:
    try:
        with open_model(parsed.model, flags.given(parsed)) as source:
            settings = Settings(**source.checkpoint.chosen(os.environ, flags.given(parsed)))
            log.info("loading %s", parsed.model)
            status, _ = climb(ModelSpec(source.checkpoint.root, settings, version=source.checkpoint.version))
            comparison = compare(source.checkpoint, settings) if parsed.compare else None
    except FatalError as error:
        if parsed.json:
            print(json.dumps({"ready": False, "settled": False, "mode": None, "attempts": [], "error": str(error)}))
        raise
    differs = comparison is not None and bool(comparison.differences)
    if parsed.json:
        status["comparison"] = comparison and dataclasses.asdict(comparison)
        print(json.dumps(status | {"error": str(comparison)} if differs else status, indent=2))
    else:
        report.print_stack(status["stack"])
        report.print_ladder(status)
        if comparison and not differs:
            print(comparison)
    if differs:
        raise FatalError(str(comparison))
    return 0


def climb(model: ModelSpec) -> tuple[Status, StartupReport]:
    supervisor = Supervisor(model, report.StartReporter(), remember=False)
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
