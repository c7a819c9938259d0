"""A body and a URL's parameters as named parts, which is how TorchServe hands a request over."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl

from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from safeserve.core.errors import Kind, RequestError
from safeserve.wire.message import Part

_MOST_FIELDS = 100

Field = tuple[bytes, Part]


def split(body: bytearray, content_type: str, query: bytes) -> dict[str, Part]:
    media_type = content_type.lower()
    if media_type.startswith("application/x-www-form-urlencoded"):
        fields = list(_encoded_fields(body))
    elif media_type.startswith("multipart/"):
        fields = _multipart_fields(body, content_type)
    else:
        fields = [(b"body", Part(body, content_type))]
    parts: dict[str, Part] = {}
    for raw_name, part in [*fields, *_encoded_fields(query)] if query else fields:
        if (name := raw_name.decode(errors="replace")) in parts:
            raise RequestError(Kind.INVALID_PARAMETER, "A field or parameter is given twice. Send it once.", name)
        parts[name] = part
    return parts


def _encoded_fields(encoded: bytes | bytearray) -> Iterator[Field]:
    # Latin-1 keeps every byte as it is, so that the service decodes a field as it does a body.
    try:
        pairs = parse_qsl(encoded.decode("latin-1"), True, encoding="latin-1", max_num_fields=_MOST_FIELDS)
    except ValueError:
        raise _too_many() from None
    return ((name.encode("latin-1"), Part(value.encode("latin-1"))) for name, value in pairs)


def _multipart_fields(body: bytearray, content_type: str) -> list[Field]:
    fields: list[Field] = []
    ended = []

    def keep(field: Any, content: bytes) -> None:
        if len(fields) >= _MOST_FIELDS:
            raise _too_many()
        fields.append((field.field_name, Part(content, field.content_type or "")))

    try:
        parser = FormParser(
            "multipart/form-data",
            on_field=lambda field: keep(field, field.value or b""),
            on_file=lambda file: keep(file, file.file_object.getvalue()),  # type: ignore[union-attr]
            on_end=lambda: ended.append(True),
            boundary=parse_options_header(content_type)[1].get(b"boundary"),
            config={"MAX_MEMORY_FILE_SIZE": len(body), "MAX_FIELD_SIZE": len(body)},
        )
        parser.write(bytes(body))
    except FormParserError:
        ended.clear()
    if not ended:
        raise RequestError(Kind.INVALID_BODY, "The multipart form is broken or cut short.")
    return fields


def _too_many() -> RequestError:
    message = f"A form or a URL may have {_MOST_FIELDS} fields. For JSON, send 'Content-Type: application/json'."
    return RequestError(Kind.INVALID_BODY, message)
