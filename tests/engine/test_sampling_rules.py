"""Our penalties, bans and cuts, against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from safeserve.engine.generator import logits, rules

SOURCE, ENDS, START, BUDGET = [1, 2, 3, 1, 2, 4], [5, 0], 1, 6
_SOURCE = torch.tensor([SOURCE])
RULES = [
    ({"repetition_penalty": 1.7}, lambda: transformers.RepetitionPenaltyLogitsProcessor(1.7)),
    ({"encoder_repetition_penalty": 1.7}, lambda: transformers.EncoderRepetitionPenaltyLogitsProcessor(1.7, _SOURCE)),
    ({"no_repeat_ngram_size": 1}, lambda: transformers.NoRepeatNGramLogitsProcessor(1)),
    ({"no_repeat_ngram_size": 3}, lambda: transformers.NoRepeatNGramLogitsProcessor(3)),
    ({"encoder_no_repeat_ngram_size": 3}, lambda: transformers.EncoderNoRepeatNGramLogitsProcessor(3, _SOURCE)),
    ({"bad_words_ids": [[4], [5], [1, 2]]}, lambda: transformers.NoBadWordsLogitsProcessor([[4], [5], [1, 2]], ENDS)),
    (
        {"sequence_bias": [[[3], -2.0], [[1, 3], 5.0]]},
        lambda: transformers.SequenceBiasLogitsProcessor([[[3], -2.0], [[1, 3], 5.0]]),
    ),
    ({"min_new_tokens": 3}, lambda: transformers.MinNewTokensLengthLogitsProcessor(START, 3, ENDS)),
    ({"min_length": 3}, lambda: transformers.MinLengthLogitsProcessor(3, ENDS)),
    ({"forced_bos_token_id": 2}, lambda: transformers.ForcedBOSTokenLogitsProcessor(2)),
    ({"forced_eos_token_id": 5}, lambda: transformers.ForcedEOSTokenLogitsProcessor(START + BUDGET, 5)),
    (
        {"exponential_decay_length_penalty": [2, 1.5]},
        lambda: transformers.ExponentialDecayLengthPenalty((2, 1.5), ENDS, START),
    ),
    ({"suppress_tokens": [2, 3]}, lambda: transformers.SuppressTokensLogitsProcessor([2, 3])),
    ({"begin_suppress_tokens": [2]}, lambda: transformers.SuppressTokensAtBeginLogitsProcessor([2], START)),
]
CUTS = {
    "top_h": transformers.TopHLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
    "epsilon_cutoff": transformers.EpsilonLogitsWarper,
    "eta_cutoff": transformers.EtaLogitsWarper,
}


@pytest.mark.parametrize(("config", "processor"), RULES, ids=[next(iter(config)) for config, _ in RULES])
@given(ids=st.lists(st.integers(1, 3), min_size=1, max_size=7))
def test_a_rule_changes_the_scores_as_transformers_does(config, processor, ids):
    scores = np.random.default_rng(ids).normal(size=6).astype(np.float32)
    expected = processor()(torch.tensor([ids]), torch.tensor(scores[None]))[0]
    [rule] = rules.for_config(config | {"eos_token_id": ENDS}, SOURCE, START, BUDGET)
    rule(ids, scores)
    np.testing.assert_allclose(scores, expected, atol=1e-5)


@pytest.mark.parametrize("name", CUTS)
@pytest.mark.parametrize("value", [1e-9, 0.003, 0.3, 0.9, 0.999])
def test_a_cut_keeps_the_tokens_that_transformers_keeps(name, value):
    for seed in range(10):
        scores = 3 * torch.randn(1, 500, generator=torch.Generator().manual_seed(seed))
        scores[0, :9] = -torch.inf
        expected = CUTS[name](value)(None, scores.double()).softmax(1)[0]  # In float32 its sums may move the cut.
        np.testing.assert_allclose(rules.cut({name: value}, scores[0].numpy()), expected, atol=1e-5)


@given(st.lists(st.sampled_from([-np.inf, -1.0, 0.0, 2.5]), min_size=1, max_size=9), st.integers(1, 12))
def test_the_best_come_in_order_and_the_lowest_id_first_among_equals(scores, count):
    expected = sorted(range(len(scores)), key=lambda place: -scores[place])[:count]
    assert logits.best(np.array(scores, np.float32), count).tolist() == expected
