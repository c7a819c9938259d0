"""Serve models on the built-in server, TorchServe or MMS, in the foreground."""

import argparse
import contextlib
import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from safeserve.archives.source import name_of, open_model
from safeserve.cli import flags
from safeserve.cli.serve_config import Config
from safeserve.core import imports, task_names
from safeserve.core.errors import FatalError
from safeserve.core.log import json_log, log
from safeserve.core.settings import KEY_VARIABLE, SERVER_VARIABLE, layered
from safeserve.hosts.address import LOOPBACK, Address, free_port
from safeserve.hosts.jvm.command import SERVERS
from safeserve.hosts.jvm.manifest import model_name
from safeserve.supervisor import processes

if TYPE_CHECKING:
    from safeserve.hosts.builtin.models import Models

_BUILTIN = "builtin"
_BUILTIN_FLAGS = (
    *("config", "model_store", "memory_limit", "api_key", "ssl_certfile", "ssl_keyfile"),
    *("cors_origin", "allowed_host", "access_log", "log_format"),
)
_PORT = 8080


def _port(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 65535:
        raise argparse.ArgumentTypeError("must be from 1 to 65535")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [[NAME=]MODEL ...] [options]"
    parser.add_argument("models", metavar="MODEL", nargs="*", help=f"{flags.MODEL_HELP} (default: $HF_MODEL_ID, or .)")
    text = "YAML with these flags, and each model's own settings"
    parser.add_argument("--config", type=Path, metavar="FILE", help=text)
    _add_server_flags(parser)
    flags.add_settings(parser)


def _add_server_flags(parser: argparse.ArgumentParser) -> None:
    """None has a default here, so that one which is not given can come from the file."""
    group = parser.add_argument_group("server")
    group.add_argument("--server", choices=[_BUILTIN, *SERVERS], help=f"default: ${SERVER_VARIABLE}, or builtin")
    group.add_argument("--port", type=_port, metavar="N", help=f"default: {_PORT}")
    group.add_argument("--bind", metavar="ADDR", help=f"the address to listen on (default: {LOOPBACK})")
    group.add_argument("--name", help="the NAME in /predictions/NAME (default: the model's folder or file)")
    group.add_argument(
        "--metrics-port",
        type=_port,
        metavar="N",
        help="serve /metrics on this port of ADDR too",
    )
    group = parser.add_argument_group(
        "built-in server", "Each of these implies --server builtin, as several models do."
    )
    group.add_argument("--model-store", type=Path, metavar="DIR", help="serve each folder and archive in DIR")
    group.add_argument(
        "--memory-limit",
        type=flags.size,
        metavar="SIZE",
        help="like 4GiB; evicts idle models (default: 80%% of the free)",
    )
    group.add_argument("--api-key", metavar="KEY", help=f"callers must send this bearer key (default: ${KEY_VARIABLE})")
    group.add_argument("--ssl-certfile", metavar="FILE", help="serve HTTPS with this certificate")
    group.add_argument("--ssl-keyfile", metavar="FILE", help="its private key, if that is in another file")
    text = "let pages from this origin call it, like https://app.example.com; can be repeated"
    group.add_argument("--cors-origin", action="append", metavar="ORIGIN", help=text)
    text = "answer only to localhost and this Host, like models.example.com; can be repeated"
    group.add_argument("--allowed-host", action="append", metavar="NAME", help=text)
    text = "log a line for each request"
    group.add_argument("--access-log", action=argparse.BooleanOptionalAction, help=text)
    group.add_argument("--log-format", type=str.lower, choices=["text", "json"], help="default: text")


def run(parsed: argparse.Namespace) -> int:
    with contextlib.ExitStack() as stack:
        if in_json := parsed.log_format == "json":
            stack.enter_context(json_log())
        config = _apply_config(parsed) if parsed.config else None
        if parsed.log_format == "json" and not in_json:
            stack.enter_context(json_log())
        _serve(parsed, config)
    return 0


def _apply_config(parsed: argparse.Namespace) -> Config:
    """The command line outranks the file."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    _add_server_flags(parser)
    config = Config(parsed.config, parser)
    for name, own in config.own_settings.items():
        config.own_settings[name] = layered(own, flags.given(parsed))
    for name, value in config.flags.items():
        if getattr(parsed, name) is None:
            setattr(parsed, name, value)
    vars(parsed).update(layered(config.settings, flags.given(parsed)))
    parsed.models += [f"{name}={model}" for name, model in config.models.items()]
    return config


def _serve(parsed: argparse.Namespace, config: Config | None) -> None:
    in_environment = os.environ.pop(KEY_VARIABLE, None)  # No engine, hook or compiler needs it.
    key = in_environment if parsed.api_key is None else parsed.api_key
    needs = [f"--{name.replace('_', '-')}" for name in _BUILTIN_FLAGS if getattr(parsed, name) is not None]
    needs += [KEY_VARIABLE] if in_environment is not None else []
    needs += ["More than one model"] if len(parsed.models) > 1 else []
    multi_model = os.environ.get("SAGEMAKER_MULTI_MODEL", "").lower() == "true"
    server = parsed.server or (_BUILTIN if needs or (multi_model and not parsed.models) else _usual_server())
    if needs and server != _BUILTIN:
        raise FatalError(f"{needs[0]} needs the built-in server. Leave --server {server} out.")
    may_have_none = server == _BUILTIN and (parsed.model_store or multi_model)
    models = _by_name(parsed.models or ([] if may_have_none else [os.environ.get("HF_MODEL_ID") or "."]), parsed.name)
    address = Address((parsed.bind or LOOPBACK).strip("[]"), parsed.port or _PORT)
    if parsed.metrics_port == address.port:
        raise FatalError("--metrics-port must differ from --port.")
    if server == _BUILTIN:
        own_flags = config.own_settings if config else {}
        if not may_have_none and (unknown := own_flags.keys() - models.keys()):
            raise FatalError(f"In {parsed.config}, {min(unknown)} has no `model`, and there is no model store.")
        with processes.starting_early():
            _run_builtin(parsed, models, own_flags, address, key, multi_model)
    else:
        [(name, model)] = models.items()
        _run_on_java(parsed, server, name, model, address)


def _usual_server() -> str:
    server = os.environ.get(SERVER_VARIABLE, "").strip().lower() or _BUILTIN
    if server != _BUILTIN and server not in SERVERS:
        raise FatalError(f"{SERVER_VARIABLE} must be {_BUILTIN}, {' or '.join(SERVERS)}; got {server!r}.")
    return server


def _by_name(given: list[str], name_flag: str | None) -> dict[str, str]:
    if name_flag and len(given) != 1:
        raise FatalError("--name is for one model. Write NAME=MODEL for each of several.")
    models: dict[str, str] = {}
    for each in given:
        named = re.fullmatch(r"([^/=]+)=(.+)", each)
        if named and not Path(each).exists():  # A training run's folder may be called lr=0.1.
            name, model = model_name(name_flag or named[1]), named[2]
        else:
            name, model = model_name(name_flag or name_of(each)), each
        if name in models:
            raise FatalError(
                f"{models[name]} and {model} would both be called {name}. Write NAME=MODEL for one of them."
            )
        models[name] = model
    return models


def _run_on_java(parsed: argparse.Namespace, server: str, name: str, model: str, inference: Address) -> None:
    from safeserve.cli import report
    from safeserve.hosts.jvm.launcher import Launcher

    on_mms = server == "mms"
    if on_mms and parsed.metrics_port:
        raise FatalError("MMS has no Prometheus endpoint. Leave --metrics-port out, or use another server.")
    if on_mms and inference.port > 32767:
        raise FatalError("MMS takes no port above 32767. Choose a lower one.")
    if parsed.metrics_port:
        metrics = Address(inference.host, parsed.metrics_port)
    else:
        metrics = Address(LOOPBACK, free_port(inference.port + 2))

    def on_open() -> None:
        log.info("serving on %s%s", inference.url, "" if on_mms else f", with metrics at {metrics.url}/metrics")
        if not inference.is_loopback:
            log.warning("token auth is off, so anyone who can reach %s can use the model", inference.url)
        _print_example(inference.local.url, name, chosen.get("task", source.checkpoint.task))

    with open_model(model, flags.given(parsed)) as source:
        chosen = source.checkpoint.chosen(os.environ, flags.given(parsed))
        launcher = Launcher(SERVERS[server], source.checkpoint, name, chosen, inference, metrics, not source.fixed)
        log.info("loading %s", model)
        launcher.run(on_open, report.ServerProgress())


def _run_builtin(
    parsed: argparse.Namespace,
    models: dict[str, str],
    own_flags: dict[str, dict[str, str]],
    address: Address,
    key: str | None,
    multi_model: bool,
) -> None:
    with imports.quickly():  # Only now, so that the fork server has not waited for them.
        from safeserve.cli import report
        from safeserve.hosts.builtin import guard, server
        from safeserve.hosts.builtin.options import Options

    if parsed.ssl_keyfile and not parsed.ssl_certfile:
        raise FatalError("--ssl-keyfile needs --ssl-certfile.")
    store, model_root = parsed.model_store, None
    if store and not store.is_dir():
        raise FatalError(f"The model store {store} is not a folder.")
    if multi_model:
        store, model_root = None, store or Path(os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"), "models")
    metrics = Address(address.host, parsed.metrics_port or address.port)
    for_people = parsed.log_format != "json"
    progress = report.ServerProgress() if for_people else report.StartReporter()

    def url(place: Address) -> str:
        return place.url.replace("http", "https", 1) if parsed.ssl_certfile else place.url

    def on_open(served: "Models") -> None:
        on_look(served)
        log.info("serving on %s, with metrics at %s/metrics", url(address), url(metrics))
        if not key and not address.is_loopback:
            log.warning("there is no --api-key, so anyone who can reach %s can use the models", url(address))
        if for_people and (model := next((each for each in served if each.version), None)):
            _print_example(url(address.local), model.name, model.status()["task"], needs_key=bool(key))

    def on_look(served: "Models") -> None:
        """With many models, each one's log lines have to do."""
        if served.single and (instances := served.memory.instances) and instances[0].status:
            progress(instances[0].status)

    options = Options(
        models=models,
        flags=flags.given(parsed),
        own_flags=own_flags,
        store=store,
        model_root=model_root,
        memory_limit=parsed.memory_limit,
        key_digest=guard.digest_of(key),
        loopback=address.is_loopback,
        allowed_hosts=guard.host_names(parsed.allowed_host or ()),
        cors_origins=guard.origins(parsed.cors_origin or ()),
        access_log=bool(parsed.access_log),
        metrics_port=parsed.metrics_port,
    )
    for model in models.values():
        log.info("loading %s", model)
    server.run(options, server.Port(address, parsed.ssl_certfile, parsed.ssl_keyfile), on_open, on_look)


def _print_example(url: str, name: str, task: str, needs_key: bool = False) -> None:
    headers = "-H 'Content-Type: application/json'"
    if needs_key:
        headers += f' -H "Authorization: Bearer ${KEY_VARIABLE}"'
    body = json.dumps(task_names.sample_body(task, "How to create policy?"))
    print(f"\n  curl {url}/predictions/{quote(name)} {headers} -d '{body}'\n", flush=True)
