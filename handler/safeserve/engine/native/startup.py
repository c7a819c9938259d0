"""Starts an engine in the mode native, for an encoder or a generator, from its reference's answers."""

import contextlib
import dataclasses
from collections.abc import Callable

from safeserve.cache import store
from safeserve.checkpoint import folder, identity
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import extras, machine, modes, tolerances
from safeserve.core.errors import Failure, FatalError
from safeserve.core.modes import Backend
from safeserve.core.settings import Settings
from safeserve.core.tolerances import Deviation
from safeserve.diagnostics import driver, remedies, stack
from safeserve.engine import memory, probing
from safeserve.engine.heartbeat import Beat
from safeserve.engine.loop import Started
from safeserve.engine.native import backends, without_torch
from safeserve.engine.native.answers import Answers, EncoderAnswers
from safeserve.engine.native.encoder import NativeEncoderModel
from safeserve.engine.native.files import NativeFiles
from safeserve.engine.native.generator import NativeGeneratorModel
from safeserve.engine.native.kernels import library
from safeserve.engine.native.loading import NativeModel, NativeSetup
from safeserve.ipc.messages import NOTHING_STORED, ModelInfo, ModelSpec, Plan, PrecisionTrial, Ready, StartupReport

_DAMAGED = Failure("its stored answers are damaged", "Check the cache's disk.", stale=True)


def start(model: ModelSpec, plan: Plan, beat: Beat) -> Started:
    memory.keep_freed_blocks()
    report, settings = plan.startup_report, model.settings
    with identity.unchanged(report.identity if report else identity.Identity()):
        checkpoint = folder.inspect(model.folder).under(settings)
    if report is None and (backends.why_not(checkpoint, settings) or (settings.device == "auto" and driver.gpus())):
        raise probing.Rejected(NOTHING_STORED)
    found = report.identity if report else identity.take(checkpoint)

    with identity.unchanged(found):
        identity.check_no_new_files(found, checkpoint)
        files = NativeFiles(checkpoint, found, settings)
        backend, answers = _following(report, settings, files, beat) if report else _on_its_own(settings, files, beat)
        setup = _set_up(model, report, checkpoint, files, answers, backend, beat)
        # A replacement keeps its forerunner's precision, and torch's operations take the stock model's.
        settled = plan.info or (report.info if report and backend is Backend.TORCH else None)
        loaded, info = _load_as_settled(setup, settled, plan) if settled else _choose_precision(setup, plan)
    info = dataclasses.replace(info, proof=answers.proof)
    ready = Ready(
        report or _report(setup, info, found), slowest_step=loaded.slowest_step, info=info, gpu=loaded.device.usage()
    )
    return Started(loaded.scheduler(), ready, loaded.set_threads)


def start_on_numpy(
    model: ModelSpec,
    report: StartupReport | None,
    beat: Beat,
    lacking: Failure,
    obtain: Callable[[NativeFiles], Answers | None],
) -> Started | None:
    """The eager mode with no stock model, so that a fault in the kernels has a way out. `lacking` says why."""
    settings = model.settings
    with identity.unchanged(report.identity if report else identity.Identity()):
        checkpoint = folder.inspect(model.folder).under(settings)
    found = report.identity if report else identity.take(checkpoint)
    with identity.unchanged(found):
        identity.check_no_new_files(found, checkpoint)
        files = NativeFiles(checkpoint, found, settings)
        if not (answers := obtain(files)):
            return None
        setup = _set_up(model, report, checkpoint, files, answers, Backend.NUMPY, beat)
        loaded = _load(dataclasses.replace(setup, stands_in=True), "float32")
        loaded.prove(tolerances.FLOAT32, waiting=bool(report), thorough=False)
    obstacles = [lacking]
    if why := backends.why_not_on_kernels(settings.precision) if library.best_library() else library.why_no_library():
        obstacles.append(Failure(why, remedies.NO_ACTION, modes.Need.NATIVE))
    info = loaded.describe()
    warnings = [*info.warnings, f"{lacking.cause}, so the eager mode runs on NumPy."]
    info = dataclasses.replace(info, warnings=warnings, proof=answers.proof)
    report = dataclasses.replace(
        _report(setup, info, found), obstacles=obstacles, backend=None if why else Backend.KERNELS, without_torch=False
    )
    return Started(loaded.scheduler(), Ready(report, slowest_step=loaded.slowest_step), loaded.set_threads)


