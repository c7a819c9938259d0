"""The bodies that are known by their keys, whatever the profile: reranking, pairs, similarity, OpenAI's embeddings."""

import dataclasses
from types import UnionType
from typing import Any, NamedTuple

from safeserve.core.errors import Kind, RequestError
from safeserve.core.options import (
    ClassifyOptions,
    EmbedOptions,
    EncoderOptions,
    QuestionOptions,
    RankOptions,
    ZeroShotOptions,
)
from safeserve.wire.message import Record

# A dialect is named for the key that holds its texts.
RERANK, DOCUMENTS, PAIRS, SIMILARITY, OPENAI = "texts", "documents", "text_pairs", "sentences", "input"


class Split(NamedTuple):
    inputs: Any
    rest: dict[str, Any]  # the parameters
    default: Record


def split(body: dict[str, Any], default: Record) -> Split | None:
    inner = body["inputs"] if isinstance(body.get("inputs"), dict) else body
    keys = ("inputs",) if inner is not body else ()
    if "source_sentence" in inner:
        sentences, rest = _list(inner, SIMILARITY), _rest(body, inner, keys, "source_sentence", SIMILARITY)
        sparse = isinstance(default.options, EmbedOptions) and default.options.sparse
        record = _as(default, SIMILARITY, "Similarity", EmbedOptions, EmbedOptions(pooled=True, sparse=sparse))
        return Split([*sentences, inner["source_sentence"]], rest, record)
    if "query" in body and DOCUMENTS in body and "inputs" not in body:
        return _documents(body, default)
    if "query" in inner and RERANK in inner:
        pairs = _with_query(inner["query"], _list(inner, RERANK))
        record = _as(default, RERANK, "Reranking", ClassifyOptions | ZeroShotOptions, RankOptions(raw_scores=False))
        return Split(pairs, _rest(body, inner, keys, "query", RERANK), record)
    if "inputs" in body:
        return None
    if PAIRS in body:
        record = _as(default, PAIRS, "Scoring pairs", ClassifyOptions | ZeroShotOptions, RankOptions())
        return Split(_list(body, PAIRS), _rest(body, body, (), PAIRS), record)
    if OPENAI in body and isinstance(default.options, EmbedOptions):
        if default.options.sparse:
            message = 'This model gives sparse embeddings, which OpenAI\'s reply cannot hold. Send {"inputs": ...}.'
            raise RequestError(Kind.NOT_SUPPORTED, message)
        record = _named(_as(default, OPENAI, "", EmbedOptions, EmbedOptions(pooled=True, normalize=True)), body)
        return Split(body[OPENAI], _rest(body, body, (), OPENAI, "model", "user"), record)
    if "question" in body and isinstance(default.options, QuestionOptions):
        asked = {key: body[key] for key in ("question", "context") if key in body}
        return Split(asked, _rest(body, body, (), *asked, "target"), default)
    return None


def _documents(body: dict[str, Any], default: Record) -> Split:
    """Cohere's and Jina's reranking, where a document is a text or {"text": ...}."""
    record = _as(default, DOCUMENTS, "Reranking", ClassifyOptions | ZeroShotOptions, RankOptions(raw_scores=False))
    texts = [each["text"] if isinstance(each, dict) and "text" in each else each for each in _list(body, DOCUMENTS)]
    rest = _rest(body, body, (), "query", DOCUMENTS, "model", "user", "priority")
    if rest.pop("rank_fields", None) not in (None, ["text"]):
        raise RequestError(Kind.INVALID_PARAMETER, 'rank_fields can only be ["text"]. Join the fields into that one.')
    if rest.get("top_n") == 0:  # vLLM's way to ask for all
        del rest["top_n"]
    return Split(_with_query(body["query"], texts), rest, _named(record, body))


def _with_query(query: Any, texts: list[Any]) -> list[list[Any]]:
    if not isinstance(query, str):
        raise RequestError(Kind.INVALID_INPUT, "query must be a string.", query)
    return [[query, text] for text in texts]


def _named(record: Record, body: dict[str, Any]) -> Record:
    """The reply repeats the model's name as the caller gave it."""
    model = body["model"][:256] if isinstance(body.get("model"), str) else record.style.model
    return record._replace(style=dataclasses.replace(record.style, model=model))


def _as(default: Record, dialect: str, what: str, needs: type | UnionType, options: EncoderOptions) -> Record:
    if not isinstance(default.options, needs):
        model = "an embedding model" if needs is EmbedOptions else "a cross-encoder"
        raise RequestError(Kind.NOT_SUPPORTED, f"{what} needs {model}, and this is not one.")
    options = dataclasses.replace(options, truncate=default.options.truncate)
    return default._replace(options=options, style=dataclasses.replace(default.style, dialect=dialect))


def _list(holder: dict[str, Any], key: str) -> list[Any]:
    if not isinstance(holder.get(key), list):
        raise RequestError(Kind.INVALID_INPUT, f"{key} must be a list.", holder.get(key))
    return holder[key]


def _rest(body: dict[str, Any], inner: dict[str, Any], outer: tuple[str, ...], *used: str) -> dict[str, Any]:
    return {name: value for name, value in (body | inner).items() if name not in (*outer, *used)}
