"""Carries out a plan: fills the cache for a mode, or proves the mode and returns a runner for it."""

import ctypes
import dataclasses
import gc
import os
from collections.abc import Callable

import torch

from safeserve.checkpoint import folder
from safeserve.core import modes
from safeserve.core.cache import Artifact
from safeserve.core.protocol import Built, Failure, Findings, Model, Plan, Ready
from safeserve.engine import loading, probe
from safeserve.engine.device import open_device
from safeserve.engine.modes import Aot, CudaGraphs, Mode, TorchCompile, use_cache
from safeserve.engine.runner import Runner
from safeserve.engine.survey import survey

_WORTH_SWITCHING = 1.03


def start(model: Model, plan: Plan) -> tuple[Runner, Ready]:
    torch.set_num_threads(loading.thread_count(model.settings))
    if plan.findings is None:
        runner, findings = survey(model, folder.inspect(model.folder))
        return runner, Ready(findings)
    findings = plan.findings
    eager, trial = _load(model, plan.mode, findings)
    if plan.mode == modes.EAGER:
        trial.check(eager, _allowed(findings))
        return eager, Ready(findings)

    fast, mode = _fast_runner(model, plan, findings, eager)
    trial.check(fast, _allowed(findings), thorough=True)
    mode.seal()
    trial.check(fast, _allowed(findings))
    speedup = probe.speedup(*trial.seconds(eager, fast)) if plan.timed else None
    if speedup is not None and speedup < _WORTH_SWITCHING:
        verdict = "slower than" if speedup < 1 else "no faster than"
        remedy = "Nothing needs mending. To skip this attempt, leave the mode out of the compile setting."
        raise probe.Rejected(Failure(f"{verdict} eager: it ran at {speedup:.2f} times eager's speed", remedy))
    if plan.mode == modes.AOT:  # It holds its own weights.
        del eager, fast.task.model
    _give_back_memory()
    return fast, Ready(findings, speedup)


def build(model: Model, plan: Plan, beat: Callable[[], None]) -> Built:
    """Runs at low priority, which a process can never take back; that is why another process serves."""
    os.nice(19)
    findings, artifact = _artifact(plan)
    if artifact.intact():
        return Built(cached=True)
    with artifact.locked(beat):
        if artifact.intact():  # another worker was building it
            return Built(cached=True)
        with artifact.building():
            # One thread for the references, which would spin against the serving engine; all for the code made.
            torch.set_num_threads(1)
            eager, trial = _load(model, plan.mode, findings)
            torch.set_num_threads(findings.threads)
            if plan.mode == modes.AOT:
                texts = trial.typical()
                example = eager.lay_out(texts, next(eager.packer.arrange([len(text.ids) for text in texts])))
                Aot.build(eager.forward, example.grid, eager.packer, artifact.path)
            else:
                trial.check(_fast_runner(model, plan, findings, eager)[0], _allowed(findings), thorough=True)
    return Built(cached=False)


def _artifact(plan: Plan) -> tuple[Findings, Artifact]:
    if plan.findings is None or plan.cache_folder is None:
        raise ValueError(f"{plan.mode} was planned without a cache folder")
    return plan.findings, Artifact(plan.cache_folder, plan.mode, plan.findings.precision)


def _bucketed(mode: str, findings: Findings) -> bool:
    return modes.Need.GRAPH_CAPTURE in modes.needs(mode, findings.device)


def _load(model: Model, mode: str, findings: Findings) -> tuple[Runner, probe.Probe]:
    device = open_device(findings.device, model.gpu, lambda: None)
    task = loading.load_task(folder.inspect(model.folder), device)
    packer = loading.make_packer(task, device, model.settings, findings.layout)
    if mode == modes.EAGER:  # Requests are waiting, and the first engine has already probed the longest text.
        trial = probe.Probe(task, device, [], rounds=1)
    else:
        trial = probe.Probe(task, device, packer.widths() if _bucketed(mode, findings) else [packer.max_tokens])
    return loading.eager_runner(task, device, packer, findings.precision), trial


def _allowed(findings: Findings) -> probe.Error:
    if findings.precision == "float32":
        return probe.EXACT
    vectors, scores = findings.rounding
    if vectors <= probe.ROUNDED.vectors and scores <= probe.ROUNDED.scores:
        return probe.ROUNDED
    # The user chose a precision that is further off. A mode may not make it much worse.
    return probe.Error(max(probe.ROUNDED.vectors, 2 * vectors), max(probe.ROUNDED.scores, 2 * scores))


def _fast_runner(model: Model, plan: Plan, findings: Findings, eager: Runner) -> tuple[Runner, Mode]:
    bucketed = _bucketed(plan.mode, findings)
    mode: Mode
    if plan.mode == modes.CUDA_GRAPHS:
        mode = CudaGraphs(eager.forward, eager.device)
    else:
        artifact = _artifact(plan)[1]
        if not plan.build and not artifact.intact():
            raise probe.Rejected(Failure("the compiled files are damaged", "Check the cache's disk.", stale=True))
        if plan.mode == modes.AOT:
            mode = Aot(artifact.path, eager.device)
        else:
            use_cache(artifact.path)
            mode = TorchCompile(plan.mode, eager.forward, model.folder, bucketed)
    return Runner(eager.task, eager.device, dataclasses.replace(eager.packer, bucketed=bucketed), mode), mode


def _give_back_memory() -> None:
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc
        trim(0)
