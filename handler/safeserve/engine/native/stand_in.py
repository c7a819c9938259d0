"""The eager mode on NumPy, where there is no torch, or transformers is too old to load the stock model."""

from safeserve.cache import prebuilt
from safeserve.checkpoint import folder
from safeserve.core import extras
from safeserve.core.errors import Failure
from safeserve.core.modes import Backend, Need
from safeserve.diagnostics import driver, stack
from safeserve.engine.heartbeat import Beat
from safeserve.engine.loop import Started
from safeserve.engine.native import backends, startup, without_torch
from safeserve.engine.native.answers import Answers
from safeserve.engine.native.files import NativeFiles
from safeserve.ipc.messages import ModelSpec, StartupReport


def for_torch(model: ModelSpec, report: StartupReport | None, beat: Beat) -> Started:
    lacking = Failure("torch is not installed", extras.remedy("torch"), Need.NETWORK)
    started = startup.start_on_numpy(
        model, report, beat, lacking, lambda files: without_torch.answers(files, model.settings, beat)
    )
    assert started
    return started


def for_transformers(model: ModelSpec, report: StartupReport | None, beat: Beat) -> Started | None:
    """After the stock model has failed to load. None unless a newer transformers has packed it, with its answers."""
    settings, installed = model.settings, stack.installed_version("transformers") or "0"
    if settings.device == "cuda" or (settings.device == "auto" and driver.gpus()):
        return None
    checkpoint = folder.inspect(model.folder).under(settings)
    if backends.why_not(checkpoint, settings) or not (checkpoint.code / prebuilt.NATIVE_FOLDER).is_dir():
        return None

    def if_newer(files: NativeFiles) -> Answers | None:
        answers = files.carried_answers(Backend.NUMPY)
        packed_by = answers.config.get("transformers_version") if answers else None
        return answers if stack.release(installed) < stack.release(packed_by) else None

    lacking = Failure(f"transformers {installed} cannot load this model", "Upgrade transformers.", Need.NETWORK)
    return startup.start_on_numpy(model, report, beat, lacking, if_newer)
