"""`safeserve.load`, and what it returns."""

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from safeserve.archives.source import open_model
from safeserve.hosts.local.session import Session
from safeserve.wire.message import JSON, RouteRules


class Model:
    """A loaded model. Several threads may use it at once, and their texts then share forward passes."""

    def __init__(self, session: Session, release: Callable[[], None]) -> None:
        self._session, self._release = session, release
        atexit.register(self._release)
        # The collector may run on the supervisor's own thread, which cannot wait for itself.
        self._finalizer = weakref.finalize(self, _in_background, self._release)
        self._finalizer.atexit = False

    def predict(self, inputs: Any, **parameters: Any) -> Any:
        """What a server would reply to {"inputs": inputs, "parameters": parameters}, as Python values.

        Raises RequestError, whose `kind` and message name the cause. The model goes on serving.
        """
        return self._session.ask({"inputs": inputs, "parameters": parameters}, RouteRules(accept=JSON))

    def status(self) -> dict[str, Any]:
        """The status that a server gives: the mode, the precision, what was tried, and more."""
        return self._session.status()

    def close(self) -> None:
        """Ends the model's processes. They also end with the program, however it ends."""
        self._finalizer.detach()
        self._release()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load(model: str | os.PathLike[str], **settings: Any) -> Model:
    """Starts a model in processes of its own, with a server's ladder, bounds and recovery.

    `model` is a folder, a .mar or .tar.gz (also as s3://...), or a Hugging Face Hub id. The keywords are settings,
    such as precision="int8". Returns once the model has answered, or raises FatalError.
    """
    flags = {"profile": "pipeline"} | settings
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(open_model(os.fspath(model), flags))
        session = stack.enter_context(contextlib.closing(Session(source, flags)))
        return Model(session, stack.pop_all().close)


def _in_background(release: Callable[[], None]) -> None:
    threading.Thread(target=release, name="safeserve-close").start()
