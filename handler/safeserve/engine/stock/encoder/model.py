"""An encoder on its device, in the layout and at the precision that the first engine settled on."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from safeserve.checkpoint import bounds
from safeserve.core import machine, modes, tolerances
from safeserve.core.errors import Failure
from safeserve.core.layouts import PADDED, SINGLE
from safeserve.core.modes import Need
from safeserve.core.options import EncoderOptions
from safeserve.core.tolerances import FLOAT32, SIXTEEN_BITS, Deviation
from safeserve.diagnostics import catalogue, remedies
from safeserve.engine import probing
from safeserve.engine.encoder.packing import NARROWEST, Packer, native_buckets
from safeserve.engine.encoder.probe import LONGEST_PROBED, EncoderProbe, EncoderSample
from safeserve.engine.encoder.samples import length_past_window, lengths_up_to, take_sample
from safeserve.engine.encoder.scheduler import EncoderScheduler
from safeserve.engine.heartbeat import Beat
from safeserve.engine.modes import Eager, Mode
from safeserve.engine.native.answers import Answers, EncoderAnswers, resolved
from safeserve.engine.native.kernels import panels
from safeserve.engine.stock import compat, quantize, watch
from safeserve.engine.stock.encoder import load
from safeserve.engine.stock.encoder.network import NetworkEncoder
from safeserve.engine.stock.encoder.runner import StockEncoderRunner
from safeserve.engine.stock.interface import Setup, StockModel
from safeserve.engine.stock.precision import PrecisionChooser
from safeserve.engine.tokens.tokenizer import Encoding
from safeserve.families import FAMILIES, family_of
from safeserve.ipc.messages import ModelInfo, PrecisionTrial

_SWITCHES_ATTENTION = Failure(
    "this model is not compiled, because it swaps its attention layers with the length of the text",
    "This needs no action.",
    Need.NETWORK,
)


class StockEncoderModel(StockModel):
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._load()
        self._layout = SINGLE
        self._config = self._encoder.model.config.to_dict()
        self._longest = min(
            LONGEST_PROBED, self._encoder.max_tokens, bounds.changes_after(self._config) or LONGEST_PROBED
        )
        self.state = []
        self._taken: dict[tuple[int, int], EncoderSample] = {}

    def record(self) -> Answers:
        encoder = self._encoder
        if self._setup.device.name == "cuda":
            samples = self._samples(native_buckets(self._longest, self._packer().budget).widths(), probing.ROUNDS)
        else:
            samples = self._samples([self._longest], rounds=1)
        family = family_of(self._setup.checkpoint, resolved(encoder.model.config), encoder.max_tokens)
        if past := length_past_window(family, self._longest, encoder.max_tokens):
            rounds = probing.ROUNDS if self._setup.device.name == "cuda" else 1
            samples += [take_sample(self.task, encoder.answer, past, 0)] * rounds
        outputs = EncoderAnswers.of(self.task, encoder.takes_types, samples)
        precision = "float32" if self._keeps_float32() else "int16"
        return Answers.record(
            encoder.model.config, encoder.tokenizer, bool(encoder.as_messages), encoder.warnings, precision, outputs
        )

    def _samples(self, lengths: list[int], rounds: int) -> list[EncoderSample]:
        """Of the short lengths, and of these."""
        wanted = list(itertools.product(lengths_up_to(self._longest, lengths), range(rounds)))
        answer = self._encoder.answer
        self._taken |= {each: take_sample(self.task, answer, *each) for each in wanted if each not in self._taken}
        return [self._taken[each] for each in wanted]

    def decide(self, chooser: PrecisionChooser) -> ModelInfo:
        settings, device, model = self._setup.settings, self._setup.device, self._encoder.model
        self._probe = EncoderProbe(self._samples([self._longest], rounds=1))
        weights = sum(tensor.numel() * tensor.element_size() for tensor in model.parameters())
        suits_kernels, warnings = quantize.suits_kernels(model, device), list(self._encoder.warnings)
        del model  # A precision that fails loads the weights again, and these have to be freed first.
        rounding, chosen = self._choose_layout(warnings), settings.precision
        trials: list[PrecisionTrial] = []
        if chosen in ("auto", *tolerances.INTEGERS):
            passed, trials = chooser.choose(self, self._automatic_precisions(suits_kernels))
            chosen, rounding = (passed.precision, passed.deviation) if passed else ("float32", rounding)
            warnings += chooser.warnings(trials, chosen)
        elif chosen != "float32" and not (rounding := self.lower(chosen)).within(SIXTEEN_BITS):
            warnings.append(f"{chosen} {rounding}, which is more than precision=auto would accept.")
        self.network = self._encoder.network(self._layout)
        self.info = dataclasses.replace(
            load.describe(self.task, self._setup, chosen, self._layout),
            precisions=trials,
            warnings=warnings,
            memory=weights,
            working_memory=self._working_memory(),
            rounding=rounding,
            obstacle=_SWITCHES_ATTENTION if self._config.get("attention_type") == "block_sparse" else None,
        )
        return self.info

    def follow(self, info: ModelInfo, mode: str) -> None:
        self.info, self._layout, device = info, info.layout, self._setup.device
        if mode == modes.EAGER:  # Requests are waiting, and the first engine has already probed the longest text.
            self._probe = EncoderProbe(self._samples([], rounds=1))
        elif modes.is_bucketed(mode, device.name):
            self._probe = EncoderProbe(self._samples(self._packer(bucketed=True).widths(), probing.ROUNDS))
        else:
            self._probe = EncoderProbe(self._samples([self._longest], probing.ROUNDS))
        self._convert(info.precision)
        if device.name == "cuda":
            compat.keep_position_buckets_on_device(self._encoder.model, self._encoder.max_tokens)
        self.network = self._encoder.network(self._layout)

    @property
    def slowest_step(self) -> float:
        return self._probe.slowest_step

    def prove(self, mode: Mode, thorough: bool = False) -> None:
        self._probe.check(self.runner(mode), self._allowed(), thorough)

    def timed_calls(self, mode: Mode) -> list[Callable[[], object]]:
        runner, texts = self.runner(mode), self._probe.typical()
        batch = texts[:2] if self._layout == SINGLE else texts
        return [functools.partial(runner, [texts[len(texts) // 2]]), functools.partial(runner, batch)]

    def export(self) -> Any:
        texts, eager = self._probe.typical(), self._eager()
        packer = eager.packer
        grid = eager.grid(eager.lay_out(texts, next(packer.arrange([len(text.ids) for text in texts]))))
        rows = torch.export.Dim("rows", min=1, max=max(2, packer.most_rows(2)))
        width = torch.export.Dim("width", min=2 if packer.layout == SINGLE else NARROWEST, max=packer.max_tokens)
        module = self._encoder.network(self._layout)
        return torch.export.export(module, (grid,), dynamic_shapes=({1: rows, 2: width},), strict=False)

    def scheduler(self, mode: Mode, beat: Beat) -> EncoderScheduler:
        runner = dataclasses.replace(self.runner(mode), beat=beat)
        if not mode.compiled:
            watch.between_layers(self._encoder.model, beat)
        if mode.exported and self._encoder.max_tokens <= self._longest:
            del self._encoder.model
        return EncoderScheduler(runner, beat, self._setup.settings)

    def runner(self, mode: Mode) -> StockEncoderRunner:
        return StockEncoderRunner(self.task, self._encoder, self._setup.device, self._packer(mode.bucketed), mode)

    def lower(self, precision: str) -> Deviation:
        self._convert(precision)
        return self._probe.check(self._eager(), None)

    def restore(self) -> None:
        self._encoder.model = None  # frees the old weights first
        self._load()

    def _load(self) -> None:
        self.task = load.load_onto_device(self._setup)
        assert isinstance(self.task.encoder, NetworkEncoder)
        self._encoder = self.task.encoder

    def _convert(self, precision: str) -> None:
        """In place, so the probe's float32 references have to be taken first. Integers leave the head alone."""
        model = self._encoder.model
        self.load_kernels(precision)
        part = model.base_model if precision in tolerances.INTEGERS else model
        quantize.convert(part, precision, self._setup.device, self._calibrate)

    def _calibrate(self, text: str) -> None:
        self._eager()(
            [each for each in self._encoder.tokenizer([text], EncoderOptions()) if isinstance(each, Encoding)]
        )

    def _packer(self, bucketed: bool = False) -> Packer:
        budget = self._setup.settings.batch_tokens or self._setup.device.batch_tokens
        return Packer(self._layout, self._longest, budget, bucketed)

    def _working_memory(self) -> int:
        """An estimate for float32. A layer's tensors are about 16 times the hidden size, besides attention's."""
        config = self._encoder.model.config
        hidden, heads = getattr(config, "hidden_size", 1024), getattr(config, "num_attention_heads", 16)
        return 4 * self._packer().budget * (16 * hidden + 2 * heads * self._longest)

    def _eager(self) -> StockEncoderRunner:
        return self.runner(Eager(self._encoder.network(self._layout)))

    def _allowed(self) -> Deviation:
        return tolerances.widened(self.info.precision, self.info.rounding)

    def _keeps_float32(self) -> bool:
        """A tiny model gains nothing on a CPU."""
        encoder, family = self._encoder, FAMILIES.get(self._config["model_type"])
        fragile = encoder.per_token and family is not None and family.magnifies_rounding
        on_cpu = self._setup.device.name == "cpu"
        return not self.task.smooth or (on_cpu and (fragile or panels.is_tiny(self._setup.checkpoint.weights.shapes)))

    def _automatic_precisions(self, suits_kernels: bool) -> list[str]:
        device = self._setup.device
        if self._keeps_float32() or self._setup.native_leads:
            return []
        floats = device.lower_precisions()
        if device.name == "cpu" and self._setup.settings.compile[:1] == (modes.NATIVE,):
            floats = []  # A user who names the mode native wants a precision that it has.
        if not suits_kernels:
            return floats
        # Without matrix units the two are equally fast, and int16 is the more exact.
        return [*floats, "int16"] if machine.prefers_bfloat16() else ["int16", *floats]

    def _choose_layout(self, warnings: list[str]) -> Deviation:
        """Texts share a pass if that gives the stock model's numbers. Adds to `warnings`."""
        self._layout = PADDED
        try:
            return self._probe.check(self._eager(), FLOAT32)
        except Exception as error:  # An architecture that cannot take padding may say so in any way at all.
            if not self._setup.device.usable():
                raise
            if catalogue.is_out_of_memory(error):
                cause = f"The {PADDED} layout ran out of memory in its probe, so a slower one is used."
                warnings.append(f"{cause} {remedies.MORE_MEMORY}")
        self._setup.device.release_memory()
        self._layout = SINGLE
        return self._probe.check(self._eager(), FLOAT32)
