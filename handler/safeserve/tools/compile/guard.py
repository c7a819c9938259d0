"""`safeserve.compile`: the ladder inside someone else's process."""

import functools
import os
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map_only

from safeserve.core import modes, tolerances
from safeserve.core.errors import Failure
from safeserve.core.modes import EAGER, Need, Report
from safeserve.diagnostics import canary, catalogue, remedies, rules, stack
from safeserve.diagnostics.ladder import Ladder
from safeserve.engine import probing
from safeserve.engine.device import Cuda, built_archs
from safeserve.engine.stock import racing
from safeserve.engine.stock.compiled import TorchCompile
from safeserve.tools.compile.example_inputs import Target, find_target

_ONLY_IN_A_SERVER = (modes.NATIVE, modes.AOT, modes.CUDA_GRAPHS)
_NO_BUCKETS = Failure(
    "CUDA graphs need fixed shapes, and here every new length would record another in the middle of a call",
    "Use default or max-autotune-no-cudagraphs, or serve the model with safeserve.",
    Need.GRAPH_CAPTURE,
)


class _Guard:
    """Stands in for a module's forward."""

    def __init__(self, module: torch.nn.Module, ladder: Ladder) -> None:
        self.module, self.ladder, self.report = module, ladder, Report()
        self.eager = module.forward
        self.mode: TorchCompile | None = None
        self._serving = False

    def install(self) -> None:
        # Setting forward is the one way that no library bypasses. Replacing auto_model does nothing on today's.
        @functools.wraps(self.eager)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._call(args, kwargs)

        vars(forward)["safeserve_eager"] = self.eager
        self.module.forward = forward

    def start_serving(self) -> None:
        best = self.ladder.best
        reached = self.ladder.modes[: self.ladder.modes.index(best) + 1]
        self.report.mode, self._serving = best, True
        self.report.attempts = [attempt for attempt in self.ladder.attempts if attempt.mode in reached]

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        mode = None if self.module.training else self.mode
        if not self._serving:  # The probe is calling, and it wants to see any error.
            return _run(mode, args, kwargs) if mode else self.eager(*args, **kwargs)
        if mode is None:
            self.report.eager_calls += 1
            return self.eager(*args, **kwargs)
        runs_before = mode.runs
        try:
            output = _run(mode, args, kwargs)
        except Exception as error:
            failure = None if catalogue.is_out_of_memory(error) else catalogue.diagnose(catalogue.with_causes(error))
        else:
            if mode.runs > runs_before:
                self.report.compiled_calls += 1
            else:
                self.report.eager_calls += 1
            return output
        output = self.eager(*args, **kwargs)  # If this raises too, the input was at fault and not the mode.
        self.report.eager_calls += 1
        if failure and self.mode:
            # The next mode is not tried, because compiling it would hold up a request.
            self.ladder.drop(self.report.mode, failure)
            self.report.attempts[-1] = next(each for each in self.ladder.attempts if each.mode == self.report.mode)
            self.mode, self.report.mode = None, EAGER
        return output


def _run(mode: TorchCompile, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Compiled code is tied to one autograd state, so every call is made in the same one."""
    with torch.inference_mode(False), torch.no_grad():
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        return mode(*args, **kwargs)


def guard(model: Any, examples: list[Any] | None, named: Sequence[str]) -> Report:
    target = find_target(model, examples)
    target.module.eval()
    if earlier := getattr(target.module.forward, "safeserve_eager", None):  # It has been compiled before.
        target.module.forward = earlier
    place = next((each.device for each in target.module.parameters()), torch.device("cpu"))
    device = "cuda" if place.type == "cuda" else "cpu"
    found = stack.read(Cuda.describe(place.index) if device == "cuda" else None, built_archs(), Path(), None)
    repair = rules.repair(found) if device == "cuda" else {}
    obstacles = rules.obstacles(found, device, repaired=bool(repair))
    expected, problem = _references(target)
    if device == "cuda":
        obstacles.insert(0, _NO_BUCKETS)
    usable = [each for each in modes.ladder(device, tuple(named)) if each not in _ONLY_IN_A_SERVER]
    names = [each for each in usable if each in named or not modes.is_bucketed(each, device)]
    ladder = Ladder(device, names, [problem, *obstacles] if problem else obstacles, repair)
    guarded = _Guard(target.module, ladder)
    guarded.install()
    while (name := ladder.best) != EAGER:
        try:
            if isinstance(failure := canary.run(name, str(place), repair), Failure):
                raise probing.Rejected(failure)
            os.environ.update(repair)
            ladder.passed(name, _probe(guarded, target, expected, name))
            break
        except Exception as error:
            guarded.mode = None
            ladder.failed(name, probing.as_failure(error, remedies.LEAVE_OUT))
    guarded.start_serving()
    return guarded.report


def _references(target: Target) -> tuple[list[list[torch.Tensor]], Failure | None]:
    try:
        if expected := [_tensors(call()) for call in target.calls]:
            return expected, None
        cause = "safeserve cannot tell what inputs this module takes"
    except Exception as error:
        cause = f"the module does not take the trial inputs ({catalogue.diagnose(catalogue.describe(error)).cause})"
    return [], Failure(cause, "Pass example_inputs: a list of calls, one of them with a batch of 1.", Need.NETWORK)


def _tensors(output: Any) -> list[torch.Tensor]:
    return [each.detach().cpu() for each in tree_flatten(output)[0] if isinstance(each, torch.Tensor)]


def _probe(guarded: _Guard, target: Target, expected: list[list[torch.Tensor]], name: str) -> float:
    guarded.mode = mode = TorchCompile(name, _with_own_code(guarded.eager), Path.cwd())
    lowered = any(each.is_floating_point() and each.element_size() < 4 for each in target.module.parameters())
    allowed = tolerances.SIXTEEN_BITS if lowered else tolerances.LIBRARY
    for turn in range(probing.ROUNDS + 1):
        if turn == probing.ROUNDS:
            mode.seal()
        for number, (call, wanted) in enumerate(zip(target.calls, expected, strict=True), 1):
            where = f"trial input {number}"
            got = _tensors(mode.run_compiled(where, call))
            if not wanted or [each.shape for each in got] != [each.shape for each in wanted]:
                raise probing.wrong_numbers(where, "the output has no tensors of eager's shapes")
            pairs = [(ours.double(), theirs.double()) for ours, theirs in zip(got, wanted, strict=True)]
            errors = [float((ours - theirs).norm() / theirs.norm().clamp(min=1e-6)) for ours, theirs in pairs]
            if not all(error <= allowed.vectors for error in errors):
                raise probing.wrong_numbers(where, f"the output differs from eager's by {max(errors):.2%}")

    def timed_calls(chosen: TorchCompile | None) -> list[Callable[[], object]]:
        def load(call: Callable[[], Any]) -> None:
            guarded.mode = chosen
            _tensors(call())

        return [functools.partial(load, call) for call in target.calls[:2]]

    speedup = racing.require_faster(timed_calls(None), timed_calls(mode))
    guarded.mode = mode
    return speedup


def _with_own_code(forward: Callable[..., Any]) -> Callable[..., Any]:
    """torch keeps compiled graphs on a function's code, where a rejected mode's would be found again."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    return types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
