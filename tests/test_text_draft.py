"""A draft with another tokenizer, and the draft that is found when none is named."""

from dataclasses import replace

import pytest

from specdec_cli import load
from specdec_cli.drafting.respelling import Speller
from specdec_cli.engine import Gbnf, default_draft, save_verdict
from specdec_cli.models import cached
from tests import tiny_models
from tests.commands import run_fixture  # noqa: F401
from tests.running import answer, settings_for
from tests.tiny_vocabulary import LEADING_SPACE, tiny_vocabulary
from tests.tiny_zoo import SAMPLERS, engine_for, letters, make_drafting_pay


@pytest.mark.parametrize(
    "options", [{"shuffled": True}, {"tokenizer": "llama"}, {"tokenizer": "llama", "template": None}], ids=str
)
def test_the_text_is_plain_and_the_same_model_in_other_tokens_is_mostly_right(tiny, monkeypatch, options):
    settings = settings_for(tiny(), model_draft=tiny(**options), max_tokens=80)
    with engine_for(settings) as engine:
        make_drafting_pay(engine, monkeypatch)
        for sampler in SAMPLERS:
            plain = answer(engine, replace(settings, strategy="plain", **sampler), letters(40))
            for strategy in ("auto", "fixed", "threshold", "tree", "staged"):
                result = answer(engine, replace(settings, strategy=strategy, **sampler), letters(40))
                assert result.token_ids == plain.token_ids
                assert result.stats.accepted > (35 if "template" not in options else 5), (strategy, sampler)


def test_a_short_context_keeps_a_window_and_half_characters_do_no_harm(tiny):
    settings = settings_for(
        tiny(), model_draft=tiny(shuffled=True, context_length=64), strategy="fixed", max_tokens=200
    )
    emoji = Gbnf("root ::= ([\U0001f600-\U0001f64f] [a-z ])+", "emoji")
    with engine_for(settings) as engine:
        for grammar in (None, emoji):
            result = answer(engine, settings, letters(100), grammar=grammar)
            assert (
                result.text == answer(engine, replace(settings, strategy="plain"), letters(100), grammar=grammar).text
            )
            assert result.stats.accepted and "saw only the latest text" in result.stats.notices[0]


@pytest.mark.parametrize("options", [{}, LEADING_SPACE], ids=["bpe", "sentencepiece"])
@pytest.mark.parametrize("data", [b"a  b\n\n", "\xe9\u4e2d".encode()[1:-1], b"\xff<|im_end|>"])
def test_any_bytes_can_be_spelled(tmp_path, options, data):
    vocabulary = tiny_vocabulary(tmp_path, **options)
    assert b"".join(map(vocabulary.piece, Speller(vocabulary).tokens(data))) == data


def test_a_target_alone_gets_pairs_verdict_or_the_small_draft_and_nothing_is_downloaded(
    run, tiny, tmp_path, monkeypatch
):
    target = tiny_models.write_model(tmp_path / "target.gguf")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cached, "find_cached", lambda reference: None)

    def generate(*flags):
        return run("generate", "-m", target, "-t", 1, "-n", 2, "--json", "-p", "Hi", *flags)

    def has_draft(*flags):
        return generate(*flags).json["stats"]["draft_device"] is not None

    assert "models pull" not in generate().err
    monkeypatch.setattr(default_draft, "LEAST_TARGET_BYTES", 1)
    assert ["models pull" in generate(*flags).err for flags in (["-q"], [], [])] == [False, True, False]
    monkeypatch.setattr(cached, "find_cached", lambda reference: tiny(shuffled=True))
    assert has_draft() and not has_draft("--no-draft") and not has_draft("--profile", "smollm2")
    save_verdict(target, None)
    assert not has_draft()
    (damaged := tmp_path / "damaged.gguf").write_text("GGUF")
    save_verdict(target, damaged)
    assert has_draft()
    monkeypatch.setattr(cached, "find_cached", lambda reference: damaged)
    assert not has_draft()
    save_verdict(target, tiny(seed=1))
    with load(target, threads=1) as model:
        assert model._engine.drafts_for(model._engine._settings)[0].weights.header.path == tiny(seed=1)
