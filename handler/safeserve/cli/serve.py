"""Serve models on TorchServe, MMS or the built-in server, in the foreground."""

import argparse
import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from safeserve.archives.source import name_of, open_model
from safeserve.cli import flags, report
from safeserve.core import task_names
from safeserve.core.errors import FatalError
from safeserve.core.log import log
from safeserve.core.settings import KEY_VARIABLE
from safeserve.hosts.manifest import model_name
from safeserve.launcher.address import LOOPBACK, Address, free_port
from safeserve.launcher.jvm import SERVERS
from safeserve.launcher.launcher import Launcher

if TYPE_CHECKING:
    from safeserve.builtin.models import Models

_BUILTIN = "builtin"
_BUILTIN_FLAGS = ("model_store", "memory_limit", "api_key", "ssl_certfile", "ssl_keyfile")


def _port(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 65535:
        raise argparse.ArgumentTypeError("must be from 1 to 65535")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [[NAME=]MODEL ...] [options]"
    parser.add_argument("models", metavar="MODEL", nargs="*", help=f"{flags.MODEL_HELP} (default: $HF_MODEL_ID, or .)")
    group = parser.add_argument_group("server")
    group.add_argument("--server", choices=[*SERVERS, _BUILTIN], help="default: torchserve; builtin needs no Java")
    group.add_argument("--port", type=_port, default=8080, metavar="N", help="default: 8080")
    group.add_argument(
        "--bind", default=LOOPBACK, metavar="ADDR", help=f"the address to listen on (default: {LOOPBACK})"
    )
    group.add_argument("--name", help="the NAME in /predictions/NAME (default: the model's folder or file)")
    group.add_argument(
        "--metrics-port",
        type=_port,
        metavar="N",
        help="serve TorchServe's metrics on ADDR (default: a free port on loopback)",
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
    flags.add_settings(parser)


def run(parsed: argparse.Namespace) -> int:
    in_environment = os.environ.pop(KEY_VARIABLE, None)  # No engine, hook or compiler needs it.
    key = in_environment if parsed.api_key is None else parsed.api_key
    needs = [f"--{name.replace('_', '-')}" for name in _BUILTIN_FLAGS if getattr(parsed, name) is not None]
    needs += [KEY_VARIABLE] if in_environment is not None else []
    needs += ["More than one model"] if len(parsed.models) > 1 else []
    multi_model = os.environ.get("SAGEMAKER_MULTI_MODEL", "").lower() == "true"
    server = parsed.server or (_BUILTIN if needs or (multi_model and not parsed.models) else "torchserve")
    if needs and server != _BUILTIN:
        raise FatalError(f"{needs[0]} needs the built-in server. Leave --server {server} out.")
    may_have_none = server == _BUILTIN and (parsed.model_store or multi_model)
    models = _by_name(parsed.models or ([] if may_have_none else [os.environ.get("HF_MODEL_ID") or "."]), parsed.name)
    address = Address(parsed.bind.strip("[]"), parsed.port)
    if server == _BUILTIN:
        _run_builtin(parsed, models, address, key, multi_model)
    else:
        [(name, model)] = models.items()
        _run_on_java(parsed, server, name, model, address)
    return 0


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
    on_mms = server == "mms"
    if on_mms and parsed.metrics_port:
        raise FatalError("MMS has no Prometheus endpoint. Leave --metrics-port out, or use TorchServe.")
    if on_mms and parsed.port > 32767:
        raise FatalError("MMS takes no port above 32767. Choose a lower one.")
    if parsed.metrics_port == parsed.port:
        raise FatalError("--metrics-port must differ from --port.")
    if parsed.metrics_port:
        metrics = Address(inference.host, parsed.metrics_port)
    else:
        metrics = Address(LOOPBACK, free_port(parsed.port + 2))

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
    parsed: argparse.Namespace, models: dict[str, str], address: Address, key: str | None, multi_model: bool
) -> None:
    from safeserve.builtin import server  # The other commands start sooner without its libraries.

    if key is not None and not re.fullmatch(r"[!-~]+", key := key.strip()):
        raise FatalError("The API key must not be empty, and may hold only ASCII letters, digits and punctuation.")
    if parsed.metrics_port:
        raise FatalError("The built-in server has its metrics at /metrics, on --port. Leave --metrics-port out.")
    if parsed.ssl_keyfile and not parsed.ssl_certfile:
        raise FatalError("--ssl-keyfile needs --ssl-certfile.")
    store, model_root = parsed.model_store, None
    if store and not store.is_dir():
        raise FatalError(f"The model store {store} is not a folder.")
    if multi_model:
        store, model_root = None, store or Path(os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"), "models")
    progress = report.ServerProgress()

    def url(place: Address) -> str:
        return place.url.replace("http", "https", 1) if parsed.ssl_certfile else place.url

    def on_open(served: "Models") -> None:
        on_look(served)
        log.info("serving on %s, with metrics at %s/metrics", url(address), url(address))
        if not key and not address.is_loopback:
            log.warning("there is no --api-key, so anyone who can reach %s can use the models", url(address))
        if model := next((each for each in served if each.version), None):
            _print_example(url(address.local), model.name, model.status()["task"], needs_key=bool(key))

    def on_look(served: "Models") -> None:
        """With many models, each one's log lines have to do."""
        if served.single and (instances := served.memory.instances) and instances[0].status:
            progress(instances[0].status)

    for model in models.values():
        log.info("loading %s", model)
    options = server.Options(
        models=models,
        flags=flags.given(parsed),
        address=address,
        store=store,
        model_root=model_root,
        memory_limit=parsed.memory_limit,
        key=key,
        certificate=parsed.ssl_certfile,
        private_key=parsed.ssl_keyfile,
    )
    server.run(options, on_open, on_look)


def _print_example(url: str, name: str, task: str, needs_key: bool = False) -> None:
    headers = "-H 'Content-Type: application/json'"
    if needs_key:
        headers += f' -H "Authorization: Bearer ${KEY_VARIABLE}"'
    body = json.dumps(task_names.sample_body(task, "How to create policy?"))
    print(f"\n  curl {url}/predictions/{quote(name)} {headers} -d '{body}'\n", flush=True)
