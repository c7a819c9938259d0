"""A loaded generator's layers, by the names that the native network uses. The two share their weights."""

from typing import Any, NamedTuple

import numpy as np
import torch

from safeserve.cache.array_file import Arrays
from safeserve.engine.kernels.int8 import Int8Linear
from safeserve.engine.kernels.linear import KernelLinear
from safeserve.engine.native.decoder import Decoder
from safeserve.engine.native.network import Operations

_GPT2 = {
    "query_key_value": "attn.c_attn", "attention_output": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj",
    "attention_norm": "ln_1", "mlp_norm": "ln_2",
}  # fmt: skip
_LLAMA = {
    "query": "self_attn.q_proj", "key": "self_attn.k_proj", "value": "self_attn.v_proj",
    "attention_output": "self_attn.o_proj", "gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj",
    "attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm",
}  # fmt: skip
_QWEN3 = _LLAMA | {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}


class Sizes(NamedTuple):
    layers: int
    heads: int
    key_heads: int
    size: int  # of a head

    @classmethod
    def of(cls, config: Any) -> "Sizes":
        heads = config.num_attention_heads
        size = getattr(config, "head_dim", None) or config.hidden_size // heads
        return cls(config.num_hidden_layers, heads, getattr(config, "num_key_value_heads", None) or heads, size)

    @property
    def slot_shapes(self) -> list[torch.Size]:
        return [torch.Size([self.key_heads, self.size])] * (2 * self.layers)


class StockParts:
    def __init__(self, model: Any, positions: int) -> None:
        body, self._kind, self.sizes = model.base_model, model.config.model_type, Sizes.of(model.config)
        self.others = {"words": model.get_input_embeddings().weight.data}
        if self._kind == "gpt2":
            layers, names, final_norm, self.epsilon = body.h, _GPT2, body.ln_f, model.config.layer_norm_epsilon
            self.others["positions"] = body.wpe.weight.data
        else:
            names = _QWEN3 if self._kind == "qwen3" else _LLAMA
            layers, final_norm, self.epsilon = body.layers, body.norm, model.config.rms_norm_eps
            self.others["rotations"] = _rotations(body, positions).to(self.others["words"])
        found = {
            f"{at}.{name}": layer.get_submodule(path) for at, layer in enumerate(layers) for name, path in names.items()
        }
        found |= {"final_norm": final_norm, "output": model.lm_head}
        self.linears = {name: each for name, each in found.items() if not name.endswith("norm")}
        for name in found.keys() - self.linears.keys():
            self.others[name] = torch.stack([each.data for each in found[name].parameters()])

    def network(self, operations: Operations[Any]) -> Decoder:
        normed_size = self.sizes.size if self._kind == "qwen3" else None
        return Decoder(operations, self.sizes.layers, self._kind == "gpt2", normed_size)

    def for_kernels(self) -> Arrays | None:
        """The arrays that CpuOperations takes, if every linear layer is on our kernels."""
        if self.others["words"].dtype != torch.float32:
            return None
        arrays = {}
        for name, layer in self.linears.items():
            kernel = layer.on_kernels if isinstance(layer, Int8Linear) else layer
            if not isinstance(kernel, KernelLinear):
                return None
            arrays[f"{name}.panels"], arrays[f"{name}.columns"] = kernel.panels.numpy(), kernel.columns.numpy()
            arrays[f"{name}.shape"] = np.array([kernel.outputs, kernel.inputs, kernel.depth])
            if isinstance(layer, Int8Linear):
                arrays[f"{name}.balance"] = torch.stack([layer.gains, layer.shifts]).numpy()
        return arrays | {name: each.contiguous().numpy() for name, each in self.others.items()}


def _rotations(body: Any, positions: int) -> torch.Tensor:
    """[positions, size]: the cosines and then the sines, from the stock model's own frequencies."""
    rotary = (
        getattr(body, "rotary_emb", None) or body.layers[0].self_attn.rotary_emb
    )  # Older versions have one a layer.
    places = torch.arange(positions, dtype=torch.float32) / getattr(rotary, "scaling_factor", 1)
    angles = torch.outer(places, rotary.inv_freq.float().cpu())
    return torch.cat([angles.cos(), angles.sin()], dim=1) * getattr(rotary, "attention_scaling", 1)
