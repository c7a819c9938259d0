"""An encoder's predictions as JSON values and as rows, in the shape that each dialect and profile has."""

import base64
import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from safeserve.core.jobs import (
    AnswerSpans,
    Embedding,
    Entities,
    LabelScores,
    MaskCandidates,
    Prediction,
    TokenLabels,
    TokenPredictions,
    expect,
    expect_all,
)
from safeserve.core.options import (
    ClassifyOptions,
    EmbedOptions,
    EntityOptions,
    FillMaskOptions,
    QuestionOptions,
    RankOptions,
    TokenizeOptions,
    ZeroShotOptions,
)
from safeserve.wire.dialects import by_keys, profiles
from safeserve.wire.dialects.similarity import similarity
from safeserve.wire.message import Record

_HUBS = (profiles.HUB, profiles.OLD_HUB)
_SHORTEST_NUMBER = len("0.0,")
_KEYS: dict[type, str] = {
    Embedding: "embedding",
    Entities: "entities",
    MaskCandidates: "candidates",
    TokenPredictions: "tokens",
}


def of_keyed_body(record: Record, predictions: Sequence[Prediction]) -> Any:
    """The whole reply to a body that is known by its keys, and None for any other body."""
    style = record.style
    if style.dialect == by_keys.SIMILARITY:
        *sentences, source = expect_all(Embedding, predictions)
        measure = "cosine" if style.cosine else source.similarity
        return [round(similarity(each, source, measure), 7) for each in sentences]
    if style.dialect == by_keys.PAIRS:
        return {"scores": [each.scores[0][1] for each in expect_all(LabelScores, predictions)]}
    if style.dialect == by_keys.RERANK:
        return _ranks(record, predictions, "score")
    if style.dialect == by_keys.DOCUMENTS:
        results = _ranks(record, predictions, "relevance_score")
        return {"id": str(uuid.uuid4()), "model": style.model, "results": results}
    if style.dialect == by_keys.OPENAI:
        embeddings = expect_all(Embedding, predictions)
        data = [
            {"object": "embedding", "index": index, "embedding": _numbers(each, style.base64)}
            for index, each in enumerate(embeddings)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(each.tokens for each in embeddings))
        return {"object": "list", "data": data, "model": style.model, "usage": usage}
    return None


def _ranks(record: Record, predictions: Sequence[Prediction], score_key: str) -> list[dict[str, Any]]:
    """Best first."""
    ranks = []
    for index, (pair, prediction) in enumerate(zip(record.texts, predictions, strict=True)):
        rank: dict[str, Any] = {"index": index, score_key: expect(LabelScores, prediction).scores[0][1]}
        if record.style.with_prompt:
            text = {"text": expect(tuple, pair)[1]}
            rank |= {"document": text} if record.style.dialect == by_keys.DOCUMENTS else text
        ranks.append(rank | _truncation(prediction))
    return sorted(ranks, key=lambda rank: -rank[score_key])[: record.style.most]


def of_text(record: Record, position: int, prediction: Prediction) -> Any:
    """Objects gain the caller's id. A value that has no place for it is put inside an object."""
    own_id = record.id_of(position) if record.ids else {}
    options, notes = record.options, _truncation(prediction)
    if isinstance(prediction, LabelScores):
        notes = notes if prediction.unsure is None else {"unsure": prediction.unsure, **notes}
        if isinstance(options, ZeroShotOptions) and record.style.profile != profiles.HUB:
            labels, scores = map(list, zip(*prediction.scores, strict=True))
            return {**own_id, "sequence": record.texts[position], "labels": labels, "scores": scores, **notes}
        shared = notes if prediction.labels is None else {"labels": prediction.labels, **notes}
        found = [{**own_id, "label": label, "score": score, **shared} for label, score in prediction.scores]
        for label, attributions in (prediction.attributions or {}).items():
            next(each for each in found if each["label"] == label)["attributions"] = attributions
        return found[0] if isinstance(options, ClassifyOptions) and options.best_only else found
    if isinstance(prediction, AnswerSpans):
        answers = [{**own_id, **span, **notes} for span in prediction.spans]
        return answers[0] if len(answers) == 1 else answers
    value = _of_tokens(record, prediction)
    return {**own_id, _KEYS[type(prediction)]: value, **notes} if own_id else value


def _of_tokens(record: Record, prediction: Prediction) -> Any:
    match prediction:
        case Embedding() if prediction.indices is not None:
            return _items(prediction)
        case Embedding(vector):
            numbers = _numbers(prediction, record.style.base64)
            return [numbers] if vector.ndim == 2 else numbers  # The pipeline keeps its batch of one.
        case MaskCandidates(masks):
            return masks[0] if len(masks) == 1 else masks
        case TokenLabels(token_labels):
            return token_labels
        case TokenPredictions(tokens):
            return tokens
    return expect(Entities, prediction).entities


