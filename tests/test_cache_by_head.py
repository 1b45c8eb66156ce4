"""A KV cache that is kept by head, against one in llama.cpp's own order."""

import random
import signal

import numpy as np
import pytest

from specdec_cli.config.options import Settings
from specdec_cli.decoding.model import COMMITTED
from specdec_cli.engine import Request
from specdec_cli.llama.cpu import cache_by_head, graph
from specdec_cli.llama.model import RunPlan
from specdec_cli.llama.placement.probe import probe
from tests.tiny_zoo import engine_for, letters

TEXT = list(letters(700).encode())


@pytest.fixture
def twins(rewritable):
    def load(*arguments, **options):
        usual, by_head = rewritable(*arguments, **options), rewritable(*arguments, **options)
        by_head.start(RunPlan(by_head=True))
        return usual, by_head

    return load


@pytest.fixture
def moves(monkeypatch):
    """Whether each reordering of a tensor was to the order by head."""
    made, move = [], cache_by_head._move
    monkeypatch.setattr(cache_by_head, "_move", lambda view, by_head: made.append(by_head) or move(view, by_head))
    return made


def read_prompt(model, length):
    return model.prefill(TEXT[:length], lambda amount: None).copy()


def grow(model, parents=(COMMITTED,), path=(0,)):
    tokens = [TEXT[(model.length + row) % len(TEXT)] for row in range(len(parents))]
    logits = model.extend(tokens, parents, len(parents), len(parents)).copy()
    model.commit(path)
    return logits


def through_a_file(model, path):
    text = model.text
    model.context.save_file(path)
    model.restore([], None)
    assert model.context.restore_file(path)
    model.adopt(text)
    return np.frombuffer(path.read_bytes(), np.uint8)


@pytest.mark.parametrize(
    ("architecture", "cache_type"), [("llama", "f16"), ("llama", "q8_0"), ("moe", "bf16"), ("gemma3", "f16")]
)
@pytest.mark.parametrize("seed", range(3))
def test_no_bit_changes_in_logits_or_in_saved_states(twins, moves, tmp_path, architecture, cache_type, seed):
    models, pick = twins(architecture, 1 + seed % 2, cache_type), random.Random(seed)
    actions = [
        grow,
        grow,
        lambda model: grow(model, [COMMITTED, 0, 1, 2], [0, 1]),
        lambda model: grow(model, [COMMITTED, 0, 0, 2], [0, 2, 3]),
        lambda model: grow(model, range(COMMITTED, 31), range(32)),
        lambda model: model.context.save(),
        lambda model: through_a_file(model, tmp_path / "state"),
        lambda model: model.reserve(model.context.cells),
        lambda model: model.rewind(model.length * 9 // 10),
        lambda model: read_prompt(model, 250),
    ]
    for action in [lambda model: read_prompt(model, 200 + 200 * seed), *pick.choices(actions, k=60)]:
        assert np.array_equal(*map(action, models))
    assert True in moves and False in moves


def test_nothing_is_moved_until_llama_cpp_needs_the_cache(twins, moves):
    _, model = twins()
    for length in (100, 300):
        read_prompt(model, length)
        grow(model)
    assert moves == []
    model.context.save()
    model.context.save()
    tensors = len(moves)
    grow(model)
    assert tensors and moves == [False] * tensors + [True] * tensors


def test_it_can_be_turned_off_and_on_between_passes_of_one_graph(twins):
    usual, model = twins()
    assert np.array_equal(read_prompt(usual, 100), read_prompt(model, 100))
    for wanted in (True, False, True, True, False):
        model.start(RunPlan(by_head=wanted))
        assert np.array_equal(grow(usual), grow(model))


def test_a_graph_that_is_reused_after_a_clear_still_saves_in_cell_order(twins):
    usual, model = twins()
    for length in (20, 20):
        assert np.array_equal(read_prompt(usual, length), read_prompt(model, length))
    assert np.array_equal(usual.context.save(), model.context.save())


@pytest.mark.parametrize(
    ("field", "index", "change"),
    [("data", (), 64), ("ne", 2, -1), ("ne", 3, 1), ("nb", 1, 64), ("nb", 2, 2)],
)
def test_a_view_of_part_of_the_cache_is_refused(twins, monkeypatch, field, index, change):
    (_, model), seen, are_plain = twins(), [], cache_by_head._are_plain
    monkeypatch.setattr(cache_by_head, "_are_plain", lambda views: seen.append(views.copy()) or are_plain(views))
    read_prompt(model, 20)
    views = seen[0]
    assert are_plain(views)
    views[field][:1].T[index] += change
    assert not are_plain(views)


def test_a_cache_of_floats_is_left_alone(twins, moves):
    """llama.cpp converts it in each pass, and attends to the copy."""
    usual, model = twins(cache_type="f32")
    assert np.array_equal(read_prompt(usual, 100), read_prompt(model, 100))
    assert np.array_equal(usual.context.save(), model.context.save())
    assert moves == []
    assert not probe(model, True, lambda amount: None).by_head


def test_another_reader_of_the_cache_gets_it_in_cell_order_for_good(twins, moves, monkeypatch):
    usual, model = twins()
    assert np.array_equal(read_prompt(usual, 100), read_prompt(model, 100))
    model.context.cache_order._plans.clear()
    monkeypatch.setattr(graph, "VIEWS", graph.VIEWS[1:])  # Each view of the cache now looks like a reader.
    for _ in range(3):
        assert np.array_equal(grow(usual), grow(model))
        monkeypatch.undo()
    assert np.array_equal(usual.context.save(), model.context.save())
    assert set(moves) == {False} and not model.context.cache_order.is_in_effect


def test_ctrl_c_waits_until_the_whole_cache_is_in_one_order(twins, monkeypatch):
    usual, model = twins()
    assert np.array_equal(read_prompt(usual, 100), read_prompt(model, 100))
    move, previous = cache_by_head._move, signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(cache_by_head, "_move", lambda *a, **k: signal.raise_signal(signal.SIGINT) or move(*a, **k))
            model.context.save()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert np.array_equal(grow(usual), grow(model))


@pytest.mark.parametrize(("architecture", "chosen"), [("llama", True), ("gemma3", True), ("qwen35", False)])
def test_the_probe_chooses_it_unless_the_model_is_recurrent(rewritable, architecture, chosen):
    assert probe(rewritable(architecture), True, lambda amount: None).by_head == chosen


def test_a_later_run_takes_the_choice_from_the_stored_probe(tiny):
    settings = Settings(model=str(tiny()), strategy="plain", max_tokens=3)
    for _ in range(2):
        with engine_for(settings) as engine:
            list(engine.run(Request.of_text(settings, "Hello")))
            assert engine.target.model.context.cache_order.is_in_effect


def test_the_probe_refuses_it_if_a_bit_changes(rewritable, monkeypatch):
    monkeypatch.setattr(cache_by_head, "_split_into_heads", lambda *tensors: None)
    found = probe(rewritable(), True, lambda amount: None)
    assert (found.by_head, found.bit_exact) == (False, True)
