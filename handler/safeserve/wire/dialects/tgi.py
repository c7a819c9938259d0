"""Generated text to bytes: the shapes of transformers' pipelines, with TGI's details and events."""

import itertools
from typing import Any

from safeserve.core.jobs import Completion, GeneratedToken, Likelihood
from safeserve.wire import render
from safeserve.wire.dialects import openai
from safeserve.wire.message import CSV, EVENTS, JSON, TEXT, Envelope, Record, Reply, Request

_TIGHT = (".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re")  # what clean_up_tokenization_spaces joins up


def reply(request: Request, completions: list[Completion], envelope: Envelope, limit: int) -> Reply:
    remaining = iter(completions)
    groups = [(record, list(itertools.islice(remaining, record.answers))) for record in request.records]
    if request.reply_type == TEXT:
        [text] = _texts(*groups[0])
        return render.sized(text, TEXT, limit)._replace(warning=" ".join(completions[0].warnings))
    if request.reply_type == CSV:
        texts = [text for group in groups for text in _texts(*group)]
        key = request.records[0].style.key if request.records else "generated_text"
        rows = [[key], *([text] for text in texts)]
        if any(each.warnings for each in completions):
            for row, cell in zip(rows, ["warnings", *(" ".join(each.warnings) for each in completions)], strict=True):
                row.append(cell)
        return render.sized(render.to_csv(rows), CSV, limit)
    values = [_value(record, group, envelope, request.by_line) for record, group in groups]
    if not request.by_line and (request.reply_type == JSON or isinstance(values[0], list)):
        [values] = values
    return render.of_values(values, request, limit)


def events(
    record: Record, tokens: list[GeneratedToken], seen: int, done: Completion | None, envelope: Envelope
) -> Reply:
    """`tokens` follow the first `seen`. With `done`, they are the last."""
    if record.style.dialect in openai.KEYS:
        lines = [render.dump(each) for each in openai.events(record, tokens, seen, done, envelope)]
        if done:
            lines.append("[DONE]")
    else:
        found: list[dict[str, Any]] = [
            {"index": index, "token": _token(token), "generated_text": None, "details": None}
            | ({"top_tokens": _top_tokens(token)} if token.likelihoods else {})
            for index, token in enumerate(tokens, seen + 1)
        ]
        if done:
            details = _details(done) | {"input_length": done.prompt_tokens}
            found[-1] |= {"generated_text": _texts(record, [done])[0], "details": details, **_notes(done)}
        lines = [render.dump(each) for each in found]
    return Reply(200, EVENTS, "".join(f"data: {line}\n\n" for line in lines).encode(), more=not done)


def error_event(error: Reply) -> Reply:
    """For a stream whose status has already gone out."""
    return Reply(200, EVENTS, b"data: " + error.body + b"\n\n")


def _texts(record: Record, completions: list[Completion]) -> list[str]:
    texts = []
    for place, completion in enumerate(completions):
        text = completion.text
        if record.style.tidy:
            for ending in _TIGHT:
                text = text.replace(" " + ending, ending)
        texts.append(record.echo(place // record.options.count) + text)
    return texts


def _value(record: Record, completions: list[Completion], envelope: Envelope, by_line: bool) -> Any:
    texts, style, count = _texts(record, completions), record.style, record.options.count
    if style.dialect in openai.KEYS:
        return openai.reply(record, texts, completions, envelope)
    objects: list[dict[str, Any]] = []
    for place, (text, completion) in enumerate(zip(texts, completions, strict=True)):
        objects.append({**record.id_of(place // count), style.key: text, **_notes(completion)})
        if style.details:
            objects[-1]["details"] = _details(completion) | {
                "prefill": [],
                "tokens": list(map(_token, completion.tokens)),
            }
            if any(token.likelihoods for token in completion.tokens):
                objects[-1]["details"]["top_tokens"] = list(map(_top_tokens, completion.tokens))
    # The text-generation pipeline nests each prompt's texts; the others do so only when there are several.
    if record.is_list and (style.nested or count > 1):
        return [objects[start : start + count] for start in range(0, len(objects), count)]
    return objects[0] if by_line and not record.is_list and count == 1 else objects


def _notes(completion: Completion) -> dict[str, Any]:
    notes = {"truncated": completion.truncated, "warnings": completion.warnings}
    return {name: value for name, value in notes.items() if value}


def _details(completion: Completion) -> dict[str, Any]:
    return {
        "finish_reason": completion.finish,
        "generated_tokens": len(completion.tokens),
        "seed": completion.seed,
        "cached_tokens": completion.cached_tokens,
    }


def _top_tokens(token: GeneratedToken) -> list[dict[str, Any]]:
    return list(map(_token, token.likelihoods[1:]))


def _token(token: GeneratedToken | Likelihood) -> dict[str, Any]:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
