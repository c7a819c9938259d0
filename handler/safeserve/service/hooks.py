"""A user's own input_fn and output_fn, as SageMaker's toolkits define them, around our prediction."""

import ast
import contextlib
import importlib.util
import inspect
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from safeserve.core.errors import FatalError, Kind, RequestError
from safeserve.core.log import log
from safeserve.diagnostics.catalogue import describe
from safeserve.wire import render
from safeserve.wire.formats import media
from safeserve.wire.message import CSV, JSON, TEXT, Incoming, Part, Reply

FILE_NAME = "hooks.py"
TOOLKIT_FILE_NAME = "inference.py"
_STATUS = re.compile(rb'\s*\{\s*"safeserve"\s*:\s*"status"\s*\}\s*')
_importing = threading.Lock()
_LONGEST_IMPORT = 60  # seconds


def find_hooks(code: Path) -> Path | None:
    """In a model's code folder: hooks.py, or else an inference.py. It is only parsed, since it may import anything."""
    for path in (code / FILE_NAME, code / TOOLKIT_FILE_NAME):
        if not path.is_file() or b"safeserve.hosts.toolkit" in path.read_bytes():
            continue
        names = defined_in(path)
        if "transform_fn" in names:
            raise FatalError(
                f"{path} defines transform_fn, which leaves no place for ours. Use input_fn and output_fn."
            )
        for name in sorted(names & {"model_fn", "predict_fn"}):
            log.warning("%s in %s is not used: safeserve loads and runs the model itself", name, path)
        if names & {"input_fn", "output_fn", "*"}:
            return path
    return None


def defined_in(path: Path) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError) as error:
        raise FatalError(f"{path} is not valid Python: {error}.") from None
    return (
        {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        | {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
        | {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    )


class Hooks:
    def __init__(self, path: Path | None, private: bool = False) -> None:
        """With `private`, the modules beside the file are forgotten once it is imported. Other models have theirs."""
        module = None
        if path:
            with _forgetting(path.parent) if private else contextlib.nullcontext():
                module = _import(path)
        self._input, self._output = (_with_context(getattr(module, name, None)) for name in ("input_fn", "output_fn"))
        self.defined = bool(self._input or self._output)

    def before(self, incoming: Incoming) -> Incoming:
        """Whatever input_fn returns is read as a JSON body would be."""
        headers, body = dict(incoming.headers), incoming.parts.get("body")
        if incoming.wants_tokens:
            return incoming
        if body is None or _STATUS.fullmatch(body.content) or headers.get("describe") == "True":
            return incoming._replace(headers=headers | ({"accept": JSON} if self._output else {}))
        if self._input:
            content_type = headers.get("content-type") or body.content_type
            given = (
                media.to_text(body.content, content_type) if content_type in (JSON, CSV, TEXT) else bytes(body.content)
            )
            try:
                value = json.dumps(self._input(given, content_type, incoming.context), default=_plain)
            except (Exception, SystemExit) as error:
                raise RequestError(Kind.INVALID_BODY, f"input_fn raised {type(error).__name__}.", str(error)) from None
            body, headers["content-type"] = Part(value.encode(), JSON), JSON
        if self._output:
            headers["accept"] = JSON
        return incoming._replace(parts=incoming.parts | {"body": body}, headers=headers)

    def after(self, reply: Reply, accept: str, context: Any, limit: int) -> Reply:
        if self._output is None:
            return reply
        accept = JSON if accept in ("", "*/*") else accept
        try:
            body = self._output(json.loads(reply.body), accept, context)
            body, content_type = body if isinstance(body, tuple) else (body, accept)
            if not isinstance(body, bytes | bytearray):
                body = (body if isinstance(body, str) else json.dumps(body, default=_plain)).encode(errors="replace")
        except (Exception, SystemExit) as error:
            raise RequestError(Kind.INTERNAL, f"output_fn raised {type(error).__name__}.", str(error)) from None
        render.check_size(len(body), limit)
        # A host's worker dies of any other header.
        plain = isinstance(content_type, str) and re.fullmatch(r"[ -~]{1,64}", content_type)
        return Reply(200, content_type if plain else "application/octet-stream", bytes(body), warning=reply.warning)


def _plain(value: Any) -> Any:
    """For NumPy's arrays and pandas' series."""
    return value.tolist()


def _with_context(function: Callable[..., Any] | None) -> Callable[[Any, str, Any], Any] | None:
    """A hook may leave out its third argument."""
    if function is None or len(inspect.signature(function).parameters) >= 3:
        return function
    return lambda value, content_type, _: function(value, content_type)


@contextlib.contextmanager
def _forgetting(folder: Path) -> Iterator[None]:
    if not _importing.acquire(timeout=_LONGEST_IMPORT):
        raise FatalError(f"Its hooks cannot be imported, because another model's have taken over {_LONGEST_IMPORT} s.")
    before, path = set(sys.modules), list(sys.path)
    try:
        yield
    finally:
        added = [name for name in list(sys.modules) if name not in before]
        places = {name: getattr(sys.modules[name], "__file__", None) for name in added}
        own = {
            name.partition(".")[0]
            for name, place in places.items()
            if place and Path(os.path.normpath(place)).is_relative_to(folder)
        }
        for name in added:
            if name.partition(".")[0] in own:
                del sys.modules[name]
        sys.path[:] = path
        _importing.release()


def _import(path: Path) -> Any:
    sys.path.append(str(path.parent))  # for its own imports
    spec = importlib.util.spec_from_file_location("safeserve_hooks", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise FatalError(f"{path} cannot be imported: {describe(error)}") from None
    return module
