"""Trees and rollbacks in each kind of cache, against the same tokens fed one at a time."""

from contextlib import ExitStack

import numpy as np
import pytest

from specdec_cli.decoding.model import COMMITTED
from specdec_cli.errors import SpecdecError
from specdec_cli.llama.cache import rollback as caches
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.library import llama_cpp
from specdec_cli.llama.model import LlamaModel
from specdec_cli.llama.weights import Placement, Weights
from tests.bare_llama import BareModel
from tests.tiny_models import ARCHITECTURES
from tests.tiny_zoo import letters, needs_our_kernels

PROMPT = list(letters(70).encode())


pytestmark = needs_our_kernels  # Only they have one row's rounding at every width, on any CPU.


@pytest.fixture
def load(tiny):
    with ExitStack() as stack:

        def load(architecture, is_target=True):
            weights = Weights(Header(tiny(architecture)), Placement(threads=1, kernels="specdec"))
            stack.callback(weights.close)
            model = LlamaModel(weights, 4096, is_target=is_target)
            stack.callback(model.close)
            model.prefill(PROMPT, lambda amount: None)
            return model

        yield load


def feed(model, token):
    logits = model.extend([token], [COMMITTED], 1, 1)[0].copy()
    model.commit([0])
    return logits


def path_to(row, parents):
    return [] if row == COMMITTED else [*path_to(parents[row], parents), row]


def alone(model, tokens):
    """The logits after a chain that is fed a row at a time and then dropped."""
    for row, token in enumerate(tokens):
        logits = model.extend([token], [row - 1], 1, 1)[0].copy()
    model.commit([])
    return logits


@pytest.mark.parametrize("architecture", ["llama", "moe", "gemma3"])
@pytest.mark.parametrize(("passes", "budget"), [(1, caches.MAX_PARKED_CELLS), (3, 40)])
def test_each_node_of_a_tree_has_the_logits_of_its_path_alone(load, monkeypatch, architecture, passes, budget):
    monkeypatch.setattr(caches, "MAX_PARKED_CELLS", budget)
    model, reference, random = load(architecture), load(architecture), np.random.default_rng(passes)
    gave_back = parked = 0
    for _ in range(130):  # Past the parking budget, the window and a growth.
        tokens = random.integers(32, 127, 9).tolist()
        parents = [COMMITTED, *(int(random.integers(row)) for row in range(1, 9))]
        step = 9 // passes
        logits = np.concatenate(
            [
                model.extend(tokens[at : at + step], parents[at : at + step], step, step).copy()
                for at in range(0, 9, step)
            ]
        )
        for row in range(9):
            assert np.array_equal(logits[row], alone(reference, [tokens[at] for at in path_to(row, parents)]))
        path = path_to(int(random.integers(9)), parents)
        model.commit(path)
        kept = model.length - reference.length
        gave_back, parked = gave_back + len(path) - kept, parked + model.has_gaps
        for row in path[:kept]:
            feed(reference, tokens[row])
        assert model.text == reference.text and kept > 0
    assert parked and gave_back


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("is_target", [True, False])
def test_a_chain_rolls_back_to_every_depth_and_across_growth(load, architecture, is_target):
    model, reference, random = load(architecture, is_target), load(architecture), np.random.default_rng(0)
    reference.reserve(4096)
    first_cells, expected, text = model.context.cells, {}, list(PROMPT)
    while model.context.cells == first_cells or model.length < first_cells - 300:
        text += random.integers(32, 127, max(0, model.length + 8 - len(text))).tolist()
        for position in range(reference.length, len(text)):
            expected[position] = feed(reference, text[position])
        start, right = model.length, int(random.integers(1, 7))
        tokens = [*text[start : start + right], *[1] * (6 - right)]
        logits = model.extend(tokens, range(COMMITTED, 5), 6, 6)
        assert all(np.array_equal(logits[row], expected[start + row]) for row in range(right))
        model.commit(range(right))
        assert model.length == (start if model.replays_on_rejection and right < 6 else start + right)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_logits_are_those_of_the_bare_binding(load, tiny, architecture):
    with BareModel(tiny(architecture)) as bare:
        bare.logits(PROMPT[:64])
        bare.feed(PROMPT[64:])
        expected = bare.feed([65])[0]
    assert np.allclose(feed(load(architecture), 65), expected, atol=0.2)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_refused_rollback_is_an_error(load, monkeypatch, architecture):
    model = load(architecture)
    model.extend([65, 66, 67], range(COMMITTED, 2), 3, 3)
    monkeypatch.setattr(llama_cpp, "llama_memory_seq_rm", lambda *arguments: False)
    with pytest.raises(SpecdecError, match=f"{architecture}.gguf refused to roll back"):
        model.commit([0])


def test_a_tree_may_use_every_lane(load):
    model, reference = load("llama"), load("llama")
    tokens = list(range(40, 40 + caches.BRANCH_SEQUENCES))
    logits = model.extend(tokens, [COMMITTED] * len(tokens), len(tokens), len(tokens))
    assert all(np.array_equal(row, alone(reference, [token])) for row, token in zip(logits, tokens, strict=True))
    model.commit([len(tokens) - 1])
    feed(reference, tokens[-1])
    assert np.array_equal(feed(model, 65), feed(reference, 65))
