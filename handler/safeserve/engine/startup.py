"""Carries out a plan: fills the cache for a mode, or proves the mode and returns a scheduler that runs it."""

import dataclasses
import os
from collections.abc import Callable

import torch

from safeserve.cache.store import Artifact
from safeserve.checkpoint import folder, identity
from safeserve.core import modes
from safeserve.diagnostics import catalogue, remedies
from safeserve.engine import loading, memory, probing
from safeserve.engine.device import open_device
from safeserve.engine.interface import Scheduler, Setup, Workload
from safeserve.engine.modes import Aot, CudaGraphs, Mode, TorchCompile, use_cache
from safeserve.engine.survey import survey
from safeserve.ipc.messages import Built, Failure, Findings, Model, Plan, Ready


def start(
    model: Model, plan: Plan, beat: Callable[[], None], announce: Callable[[str | None], None] = lambda _: None
) -> tuple[Scheduler, Ready]:
    torch.set_num_threads(loading.thread_count(model.settings))
    memory.keep_freed_blocks()
    if plan.findings is None:
        workload, findings = survey(model, _checkpoint(model), plan, announce)
        return workload.scheduler(None, beat), Ready(findings, None, workload.slowest_step)
    setup, workload = _load_proven(model, plan.mode, plan.findings)
    if plan.mode == modes.EAGER:
        workload.prove(None)
        return workload.scheduler(None, beat), Ready(plan.findings, None, workload.slowest_step)

    mode = _make_mode(plan, setup, workload)
    workload.prove(mode, thorough=True)
    mode.seal()
    workload.prove(mode)
    speedup = probing.require_faster(workload.loads(None), workload.loads(mode)) if plan.timed else None
    return workload.scheduler(mode, beat), Ready(plan.findings, speedup, workload.slowest_step)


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
            if findings.prebuilt and plan.mode == modes.AOT:
                findings.prebuilt.copy_to(artifact.path.parent)
                return Built(cached=True)
            # One thread for the references, which would spin against the serving engine; all for the code made.
            torch.set_num_threads(1)
            setup, workload = _load_proven(model, plan.mode, findings)
            torch.set_num_threads(findings.threads)
            if plan.mode == modes.AOT:
                Aot.build(workload.export, artifact.path)
            else:
                workload.prove(_make_mode(plan, setup, workload), thorough=True)
    return Built(cached=False)


def _artifact(plan: Plan) -> tuple[Findings, Artifact]:
    if plan.findings is None or plan.cache_folder is None:
        raise ValueError(f"{plan.mode} was planned without a cache folder")
    return plan.findings, Artifact(plan.cache_folder, plan.mode, plan.findings.traits.compiled_as)


def _checkpoint(model: Model) -> folder.Checkpoint:
    return folder.inspect(model.folder).under(model.settings)


def _load_proven(model: Model, mode: str, findings: Findings) -> tuple[Setup, Workload]:
    """The model that the first engine proved, and no other."""
    os.environ.update(findings.repair)
    with identity.unchanged(findings.identity):
        checkpoint = _checkpoint(model)
        identity.check_no_new_files(findings.identity, checkpoint)
        setup = Setup(
            checkpoint,
            open_device(findings.device, model.gpu, lambda: None),
            model.settings,
            findings.traits,
            trying=mode != modes.EAGER,
            bucketed=modes.Need.GRAPH_CAPTURE in modes.needs(mode, findings.device),
        )
        return setup, loading.load(setup)


def _make_mode(plan: Plan, setup: Setup, workload: Workload) -> Mode:
    if plan.mode == modes.CUDA_GRAPHS:
        return CudaGraphs(workload.network, setup.device)
    artifact = _artifact(plan)[1]
    if not plan.build and not artifact.intact():
        raise probing.Rejected(Failure("the compiled files are damaged", "Check the cache's disk.", stale=True))
    if plan.mode == modes.AOT:
        if workload.traits.kernel:
            workload.load_kernel()
        try:
            return Aot(artifact.path, setup.device, workload.state)
        except RuntimeError as error:  # An archive's may need libraries that this machine lacks.
            if catalogue.is_out_of_memory(error):
                raise
            failure = catalogue.diagnose(catalogue.describe(error), remedies.LEAVE_OUT)
            raise probing.Rejected(dataclasses.replace(failure, stale=True)) from None
    use_cache(artifact.path)
    return TorchCompile(plan.mode, workload.network, setup.checkpoint.root, setup.bucketed)
