"""Pieces of JSON Schema, for describing the routes."""

from typing import Any

Schema = dict[str, Any]

TEXT, FLAG, NUMBER, OBJECT = ({"type": name} for name in ("string", "boolean", "number", "object"))
COUNT: Schema = {"type": "integer", "minimum": 1}


def list_of(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def object_of(required: tuple[str, ...] = (), /, **properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, **({"required": list(required)} if required else {})}


TEXTS: Schema = {"anyOf": [TEXT, list_of(TEXT)]}
