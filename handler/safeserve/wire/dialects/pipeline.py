"""An encoder's predictions as JSON values and as rows, in the shape that each dialect and profile has."""

import base64
import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from safeserve.core.breaks import Span
from safeserve.core.jobs import (
    AnswerSpans,
    Embedding,
    Entities,
    Input,
    LabelScores,
    MaskCandidates,
    Pieces,
    Prediction,
    TokenLabels,
    TokenPredictions,
    expect,
    expect_all,
)
from safeserve.core.options import (
    ClassifyOptions,
    EmbedOptions,
    EncoderOptions,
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
        found = expect_all(LabelScores, predictions)
        reply = {"scores": [each.scores[0][1] for each in found]}
        cuts = {"truncated": [each.truncated for each in found]} if any(each.truncated for each in found) else {}
        return reply | _starts_and_ends([each.spans[0] for each in found if each.spans]) | cuts
    if style.dialect == by_keys.RERANK:
        return _ranks(record, predictions, "score")
    if style.dialect == by_keys.DOCUMENTS:
        results = _ranks(record, predictions, "relevance_score")
        return {"id": str(uuid.uuid4()), "model": style.model, "results": results}
    if style.dialect == by_keys.OPENAI:
        embeddings = expect_all(Embedding, predictions)
        data = [
            {"object": "embedding", "index": index, "embedding": _numbers(each, style.base64), **_truncation(each)}
            for index, each in enumerate(embeddings)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(each.tokens for each in embeddings))
        return {"object": "list", "data": data, "model": style.model, "usage": usage}
    return None


def _ranks(record: Record, predictions: Sequence[Prediction], score_key: str) -> list[dict[str, Any]]:
    """Best first. Pieces that are not merged are each ranked, under their text's index."""
    ranks = []
    for index, span, prediction in _each_answer(predictions):
        found = expect(LabelScores, prediction)
        rank: dict[str, Any] = {"index": index, score_key: found.scores[0][1], **_place(found, 0)}
        if record.style.with_prompt:
            document = expect(tuple, record.texts[index])[1]
            is_a_piece = span and not expect(RankOptions, record.options).splits_first
            text = {"text": document[slice(*span)] if span and is_a_piece else document}
            rank |= {"document": text} if record.style.dialect == by_keys.DOCUMENTS else text
        ranks.append(rank | _truncation(prediction))
    return sorted(ranks, key=lambda rank: -rank[score_key])[: record.style.most]


def _each_answer(predictions: Sequence[Prediction]) -> Iterator[tuple[int, Span | None, Prediction]]:
    """With its text's place, and its own span if it is one of several for that text."""
    for place, prediction in enumerate(predictions):
        if isinstance(prediction, Pieces):
            yield from ((place, span, each) for span, each in zip(prediction.spans, prediction.answers, strict=True))
        else:
            yield place, None, prediction


def of_text(record: Record, position: int, prediction: Prediction, span: Span | None = None) -> Any:
    """Objects gain the caller's id. A value that has no place for it, or for its span, is put inside an object."""
    if isinstance(prediction, Pieces):
        return [of_text(record, position, each, span) for _, span, each in _each_answer([prediction])]
    own_id = record.id_of(position) if record.ids else {}
    if isinstance(prediction, LabelScores):
        text = record.texts[position]
        return _of_labels(record, text[slice(*span)] if span and isinstance(text, str) else text, prediction, own_id)
    notes = _truncation(prediction)
    if isinstance(prediction, AnswerSpans):
        answers = [{**own_id, **each, **notes} for each in prediction.spans]
        return answers[0] if len(answers) == 1 else answers
    value = _of_tokens(record, prediction)
    return {**own_id, _KEYS[type(prediction)]: value, **_span(span), **notes} if own_id or span else value


def _of_labels(record: Record, text: Input, prediction: LabelScores, own_id: Mapping[str, Any]) -> Any:
    options, notes = record.options, _truncation(prediction)
    notes = notes if prediction.unsure is None else {"unsure": prediction.unsure, **notes}
    notes |= {"calibrated": False} if prediction.uncalibrated else {}
    if isinstance(options, ZeroShotOptions) and record.style.profile != profiles.HUB:
        labels, scores = map(list, zip(*prediction.scores, strict=True))
        places = _place(prediction, 0) | _starts_and_ends(prediction.spans if options.merge == "max" else None)
        return {**own_id, "sequence": text, "labels": labels, "scores": scores, **places, **notes}
    shared = notes if prediction.labels is None else {"labels": prediction.labels, **notes}
    found = [
        {**own_id, "label": label, "score": score, **_place(prediction, rank), **shared}
        for rank, (label, score) in enumerate(prediction.scores)
    ]
    for label, attributions in (prediction.attributions or {}).items():
        next(each for each in found if each["label"] == label)["attributions"] = attributions
    return found[0] if isinstance(options, ClassifyOptions) and options.best_only else found


def _place(prediction: LabelScores, rank: int) -> dict[str, Any]:
    """Of the piece that gave this score."""
    return _span(prediction.spans[rank]) if prediction.spans else {}


def _span(span: Span | None) -> dict[str, Any]:
    return {"start": span[0], "end": span[1]} if span else {}


def _starts_and_ends(spans: list[Span] | None) -> dict[str, Any]:
    """Beside a list of scores."""
    return {"starts": [start for start, _ in spans], "ends": [end for _, end in spans]} if spans else {}


def _of_tokens(record: Record, prediction: Prediction) -> Any:
    match prediction:
        case Embedding() if prediction.indices is not None:
            return _items(prediction)
        case Embedding(vector):
            numbers = _numbers(prediction, record.style.base64)
            return [numbers] if vector.ndim == 2 else numbers  # The pipeline keeps its batch of one.
        case MaskCandidates():
            masks = [[{**each, **_truncation(prediction)} for each in mask] for mask in prediction.masks]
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
    if isinstance(options, EncoderOptions) and options.merge == "none":
        return values[0]
    if isinstance(options, ClassifyOptions):
        return values if options.best_only or not options.ranked or for_hub else values[0]
    if isinstance(options, TokenizeOptions) or (isinstance(options, EmbedOptions) and options.sparse):  # TEI's shapes
        return values
    if isinstance(options, EmbedOptions):
        per_token = isinstance(values[0], list) and not isinstance(values[0][0], float)
        return values[0] if per_token or for_hub else values
    return values[0]


def rows(records: list[Record], predictions: Sequence[Prediction]) -> Iterator[list[Any]]:
    """A header, and then a row for each text, or for each piece, entity, answer, candidate or sparse value."""
    options = records[0].options if records else ClassifyOptions()
    sparse = isinstance(options, EmbedOptions) and options.sparse
    places, spans, answers = list(zip(*_each_answer(predictions), strict=True)) or ((), (), ())
    if sparse or isinstance(options, EntityOptions | FillMaskOptions | QuestionOptions):
        found = [
            {"input": place, **_span(span), **item, **({"truncated": "true"} if each.truncated else {})}
            for place, span, each in zip(places, spans, answers, strict=True)
            for item in _items(each)
        ]
        names = list(dict.fromkeys(["input", *(name for item in found for name in item)]))
        yield names
        yield from ([item.get(name, "false" if name == "truncated" else "") for name in names] for item in found)
        return
    table = _vector_rows(answers) if isinstance(options, EmbedOptions) else _label_rows(answers)
    if not any(spans):
        spans = tuple(each.spans[0] if isinstance(each, LabelScores) and each.spans else None for each in answers)
    added = ["start", "end"] if any(spans) else []
    added += ["input"] if any(isinstance(each, Pieces) for each in predictions) else []
    yield next(table) + added
    for cells, place, span in zip(table, places, spans, strict=True):
        yield cells + [*(span or ("", "")), place][: len(added)]


def _vector_rows(predictions: Sequence[Prediction]) -> Iterator[list[Any]]:
    embeddings = expect_all(Embedding, predictions)
    width = max((len(each.vector) for each in embeddings), default=0)
    any_truncated = any(each.truncated for each in embeddings)
    yield [f"embedding_{column}" for column in range(width)] + (["truncated"] if any_truncated else [])
    for each in embeddings:
        yield _padded(_numbers(each), width) + ([str(each.truncated).lower()] if any_truncated else [])


def _label_rows(predictions: Sequence[Prediction]) -> Iterator[list[Any]]:
    found = expect_all(LabelScores, predictions)
    places = max((len(each.scores) for each in found), default=1)
    header = ["label", "score", *(f"{name}_{place}" for place in range(2, places + 1) for name in ("label", "score"))]
    present = {
        "truncated": any(each.truncated for each in found),
        "labels": any(each.labels is not None for each in found),
        "unsure": any(each.unsure is not None for each in found),
        "calibrated": any(each.uncalibrated for each in found),
    }
    optional = [name for name, is_present in present.items() if is_present]
    yield header + optional
    for each in found:
        notes = {
            "truncated": str(each.truncated).lower(),
            "labels": json.dumps(each.labels, ensure_ascii=False) if present["labels"] else "",
            "unsure": "" if each.unsure is None else str(each.unsure).lower(),
            "calibrated": str(not each.uncalibrated).lower(),
        }
        yield _padded([cell for pair in each.scores for cell in pair], len(header)) + [notes[name] for name in optional]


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
