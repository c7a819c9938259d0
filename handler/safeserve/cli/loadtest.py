"""Drive a URL or a SageMaker endpoint, and print percentiles and errors."""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safeserve.aws import client
from safeserve.cli import flags, load_generator
from safeserve.core import task_names
from safeserve.core.errors import FatalError, RequestError
from safeserve.core.settings import Settings
from safeserve.wire.formats import media
from safeserve.wire.message import CSV, JSON, JSON_LINES, Incoming, Part
from safeserve.wire.parse import parse_request

_TEXTS = ["How to create policy?", "Where can I download last month's invoice?", "The card has still not arrived."]
_BY_SUFFIX = {".csv": CSV, ".tsv": CSV, ".json": JSON, ".jsonl": JSON_LINES, ".ndjson": JSON_LINES}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="URL", help="http://HOST:PORT[/PATH], or a SageMaker endpoint's name")
    add_load(parser)
    parser.add_argument("--requests", type=flags.count, metavar="N", help="stop after this many")
    parser.add_argument("-H", "--header", action="append", default=[], metavar="'NAME: VALUE'", help="a header to send")
    parser.add_argument("--region", help="the AWS region (default: that of your AWS configuration)")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def add_load(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("load test")
    group.add_argument("--clients", type=flags.count, default=4, metavar="N", help="default: 4")
    group.add_argument("--seconds", type=flags.amount, metavar="S", help="default: 10")
    what = group.add_mutually_exclusive_group()
    what.add_argument(
        "--texts", type=Path, metavar="FILE", help="CSV, JSON, JSON Lines or a text per line, one to a request"
    )
    what.add_argument("--body", type=Path, metavar="FILE", help="sent as it is, every time")
    group.add_argument(
        "--max-error-rate", type=flags.share, default=0.0, metavar="SHARE", help="like 0.01 or 1%% (default: 0)"
    )
    group.add_argument(
        "--max-p99-ms", type=flags.amount, metavar="MS", help="fail if the 99th percentile is above this"
    )


def run(parsed: argparse.Namespace) -> int:
    bodies, content_type = read_bodies(parsed)
    headers = {"content-type": content_type}
    for header in parsed.header:
        name, colon, value = header.partition(":")
        if not colon:
            raise FatalError("A header must be written as 'NAME: VALUE'.")
        headers[name.strip().lower()] = value.strip()
    seconds = parsed.seconds or (86400 if parsed.requests else 10)
    if ":" in parsed.target or "/" in parsed.target:
        send = load_generator.to_url(parsed.target if "://" in parsed.target else f"http://{parsed.target}", headers)
        report = load_generator.run(send, bodies, parsed.clients, seconds, parsed.requests)
    else:
        with client.session(parsed.region) as session:
            send = load_generator.to_endpoint(session, parsed.target, parsed.clients, headers["content-type"])
            report = load_generator.run(send, bodies, parsed.clients, seconds, parsed.requests)
    judge(report, parsed, parsed.json)
    return 0


def judge(report: load_generator.LoadResult, parsed: argparse.Namespace, as_json: bool = False) -> None:
    summary = report.summary()
    if as_json:
        print(json.dumps(summary))
    else:
        print(f"{summary['requests']:,} requests from {parsed.clients} clients: {summary['per_second']:g} a second")
        if report.latencies:
            print("  " + ", ".join(f"{name} {summary[f'{name}_ms']:g} ms" for name in ("p50", "p90", "p99", "max")))
        print("  errors: " + (", ".join(f"{count:,} {name}" for name, count in summary["errors"].items()) or "none"))
    if breaches := report.breaches(parsed.max_error_rate, parsed.max_p99_ms):
        raise FatalError(f"The load test failed: {'; '.join(breaches)}.")


def read_bodies(parsed: argparse.Namespace, task: str = task_names.CLASSIFICATION) -> tuple[list[bytes], str]:
    texts: Sequence[Any] = _TEXTS
    if path := parsed.body or parsed.texts:
        content_type = _BY_SUFFIX.get(path.suffix.lower())
        try:
            content = path.read_bytes()
            if parsed.body:
                return [content], content_type or JSON
            if content_type:
                incoming = Incoming({"body": Part(content)}, {"content-type": content_type})
                texts = (
                    parse_request(incoming, Settings(max_body_bytes=len(content), max_texts=len(content))).job().texts
                )
            else:
                texts = [line.strip() for line in re.split("[\r\n]", media.to_text(content, "")) if line.strip()]
        except OSError as error:
            raise FatalError(f"{path} cannot be read: {error.strerror}.") from None
        except RequestError as error:
            raise FatalError(f"{path}: {error.reply}") from None
        if not texts:
            raise FatalError(f"{path} holds no texts.")
    return [json.dumps(task_names.sample_body(task, text)).encode() for text in texts], JSON
