"""A LongRoPE model keeps one set of rotation factors, however its cache grows."""

import numpy as np
import pytest

from tests import tiny_weights
from tests.running import answer, settings_for
from tests.tiny_models import write_model
from tests.tiny_zoo import engine_for, letters

ORIGINAL = 1024
FACTORS = {"short": np.ones(16), "long": np.geomspace(1, 32, 16)}


@pytest.fixture
def write(tmp_path, monkeypatch, tiny):
    build = tiny_weights.llama

    def write(short, long):
        def with_factors(model, biases):
            build(model, biases)
            model.tensors |= {"rope_factors_short.weight": FACTORS[short], "rope_factors_long.weight": FACTORS[long]}

        monkeypatch.setattr(tiny_weights, "llama", with_factors)
        metadata = {"llama.rope.scaling.type": "longrope", "llama.rope.scaling.original_context_length": ORIGINAL}
        return write_model(tmp_path / f"{short}-{long}.gguf", metadata=metadata)

    return write


def texts(model, **values):
    """The first answer outgrows its cache, and the second prompt outgrows the first's."""
    settings = settings_for(model, strategy="plain", **values)
    with engine_for(settings, reuse="prompts") as engine:
        return [answer(engine, settings, letters(length)).text for length in (100, 700)]


@pytest.mark.parametrize(("ctx_size", "used", "other"), [(None, "long", "short"), (ORIGINAL, "short", "long")])
def test_the_context_limit_chooses_the_factors_once(write, ctx_size, used, other):
    values = {"ctx_size": ctx_size, "max_tokens": 800}
    assert texts(write("short", "long"), **values) == texts(write(used, used), **values)
    assert texts(write(other, other), **values) != texts(write(used, used), **values)


def test_a_stored_prompt_is_not_used_with_the_other_factors(write):
    model = write("short", "long")
    for ctx_size in (None, ORIGINAL):
        assert texts(model, ctx_size=ctx_size, max_tokens=20, cache=True) == texts(
            model, ctx_size=ctx_size, max_tokens=20
        )
