"""A family's forward pass, written down once from its own code, for kernels/replay.c to run in one call.

The family is given operations that compute nothing. They check the shapes, and note what would have been done.
"""

import ctypes
import dataclasses
import itertools
import math
from dataclasses import dataclass

import numpy as np

from safeserve.engine.heartbeat import Beat
from safeserve.engine.native.kernels import panels
from safeserve.engine.native.kernels.layout import Layout, address_of, empty, require
from safeserve.engine.native.kernels.library import ACTIVATIONS, Instruction, Kernels, Operand, Pass
from safeserve.engine.native.on_numpy import Array, Texts
from safeserve.families.family import Family, Floats
from safeserve.families.operations import Activation, Attention, Tokens

_LOOK_UP, _TAKE, _LINEAR, _ADD, _LAYER_NORM, _RMS_NORM, _ATTENTION = range(7)
_NO_MEMORY = 1
_AT_ONCE = 64  # tokens. A pass with more gives a sign of life after each layer.


@dataclass(frozen=True)
class _Value:
    """Stands for an array."""

    number: int  # of the instruction that makes it, or for indices, their place among a pass's
    width: int = 0
    picked: bool = False  # It has rows only for the wanted tokens.
    first: int = 0  # its first column, if it is a part of what was made


@dataclass(frozen=True)
class _Step:
    instruction: Instruction
    out: _Value
    inputs: tuple[_Value | None, ...]


class _Recorder:
    """The operations of families/operations.py. It raises NotImplementedError for what replay.c lacks."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.steps: list[_Step] = []
        self.attentions: set[Attention] = set()

    def _note(self, instruction: Instruction, width: int, picked: bool, *inputs: _Value | None) -> _Value:
        instruction.picked = picked
        self.steps.append(_Step(instruction, _Value(len(self.steps), width, picked), inputs))
        return self.steps[-1].out

    def _require_whole(self, x: _Value, like: _Value | None, where: str) -> None:
        """Only attention takes parts of rows."""
        for each in filter(None, (x, like)):
            require(each == self.steps[each.number].out and each.picked == x.picked, where)

    def look_up(self, table: str, rows: _Value) -> _Value:
        count, width = self._layout.arrays[table].shape
        require(self._layout.arrays[table].dtype == np.float32, table)
        return self._note(
            Instruction(_LOOK_UP, weights=(self._layout.addresses[table],), numbers=(count, rows.number)), width, False
        )

    def take(self, x: _Value, tokens: _Value) -> _Value:
        self._require_whole(x, None, "the wanted tokens")
        return self._note(Instruction(_TAKE), x.width, True, x)

    def linear(
        self, x: _Value, layer: str, activation: Activation | None = None, times: _Value | None = None
    ) -> _Value:
        addresses, outputs, inputs, depth = self._layout.linears[layer]
        if activation not in ACTIVATIONS or inputs % panels.PANEL:
            raise NotImplementedError
        self._require_whole(x, times, layer)
        require(x.width == inputs and (times is None or times.width == outputs), layer)
        return self._note(
            Instruction(_LINEAR, weights=addresses, numbers=(depth, ACTIVATIONS[activation])),
            outputs,
            x.picked,
            x,
            times,
        )

    def thirds(self, x: _Value) -> tuple[_Value, _Value, _Value]:
        size = x.width // 3
        query, key, value = (dataclasses.replace(x, width=size, first=place * size) for place in range(3))
        return query, key, value

    def add(self, x: _Value, other: _Value) -> _Value:
        self._require_whole(x, other, "a sum")
        require(x.width == other.width, "a sum")
        return self._note(Instruction(_ADD), x.width, x.picked, x, other)

    def with_neighbours(self, x: _Value, positions: _Value) -> _Value:
        raise NotImplementedError

    def layer_norm(self, x: _Value, norm: str, epsilon: float, plus: _Value | None = None) -> _Value:
        self._require_whole(x, plus, norm)
        require((plus is None or plus.width == x.width) and self._layout.arrays[norm].shape == (2, x.width), norm)
        instruction = Instruction(_LAYER_NORM, weights=(self._layout.addresses[norm],), epsilon=epsilon)
        return self._note(instruction, x.width, x.picked, x, plus)

    def rms_norm(self, x: _Value, norm: str, epsilon: float) -> _Value:
        [size] = self._layout.arrays[norm].shape
        self._require_whole(x, None, norm)
        require(x.width % size == 0, norm)
        instruction = Instruction(_RMS_NORM, weights=(self._layout.addresses[norm],), numbers=(size,), epsilon=epsilon)
        return self._note(instruction, x.width, x.picked, x)

    def attention(
        self, query: _Value, key: _Value, value: _Value, texts: object, options: Attention, layer: int
    ) -> _Value:
        fits = (
            query.width == options.heads * options.size and key.width == value.width == options.key_heads * options.size
        )
        same_stride = self.steps[key.number].out.width == self.steps[value.number].out.width
        require(fits and same_stride and not (query.picked or key.picked or value.picked), "attention")
        self.attentions.add(options)
        described = ctypes.addressof(self._layout.described(options)[0])
        return self._note(
            Instruction(_ATTENTION, weights=(described,), numbers=(layer,)), query.width, False, query, key, value
        )


def _places(steps: list[_Step]) -> list[int]:
    """Each output's first column in the arena. One that is no longer needed gives way, so the arena stays small."""
    last_use = {each.number: number for number, step in enumerate(steps) for each in step.inputs if each}
    places: list[int] = []
    alive: list[int] = []
    for number, step in enumerate(steps):
        place = 0
        for other in sorted(alive, key=places.__getitem__):
            if places[other] - place >= step.out.width:
                break
            place = places[other] + steps[other].out.width
        places.append(place)
        alive = [each for each in (*alive, number) if last_use.get(each, len(steps)) > number]
    return places


