"""Serve a model on TorchServe, in the foreground."""

import argparse
import os

from safeserve.cli import flags, report
from safeserve.core.errors import StartError
from safeserve.core.log import log
from safeserve.deploy.source import open_model
from safeserve.hosts.launcher import Launcher
from safeserve.hosts.manifest import model_name
from safeserve.hosts.torchserve import Address, free_port
from safeserve.supervisor.supervisor import Status

_LOOPBACK = "127.0.0.1"


def _port(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 65535:
        raise argparse.ArgumentTypeError("must be from 1 to 65535")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", default=".", help=f"{flags.MODEL_HELP} (default: .)")
    parser.add_argument("--server", choices=["torchserve"], default="torchserve", help="the model server")
    parser.add_argument("--port", type=_port, default=8080, metavar="N", help="default: 8080")
    parser.add_argument("--bind", default=_LOOPBACK, metavar="ADDR", help=f"default: {_LOOPBACK}")
    parser.add_argument("--name", help="the NAME in /predictions/NAME (default: the model's folder or file)")
    parser.add_argument(
        "--metrics-port", type=_port, metavar="N", help="Prometheus, on ADDR (default: a free port on loopback)"
    )
    flags.add_settings(parser)


def run(parsed: argparse.Namespace) -> int:
    inference = Address(parsed.bind.strip("[]"), parsed.port)
    if parsed.metrics_port == parsed.port:
        raise StartError("--metrics-port must differ from --port.")
    if parsed.metrics_port:
        metrics = Address(inference.host, parsed.metrics_port)
    else:
        metrics = Address(_LOOPBACK, free_port(parsed.port + 2))
    progress = report.Progress()
    shown: list[object] = []

    def on_status(status: Status) -> None:
        progress(status)
        outcomes = [(attempt["mode"], attempt["outcome"]) for attempt in status["attempts"]]
        if status["settled"] and outcomes != shown:
            shown[:] = outcomes
            report.print_ladder(status, to_stderr=True)

    def on_open() -> None:
        log.info("serving on %s, with metrics at %s/metrics", inference.url, metrics.url)
        if not inference.host.startswith(("127.", "localhost", "::1")):
            log.warning("token auth is off, so anyone who can reach %s can use the model", inference.url)
        header, body = "'Content-Type: application/json'", """'{"inputs": "How to create policy?"}'"""
        print(f"\n  curl {inference.local.url}/predictions/{name} -H {header} -d {body}\n", flush=True)

    with open_model(parsed.model) as source:
        name = model_name(parsed.name or source.name)
        chosen = source.checkpoint.chosen(os.environ, flags.given(parsed))
        launcher = Launcher(source.checkpoint.root, name, chosen, inference, metrics)
        log.info("loading %s", parsed.model)
        launcher.run(on_open, on_status)
    return 0
