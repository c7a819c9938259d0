"""One prompt's growing text: whole characters only, up to its first reason to stop."""

from collections.abc import Callable

from safeserve.core.jobs import Completion, GeneratedToken, Likelihood
from safeserve.engine.generator.logits import Logits
from safeserve.engine.generator.prompts import GenerationTask, Prompt
from safeserve.engine.generator.sampling import Sampler

_INCOMPLETE = "\ufffd"  # what a decoder gives for the first bytes of a character


class Detokenizer:
    """A token's text depends on the one before it, so each is decoded behind the last piece that was given out."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: list[int]) -> None:
        self._decode = decode
        tails = (prompt[-length:] for length in range(4, 9))
        self._ids = next((tail for tail in tails if not decode(tail).startswith(_INCOMPLETE)), prompt[-4:])
        self._given = len(self._ids)

    def add(self, token: int, last: bool) -> str:
        self._ids.append(token)
        before, text = self._decode(self._ids[: self._given]), self._decode(self._ids)
        if len(text) <= len(before) or (text.endswith(_INCOMPLETE) and not last):
            return ""
        self._ids = self._ids[self._given :]
        self._given = len(self._ids)
        return text[len(before) :]


class Sequence:
    def __init__(self, task: GenerationTask, prompt: Prompt, row: int) -> None:
        options = prompt.options
        self.prompt = prompt
        self.ids = list(prompt.ids)
        self.tokens: list[GeneratedToken] = []
        self.finish: str | None = None
        seed = f"{options.seed}:{options.rank}"
        self.sampler = Sampler(prompt.config, prompt.source, len(prompt.ids), prompt.budget, seed)
        self._row = row
        grammar = task.grammar(options)
        self._matcher = task.grammars.matcher(grammar) if grammar else None
        self._specials, self._decode = task.specials, task.decode
        self._pieces = Detokenizer(task.decode, prompt.ids if prompt.continued else [])
        self._text = ""
        self._given = 0

    def choose(self, logits: Logits) -> None:
        token, logprob = self.sampler.choose(self.ids, logits, self._matcher.allowed() if self._matcher else None)
        pairs = []
        if (count := self.prompt.options.alternatives) is not None:
            best = zip(logits.tokens[:count].tolist(), (logits.values[:count] - logits.total).tolist(), strict=True)
            pairs = [(token, logprob), *best]
        self.append(token, round(logprob, 6), tuple(self._likelihood(*pair) for pair in pairs))

    def _likelihood(self, token: int, logprob: float) -> Likelihood:
        """It is decoded behind the last token, since some tokenizers drop the first space of a text."""
        last = self.ids[-1:] if self.tokens or self.prompt.continued else []
        if (before := self._decode(last)).endswith(_INCOMPLETE):
            last, before = [], ""
        text = self._specials.get(token) or self._decode([*last, token])[len(before) :]
        return Likelihood(token, text, round(logprob, 6), token in self._specials)

    def append(self, token: int, logprob: float | None, likelihoods: tuple[Likelihood, ...] = ()) -> None:
        self.ids.append(token)
        config, spent = self.prompt.config, len(self.tokens) + 1 >= self.prompt.budget
        is_end = token in config.get("eos_token_id", ()) and not (spent and "forced_eos_token_id" in config)
        if is_end or (self._matcher and self._matcher.completed_by(token)):
            self.finish = "eos_token"
        elif self._specials.get(token) in self.prompt.options.stop:  # It never shows in the text.
            self.finish = "stop_sequence"
        elif spent:
            self.finish = "length"
        searched = len(self._text)
        self._text += self._pieces.add(token, last=self.finish is not None)
        end = self._end(searched)
        text, self._given = self._text[self._given : end], end
        # Clients drop a special token, so one that brings text that was held back does not count as one.
        special = token in self._specials and not text
        self.tokens.append(GeneratedToken(self._row, token, text, logprob, special, searched, likelihoods))

    def end_with(self, tokens: list[int]) -> None:
        """For a beam search, whose text is not known before its end."""
        for token in tokens:
            if not self.finish:
                self.append(token, None)
        self.finish = self.finish or "eos_token"

    def _end(self, searched: int) -> int:
        """How much of the text may be given out."""
        text, options = self._text, self.prompt.options
        starts = ((text.find(stop, max(0, searched - len(stop) + 1)), stop) for stop in options.stop)
        if found := [(start + len(stop), start) for start, stop in starts if start >= 0]:
            self.finish = "stop_sequence"
            return min(found)[0 if options.keep_stop else 1]
        if self.finish or options.keep_stop:
            return len(text)
        begun = (size for stop in options.stop for size in range(len(stop)) if text.endswith(stop[:size]))
        return len(text) - max(begun, default=0)

    def completion(self, reused: int) -> Completion:
        prompt = self.prompt
        warnings = list(prompt.warnings)
        if self.finish == "length" and not prompt.own_budget:
            warnings.append(f"The text stops at {prompt.budget:,} new tokens, since max_new_tokens was not given.")
        seed = prompt.options.seed if prompt.config["do_sample"] else None
        read = len(prompt.source or prompt.ids)
        return Completion(
            self.tokens, self.finish or "length", read, prompt.truncated, warnings, seed, min(reused, read)
        )
