"""Thresholds, ids, attributions and calibration.json, through the real service."""

import json
import shutil

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier

import models
from answers import reference_for
from local import Local
from safeserve.archives.source import open_model
from safeserve.archives.writer import write_archive
from safeserve.checkpoint import calibration, identity
from safeserve.checkpoint.folder import inspect
from safeserve.core.errors import FatalError
from safeserve.wire.message import CSV, JSON_LINES

TEXT = "where is my (card), please?"


@pytest.fixture(scope="module")
def setfit(tmp_path_factory):
    models.save_setfit(folder := tmp_path_factory.mktemp("setfit") / "model", LogisticRegression())
    return folder


@pytest.fixture(scope="module")
def ask(tiny):
    return Local(tiny, max_windows=8)


@pytest.fixture(params=["tiny", "setfit"])
def folder(request, tmp_path):
    return shutil.copytree(request.getfixturevalue(request.param), tmp_path / "model")


def calibrate(folder, temperature=0.5, threshold=0.9):
    weights = calibration.weights_digest(identity.take(inspect(folder)).sums)
    (folder / "calibration.json").write_text(
        calibration.Calibration(temperature, threshold, 0.95, 100, weights).as_text()
    )
    return folder


def scores(ask, **parameters):
    return [each["score"] for each in ask({"inputs": TEXT, "return_all_scores": True, **parameters})[0]]


def test_a_threshold_adds_unsure_and_changes_nothing_else(ask):
    [plain] = ask({"inputs": TEXT})
    assert plain.keys() == {"label", "score"}
    assert ask({"inputs": TEXT, "threshold": plain["score"]}) == [plain | {"unsure": False}]
    assert ask({"inputs": TEXT, "threshold": plain["score"] + 1e-7}) == [plain | {"unsure": True}]
    rows = ask.send({"inputs": [TEXT], "threshold": 1}, accept=CSV).body.decode().splitlines()
    assert rows == ["label,score,unsure", f"{plain['label']},{plain['score']},true"]


def test_a_bare_label_says_in_its_header_that_it_is_unsure(tiny):
    reply = Local(tiny, threshold=1, profile="torchserve").send(TEXT, "text/plain")
    assert (reply.body.decode() in models.LABELS, "unsure" in reply.warning) == (True, True)


def test_a_threshold_chooses_the_labels_of_a_multi_label_model(tmp_path):
    models.save_setfit(tmp_path / "setfit", OneVsRestClassifier(LogisticRegression()), "multi")
    models.save_classifier(tmp_path / "bert", problem_type="multi_label_classification")
    for ask in map(Local, (tmp_path / "setfit", tmp_path / "bert")):
        best, second, _ = ask({"inputs": TEXT, "top_k": None})
        [answer] = ask({"inputs": TEXT, "threshold": second["score"]})
        assert (set(answer["labels"]), answer["unsure"]) == ({best["label"], second["label"]}, False)
        [answer] = ask({"inputs": TEXT, "threshold": 1})
        assert (answer["labels"], answer["unsure"]) == ([], True)


def test_zero_shot_takes_a_threshold_and_an_id(tmp_path):
    ask = Local(models.save_entailment(tmp_path / "nli"), threshold=1)
    body = {"inputs": TEXT, "candidate_labels": ["a", "b"], "id": 3}
    assert (ask(body)["unsure"], ask(body | {"threshold": 0.5})["unsure"], ask(body)["id"]) == (True, False, 3)


def test_an_attribution_is_what_the_librarys_score_loses_without_the_word(folder):
    ask, reference = Local(folder), reference_for(folder)
    [answer], [plain, _] = ask({"inputs": TEXT, "attributions": True}), ask({"inputs": [TEXT, "a"]})
    assert (answer["label"], answer["score"]) == (plain["label"], pytest.approx(plain["score"], abs=1e-5))
    assert [each["word"] for each in answer["attributions"]] == ["where", "is", "my", "card", "please"]
    for each in answer["attributions"]:
        assert TEXT[each["start"] : each["end"]] == each["word"]
        without = reference(TEXT[: each["start"]] + TEXT[each["end"] :])[answer["label"]]
        assert each["score"] == pytest.approx(reference(TEXT)[answer["label"]] - without, abs=1e-4)
    found = ask({"inputs": ["", "card", TEXT], "return_all_scores": True}, route={"wants_attributions": True})
    assert [[len(each["attributions"]) for each in row if "attributions" in each] for row in found] == [[0], [1], [5]]


def test_ids_come_back_with_their_own_answers(ask):
    body = {"id": "all", "inputs": ["a", {"id": 2**70, "text": "b"}, {"id": None, "text": "c", "text_pair": "d"}]}
    assert [each["id"] for each in ask(body)] == ["all", 2**70, None]
    lines = '{"id": "007", "text": "a"}\n{"text": "b"}\n{"inputs": "c", "parameters": {"id": 1.5}}'
    answers = map(json.loads, ask.send(lines, JSON_LINES).body.splitlines())
    assert [each.get("id", "none") for each in answers] == ["007", "none", 1.5]


