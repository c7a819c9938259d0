"""Starts an engine in the mode native, without torch, from the stock model's stored answers."""

import dataclasses
import platform
import shutil
from collections.abc import Callable

from safeserve.cache import store
from safeserve.checkpoint import folder, identity
from safeserve.checkpoint.families import why_generator_is_not_native, why_not_native
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import machine, modes, tolerances
from safeserve.core.errors import Failure
from safeserve.core.layouts import PACKED
from safeserve.core.settings import Settings
from safeserve.diagnostics import driver, remedies, stack
from safeserve.engine import memory, probing
from safeserve.engine.encoder import info
from safeserve.engine.encoder.scheduler import Scheduler
from safeserve.engine.heartbeat import Beat
from safeserve.engine.kernels import build, panels
from safeserve.engine.native import probe
from safeserve.engine.native.answers import Answers
from safeserve.engine.native.encoder import NativeEncoder, NativeRunner
from safeserve.engine.native.files import NativeFiles
from safeserve.ipc.messages import NOTHING_STORED, ModelSpec, Plan, PrecisionTrial, Ready, StartupReport
from safeserve.tasks.load import load_task

_TOKENS_PER_THREAD, _MOST_TOKENS = 256, 1024  # in a forward pass, so that a layer's arrays stay near the cores
_serving: list[NativeEncoder] = []


def obstacle(checkpoint: Checkpoint, device: str, precision: str) -> Failure | None:
    if checkpoint.generates:
        cause = why_generator_is_not_native(checkpoint)
    elif cause := why_not_native(checkpoint):
        pass
    elif device == "cuda":
        cause = "on a GPU it has no int8" if precision == "int8" else None
    elif not build.levels_here():
        cause = "it needs a CPU with AVX2, or an Arm CPU with dot products"
    elif precision not in probe.PRECISIONS:
        cause = f"it has {', '.join(probe.PRECISIONS)}, and the model runs in {precision}"
    elif precision == "int8" and panels.library_has_faster_int8():
        cause = "oneDNN's int8 is faster on this CPU"
    return Failure(cause, remedies.NO_ACTION, modes.Need.NATIVE) if cause else None


def set_threads(count: int) -> None:
    _serving[-1].kernels.set_threads(count)


def start(
    model: ModelSpec, plan: Plan, beat: Beat, announce: Callable[[str | None], None] = lambda _: None
) -> tuple[Scheduler, Ready]:
    memory.keep_freed_blocks()
    report, settings = plan.startup_report, model.settings
    if report is None:
        return _start_first(model, beat)
    with identity.unchanged(report.identity):
        checkpoint = folder.inspect(model.folder).under(settings)
        identity.check_no_new_files(report.identity, checkpoint)
        files = NativeFiles(checkpoint, report.identity, settings)
        if (answers := files.cached_answers() or files.carried_answers()) is None:
            raise probing.Rejected(Failure("its stored answers are damaged", "Check the cache's disk.", stale=True))
        runner = load(checkpoint, settings, answers, report.info.precision, files, beat, report.threads)
    allowed = tolerances.widened(report.info.precision, report.info.rounding)
    proven = probe.prove(runner, answers, allowed, thorough=plan.timed)
    return Scheduler(runner, beat, settings), Ready(report, answers.speedup, proven.slowest_step)


def load(
    checkpoint: Checkpoint,
    settings: Settings,
    answers: Answers,
    precision: str,
    files: NativeFiles,
    beat: Beat,
    threads: int,
) -> NativeRunner:
    encoder = NativeEncoder(checkpoint, answers, precision, files)
    _serving[:] = [encoder]
    set_threads(threads)
    budget = settings.batch_tokens or min(_MOST_TOKENS, _TOKENS_PER_THREAD * threads)
    return NativeRunner(load_task(checkpoint, settings, encoder, answers.head), encoder, budget, beat)


def _start_first(model: ModelSpec, beat: Beat) -> tuple[Scheduler, Ready]:
    """No engine with torch has run, so this one reports what it can."""
    settings, checkpoint = model.settings, folder.inspect(model.folder).under(model.settings)
    if why_not_native(checkpoint) or (settings.device == "auto" and driver.gpus()):
        raise probing.Rejected(NOTHING_STORED)
    found, threads = identity.take(checkpoint), machine.thread_count(settings.threads, settings.workers)
    files = NativeFiles(checkpoint, found, settings)
    answers = files.cached_answers() or (files.carried_answers() if _suits_an_archives_choice(settings) else None)
    if answers is None:
        raise probing.Rejected(NOTHING_STORED)
    precision = answers.precision if settings.precision == "auto" else settings.precision
    if obstacle(checkpoint, "cpu", precision):
        raise probing.Rejected(NOTHING_STORED)

    def load_and_prove(precision: str) -> tuple[NativeRunner, probe.Proven]:
        with identity.unchanged(found):
            runner = load(checkpoint, settings, answers, precision, files, beat, threads)
        return runner, probe.prove(runner, answers, tolerances.OF_PRECISION[precision], thorough=True)

    trials = []
    try:
        runner, (deviation, slowest_step) = load_and_prove(precision)
    except probing.Rejected as rejected:
        if settings.precision != "auto" or precision == "float32" or files.cached_answers():
            raise
        # An archive proposes int16 without having tried it, and its server may have no compiler to find another way.
        trials, precision = [PrecisionTrial(precision, "failed", cause=rejected.failure.cause)], "float32"
        runner, (deviation, slowest_step) = load_and_prove(precision)

    described = dataclasses.replace(
        info.describe(runner.task, checkpoint, settings, precision, PACKED), precisions=trials
    )
    if precision != "float32":
        vectors, scores = (float(f"{each:.3g}") for each in deviation)
        trial = PrecisionTrial(precision, "passed", vectors, scores)
        asked = [f"{precision} {trial.deviation}."] if precision == settings.precision else []
        described = dataclasses.replace(described, precisions=[trial], warnings=described.warnings + asked)
    root = store.chosen_root(settings.cache_dir)
    report = StartupReport(
        info=described,
        device="cpu",
        threads=threads,
        stack=dataclasses.asdict(stack.read(None, (), root, store.problem_with(root))),
        obstacles=[],
        warnings=described.warnings,
        cache_folders=[],
        room_for_two=True,
        identity=found,
        without_torch=True,
    )
    return Scheduler(runner, beat, settings), Ready(report, answers.speedup, slowest_step)


def _suits_an_archives_choice(settings: Settings) -> bool:
    """An archive was not timed on this CPU. With AMX or on Arm, compiling in another precision may be faster."""
    chosen = settings.precision != "auto" or modes.NATIVE in settings.compile
    ordinary_x86 = platform.machine() == "x86_64" and not machine.has_matrix_units()
    return chosen or ordinary_x86 or not shutil.which(build.compiler())
