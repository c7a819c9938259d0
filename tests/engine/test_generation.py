"""Generators of many families against generate(), through the engine's real start and scheduler."""

import functools
import json

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import models
from generators import PROMPTS, Generator, job
from local import Local
from properties import examples
from safeserve.core.errors import FatalError, RequestError
from safeserve.core.options import SamplingParams
from safeserve.engine.generator.sampling import Sampler
from safeserve.engine.generator.sequence import Detokenizer, Sequence
from safeserve.engine.stock.generator.generate_fallback import GenerateFallback
from safeserve.wire.message import RouteRules


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    @functools.cache
    def engine(family):
        folder = models.save_generator(tmp_path_factory.mktemp(family) / "m", family)
        return Generator(folder, max_total_tokens=64, max_batch_prefill_tokens=12, max_batch_total_tokens=400)

    return engine


@pytest.fixture
def gpt2(engines):
    return engines("gpt2")


@pytest.mark.parametrize("family", models.GENERATORS)
def test_prompts_that_join_and_leave_get_generates_text(engines, family):
    engine = engines(family)
    assert engine.info.layout == ("generate" if family in ("gemma2", "bloom", "bart") else "pooled")
    budgets = [3 + 5 * (place % 4) for place in range(len(PROMPTS))]
    done = engine.run([job(text, max_new_tokens=budget) for text, budget in zip(PROMPTS, budgets, strict=True)], 2)
    for place, (text, budget) in enumerate(zip(PROMPTS, budgets, strict=True)):
        engine.assert_like_generate(text, done[place].predictions[0], max_new_tokens=budget)
    assert len({done[place].predictions[0].text for place in done}) > 4


@pytest.mark.parametrize("family", ["llama", "t5", "bart"])
@pytest.mark.parametrize(
    "parameters",
    [
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1},
        {"num_beams": 3},
        {"num_beams": 2, "no_repeat_ngram_size": 2, "length_penalty": 2.0, "early_stopping": True},
    ],
    ids=str,
)
def test_parameters_mean_what_they_do_in_generate(engines, family, parameters):
    engine, parameters = engines(family), parameters | {"max_new_tokens": 12}
    for text in PROMPTS[:3]:
        engine.assert_like_generate(text, engine(text, **parameters), **parameters)


def test_the_checkpoints_generation_config_applies_unless_the_request_overrides_it(gpt2, tmp_path):
    first, second = (token.id for token in gpt2(PROMPTS[0], max_new_tokens=2).tokens)
    folder = models.save_generator(tmp_path / "m", "gpt2")
    models.edit_json(folder / "generation_config.json", eos_token_id=[second, 50256], max_new_tokens=7)
    engine = Generator(folder)
    assert (len((ended := engine(PROMPTS[0])).tokens), ended.finish, ended.warnings) == (2, "eos_token", [])
    engine.assert_like_generate(PROMPTS[0], engine(PROMPTS[0], min_new_tokens=5), min_new_tokens=5)
    engine.assert_like_generate(PROMPTS[0], engine(PROMPTS[0], bad_words_ids=[[first]]), bad_words_ids=[[first]])
    assert "stops at 7 new tokens" in engine(PROMPTS[0], eos_token_id=[1]).warnings[0]


@pytest.mark.parametrize("family", ["gpt2", "bloom", "t5"])
def test_a_seed_gives_the_same_text_alone_in_a_crowd_and_after_a_resume(engines, family):
    engine, sampled = engines(family), {"max_new_tokens": 12, "temperature": 50.0, "top_p": 0.9}
    alone = engine(PROMPTS[0], seed=7, **sampled)
    crowd = engine.run([job(PROMPTS[0], seed=seed, **sampled) for seed in (6, 7, 8)])
    assert [crowd[place].predictions[0].text == alone.text for place in range(3)] == [False, True, False]
    for cut in (1, 5, 12):
        assert engine(PROMPTS[0], seed=7, resume=alone.tokens[:cut], **sampled).text == alone.text


@pytest.mark.parametrize("shaping", [{"top_k": 3, "temperature": 0.5}, {"top_k": 6, "top_p": 0.7}])
def test_draws_follow_the_distribution_that_generate_draws_from(gpt2, shaping):
    ids = gpt2.reference.tokenizer(PROMPTS[1], return_tensors="pt")
    output = gpt2.reference.model.generate(
        **ids, do_sample=True, max_new_tokens=1, return_dict_in_generate=True, output_scores=True, **shaping
    )
    expected = output.scores[0][0].softmax(0)
    drawn = gpt2.run([job(PROMPTS[1], max_new_tokens=1, seed=1, count=600, **shaping)])[0].predictions
    counts = torch.tensor([each.tokens[0].id for each in drawn]).bincount(minlength=len(expected))
    assert counts.nonzero().tolist() == expected.nonzero().tolist()
    assert (counts / 600 - expected).abs().max() < 0.06


