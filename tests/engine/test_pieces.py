"""`split` and `merge`: each piece gets its library's answer, and no part of a text goes unread."""

import csv
import functools
import io
import itertools

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer.modules import CNN, Normalize, Pooling
from sentence_transformers.sparse_encoder.modules import SpladePooling
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier

import models
from local import Engine, Local
from properties import examples
from safeserve.core.jobs import Job
from safeserve.core.options import ClassifyOptions
from safeserve.wire.message import CSV, JSON_LINES
from saved_models import close, save_setfit
from sentence_models import from_sparse, save, transformer

PARTS = [f"{text} 😀" for text in models.texts(6, seed=3, longest=12)]
TEXT = " \r\n" + "\r\n\r\n".join(PARTS) + "\n"
LONG = " ".join(models.texts(30, seed=4))
QUERY = "where is my card"


@pytest.fixture(scope="module")
def ask(tiny):
    return Local(tiny)


@pytest.fixture(scope="module")
def entailment(tmp_path_factory):
    names = {"id2label": {0: "entailment", 1: "other"}, "label2id": {"entailment": 0, "other": 1}}
    return Local(models.save_classifier(tmp_path_factory.mktemp("nli") / "m", **names))


@pytest.fixture(scope="module")
def embedders(tmp_path_factory):
    @functools.cache
    def make(layout):
        folder = tmp_path_factory.mktemp(layout) / "m"
        modules = [Pooling(32), Normalize()] if layout == "padded" else [CNN(32, 4), Pooling(12), Normalize()]
        return save(folder, [transformer(folder), *modules], prompts={"query": "find my: "}), Local(folder)

    return make


def piece(text, answer):
    return text[answer["start"] : answer["end"]]


def library_scores(folder, texts):
    found = transformers.pipeline("text-classification", str(folder), top_k=None)(texts)
    return np.array(
        [[{each["label"]: each["score"] for each in row}[label] for label in models.LABELS] for row in found]
    )


def test_each_label_gets_its_highest_score_and_the_piece_that_gave_it(ask):
    expected, body = library_scores(ask.folder, PARTS), {"inputs": TEXT, "split": "paragraph"}
    [every] = ask(body | {"return_all_scores": True})
    close([each["score"] for each in every], expected.max(axis=0))
    assert [piece(TEXT, each) for each in every] == [PARTS[row] for row in expected.argmax(axis=0)]
    assert ask(body) == [max(every, key=lambda each: each["score"])]
    [mean] = ask(body | {"return_all_scores": True, "merge": "mean"})
    close([each["score"] for each in mean], expected.mean(axis=0))
    assert mean[0].keys() == {"label", "score"}
    apart = ask(body | {"merge": "none", "threshold": 1})
    assert [(piece(TEXT, each), each["unsure"]) for each in apart] == [(part, True) for part in PARTS]
    close([each["score"] for each in apart], expected.max(axis=1))


def test_attributions_are_the_deciding_pieces_at_their_place_in_the_whole_text(ask):
    [answer] = ask({"inputs": TEXT, "split": "paragraph", "attributions": True})
    [alone] = ask({"inputs": piece(TEXT, answer), "attributions": True})
    assert [piece(TEXT, each) for each in answer["attributions"]] == [each["word"] for each in alone["attributions"]]
    close(*([each["score"] for each in found["attributions"]] for found in (answer, alone)))


@pytest.mark.parametrize("kind", ["single", "multi-label", "multi-output"])
def test_setfits_heads(tmp_path, kind):
    rng, folder = np.random.default_rng(0), tmp_path / "m"
    head, targets = {
        "single": (LogisticRegression(), np.arange(60) % 3),
        "multi-label": (OneVsRestClassifier(LogisticRegression(C=10)), (rng.random((60, 3)) < 0.4).astype(int)),
        "multi-output": (MultiOutputClassifier(LogisticRegression()), rng.integers(0, 3, (60, 3))),
    }[kind]
    reference = save_setfit(folder, [transformer(folder), Pooling(32)], head, targets)
    [every] = Local(folder)({"inputs": TEXT, "split": "paragraph", "return_all_scores": True})
    expected = reference.predict_proba(PARTS).flatten(1).numpy().max(axis=0)
    close([each["score"] for each in every], expected)
    if kind == "multi-label":
        assert every[0]["labels"] == list(np.compress(reference.predict(PARTS).any(axis=0), models.LABELS))
    if kind == "multi-output":
        assert every[0]["labels"] == expected.reshape(3, 3).argmax(axis=1).tolist()