def of_body(record: Record, values: list[Any]) -> Any:
    """A whole JSON reply, from each text's value."""
    options, for_hub = record.options, record.style.profile in _HUBS
    if record.is_list:  # Two of the pipelines unwrap a list of one.
        return values[0] if len(values) == 1 and isinstance(options, QuestionOptions | FillMaskOptions) else values
    if isinstance(options, ClassifyOptions):
        return values if options.best_only or not options.ranked or for_hub else values[0]
    if isinstance(options, TokenizeOptions) or (isinstance(options, EmbedOptions) and options.sparse):  # TEI's shapes
        return values
    if isinstance(options, EmbedOptions):
        per_token = isinstance(values[0], list) and not isinstance(values[0][0], float)
        return values[0] if per_token or for_hub else values
    return values[0]


def rows(records: list[Record], predictions: Sequence[Prediction]) -> Iterator[list[Any]]:
    """A header, and then a row for each text, or for each entity, answer, candidate or sparse value."""
    options = records[0].options if records else ClassifyOptions()
    sparse = isinstance(options, EmbedOptions) and options.sparse
    if sparse or isinstance(options, EntityOptions | FillMaskOptions | QuestionOptions):
        found = [{"input": place, **item} for place, each in enumerate(predictions) for item in _items(each)]
        names = list(dict.fromkeys(["input", *(name for item in found for name in item)]))
        yield names
        yield from ([item.get(name, "") for name in names] for item in found)
    elif isinstance(options, EmbedOptions):
        embeddings = expect_all(Embedding, predictions)
        width = max((len(each.vector) for each in embeddings), default=0)
        yield [f"embedding_{column}" for column in range(width)]
        yield from (_padded(_numbers(each), width) for each in embeddings)
    else:
        yield from _label_rows(expect_all(LabelScores, predictions))


def _label_rows(predictions: list[LabelScores]) -> Iterator[list[Any]]:
    places = max((len(each.scores) for each in predictions), default=1)
    any_truncated = any(each.truncated for each in predictions)
    header = ["label", "score", *(f"{name}_{place}" for place in range(2, places + 1) for name in ("label", "score"))]
    multi_label = any(each.labels is not None for each in predictions)
    any_threshold = any(each.unsure is not None for each in predictions)
    optional = {"truncated": any_truncated, "labels": multi_label, "unsure": any_threshold}
    yield header + [name for name, present in optional.items() if present]
    for scores, truncated, labels, unsure, _ in predictions:
        cells = _padded([cell for pair in scores for cell in pair], len(header))
        if any_truncated:
            cells.append(str(truncated).lower())
        if multi_label:
            cells.append(json.dumps(labels, ensure_ascii=False))
        if any_threshold:
            cells.append("" if unsure is None else str(unsure).lower())
        yield cells


def _items(prediction: Prediction) -> Sequence[Mapping[str, object]]:
    if isinstance(prediction, Embedding) and prediction.indices is not None:
        pairs = zip(prediction.indices.tolist(), _numbers(prediction), strict=True)
        return [{"index": index, "value": value} for index, value in pairs]
    if isinstance(prediction, MaskCandidates):
        return [{"mask": mask, **each} for mask, candidates in enumerate(prediction.masks) for each in candidates]
    return prediction.spans if isinstance(prediction, AnswerSpans) else expect(Entities, prediction).entities


def least_bytes(record: Record, label_bytes: list[int], dimensions: int) -> int:
    """`label_bytes[n]` is the least that n labels take."""
    options = record.options
    if isinstance(options, ClassifyOptions):
        shown = min(options.top_k or len(label_bytes), len(label_bytes) - 1)
        ids = sum(len(str(record.id_of(at).get("id", ""))) for at in range(len(record.texts))) if record.ids else 0
        return len(record.texts) * label_bytes[shown] + ids * shown
    if isinstance(options, EmbedOptions) and not options.sparse and record.style.dialect != by_keys.SIMILARITY:
        return len(record.texts) * min(options.dimensions or dimensions, dimensions) * _SHORTEST_NUMBER
    return len(record.texts) * _SHORTEST_NUMBER if isinstance(options, RankOptions) else 0


def _padded(cells: list[Any], width: int) -> list[Any]:
    return cells + [""] * (width - len(cells))


def _truncation(prediction: Prediction) -> dict[str, bool]:
    return {"truncated": True} if prediction.truncated else {}


def _numbers(embedding: Embedding, as_base64: bool = False) -> Any:
    if as_base64:
        return base64.b64encode(embedding.vector.astype("<f4").tobytes()).decode()
    # Eight places keep what float32 holds of a unit vector, in half the characters.
    return embedding.vector.astype(float).round(8).tolist()
