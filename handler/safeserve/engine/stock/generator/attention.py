"""The stock generator as a function of tensors, with every sequence's keys and values in one KV cache.

A step's tokens lie in one row, whichever sequences they belong to. Each writes its keys and values to its own slot,
and attends to the slots that its owner filled before. Only the attention function is ours.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn import functional

# A step's grid has these four rows, with a column for each token. Its table has one for each slot that is attended to.
IDS, POSITIONS, OWNERS, SLOTS = range(4)
SOURCE = -1  # the position of a slot that holds a token of an encoder-decoder's input
_ATTENTION = "safeserve"


class Sources(NamedTuple):
    states: torch.Tensor  # [tokens, hidden]: the encoder's output for the sequences that join in this step
    slots: torch.Tensor


class _Step:
    """Reaches every layer as a keyword argument."""

    def __init__(
        self,
        kv_cache: Sequence[torch.Tensor],
        seen: torch.Tensor,
        turns: list[tuple[torch.Tensor | None, torch.Tensor]],
    ) -> None:
        self.kv_cache = kv_cache  # keys and values by turns, each [slots, heads, size]; empty for a dry run
        self.seen = seen  # the slots of the step's sequences
        self.turns = turns  # the slots to write and the mask, for each attention of a layer
        self.shapes: list[torch.Size] = []
        self.beat: Callable[[], None] | None = None


def _attend(
    _: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, *, step: _Step, **more: Any
) -> tuple[torch.Tensor, None]:
    """[1, heads, tokens, size] in, and [1, tokens, heads, size] out."""
    if more.get("softcap") is not None or more.get("s_aux") is not None:
        raise NotImplementedError("its attention has a cap or sinks")
    if step.beat:
        step.beat()
    layer, turn = divmod(len(step.shapes) // 2, len(step.turns))
    slots, mask = step.turns[turn]
    key, value = key[0].transpose(0, 1), value[0].transpose(0, 1)
    step.shapes += [key.shape[1:], value.shape[1:]]
    _, heads, tokens, size = query.shape
    if not step.kv_cache:
        return query.new_zeros(1, tokens, heads, value.shape[-1]), None
    keys, values = step.kv_cache[2 * layer], step.kv_cache[2 * layer + 1]
    if slots is not None:
        keys.index_copy_(0, slots, key)
        values.index_copy_(0, slots, value)
    keys, values = (each.index_select(0, step.seen).transpose(0, 1)[None] for each in (keys, values))
    # Heads that share keys become more queries of one head, so that the keys are never repeated.
    groups = heads // keys.shape[1]
    if groups > 1:
        query, mask = query.reshape(1, -1, groups * tokens, size), mask.repeat(1, 1, groups, 1)
    output = functional.scaled_dot_product_attention(query, keys, values, mask, scale=more.get("scaling"))
    return output.reshape(1, heads, tokens, -1).transpose(1, 2), None


class Stepper(torch.nn.Module):
    """Raises NotImplementedError for a model that could read past a table this way. The probe judges the others."""

    def __init__(self, model: Any, first_position: int) -> None:
        super().__init__()
        if not hasattr(transformers, "AttentionInterface"):
            raise NotImplementedError(f"transformers {transformers.__version__} has no attention interface")
        self.seq2seq: bool = model.config.is_encoder_decoder
        arguments = inspect.signature(model.forward).parameters
        relative_positions = "relative_attention_num_buckets" in model.config.to_dict()
        if not (relative_positions if self.seq2seq else "position_ids" in arguments):
            raise NotImplementedError("it takes no position for each token")
        if not self.seq2seq and not model._can_set_attn_implementation():
            raise NotImplementedError("its attention cannot be replaced")
        self.picks_logits = "logits_to_keep" in arguments
        self.first_position = first_position
        self.dtype = model.dtype
        transformers.AttentionInterface.register(_ATTENTION, _attend)
        # A twin on the same weights, so that generate() keeps the stock attention.
        self.model = copy.deepcopy(model, {id(each): each for each in [*model.parameters(), *model.buffers()]})
        if self.seq2seq:
            self.model.encoder = None
        for module in self.model.modules():
            if hasattr(module, "config"):
                module.config._attn_implementation = _ATTENTION

    def slot_shapes(self, device: torch.device) -> list[torch.Size]:
        """What a slot holds in each tensor of the KV cache."""
        grid = torch.zeros(4, 1, dtype=torch.long, device=device)
        step = self._step(grid, grid, [], None)
        self._call(grid, step, None, None)
        layers = range(0, len(step.shapes), 2 * len(step.turns))
        return [shape for start in layers for shape in step.shapes[start : start + 2]]

    def forward(
        self,
        grid: torch.Tensor,
        table: torch.Tensor,
        picks: torch.Tensor | None,
        kv_cache: Sequence[torch.Tensor],
        sources: Sources | None = None,
        beat: Callable[[], None] | None = None,
    ) -> torch.Tensor:
        """[4, tokens] and [4, slots] to the logits of the picked tokens, or of all."""
        step = self._step(grid, table, kv_cache, sources)
        step.beat = beat
        return self._call(grid, step, picks, sources)

    def _step(
        self, grid: torch.Tensor, table: torch.Tensor, kv_cache: Sequence[torch.Tensor], sources: Sources | None
    ) -> _Step:
        mine = grid[OWNERS, :, None] == table[OWNERS]
        offsets = table[POSITIONS] - grid[POSITIONS, :, None]
        from_source = table[POSITIONS] == SOURCE
        own = self._mask(mine & ~from_source & (offsets <= 0))
        if not self.seq2seq:
            return _Step(kv_cache, table[SLOTS], [(grid[SLOTS], own)])
        first = self.model.decoder.block[0].layer[0].SelfAttention
        buckets = first._relative_position_bucket(
            offsets, False, first.relative_attention_num_buckets, first.relative_attention_max_distance
        )
        own = own + first.relative_attention_bias(buckets).permute(2, 0, 1)
        return _Step(
            kv_cache,
            table[SLOTS],
            [(grid[SLOTS], own.contiguous()), (sources.slots if sources else None, self._mask(mine & from_source))],
        )

    def _mask(self, allowed: torch.Tensor) -> torch.Tensor:
        return torch.where(allowed, 0.0, -torch.inf).to(self.dtype)[None, None]

    def _call(
        self, grid: torch.Tensor, step: _Step, picks: torch.Tensor | None, sources: Sources | None
    ) -> torch.Tensor:
        inputs: dict[str, Any]
        if self.seq2seq:  # The layers project whatever states they are given, and only those of new sources are kept.
            states = sources.states if sources else grid.new_zeros((1, self.model.config.d_model), dtype=self.dtype)
            inputs = {"decoder_input_ids": grid[IDS, None], "encoder_outputs": (states[None],)}
        else:
            inputs = {"input_ids": grid[IDS, None], "position_ids": grid[POSITIONS, None] + self.first_position}
        if picks is not None and self.picks_logits:
            inputs["logits_to_keep"], picks = picks, None
        logits = self.model(**inputs, use_cache=False, return_dict=True, step=step).logits[0]
        return logits if picks is None else logits[picks]


class CachedStepper(torch.nn.Module):
    """The stepper with its KV cache. As buffers, the cache's tensors have the fixed addresses that CUDA graphs need."""

    def __init__(self, stepper: Stepper, kv_cache: list[torch.Tensor]) -> None:
        super().__init__()
        self.stepper = stepper
        self.names = [f"cache{place}" for place in range(len(kv_cache))]
        for name, tensor in zip(self.names, kv_cache, strict=True):
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, grid: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        return self.stepper(grid, table, None, [getattr(self, name) for name in self.names])
