"""The OpenAPI description of the routes. It names the usual parameters, and the manual has them all."""

from typing import Any

from safeserve import __version__
from safeserve.builtin.client_routes import ROUTES

Schema = dict[str, Any]

_TEXT, _FLAG, _NUMBER, _OBJECT = ({"type": name} for name in ("string", "boolean", "number", "object"))
_COUNT = {"type": "integer", "minimum": 1}


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _object(required: tuple[str, ...] = (), /, **properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, **({"required": list(required)} if required else {})}


_TEXTS = {"anyOf": [_TEXT, _list(_TEXT)]}
_CUTS: dict[str, Schema] = {"truncate": _FLAG, "truncation_direction": {"enum": ["left", "right"]}}
_SAMPLING: dict[str, Schema] = {"temperature": _NUMBER, "top_p": _NUMBER, "seed": {"type": "integer"}, "stop": _TEXTS}
_OPENAI: dict[str, Schema] = {**_SAMPLING, "max_tokens": _COUNT, "n": _COUNT, "stream": _FLAG}
_TGI = {"inputs": _TEXT, "parameters": _object(**_SAMPLING, max_new_tokens=_COUNT, do_sample=_FLAG, details=_FLAG)}
_COHERE = {"query": _TEXT, "documents": _list(_TEXT), "top_n": _COUNT, "return_documents": _FLAG}
_MESSAGE = _object(("role", "content"), role={"enum": ["system", "user", "assistant"]}, content=_TEXT)
_PROPERTIES: dict[str, dict[str, Schema]] = {
    "/v1/embeddings": {"input": _TEXTS, "dimensions": _COUNT, "encoding_format": {"enum": ["float", "base64"]}},
    "/v1/completions": {"prompt": _TEXTS, **_OPENAI},
    "/v1/chat/completions": {"messages": _list(_MESSAGE), **_OPENAI},
    "/embed": {"inputs": _TEXTS, "normalize": _FLAG, "dimensions": _COUNT, "prompt_name": _TEXT, **_CUTS},
    "/embed_sparse": {"inputs": _TEXTS, "prompt_name": _TEXT, **_CUTS},
    "/predict": {"inputs": {"anyOf": [_TEXT, _list(_TEXT), _list(_list(_TEXT))]}, "raw_scores": _FLAG, **_CUTS},
    "/rerank": {"query": _TEXT, "texts": _list(_TEXT), "raw_scores": _FLAG, "return_text": _FLAG, **_CUTS},
    "/similarity": {"inputs": _object(("source_sentence", "sentences"), source_sentence=_TEXT, sentences=_list(_TEXT))},
    "/generate": _TGI,
    "/generate_stream": _TGI,
    "/v1/rerank": _COHERE,
    "/v2/rerank": _COHERE,
    "/tokenize": {"inputs": _TEXTS, "add_special_tokens": _FLAG, "prompt_name": _TEXT},
}
_ERROR = _object(("code", "type", "message"), code={"type": "integer"}, type=_TEXT, message=_TEXT, error_type=_TEXT)
_RESPONSES = {
    "200": {"description": "The answer"},
    "default": {"description": "An error, with its cause", "content": {"application/json": {"schema": _ERROR}}},
}
_READS = {
    "/ping": "200 while the server can answer, and otherwise 503",
    "/health": "The same as /ping",
    "/v1/models": "The models, each with its status",
    "/info": "One model's limits",
    "/metrics": "Metrics for Prometheus",
    "/execution-parameters": "The sizes for a SageMaker batch transform",
}


def describe(names: list[str], needs_key: bool) -> Schema:
    model = {"enum": names} if names else _TEXT
    paths: Schema = {path: {"get": {"summary": text, "responses": _RESPONSES}} for path, text in _READS.items()}
    paths["/info"]["get"]["parameters"] = [{"name": "model", "in": "query", "schema": model}]
    for route in ROUTES:
        schema = _object(tuple(route.example), model=model, **_PROPERTIES[route.path])
        paths[route.path] = _post(route.summary, {"application/json": {"schema": schema}})
    any_body = {
        "application/json": {"schema": _object(("inputs",), inputs=_TEXTS, parameters=_OBJECT)},
        **{name: {"schema": _TEXT} for name in ("application/jsonlines", "text/csv", "text/plain")},
    }
    paths["/invocations"] = _post("Any task of the only model", any_body)
    paths["/predictions/{name}"] = _post("Any task of the model with this name", any_body)
    paths["/explanations/{name}"] = _post("A classifier's label, with each word's effect on its score", any_body)
    for path in ("/predictions/{name}", "/explanations/{name}"):
        paths[path]["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": model}]
    described = {"openapi": "3.1.0", "info": {"title": "safeserve", "version": __version__}, "paths": paths}
    if needs_key:
        for path in ("/ping", "/health"):
            paths[path]["get"]["security"] = []
        schemes = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
        return described | {"security": [{"key": []}], "components": schemes}
    return described


def _post(summary: str, content: Schema) -> Schema:
    return {
        "post": {"summary": summary, "requestBody": {"required": True, "content": content}, "responses": _RESPONSES}
    }
