"""On real TorchServe, each task gives its own library's answers, to the clients that people use.

The small models run eagerly in float32. `-m large` runs the full-sized ones, compiled, with the default settings.
"""

import contextlib

import numpy as np
import openai
import pytest
import transformers
from huggingface_hub import InferenceClient
from sentence_transformers import CrossEncoder, SentenceTransformer

import harness
import models
import references
from references import FOREIGN, LONG, SHORT, TEXTS, assert_close, assert_manual_holds

NER, SQUAD = "dslim/bert-base-NER", "distilbert/distilbert-base-cased-distilled-squad"
MARCO, MASKED = "cross-encoder/ms-marco-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"
MNLI = "facebook/bart-large-mnli"


def sizes(small, *large, marks=()):
    cases = [pytest.param(name, True, marks=pytest.mark.large) for name in large]
    return pytest.mark.parametrize(("name", "large"), [pytest.param(small, False, marks=marks), *cases])


class Served:
    def __init__(self, server, large):
        self.server, self.tolerance = server, 5e-3 if large else 1e-4
        self.url = f"http://127.0.0.1:{server.port}/predictions/m"
        self.hub = InferenceClient(self.url, token="dummy")

    def __call__(self, body, status=200, **headers):
        reply = self.server.post(body, headers=headers)
        assert reply.status == status, reply
        return reply.json()

    def matches(self, body, expected):
        assert_close(self(body), expected, self.tolerance)


@contextlib.contextmanager
def serving(folder, home, large):
    flags = ["--compile=aot"] if large else ["--compile=off", "--precision=float32"]
    with harness.safeserve(folder, home, "--name=m", *flags) as server:
        server.wait(1500, settled=True)
        yield Served(server, large)
        status = server.status()
        print({key: status[key] for key in ("task", "mode", "precision", "layout", "precisions", "attempts")})
        assert (status["restarts"], status["mode"]) == (0, "aot" if large else "eager"), status


@pytest.fixture(scope="module")
def version_4(tmp_path_factory):
    return references.install_version_4(tmp_path_factory.mktemp("old"))


@sizes(
    models.MINILM,
    models.MINILM,
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
)
def test_embeddings(name, large, tmp_path):
    folder = models.downloaded(name)
    with serving(folder, tmp_path, large) as ask:
        model = SentenceTransformer(str(folder), device="cpu")
        vectors = model.encode(TEXTS)
        units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        ask.matches({"inputs": TEXTS}, vectors)
        assert_close(ask.hub.feature_extraction(SHORT).tolist(), vectors[0], ask.tolerance)
        assert_close(ask.hub.feature_extraction(TEXTS, normalize=True).tolist(), units, ask.tolerance)
        assert_close(ask.hub.sentence_similarity(SHORT, TEXTS), units @ units[0], ask.tolerance)
        for options in ({}, {"encoding_format": "float"}):  # Left alone, it asks for base64.
            client = openai.OpenAI(base_url=f"{ask.url}/v1", api_key="dummy", max_retries=0)
            reply = client.embeddings.create(model="m", input=TEXTS, **options)
            assert_close([each.embedding for each in reply.data], units, ask.tolerance)
        openai.types.CreateEmbeddingResponse.model_validate(ask({"input": SHORT}), strict=True)
        if name == models.MINILM:
            assert_manual_holds(ask, name)
            assert np.shape(ask({"inputs": ["word"] * 2000})) == (2000, 384)
            assert "max_reply_bytes" in ask({"inputs": ["word"] * 50_000}, 413)["error"]
            assert "Only a classifier" in ask.server.post({"inputs": "a"}, "/explanations/m").json()["error"]


@sizes(MARCO, MARCO)
def test_ranking_and_pairs(name, large, tmp_path):
    folder, query = models.downloaded(name), "Where does Alex live?"
    pairs = [[query, text] for text in TEXTS] + [[LONG, LONG]]
    with serving(folder, tmp_path, large) as ask:
        raw = CrossEncoder(str(folder), device="cpu").predict(pairs)
        ask.matches({"text_pairs": pairs}, {"scores": raw})
        chances = 1 / (1 + np.exp(-raw[:-1]))
        ranks = [{"index": place, "score": chances[place]} for place in np.argsort(-chances).tolist()]
        ask.matches({"query": query, "texts": TEXTS}, ranks)
        pair = {"text": query, "text_pair": SHORT}
        expected = transformers.pipeline("text-classification", str(folder), device="cpu")([pair])
        ask.matches({"inputs": pair}, expected)
        assert_close(ask({"inputs": [query, SHORT]}, **{"X-Safeserve-Profile": "tei"}), expected, ask.tolerance)
        assert [each.label for each in ask.hub.text_classification(SHORT)] == ["LABEL_0"]
        assert_manual_holds(ask, name)


