"""Renders a chat template as transformers does, without importing it. The template may be a stranger's."""

import functools
import json
import re
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from safeserve.core.jobs import ChatMessage

_MARK = "safeserve-reply-so-far "  # It ends with a space, so that it shows whether the template trims a message.
_TRAINING_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")  # It only marks what the assistant wrote.


def render(template: str, messages: list[ChatMessage], unfinished: bool, variables: dict[str, Any]) -> str:
    """If the last message is `unfinished`, the text stops where that does. Otherwise it opens the assistant's turn."""
    last = messages[-1]
    if unfinished:
        messages = [*messages[:-1], ChatMessage(role=last["role"], content=last["content"] + _MARK)]
    given = {"tools": None, "documents": None, "add_generation_prompt": not unfinished, **variables}
    text = _compiled(template).render(given | {"messages": messages})
    if not unfinished:
        return text
    before, mark, after = text.rpartition(_MARK.strip())
    if not mark or last["content"].strip() not in before:
        raise ValueError("the template leaves out the last message, or a part of it")
    return before if after.startswith(" ") else before.rstrip()


class _Namespace(jinja2.utils.Namespace):
    """With attributes such as __html__, a template could make an object that the sandbox takes for something else."""

    def __init__(self, /, *pairs: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError("a namespace takes no name that starts with an underscore")
        super().__setitem__(name, value)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.cache
def _compiled(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.now().strftime(form),
        "namespace": _Namespace,
        "dict": lambda *pairs, **values: dict(*pairs, **values),  # The class itself has methods that change a dict.
    }
    return environment.from_string(
        _TRAINING_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", template)
    )