class Recording:
    def __init__(self, family: Family, layout: Layout, picks: bool) -> None:
        """Raises NotImplementedError. With `picks`, it is for passes that want only some of their tokens."""
        recorder, self._layout, self._layers = _Recorder(layout), layout, family.layers
        ids, positions, types, wanted = map(_Value, range(4))
        result = family.body(recorder, Tokens(ids, positions, types, None, wanted if picks else None))
        steps, places = recorder.steps, _places(recorder.steps)

        def operand(each: _Value | None) -> Operand:
            return (
                Operand(places[each.number], each.first, each.width, steps[each.number].out.width)
                if each
                else Operand(-1)
            )

        for step in steps:
            own = step.instruction
            own.out, own.x, own.second, own.third = map(operand, (step.out, *step.inputs, None, None, None)[:4])
        self._instructions = (Instruction * len(steps))(*(step.instruction for step in steps))
        self._result, self._attentions = operand(result), recorder.attentions
        self._columns = max(place + step.out.width for place, step in zip(places, steps, strict=True))
        self._longest = min((layout.described(each)[1] for each in self._attentions), default=math.inf)
        self._pauses = [
            0,
            *(number for number, step in enumerate(steps) if step.instruction.kind == _ATTENTION),
            len(steps),
        ]

    def run(self, kernels: Kernels, tokens: Tokens[Array], beat: Beat) -> Floats:
        """The family's `body`."""
        texts, count = tokens.texts, len(tokens.ids)
        assert isinstance(texts, Texts)
        wanted = tokens.ids if tokens.wanted is None else tokens.wanted
        indices = [
            np.ascontiguousarray(each, np.int64) for each in (tokens.ids, tokens.positions, tokens.types, wanted)
        ]
        fits = len(tokens.positions) == len(tokens.types) == texts.offsets[-1] == count and len(wanted) <= count
        require(fits and texts.longest <= self._longest, "attention")
        arena, address = empty(self._columns, room := count + -count % panels.PANEL)
        own = Pass(
            address,
            room,
            count,
            len(wanted),
            tuple(map(address_of, indices)),
            address_of(texts.spans),
            len(texts.spans),
            threads=kernels.threads,
        )
        if cached := texts.cached:  # The runner has checked the blocks.
            require(len(cached.arrays) == 2 * self._layers, "the KV cache")
            for options in self._attentions:
                self._layout.require_cache_fits(options, *cached.arrays)
            layers = np.array(list(map(address_of, cached.arrays)))
            own.cache, own.blocks, own.most_blocks = (
                address_of(layers),
                address_of(cached.blocks),
                cached.blocks.shape[1],
            )
        for start, end in itertools.pairwise(self._pauses if count > _AT_ONCE else (0, self._pauses[-1])):
            if failed := kernels.replay(own, self._instructions, start, end):
                raise (
                    MemoryError("out of memory") if failed == _NO_MEMORY else IndexError("a token lies outside a table")
                )
            beat()
        width = self._result.width
        return arena[self._result.place :].reshape(-1)[: len(wanted) * width].reshape(-1, width).copy()
