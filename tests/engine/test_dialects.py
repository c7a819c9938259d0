"""Each encoder task's shapes, profiles, limits and layouts, on small models."""

import csv
import functools
import io
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

import models
import sentence_models
from local import Local
from properties import examples
from references import assert_close
from safeserve.engine.tokens import windows
from safeserve.wire.message import RouteRules
from safeserve.wire.params import encoder

TEXTS = models.texts(9)
TAGS = {0: "O", 1: "B-PER", 2: "I-PER"}
HEADS = {
    "classifier": {"id2label": {0: "entailment", 1: "other"}},
    "tagger": {"head": "TokenClassification", "id2label": TAGS},
    "answerer": {"head": "QuestionAnswering", "id2label": {0: "LABEL_0", 1: "LABEL_1"}},
    "filler": {"head": "MaskedLM"},
    "bare": {"head": None},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    home = tmp_path_factory.mktemp("kinds")
    return functools.cache(lambda kind: models.save_classifier(home / kind, **HEADS[kind]))


@pytest.fixture(scope="module")
def served(saved):
    return functools.cache(lambda kind: Local(saved(kind), max_windows=8))


def outline(value):
    """The shape of a reply: L is a label with its score, O any other object, and a list shows its length."""
    if isinstance(value, list):
        return f"{len(value)}[{outline(value[0]) if value else ''}]"
    return ("L" if "label" in value else "O") if isinstance(value, dict) else type(value).__name__


QUESTION = {"question": "where", "context": "my card is late"}


@pytest.mark.parametrize(
    ("kind", "body", "shapes"),
    [
        ("classifier", {"inputs": "a"}, "1[L] 1[2[L]] 2[L]"),
        ("classifier", {"inputs": ["a", "b"]}, "2[L] 2[2[L]] 2[L]"),
        ("classifier", {"inputs": [["a", "b"], ["c", "d"], "e"], "top_k": 1}, "3[1[L]] 3[1[L]] 3[1[L]]"),
        ("classifier", {"inputs": "a", "candidate_labels": "x, y,z"}, "O 3[L] O"),
        ("classifier", {"query": "a", "texts": ["b", "c", "d"], "top_n": 2}, "2[O] 2[O] 2[O]"),
        ("classifier", {"query": "a", "texts": []}, "0[] 0[] 0[]"),
        ("bare", {"inputs": "a"}, "1[3[32[float]]] 32[float] 1[32[float]]"),
        ("bare", {"inputs": ["a", "b"], "dimensions": 4}, "2[1[3[4[float]]]] 2[4[float]] 2[4[float]]"),
        ("bare", {"inputs": {"source_sentence": "a", "sentences": ["b"]}}, "1[float] 1[float] 1[float]"),
        ("tagger", {"inputs": ["a b"], "ignore_labels": []}, "1[2[O]] 1[2[O]] 1[2[O]]"),
        ("answerer", {"inputs": [QUESTION]}, "O O O"),
        (
            "answerer",
            {"inputs": {"question": ["a", "b", "c"], "context": "d e"}, "top_k": 2},
            "3[2[O]] 3[2[O]] 3[2[O]]",
        ),
        ("filler", {"inputs": "[MASK] a <mask> [MASK]"}, "2[5[O]] 2[5[O]] 2[5[O]]"),
    ],
)
def test_each_profile_has_its_shape(served, kind, body, shapes):
    found = [outline(served(kind)(body, x_safeserve_profile=profile)) for profile in ("pipeline", "hub", "tei")]
    assert found == shapes.split()


@pytest.mark.parametrize(
    ("headers", "shape"),
    [
        ({"user_agent": "unknown/None; hf_hub/2.8.0; python/3.11"}, "1[2[L]]"),
        ({"user_agent": "hf_hub/2.8.0", "x_safeserve_profile": "Pipeline"}, "1[L]"),
        ({"x_amzn_sagemaker_custom_attributes": "trace=1; profile=tei"}, "2[L]"),
        ({"x_amzn_sagemaker_custom_attributes": "profile=gold"}, "1[L]"),
    ],
)
def test_a_header_chooses_the_profile(served, headers, shape):
    assert outline(served("classifier")({"inputs": "a"}, **headers)) == shape


@pytest.mark.parametrize(
    ("kind", "body", "status", "cause"),
    [
        ("bare", {"query": "a", "texts": ["b"]}, 400, "Reranking needs a cross-encoder"),
        ("bare", {"inputs": [["a", "b"]]}, 400, "only a classifier takes pairs"),
        ("bare", {"input": [[1, 2]]}, 400, "not token ids"),
        ("bare", {"inputs": "a", "dimensions": 33}, 400, "at most 32"),
        ("bare", {"inputs": "a", "prompt_name": "query"}, 400, "it has none"),
        ("bare", {"source_sentence": 1, "sentences": ["a"]}, 400, "source_sentence must be a string"),
        ("bare", {"inputs": ["a " * 60] * 1000}, 413, "max_reply_bytes"),
        ("classifier", {"source_sentence": "a", "sentences": []}, 400, "Similarity needs an embedding model"),
        ("classifier", {"query": "a", "texts": ["b", None]}, 400, "texts[1] must be a string. Got: null"),
        ("classifier", {"query": "a" * 10**6, "texts": ["b"] * 100}, 413, "repeated for each text"),
        ("classifier", {"inputs": "a", "candidate_labels": []}, 400, "candidate_labels"),
        ("classifier", {"inputs": "a", "candidate_labels": list("abcdefghi")}, 413, "max_windows"),
        ("classifier", {"inputs": "a", "candidate_labels": ["b " * 99]}, 400, "may not be cut is too long"),
        (
            "classifier",
            {"inputs": "a", "candidate_labels": "b", "hypothesis_template": "{0.real}"},
            400,
            "must hold {}",
        ),
        ("tagger", {"inputs": "a " * 999_999}, 413, "more than 8 windows"),
        ("classifier", {"inputs": "a" * 600_000, "candidate_labels": list("abcdefgh")}, 413, "once for each of 8"),
        ("tagger", {"inputs": "a " * 99, "stride": 62}, 400, "stride must be below 62"),
        ("answerer", {"inputs": "a"}, 400, '{"question": "Who?"'),
        ("filler", {"inputs": "[MASK]" + " a" * 70 + " [MASK]"}, 400, "more than 62 tokens apart"),
        ("filler", {"inputs": "[MASK]", "top_k": 30000}, 413, "Lower top_k"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_refusals_name_their_cause(served, kind, body, status, cause):
    assert cause in served(kind)(body, status)["error"]


def test_windows_cannot_make_a_small_request_large(saved):
    served = Local(saved("tagger"), max_body_bytes=10_000, max_texts=10)
    assert "more than 10,040 tokens" in served({"inputs": ["a " * 200] * 2, "stride": 61}, 413)["error"]


def test_a_model_refuses_what_it_was_not_trained_for(tiny):
    served = Local(tiny)
    assert "one label or two" in served({"text_pairs": [["a", "b"]]}, 400)["error"]
    assert '"entailment"' in served({"inputs": "a", "candidate_labels": "b"}, 400)["error"]


def test_lines_and_rows_line_up_with_the_request(served):
    def rows(kind, body):
        return list(csv.reader(io.StringIO(served(kind).send(body, "text/csv", accept="text/csv").body.decode())))

    answer = served("answerer")({"inputs": QUESTION})
    assert rows("answerer", "\ufeffContext;question\r\nmy card is late;where\r\n") == [
        ["input", *answer],
        ["0", *map(str, answer.values())],
    ]
    [pair] = served("classifier")({"text": "a", "text_pair": "b"})
    assert rows("classifier", "text,text_pair\na,b")[1] == [pair["label"], str(pair["score"])]
    assert rows("classifier", "Text,Text pair\na,b") == rows("classifier", "text,text_pair\na,b")
    assert np.shape(rows("bare", "inputs\na\nb c")) == (3, 32)
    body = '{"input": "a"}\n{"inputs": ["b", "c"]}\n{"source_sentence": "a", "sentences": ["a"]}'
    lines = served("bare").send(body, "application/jsonlines", x_safeserve_profile="hub").body.splitlines()
    assert [outline(json.loads(line)) for line in lines] == ["O", "2[32[float]]", "1[float]"]


@pytest.mark.parametrize(
    ("body", "content_type", "start"),
    [
        ("  I am Alex", "text/plain", 7),
        ("Hi\r\nHi\r\nI am Alex\r\n", "text/plain", 13),
        ('text\r\n"Hi\r\nHi\r\nI am Alex"\r\n', "text/csv", 13),
    ],
)
def test_offsets_count_in_the_text_as_it_was_sent(served, body, content_type, start):
    tokens = served("tagger")(body, content_type=content_type)
    tokens = tokens[0] if content_type == "text/csv" else tokens
    text = body.removeprefix('text\r\n"')
    assert (tokens[-1]["word"], tokens[-1]["start"]) == ("alex", start)
    assert [text[each["start"] : each["end"]].lower() for each in tokens] == [each["word"] for each in tokens]


def test_coheres_and_jinas_reranking_body_gets_their_reply(served):
    texts = TEXTS[:4]
    expected = served("classifier")({"query": "my card", "texts": texts})
    documents = [*texts[:2], *({"text": text} for text in texts[2:])]
    body = {"model": "m", "query": "my card", "documents": documents, "top_n": 3}
    reply = served("classifier")(body)
    assert (reply["model"], type(reply["id"])) == ("m", str)
    assert reply["results"] == [{"index": each["index"], "relevance_score": each["score"]} for each in expected[:3]]
    results = served("classifier")(body | {"top_n": 0, "return_documents": True})["results"]
    assert [each["document"] for each in results] == [{"text": texts[each["index"]]} for each in expected]
    assert "documents[1] must be a string" in served("classifier")(body | {"documents": ["a", 7]}, 400)["error"]
    assert "rank_fields" in served("classifier")(body | {"rank_fields": ["title"]}, 400)["error"]


def test_a_cut_text_is_reported_where_the_body_has_no_place_for_it(served):
    reply = served("bare").send({"input": ["a", "b " * 99]})
    assert reply.warning.startswith("1 of the 2 texts were cut")
    left = served("bare")({"inputs": "c " * 99 + "b " * 62, "truncation_direction": "Left"})
    assert_close(left, served("bare")({"inputs": "b " * 62}))


@pytest.mark.parametrize(
    ("family", "head", "task", "layout"),
    [
        ("roberta", "TokenClassification", "token-classification", "padded"),
        ("deberta-v2", "TokenClassification", "token-classification", "padded"),
        ("albert", "MaskedLM", "fill-mask", "padded"),
        ("modernbert", "MaskedLM", "fill-mask", "padded"),
        ("distilbert", None, "feature-extraction", "padded"),
    ],
)
def test_other_architectures_match_the_pipeline(tmp_path, family, head, task, layout):
    more = {"pad_token_id": 0, "local_attention": 16} if family == "modernbert" else {}
    served = Local(folder := models.save_classifier(tmp_path / "m", family, 60, head, **more))
    assert (served.info.task, served.info.layout) == (task, layout)
    texts = [f"{text} [MASK]" for text in TEXTS]
    assert_close(served({"inputs": texts}), transformers.pipeline(task, str(folder), device="cpu")(texts))


@pytest.mark.parametrize("mode", ["mean", "cls", "max", "weightedmean"])
def test_prompts_and_modules_match_sentence_transformers(saved, tmp_path, mode):
    torch.manual_seed(0)
    pooling = Pooling(32, mode, include_prompt=mode == "max")
    modules = [Transformer(str(saved("bare"))), pooling, Dense(32, 16), *[Normalize()] * (mode == "mean")]
    prompts = {"query": "find this: ", "passage": "text: "}
    model = SentenceTransformer(modules=modules, prompts=prompts, default_prompt_name="passage", device="cpu")
    model.save(str(tmp_path / "m"), create_model_card=False)
    served = Local(tmp_path / "m")
    for more in ({}, {"prompt_name": "query"}, {"prompt": "my own "}, {"normalize_embeddings": True}):
        assert_close(served({"inputs": TEXTS, **more}), model.encode(TEXTS, **more))
    assert_close(served({"inputs": TEXTS, "dimensions": 5}), model.encode(TEXTS, truncate_dim=5))


def as_example(source, folder, mode, names=None):
    shutil.copytree(source, folder)
    (folder / "setup_config.json").write_text(json.dumps({"mode": mode, "max_length": "150", "do_lower_case": True}))
    if names:
        (folder / "index_to_name.json").write_text(json.dumps(names))
    return Local(folder)


def test_the_modes_of_torchserves_example(saved, served, tmp_path):
    names = {"0": "Not Accepted", "1": "Accepted"}
    classifier = as_example(saved("classifier"), tmp_path / "c", "sequence_classification", names)
    [best] = classifier({"inputs": "my card"})
    assert best["label"] in names.values()
    for body in ("my card \n", '{"text": "my card", "target": 1}', "{'text': 'my card', 'target': (1, 2)}"):
        assert classifier.send(body, "").body.decode() == best["label"]
    assert classifier("my card", content_type="", accept="application/json") == [best]

    tagger = as_example(saved("tagger"), tmp_path / "t", "token_classification", {"label_list": "[x, y, z]"})
    pairs = tagger("my card", content_type="")
    tags = [each["entity"] for each in tagger({"inputs": "my card"})]
    assert ([token for token, _ in pairs], [tag for _, tag in pairs[1:-1]]) == (["[CLS]", "my", "card", "[SEP]"], tags)
    assert set(tags) <= set("xyz")

    answerer = as_example(saved("answerer"), tmp_path / "a", "question_answering")
    for body in (json.dumps(QUESTION), repr(QUESTION | {"target": 0})):
        assert answerer.send(body, "").body.decode() == served("answerer")({"inputs": QUESTION})["answer"]


@given(st.integers(1, 300), st.integers(8, 64), st.integers(0, 2), st.sampled_from([None, "why is"]))
def test_windows_cover_every_token_within_the_limit(served, words, limit, share, question):
    prepare = served("tagger").scheduler._runner.task.tokenizer
    covered = windows.cover(prepare, " ".join(map(str, range(words))), 10_000, question)
    overlap = (covered.room(limit) - 1) * share // 2
    spans = covered.spans(limit, overlap, "stride", 10_000)
    assert {place for span in spans for place in span} == set(range(len(covered)))
    assert all(len(covered.window(span).ids) <= limit and covered.window(span).ids[-1] == 102 for span in spans)


_NAMES = {name for fields in (*encoder._FIELDS.values(), *encoder._OTHERS.values()) for name in fields}
_KEYS = st.sampled_from(sorted(_NAMES | {*encoder._LIMITS, "parameters", "text_pair", "model"}))
_TEXT = st.sampled_from(
    ["", " ", "a [MASK]", "my card, {}", "a " * 70, "\ud83d", "simple", "left", "only_second", "base64"]
)
_VALUE = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 70) | _TEXT, lambda inner: st.lists(inner, max_size=2), max_leaves=3
)
_SOME = _TEXT | st.lists(_TEXT, max_size=2) | _VALUE
_FORMS = [
    ["inputs"],
    ["text"],
    ["input"],
    ["text_pairs"],
    ["query", "texts"],
    ["question", "context"],
    ["source_sentence", "sentences"],
]
_BODY = st.sampled_from(_FORMS).flatmap(lambda keys: st.fixed_dictionaries(dict.fromkeys(keys, _SOME)))


@examples(1500)
@given(
    st.sampled_from(list(HEADS)),
    st.lists(st.builds(dict.__or__, _BODY, st.dictionaries(_KEYS, _VALUE, max_size=1)), min_size=1, max_size=2),
    st.sampled_from(["pipeline", "hub", "tei", "torchserve"]),
    st.sampled_from(["", "text/csv", "application/jsonlines"]),
)
def test_any_body_gets_an_answer_or_a_4xx(served, kind, lines, profile, accept):
    reply = served(kind).send("\n".join(map(json.dumps, lines)), x_safeserve_profile=profile, accept=accept)
    assert reply.status < 500, reply


def test_coheres_limits_for_a_document(served):
    ask, documents = served("classifier"), ["my card is lost and the fee was late", "a", "card " * 200]

    def scores(documents, status=200, **more):
        reply = ask({"query": "where is my card", "documents": documents, **more}, status)
        return sorted(
            (each["index"], each["relevance_score"], "truncated" in each) for each in reply.get("results", [])
        )

    assert scores(documents[:2], max_tokens_per_doc=4096, priority=1, a_later_field=None) == scores(documents[:2])
    cut = [list(each) for each in scores(documents, max_tokens_per_doc=1)]
    [first_token] = transformers.AutoTokenizer.from_pretrained(ask.folder).tokenize("my")[:1]
    by_hand = scores([first_token, "a", transformers.AutoTokenizer.from_pretrained(ask.folder).tokenize("card")[0]])
    assert_close(cut, [[index, score, index != 1] for index, score, _ in by_hand])
    assert scores(documents[:2], max_chunks_per_doc=10) == scores(documents[:2])


def test_teis_similarity_route_is_a_cosine_whatever_the_model_was_saved_with(tmp_path):
    sentence_models.save(
        tmp_path / "m", [sentence_models.transformer(tmp_path / "m"), Pooling(32, "mean")], similarity_fn_name="dot"
    )
    ask, body = Local(tmp_path / "m"), {"inputs": {"source_sentence": "my card", "sentences": ["my card"]}}
    assert ask(body)[0] > 2
    assert ask(body, route={"rules": RouteRules(cosine=True)}) == [pytest.approx(1)]
