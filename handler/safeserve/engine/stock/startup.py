"""Carries out a plan for the stock model: fills the cache for a mode, or proves the mode and starts serving in it."""

import contextlib
import dataclasses
import os
from collections.abc import Callable

import torch

from safeserve.cache import prebuilt, store
from safeserve.cache.store import Artifact, VerdictStore
from safeserve.checkpoint import folder, identity
from safeserve.core import machine, modes
from safeserve.core.errors import Failure, FatalError
from safeserve.core.scratch import scratch_for_children
from safeserve.core.settings import Settings, size
from safeserve.diagnostics import catalogue, driver, remedies, rules, stack
from safeserve.engine import fingerprint, memory, probing
from safeserve.engine.device import Device, built_archs, open_device
from safeserve.engine.heartbeat import Beat
from safeserve.engine.loop import Started
from safeserve.engine.modes import Eager, Mode
from safeserve.engine.native import backends
from safeserve.engine.native.answers import Answers
from safeserve.engine.native.files import NativeFiles
from safeserve.engine.stock import racing
from safeserve.engine.stock import shards as sharding
from safeserve.engine.stock.compiled import Aot, compile_or_capture, use_cache
from safeserve.engine.stock.encoder.direct import DirectModel
from safeserve.engine.stock.encoder.model import StockEncoderModel
from safeserve.engine.stock.generator.model import StockGeneratorModel
from safeserve.engine.stock.interface import Setup, StockModel
from safeserve.engine.stock.precision import PrecisionChooser
from safeserve.engine.stock.shards import Shards
from safeserve.ipc.messages import Built, ModelInfo, ModelSpec, Plan, Ready, StartupReport


def start(model: ModelSpec, plan: Plan, beat: Beat, announce: Callable[[str | None], None]) -> Started:
    if model.settings.num_shard == 1:
        return _start(model, plan, beat, announce, None)
    return sharding.start(
        model.settings.num_shard,
        lambda shards: _start(model, plan, (lambda: None) if shards.rank else beat, announce, shards),
    )


