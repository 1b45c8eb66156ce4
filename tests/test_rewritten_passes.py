"""The hook that has llama.cpp compute other nodes in place of its own."""

import signal

import numpy as np
import pytest

from specdec_cli.decoding.model import COMMITTED
from specdec_cli.llama.cpu.lowering import Lowering
from specdec_cli.llama.model import RunPlan
from tests.tiny_zoo import letters

TEXT = list(letters(20).encode())


@pytest.fixture
def model(rewritable):
    return rewritable(kernels="specdec")


@pytest.fixture
def rewrites(monkeypatch):
    """The number of nodes that each left."""
    counts, rewrite = [], Lowering.rewrite

    def counting(self, addresses):
        counts.append(len(nodes := rewrite(self, addresses)))
        return nodes

    monkeypatch.setattr(Lowering, "rewrite", counting)
    return counts


def read_prompt(model):
    return model.prefill(TEXT, lambda amount: None).copy()


def guess(model, width):
    model.extend(TEXT[:width], range(COMMITTED, width - 1), width, width)
    model.commit([])


def test_a_graph_that_llama_cpp_reuses_is_rewritten_once_and_into_one_node(model, rewrites):
    for width in (4, 4, 4, 3, 4):
        guess(model, width)
    assert rewrites == [1, 1, 1]


def test_a_reused_graph_is_rewritten_again_when_the_rewrites_change(model, rewrites):
    for by_head in (False, False, True, True):
        model.start(RunPlan(by_head))
        guess(model, 4)
    assert len(rewrites) == 2


def test_ctrl_c_inside_a_rewritten_pass_arrives_after_it(model, rewrites, monkeypatch, capfd):
    rewrite = Lowering.rewrite
    monkeypatch.setattr(Lowering, "rewrite", lambda *given: signal.raise_signal(signal.SIGINT) or rewrite(*given))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            read_prompt(model)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (len(rewrites), capfd.readouterr().err) == (1, "")


def test_an_error_in_rewriting_is_raised_and_leaves_nothing_half_done(model, monkeypatch):
    expected = read_prompt(model)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Lowering, "rewrite", lambda *given: 1 / 0)
        guess(model, 4)
    assert model.text == []
    assert np.array_equal(read_prompt(model), expected)
