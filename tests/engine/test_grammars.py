"""JSON schemas and regular expressions, through the real service, on a model that would otherwise write nonsense."""

import json
import re
import sys

import jsonschema
import pytest

import models
from generators import Generator, job
from local import Local
from safeserve.core.options import Grammar


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SHORT = {"type": "string", "maxLength": 8}
_CHAIN = {str(each): {"type": "array", "items": {"$ref": f"#/$defs/{each + 1}"}} for each in range(1100)}
DEEP = {"$defs": _CHAIN | {"1100": {"type": "integer"}}, "$ref": "#/$defs/0"}  # It overflows llguidance's stack.
SCHEMAS = [
    closed(name=SHORT, age={"type": "integer", "minimum": 0, "maximum": 120}),
    closed(mood={"enum": ["glad", "très triste", "😀"]}, sure={"type": "boolean"}),
    {"type": "array", "items": {"anyOf": [{"type": "null"}, SHORT]}, "minItems": 1, "maxItems": 3},
    closed(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, part={"$ref": "#/$defs/part"})
    | {"$defs": {"part": closed(share={"type": "number", "minimum": 0, "maximum": 1})}},
    {"type": "object"},
]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    return Local(models.save_generator(tmp_path_factory.mktemp("json") / "m", "llama"))


def openai_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "strict": True, "schema": schema}}


def test_200_sampled_replies_validate_or_are_marked_as_cut(served):
    reasons = []
    for schema in SCHEMAS:
        body = {"prompt": list("abcd"), "n": 10, "temperature": 1.5, "seed": 1, "max_tokens": 50}
        for choice in served(body | {"response_format": openai_format(schema)})["choices"]:
            reasons.append(choice["finish_reason"])
            if choice["finish_reason"] != "length":
                jsonschema.validate(json.loads(choice["text"]), schema)
    assert (len(reasons), reasons.count("stop") > 120) == (200, True)


@pytest.mark.parametrize(
    "grammar",
    [
        {"type": "json", "value": SCHEMAS[1]},
        {"type": "json", "value": json.dumps(SCHEMAS[1])},
        {"type": "json_schema", "value": {"schema": SCHEMAS[1]}},
    ],
)
def test_tgis_grammar_outranks_rules_that_would_leave_it_no_token(served, grammar):
    parameters = {"grammar": grammar, "return_full_text": False, "no_repeat_ngram_size": 1, "max_new_tokens": 50}
    [answer] = served({"inputs": 'a {"', "parameters": parameters})
    jsonschema.validate(json.loads(answer["generated_text"]), SCHEMAS[1])


def test_a_grammar_holds_beside_free_text_and_across_a_replay(served):
    engine = Generator(served.folder)
    asked = {"grammar": Grammar("regex", r"[a-c]{9}-\d{5}"), "temperature": 2.0, "seed": 3, "max_new_tokens": 30}
    done = engine.run([job("a", **asked), job("a", max_new_tokens=9)])
    whole = done[0].predictions[0]
    assert re.fullmatch(r"[a-c]{9}-\d{5}", whole.text)
    engine.assert_like_generate("a", done[1].predictions[0], max_new_tokens=9)
    for cut in (1, 4, len(whole.tokens)):
        assert engine("a", resume=whole.tokens[:cut], **asked).text == whole.text


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"response_format": openai_format({"type": "colour"})}, "invalid"),
        (
            {"response_format": openai_format({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}})},
            "uniqueItems",
        ),
        ({"response_format": openai_format({"$ref": "http://127.0.0.1:1/schema"})}, "invalid"),
        ({"response_format": openai_format({"type": "string", "minLength": 3, "maxLength": 2})}, "invalid"),
        ({"response_format": openai_format({"enum": list(range(20_000))})}, "the limit is 65,536"),
        ({"grammar": {"type": "regex", "value": "("}}, "invalid"),
        ({"grammar": {"type": "regex", "value": "((a?){900}b?){900}" * 900 + "c"}}, "too costly"),
        ({"grammar": {"type": "regex", "value": "a?" * 30_000}}, "too costly"),
        ({"response_format": openai_format(DEEP)}, "too costly"),
        ({"response_format": {"type": "xml"}}, "must be"),
        ({"response_format": {"type": "json_object", "colour": 1}}, "must be"),
        ({"response_format": {"type": "json_object"}, "stop": ["}"]}, "stop cannot be combined"),
        ({"response_format": {"type": "json_object"}, "num_beams": 2}, "num_beams cannot be combined"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_bad_schema_gets_a_400(served, parameters, cause):
    assert cause in served({"prompt": "a", "max_tokens": 5} | parameters, 400)["error"]


def test_others_decode_while_a_grammar_is_tried(served):
    done = Generator(served.folder).run([job("a", grammar=Grammar("regex", "b?" * 30_000)), job("a", max_new_tokens=3)])
    assert (list(done), done[0].kind.status) == ([1, 0], 400)


def test_without_the_extra_the_400_names_it(served, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert (
        "pip install llguidance"
        in Local(served.folder)({"prompt": "a", "response_format": {"type": "json_object"}}, 400)["error"]
    )
