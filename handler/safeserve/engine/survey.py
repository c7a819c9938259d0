"""The first engine's start: reads the stack, and loads the model so as to settle its traits for every later engine."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

from safeserve import __version__
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import cache, machine
from safeserve.core.protocol import Findings, Model, Plan
from safeserve.diagnostics import driver, rules, stack
from safeserve.engine import loading
from safeserve.engine.device import built_archs, open_device
from safeserve.engine.workload import Setup, Workload


def survey(
    model: Model, checkpoint: Checkpoint, plan: Plan, announce: Callable[[str | None], None]
) -> tuple[Workload, Findings]:
    settings = model.settings
    root = cache.chosen_root(settings.cache_dir)

    def read_stack(gpu: driver.Gpu | None) -> stack.Stack:
        gpu = gpu or next(iter(driver.gpus()[model.gpu :]), None)
        return stack.read(gpu, built_archs(), root, cache.problem_with(root))

    device = open_device(settings.device, model.gpu, lambda: rules.why_no_cuda(read_stack(None)))
    report = read_stack(device.gpu)
    threads = loading.thread_count(settings)
    software = dataclasses.asdict(report) | {"cache_dir": None, "cache_problem": None}
    hardware = [machine.cpu_flags(), device.name, threads]
    key = cache.key(_code_digest(), checkpoint.digest(), software, hardware, settings.batch_tokens)
    folders = [each / cache.FORMAT / key for each in (root, cache.fallback_root()) if not cache.problem_with(each)]

    verdicts = cache.Verdicts(folders[0]) if folders else None
    first = Setup(checkpoint, device, settings, None, verdicts, remember=plan.remember, spoiled=plan.spoiled)
    workload = loading.load(dataclasses.replace(first, announce=announce))
    traits = workload.traits
    repair = rules.repair(report) if device.name == "cuda" else {}
    obstacles = [*filter(None, [traits.obstacle]), *rules.obstacles(report, device.name, repaired=bool(repair))]
    return workload, Findings(
        traits=traits,
        device=device.name,
        threads=threads,
        stack=dataclasses.asdict(report),
        obstacles=[each for each in obstacles if each.rules_out],
        warnings=traits.warnings + [str(each) for each in obstacles if not each.rules_out],
        cache_folders=folders,
        room_for_two=device.has_room_for(traits.memory),
        repair=repair,
    )


def _code_digest() -> str:
    """Our version, and the code that gets compiled, which differs between two installs from git."""
    package = Path(__file__).parent.parent
    sources = sorted(path for part in ("engine", "tasks") for path in (package / part).rglob("*"))
    sources = [path for path in sources if path.suffix in (".py", ".c")]
    return cache.key(__version__, [path.read_text(encoding="utf-8") for path in sources], os.environ.get("CXX"))
