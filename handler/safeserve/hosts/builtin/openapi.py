"""The OpenAPI description of the routes. It names the usual parameters, and the manual has them all."""

from safeserve import __version__
from safeserve.hosts.builtin.client_routes import ROUTES
from safeserve.hosts.builtin.schemas import OBJECT, TEXT, TEXTS, Schema, object_of

_ERROR = object_of(("code", "type", "message"), code={"type": "integer"}, type=TEXT, message=TEXT, error_type=TEXT)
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
    model = {"enum": names} if names else TEXT
    paths: Schema = {path: {"get": {"summary": text, "responses": _RESPONSES}} for path, text in _READS.items()}
    paths["/info"]["get"]["parameters"] = [{"name": "model", "in": "query", "schema": model}]
    for route in ROUTES:
        schema = object_of(tuple(route.example), model=model, **route.fields)
        paths[route.path] = _post(route.summary, {"application/json": {"schema": schema}})
    any_body = {
        "application/json": {"schema": object_of(("inputs",), inputs=TEXTS, parameters=OBJECT)},
        **{name: {"schema": TEXT} for name in ("application/jsonlines", "text/csv", "text/plain")},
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