@pytest.mark.parametrize("do_sample", [{}, {"do_sample": True}])
def test_a_temperature_of_zero_is_greedy(gpt2, do_sample):
    gpt2.assert_like_generate("a", gpt2("a", temperature=0.0, max_new_tokens=8, **do_sample), max_new_tokens=8)


@pytest.mark.parametrize("keep", [True, False])
@given(start=st.integers(0, 30), size=st.integers(1, 12))
@examples(25)
def test_a_stop_string_ends_the_text_wherever_the_tokens_split(engines, keep, start, size):
    whole = engines("llama")(PROMPTS[0], max_new_tokens=16).text
    stop = whole[start : start + size]
    stopped = engines("llama")(PROMPTS[0], max_new_tokens=16, stop=("never there", stop), keep_stop=keep)
    assert (stopped.text, stopped.finish) == (whole[: whole.index(stop)] + stop * keep, "stop_sequence")


@functools.cache
def _tokenizer(name):
    return transformers.AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize("name", [models.DISTILGPT2, models.T5, models.MINILM])
@given(
    st.lists(st.sampled_from(["a", " cat", " ", "\n", "😀", "👩‍👩‍👧", "東京", "é", " .", "ing"]), max_size=12),
    st.integers(0, 6),
)
def test_pieces_hold_whole_characters_and_add_up_to_the_text(name, words, cut):
    tokenizer = _tokenizer(name)
    decode = functools.partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    prompt, new = (
        tokenizer("".join(part), add_special_tokens=False).input_ids for part in (["so", *words[:cut]], words[cut:])
    )
    pieces = Detokenizer(decode, prompt)
    texts = [pieces.add(token, place == len(new) - 1) for place, token in enumerate(new)]
    assert decode(prompt) + "".join(texts) == decode(prompt + new)
    assert "\ufffd" not in "".join(texts)


_JOBS = st.builds(
    lambda lengths, parameters: job(*(" a" * length for length in lengths), **parameters),
    st.lists(st.integers(0, 20) | st.integers(60, 66) | st.just(300), min_size=1, max_size=3),
    st.fixed_dictionaries(
        {},
        optional={
            "max_new_tokens": st.sampled_from([1, 2, 5, 63, 64, 65, 10**6]),
            "max_length": st.sampled_from([1, 20, 64, 65, 500]),
            "num_beams": st.sampled_from([1, 1, 2]),
            "temperature": st.sampled_from([0.0, 1e-5, 1000.0]),
            "top_k": st.sampled_from([0, 1, 10**9]),
            "eos_token_id": st.sampled_from([[0], [50256], [50257]]),
            "pad_token_id": st.sampled_from([0, 50257]),
            "truncate": st.booleans(),
            "max_tokens": st.sampled_from([1, 5, 1000]),
        },
    ),
)


@pytest.mark.parametrize("family", models.GENERATORS)
@given(st.lists(_JOBS, min_size=1, max_size=3))
@examples(12)
def test_no_lookup_is_ever_out_of_range(engines, family, jobs):
    engine, embedding, lookups = engines(family), torch.nn.functional.embedding, []

    def watched(ids, weight, *args, **kwargs):
        lookups.append(0 <= int(ids.min()) <= int(ids.max()) < len(weight))
        return embedding(ids, weight, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.functional, "embedding", watched)
        done = engine.run([*jobs, job("a", max_new_tokens=1)])
    assert set(lookups) == {True}
    for outcome in done.values():
        if isinstance(outcome, RequestError):
            assert outcome.kind.status < 500, outcome.message
        else:  # Rotary positions have no table to watch.
            read = [1 if engine.reference.seq2seq else each.prompt_tokens for each in outcome.predictions]
            assert all(start + len(each.tokens) <= 64 for start, each in zip(read, outcome.predictions, strict=True))


def test_a_chinese_gpt2_beside_the_english_tokenizer_fails_the_start(tmp_path):
    with pytest.raises(FatalError, match=r"50,257 tokens, and the model's embedding has 21,128 rows"):
        Generator(models.save_generator(tmp_path / "m", "gpt2", vocab_size=21128))


