"""The first engine's start: reads the stack, and settles the layout and the precision for every later engine."""

import contextlib
import dataclasses
import os
from pathlib import Path

from safeserve import __version__
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import cache, machine
from safeserve.core.protocol import Findings, Model
from safeserve.core.settings import Settings
from safeserve.diagnostics import driver, rules, stack
from safeserve.engine import loading, probe
from safeserve.engine.device import Device, built_archs, open_device
from safeserve.engine.packing import LAYOUTS
from safeserve.engine.runner import Runner
from safeserve.tasks.task import Task

_WORTH_ROUNDING = 1.1


def survey(model: Model, checkpoint: Checkpoint) -> tuple[Runner, Findings]:
    settings = model.settings
    root = Path(settings.cache_dir) if settings.cache_dir else cache.default_root()

    def read_stack(gpu: driver.Gpu | None) -> stack.Stack:
        gpu = gpu or next(iter(driver.gpus()[model.gpu :]), None)
        return stack.read(gpu, built_archs(), root, cache.problem_with(root))

    device = open_device(settings.device, model.gpu, lambda: rules.why_no_cuda(read_stack(None)))
    report = read_stack(device.gpu)
    task = loading.load_task(checkpoint, device)
    weights = sum(tensor.numel() * tensor.element_size() for tensor in task.model.parameters())
    trial = probe.Probe(task, device, [task.prepare.bounds.max_tokens], rounds=1)
    runner, rounding = _choose_layout(task, device, settings, trial)

    threads = loading.thread_count(settings)
    software = dataclasses.asdict(report) | {"cache_dir": None, "cache_problem": None}
    shape = dataclasses.asdict(runner.packer)
    key = cache.key(_code_digest(), checkpoint.digest(), software, machine.cpu_flags(), device.name, threads, shape)
    roots = [each for each in (root, cache.fallback_root()) if not cache.problem_with(each)]
    folders = [each / cache.FORMAT / key for each in roots]

    warnings = list(task.warnings)
    precision = settings.precision
    if precision == "auto":
        verdicts = cache.Verdicts(folders[0]) if folders else None
        precision, runner, rounding = _choose_precision(checkpoint, runner, rounding, trial, verdicts)
    elif precision != "float32":
        runner = loading.eager_runner(task, device, runner.packer, precision)
        rounding = trial.check(runner, probe.ANY)
        if rounding.vectors > probe.ROUNDED.vectors or rounding.scores > probe.ROUNDED.scores:
            warnings.append(
                f"{precision} moves this model's output by {rounding.vectors:.1%} and its scores by "
                f"{rounding.scores:.2g}, which is more than precision=auto would accept."
            )
    obstacles = rules.obstacles(report, device.name)
    return runner, Findings(
        task=task.name,
        device=device.name,
        precision=precision,
        layout=runner.packer.layout,
        labels=task.labels,
        max_tokens=task.prepare.bounds.max_tokens,
        threads=threads,
        stack=dataclasses.asdict(report),
        obstacles=[each for each in obstacles if each.rules_out],
        warnings=warnings + [str(each) for each in obstacles if not each.rules_out],
        cache_folders=folders,
        room_for_two=device.has_room_for(weights),
        slowest_step=trial.slowest_step,
        rounding=tuple(rounding),  # type: ignore[arg-type]
    )


def _code_digest() -> str:
    """Our version, and the code that gets compiled, which differs between two installs from git."""
    package = Path(__file__).parent.parent
    sources = sorted(path for part in ("engine", "tasks") for path in (package / part).glob("*.py"))
    return cache.key(__version__, [path.read_text(encoding="utf-8") for path in sources], os.environ.get("CXX"))


def _choose_layout(task: Task, device: Device, settings: Settings, trial: probe.Probe) -> tuple[Runner, probe.Error]:
    """The densest layout that gives the stock model's numbers."""

    def attempt(layout: str) -> tuple[Runner, probe.Error]:
        runner = loading.eager_runner(task, device, loading.make_packer(task, device, settings, layout), "float32")
        return runner, trial.check(runner, probe.EXACT)

    for layout in LAYOUTS[:-1]:
        # An architecture that cannot take a block mask may say so in any way at all.
        with contextlib.suppress(Exception):
            return attempt(layout)
    return attempt(LAYOUTS[-1])


def _choose_precision(
    checkpoint: Checkpoint, runner: Runner, exact: probe.Error, trial: probe.Probe, verdicts: cache.Verdicts | None
) -> tuple[str, Runner, probe.Error]:
    device, packer = runner.device, runner.packer
    candidates = device.lower_precisions() if runner.task.smooth else []
    # An earlier choice is checked again but not timed again, so that noise cannot change the answers between starts.
    known = verdicts.read().get("precision") if verdicts else None
    baseline = trial.seconds(runner)[0] if candidates else []
    task = runner.task
    for precision in sorted(candidates, key=lambda each: each != known):
        with contextlib.suppress(probe.Rejected, FloatingPointError, RuntimeError):
            runner = loading.eager_runner(task, device, packer, precision)
            rounding = trial.check(runner, probe.ROUNDED)
            # Only the batch counts: a lone text in eager mode measures Python, at any precision.
            if precision == known or probe.speedup(baseline[1:], trial.seconds(runner)[0][1:]) >= _WORTH_ROUNDING:
                if verdicts:
                    verdicts.write("precision", precision)
                return precision, runner, rounding
        task.model.to("meta")  # Casting lost bits, so the weights are read again; this frees the old ones first.
        task = loading.load_task(checkpoint, device)
    return "float32", loading.eager_runner(task, device, packer, "float32"), exact
