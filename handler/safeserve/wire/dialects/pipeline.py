"""An encoder's results as JSON values and as rows, in the shape that each dialect and profile has."""

import base64
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from safeserve.core.jobs import Answering, Embedding, Entailment, Filling, Options, Ranking, Tagging
from safeserve.wire.dialects import by_keys, profiles
from safeserve.wire.message import Record

_HUBS = (profiles.HUB, profiles.OLD_HUB)


def of_keyed(record: Record, results: list[Any]) -> Any:
    """None unless the body was known by its keys."""
    style = record.style
    if style.dialect == by_keys.SIMILARITY:  # The source comes last.
        return [round(float(each.value @ results[-1].value), 7) for each in results[:-1]]
    if style.dialect == by_keys.PAIRS:
        return {"scores": [each.scores[0][1] for each in results]}
    if style.dialect == by_keys.RERANK:
        return _ranks(record, results, "score", lambda text: {"text": text})
    if style.dialect == by_keys.DOCUMENTS:
        return {
            "id": str(uuid.uuid4()),
            "model": style.model,
            "results": _ranks(record, results, "relevance_score", lambda text: {"document": {"text": text}}),
        }
    if style.dialect == by_keys.OPENAI:
        data = [
            {"object": "embedding", "index": index, "embedding": _vector(each.value, style.base64)}
            for index, each in enumerate(results)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(each.tokens for each in results))
        return {"object": "list", "data": data, "model": style.model, "usage": usage}
    return None


def _ranks(
    record: Record, results: list[Any], score_key: str, show: Callable[[str], dict[str, Any]]
) -> list[dict[str, Any]]:
    """Best first."""
    ranks = [
        {"index": index, score_key: each.scores[0][1], **(show(text) if record.style.with_prompt else {}), **_cut(each)}
        for index, ((_, text), each) in enumerate(zip(record.texts, results, strict=True))
    ]
    return sorted(ranks, key=lambda rank: -rank[score_key])[: record.style.most]


def of_text(record: Record, text: Any, result: Any) -> Any:
    options, cut = record.options, _cut(result)
    if isinstance(options, Options | Entailment):
        if isinstance(options, Entailment) and record.style.profile != profiles.HUB:
            labels, scores = zip(*result.scores, strict=True)
            return {"sequence": text, "labels": labels, "scores": scores, **cut}
        found = [{"label": label, "score": score, **cut} for label, score in result.scores]
        return found[0] if isinstance(options, Options) and options.best_only else found
    if isinstance(options, Embedding):
        vectors = _vector(result.value, record.style.base64)
        return [vectors] if result.value.ndim == 2 else vectors  # The pipeline keeps its batch of one.
    if isinstance(options, Answering):
        answers = [each | cut for each in result.value]
        return answers[0] if len(answers) == 1 else answers
    return result.value


def of_body(record: Record, values: list[Any]) -> Any:
    """A whole JSON reply, from each text's value."""
    options, profile = record.options, record.style.profile
    if record.is_list:  # Two of the pipelines unwrap a list of one.
        return values[0] if len(values) == 1 and isinstance(options, Answering | Filling) else values
    if isinstance(options, Options):
        return values if options.best_only or not options.ranked or profile in _HUBS else values[0]
    per_token = isinstance(options, Embedding) and isinstance(values[0], list) and not isinstance(values[0][0], float)
    return values if isinstance(options, Embedding) and not per_token and profile not in _HUBS else values[0]


def rows(records: list[Record], results: list[Any]) -> Iterator[list[Any]]:
    """A header, and then a row for each text, so that the reply lines up with the request; or for each finding."""
    options = records[0].options if records else Options()
    if isinstance(options, Tagging | Filling | Answering):
        findings = [
            {"input": place, **({"mask": mask} if isinstance(options, Filling) else {}), **each}
            for place, result in enumerate(results)
            for mask, group in enumerate(result.value if _nested(result.value) else [result.value])
            for each in group
        ]
        names = list(dict.fromkeys(["input", *(name for each in findings for name in each)]))
        yield names
        yield from ([each.get(name, "") for name in names] for each in findings)
    elif isinstance(options, Embedding):
        width = max((each.value.shape[-1] for each in results), default=0)
        yield [f"embedding_{column}" for column in range(width)]
        yield from (_vector(each.value) + [""] * (width - len(each.value)) for each in results)
    else:
        places = max((len(each.scores) for each in results), default=1)
        truncated = any(each.truncated for each in results)
        more = (f"{name}_{place}" for place in range(2, places + 1) for name in ("label", "score"))
        yield ["label", "score", *more, *["truncated"] * truncated]
        for scores, cut in results:
            cells = [cell for pair in scores for cell in pair]
            yield [*cells, *[""] * (2 * places - len(cells)), *[str(cut).lower()] * truncated]


def least_bytes(record: Record, label_bytes: list[int], dimensions: int) -> int:
    """`label_bytes[n]` is the least that n labels take."""
    options = record.options
    if isinstance(options, Options):
        return len(record.texts) * label_bytes[min(options.top_k or len(label_bytes), len(label_bytes) - 1)]
    if isinstance(options, Embedding) and record.style.dialect != by_keys.SIMILARITY:
        return len(record.texts) * min(options.dimensions or dimensions, dimensions) * len("0.0,")
    return len(record.texts) * len("0.0,") * isinstance(options, Ranking)


def _nested(value: list[Any]) -> bool:
    return bool(value) and isinstance(value[0], list)


def _cut(result: Any) -> dict[str, Any]:
    return {"truncated": True} if result.truncated else {}


def _vector(array: Any, encoded: bool = False) -> Any:
    """Eight places keep what float32 holds of a unit vector, in half the characters."""
    return (
        base64.b64encode(array.astype("<f4").tobytes()).decode() if encoded else array.astype(float).round(8).tolist()
    )
