"""Checks for a GPU that need none. Run as a script, it prints what they find on this stack, as JSON."""

import functools
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import fake_attention
import fake_gpu
import torch
import transformers
from torch._inductor import compile_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from safeserve.checkpoint.folder import inspect
from safeserve.core.settings import Settings
from safeserve.diagnostics.driver import Gpu
from safeserve.engine.device import Cuda, Device
from safeserve.engine.generator.probe import made_up_step
from safeserve.engine.native.generator import slot_shapes
from safeserve.engine.native.loading import read_weights
from safeserve.engine.native.on_torch import attention
from safeserve.engine.native.on_torch.cached_attention import CachedAttention
from safeserve.engine.native.on_torch.encoder import GraphEncoder
from safeserve.engine.native.on_torch.operations import TorchOperations
from safeserve.engine.stock.compiled import TorchCompile
from safeserve.engine.stock.encoder.model import StockEncoderModel
from safeserve.engine.stock.generator.model import StockGeneratorModel
from safeserve.engine.stock.interface import Setup
from safeserve.engine.stock.precision import PrecisionChooser
from safeserve.families import FAMILIES
from safeserve.families.operations import Attention
from small_models import save_generator, save_setfit

aten = torch.ops.aten
_CAPTURED_AS_STOCK = ("bert", "roberta", "distilbert", "mpnet")


class HostTraffic(TorchDispatchMode):
    """With the meta device in a GPU's place, notes each operation that would wait for it, or copy to or from it."""

    def __init__(self):
        super().__init__()
        self.found, self.operations = set(), 0

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        given = [each for each in tree_flatten((args, kwargs))[0] if isinstance(each, torch.Tensor)]
        if operation is aten._local_scalar_dense.default and given[0].is_meta:
            self.found.add(str(operation))
            return False
        if operation is aten.masked_fill.Tensor and not args[2].is_meta:  # A GPU takes this scalar, and meta does not.
            operation, args = aten.masked_fill.Scalar, (*args[:2], args[2].item())
        result = operation(*args, **(kwargs or {}))  # It raises for a copy to the host.
        if any(getattr(each, "is_meta", False) for each in tree_flatten(result)[0]):
            self.operations += 1
            copies = operation in (aten._to_copy.default, aten.copy_.default)
            if any(not each.is_meta and (each.ndim or copies) for each in given):
                self.found.add(str(operation))
        return result


def host_traffic(network, *inputs):
    inputs = [each.to("meta") for each in inputs]
    # transformers leaves out some of its own checks during a capture.
    with torch.no_grad(), mock.patch("torch.cuda.is_current_stream_capturing", lambda: True), HostTraffic() as spy:
        network(*inputs)
    assert spy.operations > 20
    return sorted(spy.found)


def given_to_inductor(forward, *inputs):
    """What, in the graphs that `forward` compiles, a CUDA graph could not hold."""
    found, graphs = [], []

    def spy(graph, examples, **_):
        graphs.append(graph)
        tensors = [each for each in examples if isinstance(each, torch.Tensor)]
        found.extend("a float on the CPU" for each in tensors if each.dtype == torch.float64 and not each.ndim)

        def run(arguments):
            return graph(*arguments)

        run._boxed_call = True
        return run

    torch._dynamo.reset()
    spying = functools.partial(compile_fx.compile_fx, inner_compile=spy)
    with mock.patch.object(compile_fx, "compile_fx", spying), torch.no_grad():
        forward()(*inputs)
    assert graphs
    return sorted(set(found))


class PretendGpu(Device):
    """Its tensors are on the CPU, and it is treated as an A10G."""

    name, gpu, _sm = "cuda", Gpu("A10G", 86), 86
    lower_precisions = Cuda.lower_precisions


class Meta(PretendGpu):
    target, gpu = torch.device("meta"), None


