"""OpenAI's completion and chat bodies, and their replies."""

import dataclasses
import time
from typing import Any

from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import Chat, ChatMessage, Completion, GeneratedToken, expect
from safeserve.core.options import SamplingParams
from safeserve.wire.formats.media import replace_lone_surrogates
from safeserve.wire.message import Record
from safeserve.wire.params.checks import flag

KEYS = ("messages", "prompt")
_MOST_MESSAGES = 8192
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def split(body: dict[str, Any], default: Record) -> tuple[Any, dict[str, Any], Record]:
    """The prompts, the parameters, and the defaults of this dialect."""
    key = next(key for key in KEYS if key in body)
    given = {name: value for name, value in body.items() if name not in (key, "model", "user", "stream_options")}
    options = body.get("stream_options") or {}
    if not isinstance(options, dict) or options.keys() - {"include_usage"}:
        raise RequestError(Kind.INVALID_PARAMETER, "stream_options may hold only include_usage.", options)
    if key == "messages" and given.keys() & {"echo", "return_full_text"}:
        raise RequestError(Kind.INVALID_PARAMETER, "A chat reply cannot repeat the messages. Leave echo out.")
    model = body["model"][:256] if isinstance(body.get("model"), str) else default.style.model
    style = dataclasses.replace(
        default.style, dialect=key, with_prompt=False, details=bool(flag(options, "include_usage")), model=model
    )
    params = dataclasses.replace(expect(SamplingParams, default.options), keep_stop=False)
    prompts = _chat(body[key]) if key == "messages" else body[key]
    return prompts, given, default._replace(options=params, style=style)


def _chat(messages: Any) -> Chat:
    if not isinstance(messages, list) or not messages:
        raise RequestError(Kind.INVALID_INPUT, 'messages must be like [{"role": "user", "content": "Hi"}].', messages)
    if len(messages) > _MOST_MESSAGES:
        problem = f"The chat has {len(messages):,} messages; the limit is {_MOST_MESSAGES:,}. Leave the oldest out."
        raise RequestError(Kind.TOO_LARGE, problem)
    turns: list[ChatMessage] = []
    for place, message in enumerate(messages):
        role, content = (message.get("role"), message.get("content")) if isinstance(message, dict) else (None, None)
        if not isinstance(role, str) or role not in _ROLES:
            raise RequestError(Kind.INVALID_INPUT, f"messages[{place}].role must be one of {', '.join(_ROLES)}.", role)
        if isinstance(content, list) and all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
        ):
            content = "\n".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise RequestError(Kind.INVALID_INPUT, f"messages[{place}].content must be text.", content)
        turns.append({"role": _ROLES[role], "content": replace_lone_surrogates(content)})
    return Chat(turns)


def reply(record: Record, texts: list[str], completions: list[Completion], request_id: str) -> dict[str, Any]:
    chat = record.style.dialect == "messages"
    choices = [
        _choice(place, {"message": {"role": "assistant", "content": text}} if chat else {"text": text}, completion)
        for place, (text, completion) in enumerate(zip(texts, completions, strict=True))
    ]
    kind = "chat.completion" if chat else "text_completion"
    return (
        _envelope(record, kind, request_id, choices) | {"usage": _usage(record, completions)} | _warnings(completions)
    )


def events(
    record: Record, tokens: list[GeneratedToken], seen: int, done: Completion | None, request_id: str
) -> list[Any]:
    chat = record.style.dialect == "messages"
    kind = "chat.completion.chunk" if chat else "text_completion"

    def chunk(text: str, first: bool = False, completion: Completion | None = None) -> dict[str, Any]:
        delta = {"role": "assistant", "content": text} if first else {"content": text}
        piece: dict[str, Any] = {"delta": delta} if chat else {"text": text}
        return _envelope(record, kind, request_id, [_choice(0, piece, completion)])

    found = [] if seen else [chunk(record.echo(0), first=True)]
    found += [chunk(token.text) for token in tokens if token.text]
    if done:
        found.append(chunk("", completion=done) | _warnings([done]))
        if record.style.details:
            found.append(_envelope(record, kind, request_id, []) | {"usage": _usage(record, [done])})
    return found


def _envelope(record: Record, kind: str, request_id: str, choices: list[Any]) -> dict[str, Any]:
    return {
        "id": request_id,
        "object": kind,
        "created": int(time.time()),
        "model": record.style.model,
        "choices": choices,
    }


def _choice(place: int, content: dict[str, Any], completion: Completion | None) -> dict[str, Any]:
    reason = completion and ("length" if completion.finish == "length" else "stop")
    return {"index": place, **content, "logprobs": None, "finish_reason": reason}


def _usage(record: Record, completions: list[Completion]) -> dict[str, Any]:
    firsts = completions[:: record.options.count]
    read, cached = sum(each.prompt_tokens for each in firsts), sum(each.cached_tokens for each in firsts)
    written = sum(len(each.tokens) for each in completions)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def _warnings(completions: list[Completion]) -> dict[str, Any]:
    found = list(dict.fromkeys(warning for each in completions for warning in each.warnings))
    return {"warnings": found} if found else {}