def test_a_chinese_gpt2_with_its_own_tokenizer_serves_though_its_config_names_id_50256(tmp_path):
    entries = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(chr(0x4E00 + place) for place in range(21123))]
    words = transformers.BertTokenizer(vocab={entry: place for place, entry in enumerate(entries)})
    engine = Generator(models.save_generator(tmp_path / "m", "gpt2", words, vocab_size=21128))
    assert any("eos_token_id is 50256" in warning for warning in engine.info.warnings)
    # One beam or row that ends before the others is what brings a pad id to the embedding.
    first = engine("你好", max_new_tokens=1).tokens[0].id
    done = engine.run([job("你好", "今天天气", max_new_tokens=9, eos_token_id=[first], num_beams=n) for n in (1, 3)])
    assert [len(each.tokens) for each in done[0].predictions] == [1, 9]
    assert all(each.text for each in done[1].predictions)
    with pytest.raises(FatalError, match=r"21,128 tokens, and the model's embedding has 50,257 rows"):
        Generator(models.save_generator(tmp_path / "reverse", "gpt2", words))


def test_added_tokens_without_rows_warn_at_the_start_and_are_refused_in_a_prompt(tmp_path):
    words = transformers.AutoTokenizer.from_pretrained(models.DISTILGPT2, pad_token="<pad>")
    engine = Generator(models.save_generator(tmp_path / "m", "gpt2", words))
    assert "1 added tokens have no embedding row" in engine.info.warnings[0]
    assert "holds token id 50,257" in engine("a <pad>").message
    assert len(engine("a", max_new_tokens=3, num_beams=2).tokens) == 3


def test_a_decoder_start_that_has_no_row_fails_the_start(tmp_path):
    with pytest.raises(FatalError, match="decoder_start_token_id holds 60000"):
        Generator(models.save_generator(tmp_path / "m", "t5", decoder_start_token_id=60000))


def test_max_length_never_leaves_a_single_token_in_silence(tmp_path):
    folder = models.save_generator(tmp_path / "m", "gpt2")
    models.edit_json(folder / "generation_config.json", max_length=10)
    (folder / "setup_config.json").write_text('{"mode": "text_generation", "max_length": "10"}')
    engine = Generator(folder)
    assert [len(engine(" a" * length).tokens) for length in (1, 10, 30)] == [10, 10, 10]
    assert "takes 30 tokens, and max_length, which counts them, is 10" in engine(" a" * 30, max_length=10).message


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_the_smallest_request_works_first_and_after_the_largest_in_the_smallest_cache(tmp_path, family):
    folder = models.save_generator(tmp_path / "m", family)
    engine = Generator(folder, max_batch_total_tokens=128 if family == "t5" else 64, max_batch_prefill_tokens=1)
    assert engine.info.layout == "pooled"
    shapes = [("a", 1), (" a" * 32, 32), ("a", 1), ("a", 63), (" a" * 63, 1), ("a", 2)]
    done = engine.run([job(text, max_new_tokens=budget) for text, budget in shapes])
    for place, (text, budget) in enumerate(shapes):
        engine.assert_like_generate(text, done[place].predictions[0], max_new_tokens=budget)


def test_a_budget_is_clamped_and_a_prompt_without_room_loses_its_start(gpt2):
    clamped = gpt2(" a" * 60, max_new_tokens=20)
    assert (len(clamped.tokens), clamped.truncated) == (4, False)
    assert "clamped from 20 to 4" in clamped.warnings[0]
    cut = gpt2(" the" * 20 + " a" * 43 + " card", max_new_tokens=20)
    assert (cut.prompt_tokens, cut.truncated) == (44, True)
    gpt2.assert_like_generate(" a" * 43 + " card", cut, max_new_tokens=20)
    assert "has 64 tokens, and the limit is 63" in gpt2(" a" * 64, truncate=False).message


def test_an_empty_prompt_starts_from_bos(gpt2):
    gpt2.assert_like_generate([50256], gpt2("", max_new_tokens=4), max_new_tokens=4)


@pytest.mark.parametrize(
    ("chosen", "cause"),
    [
        ({"max_total_tokens": 65}, "the model has 64 positions"),
        ({"max_input_tokens": 64}, "leave no room for a new token"),
        ({"max_total_tokens": 64, "max_batch_total_tokens": 10}, "one prompt may need 64"),
        ({"max_batch_total_tokens": 2**30 - 1}, "The free memory holds the cache of"),
    ],
)
def test_budgets_that_cannot_hold_fail_the_start(gpt2, chosen, cause):
    with pytest.raises(FatalError, match=cause):
        Generator(gpt2.folder, **chosen)