def _decided(kind, folder, precision="float32"):
    settings = Settings(precision=precision, max_batch_total_tokens=500)
    model = kind(Setup(inspect(folder), PretendGpu(), settings))
    model.decide(PrecisionChooser(precision, PretendGpu()))
    return model


def _compiled(network):
    return lambda: TorchCompile("reduce-overhead", network, Path())


def encoder(family, folder):
    save_setfit(folder, family)
    model = _decided(StockEncoderModel, folder)
    network = FAMILIES[family](model.record().config, None, 66)
    model.follow(model.info, "eager")
    runner, texts = model._eager(), model._probe.typical()
    batch = runner.lay_out(texts, next(runner.arrange(texts)))
    found = {"inductor": given_to_inductor(_compiled(model.network), runner.grid(batch))} if family == "mpnet" else {}
    native = GraphEncoder(network, read_weights(inspect(folder), network), runner.encoder, Meta(), torch.float16)
    found["native"] = host_traffic(native, torch.from_numpy(native.planes(batch)))
    if family in _CAPTURED_AS_STOCK:
        found["stock"] = host_traffic(model.network.to("meta"), runner.grid(batch))
    return found


def generator(family, folder):
    save_generator(folder, family)
    model = _decided(StockGeneratorModel, folder)
    found, network = {}, FAMILIES[family](model.record().config, None, 64)
    if model._runner:  # transformers 4.37 has no way to share the KV cache.
        grid, table, _ = map(
            torch.from_numpy,
            model._runner.lay_out(made_up_step(model._runner, model._probe.past(model._runner), 5, 64, 0)),
        )
        found["inductor"] = given_to_inductor(_compiled(model.network), grid, table)
        found["stock"] = host_traffic(model.network.to("meta"), grid, table)
    operations = TorchOperations(read_weights(inspect(folder), network), Meta(), torch.float32)
    cache = [torch.zeros(64, *shape, device="meta") for shape in slot_shapes(network)]
    native = CachedAttention(network, operations, cache, 64, lambda *given: given[2] + 0)
    indices = torch.zeros(3, 4, dtype=torch.long), torch.zeros(64, dtype=torch.long), torch.zeros(5, dtype=torch.int32)
    return found | {"native": host_traffic(native.decode, *indices)}


def precision(folder):
    """The choice on a GPU, and how often the weights are loaded for it."""
    save_setfit(folder)
    with mock.patch.object(StockEncoderModel, "_load", autospec=True, side_effect=StockEncoderModel._load) as load:
        return [_decided(StockEncoderModel, folder, "auto").info.precision, load.call_count]


def kernels():
    """Which attention each GPU gets. A call that does not fit this torch's schema would get none."""
    found = {}
    for sm in (61, 75, 86):
        device = PretendGpu()
        device.gpu = Gpu("", sm)
        trials, options = (attention.WHOLE_TEXTS, attention.PREFILL, attention.DECODE), Attention(4, 2, 32, causal=True)
        [kernel] = {attention.find_kernel(device, torch.float16, options, trial)[0] for trial in trials}
        found[f"sm_{sm}"] = getattr(kernel, "__name__", None)
    return found


def main():
    fake_attention.register()
    with tempfile.TemporaryDirectory() as folder, fake_gpu.Halves():
        found = {"kernels": kernels(), "precision": precision(Path(folder))}
    known = {kind: family for kind, family in FAMILIES.items() if kind in transformers.CONFIG_MAPPING}
    known.pop("qwen2", None)  # It runs Llama's code, and transformers would swap our tokenizer for Qwen's.
    checks = [(kind, encoder) for kind, family in known.items() if family.encodes]
    checks += [(kind, generator) for kind in ("gpt2", "llama")]
    found["networks"] = {}
    for family, check in checks:
        with tempfile.TemporaryDirectory() as folder:
            faults = check(family, Path(folder))
        found["networks"] |= {f"{family} {check.__name__} {name}": each for name, each in faults.items()}
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    main()
