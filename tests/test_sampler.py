import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import chi2_contingency, chisquare

from specdec_cli.decoding import noise
from specdec_cli.decoding.constraint import Guide
from specdec_cli.decoding.sampler import Sampler
from specdec_cli.decoding.tree import History
from specdec_cli.errors import SpecdecError
from tests.scripted import Allowed

UNFILTERED = Sampler(temp=1, top_k=0, top_p=1, min_p=0)
START = History([], 0)


def naive(sampler, logits, text):
    """llama.cpp's chain, one step after another."""
    scores = {token: logit for token, logit in enumerate(logits.tolist()) if token not in sampler.suppressed}
    recent = text[max(0, len(text) - sampler.repeat_last_n) :]
    for token in set(recent) & set(scores):
        scores[token] *= sampler.repeat_penalty ** (-1 if scores[token] > 0 else 1)
        scores[token] -= recent.count(token) * sampler.frequency_penalty + sampler.presence_penalty
    ranked = sorted(scores, key=scores.get, reverse=True)[: sampler.top_k or None]
    total, mass, kept = sum(math.exp(scores[token]) for token in ranked), 0, []
    for token in ranked:
        kept.append(token)
        mass += math.exp(scores[token]) / total
        if sampler.top_p < 1 and mass >= sampler.top_p:
            break
    kept = [token for token in kept if math.exp(scores[token] - scores[kept[0]]) >= sampler.min_p]
    if sampler.temp == 0:
        return {kept[0]: 1}
    weights = {token: math.exp((scores[token] - scores[kept[0]]) / sampler.temp) for token in kept}
    total = sum(weights.values())
    return {token: weight / total for token, weight in weights.items()}


def random_cases(count):
    rng = np.random.default_rng(0)

    def one_of(*values):
        return values[rng.integers(len(values))]

    for seed in range(count):
        logits = rng.standard_normal(one_of(1, 5, 100), np.float32) * one_of(0.1, 2, 8)
        sampler = Sampler(
            temp=one_of(0, 0.2, 1, 5),
            top_k=one_of(0, 1, 3, 40, 1000),
            top_p=one_of(0, 0.5, 0.95, 1),
            min_p=one_of(0, 0.05, 0.5, 1),
            repeat_penalty=one_of(1, 0.8, 1.5),
            repeat_last_n=one_of(0, 4, 64),
            presence_penalty=one_of(0, 0.7),
            frequency_penalty=one_of(0, -0.2, 0.4),
            suppressed=one_of((), (1, 70)),
            seed=seed,
        )
        text = rng.integers(8, size=12).tolist()
        yield sampler, logits, text, History([*text[:9], 99], 9, tuple(text[9:]))


def as_dict(distribution):
    return dict(zip(distribution.tokens.tolist(), distribution.probs.tolist(), strict=True))


def test_penalties_and_filters_equal_a_naive_chain():
    for sampler, logits, text, history in random_cases(600):
        logits.flags.writeable = False
        expected = naive(sampler, logits, text)
        assert as_dict(sampler.distribution(logits, history)) == pytest.approx(expected, abs=1e-4), sampler
        assert sampler.pick(logits, history) in expected


def test_a_forecast_leads_with_the_pick():
    for sampler, logits, _, history in random_cases(400):
        tokens, probs = sampler.forecast(logits, history, shared_noise=True)
        assert tokens[0] == sampler.pick(logits, history), sampler
        assert list(probs) == sorted(probs, reverse=True)
        assert 0 < probs.sum() <= 1.0001


@pytest.mark.parametrize("varies", ["position", "seed"])
def test_picks_fit_the_distribution(varies):
    sampler, logits = Sampler(temp=0.8, top_k=6, top_p=0.97), np.array([1, 2, -4, 0.5, 0, 1.5, -1, -2], np.float32)
    if varies == "position":
        picks = [sampler.pick(logits, History([], position)) for position in range(8000)]
    else:
        picks = [replace(sampler, seed=seed).pick(logits, START) for seed in range(2000)]
    expected = naive(sampler, logits, [])
    assert set(picks) == set(expected)
    assert chisquare([picks.count(token) for token in expected], np.array([*expected.values()]) * len(picks))[1] > 0.001


def test_a_tokens_noise_does_not_depend_on_its_company():
    everything = noise.gumbel(2**64 - 1, "text", 7, np.arange(150_000))
    assert np.isfinite(everything).all()
    assert (noise.gumbel(2**64 - 1, "text", 7, np.array([149_999, 3])) == everything[[149_999, 3]]).all()


@pytest.mark.parametrize(
    "other", [(2, "draft", 5), (1, "draft", 6), (1, "test", 5), (1, "residual", 5), (1, "text", 5)]
)
def test_seeds_streams_and_positions_are_independent(other):
    first, second = (noise.uniform(*key, np.arange(20_000)) for key in ((1, "draft", 5), other))
    assert chi2_contingency(np.histogram2d(first, second, bins=8)[0])[1] > 0.001


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_numbers_are_reported(bad):
    with pytest.raises(SpecdecError, match="damaged"):
        Sampler().pick(np.array([1, bad, 0], np.float32), START)


@pytest.mark.parametrize("sampler", [Sampler(), Sampler(temp=0.8), UNFILTERED])
@pytest.mark.parametrize("best_allowed_rank", [0, 10, 500, 2500])
def test_a_grammar_acts_as_a_mask_before_the_filters(sampler, best_allowed_rank):
    logits = np.random.default_rng(0).standard_normal(3000, np.float32) * 5
    allowed = np.argsort(-logits)[best_allowed_rank::7]
    masked = np.where(np.isin(np.arange(3000), allowed), logits, -np.inf)
    guided = replace(sampler, guide=Guide(Allowed(lambda place: allowed), 0))
    got, expected = guided.distribution(logits, START), sampler.distribution(masked, START)
    assert set(got.tokens) <= set(allowed)
    assert [got.probability(token) for token in expected.tokens] == pytest.approx(expected.probs, abs=1e-3)
    assert guided.pick(logits, START) == sampler.pick(masked, START)


def test_a_grammar_that_allows_none_of_the_targets_tokens_is_reported():
    with pytest.raises(SpecdecError, match="allows no token"):
        Sampler(guide=Guide(Allowed(lambda place: [9]), 0)).pick(np.zeros(4, np.float32), START)


def test_a_guide_follows_the_text_and_each_path_below_it():
    guide, text = Guide(Allowed(lambda place: [place]), 1), [9, 0, 1]
    assert guide.at(History(text, 1, (0, 1))).place == 2
    assert guide.at(History(text, 1, (5, 1))) is None
    assert guide.at(History(text, 3, (2,))).place == 3
    assert guide.at(History(text, 2)) is None


@pytest.mark.parametrize("size", [1025, 150_000])
def test_top_k_on_a_long_vocabulary(size):
    logits = np.random.default_rng(0).standard_normal(size, np.float32)
    logits[-1] = 9
    kept = Sampler(temp=1, top_k=40, top_p=1, min_p=0).distribution(logits, History([], 0)).tokens
    assert set(kept) == set(np.argsort(logits)[-40:])
