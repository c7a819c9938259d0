"""Content-Type and Accept, and bytes to text."""

import codecs
import contextlib
import functools
import json
import re
from collections.abc import Mapping
from email.message import Message
from email.utils import collapse_rfc2231_value

from safeserve.core.errors import Kind, RequestError
from safeserve.wire.message import CSV, JSON, JSON_LINES, TEXT

MARK = "\ufeff"  # Files that were joined keep a byte-order mark at the start of each.

_ALIASES = {
    JSON: ("text/json", "application/x-json"),
    JSON_LINES: (
        *("application/jsonl", "application/x-jsonl", "application/x-jsonlines", "application/json-lines"),
        *("application/x-ndjson", "application/ndjson", "text/jsonl"),
    ),
    CSV: ("application/csv", "text/x-csv", "text/tab-separated-values", "application/vnd.ms-excel"),
    TEXT: ("application/x-text", "text/markdown"),
}
_FORMATS = {name: known for known, aliases in _ALIASES.items() for name in (known, *aliases)}
_UNTYPED = ("", "*/*", "application/octet-stream", "binary/octet-stream", "application/x-www-form-urlencoded")
# Python's other codecs are not character sets, and some take quadratic time.
_CHARSETS = re.compile(r"ascii|utf-(8|16|32)(-\w+)?|iso8859-\d+|cp\d+|mac-\w+|koi8-\w|shift_jis|euc_\w+|gb\w+|big5\w*")
_SURROGATE = re.compile("[\ud800-\udfff]")

_remembered = functools.lru_cache(maxsize=64)  # Most requests have the headers of the one before.


def _split(header: str) -> tuple[str, dict[str, str]]:
    """A media type, and its parameters."""
    message = Message()
    message["content-type"] = header.lower()
    (name, _), *parameters = message.get_params(failobj=[("", "")])
    return name, {key: collapse_rfc2231_value(value) for key, value in parameters}


@_remembered
def body_format(content_type: str) -> str | None:
    """None where the sender did not say."""
    name = _split(content_type)[0]
    if name in _UNTYPED:
        return None
    if name in _FORMATS or name.endswith("+json"):
        return _FORMATS.get(name, JSON)
    message = f"Content-Type must be {JSON}, {JSON_LINES}, {CSV}, {TEXT} or multipart/form-data."
    raise RequestError(Kind.UNSUPPORTED_TYPE, message, name)


@_remembered
def reply_format(accept: str, offered: tuple[str, ...]) -> str:
    """The first of `offered` is the default."""
    default, any_text = offered[0], next((each for each in offered if each.startswith("text/")), None)
    ranked = []
    for place, offer in enumerate(accept.split(",")):
        name, parameters = _split(offer)
        weight = parameters.get("q", "1")
        quality = float(weight) if re.fullmatch(r"[01]?\.\d+|[01]\.?", weight) else 1.0
        found = {"": default, "*": default, "*/*": default, "application/*": default, "text/*": any_text}.get(name)
        found = found or _FORMATS.get(name, name)
        if quality > 0 and found in offered:
            ranked.append((-quality, "*" in name or not name, place, found))
    if not ranked:
        raise RequestError(
            Kind.NOT_ACCEPTABLE, f"Accept must allow one of {', '.join(dict.fromkeys(offered))}.", accept
        )
    return min(ranked)[-1]


def check_uncompressed(headers: Mapping[str, str]) -> None:
    if (encoding := headers.get("content-encoding", "").lower()) not in ("", "identity", "utf-8", "utf8"):
        raise RequestError(Kind.UNSUPPORTED_TYPE, "Content-Encoding is not supported. Send it uncompressed.", encoding)


def charset_of(start: bytes | bytearray, declared: str) -> str:
    """People and clients declare a charset without looking at the file, so a byte-order mark outranks it."""
    seen = json.detect_encoding(start)
    return seen if seen in ("utf-8-sig", "utf-16", "utf-32") or seen.startswith(declared) else declared


def to_text(body: bytes | bytearray, content_type: str) -> str:
    """The text as it was sent, line endings included, since offsets in a reply count its characters."""
    charset = charset_of(body, _declared_charset(content_type))
    try:
        text = body.decode(charset, "surrogatepass")
    except UnicodeDecodeError as error:
        message = (
            f"The body is not valid {charset.upper()} at byte {error.start:,}. Send UTF-8, or name the charset in "
            "Content-Type, as in '; charset=windows-1252'."
        )
        raise RequestError(Kind.INVALID_BODY, message) from None
    if "\0" in text:
        raise RequestError(Kind.INVALID_BODY, "The body holds zero bytes, so it is not text. Send uncompressed UTF-8.")
    return replace_lone_surrogates(text.lstrip(MARK))


@_remembered
def _declared_charset(content_type: str) -> str:
    """Python's name for it. It is empty if there is none, and for ASCII, which is a part of the default."""
    if not (declared := _split(content_type)[1].get("charset")):
        return ""
    with contextlib.suppress(LookupError, ValueError):
        if _CHARSETS.fullmatch(name := codecs.lookup(declared).name):
            return "" if name in ("ascii", "utf-8-sig") else name
    raise RequestError(Kind.UNSUPPORTED_TYPE, "The charset is not known. Send UTF-8.", declared)


def replace_lone_surrogates(text: str) -> str:
    """Half an emoji, left by a client that cut a UTF-16 string, becomes U+FFFD. Tokenizers raise on it."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
