"""Reusing the beginning of a prompt from memory changes nothing but the number of tokens read."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from specdec_cli.engine import Result
from specdec_cli.errors import SpecdecError
from specdec_cli.llama.cache import rollback as caches
from specdec_cli.llama.cache.prefixes import common_length
from specdec_cli.llama.library import llama_cpp
from specdec_cli.reporting import CheckingReporter, Reporter
from tests.running import answer, request_for, settings_for
from tests.tiny_models import ARCHITECTURES, DRAFT_NOISE
from tests.tiny_zoo import (
    BOTH_KERNELS,
    SAMPLERS,
    engine_for,
    letters,
    needs_our_kernels,
    record_logits,
    resumes_anywhere,
)

DOCUMENT = letters(300)
PROMPTS = [
    DOCUMENT + letters(100, 1),
    DOCUMENT + letters(20, 2),
    DOCUMENT + letters(400, 3),
    DOCUMENT + letters(400, 3),
    DOCUMENT[:256],
    DOCUMENT[:257],
    letters(10, 4),
    DOCUMENT,
]


def pair(tiny, architecture, **values):
    if architecture == "mtp":
        return settings_for(tiny("qwen35", mtp="built-in"), strategy="mtp", **SAMPLERS[1] | values)
    draft = tiny(architecture, noise=DRAFT_NOISE)
    return settings_for(tiny(architecture), model_draft=draft, strategy="tree", **SAMPLERS[1] | values)


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "mtp"])
@pytest.mark.parametrize("kernels", BOTH_KERNELS)
def test_prompts_that_share_a_beginning_equal_single_runs(tiny, architecture, kernels):
    settings, cached = pair(tiny, architecture, raw=True, max_tokens=20, kernels=kernels), []
    with engine_for(settings, reuse="prompts") as engine, engine_for(settings) as single:
        logits, expected = record_logits(engine), record_logits(single)
        for prompt in PROMPTS:
            result, fresh = answer(engine, settings, prompt), answer(single, settings, prompt)
            assert result.token_ids == fresh.token_ids and np.array_equal(logits[-1], expected[-1])
            assert fresh.stats.cached_tokens == 0 and result.stats.accepted == fresh.stats.accepted
            cached.append(result.stats.cached_tokens)
    if resumes_anywhere(architecture, kernels):
        # The first two endings begin with the same letter. The last token is always read, for its logits.
        assert cached == [0, 301, 300, 699, 255, 256, 0, 0]
    else:
        assert cached[0] == 0 and cached[2:4] == [256, 640] and cached[6] == 0


@pytest.mark.parametrize("kernels", BOTH_KERNELS)
def test_a_quantised_cache_is_reused_in_steps(tiny, kernels):
    settings = pair(tiny, "llama", raw=True, max_tokens=4, kernels=kernels, cache_type_k="q8_0", cache_type_v="q8_0")
    with engine_for(settings, reuse="prompts") as engine, engine_for(settings) as single:
        logits, expected = record_logits(engine), record_logits(single)
        assert [answer(engine, settings, prompt).stats.cached_tokens for prompt in PROMPTS[:2]] == [0, 256]
        answer(single, settings, PROMPTS[1])
    assert np.array_equal(logits[-1], expected[-1])


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "mamba", "mtp"])
def test_a_prompt_interrupted_while_it_is_read(tiny, architecture):
    settings, steps = pair(tiny, architecture, raw=True, max_tokens=12), iter([False, False, True])

    def check():
        if next(steps, False):
            raise KeyboardInterrupt

    with engine_for(settings, reuse="prompts") as engine, engine_for(settings) as single:
        answer(engine, settings, PROMPTS[1])
        with pytest.raises(KeyboardInterrupt):
            next(engine.run(request_for(settings, [PROMPTS[2]]), CheckingReporter(Reporter(), check)))
        logits, expected = record_logits(engine), record_logits(single)
        assert answer(engine, settings, PROMPTS[2]).token_ids == answer(single, settings, PROMPTS[2]).token_ids
        assert np.array_equal(logits, expected)


@pytest.mark.parametrize("architecture", ["llama", "mamba", "mtp"])
@pytest.mark.parametrize("failing_pass", [0, 1, 4, 7])
def test_a_failed_pass_does_not_spoil_the_next_prompt(tiny, monkeypatch, architecture, failing_pass):
    settings, decode, passes = pair(tiny, architecture, raw=True, max_tokens=12), llama_cpp.llama_decode, count()
    with engine_for(settings, reuse="prompts") as engine, engine_for(settings) as single:
        expected = answer(single, settings, PROMPTS[1])
        monkeypatch.setattr(
            llama_cpp, "llama_decode", lambda *call: decode(*call) or -3 * (next(passes) == failing_pass)
        )
        with pytest.raises(SpecdecError, match="code -3"):
            answer(engine, settings, PROMPTS[1])
        assert answer(engine, settings, PROMPTS[1]).token_ids == expected.token_ids


def converse(settings, stops=(None,) * 4):
    """Each answer is abandoned once it has this many tokens. Returns the results, and the logits after each prompt."""
    turns, results = [], []
    with engine_for(settings, reuse="conversation") as engine:
        logits = record_logits(engine)
        for turn, stop in enumerate(stops):
            turns.append(letters(90, turn))
            results.append(result := Result())
            for round in engine.run(request_for(settings, turns)):
                result.add(round)
                if stop and len(result.token_ids) >= stop:
                    break
            turns.append(result.text)
    return results, logits


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "mtp"])
@pytest.mark.parametrize("kernels", BOTH_KERNELS)
def test_a_conversation_is_the_same_under_every_strategy(tiny, architecture, kernels):
    settings = pair(tiny, architecture, max_tokens=30, kernels=kernels)
    plain, expected = converse(replace(settings, strategy="plain"))
    for strategy in (settings.strategy, "auto"):
        results, logits = converse(replace(settings, strategy=strategy))
        assert [result.token_ids for result in results] == [result.token_ids for result in plain]
        assert np.array_equal(logits, expected)
    stats = results[-1].stats
    assert stats.prompt_tokens - stats.cached_tokens < (128 if architecture in ("llama", "moe") else 270)


@needs_our_kernels
@pytest.mark.parametrize("architecture", ["llama", "moe"])
def test_a_conversation_on_our_kernels_resumes_after_the_answer_and_equals_a_fresh_start(tiny, architecture):
    settings, turns, last = pair(tiny, architecture, max_tokens=12, kernels="specdec", temp=0.0), [], None
    with engine_for(settings, reuse="conversation") as engine, engine_for(settings) as single:
        logits, expected = record_logits(engine), record_logits(single)
        for turn in range(3):
            turns.append(letters(90, turn))
            held = list(engine.target.model.text)
            result, fresh = answer(engine, settings, *turns), answer(single, settings, *turns)
            assert result.token_ids == fresh.token_ids
            assert result.stats.cached_tokens == common_length(held, single.target.model.text)
            assert not last or result.stats.cached_tokens > last.stats.prompt_tokens
            turns.append((last := result).text)
    assert np.array_equal(logits, expected)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "mamba", "mtp"])
def test_a_conversation_goes_on_after_abandoned_answers(tiny, monkeypatch, architecture):
    monkeypatch.setattr(caches, "MAX_PARKED_CELLS", 0)  # Leaves accepted tokens pending.
    settings = pair(tiny, architecture, max_tokens=60, tree_width=4)
    results, logits = converse(settings, range(3, 15))
    plain, expected = converse(replace(settings, strategy="plain"), [len(result.token_ids) for result in results])
    assert [result.token_ids for result in results] == [result.token_ids for result in plain]
    assert [result.stats.cached_tokens for result in results] == [result.stats.cached_tokens for result in plain]
    assert np.array_equal(logits, expected) and results[-1].stats.cached_tokens > 1000
