"""Serve a model on TorchServe or MMS, in the foreground."""

import argparse
import json
import os

from safeserve.archives.source import open_model
from safeserve.cli import flags, report
from safeserve.core import task_names
from safeserve.core.errors import FatalError
from safeserve.core.log import log
from safeserve.hosts.manifest import model_name
from safeserve.launcher.address import LOOPBACK, Address, free_port
from safeserve.launcher.jvm import SERVERS
from safeserve.launcher.launcher import Launcher
from safeserve.supervisor.supervisor import Status


def _port(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 65535:
        raise argparse.ArgumentTypeError("must be from 1 to 65535")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [options]"
    parser.add_argument("model", metavar="MODEL", nargs="?", help=f"{flags.MODEL_HELP} (default: $HF_MODEL_ID, or .)")
    group = parser.add_argument_group("server")
    group.add_argument("--server", choices=list(SERVERS), default="torchserve", help="default: torchserve")
    group.add_argument("--port", type=_port, default=8080, metavar="N", help="default: 8080")
    group.add_argument(
        "--bind", default=LOOPBACK, metavar="ADDR", help=f"the address to listen on (default: {LOOPBACK})"
    )
    group.add_argument("--name", help="the NAME in /predictions/NAME (default: the model's folder or file)")
    group.add_argument(
        "--metrics-port",
        type=_port,
        metavar="N",
        help="serve Prometheus metrics on ADDR (default: a free port on loopback)",
    )
    flags.add_settings(parser)


def run(parsed: argparse.Namespace) -> int:
    model, on_mms = parsed.model or os.environ.get("HF_MODEL_ID") or ".", parsed.server == "mms"
    if on_mms and parsed.metrics_port:
        raise FatalError("MMS has no Prometheus endpoint. Leave --metrics-port out, or use TorchServe.")
    if on_mms and parsed.port > 32767:
        raise FatalError("MMS takes no port above 32767. Choose a lower one.")
    inference = Address(parsed.bind.strip("[]"), parsed.port)
    if parsed.metrics_port == parsed.port:
        raise FatalError("--metrics-port must differ from --port.")
    if parsed.metrics_port:
        metrics = Address(inference.host, parsed.metrics_port)
    else:
        metrics = Address(LOOPBACK, free_port(parsed.port + 2))
    progress = report.Progress()
    shown: list[object] = []

    def on_status(status: Status) -> None:
        progress(status)
        outcomes = [(attempt["mode"], attempt["outcome"]) for attempt in status["attempts"]]
        if status["settled"] and outcomes != shown:
            shown[:] = outcomes
            report.print_ladder(status, to_stderr=True)

    def on_open() -> None:
        log.info("serving on %s%s", inference.url, "" if on_mms else f", with metrics at {metrics.url}/metrics")
        if not inference.host.startswith(("127.", "localhost", "::1")):
            log.warning("token auth is off, so anyone who can reach %s can use the model", inference.url)
        sample = task_names.sample_body(chosen.get("task", source.checkpoint.task), "How to create policy?")
        header, body = "'Content-Type: application/json'", f"'{json.dumps(sample)}'"
        print(f"\n  curl {inference.local.url}/predictions/{name} -H {header} -d {body}\n", flush=True)

    with open_model(model, flags.given(parsed)) as source:
        name = model_name(parsed.name or source.name)
        chosen = source.checkpoint.chosen(os.environ, flags.given(parsed))
        launcher = Launcher(
            SERVERS[parsed.server], source.checkpoint, name, chosen, inference, metrics, not source.fixed
        )
        log.info("loading %s", model)
        launcher.run(on_open, on_status)
    return 0
