"""Records a model's answers where there is no torch: from its family on NumPy, which the tests hold to transformers.

No stock model can contradict the family here, so whatever that would notice has to be refused before.
"""

import functools
import math
from typing import Any

import numpy as np
import transformers

from safeserve.checkpoint.bounds import Bounds
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import extras, machine
from safeserve.core.errors import FatalError
from safeserve.core.modes import NUMPY_PROOF
from safeserve.core.settings import Settings
from safeserve.engine import arrays
from safeserve.engine.cpu import Cpu
from safeserve.engine.encoder import samples as encoder_samples
from safeserve.engine.encoder.probe import LONGEST_PROBED
from safeserve.engine.generator import samples as generator_samples
from safeserve.engine.generator.prompts import GenerationTask
from safeserve.engine.heartbeat import Beat
from safeserve.engine.metadata import fit
from safeserve.engine.metadata.config import load_config
from safeserve.engine.metadata.generation import Tables, load_generation_config, read_traits
from safeserve.engine.metadata.tokenizer import for_encoder, load_tokenizer
from safeserve.engine.native import on_numpy
from safeserve.engine.native.answers import Answers, EncoderAnswers, GeneratorAnswers, resolved
from safeserve.engine.native.encoder import NativeEncoder
from safeserve.engine.native.generator import budgets_on_cpu
from safeserve.engine.native.kernels import panels
from safeserve.engine.native.on_numpy import NumpyOperations, Texts
from safeserve.engine.tasks.load import load_task
from safeserve.engine.tokens.tokenizer import Encoding, Tokenizer
from safeserve.families import FAMILIES, family_of
from safeserve.families.family import Config, Floats, MissingWeight, Saved
from safeserve.families.operations import Tokens

_POSITIONS = 8192  # No sample has more tokens.
# transformers reads these as it loads any model's weights, though no config class declares them.
LOADING_KEYS = ("quantization_config", "transformers_weights", "fusion_config", "distributed_config")
_ROWS = {"words": "vocab_size", "positions": "max_position_embeddings", "types": "type_vocab_size"}  # of each table


def record(checkpoint: Checkpoint, settings: Settings, beat: Beat = lambda: None) -> Answers:
    """Raises FatalError, and NotImplementedError for what only the stock model can run."""
    reference = _Reference(checkpoint, settings, beat)
    return reference.as_generator() if checkpoint.generates else reference.as_encoder()


def unknown_keys(config: Any) -> list[str]:
    """Those that its class has beyond every config's, and that its family has never heard of."""
    common = transformers.PretrainedConfig().to_dict()
    return [key for key in type(config)().to_dict() if key not in common and not FAMILIES[config.model_type].knows(key)]


