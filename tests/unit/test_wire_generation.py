"""Generation's bodies and replies, without a model."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeserve.core.errors import RequestError
from safeserve.core.jobs import Completion, GeneratedToken, Likelihood
from safeserve.core.settings import Settings
from safeserve.wire import render
from safeserve.wire.dialects import tgi
from safeserve.wire.message import CSV, EVENTS, JSON, JSON_LINES, TEXT, Envelope, Incoming, Part
from safeserve.wire.params import sampling
from safeserve.wire.parse import parse_request

CAUSAL, SEQ2SEQ = "text-generation", "text2text-generation"
CHAT = [{"role": "user", "content": "a"}]
CHANGING = {
    **{name: {"a": 1} for name in ("audio", "moderation", "web_search_options", "logit_bias", "tool_choice")},
    **{name: [{"a": 1}] for name in ("tools", "functions")},
    "modalities": ["audio"],
    "reasoning_effort": "high",
    "verbosity": "low",
    "function_call": {"name": "a"},
}
HARMLESS = {
    **dict.fromkeys(("user", "safety_identifier", "tool_prompt", "prompt_cache_retention", "service_tier"), "a"),
    **{name: {"a": "b"} for name in ("metadata", "prediction", "prompt_cache_options")},
    "store": True,
    "parallel_tool_calls": False,
    "modalities": ["text"],
    "logprobs": False,
    "a_later_field": None,
    "stream_options": {"include_obfuscation": False},
}


def reply(body, task=CAUSAL, accept="", content_type=JSON, **chosen):
    """Every prompt is continued with an exclamation mark."""
    body = body if isinstance(body, str) else json.dumps(body)
    incoming = Incoming({"body": Part(body.encode())}, {"content-type": content_type, "accept": accept})
    request = parse_request(incoming, Settings(**chosen), task)
    token = GeneratedToken(0, 5, "!", -0.5, False)
    explained = token._replace(likelihoods=(Likelihood(5, "!", -0.5, False),))
    done = [
        Completion([token if options.alternatives is None else explained], "length", 1, False, [], None)
        for options in request.job().options
    ]
    if request.reply_type == EVENTS:
        return tgi.events(request.records[0], done[0].tokens, 0, done[0], Envelope("id", "1")).body.decode()
    return tgi.reply(request, done, Envelope("id", "1"), 10**6).body.decode()


@pytest.mark.parametrize(
    ("body", "options", "expected"),
    [
        ({"inputs": "a"}, {}, '[{"generated_text":"a!"}]'),
        ({"inputs": ["a", "b"]}, {}, '[[{"generated_text":"a!"}],[{"generated_text":"b!"}]]'),
        ({"inputs": ["a", "b"]}, {"task": SEQ2SEQ}, '[{"generated_text":"!"},{"generated_text":"!"}]'),
        (
            {"inputs": "a", "parameters": {"generate_parameters": {"top_k": 1}}},
            {"task": "summarization"},
            '[{"summary_text":"!"}]',
        ),
        ({"inputs": "a", "n": 2, "return_full_text": False}, {}, '[{"generated_text":"!"},{"generated_text":"!"}]'),
        (
            '{"inputs": "a"}\n{"inputs": "b"}',
            {"content_type": JSON_LINES},
            '{"generated_text":"a!"}\n{"generated_text":"b!"}\n',
        ),
        ({"inputs": ["=1+1", "a\rb"]}, {"accept": CSV}, 'generated_text\n\'=1+1!\n"a\rb!"\n'),
        ("a\n", {"content_type": ""}, '[{"generated_text":"a!"}]'),
        ("a\n", {"content_type": "", "profile": "torchserve"}, "a!"),
        ({"text": "a", "target": 1}, {"profile": "torchserve"}, "a!"),
        ({"inputs": "a"}, {"accept": TEXT}, "a!"),
    ],
)
def test_reply_shapes(body, options, expected):
    assert reply(body, **options) == expected


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"inputs": ["a", "b"], "stream": True}, "A stream carries one text"),
        ({"inputs": "a", "parameters": {"watermark": True}}, "watermark is not supported"),
        ({"inputs": "a", "parameters": {"temperature": -1}}, "temperature must be a number from 0"),
        ({"prompt": "a", "max_tokens": 1, "max_new_tokens": 2}, "are one parameter"),
        ({"messages": [{"role": "tool", "content": "a"}]}, r"messages\[0\].role"),
        ({"messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}]}, "tool_calls is not supported"),
        *[({"messages": CHAT, name: value}, f"{name} is not supported") for name, value in CHANGING.items()],
        ({"messages": CHAT, "top_logprobs": 2}, "needs logprobs"),
        ({"messages": CHAT, "logprobs": True, "top_logprobs": 21}, "from 0 to 20"),
        ({"inputs": "a", "logprobs": True}, "Send top_n_tokens"),
        ({"prompt": "a", "logprobs": 1, "echo": True}, "Leave echo out"),
        ({"prompt": [1, 2]}, r"prompt\[0\] must be a string"),
    ],
)
def test_refusals_name_their_cause(body, cause):
    with pytest.raises(RequestError) as caught:
        reply(body)
    assert re.search(cause, caught.value.message)


_NAMES = [*sampling._CONFIG, *sampling._OTHERS, *sampling.ALIASES, *sampling._IDLE]
_KEYS = st.sampled_from([*_NAMES, "parameters", "model", "stream_options", "include_usage", "role", "content", "text"])
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(0, 3) | st.floats() | st.text(max_size=3) | st.just("user"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=5,
)
_PROMPTS = st.just("a") | st.just([]) | st.just([{"role": "user", "content": "a"}]) | _VALUES
_BODIES = st.builds(
    lambda key, prompt, rest: json.dumps({key: prompt} | rest),
    st.sampled_from(["inputs", "prompt", "messages", "text"]),
    _PROMPTS,
    st.dictionaries(_KEYS, _VALUES, max_size=2),
)


@given(
    st.lists(_BODIES, min_size=1, max_size=2),
    st.sampled_from([CAUSAL, SEQ2SEQ]),
    st.sampled_from(["", JSON_LINES, CSV, TEXT]),
)
def test_any_body_gets_an_answer_or_a_4xx(lines, task, accept):
    try:
        reply("\n".join(lines), task, accept)
    except RequestError as error:
        assert 400 <= json.loads(render.error_reply(error).body)["code"] < 500


_MANY_WORDS = [[1] * 1024] * 1024


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"inputs": ["a"] * 2000, "bad_words_ids": _MANY_WORDS}, "parameters repeated for each text"),
        ({"inputs": "a", "n": 16, "bad_words_ids": _MANY_WORDS}, "parameters repeated for each text"),
        ({"inputs": ["a"] * 50_000, "eos_token_id": [1] * 1024}, "parameters repeated for each text"),
        ({"inputs": ["a" * 2000] * 2000, "n": 16}, "repeated for each text"),
        ({"messages": [{"role": "user", "content": "a"}] * 50_000}, "50,000 messages; the limit is 8,192"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_would_multiply_in_the_engine_gets_a_413(body, cause):
    with pytest.raises(RequestError) as caught:
        reply(body)
    assert (caught.value.kind.status, cause in caught.value.message) == (413, True)


def test_the_body_outranks_the_url_under_any_name_and_a_stop_string_stays_text():
    parts = {"max_new_tokens": Part(b"5"), "stop": Part(b"1"), "body": Part(b'{"prompt": "a", "max_tokens": 3}')}
    [options] = parse_request(Incoming(parts, {"content-type": JSON}), Settings(), CAUSAL).job().options
    assert (options.config, options.stop) == ({"max_new_tokens": 3}, ("1",))


def test_openais_fields_that_cannot_change_an_answer_do_not():
    plain, with_all = (json.loads(reply({"messages": CHAT} | more)) for more in ({}, HARMLESS))
    assert plain["choices"] == with_all["choices"]