def test_zero_shot_reads_every_window_whole_under_its_longest_label(entailment):
    labels = ["fee", "a very late transfer to my bank"]
    body = {"inputs": LONG, "candidate_labels": labels, "split": "window", "multi_label": True}
    apart = entailment(body | {"merge": "none"})
    assert [each["sequence"] for each in apart] == [piece(LONG, each) for each in apart]
    pipeline = transformers.pipeline("zero-shot-classification", str(entailment.folder))
    expected = pipeline([each["sequence"] for each in apart], labels, multi_label=True)
    close([each["scores"] for each in apart], [each["scores"] for each in expected])
    merged = entailment(body)
    assert (merged["start"], merged["end"]) == (merged["starts"][0], merged["ends"][0])
    for label, score, start in zip(merged["labels"], merged["scores"], merged["starts"], strict=True):
        assert (score, start) == max((each["scores"][each["labels"].index(label)], each["start"]) for each in apart)


def test_a_reranker_splits_each_document_and_keeps_the_query(entailment):
    expected = CrossEncoder(str(entailment.folder)).predict([(QUERY, part) for part in PARTS], apply_softmax=True)[:, 1]
    body = {"query": QUERY, "texts": ["a", TEXT], "split": "paragraph", "return_text": True}
    [rank] = [each for each in entailment(body) if each["index"] == 1]
    assert (piece(TEXT, rank), rank["text"]) == (PARTS[expected.argmax()], TEXT)
    apart = [each for each in entailment(body | {"merge": "none"}) if each["index"] == 1]
    assert [each["text"] for each in apart] == [PARTS[row] for row in np.argsort(-expected)]
    close([each["score"] for each in apart], np.sort(expected)[::-1])
    pairs = entailment({"text_pairs": [[QUERY, TEXT]], "split": "paragraph", "raw_scores": False})
    assert (pairs["starts"], pairs["ends"]) == ([rank["start"]], [rank["end"]])
    assert "leaves the model no room" in entailment(body | {"query": LONG}, 400)["message"]


def test_coheres_limits_say_how_much_of_a_document_is_read(entailment):
    def read(**limits):
        results = entailment({"query": QUERY, "documents": [LONG], "merge": "none", **limits})["results"]
        return len(results), max(each["end"] for each in results), "truncated" in results[0]

    windows, end, cut = read(max_tokens_per_doc=4096)
    assert (windows > 3, end, cut) == (True, len(LONG), False)
    assert read(max_chunks_per_doc=windows) == (windows, end, False)
    assert read(max_chunks_per_doc=3)[::2] == (3, True)
    _, end, cut = read(max_tokens_per_doc=100)
    assert (len(models.tokenizer().tokenize(LONG[:end])), cut) == (100, True)


@pytest.mark.parametrize("layout", ["padded", "library"])
def test_vectors_are_averaged_and_stay_of_unit_length(embedders, layout):
    reference, ask = embedders(layout)
    assert ask.info.layout == layout
    body = {"inputs": LONG, "split": "window", "input_type": "search_query"}
    apart = ask(body | {"merge": "none"})
    expected = np.array([reference.encode_query(piece(LONG, each)) for each in apart])
    close([each["embedding"] for each in apart], expected)
    mean = expected.mean(axis=0) / np.linalg.norm(expected.mean(axis=0))
    close(ask(body), [mean])
    openai = ask({"input": LONG, "split": "window", "input_type": "query", "dimensions": 4})
    close(openai["data"][0]["embedding"], mean[:4] / np.linalg.norm(mean[:4]))
    assert "truncated" not in openai["data"][0]
    assert "one answer for each text" in ask({"input": LONG, "split": "window", "merge": "none"}, 400)["message"]


def test_sparse_vectors(tmp_path):
    body = transformer(tmp_path / "m", head="MaskedLM", transformer_task="fill-mask")
    reference = save(tmp_path / "m", [body, SpladePooling()], "SparseEncoder")
    found = Local(tmp_path / "m")({"inputs": TEXT, "split": "paragraph", "merge": "max"})
    close(from_sparse(found)[0], reference.encode(PARTS).to_dense().numpy().max(axis=0))


WORDS = st.sampled_from(["card ", "日本", "a" * 90, " " * 300, "\n\n", "why? ", "\u200b", "é" * 30, "1,"])


