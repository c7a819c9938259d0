"""A model's own parameters and prompts, and a calibration that was fitted under them."""

import dataclasses
import json
import shutil

import pytest
from sentence_transformers.sentence_transformer.modules import Pooling

import models
from local import Local
from safeserve.archives.source import open_model
from safeserve.archives.writer import write_archive
from safeserve.checkpoint import calibration, identity
from safeserve.checkpoint.folder import inspect
from safeserve.core.errors import FatalError
from safeserve.core.scoring import SINGLE_LABEL, with_temperature
from safeserve.tools.predict.columns import Columns
from safeserve.wire.message import CSV
from saved_models import close
from sentence_models import save, transformer

TEXT = "my card is lost\n\nwhy the late fee?"
PROMPTS = {"query": "query: ", "passage": "passage: "}
BY_PARAGRAPH = {"split": "paragraph", "merge": "max"}


def test_they_apply_to_every_body_and_a_request_overrides_them(tiny):
    plain, own = Local(tiny), {"split": "paragraph", "merge": "mean", "top_k": 2}
    ask = Local(tiny, parameters=own)
    expected = plain({"inputs": TEXT, **own})
    assert ask({"inputs": TEXT}) == ask(TEXT, content_type="text/plain") == expected
    assert ask(f'text\n"{TEXT}"', content_type=CSV) == [expected]
    assert ask({"inputs": TEXT, "merge": "max"}) == plain({"inputs": TEXT, **own, "merge": "max"})
    assert len(ask({"inputs": TEXT, "top_k": None})) == len(ask({"inputs": TEXT, "return_all_scores": True})[0]) == 3
    for off in (None, False, "none"):
        assert ask({"inputs": TEXT, "split": off}) == plain({"inputs": TEXT, "top_k": 2})


def test_a_request_of_another_kind_gets_those_that_it_takes(tmp_path):
    folder = models.save_classifier(tmp_path / "m", id2label={0: "entailment", 1: "other"})
    ask = Local(folder, parameters={"candidate_labels": ["fee", "card"], "split": "paragraph"})
    assert sorted(ask({"inputs": TEXT})["labels"]) == ["card", "fee"]
    assert "start" in ask({"query": "a", "texts": [TEXT]})[0]
    assert ask({"inputs": "a"}, route={"wants_tokens": True})[0][1]["text"] == "a"


def test_prompts_are_chosen_by_default_by_name_or_by_input_type(tmp_path):
    reference = save(folder := tmp_path / "m", [transformer(folder), Pooling(32)], prompts={"clustering": "group: "})
    ask = Local(folder, prompts=PROMPTS, parameters={"prompt_name": "passage"})
    for given, prompt in [
        ({}, "passage: "),
        ({"prompt_name": None, "input_type": None}, "passage: "),
        ({"prompt_name": "query"}, "query: "),
        ({"input_type": "search_query"}, "query: "),
        ({"input_type": "search_document"}, "passage: "),
        ({"input_type": "clustering"}, "group: "),
        ({"input_type": "classification"}, ""),
        ({"input_type": "query", "truncate": "END"}, "query: "),
        ({"prompt": ""}, ""),
    ]:
        close(ask({"inputs": TEXT, **given}), reference.encode([TEXT], prompt=prompt))
    assert "input_type must be one of" in ask({"inputs": TEXT, "input_type": "qeury"}, 400)["message"]
    assert ask({"input": "a " * 99, "truncate": "NONE"}, 400)["type"] == "text_too_long"


def test_a_classifier_takes_a_prompt_too(tiny):
    ask = Local(tiny, prompts=PROMPTS, parameters={"input_type": "query"})
    assert ask({"inputs": TEXT}) == Local(tiny)({"inputs": f"query: {TEXT}"})


def test_a_generators_apply_under_each_dialects_names(tmp_path):
    folder = models.save_generator(tmp_path / "m", "gpt2")
    ask = Local(folder, parameters={"max_new_tokens": 3, "do_sample": False, "return_full_text": False})
    assert not ask({"inputs": "Once upon"})[0]["generated_text"].startswith("Once upon")
    for given, tokens in (({}, 3), ({"max_tokens": None}, 3), ({"max_tokens": 5}, 5)):
        assert ask({"prompt": "Once", **given})["usage"]["completion_tokens"] == tokens
    for settings in ({"parameters": {"prompt_cache_key": "all"}}, {"prompts": PROMPTS}):
        with pytest.raises(FatalError, match=r"cannot be a default|prompts is for"):
            Local(folder, **settings)


