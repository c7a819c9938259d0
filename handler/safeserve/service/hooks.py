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

from safeserve.checkpoint.archive import is_packaged
from safeserve.core.errors import FatalError, Kind, RequestError
from safeserve.core.log import log
from safeserve.diagnostics.catalogue import describe
from safeserve.service.hook_state import may_share_state, sets_a_global
from safeserve.wire import render
from safeserve.wire.formats import media
from safeserve.wire.message import CSV, JSON, TEXT, Incoming, Part, Reply

FILE_NAME = "hooks.py"
TOOLKIT_FILE_NAME = "inference.py"
_HOOKS = {"input_fn", "output_fn", "*"}  # An import of everything may bring them.
_STATUS = re.compile(rb'\s*\{\s*"safeserve"\s*:\s*"status"\s*\}\s*')
_importing = threading.Lock()
_LONGEST_IMPORT = 60  # seconds


def hook_files(code: Path) -> list[Path]:
    """Those of a model's code folder that are its user's. They are only parsed, since they may import anything."""
    paths = (code / FILE_NAME, code / TOOLKIT_FILE_NAME)
    return [path for path in paths if path.is_file() and b"safeserve.hosts.toolkit" not in path.read_bytes()]


def find_hooks(code: Path) -> Path | None:
    """hooks.py, or else an inference.py. Refuses a file with a part that could change an answer and would not run."""
    for path in hook_files(code):
        names = defined_in(path)
        if "transform_fn" in names:
            raise FatalError(
                f"{path} defines transform_fn, which leaves no place for ours. Use input_fn and output_fn."
            )
        if not is_packaged(code.parent):  # An archive has answered without these since it was made.
            _refuse_dropped_parts(path, names)
        for name in sorted(names & {"model_fn", "predict_fn"}):
            log.warning("%s in %s is not used: safeserve loads and runs the model itself", name, path)
        if names & _HOOKS:
            return path
    return None


def _refuse_dropped_parts(path: Path, names: set[str]) -> None:
    if "predict_fn" in names:
        raise FatalError(
            f"{path} defines predict_fn, and safeserve runs the model itself, so any rule in it would be lost. Move "
            "its rules into input_fn or output_fn. Then, or if it only calls the model, delete predict_fn."
        )
    if names & _HOOKS and sets_a_global(path, "model_fn"):
        raise FatalError(
            f"model_fn in {path} sets a global variable, and safeserve does not call it. Set what the hooks need at "
            "the top of the file, and delete model_fn."
        )


def defined_in(path: Path, beside: bool = True) -> set[str]:
    """With `beside`, also what it takes from another file there by `import *`."""
    names = set()
    for node in _nodes(path):
        match node:
            case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
            case ast.alias():
                names.add(node.asname or node.name)
            case ast.ImportFrom(module=module, names=[ast.alias(name="*")]) if beside:
                names.update(*(defined_in(other, beside=False) for other in path.parent.glob(f"{module}.py")))
    return names


def _nodes(path: Path) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError) as error:
        raise FatalError(f"{path} is not valid Python: {error}.") from None


class Hooks:
    def __init__(self, path: Path | None, private: bool = False) -> None:
        """With `private`, the modules beside the file are forgotten once it is imported. Other models have theirs."""
        module, self.one_at_a_time = None, False
        if path:
            with _forgetting(path.parent) if private else contextlib.nullcontext():
                module = _import(path)
                self.one_at_a_time = may_share_state(module, path)
        if self.one_at_a_time:
            log.info("requests run one at a time, since input_fn may leave a value for output_fn outside the context")
        self._input, self._output = (_with_context(getattr(module, name, None)) for name in ("input_fn", "output_fn"))
        self.defined = bool(self._input or self._output)

    def apply_to(self, incoming: Incoming) -> bool:
        """Not to a request for the status, or for tokens."""
        body = incoming.parts.get("body")
        for_status = incoming.wants_status or (body and _STATUS.fullmatch(body.content))
        return self.defined and not incoming.wants_tokens and not for_status

    def before(self, incoming: Incoming) -> Incoming:
        """Whatever input_fn returns is read as a JSON body would be."""
        if not self.apply_to(incoming):
            return incoming
        if self._output:
            incoming = incoming._replace(rules=incoming.rules._replace(accept=JSON))
        if self._input is None or (body := incoming.parts.get("body")) is None:
            return incoming
        content_type = incoming.headers.get("content-type") or body.content_type
        given: str | bytes
        if incoming.value is not None:
            given, content_type = json.dumps(incoming.value, ensure_ascii=False, separators=(",", ":")), JSON
        elif content_type in (JSON, CSV, TEXT):
            given = media.to_text(body.content, content_type)
        else:
            given = bytes(body.content)
        try:
            returned = json.dumps(self._input(given, content_type, incoming.context), default=_plain)
        except (Exception, SystemExit) as error:
            raise RequestError(Kind.INVALID_BODY, f"input_fn raised {type(error).__name__}.", str(error)) from None
        parts, headers = (
            incoming.parts | {"body": Part(returned.encode(), JSON)},
            incoming.headers | {"content-type": JSON},
        )
        return incoming._replace(parts=parts, headers=headers, value=None)

    def after(self, reply: Reply, accept: str, context: Any, limit: int) -> Reply:
        if self._output is None:
            return reply
        accept = JSON if accept in ("", "*/*") else accept
        try:
            body = self._output(json.loads(reply.body), accept, context)
            body, content_type = body if isinstance(body, tuple) else (body, accept)
            if not isinstance(body, bytes | bytearray):
                text = body if isinstance(body, str) else json.dumps(body, default=_plain)
                body = media.replace_lone_surrogates(text).encode()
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
