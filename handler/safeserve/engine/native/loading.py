"""What an encoder and a generator share in the mode native: how their weights reach the operations."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from safeserve.checkpoint.budgets import Budgets
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.modes import Backend
from safeserve.core.options import EncoderOptions
from safeserve.core.settings import Settings
from safeserve.core.tolerances import Deviation
from safeserve.engine import arrays
from safeserve.engine.cpu import Cpu
from safeserve.engine.heartbeat import Beat
from safeserve.engine.loop import Scheduler
from safeserve.engine.native import on_kernels, on_numpy
from safeserve.engine.native.answers import Answers
from safeserve.engine.native.files import NativeFiles
from safeserve.engine.native.kernels import panels, variant
from safeserve.engine.native.kernels.library import best_library, load_kernels
from safeserve.engine.native.on_numpy import NumpyOperations, Texts
from safeserve.engine.tokens.tokenizer import Encoding, Tokenizer
from safeserve.families import family_of
from safeserve.families.family import Family, Floats, Saved, Weights
from safeserve.families.operations import Activation, Tokens
from safeserve.ipc.messages import ModelInfo

_USUAL_POSITIONS = 8192  # A lower limit does not lay the weights out anew.
_HUGE = 1000


@dataclass(frozen=True)
class NativeSetup:
    checkpoint: Checkpoint
    settings: Settings
    answers: Answers
    files: NativeFiles
    tokenizer: Tokenizer
    backend: Backend
    threads: int
    beat: Beat
    device: str = "cpu"
    gpu: int = 0
    budgets: Budgets | None = None  # a generator's, if an earlier engine has settled them
    stands_in: bool = False  # for the eager mode, whose transformers is too old for the model

    def family(self) -> Family:
        config = self.answers.config
        positions = max(_USUAL_POSITIONS, self.settings.max_total_tokens, self.settings.max_input_tokens + 1)
        positions = max(
            positions, self.budgets.max_total_tokens if self.budgets else self.settings.max_batch_total_tokens
        )
        own = max(config.get("max_position_embeddings", positions), self.tokenizer.bounds.max_tokens)
        return family_of(self.checkpoint, config, min(positions, own))


class NativeModel(ABC):
    """An encoder or a generator, loaded in one precision."""

    set_threads: Callable[[int], None]
    slowest_step = 0.0  # seconds, in the probe
    device = Cpu()
    attention: str | None = None  # on a GPU, the name of its kernel
    warnings: tuple[str, ...] = ()  # about running it in this mode

    @abstractmethod
    def describe(self) -> ModelInfo: ...

    @abstractmethod
    def prove(self, allowed: Deviation, waiting: bool, thorough: bool) -> Deviation:
        """Returns the largest error, or raises Rejected. While requests are `waiting`, it takes only short texts."""

    @abstractmethod
    def scheduler(self) -> Scheduler: ...


def read_weights(checkpoint: Checkpoint, family: Family, precision: str = "float32") -> Weights:
    if checkpoint.adapter:  # Merging it takes torch, once, since the result is kept in the cache.
        from safeserve.engine.stock import pretrained

        saved = arrays.of_tensors(pretrained.load(checkpoint, precision)[0].state_dict())
    else:
        saved = arrays.read(checkpoint.weights.files)
    return family.weights(Saved(saved, family))


def cpu_operations(setup: NativeSetup, family: Family, precision: str) -> NumpyOperations:
    if setup.backend is Backend.NUMPY:
        return NumpyOperations(on_numpy.lay_out(read_weights(setup.checkpoint, family)), setup.beat)
    ordinary = setup.tokenizer(panels.ORDINARY_TEXTS, EncoderOptions()) if precision == "int8" else []
    texts = [each.ids for each in ordinary if isinstance(each, Encoding)]

    def lay_out() -> dict[str, Floats]:
        seen = _inputs_of_layers(setup, family, texts) if precision == "int8" else {}
        return on_kernels.lay_out(read_weights(setup.checkpoint, family), precision, seen)

    kernels = load_kernels(best_library())
    if precision != "float32":
        variant.use_if_faster(kernels)
    kernels.set_threads(setup.threads)
    weights = setup.files.weights([precision, family.positions, texts], lay_out)
    return on_kernels.KernelOperations(kernels, weights, setup.beat)


def _inputs_of_layers(setup: NativeSetup, family: Family, texts: list[list[int]]) -> dict[str, Floats]:
    """What each linear layer is given for these texts in float32. It calibrates int8."""
    seen: dict[str, Floats] = {}

    class Noting(NumpyOperations):
        def linear(
            self, x: Floats, layer: str, activation: Activation | None = None, times: Floats | None = None
        ) -> Floats:
            seen[layer] = x.copy()
            return super().linear(x, layer, activation, times)

    ids = np.concatenate(texts)
    positions = setup.tokenizer.bounds.first_position + np.concatenate([np.arange(len(text)) for text in texts])
    tokens = Tokens(ids, positions, np.zeros_like(ids), Texts(np.cumsum([0, *map(len, texts)])))
    Noting(on_numpy.lay_out(read_weights(setup.checkpoint, family)), setup.beat).run(family, tokens)
    # Rounding in any earlier layer can decide whether a token gets a huge activation, so those are left out.
    huge = [place for place, x in enumerate(seen.values()) if family.magnifies_rounding and np.abs(x).max() > _HUGE]
    return dict(list(seen.items())[max(huge, default=-1) + 1 :])
