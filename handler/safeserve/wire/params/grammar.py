"""OpenAI's `response_format` and TGI's `grammar`."""

import json
from typing import Any

from safeserve.core.errors import Kind, RequestError
from safeserve.core.options import Grammar, SamplingParams
from safeserve.wire.formats.media import replace_lone_surrogates

NAMES = ("response_format", "grammar")
_LONGEST = 65_536  # characters
_ANY_OBJECT = {"type": "object"}
_WRAPPERS_KEYS = {"name", "description", "strict", "schema"}
# Each could end the text early, or leave the grammar no say.
_CONFLICTING = ("eos_token_id", "stop_token_ids", "forced_bos_token_id")


def read_grammar(given: dict[str, Any]) -> Grammar | None:
    asked = {name: given[name] for name in NAMES if given.get(name) not in (None, {}, [], "", {"type": "text"})}
    if len(asked) > 1:
        raise RequestError(Kind.INVALID_PARAMETER, "response_format and grammar are one parameter. Send it once.")
    for name, value in asked.items():
        grammar = _read(value)
        if grammar is None:
            forms = '{"type": "json_object"}, {"type": "json_schema", "json_schema": {"schema": SCHEMA}}'
            message = (
                f'{name} must be {forms}, {{"type": "json", "value": SCHEMA}} or {{"type": "regex", "value": "..."}}.'
            )
            raise RequestError(Kind.INVALID_PARAMETER, message, value)
        if len(grammar.text) > _LONGEST:
            raise RequestError(
                Kind.INVALID_PARAMETER, f"{name} has {len(grammar.text):,} characters; the limit is {_LONGEST:,}."
            )
        return grammar
    return None


def _read(value: Any) -> Grammar | None:
    if not isinstance(value, dict) or len(value) > 2:
        return None
    match value:
        case {"type": "json_object"} if len(value) == 1:
            return _schema(_ANY_OBJECT)
        case {"type": "json_schema", "json_schema": {"schema": schema} as wrapper} | {
            "type": "json_schema",
            "value": {"schema": schema} as wrapper,
        }:
            return _schema(schema) if wrapper.keys() <= _WRAPPERS_KEYS else None
        case {"type": "json" | "json_object" | "json_schema", "value": schema}:
            return _schema(schema)
        case {"type": "regex", "value": str(pattern)}:
            return Grammar("regex", replace_lone_surrogates(pattern))
    return None


def _schema(schema: Any) -> Grammar | None:
    """TGI's clients may send it as text."""
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        return Grammar("json", json.dumps(schema, separators=(",", ":"))) if isinstance(schema, dict) else None
    except (ValueError, RecursionError):
        return None


def check_beside_grammar(params: SamplingParams) -> None:
    conflicts = [name for name in _CONFLICTING if params.config.get(name) not in (None, [])]
    conflicts += ["stop"] * bool(params.stop) + ["num_beams"] * (params.config.get("num_beams", 1) > 1)
    if params.grammar and conflicts:
        message = f"{conflicts[0]} cannot be combined with a schema or grammar, which decides where the text ends."
        raise RequestError(Kind.INVALID_PARAMETER, message)
