"""What the plain install can serve, and where its answers come from."""

import contextlib
from typing import NoReturn

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import extras, imports
from safeserve.core.errors import FatalError
from safeserve.core.extras import MissingExtra
from safeserve.core.modes import Backend
from safeserve.core.settings import Settings
from safeserve.diagnostics import driver
from safeserve.engine.heartbeat import Beat
from safeserve.engine.native import backends
from safeserve.engine.native.answers import Answers
from safeserve.engine.native.files import NativeFiles


def answers(files: NativeFiles, settings: Settings, beat: Beat) -> Answers:
    """Those that are stored, or else NumPy's. Raises FatalError."""
    if settings.device == "cuda":
        raise MissingExtra(f"device is set to cuda, and torch is not installed. {extras.remedy('torch')}")
    if settings.device == "auto" and (gpus := driver.gpus()):
        cause = f"The GPU ({gpus[0].name}) cannot be used, since torch is not installed"
        raise MissingExtra(f"{cause}. Set device to cpu, or add torch. {extras.remedy('torch')}")
    if why := backends.why_not(files.checkpoint, settings) or backends.why_not_on_kernels(settings.precision):
        _refuse(files.checkpoint, why)
    if stored := files.carried_answers(Backend.KERNELS) or files.cached_answers(Backend.KERNELS):
        return stored
    recorded = record(files.checkpoint, settings, beat)
    with contextlib.suppress(OSError):  # The next engine records them again.
        files.keep_answers(recorded, Backend.KERNELS)
    return recorded


def record(checkpoint: Checkpoint, settings: Settings, beat: Beat = lambda: None) -> Answers:
    if checkpoint.adapter:
        raise MissingExtra(f"{checkpoint.adapter.folder} holds an adapter. {extras.remedy('adapters')}")
    try:
        with imports.quickly():  # transformers imports its classes as they are used.
            from safeserve.engine.native import reference

            return reference.record(checkpoint, settings, beat)
    except NotImplementedError as error:
        _refuse(checkpoint, str(error))
    except FloatingPointError:
        raise FatalError(
            "The model's output is not finite for an ordinary text. Its weights probably hold NaN."
        ) from None
    except (ValueError, IndexError, TypeError) as error:  # NumPy's, for sizes that do not fit each other
        raise FatalError(f"{checkpoint.root} cannot be run as its config.json describes it: {error}") from None


def _refuse(checkpoint: Checkpoint, why: str) -> NoReturn:
    if handover := checkpoint.handover:
        line = extras.install_line(handover.package)
        raise MissingExtra(f"{checkpoint.root} needs {handover.package}, because {handover.reason}. Run: {line}")
    raise MissingExtra(f"The mode native cannot run {checkpoint.root}: {why}. {extras.remedy('torch')}") from None