def _threads(settings: Settings) -> int:
    return max(1, machine.thread_count(settings.threads, settings.workers) // settings.num_shard)


def _open(wanted: str, model: ModelSpec, shards: Shards | None, explain: Callable[[], object]) -> Device:
    if not shards:
        return open_device(wanted, model.gpu, explain)
    found = 0 if wanted == "cpu" else len(driver.gpus())
    if 0 < found < shards.count:
        raise FatalError(f"num_shard is {shards.count}, and each shard needs a GPU, of which there are {found}.")
    gpu = shards.gpu(model.gpu, found)
    device = open_device(wanted, gpu, explain)
    shards.connect(device.name, gpu)
    return device


def _start(
    model: ModelSpec, plan: Plan, beat: Beat, announce: Callable[[str | None], None], shards: Shards | None
) -> Started:
    torch.set_num_threads(_threads(model.settings))
    memory.keep_freed_blocks()
    if plan.startup_report is None or plan.startup_report.without_torch:
        loaded, report = _load_first(model, plan, announce, shards)
        ready = Ready(report, None, loaded.slowest_step, gpu=loaded.device.usage())
        return Started(loaded.scheduler(Eager(loaded.network), beat), ready, torch.set_num_threads)

    setup, loaded = _load_proven(model, plan.mode, plan.startup_report, shards)
    mode = _make_mode(plan, setup, loaded)
    if mode.compiled:
        loaded.prove(mode, thorough=True)
        mode.seal()
    loaded.prove(mode)
    speedup = racing.require_gain(loaded.speedup(mode), plan.to_beat) if plan.timed else None
    ready = Ready(plan.startup_report, speedup, loaded.slowest_step, gpu=loaded.device.usage())
    return Started(loaded.scheduler(mode, beat), ready, torch.set_num_threads)


def build(model: ModelSpec, plan: Plan, beat: Beat) -> Built:
    """Runs at low priority, which a process can never take back; that is why another process serves."""
    os.nice(19)
    report, artifact = _artifact(plan)
    if artifact.intact():
        return Built(cached=True)
    with artifact.locked(beat), contextlib.ExitStack() as afterwards:
        afterwards.callback(store.trim, artifact.path.parent, size(model.settings.cache_size))
        if artifact.intact():  # another worker was building it
            return Built(cached=True)
        with artifact.building(), scratch_for_children():
            if report.prebuilt and plan.mode == modes.AOT:
                report.prebuilt.copy_to(artifact.path.parent)
                return Built(cached=True)
            # One thread for the references, which would spin against the serving engine; all for the code made.
            torch.set_num_threads(1)
            setup, loaded = _load_proven(model, plan.mode, report)
            torch.set_num_threads(report.threads)
            if plan.mode == modes.AOT:
                Aot.build(loaded.export, artifact.path)
            else:
                loaded.prove(_make_mode(plan, setup, loaded), thorough=True)
    return Built(cached=False)


def _artifact(plan: Plan) -> tuple[StartupReport, Artifact]:
    if plan.startup_report is None or plan.cache_folder is None:
        raise ValueError(f"{plan.mode} was planned without a cache folder")
    return plan.startup_report, Artifact(plan.cache_folder, plan.mode, plan.startup_report.info.compiled_as)


def _checkpoint(model: ModelSpec) -> folder.Checkpoint:
    return folder.inspect(model.folder).under(model.settings)


def _load(setup: Setup, dtype: str | None = None) -> StockModel:
    if setup.checkpoint.generates:
        return StockGeneratorModel(setup, dtype)
    sentence = setup.checkpoint.sentence
    return DirectModel(setup) if sentence and not sentence.has_network else StockEncoderModel(setup)


def _load_first(
    model: ModelSpec, plan: Plan, announce: Callable[[str | None], None], shards: Shards | None
) -> tuple[StockModel, StartupReport]:
    """The first engine reads the stack, and settles how every later engine will run the model."""
    settings, checkpoint = model.settings, _checkpoint(model)
    root, threads = store.chosen_root(settings.cache_dir), _threads(settings)

    def read_stack(gpu: driver.Gpu | None) -> stack.Stack:
        gpu = gpu or next(iter(driver.gpus()[model.gpu :]), None)
        return stack.read(gpu, built_archs(), root, store.problem_with(root))

    device = _open(settings.device, model, shards, lambda: rules.why_no_cuda(read_stack(None)))
    # If a native engine has served before this one, the files have to stay what they were.
    earlier = plan.startup_report
    installed, files = read_stack(device.gpu), earlier.identity if earlier else identity.take(checkpoint)
    needs = fingerprint.take(identity.compile_key(files, checkpoint), installed, device.name, threads, settings)
    folders = fingerprint.cache_folders(needs, installed, root)
    verdicts = VerdictStore(folders[0]) if folders else None
    carried, why_unused = prebuilt.find(checkpoint.code / prebuilt.FOLDER, needs)
    native_files = NativeFiles(checkpoint, files, settings)
    ladder = modes.ladder(device.name, settings.compile, served=True)
    not_native = backends.why_not(checkpoint, settings)
    on_kernels = device.runs_kernels and not not_native
    # An archive's compiled model has a precision of its own.
    native_leads = on_kernels and ladder[0] == modes.NATIVE and not carried
    setup = Setup(checkpoint, device, settings, shards, native_leads)
    chooser = PrecisionChooser(
        settings.precision,
        device,
        verdicts,
        plan.remember,
        plan.crashed_precisions,
        announce,
        carried.precision if carried else None,
    )
    with identity.unchanged(files):
        identity.check_no_new_files(files, checkpoint)
        loaded = _load(setup)
        recorded = not_native or _record(loaded, device) if modes.NATIVE in ladder else "it is not on the ladder"
        info = loaded.decide(chooser)
    backend = recorded if isinstance(recorded, str) else _hand_to_native(recorded, native_files, setup, info)

    if carried and carried.precision != info.compiled_as:
        why_unused = f"it was built in {carried.precision}, and the model runs in {info.compiled_as}"
    repair = rules.repair(installed) if device.name == "cuda" else {}
    obstacles = rules.obstacles(installed, device.name, repaired=bool(repair))
    if isinstance(backend, str):
        obstacles.insert(0, Failure(backend, catalogue.diagnose(backend, remedies.NO_ACTION).remedy, modes.Need.NATIVE))
    if settings.is_spread:
        obstacles.insert(0, Failure(backends.SPREAD, remedies.NO_ACTION, modes.Need.NETWORK))
    if info.obstacle:
        obstacles.insert(0, info.obstacle)
    warnings = [f"The archive's compiled model is not used: {why_unused}."] if why_unused else []
    return loaded, StartupReport(
        info=info,
        device=device.name,
        threads=threads,
        stack=dataclasses.asdict(installed),
        obstacles=[each for each in obstacles if each.rules_out],
        warnings=warnings + [str(each) for each in obstacles if not each.rules_out],
        cache_folders=folders,
        room_for_two=device.has_room_for(info.memory, info.working_memory),
        repair=repair,
        fingerprint=needs,
        prebuilt=None if why_unused else carried,
        identity=files,
        backend=backend if isinstance(backend, modes.Backend) else None,
    )


def _record(loaded: StockModel, device: Device) -> Answers | str:
    """The answers that the mode native starts from, or why there are none."""
    try:
        return loaded.record()
    except NotImplementedError as error:
        return str(error)
    except Exception as error:  # The stock model may still serve.
        if isinstance(error, FatalError) or not device.usable():
            raise
        return f"the stock model's answers could not be recorded: {probing.as_failure(error).cause}"


def _hand_to_native(answers: Answers, files: NativeFiles, setup: Setup, info: ModelInfo) -> modes.Backend | str:
    """The operations that it will run on, or why it cannot run."""
    try:
        backend = backends.choose(setup.checkpoint, setup.device.name, info)
        files.keep_answers(answers, backend)
        return backend
    except NotImplementedError as error:
        return str(error)
    except OSError as error:
        return f"the stock model's answers cannot be kept in the cache: {error}"


def _load_proven(
    model: ModelSpec, mode: str, report: StartupReport, shards: Shards | None = None
) -> tuple[Setup, StockModel]:
    """The model that the first engine proved, and no other."""
    os.environ.update(report.repair)
    with identity.unchanged(report.identity):
        checkpoint = _checkpoint(model)
        identity.check_no_new_files(report.identity, checkpoint)
        files = NativeFiles(checkpoint, report.identity, model.settings)
        device = _open(report.device, model, shards, lambda: None)
        setup = Setup(checkpoint, device, model.settings, shards)
        loaded = _load(setup, report.info.loaded_as)
        if mode == modes.EAGER and report.backend and not files.cached_answers(report.backend):  # They have been lost.
            with contextlib.suppress(OSError):
                if isinstance(recorded := _record(loaded, setup.device), Answers):
                    files.keep_answers(recorded, report.backend)
        loaded.follow(report.info, mode)
        return setup, loaded


def _make_mode(plan: Plan, setup: Setup, loaded: StockModel) -> Mode:
    if plan.mode == modes.EAGER:
        return Eager(loaded.network)
    if plan.mode == modes.CUDA_GRAPHS:
        return compile_or_capture(plan.mode, loaded.network, setup.checkpoint.root, setup.device)
    artifact = _artifact(plan)[1]
    if not plan.build and not artifact.intact():
        raise probing.Rejected(Failure("the compiled files are damaged", "Check the cache's disk.", stale=True))
    if plan.mode == modes.AOT:
        try:
            return Aot(artifact.path, setup.device, loaded.state)
        except RuntimeError as error:  # An archive's may need libraries that this machine lacks.
            if catalogue.is_out_of_memory(error):
                raise
            failure = catalogue.diagnose(catalogue.describe(error), remedies.LEAVE_OUT)
            raise probing.Rejected(dataclasses.replace(failure, stale=True)) from None
    use_cache(artifact.path)
    return compile_or_capture(plan.mode, loaded.network, setup.checkpoint.root, setup.device)