@pytest.mark.parametrize("own", [{"splt": "window"}, {"top_k": 0}, {"prompt_name": "query"}, {"merge": "max"}], ids=str)
def test_one_that_the_model_does_not_take_stops_the_start_and_the_packing(tiny, tmp_path, own):
    with pytest.raises(FatalError, match="In the setting parameters"):
        Local(tiny, parameters=own)
    with pytest.raises(FatalError, match="In the setting parameters"):
        write_archive(inspect(tiny), tmp_path / "m.mar", "m", None, {"parameters": own})


@pytest.mark.parametrize("own", [{"candidate_labels": ["a"]}, {"top_n": 1}], ids=str)
def test_one_that_only_the_loaded_model_can_refuse_stops_the_start(tiny, own):
    with pytest.raises(FatalError, match="In the setting parameters"):
        Local(tiny, parameters=own)


def test_a_reranker_takes_parameters_for_ranking_which_the_commands_for_files_refuse(tmp_path):
    ask = Local(models.save_classifier(tmp_path / "m", id2label={0: "LABEL_0"}), parameters={"top_n": 1})
    assert len(ask({"query": "a", "texts": ["b", "c"]})) == 1
    with pytest.raises(FatalError, match="top_n"):
        Columns(ask.info, ask.settings, {})
    assert Columns(ask.info, dataclasses.replace(ask.settings, parameters={"top_n": None}), {}).columns


def calibrated(tiny, home, parameters):
    folder = shutil.copytree(tiny, home / "model")
    weights = calibration.weights_digest(identity.take(inspect(folder)).sums)
    (folder / "calibration.json").write_text(
        calibration.Calibration(0.5, 0.9, 0.95, 100, weights, parameters).as_text()
    )
    return folder


def scores(ask, **given):
    return [each["score"] for each in ask({"inputs": TEXT, "return_all_scores": True, **given})[0]]


def test_a_calibration_follows_the_merge_and_travels_with_its_parameters(tiny, tmp_path):
    folder, plain = calibrated(tiny, tmp_path, BY_PARAGRAPH), Local(tiny)
    for pack in (lambda: Local(folder), lambda: write_archive(inspect(folder), tmp_path / "m.mar", "m", None, {})):
        with pytest.raises(FatalError, match="fitted with `-p split=paragraph -p merge=max`"):
            pack()
    write_archive(inspect(folder), tmp_path / "m.mar", "m", None, {"parameters": {"split": "paragraph"}})
    with open_model(str(tmp_path / "m.mar")) as source:
        ask = Local(source.checkpoint.root)
        close(scores(ask), with_temperature([scores(plain, **BY_PARAGRAPH)], 0.5, SINGLE_LABEL)[0])
        assert ask({"inputs": TEXT})[0].keys() == {"label", "score", "start", "end", "unsure"}
        for other in ({"split": "sentence"}, {"split": None}, {"max_length": 9}, {"prompt": "a"}):
            assert scores(ask, **other) == scores(plain, **{"split": "paragraph", **other})
            reply = ask.send({"inputs": TEXT, **other})
            [answer] = json.loads(reply.body)
            assert (answer["calibrated"], "unsure" in answer) == (False, False)
            assert "calibration is not applied" in reply.warning


def test_a_calibration_of_the_first_version_was_fitted_without_parameters(tiny, tmp_path):
    folder = calibrated(tiny, tmp_path, {})
    models.edit_json(folder / "calibration.json", version=1, parameters=None)
    ask = Local(folder)
    assert "unsure" in ask({"inputs": TEXT, "max_length": 5})[0]
    assert ask({"inputs": TEXT, "split": "paragraph"})[0]["calibrated"] is False
    with pytest.raises(FatalError, match="fitted with no parameters"):
        Local(folder, parameters={"split": "paragraph"})
