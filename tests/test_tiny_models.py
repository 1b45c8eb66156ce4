"""The fixtures must be able to expose a fault, or the tests that use them prove nothing."""

import numpy as np
import pytest

from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.library import llama_cpp
from tests.bare_llama import BareModel
from tests.tiny_models import (
    ARCHITECTURES,
    BLANK_LINE,
    DRAFT_NOISE,
    IM_END,
    SPARE,
    VOCABULARY_SIZE,
    write_model,
)

PROMPT = list(b"Once upon a time")


@pytest.fixture
def load(tmp_path):
    paths = (tmp_path / f"{number}.gguf" for number in range(100))
    return lambda *args, head_of=None, **options: BareModel(write_model(next(paths), *args, **options), head_of)


def agreement(first, second):
    return np.mean(first.argmax(axis=1) == second.argmax(axis=1))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_text_is_varied_printable_and_endless(load, architecture):
    with load(architecture) as model:
        text = model.greedy(PROMPT, 400)
    assert len({tuple(text[start : start + 8]) for start in range(200, 400)}) > 100
    assert np.mean([32 <= token < 127 for token in text]) > 0.85
    assert max(text) <= BLANK_LINE


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_late_logits_depend_on_the_first_token(load, architecture):
    with load(architecture) as model:
        text = PROMPT + model.greedy(PROMPT, 200)  # Well beyond gemma3's window.
        ours, changed = model.logits(text), model.logits([ord("X"), *text[1:]])
    assert np.abs(ours - changed)[-20:].max() > 0.2
    assert agreement(ours[20:], changed[20:]) < 1


def test_the_window_changes_only_what_lies_beyond_it(load):
    with load("gemma3", window=8) as narrow, load("gemma3") as wide:
        difference = np.abs(narrow.logits(PROMPT) - wide.logits(PROMPT)).max(axis=1)
    assert difference[:8].max() < 1e-3 < difference[8:].max()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_noisy_copy_is_a_fair_draft(load, architecture):
    with load(architecture) as target, load(architecture, noise=DRAFT_NOISE) as draft:
        text = PROMPT + target.greedy(PROMPT, 400)
        assert 0.5 < agreement(target.logits(text), draft.logits(text)) < 0.8


@pytest.mark.parametrize("mtp", ["built-in", "head-only"])
def test_the_head_is_sometimes_right_and_needs_its_hidden_row_and_its_cache(load, mtp):
    with load("qwen35") as target, load("qwen35", mtp=mtp, head_of=target) as head:
        text = PROMPT + target.greedy(PROMPT, 200)
        hidden = target.hidden_rows(text)
        guesses = head.logits(text, hidden)
        assert 0.3 < agreement(guesses, target.logits(text)) < 0.8
        assert agreement(guesses, head.logits(text, np.roll(hidden, 1, axis=0))) < 0.9
        uncached = np.vstack([head.logits([token], hidden[row : row + 1]) for row, token in enumerate(text)])
        assert agreement(guesses, uncached) < 0.9


@pytest.mark.parametrize("mtp", ["built-in", "declared"])
def test_a_head_leaves_the_trunk_alone(load, mtp):
    with load("qwen35") as plain, load("qwen35", mtp=mtp) as model:
        assert llama_cpp.llama_model_n_layer_nextn(model.model) == 1
        assert np.array_equal(plain.logits(PROMPT), model.logits(PROMPT))


@pytest.mark.parametrize("weights", ["Q8_0", "Q4_0", "F16"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_weight_type_holds_the_same_model(load, architecture, weights):
    with load(architecture, weights="F32") as exact, load(architecture, weights=weights) as rounded:
        logits = [model.logits(PROMPT)[:, 32:127].ravel() for model in (exact, rounded)]
    assert np.corrcoef(logits)[0, 1] > 0.6


def test_k_quants(tmp_path):
    path = write_model(tmp_path / "k.gguf", weights="Q4_K_M")
    assert llama_cpp.GGML_TYPE_Q4_K in {tensor.type for tensor in Header(path).tensors.values()}
    with BareModel(path) as model:
        assert len(set(model.greedy(PROMPT, 100))) > 20


def test_padding_is_picked_and_changes_no_other_logit(load):
    with load() as plain, load(padding=32) as padded:
        assert np.allclose(plain.logits(PROMPT), padded.logits(PROMPT)[:, :VOCABULARY_SIZE], atol=1e-3)
        assert max(padded.greedy(PROMPT, 200)) >= VOCABULARY_SIZE


@pytest.mark.parametrize(("spelling", "token"), [("<|im_end|>", IM_END), ("<|spare|>", SPARE)])
def test_a_model_that_ends(load, spelling, token):
    with load(ends=True, end_token=spelling) as model:
        assert llama_cpp.llama_vocab_is_eog(model.vocab, token)
        assert token in model.greedy(PROMPT, 200)


def test_shards_hold_the_same_model(load):
    with load() as whole, load(shards=3) as sharded:
        assert np.array_equal(whole.logits(PROMPT), sharded.logits(PROMPT))


def test_an_extra_tensor_fails_the_load(load):
    with pytest.raises(ValueError, match="number of tensors"):
        load(extra_tensor="surplus.weight")