@sizes(NER, NER, marks=pytest.mark.slow)
def test_token_classification(name, large, tmp_path):
    folder = models.downloaded(name)
    with serving(folder, tmp_path, large) as ask:
        pipeline = transformers.pipeline("token-classification", str(folder), device="cpu")
        for strategy in ("none", "simple", "first", "average", "max"):
            texts = [SHORT, "", FOREIGN, LONG[:180]]
            ask.matches(
                {"inputs": texts, "aggregation_strategy": strategy}, pipeline(texts, aggregation_strategy=strategy)
            )
        windowed = {"aggregation_strategy": "first", "stride": 128}
        expected = pipeline(LONG, **windowed)
        assert expected[-1]["end"] > len(LONG) - 40
        ask.matches({"inputs": LONG, "aggregation_strategy": "first"}, expected)
        found = ask.hub.token_classification(SHORT, aggregation_strategy="simple")
        assert [(each.entity_group, each.word) for each in found] == [("PER", "Alex"), ("LOC", "Lisbon")]
        assert_manual_holds(ask, name)


ANSWER = """
import transformers
pipeline = transformers.pipeline("question-answering", given["folder"], device="cpu")
found = [pipeline(**case) for case in given["cases"]]
"""


@sizes(SQUAD, SQUAD, marks=pytest.mark.slow)
def test_question_answering(name, large, tmp_path, version_4):
    folder = models.downloaded(name)
    cases = [
        {"question": "Where do I live?", "context": SHORT},
        {"question": "Where do I live?", "context": SHORT, "top_k": 3, "align_to_words": False, "max_answer_len": 2},
        {"question": "Who sold 1258 umbrellas?", "context": LONG, "top_k": 2},
        {"question": "Где я работаю?", "context": FOREIGN, "handle_impossible_answer": True, "top_k": 2},
        {"question": "Who flew?", "context": LONG[:400], "max_seq_len": 48, "doc_stride": 8},
    ]
    with serving(folder, tmp_path, large) as ask:
        for case, expected in zip(cases, version_4(ANSWER, {"folder": str(folder), "cases": cases}), strict=True):
            ask.matches(case, expected)
        assert "empty context" in ask({"question": "Who?", "context": ""}, 400)["error"]
        wordy = {"question": "when " * 600, "context": "The shop opens at nine."}
        assert ask({"inputs": wordy})["truncated"] is True
        assert "question of more than 192" in ask({"inputs": wordy, "truncate": False}, 400)["error"]
        assert ask.hub.question_answering("Where do I live?", SHORT).answer == "Lisbon"
        assert_manual_holds(ask, name)


@sizes(MASKED, "FacebookAI/roberta-base", marks=pytest.mark.slow)
def test_fill_mask(name, large, tmp_path):
    folder = models.downloaded(name)
    with serving(folder, tmp_path, large) as ask:
        pipeline = transformers.pipeline("fill-mask", str(folder), device="cpu", top_k=3)
        mask = pipeline.tokenizer.mask_token
        texts = [f"I live in {mask}.", mask, f"{FOREIGN} {mask}", f"The {mask} is {mask}.", f"{LONG[:1200]} {mask}"]
        ask.matches({"inputs": texts, "top_k": 3}, pipeline(texts))
        ask.matches(
            {"inputs": texts[0], "targets": ["Oslo", " London"]}, pipeline(texts[0], targets=["Oslo", " London"])
        )
        assert "has no" in ask({"inputs": ""}, 400)["error"]
        [far] = ask({"inputs": f"{LONG} She sold 12 umbrellas and 9 [MASK].", "top_k": 1})
        assert far["sequence"].endswith(f"9 {far['token_str'].strip()}.")
        assert len(ask.hub.fill_mask(texts[0], top_k=2)) == 2
        if name == MASKED:
            assert_manual_holds(ask, name)


OLD_CLIENT = """
from huggingface_hub import InferenceClient
found = InferenceClient(given, token="dummy").zero_shot_classification("a", ["b", "c"])
"""


@sizes("bart", MNLI, marks=pytest.mark.slow)
def test_zero_shot(name, large, tmp_path, version_4):
    folder = models.downloaded(name) if large else models.save_entailment(tmp_path / "m")
    labels = ["a person", "trade", "погода"]
    with serving(folder, tmp_path, large) as ask:
        pipeline = transformers.pipeline("zero-shot-classification", str(folder), device="cpu")
        for texts, more in (
            ([SHORT, FOREIGN], {"candidate_labels": labels}),
            (LONG * 2, {"candidate_labels": labels[1]}),
            (SHORT, {"candidate_labels": "a, b", "multi_label": True, "hypothesis_template": "It is about {}."}),
        ):
            ask.matches({"inputs": texts, "parameters": more}, pipeline(texts, **more))
        assert sum(ask({"inputs": "", "candidate_labels": labels})["scores"]) == pytest.approx(1)  # It refuses this.
        assert {each.label for each in ask.hub.zero_shot_classification(SHORT, labels)} == set(labels)
        assert {each["label"] for each in version_4(OLD_CLIENT, ask.url)} == {"b", "c"}
        assert len(ask.hub.text_classification("a </s> b")) == 3
        [(request, reply)] = references.manual(MNLI)
        if large:
            assert_manual_holds(ask, MNLI)
        else:
            assert ask(request).keys() == reply.keys()
