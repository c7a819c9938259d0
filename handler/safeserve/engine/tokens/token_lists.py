"""Answers the jobs that ask only for a text's tokens, with the tokenizer that the model's answers come from."""

from typing import Any

from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import Job, Result, Token, TokenPredictions, expect
from safeserve.core.options import TokenizeOptions
from safeserve.core.prompts import Prompts


def asks_for_tokens(job: Job) -> bool:
    return any(isinstance(options, TokenizeOptions) for options in job.options[:1])


def list_tokens(job: Job, tokenizer: Any, prompts: Prompts) -> Result | RequestError:
    """`tokenizer` is transformers', or None where the model's library tokenizes out of our sight."""
    if tokenizer is None:
        return RequestError(Kind.NOT_SUPPORTED, "This model does not show its tokens.")
    lists, special_ids = [], set(tokenizer.all_special_ids)
    try:
        for text, given in zip(job.texts, job.options, strict=True):
            options = expect(TokenizeOptions, given)
            prompted = prompts.find(options) + expect(str, text)
            lists.append(TokenPredictions(_tokens(tokenizer, prompted, options.add_special_tokens, special_ids)))
    except RequestError as error:
        return error.with_traceback(None)
    except Exception as error:  # A tokenizer's own message may quote the text.
        return RequestError(Kind.MODEL_FAILED, f"made the tokenizer fail ({type(error).__name__}).", index=len(lists))
    return Result(lists, 0)


def _tokens(tokenizer: Any, text: str, add_special_tokens: bool, special_ids: set[int]) -> list[Token]:
    encoded = tokenizer([text], add_special_tokens=add_special_tokens, verbose=False)
    [ids] = encoded["input_ids"]
    spans = encoded.encodings[0].offsets if tokenizer.is_fast else [(0, 0)] * len(ids)
    tokens = []
    for token_id, name, (start, stop) in zip(ids, tokenizer.convert_ids_to_tokens(ids), spans, strict=True):
        special = token_id in special_ids
        if start == stop:
            tokens.append(Token(id=token_id, text=name, special=special, start=None, stop=None))
        else:
            tokens.append(Token(id=token_id, text=text[start:stop], special=special, start=start, stop=stop))
    return tokens
