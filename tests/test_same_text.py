"""Every strategy gives plain decoding's text, through real llama.cpp, with every kind of cache."""

from dataclasses import replace

import pytest

from tests.bare_llama import BareModel
from tests.running import answer, generate, settings_for
from tests.tiny_models import ARCHITECTURES, DRAFT_NOISE
from tests.tiny_zoo import BOTH_KERNELS, SAMPLERS, engine_for, letters, make_drafting_pay

DRAFTING = ("auto", "fixed", "threshold", "tree", "staged", "lookup")


def compare(target, draft, prompt, strategies=DRAFTING, samplers=SAMPLERS, **values):
    """Returns the figures of each strategy under the last sampler."""
    settings, stats = settings_for(target, model_draft=draft, raw=True, **values), {}
    with engine_for(*(replace(settings, strategy=strategy) for strategy in strategies)) as engine:
        for sampler in samplers:
            plain = answer(engine, replace(settings, strategy="plain", **sampler), prompt)
            for strategy in strategies:
                result = answer(engine, replace(settings, strategy=strategy, **sampler), prompt)
                assert result.token_ids == plain.token_ids, (strategy, sampler)
                assert result.finish_reason == plain.finish_reason and result.stats.bit_exact
                stats[strategy] = result.stats
    return stats


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("kernels", BOTH_KERNELS)
def test_a_good_draft_of_the_same_kind(tiny, architecture, kernels):
    draft = tiny(architecture, noise=DRAFT_NOISE)
    stats = compare(tiny(architecture), draft, letters(70), max_tokens=100, kernels=kernels)
    for strategy in ("fixed", "threshold", "tree", "staged"):
        assert 10 < stats[strategy].accepted < stats[strategy].drafted
    assert stats["fixed"].rollback_seconds > 0
    is_chain = any("cannot branch" in notice for notice in stats["tree"].notices)
    assert is_chain == (architecture in ("mamba", "lfm2", "qwen35"))


@pytest.mark.parametrize("index", range(len(ARCHITECTURES)))
def test_a_bad_draft_of_another_kind(tiny, index):
    target, draft = tiny(ARCHITECTURES[index]), tiny(ARCHITECTURES[index - 3], seed=1)
    stats = compare(target, draft, letters(100), max_tokens=48)
    assert stats["fixed"].acceptance_rate < 0.2


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_model_foresees_its_own_every_token(tiny, architecture):
    """A draft that rolled back wrongly would change no text: only its guesses show it."""
    model = tiny(architecture)
    stats = compare(model, model, letters(30), ["fixed", "tree"], SAMPLERS[1:], max_tokens=80, tree_width=1)
    assert stats["fixed"].acceptance_rate > 0.9 and stats["tree"].acceptance_rate > 0.9


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("is_good", [True, False])
def test_auto_where_drafting_pays(tiny, monkeypatch, architecture, is_good):
    draft = tiny(architecture, noise=DRAFT_NOISE) if is_good else tiny(architecture, seed=1)
    settings = settings_for(tiny(architecture), model_draft=draft, raw=True, max_tokens=64, **SAMPLERS[is_good])
    with engine_for(settings) as engine:
        make_drafting_pay(engine, monkeypatch)
        result, plain = (answer(engine, replace(settings, strategy=name), letters(70)) for name in ("auto", "plain"))
    assert result.token_ids == plain.token_ids and result.stats.draft_passes > 0
    assert result.stats.accepted > 0 or not is_good


@pytest.mark.parametrize("weights", ["F16", "Q4_K_M", "Q4_0"])
@pytest.mark.parametrize("kernels", BOTH_KERNELS)
def test_other_weights(tiny, weights, kernels):
    draft = tiny(weights=weights, noise=DRAFT_NOISE)
    stats = compare(tiny(weights=weights), draft, letters(70), max_tokens=48, kernels=kernels)
    assert stats["tree"].accepted > 0


@pytest.mark.parametrize("kind", ["q8_0", "q4_0", "f32"])
@pytest.mark.parametrize("kernels", BOTH_KERNELS)
def test_other_cache_types(tiny, kind, kernels):
    draft, values = tiny(noise=DRAFT_NOISE), {"cache_type_k": kind, "cache_type_v": kind, "max_tokens": 48}
    assert compare(tiny(), draft, letters(70), ["tree"], kernels=kernels, **values)["tree"].accepted > 0


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
def test_a_third_model_stages_the_draft(tiny, architecture):
    stage = tiny(architecture, noise=DRAFT_NOISE / 2)
    stats = compare(tiny(), tiny(noise=DRAFT_NOISE), letters(70), ["tree", "staged"], max_tokens=48, model_stage=stage)
    assert stats["staged"].stage_passes > 0 and stats["staged"].accepted == stats["tree"].accepted


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_plain_on_llama_cpps_kernels_is_what_the_bare_binding_writes(tiny, architecture):
    prompt = letters(40)
    with BareModel(tiny(architecture)) as bare:
        expected = bare.greedy(list(prompt.encode()), 12)
    result = generate(tiny(architecture), prompt, raw=True, strategy="plain", max_tokens=12, kernels="llama.cpp")
    assert result.token_ids == expected


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_text_is_the_same_across_a_growth(tiny, architecture):
    draft = tiny(architecture, noise=DRAFT_NOISE)
    settings = settings_for(tiny(architecture), model_draft=draft, raw=True, max_tokens=480, **SAMPLERS[1])
    with engine_for(settings) as engine:
        model = engine.target.model
        first_cells = model.context.cells
        grown = answer(engine, replace(settings, strategy="tree"), letters(100))
        assert model.context.cells > max(first_cells, 768)
        model.reserve(4096)
        assert answer(engine, replace(settings, strategy="plain"), letters(100)).token_ids == grown.token_ids


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "mamba", "qwen35"])
@pytest.mark.parametrize("room", [1, 2, 5, 20])
def test_a_nearly_full_context(tiny, architecture, room):
    model = tiny(architecture)
    stats = compare(model, model, letters(128 - room), samplers=SAMPLERS[:1], ctx_size=128, draft_max=16)
    assert {figures.generated_tokens for figures in stats.values()} == {room}


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2"])
def test_a_draft_with_a_smaller_context(tiny, architecture):
    draft = tiny(architecture, noise=DRAFT_NOISE, context_length=96)
    stats = compare(tiny(architecture), draft, letters(100), ["fixed", "tree"], SAMPLERS[:1], max_tokens=120)
    assert sum("saw only the latest text" in notice for notice in stats["fixed"].notices) == 1


@pytest.mark.parametrize(
    ("target", "draft"),
    [
        ({"padding": 300}, {}),
        ({}, {"padding": 300}),
        ({"ends": True}, {"ends": True, "end_token": "<|spare|>"}),
        ({}, {"renamed": {"<|spare|>": "<|other|>"}}),
    ],
)
def test_nearly_equal_vocabularies(tiny, target, draft):
    """llama.cpp refuses an id beyond a model's size, so finishing shows that none was sent."""
    stats = compare(tiny(**target), tiny(**draft), letters(40), max_tokens=64)
    assert stats["fixed"].accepted > 0