@pytest.mark.parametrize("long", [{}, {"num_beams": 2}])
def test_a_short_request_passes_a_long_one_even_if_that_has_many_prompts(gpt2, long):
    assert list(gpt2.run([job(*PROMPTS * 2, max_new_tokens=30, **long), job("a", max_new_tokens=5)], 3)) == [1, 0]


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_a_short_request_never_waits_for_large_ones(engines, family):
    engine = Generator(engines(family).folder, max_total_tokens=64, max_batch_total_tokens=4000)
    done = engine.run([*(job(*["a"] * 40, max_new_tokens=4) for _ in range(2)), job("a", max_new_tokens=2)])
    assert next(iter(done)) == 2
    cramped = Generator(engines(family).folder, max_total_tokens=64, max_batch_total_tokens=128)
    done = cramped.run([*(job("a", max_new_tokens=63) for _ in range(3)), job("a", max_new_tokens=5)])
    assert list(done) == [3, 0, 1, 2]


def test_a_forced_eos_at_the_end_of_the_budget_is_a_length(engines):
    assert engines("bart")("a", max_new_tokens=4).finish == "length"


def test_a_special_token_can_be_a_stop_string(gpt2):
    prompt = gpt2.scheduler._task.prepare("a", SamplingParams({"eos_token_id": [0]}, stop=("<|endoftext|>",)))
    (text := Sequence(gpt2.scheduler._task, prompt, 0)).append(50256, None)
    assert text.finish == "stop_sequence"


@pytest.mark.parametrize("family", ["llama", "t5", "bloom"])
def test_a_long_prompt_sends_a_heartbeat_from_every_layer(tmp_path, family):
    folder = models.save_generator(tmp_path / "m", family, num_hidden_layers=6)
    engine = Generator(folder, max_batch_prefill_tokens=63)
    engine(" a" * 60, max_new_tokens=1)
    assert len(engine.beats) >= 6


def test_a_sampler_that_raises_fails_only_its_own_request(gpt2, monkeypatch):
    choose = Sampler.choose

    def faulty(sampler, *given):
        if sampler._rules:
            raise ValueError("the caller's text")
        return choose(sampler, *given)

    monkeypatch.setattr(Sampler, "choose", faulty)
    jobs = [job(PROMPTS[0], max_new_tokens=9), job(*PROMPTS[:3], repetition_penalty=2.0)]
    done = gpt2.run(jobs)
    assert (done[1].kind.status, done[1].message) == (500, "made the sampler fail (ValueError).")
    gpt2.assert_like_generate(PROMPTS[0], done[0].predictions[0], max_new_tokens=9)


def test_nan_fails_only_its_own_request_and_leaves_nothing_in_the_cache(tmp_path, monkeypatch):
    folder = models.save_generator(tmp_path / "m", "llama", tie_word_embeddings=False)
    engine = Generator(folder)
    engine.scheduler._task.model.get_input_embeddings().weight[_tokenizer(models.DISTILGPT2)(" volcano").input_ids] = (
        torch.nan
    )
    unbatched, step = set(), GenerateFallback.step
    monkeypatch.setattr(
        GenerateFallback, "step", lambda lane: unbatched.add(tuple(lane._sequence.prompt.ids)) or step(lane)
    )
    done = engine.run([job(text, max_new_tokens=9) for text in (PROMPTS[0], "a volcano", *PROMPTS[1:4])], 2)
    assert len(unbatched) == 1
    assert done.pop(1).kind.status == 500
    for place, text in zip(sorted(done), PROMPTS[:4], strict=True):
        engine.assert_like_generate(text, done[place].predictions[0], max_new_tokens=9)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_out_of_memory_splits_the_step_and_blames_nobody(engines, family, monkeypatch):
    engine, stepper = engines(family), engines(family).scheduler._runner.stepper
    forward, refused = stepper.forward, []

    def cramped(grid, *rest):
        if grid.shape[1] > 2:
            refused.append(forward(grid, *rest))
            raise RuntimeError("CUDA out of memory")
        return forward(grid, *rest)

    monkeypatch.setattr(stepper, "forward", cramped)
    done = engine.run([job(*PROMPTS[:5], max_new_tokens=6)])
    assert refused
    for text, completion in zip(PROMPTS[:5], done[0].predictions, strict=True):
        engine.assert_like_generate(text, completion, max_new_tokens=6)