class _Reference:
    def __init__(self, checkpoint: Checkpoint, settings: Settings, beat: Beat) -> None:
        self._checkpoint, self._settings, self._config = checkpoint, settings, load_config(checkpoint)
        for key in unknown_keys(self._config):
            if getattr(self._config, key) != getattr(type(self._config)(), key):
                raise NotImplementedError(f"it does not know the {key} that config.json sets")
        for key in filter(checkpoint.config.get, LOADING_KEYS):
            raise NotImplementedError(f"it does not implement the {key} that config.json sets")
        if getattr(self._config, "rope_parameters", None) and hasattr(self._config, "standardize_rope_params"):
            self._config.standardize_rope_params()  # transformers does this only as it builds the model.
        self._family = family_of(checkpoint, resolved(self._config), _POSITIONS)
        weights, self._warnings = self._read_weights()
        self._run = functools.partial(NumpyOperations(weights, beat).run, self._family)
        self._words = len(weights["words"])
        self._is_tiny = panels.is_tiny(checkpoint.weights.shapes)
        self._tokenizer = load_tokenizer(checkpoint)

    def _read_weights(self) -> tuple[dict[str, Floats], list[str]]:
        """With the warnings about them."""
        checkpoint, config = self._checkpoint, self._family.config
        if (size := 4 * sum(map(math.prod, checkpoint.weights.shapes.values()))) > machine.free_memory():
            cause = f"In float32, {checkpoint.root} takes {size / 1e6:,.0f} MB, which is more than the free memory"
            raise FatalError(f"{cause}. Use a larger machine, or 16-bit floats. {extras.remedy('torch')}")
        saved = Saved(arrays.read(checkpoint.weights.files), self._family)
        try:
            weights = on_numpy.lay_out(self._family.weights(saved))
        except MissingWeight as error:
            path = checkpoint.weights.files[0]
            cause = f"{path} lacks {error.args[0]}, or has it in another shape than config.json gives"
            remedy = "Save the trained model with save_pretrained, or let transformers read it as it is."
            raise FatalError(f"{cause}. {remedy} {extras.remedy('torch')}") from None
        fit.refuse_missing(checkpoint, _misshapen(weights, config))
        return weights, fit.check(checkpoint, list(saved.unread))

    def as_encoder(self) -> Answers:
        checkpoint, family, config = self._checkpoint, self._family, dict(self._family.config)
        first = family.first_position(config)
        tokenizer = for_encoder(self._tokenizer, checkpoint, self._settings, config, self._words, first, self._warnings)
        encoder = NativeEncoder(checkpoint, family, tokenizer, bool(config.get("type_vocab_size")), self._warnings)

        def answer(text: Encoding) -> Floats:
            return encoder.forward([text], self._run)[0]

        encoder.size = answer(Encoding([self._words - 1], None)).shape[1]
        task = load_task(checkpoint, self._settings, encoder)
        longest = min(LONGEST_PROBED, encoder.max_tokens)
        lengths = encoder_samples.lengths_up_to(longest, [longest])
        if past := encoder_samples.length_past_window(family, longest, encoder.max_tokens):
            lengths.append(past)
        samples = [encoder_samples.take_sample(task, answer, length, 0) for length in lengths]
        outputs = EncoderAnswers.of(task, encoder.takes_types, samples)
        keeps_float32 = self._is_tiny or not task.smooth or (encoder.per_token and family.magnifies_rounding)
        precision, chats = "float32" if keeps_float32 else "int16", bool(encoder.as_messages)
        return Answers.record(self._config, tokenizer, chats, encoder.warnings, precision, outputs, NUMPY_PROOF)

    def as_generator(self) -> Answers:
        checkpoint, settings, tables = self._checkpoint, self._settings, Tables(self._words, 0)
        defaults = load_generation_config(checkpoint)
        traits = read_traits(
            self._config, defaults, self._tokenizer, tables, tables, checkpoint, settings, self._warnings
        )
        task = GenerationTask(traits, self._tokenizer, checkpoint, settings)
        task.budgets = budgets_on_cpu(task, self._family, settings)

        def last_logits(_: list[int], ids: list[int], count: int) -> Floats:
            places, whole = np.arange(len(ids)), Texts(np.array([0, len(ids)]))
            return self._run(Tokens(np.array(ids), places, 0 * places, whole, places[-count:]))[:, : task.vocabulary]

        lengths = generator_samples.prompt_lengths(task, Cpu())
        outputs = GeneratorAnswers(traits, [generator_samples.take_sample(task, last_logits, each) for each in lengths])
        precision = "int16" if checkpoint.saved_dtype == "bfloat16" and not self._is_tiny else "float32"
        tokenizer = Tokenizer(self._tokenizer, Bounds(traits.readable, 0, 0, task.target.most, 0))
        return Answers.record(self._config, tokenizer, True, [], precision, outputs, NUMPY_PROOF)


def _misshapen(weights: dict[str, Floats], config: Config) -> list[str]:
    """Those that NumPy would take in any size. It refuses a layer whose inputs do not fit."""
    rows = {name: config[key] for name, key in _ROWS.items() if name in weights}
    if size := config.get("intermediate_size"):
        rows |= {name: size for name in weights if name.endswith(".up.weight")}
    return [name for name, count in rows.items() if len(weights[name]) != count]