@examples(60)
@given(
    st.lists(WORDS, max_size=120).map("".join), st.sampled_from(["paragraph", "sentence", "window"]), st.integers(8, 70)
)
def test_the_pieces_cover_the_text_and_each_fits(ask, text, split, longest):
    reply = ask.send({"inputs": text, "split": split, "merge": "none", "max_length": longest})
    if reply.status == 413:
        assert b"max_windows" in reply.body
        return
    found = ask({"inputs": text, "split": split, "merge": "none", "max_length": longest})
    read = {place for each in found for place in range(each["start"], each["end"])}
    assert read >= {place for place, character in enumerate(text) if not character.isspace()}
    assert all(one["end"] < other["end"] for one, other in itertools.pairwise(found))
    ask({"inputs": [piece(text, each) for each in found], "max_length": longest, "truncate": False})


def test_windows_are_nearly_full_overlap_and_end_between_words(ask):
    found, words = ask({"inputs": LONG, "split": "window", "merge": "none"}), models.tokenizer()
    assert all(52 <= len(words(piece(LONG, each)).input_ids) <= 64 for each in found[:-1])
    for one, other in itertools.pairwise(found):
        assert other["start"] < one["end"] - 20
        assert LONG[other["start"] - 1] == LONG[one["end"]] == " "


def test_a_text_with_too_many_pieces_is_refused_by_its_place_before_any_forward_pass(tiny, monkeypatch):
    ask = Local(tiny, max_windows=5, max_texts=20)
    monkeypatch.setattr(ask.scheduler, "_forward", pytest.fail)
    for text, split in ((TEXT, "paragraph"), (LONG, "window"), ("a. " * 600_000, "sentence")):
        message = ask({"inputs": ["a", text], "split": split}, 413)["message"]
        assert message.startswith("inputs[1] has more than 5 pieces (max_windows)")
    assert "max_texts" in ask({"inputs": ["a\n\nb"] * 11, "split": "paragraph"}, 413)["message"]


def test_many_texts_keep_their_order_beside_lines_that_are_not_split(ask):
    texts = ["\n\n".join(models.texts(1 + seed % 7, seed)) for seed in range(150)]
    together = ask({"inputs": texts, "split": "paragraph"})
    for place in (0, 70, 149):
        assert together[place] == pytest.approx(ask({"inputs": texts[place], "split": "paragraph"})[0], abs=1e-5)
    lines = '{"inputs": "a\\n\\nb", "split": "paragraph", "merge": "none"}\n{"inputs": "c"}'
    rows = list(csv.DictReader(io.StringIO(ask.send(lines, JSON_LINES, accept=CSV).body.decode())))
    assert [(row["input"], row["start"], row["end"]) for row in rows] == [
        ("0", "0", "1"),
        ("0", "3", "4"),
        ("1", "", ""),
    ]


def test_a_small_request_is_answered_while_a_long_one_is_split_and_a_cancelled_one_stops(tiny):
    engine, options = Engine(tiny), ClassifyOptions(split="window", merge="max")
    long, short = Job([LONG] * 300, [options] * 300), Job(["my card"], [options])
    engine.scheduler.add({1: long})
    engine.scheduler.step()
    engine.scheduler.add({2: short})
    assert list(engine.scheduler.step().outcomes) == [2]
    engine.scheduler.cancel(1)
    assert engine.scheduler.idle


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"merge": "max"}, "merge needs split"),
        ({"split": "page"}, "split must be paragraph, sentence, window or none"),
        ({"split": "window", "merge": "mean", "attributions": True}, "a mean has none"),
    ],
)
def test_a_bad_parameter_is_named(ask, parameters, cause):
    assert cause in ask({"inputs": "a", **parameters}, 400)["message"]


def test_a_cut_shows_in_every_body_that_has_room(embedders, entailment, tmp_path):
    _, embed = embedders("padded")
    assert [each.get("truncated") for each in embed({"input": ["a", LONG]})["data"]] == [None, True]
    rows = csv.DictReader(io.StringIO(embed.send({"inputs": ["a", LONG]}, accept=CSV).body.decode()))
    assert [row["truncated"] for row in rows] == ["false", "true"]
    assert entailment({"text_pairs": [["a", "b"], ["a", LONG]]})["truncated"] == [False, True]
    filler = Local(models.save_classifier(tmp_path / "m", head="MaskedLM"))
    assert all(each["truncated"] for each in filler({"inputs": f"[MASK] {LONG}"}))
