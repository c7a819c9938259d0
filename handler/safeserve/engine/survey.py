"""The first engine's start: reads the stack, and loads the model so as to settle its traits for every later engine."""

import dataclasses
import os
import platform
from collections.abc import Callable
from pathlib import Path

from safeserve import __version__
from safeserve.cache import prebuilt, store
from safeserve.checkpoint import archive, identity
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import machine
from safeserve.diagnostics import driver, rules, stack
from safeserve.engine import loading
from safeserve.engine.device import built_archs, open_device
from safeserve.engine.interface import Setup, Workload
from safeserve.ipc.messages import Findings, Model, Plan


def survey(
    model: Model, checkpoint: Checkpoint, plan: Plan, announce: Callable[[str | None], None]
) -> tuple[Workload, Findings]:
    settings = model.settings
    root = store.chosen_root(settings.cache_dir)

    def read_stack(gpu: driver.Gpu | None) -> stack.Stack:
        gpu = gpu or next(iter(driver.gpus()[model.gpu :]), None)
        return stack.read(gpu, built_archs(), root, store.problem_with(root))

    device = open_device(settings.device, model.gpu, lambda: rules.why_no_cuda(read_stack(None)))
    report = read_stack(device.gpu)
    threads = loading.thread_count(settings)
    files = identity.take(checkpoint)
    fingerprint = _fingerprint(
        identity.compile_key(files, checkpoint), report, device.name, threads, settings.batch_tokens
    )
    tools = dataclasses.asdict(report) | {"cache_dir": None, "cache_problem": None, "CXX": os.environ.get("CXX")}
    key = store.key(fingerprint, tools)
    folders = [each / store.FORMAT / key for each in (root, store.fallback_root()) if not store.problem_with(each)]
    place = checkpoint.code / prebuilt.FOLDER
    found = prebuilt.find(place, fingerprint) if place.is_dir() else ""
    carried = found if isinstance(found, prebuilt.Prebuilt) else None
    unusable = "" if carried else found

    verdicts = store.Verdicts(folders[0]) if folders else None
    first = Setup(checkpoint, device, settings, None, verdicts, remember=plan.remember, spoiled=plan.spoiled)
    with identity.unchanged(files):
        workload = loading.load(dataclasses.replace(first, announce=announce, prebuilt=carried))
    traits = workload.traits
    if carried and carried.precision != traits.compiled_as:
        unusable, carried = f"it was built in {carried.precision}, and the model runs in {traits.compiled_as}", None
    ignored = [f"The archive's compiled model is not used: {unusable}."] * bool(unusable)
    repair = rules.repair(report) if device.name == "cuda" else {}
    obstacles = [*filter(None, [traits.obstacle]), *rules.obstacles(report, device.name, repaired=bool(repair))]
    return workload, Findings(
        traits=traits,
        device=device.name,
        threads=threads,
        stack=dataclasses.asdict(report),
        obstacles=[each for each in obstacles if each.rules_out],
        warnings=traits.warnings + ignored + [str(each) for each in obstacles if not each.rules_out],
        cache_folders=folders,
        room_for_two=device.has_room_for(traits.memory),
        repair=repair,
        fingerprint=fingerprint,
        prebuilt=carried,
        identity=files,
    )


def _fingerprint(weights: str, report: stack.Stack, device: str, threads: int, budget: int) -> dict[str, str]:
    # The code that gets compiled can differ between two installs of one version.
    package = Path(__file__).parent.parent
    sources = sorted(path for part in ("engine", "models", "tasks") for path in (package / part).rglob("*"))
    code = store.key([path.read_text(encoding="utf-8") for path in sources if path.suffix in archive.SOURCES])
    return {
        "weights": weights,
        "safeserve": f"{__version__}+{code[:12]}",
        "torch": str(report.torch),
        "transformers": str(report.transformers),
        "C library": " ".join(platform.libc_ver()),
        "instruction set": f"{platform.machine()}-{store.key(machine.instruction_sets())[:12]}",
        "device": f"sm_{report.sm}" if device == "cuda" else device,
        "threads": str(threads),
        "batch_tokens": str(budget),
    }