@pytest.mark.parametrize(("limit", "places"), [("1GiB", {"cpu"}), ("14MB", {"cpu", "disk"})])
def test_model_parallel_places_layers_through_accelerate(tmp_path, limit, places):
    folder = models.save_generator(tmp_path / "m", "llama", num_hidden_layers=8, intermediate_size=4096)
    engine = Generator(folder, model_parallel=True, max_memory=(f"cpu={limit}",))
    parameters = engine.scheduler._task.model.parameters()
    assert {"disk" if each.is_meta else "cpu" for each in parameters} == places
    assert "model_parallel" in engine.info.obstacle.cause
    engine.assert_like_generate(PROMPTS[0], engine(PROMPTS[0], max_new_tokens=6), max_new_tokens=6)


@pytest.fixture(scope="module")
def sampler_by_default(tmp_path_factory):
    folder = models.save_generator(tmp_path_factory.mktemp("sampling") / "m", "llama")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    saved = json.loads((folder / "generation_config.json").read_text())
    (folder / "generation_config.json").write_text(json.dumps(saved | {"do_sample": True, "repetition_penalty": 3.0}))
    return Local(folder)


def test_tgis_routes_take_no_way_of_decoding_from_the_checkpoint(sampler_by_default):
    body = {"inputs": "my card", "parameters": {"max_new_tokens": 12, "details": True}}
    [ours], [tgis] = (
        sampler_by_default(body, route={"rules": RouteRules(tgi_sampling=each)}) for each in (False, True)
    )
    [plain] = sampler_by_default(body | {"do_sample": False, "repetition_penalty": 1})
    assert (ours["details"]["seed"] is None, tgis) == (False, plain)


def test_openais_bodies_draw_from_the_whole_vocabulary(sampler_by_default):
    hot = {"temperature": 100, "max_tokens": 1, "n": 16, "seed": 1}
    drawn = sampler_by_default({"prompt": "a", "logprobs": 0, **hot})["choices"]
    [cut] = sampler_by_default({"inputs": ["a"], "details": True, **hot})
    tokenizer = transformers.AutoTokenizer.from_pretrained(sampler_by_default.folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(sampler_by_default.folder)
    fiftieth = (
        model(tokenizer("a", return_tensors="pt").input_ids).logits[0, -1].log_softmax(0).topk(50).values[-1].item()
    )
    assert min(each["details"]["tokens"][0]["logprob"] for each in cut) > fiftieth - 1e-4
    assert min(value for each in drawn for value in each["logprobs"]["token_logprobs"]) < fiftieth - 1e-4


def test_logprobs_are_the_models_own_in_each_apis_shape(sampler_by_default):
    ask, greedy = sampler_by_default, {"temperature": 0, "max_tokens": 4, "repetition_penalty": 1}
    [tgi] = ask({"inputs": "my card", "details": True, "top_n_tokens": 3, **greedy})
    tokenizer = transformers.AutoTokenizer.from_pretrained(ask.folder)
    ids = tokenizer("my card").input_ids + [token["id"] for token in tgi["details"]["tokens"]]
    model = transformers.AutoModelForCausalLM.from_pretrained(ask.folder)
    best = model(torch.tensor([ids])).logits[0, -5:-1].log_softmax(1).topk(3)
    assert [[each["id"] for each in place] for place in tgi["details"]["top_tokens"]] == best.indices.tolist()
    expected = pytest.approx(best.values[:, 0].tolist(), abs=1e-4)
    [choice] = ask({"prompt": "my card", "logprobs": 3, **greedy})["choices"]
    assert (choice["logprobs"]["token_logprobs"], choice["logprobs"]["text_offset"][0]) == (expected, len("my card"))
    chat = {"messages": [{"role": "user", "content": "my card"}], "logprobs": True, "top_logprobs": 3, **greedy}
    content = ask(chat)["choices"][0]["logprobs"]["content"]
    assert ([each["logprob"] for each in content], len(content[0]["top_logprobs"])) == (expected, 3)
    events = [json.loads(line[5:]) for line in ask.send(chat | {"stream": True}).body.splitlines() if b"{" in line]
    assert [each for event in events for each in (event["choices"][0]["logprobs"] or {}).get("content", [])] == content
    assert "beam search" in ask(chat | {"num_beams": 2, "do_sample": False}, 400)["message"]
