"""The routes that other servers' clients call. Each only checks that a body is its own, and adjusts the defaults."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from safeserve.core.errors import Kind, RequestError
from safeserve.hosts.builtin.roles import Role
from safeserve.hosts.builtin.schemas import COUNT, FLAG, NUMBER, TEXT, TEXTS, Schema, list_of, object_of
from safeserve.wire.dialects.profiles import TEI
from safeserve.wire.message import JSON, RouteRules
from safeserve.wire.params import sampling

Body = dict[str, Any]

_PLAIN = RouteRules(accept=JSON)
_TEI = _PLAIN._replace(profile=TEI, cosine=True)
_TGI = _PLAIN._replace(tgi_sampling=True)
_OPENAI = _PLAIN._replace(openai_errors=True)


@dataclass(frozen=True)
class ClientRoute:
    path: str
    summary: str
    roles: tuple[Role, ...]  # of the models that answer it; none: all
    example: Body  # It has exactly the keys that are required.
    fields: dict[str, Schema]  # the usual ones, for the OpenAPI description
    rules: RouteRules = _PLAIN
    adapt: Callable[[Body], Body] = lambda body: body
    unwraps: bool = False  # The reply is one completion, and not a list of them.

    def checked(self, body: Any) -> Body:
        if not isinstance(body, dict) or not body.keys() >= self.example.keys():
            suiting = [each.path for each in ROUTES if isinstance(body, dict) and body.keys() >= each.example.keys()]
            hint = f" This body is for {', '.join(suiting)} or /invocations." if suiting else ""
            raise RequestError(Kind.INVALID_INPUT, f"{self.path} takes a body like {json.dumps(self.example)}.{hint}")
        return self.adapt(body)


def _as_tgi(body: Body, stream: bool) -> Body:
    """Unlike transformers' pipeline, TGI takes one prompt, gives one completion, and does not repeat the prompt."""
    parameters = body.get("parameters") or {}
    if not isinstance(body["inputs"], str):
        raise RequestError(Kind.INVALID_INPUT, "inputs must be one string. /invocations takes a list.", body["inputs"])
    if not isinstance(parameters, dict):
        return body  # The service says what is wrong.
    given = {name: value for name, value in (body | parameters).items() if value is not None}
    if given.get("stream", stream) != stream:
        raise RequestError(
            Kind.INVALID_PARAMETER, "/generate_stream streams, and /generate does not. Leave stream out."
        )
    if any(given.get(name, 1) != 1 for name in ("n", "num_return_sequences")):
        raise RequestError(Kind.INVALID_PARAMETER, "This route gives one completion. /invocations gives several.")
    defaults = {} if given.keys() & {"return_full_text", "echo"} else {"return_full_text": False}
    others = {name: value for name, value in parameters.items() if name not in ("stream", *defaults)}
    return body | {"parameters": others, "stream": stream, **defaults}


def _tokenizing(body: Body) -> Body:
    """TGI takes a whole generation's body here. Of its parameters, only these two bear on the tokens."""
    if not isinstance(parameters := body.get("parameters"), dict):
        return body
    bearing = ("truncate", "add_special_tokens")
    kept = {name: value for name, value in parameters.items() if name in bearing or not sampling.is_known(name)}
    return body | {"parameters": kept}


def _similarity(body: Body) -> Body:
    if not isinstance(body["inputs"], dict) or "source_sentence" not in body["inputs"]:
        raise RequestError(Kind.INVALID_INPUT, "inputs must hold source_sentence and sentences.", body["inputs"])
    return body


def _reranking(body: Body) -> Body:
    if not body.keys() & {"texts", "documents"}:
        raise RequestError(Kind.INVALID_INPUT, '/rerank takes a body like {"query": "a", "texts": ["b", "c"]}.')
    return body


def roles_for(body: Body) -> tuple[Role, ...]:
    """On a route for any task, a body's keys may show what it is for. Haystack's embedders post to the root."""
    if isinstance(body.get("inputs"), dict) and "source_sentence" in body["inputs"]:
        return _EMBEDDERS
    if "prompt" in body and "inputs" not in body:
        return _GENERATORS
    return next((roles for key, roles in _TELLING_KEYS.items() if key in body), ())


def unwrapped(values: list[Any]) -> Any:
    """For a reply that is a list of one. A summary or a translation gets TGI's key too."""
    if len(values) != 1:
        return values
    [only] = values
    if isinstance(only, dict):
        return {"generated_text" if name.endswith("_text") else name: value for name, value in only.items()}
    # A token that was added to the text has no place in it, and TGI then gives 0.
    return [token | {"start": token["start"] or 0, "stop": token["stop"] or 0} for token in only]


