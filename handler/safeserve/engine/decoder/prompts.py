"""Causal and sequence-to-sequence models: a prompt becomes tokens and a budget that fit the model's tables."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from safeserve.checkpoint import bounds, budgets, vocabulary
from safeserve.checkpoint.budgets import Budgets
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import Chat, ChatMessage, Input, expect
from safeserve.core.options import EncoderOptions, Grammar, SamplingParams
from safeserve.core.settings import Settings
from safeserve.engine.decoder import chat, sampling, saved_config
from safeserve.engine.decoder.chat_template import ChatTemplate
from safeserve.engine.decoder.grammar import Grammars
from safeserve.engine.decoder.languages import Languages
from safeserve.models import compat, pretrained
from safeserve.models.tokenizer import Encoding, Tokenizer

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
        return (len(self.source) + len(self.ids) + self.budget) * self.beams


class GenerationTask:
    budgets: Budgets

    def __init__(self, checkpoint: Checkpoint, settings: Settings, precision: str, placement: dict[str, Any]) -> None:
        self.seq2seq = checkpoint.seq2seq
        self.model, self.tokenizer, self.warnings = pretrained.load(checkpoint, precision, **placement)
        if not self.seq2seq:
            self.tokenizer.truncation_side = "left"
        config = self.model.config.to_dict()
        writer = self.model.get_decoder() if self.seq2seq else self.model
        reader = self.model.get_encoder() if self.seq2seq else self.model
        self.vocabulary = _rows(writer, self.model)  # the ids that may be generated, since each is read back
        self._readable = _rows(reader, self.model)
        self.warnings += vocabulary.check_sizes(self._readable, self.tokenizer.vocab_size, len(self.tokenizer))
        self.first_position = pretrained.first_position(writer)
        self.target = budgets.positions(config, "decoder", self.first_position)
        self.source = budgets.positions(config, "encoder", pretrained.first_position(reader)) if self.seq2seq else None
        self.window = budgets.shortest_window(config)
        self.sharded = settings.num_shard > 1  # Then nothing can go through generate().
        if self.sharded and self.window:
            self.target = budgets.Positions(min(self.window, self.target.most), fixed=True)
        self._prefix_cache = settings.prefix_cache
        self.specials = dict(zip(self.tokenizer.all_special_ids, self.tokenizer.all_special_tokens, strict=True))
        self.specials |= {
            id_: each.content for id_, each in self.tokenizer.added_tokens_decoder.items() if each.special
        }
        self.name = settings.task if settings.task != "auto" else checkpoint.task

        self._template, self._languages = ChatTemplate(self.tokenizer), Languages(self.tokenizer, self.name)

        stated = self.model.generation_config.to_diff_dict()
        if self.seq2seq:  # As the pipelines do. For a causal model these only hold a max_length that cuts prompts off.
            stated |= (config.get("task_specific_params") or {}).get(self.name, {})
        self._prefix = stated.pop("prefix", None) or getattr(self.model.config, "prefix", None) or ""
        saved_config.check(stated, self.warnings)
        if settings.profile == "torchserve":
            stated |= _EXAMPLE_SAMPLING
        self._defaults = sampling.checked_defaults(stated, self.tokenizer, self.vocabulary, self.seq2seq, self.warnings)
        ends = dict.fromkeys([*self._defaults.get("eos_token_id", []), *self._template.end_ids])
        self._turn_ends = [token for token in ends if token < self.vocabulary]
        self.grammars = Grammars(self.tokenizer, self.vocabulary, self._turn_ends)
        length = stated.get("max_length") if self.seq2seq else None
        self._new_tokens = settings.max_new_tokens or stated.get("max_new_tokens") or (length and length - 1)
        # generate() fills in from here whatever a call leaves unset, and we want it to add nothing.
        self.model.generation_config = compat.bare_generation_config(self._defaults.get("decoder_start_token_id"))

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
        if (isinstance(text, Chat) or options.grammar) and self._turn_ends:
            implied["eos_token_id"] = self._turn_ends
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
        start = None if self.seq2seq else self._defaults.get("bos_token_id")
        return Tokenizer(self.tokenizer, bounds.Bounds(self._readable, 0, 0, most, 0), special=special, if_empty=start)

    def _tokenize(self, text: Input, options: SamplingParams, most: int) -> Encoding:
        if isinstance(text, Chat):  # Its template writes the special tokens.
            prompt, special = self._template.render(text.messages, options.template_variables), False
        else:
            prompt, special = self._prefix + expect(str, text), options.add_special_tokens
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


def _rows(part: Any, model: Any) -> int:
    try:
        table = part.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        table = model.get_input_embeddings()
    return table.weight.shape[0]