@pytest.mark.parametrize(("head", "key"), [("", "embedding"), ("TokenClassification", "entities")])
def test_an_answer_that_is_a_list_is_wrapped_with_its_id(tmp_path, head, key):
    ask = Local(models.save_classifier(tmp_path / "model", head=head))
    assert ask({"inputs": [{"id": 1, "text": TEXT}]}) == [{"id": 1, key: ask({"inputs": [TEXT]})[0]}]


def test_a_generated_text_has_its_id(tmp_path):
    ask = Local(models.save_generator(tmp_path / "model", "gpt2"))
    found = ask({"inputs": [{"id": 1, "text": "a"}, {"id": 2, "text": "b"}], "max_new_tokens": 1})
    assert [row[0]["id"] for row in found] == [1, 2]
    assert "no place for an id" in ask({"inputs": "a", "id": 1, "stream": True}, 400)["message"]


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        ({"threshold": 1.5}, {}, 400, "threshold must be"),
        ({"threshold": True}, {}, 400, "threshold must be"),
        ({"threshold": 0.5, "raw_scores": True}, {}, 400, "these scores are raw"),
        ({"id": [1]}, {}, 400, "id must be"),
        ({"id": "a" * 257}, {}, 400, "id must be"),
        ({"id": 1}, {"accept": CSV}, 406, "application/json"),
        ({"attributions": True}, {"accept": CSV}, 406, "application/json"),
        ({"attributions": True, "inputs": "a " * 8}, {}, 413, "max_windows"),
        ({"attributions": True, "inputs": ("a" * 300_000 + " ") * 5}, {}, 413, "once for each of its words"),
        ({"attributions": True, "inputs": [["a", "b"]]}, {}, 400, "single texts"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_done_is_refused(ask, body, headers, status, cause):
    assert cause in ask({"inputs": TEXT} | body, status, **headers)["message"]


def test_a_calibration_divides_the_logits_and_brings_its_threshold(folder):
    plain = Local(folder)
    ask = Local(calibrate(folder, threshold=1))
    np.testing.assert_allclose(scores(ask), softmax(np.log(scores(plain)) / 0.5), atol=1e-6)
    assert ask.startup_report.identity.version != plain.startup_report.identity.version
    assert ask({"inputs": TEXT})[0]["unsure"] is True
    assert ask({"inputs": TEXT, "threshold": 0})[0]["unsure"] is False
    assert Local(folder, threshold=0)({"inputs": TEXT})[0]["unsure"] is False
    assert Local(folder, calibration=False)({"inputs": TEXT}) == plain({"inputs": TEXT})


def test_a_calibration_leaves_raw_scores_alone(tiny, ask, tmp_path):
    body = {"inputs": TEXT, "raw_scores": True}
    assert Local(calibrate(shutil.copytree(tiny, tmp_path / "model")))(body) == ask(body)


def test_a_calibration_travels_in_an_archive_whose_head_is_rewritten(setfit, tmp_path):
    folder = calibrate(shutil.copytree(setfit, tmp_path / "model"))
    write_archive(inspect(folder), tmp_path / "a.mar", "a", None, {})
    with open_model(str(tmp_path / "a.mar")) as source:
        assert source.checkpoint.head.name == "model_head.safetensors"
        packed = Local(source.checkpoint.root, cache_dir=str(tmp_path / "cache"))
        np.testing.assert_allclose(scores(packed), scores(Local(folder)), atol=1e-6)
        assert packed.info.threshold == 0.9


@pytest.mark.parametrize("name", ["model.safetensors", "model_head.pkl"])
def test_a_stale_calibration_is_neither_served_nor_packed(setfit, tmp_path, name):
    folder = calibrate(shutil.copytree(setfit, tmp_path / "model"))
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content + b"." if name.endswith("pkl") else content[:-4] + bytes([1, 2, 3, 4]))
    with pytest.raises(FatalError, match="is stale"):
        Local(folder)
    with pytest.raises(FatalError, match="is stale"):
        write_archive(inspect(folder), tmp_path / "a.mar", "a", None, {})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 3}, "Upgrade safeserve"),
        ({"bias": 1}, 'unknown key "bias"'),
        ({"temperature": None}, 'lacks the key "temperature"'),
        ({"temperature": 0}, "temperature in"),
        ({"threshold": "0.5"}, "threshold in"),
    ],
)
def test_a_calibration_that_is_not_understood_is_refused(tiny, tmp_path, changes, cause):
    folder = calibrate(shutil.copytree(tiny, tmp_path / "model"))
    models.edit_json(folder / "calibration.json", **changes)
    with pytest.raises(FatalError, match=cause):
        inspect(folder).chosen({})


@pytest.mark.parametrize("content", ['{"temperature": 2}', "TRT-8601-EntropyCalibration2\n"])
def test_another_tools_file_of_that_name_changes_no_answer(tiny, ask, tmp_path, content):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "calibration.json").write_text(content)
    assert Local(folder)({"inputs": TEXT}) == ask({"inputs": TEXT})


def test_a_calibration_that_was_cut_short_is_refused(tiny, tmp_path):
    path = calibrate(shutil.copytree(tiny, tmp_path / "model")) / "calibration.json"
    whole = path.read_bytes().rstrip()
    for end in range(len(whole)):
        path.write_bytes(whole[:end])
        with pytest.raises(FatalError, match="cannot be read as JSON"):
            calibration.read(path.parent)
