"""Shortens a chat by its messages. Cutting its tokens would take the system prompt and the template's marks."""

import bisect
from collections.abc import Callable

from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import ChatMessage

Messages = list[ChatMessage]

_LEAST_SHARE = 4  # A last user message that has to be cut keeps at least a quarter of the prompt.


def shorten(messages: Messages, count: Callable[[Messages], int], wanted: int, most: int) -> Messages:
    """To `wanted` tokens, or to as many more, up to `most`, as the last user message needs.

    The oldest messages go first, and the system prompt stays. The last user message loses its start only if it does
    not fit even then.
    """
    roles = [message["role"] for message in messages]
    last = max((place for place, role in enumerate(roles) if role == "user"), default=len(messages) - 1)
    history, question, rest = messages[:last], messages[last], messages[last + 1 :]
    history_size = sum(len(message["content"]) for message in history if message["role"] != "system")

    def without(characters: int) -> Messages:
        kept = question["content"][max(0, characters - history_size) :]
        return [*_without_start(history, characters), ChatMessage(role=question["role"], content=kept), *rest]

    whole_size = history_size + (0 if question["role"] == "system" else len(question["content"]))
    if (needed := count(without(history_size))) <= most:
        limit = max(wanted, needed)
    else:
        fixed = count(without(whole_size))
        limit = wanted if wanted - fixed >= wanted / _LEAST_SHARE else most
        if limit - fixed < limit / _LEAST_SHARE:
            message = (
                f"has more than {most:,} tokens without its earlier turns, and the limit is {most:,} "
                f"(max_input_tokens). The template, any system prompt and any begun reply take {fixed:,} of them, "
                "which leaves too few for the user's last message. Shorten those."
            )
            raise RequestError(Kind.TEXT_TOO_LONG, message, index=0)
    return without(bisect.bisect(range(whole_size), False, key=lambda size: count(without(size)) <= limit))


def _without_start(history: Messages, characters: int) -> Messages:
    """What is left still starts with the user, as many templates demand."""
    kept: Messages = []
    begun = False
    for message in history:
        content, role = message["content"], message["role"]
        if role != "system":
            content, characters = content[characters:], max(0, characters - len(content))
            begun = begun or (role == "user" and content != "")
        if role == "system" or begun:
            kept.append({"role": role, "content": content})
    return kept
