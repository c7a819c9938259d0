"""The process that diagnostics.canary starts, with MODE and DEVICE as arguments. Even importing torch may fail."""

import json
import sys
from pathlib import Path
from typing import Any

from safeserve.core import modes, tolerances
from safeserve.core.scratch import scratch_folder, scratch_for_children
from safeserve.diagnostics import catalogue
from safeserve.diagnostics.canary import MARK


def _run_tiny_network(mode: str, wanted: str) -> dict[str, Any]:
    import torch

    from safeserve.engine.device import built_archs, open_device

    name, _, index = wanted.partition(":")
    device = open_device(name, int(index or 0), lambda: None)
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.GELU(), torch.nn.LayerNorm(16)).to(device.target)
    examples = torch.randn(3, 4, 16, device=device.target)
    with torch.no_grad(), scratch_folder("canary") as scratch, scratch_for_children():
        forward = _make_mode(mode, network, examples[0], device, Path(scratch))
        for example in examples:
            expected = network(example).cpu()
            if not (forward(example).cpu() - expected).norm() <= tolerances.SIXTEEN_BITS.vectors * expected.norm():
                raise ArithmeticError("a tiny kernel gave wrong numbers")
    if forward.compiled and not forward.runs:
        raise RuntimeError("compiling did nothing: no compiled code ran")
    return {"device": device.name, "archs": built_archs()}


def _make_mode(mode: str, network: Any, example: Any, device: Any, scratch: Path) -> Any:
    import torch

    from safeserve.engine.modes import Eager
    from safeserve.engine.stock.compiled import Aot, compile_or_capture

    if mode == modes.EAGER:
        return Eager(network)
    if mode == modes.AOT:
        Aot.build(lambda: torch.export.export(network, (example,)), scratch)
        return Aot(scratch, device, [])
    return compile_or_capture(mode, network, Path.cwd(), device)


if __name__ == "__main__":
    try:
        report = _run_tiny_network(*sys.argv[1:3])
    except Exception as error:
        report = {"error": catalogue.with_causes(error)}
    print(f"\n{MARK}{json.dumps(report)}", flush=True)
