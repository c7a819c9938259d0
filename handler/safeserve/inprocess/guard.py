"""`safeserve.compile`: the ladder inside someone else's process."""

import functools
import os
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map_only

from safeserve.core import modes
from safeserve.core.log import log
from safeserve.core.modes import EAGER, Attempt, Need, Report
from safeserve.diagnostics import canary, catalogue, remedies, rules, stack
from safeserve.engine import probing
from safeserve.engine.device import Cuda, built_archs
from safeserve.engine.modes import TorchCompile
from safeserve.inprocess.example_inputs import Subject, find_subject
from safeserve.ipc.messages import Failure

_EXACT, _ROUNDED = 0.002, 0.045  # relative distance from eager's output, in float32 and below it


class _Guard:
    """Stands in for a module's forward."""

    def __init__(self, module: torch.nn.Module, report: Report) -> None:
        self.module, self.report = module, report
        self.eager = getattr(module.forward, "safeserve_eager", module.forward)
        self.mode: TorchCompile | None = None
        self.serving = False

    def install(self) -> None:
        # Setting forward is the one way that no library bypasses. Replacing auto_model does nothing on today's.
        @functools.wraps(self.eager)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._call(args, kwargs)

        vars(forward)["safeserve_eager"] = self.eager
        self.module.forward = forward

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (mode := self.mode) is None or self.module.training:
            self.report.eager_calls += self.serving
            return self.eager(*args, **kwargs)
        try:
            runs, output = mode.runs, _run(mode, args, kwargs)
        except Exception as error:
            if not self.serving:
                raise
            failure = None if catalogue.is_out_of_memory(error) else catalogue.diagnose(catalogue.with_causes(error))
        else:
            self.report.compiled_calls += self.serving and mode.runs > runs
            self.report.eager_calls += self.serving and mode.runs == runs
            return output
        output = self.eager(*args, **kwargs)  # If this raises too, the input was at fault and not the mode.
        self.report.eager_calls += 1
        if failure and self.mode:
            cause = f"it failed in service on a call that eager then answered: {failure.cause}"
            self.report.attempts.pop()
            _close(self.report, self.report.mode, "dropped", Failure(cause, failure.remedy or remedies.LEAVE_OUT))
            self.mode, self.report.mode = None, EAGER
        return output


def _run(mode: TorchCompile, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Compiled code is tied to one autograd state, so every call is made in the same one."""
    with torch.inference_mode(False), torch.no_grad():
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        output = mode(*args, **kwargs)
        return tree_map_only(torch.Tensor, torch.clone, output) if mode.bucketed else output


def guard(model: Any, examples: list[Any] | None, named: Sequence[str]) -> Report:
    subject, report = find_subject(model, examples), Report()
    subject.module.eval()
    guarded = _Guard(subject.module, report)
    guarded.install()
    place = next((each.device for each in subject.module.parameters()), torch.device("cpu"))
    device = "cuda" if place.type == "cuda" else "cpu"
    found = stack.read(Cuda.describe(place.index) if device == "cuda" else None, built_archs(), Path(), None)
    repair = rules.repair(found) if device == "cuda" else {}
    obstacles = rules.obstacles(found, device, repaired=bool(repair))
    expected, problem = _references(subject)
    obstacles[:0] = filter(None, [problem])
    # The other modes need fixed shapes or a process of their own.
    for name in [
        each for each in modes.ladder(device, tuple(named)) if each not in (modes.AOT, modes.CUDA_GRAPHS, EAGER)
    ]:
        needs = modes.needs(name, device)
        if obstacle := next((each for each in obstacles if each.rules_out in needs), None):
            _close(report, name, "skipped", obstacle)
            continue
        failure = canary.run(name, str(place), repair)
        if not isinstance(failure, Failure):
            os.environ.update(repair)
            try:
                speedup = _probe(guarded, subject, expected, name, Need.GRAPH_CAPTURE in needs)
                report.mode, used = name, rules.as_text(repair) if Need.TRITON in needs else None
                report.attempts.append(Attempt(name, "passed", speedup, repair=used))
                break
            except probing.Rejected as rejection:
                failure = rejection.failure
            except Exception as error:
                failure = catalogue.diagnose(catalogue.with_causes(error), remedies.LEAVE_OUT)
        guarded.mode = None
        _close(report, name, "failed", failure)
        obstacles.append(failure)
    guarded.serving = True
    return report


def _close(report: Report, mode: str, outcome: str, failure: Failure) -> None:
    report.attempts.append(Attempt(mode, outcome, None, failure.cause, failure.remedy))
    log.warning("%s %s: %s", mode, outcome, failure)


def _references(subject: Subject) -> tuple[list[list[torch.Tensor]], Failure | None]:
    try:
        if expected := [_tensors(call()) for call in subject.calls]:
            return expected, None
        cause = "safeserve cannot tell what inputs this module takes"
    except Exception as error:
        cause = f"the module does not take the trial inputs ({catalogue.diagnose(catalogue.describe(error)).cause})"
    return [], Failure(cause, "Pass example_inputs: a list of calls, one of them with a batch of 1.", Need.NETWORK)


def _tensors(output: Any) -> list[torch.Tensor]:
    return [each.detach().cpu() for each in tree_flatten(output)[0] if isinstance(each, torch.Tensor)]


def _probe(guarded: _Guard, subject: Subject, expected: list[list[torch.Tensor]], name: str, bucketed: bool) -> float:
    guarded.mode = mode = TorchCompile(name, _with_own_code(guarded.eager), Path.cwd(), bucketed)
    lowered = any(each.is_floating_point() and each.element_size() < 4 for each in subject.module.parameters())
    for turn in range(probing.ROUNDS + 1):
        if turn == probing.ROUNDS:
            mode.seal()
        for number, (call, wanted) in enumerate(zip(subject.calls, expected, strict=True), 1):
            where = f"trial input {number}"
            got = _tensors(probing.run_compiled(mode, where, call))
            if not wanted or [each.shape for each in got] != [each.shape for each in wanted]:
                raise probing.wrong_numbers(where, "the output has no tensors of eager's shapes")
            pairs = [(ours.double(), theirs.double()) for ours, theirs in zip(got, wanted, strict=True)]
            errors = [float((ours - theirs).norm() / theirs.norm().clamp(min=1e-6)) for ours, theirs in pairs]
            if not all(error <= (_ROUNDED if lowered else _EXACT) for error in errors):
                raise probing.wrong_numbers(where, f"the output differs from eager's by {max(errors):.2%}")

    def loads(chosen: TorchCompile | None) -> list[Callable[[], object]]:
        def load(call: Callable[[], Any]) -> None:
            guarded.mode = chosen
            _tensors(call())

        return [functools.partial(load, call) for call in subject.calls[:2]]

    speedup = probing.require_faster(loads(None), loads(mode))
    guarded.mode = mode
    return speedup


def _with_own_code(forward: Callable[..., Any]) -> Callable[..., Any]:
    """torch keeps compiled graphs on a function's code, where a rejected mode's would be found again."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    return types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
