"""OpenAI's completion and chat bodies, and their replies."""

import dataclasses
from typing import Any

from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import Chat, ChatMessage, Completion, GeneratedToken, Likelihood, expect
from safeserve.core.options import SamplingParams
from safeserve.wire.formats.media import replace_lone_surrogates
from safeserve.wire.message import Envelope, Record
from safeserve.wire.params.checks import flag

KEYS = ("messages", "prompt")
_MOST_MESSAGES = 8192
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def split(body: dict[str, Any], default: Record) -> tuple[Any, dict[str, Any], Record]:
    """The prompts, the parameters, and the defaults of this dialect."""
    key = next(key for key in KEYS if key in body)
    given = {name: value for name, value in body.items() if name not in (key, "model", "user", "stream_options")}
    options = body.get("stream_options") or {}
    if not isinstance(options, dict) or options.keys() - {"include_usage", "include_obfuscation"}:
        raise RequestError(
            Kind.INVALID_PARAMETER, "stream_options may hold only include_usage and include_obfuscation.", options
        )
    if key == "messages" and given.keys() & {"echo", "return_full_text"}:
        raise RequestError(Kind.INVALID_PARAMETER, "A chat reply cannot repeat the messages. Leave echo out.")
    model = body["model"][:256] if isinstance(body.get("model"), str) else default.style.model
    style = dataclasses.replace(
        default.style, dialect=key, with_prompt=False, details=bool(flag(options, "include_usage")), model=model
    )
    params = dataclasses.replace(expect(SamplingParams, default.options), keep_stop=False, rules_of="openai")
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
        if unread := [name for name in ("tool_calls", "function_call", "audio", "refusal") if message.get(name)]:
            raise RequestError(Kind.INVALID_INPUT, f"messages[{place}].{unread[0]} is not supported. Leave it out.")
        if isinstance(content, list) and all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
        ):
            content = "\n".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise RequestError(Kind.INVALID_INPUT, f"messages[{place}].content must be text.", content)
        turns.append({"role": _ROLES[role], "content": replace_lone_surrogates(content)})
    return Chat(turns)


def reply(record: Record, texts: list[str], completions: list[Completion], envelope: Envelope) -> dict[str, Any]:
    chat, choices = record.style.dialect == "messages", []
    for place, (text, completion) in enumerate(zip(texts, completions, strict=True)):
        content = {"message": {"role": "assistant", "content": text, "refusal": None}} if chat else {"text": text}
        choices.append(_choice(place, content, _logprobs(record, completion.tokens, place), completion))
    whole = _wrapped(record, "chat.completion" if chat else "text_completion", envelope, choices)
    return whole | {"usage": _usage(record, completions)} | _warnings(completions)


def events(
    record: Record, tokens: list[GeneratedToken], seen: int, done: Completion | None, envelope: Envelope
) -> list[Any]:
    chat = record.style.dialect == "messages"
    kind = "chat.completion.chunk" if chat else "text_completion"

    def chunk(text: str, first: bool = False, logprobs: Any = None, end: Completion | None = None) -> dict[str, Any]:
        delta = {"role": "assistant", "content": text} if first else {"content": text}
        return _wrapped(
            record, kind, envelope, [_choice(0, {"delta": delta} if chat else {"text": text}, logprobs, end)]
        )

    found = [] if seen else [chunk(record.echo(0), first=True)]
    for token in tokens:
        if token.text or (token.likelihoods and not token.special):
            found.append(chunk(token.text, logprobs=_logprobs(record, [token], 0)))
    if done:
        found.append(chunk("", end=done) | _warnings([done]))
        if record.style.details:
            found.append(_wrapped(record, kind, envelope, []) | {"usage": _usage(record, [done])})
    return found


def _wrapped(record: Record, kind: str, envelope: Envelope, choices: list[Any]) -> dict[str, Any]:
    return {
        "id": envelope.request_id,
        "object": kind,
        "created": envelope.created,
        "model": record.style.model,
        "system_fingerprint": envelope.model_version,
        "choices": choices,
    }


def _choice(place: int, content: dict[str, Any], logprobs: Any, completion: Completion | None) -> dict[str, Any]:
    reason = completion and ("length" if completion.finish == "length" else "stop")
    return {"index": place, **content, "logprobs": logprobs, "finish_reason": reason}


def _logprobs(record: Record, tokens: list[GeneratedToken], choice: int) -> dict[str, Any] | None:
    if expect(SamplingParams, record.options).alternatives is None:
        return None
    shown = [token for token in tokens if not token.special]
    places = [(token.likelihoods[0], token.likelihoods[1:]) for token in shown]
    if record.style.dialect == "messages":
        content = [_likelihood(own) | {"top_logprobs": list(map(_likelihood, best))} for own, best in places]
        return {"content": content, "refusal": None}
    prompt = expect(str, record.texts[choice // record.options.count])
    return {
        "tokens": [own.text for own, _ in places],
        "token_logprobs": [own.logprob for own, _ in places],
        # Several tokens may have one text, and the likeliest of them then stands for it.
        "top_logprobs": [{each.text: each.logprob for each in (own, *reversed(best))} for own, best in places],
        "text_offset": [len(prompt) + token.offset for token in shown],
    }


def _likelihood(token: Likelihood) -> dict[str, Any]:
    as_bytes = None if "\ufffd" in token.text else list(token.text.encode())
    return {"token": token.text, "logprob": token.logprob, "bytes": as_bytes}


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
