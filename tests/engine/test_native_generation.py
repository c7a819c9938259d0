"""The native generator on torch's operations, reused prefixes, and the choice among a few candidates."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers

import generators
import models
from generators import PROMPTS, Generator, job
from local import Local
from safeserve.checkpoint.folder import inspect
from safeserve.core import machine
from safeserve.core.modes import Backend
from safeserve.core.options import Grammar
from safeserve.engine.generator.logits import Logits
from safeserve.engine.generator.trial import Trial
from safeserve.families import rotary, why_not_native

LONG = " ".join(PROMPTS[:7])


def on_torch(home, family):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "cpu_flags", list)  # a CPU that has no kernels
        return generators.native(generators.save_native(home / "m", family), Backend.TORCH, cache_dir=home / "cache")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return on_torch(tmp_path_factory.mktemp("llama"), "llama")


@pytest.mark.parametrize("family", generators.NATIVE)
def test_greedy_text_is_generates(tmp_path, family):
    generators.assert_greedy_alone_together_and_reused(on_torch(tmp_path, family))


def test_the_stock_layers_reuse_prefixes_too(tmp_path):
    folder = models.save_generator(tmp_path / "m", "gpt_neox", max_position_embeddings=128)
    generators.assert_greedy_alone_together_and_reused(Generator(folder, max_batch_prefill_tokens=24))


@pytest.mark.parametrize(
    ("chosen", "reused"),
    [
        ({}, [False, False, False, True, False, False, False]),
        ({"prefix_cache": True}, [False, *[True] * 6]),
        ({"prefix_cache": False}, [False] * 7),
    ],
    ids=["auto", "true", "false"],
)
def test_only_callers_with_one_key_learn_of_each_others_prompts(llama, chosen, reused):
    served, replies = Local(llama.folder, **chosen), []
    for key in (None, None, "ours", "ours", "theirs", "", ""):
        body = {"prompt": LONG, "max_tokens": 4, "temperature": 0}
        replies.append(served(body if key is None else body | {"prompt_cache_key": key}))
    assert [each["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for each in replies] == reused
    assert len({each["choices"][0]["text"] for each in replies}) == 1


def test_a_schema_is_found_compiled_only_under_the_same_key(llama, monkeypatch):
    trials, begin = [], Trial.__init__
    monkeypatch.setattr(Trial, "__init__", lambda *arguments: trials.append(begin(*arguments)))
    counts = []
    for key in (None, None, "ours", "ours", "theirs"):
        assert llama("a", max_new_tokens=2, grammar=Grammar("regex", "[0-9]"), cache_key=key).text.isdecimal()
        counts.append(len(trials))
    assert counts == [1, 2, 3, 3, 4]


def test_a_stray_switch_does_not_open_mistrals_window(tmp_path):
    folder = generators.save_native(tmp_path / "m", "mistral", sliding_window=40)
    models.edit_json(folder / "config.json", use_sliding_window=False)
    engine = Generator(folder)
    assert engine.scheduler._task.traits.window == 40
    engine.assert_like_generate(LONG, engine(LONG, max_new_tokens=8), max_new_tokens=8)


def test_copies_of_one_prompt_prefill_it_once(llama):
    done = llama.run([job(f"why {LONG}", max_new_tokens=2, count=4, temperature=1.0)])[0].predictions
    assert [each.cached_tokens > 0 for each in done].count(True) >= 3


@pytest.mark.parametrize(
    "parameters",
    [
        {"num_beams": 2},
        {"num_beams": 4, "no_repeat_ngram_size": 2, "repetition_penalty": 1.5},
        {"num_beams": 3, "length_penalty": 0.3, "early_stopping": "never"},
        {"num_beams": 3, "length_penalty": 0.0},
        {"num_beams": 4, "early_stopping": True, "min_new_tokens": 3},
    ],
)
def test_beam_search_finds_the_texts_of_generate_and_gives_its_blocks_back(llama, parameters):
    ended_early = 0
    for text in (PROMPTS[0], PROMPTS[3], LONG):
        usual = [token.id for token in llama(text, max_new_tokens=6, num_beams=3).tokens]
        asked = parameters | {"max_new_tokens": 20, "eos_token_id": usual[2:6:3]}  # so that some beams end
        ids = llama.reference.tokenizer(text, return_tensors="pt").input_ids
        expected = llama.reference.model.generate(ids, num_return_sequences=2, pad_token_id=-1, **asked)
        found = llama.run([job(text, count=2, **asked)])[0].predictions
        for completion, row in zip(found, expected[:, ids.shape[1] :].tolist(), strict=True):
            assert [token.id for token in completion.tokens] == [token for token in row if token != -1]
            ended_early += len(completion.tokens) < 20
    assert ended_early
    assert not +llama.scheduler._runner.kv_cache._users


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "dynamic", "factor": 3.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0},
        {
            "rope_type": "yarn",
            "factor": 4.0,
            "mscale": 1.0,
            "mscale_all_dim": 0.5,
            "beta_fast": 16.0,
            "truncate": False,
        },
    ],
)
def test_the_rotations_are_those_of_transformers(rope):
    trained = {"original_max_position_embeddings": 256} if rope["rope_type"] in ("llama3", "yarn") else {}
    config = transformers.LlamaConfig(
        max_position_embeddings=1024, rope_parameters=rope | trained | {"rope_theta": 5e4}
    )
    stock = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)
    cosines, sines = stock(torch.zeros(1), torch.arange(1024)[None])
    expected = torch.cat([cosines[0, :, :64], sines[0, :, :64]], dim=1)
    np.testing.assert_allclose(rotary.table(config.to_dict(), config.rope_parameters, 128, 1024), expected, atol=2e-4)


def test_a_seed_resumes_in_another_mode(llama):
    sampled = {"max_new_tokens": 12, "temperature": 50.0, "seed": 7}
    whole = llama(PROMPTS[0], **sampled)
    assert Generator(llama.folder)(PROMPTS[0], resume=whole.tokens[:5], **sampled).text == whole.text


@pytest.mark.parametrize(
    ("parameters", "copied"),
    [
        ({}, False),
        ({"temperature": 2.0, "min_new_tokens": 4}, False),
        ({"top_k": 0}, True),
        ({"repetition_penalty": 2.0}, False),
        ({"no_repeat_ngram_size": 2}, False),
        ({"frequency_penalty": 0.5}, True),
    ],
)
def test_a_whole_row_of_logits_is_copied_back_only_where_a_rule_needs_it(llama, monkeypatch, parameters, copied):
    rows, whole = [], Logits.whole
    monkeypatch.setattr(Logits, "whole", lambda logits: rows.append(None) or whole(logits))
    [first, *_] = llama(PROMPTS[0], max_new_tokens=4, **parameters).tokens
    assert bool(rows) == copied
    logits = llama.reference.model(**llama.reference.tokenizer(PROMPTS[0], return_tensors="pt")).logits[0, -1]
    assert first.logprob == pytest.approx(logits.log_softmax(0)[first.id].item(), abs=1e-4)


def test_a_sequence_attends_to_no_neighbours_keys(llama, monkeypatch):
    keys, attend = [], torch.nn.functional.scaled_dot_product_attention
    watched = lambda query, key, *rest: keys.append(key.shape[2]) or attend(query, key, *rest)  # noqa: E731
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    done = llama.run([job(*PROMPTS, max_new_tokens=6)])[0].predictions
    assert max(keys) == max(each.prompt_tokens + len(each.tokens) - 1 for each in done)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type"),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "phi"}, "phi"),
    ],
)
def test_what_is_not_implemented_goes_down_the_ladder(llama, changes, cause):
    checkpoint = inspect(llama.folder)
    assert cause in why_not_native(dataclasses.replace(checkpoint, config=checkpoint.config | changes))