def _set_up(
    model: ModelSpec,
    report: StartupReport | None,
    checkpoint: Checkpoint,
    files: NativeFiles,
    answers: Answers,
    backend: Backend,
    beat: Beat,
) -> NativeSetup:
    settings = model.settings
    return NativeSetup(
        checkpoint,
        settings,
        answers,
        files,
        answers.proven_tokenizer(),
        backend,
        threads=report.threads if report else machine.thread_count(settings.threads, settings.workers),
        beat=beat,
        device=report.device if report else "cpu",
        gpu=model.gpu,
        budgets=report.info.budgets if report else None,
    )


def _following(report: StartupReport, settings: Settings, files: NativeFiles, beat: Beat) -> tuple[Backend, Answers]:
    assert report.backend
    if not extras.has_torch():
        return report.backend, without_torch.answers(files, settings, beat)
    answers = files.cached_answers(report.backend) or files.carried_answers(report.backend)
    if answers is None or answers.proof != report.info.proof:
        raise probing.Rejected(_DAMAGED)
    return report.backend, answers


def _on_its_own(settings: Settings, files: NativeFiles, beat: Beat) -> tuple[Backend, Answers]:
    """No eager engine has run. Raises Rejected where one has to, or would do better."""
    if not extras.has_torch():
        with contextlib.suppress(FatalError):  # The eager engine meets the same error, and reports it.
            backend = Backend.KERNELS if library.best_library() else Backend.NUMPY
            return backend, without_torch.answers(files, settings, beat)
    elif library.best_library() and not backends.why_not_on_kernels(settings.precision):
        answers = files.cached_answers(Backend.KERNELS) or files.carried_answers(Backend.KERNELS)
        if answers and answers.proof == modes.STOCK_PROOF:
            return Backend.KERNELS, answers
    raise probing.Rejected(NOTHING_STORED)


def _load(setup: NativeSetup, precision: str) -> NativeModel:
    stored = setup.answers.outputs
    if setup.backend is Backend.TORCH:
        from safeserve.engine.native.on_torch.encoder import TorchEncoderModel
        from safeserve.engine.native.on_torch.generator import TorchGeneratorModel

        if isinstance(stored, EncoderAnswers):
            return TorchEncoderModel(setup, stored, precision)
        return TorchGeneratorModel(setup, stored, precision)
    if isinstance(stored, EncoderAnswers):
        return NativeEncoderModel(setup, stored, precision)
    return NativeGeneratorModel(setup, stored, precision)


def _load_as_settled(setup: NativeSetup, settled: ModelInfo, plan: Plan) -> tuple[NativeModel, ModelInfo]:
    loaded, first = _load(setup, settled.precision), plan.info is None
    loaded.prove(tolerances.widened(settled.precision, settled.rounding), waiting=not first, thorough=first)
    warnings = list(dict.fromkeys([*settled.warnings, *loaded.warnings]))
    layout = loaded.describe().layout
    return loaded, dataclasses.replace(
        settled, layout=layout, layout_reason=None, attention=loaded.attention, warnings=warnings
    )


def _choose_precision(setup: NativeSetup, plan: Plan) -> tuple[NativeModel, ModelInfo]:
    """The first that stays within its limits: the one that was asked for, the one that suits the model, or float32."""
    asked = setup.settings.precision
    lower = [] if asked == "float32" else [asked, setup.answers.precision]
    lower = [each for each in dict.fromkeys(lower) if each in tolerances.INTEGERS and setup.backend is Backend.KERNELS]
    trials: list[PrecisionTrial] = []
    for precision in [*lower, "float32"]:
        loaded = _load(setup, precision)
        try:
            error = loaded.prove(tolerances.OF_PRECISION[precision], waiting=False, thorough=plan.timed)
            break
        except (probing.Rejected, FloatingPointError) as failure:
            if precision == "float32":
                raise
            trials.append(PrecisionTrial(precision, "failed", cause=probing.as_failure(failure).cause))
            del loaded  # frees its weights before the next are laid out
    if precision != "float32":
        trials.append(PrecisionTrial(precision, "passed", *Deviation(*(float(f"{each:.3g}") for each in error))))
    info = loaded.describe()
    warnings = info.warnings + probing.precision_warnings(asked, trials, precision)
    return loaded, dataclasses.replace(info, precisions=trials, warnings=warnings, rounding=error)


def _report(setup: NativeSetup, info: ModelInfo, found: identity.Identity) -> StartupReport:
    root = store.chosen_root(setup.settings.cache_dir)
    slow = setup.backend is Backend.NUMPY and not library.best_library()
    return StartupReport(
        info=info,
        device="cpu",
        threads=setup.threads,
        stack=dataclasses.asdict(stack.read(None, (), root, store.problem_with(root))),
        obstacles=[],
        warnings=[f"The model runs on NumPy, in float32, because {library.why_no_library()}."] if slow else [],
        cache_folders=[],
        room_for_two=True,
        identity=found,
        backend=setup.backend,
        without_torch=True,
    )