_EXAMPLE, _EMBEDDERS = "How to create policy?", (Role.EMBEDDER, Role.SPARSE)
_GENERATORS, _RERANKERS = (Role.GENERATOR,), (Role.RERANKER,)
_TELLING_KEYS = {
    "query": _RERANKERS,
    **dict.fromkeys(("input", "normalize"), (Role.EMBEDDER,)),
    **dict.fromkeys(("messages", "stream"), _GENERATORS),
}
_DOCUMENTS = {"query": _EXAMPLE, "documents": ["Open Policies, and press New.", "Refunds take a week."]}
_CUTS: dict[str, Schema] = {"truncate": FLAG, "truncation_direction": {"enum": ["left", "right"]}}
_PIECES: dict[str, Schema] = {
    "split": {"enum": ["paragraph", "sentence", "window", "none"]},
    "merge": {"enum": ["max", "mean", "none"]},
}
_SAMPLING: dict[str, Schema] = {"temperature": NUMBER, "top_p": NUMBER, "seed": {"type": "integer"}, "stop": TEXTS}
_OPENAI_FIELDS = {**_SAMPLING, "max_tokens": COUNT, "n": COUNT, "stream": FLAG}
_TGI_FIELDS = {"inputs": TEXT, "parameters": object_of(**_SAMPLING, max_new_tokens=COUNT, do_sample=FLAG, details=FLAG)}
_COHERE_FIELDS = {"query": TEXT, "documents": list_of(TEXT), "top_n": COUNT, "return_documents": FLAG}
_MESSAGE = object_of(("role", "content"), role={"enum": ["system", "user", "assistant"]}, content=TEXT)

TOKENIZE = ClientRoute(
    "/tokenize",
    "TEI's and TGI's tokens",
    (),
    {"inputs": _EXAMPLE},
    {"inputs": TEXTS, "add_special_tokens": FLAG, "prompt_name": TEXT},
    adapt=_tokenizing,
)
ROUTES = (
    ClientRoute(
        "/v1/embeddings",
        "OpenAI's embeddings",
        (Role.EMBEDDER,),
        {"input": _EXAMPLE},
        {
            "input": TEXTS,
            "dimensions": COUNT,
            "encoding_format": {"enum": ["float", "base64"]},
            "input_type": TEXT,
            **_PIECES,
        },
        _OPENAI,
    ),
    ClientRoute(
        "/v1/completions",
        "OpenAI's completions",
        _GENERATORS,
        {"prompt": _EXAMPLE},
        {"prompt": TEXTS, **_OPENAI_FIELDS},
        _OPENAI,
    ),
    ClientRoute(
        "/v1/chat/completions",
        "OpenAI's chat",
        _GENERATORS,
        {"messages": [{"role": "user", "content": _EXAMPLE}]},
        {"messages": list_of(_MESSAGE), **_OPENAI_FIELDS},
        _OPENAI,
    ),
    ClientRoute(
        "/embed",
        "TEI's dense embeddings",
        (Role.EMBEDDER,),
        {"inputs": _EXAMPLE},
        {"inputs": TEXTS, "normalize": FLAG, "dimensions": COUNT, "prompt_name": TEXT, **_CUTS, **_PIECES},
        _TEI,
    ),
    ClientRoute(
        "/embed_sparse",
        "TEI's sparse embeddings",
        (Role.SPARSE,),
        {"inputs": _EXAMPLE},
        {"inputs": TEXTS, "prompt_name": TEXT, **_CUTS},
        _TEI,
    ),
    ClientRoute(
        "/predict",
        "TEI's classification",
        (Role.CLASSIFIER,),
        {"inputs": _EXAMPLE},
        {"inputs": {"anyOf": [TEXT, list_of(TEXT), list_of(list_of(TEXT))]}, "raw_scores": FLAG, **_CUTS, **_PIECES},
        _TEI,
    ),
    ClientRoute(
        "/rerank",
        "TEI's reranking",
        _RERANKERS,
        {"query": _EXAMPLE},
        {"query": TEXT, "texts": list_of(TEXT), "raw_scores": FLAG, "return_text": FLAG, **_CUTS, **_PIECES},
        _TEI,
        adapt=_reranking,
    ),
    ClientRoute(
        "/similarity",
        "TEI's similarity",
        _EMBEDDERS,
        {"inputs": {"source_sentence": _EXAMPLE, "sentences": _DOCUMENTS["documents"]}},
        {"inputs": object_of(("source_sentence", "sentences"), source_sentence=TEXT, sentences=list_of(TEXT))},
        _TEI,
        adapt=_similarity,
    ),
    ClientRoute(
        "/generate",
        "TGI's generation",
        _GENERATORS,
        {"inputs": _EXAMPLE},
        _TGI_FIELDS,
        _TGI,
        adapt=lambda body: _as_tgi(body, stream=False),
        unwraps=True,
    ),
    ClientRoute(
        "/generate_stream",
        "TGI's stream",
        _GENERATORS,
        {"inputs": _EXAMPLE},
        _TGI_FIELDS,
        _TGI,
        adapt=lambda body: _as_tgi(body, stream=True),
    ),
    ClientRoute("/v1/rerank", "Cohere's and Jina's reranking", _RERANKERS, _DOCUMENTS, _COHERE_FIELDS),
    ClientRoute("/v2/rerank", "Cohere's reranking", _RERANKERS, _DOCUMENTS, _COHERE_FIELDS),
    TOKENIZE,
)
