"""Whole models on our kernels: close to llama.cpp's logits, and the same bits however the rows are grouped."""

from itertools import pairwise, product

import numpy as np
import pytest

from specdec_cli.llama.cpu import graph
from specdec_cli.llama.model import RunPlan
from tests.tiny_models import ARCHITECTURES
from tests.tiny_zoo import letters, logits_in_passes

TEXT = list(letters(300).encode())


def typical_error(logits, expected):
    """As a share of their spread. In a few rows, rounding may wake another expert."""
    return np.median((logits - expected).std(axis=-1) / expected.std(axis=-1))


@pytest.mark.parametrize(
    ("architecture", "weights"), [*product(ARCHITECTURES, ["F16", "Q8_0"]), ("llama", "Q4_K_M"), ("moe", "Q4_K_M")]
)
def test_the_logits_are_llama_cpps_up_to_rounding(rewritable, architecture, weights):
    ours, theirs = (rewritable(architecture, 1, kernels=name, weights=weights) for name in ("specdec", "llama.cpp"))
    widths = [8] * 9 + [1, 1, 3]
    error = typical_error(logits_in_passes(ours, TEXT, widths), logits_in_passes(theirs, TEXT, widths))
    assert error < (0.001 if weights == "F16" else 0.02)
    assert not ours.context.leaves_to_ggml(graph.MUL_MAT, graph.MUL_MAT_ID, graph.ATTENTION)


@pytest.mark.parametrize(
    ("architecture", "weights", "cache_type"),
    [
        ("llama", "Q8_0", "f16"),
        ("llama", "Q4_K_M", "f16"),
        ("llama", "Q4_0", "f32"),
        ("llama", "F16", "f16"),
        ("llama", "BF16", "bf16"),
        ("moe", "Q8_0", "f16"),
        ("moe", "Q4_K_M", "f16"),
        ("moe", "F16", "f16"),
        ("gemma3", "Q5_0", "f16"),
    ],
)
def test_no_bit_depends_on_the_width_the_threads_or_the_split_of_the_prompt(
    rewritable, architecture, weights, cache_type
):
    alone, model = (rewritable(architecture, threads, cache_type, "specdec", weights=weights) for threads in (1, 2))
    expected = logits_in_passes(alone, TEXT, [1] * len(TEXT))
    widths = [32, *range(1, 18), 31, 32, 32, 20]
    for by_head in (False, True):
        model.start(RunPlan(by_head))
        assert np.array_equal(logits_in_passes(model, TEXT, widths), expected)
    for ends in ([100, 200, 300], [128, 256, 300], [1, 64, 65, 190, 299, 300]):
        alone.restore([], None)
        for start, end in pairwise([0, *ends]):
            assert np.array_equal(alone.context.decode(TEXT[start:end], range(start, end), 1)[0], expected[end - 1])
    assert model.context.is_covered


def test_a_quantised_cache_leaves_attention_to_llama_cpp(rewritable):
    ours, theirs = (rewritable(cache_type="q8_0", kernels=name) for name in ("specdec", "llama.cpp"))
    assert typical_error(logits_in_passes(ours, TEXT, [8] * 5), logits_in_passes(theirs, TEXT, [8] * 5)) < 0.04
    assert graph.ATTENTION in ours.context.lowering.left_to_ggml and not ours.context.is_covered
