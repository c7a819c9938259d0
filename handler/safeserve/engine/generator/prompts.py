"""Causal and sequence-to-sequence models: a prompt becomes tokens and a budget that fit the model's tables."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from safeserve.checkpoint import bounds
from safeserve.checkpoint.budgets import Budgets, Positions
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import Chat, ChatMessage, Input, Job, expect
from safeserve.core.options import EncoderOptions, Grammar, SamplingParams
from safeserve.core.settings import Settings
from safeserve.engine.generator import chat, sampling
from safeserve.engine.generator.chat_template import ChatTemplate
from safeserve.engine.generator.grammar import Grammars
from safeserve.engine.generator.kv_cache import BLOCK
from safeserve.engine.generator.languages import Languages
from safeserve.engine.tasks.base import TRIAL
from safeserve.engine.tokens.tokenizer import Encoding, Tokenizer
from safeserve.ipc.messages import ModelInfo

_NEW_TOKENS, _NEW_CHAT_TOKENS = 256, 1024
_ABSURD_TOKENS = 100_000  # Clients often ask for a few thousand more than fit. This many is a mistake.
_EXAMPLE_SAMPLING = {"do_sample": True, "top_p": 0.95, "top_k": 60}


@dataclass(frozen=True)
class Prompt:
    source: list[int]  # what the encoder reads, if there is one
    ids: list[int]  # what the decoder starts from
    budget: int  # new tokens
    config: dict[str, Any]
    options: SamplingParams
    truncated: bool
    warnings: list[str]
    own_budget: bool  # the caller chose it, or has been told that it was lowered
    continued: bool  # the new text joins the prompt's, so its first space counts

    @property
    def beams(self) -> int:
        return self.config.get("num_beams", 1)

    @property
    def cache_tokens(self) -> int:
        """Each further beam may end with a block that is almost empty."""
        return (len(self.source) + len(self.ids) + self.budget) * self.beams + BLOCK * (self.beams - 1)


@dataclass(frozen=True)
class GeneratorTraits:
    """What is read off the stock model. The mode native gets them with its stored answers."""

    vocabulary: int  # the ids that may be generated, since each is read back
    readable: int
    source: Positions | None  # the encoder's, if there is one
    target: Positions
    window: int | None
    specials: list[tuple[int, str]]
    prefix: str
    defaults: dict[str, Any]  # the checkpoint's generation config
    turn_ends: list[int]
    template_variables: list[str]
    continues_replies: bool  # This transformers can continue an assistant's message.
    warnings: list[str]


def task_name(checkpoint: Checkpoint, settings: Settings) -> str:
    return settings.task if settings.task != "auto" else checkpoint.task


class GenerationTask:
    budgets: Budgets

    def __init__(self, traits: GeneratorTraits, tokenizer: Any, checkpoint: Checkpoint, settings: Settings) -> None:
        """`tokenizer` is transformers', or a PlainTokenizer."""
        self.traits, self.tokenizer, self.name = traits, tokenizer, task_name(checkpoint, settings)
        self.seq2seq, self.vocabulary, self.specials = checkpoint.seq2seq, traits.vocabulary, dict(traits.specials)
        self.target = traits.target
        self.sharded = settings.num_shard > 1  # Then nothing can go through generate().
        if self.sharded and traits.window:
            self.target = Positions(min(traits.window, self.target.most), fixed=True)
        self._prefix_cache = settings.prefix_cache
        self._template = ChatTemplate(tokenizer, traits.template_variables, traits.continues_replies)
        self._languages = Languages(tokenizer, self.name)
        self._defaults = traits.defaults | (_EXAMPLE_SAMPLING if settings.profile == "torchserve" else {})
        self.grammars = Grammars(tokenizer, self.vocabulary, traits.turn_ends)
        length = traits.defaults.get("max_length") if self.seq2seq else None
        self._new_tokens = settings.max_new_tokens or traits.defaults.get("max_new_tokens") or (length and length - 1)

    def describe(self, precision: str, layout: str) -> ModelInfo:
        return ModelInfo(
            task=self.name,
            precision=precision,
            layout=layout,
            max_tokens=self.budgets.max_input_tokens,
            trial=Job([TRIAL], SamplingParams({"max_new_tokens": 2}).copies()),
            warnings=list(self.traits.warnings),
            budgets=self.budgets,
            chats=bool(getattr(self.tokenizer, "chat_template", None)),
        )

    def scope(self, options: SamplingParams) -> str:
        """Prompts of one scope share work, and so can tell from the time taken what the others have sent."""
        if self._prefix_cache == "true":
            return ""
        keyed = self._prefix_cache == "auto" and options.cache_key
        return f"key {options.cache_key}" if keyed else f"prompt {options.nonce}"

    def shares_prefixes(self, options: SamplingParams) -> bool:
        has_company = self._prefix_cache == "true" or bool(options.cache_key) or options.count > 1
        return has_company and self._prefix_cache != "false" and not self.seq2seq

    def grammar(self, options: SamplingParams) -> Grammar | None:
        return options.grammar and options.grammar._replace(scope=self.scope(options))

    def prepare(self, text: Input, options: SamplingParams) -> Prompt:
        """Raises RequestError. Prompt plus budget never exceeds the model's positions."""
        if options.template_variables and not isinstance(text, Chat):
            raise RequestError(Kind.INVALID_PARAMETER, "chat_template_kwargs needs messages. Leave it out.")
        config = sampling.merge(self._defaults | self._implied(text, options), options, self.vocabulary)
        if self.sharded and config.get("num_beams", 1) > 1:
            raise RequestError(Kind.INVALID_PARAMETER, "A sharded model has no beam search. Send num_beams as 1.")
        limits, asked, is_chat = self.budgets, options.config, isinstance(text, Chat)
        wanted = asked.get("max_new_tokens") or self._new_tokens or (_NEW_CHAT_TOKENS if is_chat else _NEW_TOKENS)
        for name in ("max_new_tokens", "max_length"):
            if asked.get(name, 0) > max(_ABSURD_TOKENS, limits.max_total_tokens):
                message = f"{name} is far past the limit of {limits.max_total_tokens:,} tokens (max_total_tokens)."
                raise RequestError(Kind.INVALID_PARAMETER, message, asked[name])

        most = min(options.max_tokens or limits.max_input_tokens, limits.max_input_tokens)
        tokens = self._tokenize(text, options, most)
        if tokens.truncated:
            # Cutting just enough would leave room for a single token.
            room = 0 if self.seq2seq else min(wanted, limits.max_total_tokens // 2)
            tokens = self._cut(text, options, min(most, limits.max_total_tokens - room), most)
        source, ids = (tokens.ids, [config["decoder_start_token_id"]]) if self.seq2seq else ([], tokens.ids)
        if "max_length" in asked and "max_new_tokens" not in asked:
            wanted = asked["max_length"] - len(ids)
            if wanted < 1:
                message = (
                    f"takes {len(ids):,} tokens, and max_length, which counts them, is {asked['max_length']:,}. "
                    "Send max_new_tokens instead."
                )
                raise RequestError(Kind.INVALID_PARAMETER, message, index=0)

        budget = min(wanted, limits.max_total_tokens - len(ids))
        own = "max_new_tokens" in asked or "max_length" in asked or budget < wanted
        warnings = []
        if tokens.truncated and is_chat:
            warnings.append(f"The chat was cut to {len(tokens.ids):,} tokens, by leaving out its oldest text.")
        elif tokens.truncated:
            end = "last" if self.tokenizer.truncation_side == "left" else "first"
            warnings.append(f"The prompt was cut to its {end} {len(tokens.ids):,} tokens.")
        if budget < wanted:
            warnings.append(
                f"max_new_tokens was clamped from {wanted:,} to {budget:,}: {len(ids):,} of the "
                f"{limits.max_total_tokens:,} tokens (max_total_tokens) were already taken."
            )
        if not options.stop and (stops := config.get("stop_strings")):
            options = dataclasses.replace(options, stop=(stops,) if isinstance(stops, str) else tuple(stops))
        continued = not self.seq2seq and (not isinstance(text, Chat) or text.messages[-1]["role"] == "assistant")
        prompt = Prompt(source, ids, budget, config, options, tokens.truncated, warnings, own, continued)
        if prompt.cache_tokens > limits.max_batch_total_tokens:
            message = (
                f"needs a cache of {prompt.cache_tokens:,} tokens for {prompt.beams} beams, and the limit is "
                f"{limits.max_batch_total_tokens:,} (max_batch_total_tokens). Lower num_beams or max_new_tokens."
            )
            raise RequestError(Kind.TOO_LARGE, message, index=0)
        return prompt

    def _implied(self, text: Input, options: SamplingParams) -> dict[str, Any]:
        """The defaults that follow from the request's kind and language."""
        implied: dict[str, Any] = {}
        if (isinstance(text, Chat) or options.grammar) and self.traits.turn_ends:
            implied["eos_token_id"] = self.traits.turn_ends
        if grammar := self.grammar(options):
            if self.seq2seq:
                raise RequestError(Kind.INVALID_PARAMETER, "A schema or grammar needs a causal model.")
            self.grammars.check(grammar)
            implied |= {"num_beams": 1, "stop_strings": None}
        if (language := self._languages.target_id(options.tgt_lang)) is not None:
            if language >= self.vocabulary:
                raise RequestError(
                    Kind.INVALID_PARAMETER, "The model's embedding has no row for tgt_lang.", options.tgt_lang
                )
            if options.tgt_lang and options.config.get("forced_bos_token_id", language) != language:
                raise RequestError(
                    Kind.INVALID_PARAMETER, "tgt_lang and forced_bos_token_id disagree. Send one of them."
                )
            implied["forced_bos_token_id"] = language
        return implied

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _tokenizer(self, special: bool, most: int) -> Tokenizer:
        start = None if self.seq2seq else self.traits.defaults.get("bos_token_id")
        return Tokenizer(
            self.tokenizer, bounds.Bounds(self.traits.readable, 0, 0, most, 0), special=special, if_empty=start
        )

    def _tokenize(self, text: Input, options: SamplingParams, most: int) -> Encoding:
        if isinstance(text, Chat):  # Its template writes the special tokens.
            prompt, special = self._template.render(text.messages, options.template_variables), False
        else:
            prompt, special = self.traits.prefix + expect(str, text), options.add_special_tokens
        with self._languages.reading(options.src_lang):
            [tokens] = self._tokenizer(special, most)([prompt], EncoderOptions(truncate=options.truncate))
        if isinstance(tokens, RequestError):
            raise tokens
        return tokens

    def _cut(self, text: Input, options: SamplingParams, wanted: int, most: int) -> Encoding:
        if not isinstance(text, Chat):
            return self._tokenize(text, options, wanted)
        tokenizer = self._tokenizer(False, most)

        def count(messages: list[ChatMessage]) -> int:
            return tokenizer.count(self._template.render(messages, options.template_variables), most)

        messages = chat.shorten(text.messages, count, wanted, most)
        return self._tokenize(Chat(messages), options, most)._replace(truncated=True)
