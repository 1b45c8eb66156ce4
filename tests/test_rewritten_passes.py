"""A pass whose products are rewritten, against the same pass as llama.cpp runs it."""

import ctypes
import gc
import mmap
import platform
import signal
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from specdec_cli.decoding.model import COMMITTED
from specdec_cli.llama import ggml, graph, mirrors, streams
from specdec_cli.llama.library import llama_cpp
from specdec_cli.llama.probe import probe
from tests.tiny_models import ARCHITECTURES
from tests.tiny_zoo import letters

TEXT = list(letters(90).encode())

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or b"AMX" in llama_cpp.llama_print_system_info() or not mirrors.ARE_POSSIBLE,
    reason="weights are repacked here, or there are no mirrors",
)


@pytest.fixture
def added_nodes(monkeypatch):
    counts, rewrite = [], streams.Streams.rewrite

    def counting(self, addresses):
        nodes = rewrite(self, addresses)
        counts.append(len(nodes) - len(addresses))
        return nodes

    monkeypatch.setattr(streams.Streams, "rewrite", counting)
    return counts


def rewrite_with(model, rewrite):
    model.context.streams = SimpleNamespace(rewrite=rewrite)


def logits_of(model, streamed, widths):
    """Passes of these widths in turn. Every other one asks for the last row alone, as a draft does."""
    model.streamed = streamed
    model.prefill(TEXT[:20], lambda amount: None)
    rows = []
    for turn, width in enumerate(min(width, model.max_width) for width in widths):
        tokens = TEXT[turn : turn + width]
        rows.append(model.extend(tokens, range(COMMITTED, width - 1), width, 1 if turn % 2 else width).copy())
        model.commit(range(width))
    return np.concatenate(rows)


def test_a_tensor_is_as_large_as_ggml_says():
    object_header = 32
    assert graph.TENSOR.itemsize == ggml._bind("ggml_tensor_overhead", ctypes.c_size_t)() - object_header


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("threads", [1, 2])
def test_streams_change_no_bit(rewritable, added_nodes, architecture, threads):
    model, widths = rewritable(architecture, threads), [*range(1, 18), 4, 4, 4, 2, 7, 4]
    assert np.array_equal(logits_of(model, True, widths), logits_of(model, False, widths))
    assert (max(added_nodes) > 0) == any(
        tensor.type == streams.Q8_0 for tensor in model.weights.header.tensors.values()
    )


@pytest.mark.parametrize("options", [{"weights": "Q5_0"}, {"padding": 1}, {"padding": 4}])
def test_streams_change_no_bit_with_other_types_and_sizes(rewritable, added_nodes, options):
    model = rewritable(threads=2, **options)
    assert np.array_equal(logits_of(model, True, [2, 5, 4]), logits_of(model, False, [2, 5, 4]))
    assert min(added_nodes) > 0


@pytest.mark.parametrize(("threads", "rows"), [(3, 128), (5, 2), (16, 128), (2, 1)])
def test_streams_need_not_divide_evenly_among_the_threads(rewritable, added_nodes, monkeypatch, threads, rows):
    monkeypatch.setattr(streams, "ROWS_PER_STREAM", rows)
    model = rewritable()
    rewrite_with(model, streams.Streams(threads).rewrite)
    assert np.array_equal(logits_of(model, True, [2, 5, 4]), logits_of(model, False, [2, 5, 4]))
    assert min(added_nodes) > 0


def test_a_pass_runs_unstreamed_where_memory_cannot_be_mirrored(rewritable, added_nodes, monkeypatch):
    monkeypatch.setattr(mirrors._LIBC, "memfd_create", lambda name, flags: -1)
    model = rewritable()
    assert np.array_equal(logits_of(model, True, [4, 4]), logits_of(model, False, [4, 4]))
    assert set(added_nodes) == {0}


def test_a_mirror_repeats_what_is_written_and_goes_with_its_array():
    def mappings():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("memfd:specdec")

    before = mappings()
    mirror = mirrors.mirrored(mmap.PAGESIZE, 5)
    ctypes.memset(mirror.ctypes.data + 3, 7, 1)
    assert mirror.nonzero()[0].tolist() == list(range(3, 5 * mmap.PAGESIZE, mmap.PAGESIZE))
    assert mappings() == before + 5
    del mirror
    assert mappings() == before


def test_a_graph_that_llama_cpp_reuses_is_rewritten_once(rewritable, added_nodes):
    model = rewritable()
    model.streamed = True
    model.prefill(TEXT[:20], lambda amount: None)
    for width in (4, 4, 4, 3, 4):
        model.extend(TEXT[:width], range(COMMITTED, width - 1), width, width)
        model.commit([])
    assert len(added_nodes) == 3


def test_a_reused_graph_is_rewritten_again_when_the_rewrites_change(rewritable, added_nodes):
    model = rewritable()
    model.by_head = True
    for model.streamed in (False, True):
        model.extend(TEXT[:4], range(COMMITTED, 3), 4, 4)
        model.commit([])
    assert len(added_nodes) == 1


@pytest.mark.parametrize("weights", ["F16", "BF16", "F32"])
@pytest.mark.parametrize("architecture", ["llama", "gemma3", "moe"])  # The last has a router too small to pair.
def test_a_paired_row_has_the_bits_of_a_padded_one(rewritable, architecture, weights):
    model = rewritable(architecture, threads=2, weights=weights)
    model.prefill(TEXT[:20], lambda amount: None)
    for token in TEXT[20:50]:
        padded = model.extend([token], [COMMITTED], 2, 1).copy()
        model.commit([])
        model.paired = True
        assert np.array_equal(model.extend([token], [COMMITTED], 1, 1), padded)
        model.commit([0])


@pytest.mark.parametrize(("exact", "can_pair", "narrowest"), [(True, True, 1), (True, False, 2), (False, True, 1)])
def test_the_probe_pairs_float_rows_for_the_same_text_or_else_pads_them(rewritable, exact, can_pair, narrowest):
    model = rewritable(weights="F16")
    if not can_pair:
        model.context.rewriter = None
    found = probe(model, exact, lambda amount: None)
    assert (found.paired, found.costs.widths[0], found.bit_exact) == (exact and can_pair, narrowest, exact)


def test_the_probe_does_not_trust_a_lone_bf16_row_that_agrees_by_chance(rewritable):
    model = rewritable(
        threads=2, weights="BF16", padding=1
    )  # An odd vocabulary keeps the last layer's kernel the same.
    assert probe(model, True, lambda amount: None).paired


def test_ctrl_c_inside_a_rewritten_pass_arrives_after_it(rewritable, capfd):
    model, rewritten = rewritable(), []

    def interrupted(addresses):
        signal.raise_signal(signal.SIGINT)
        rewritten.append(len(addresses))
        return addresses

    rewrite_with(model, interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            logits_of(model, True, [4])
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (len(rewritten), capfd.readouterr().err) == (1, "")


def test_an_error_in_rewriting_is_raised_and_leaves_nothing_half_done(rewritable):
    model = rewritable()
    expected = logits_of(model, False, [4])
    rewrite_with(model, lambda addresses: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        logits_of(model, True, [4])
    assert model.text == []
    assert np.array_equal(logits_of(model, True, [4]), expected)


@pytest.mark.parametrize(
    ("delays", "spoils", "chosen"),
    [([-1], False, True), ([0], False, True), ([1], False, False), ([-1], True, False), ([1, 1, 1, -1], False, True)],
)
def test_the_probe_takes_streams_if_they_agree_and_are_not_slower(rewritable, monkeypatch, delays, spoils, chosen):
    model, now, delay = rewritable(), [0.0], cycle(delays)
    extend = model.extend

    def timed(*arguments):
        now[0] += 2 + (next(delay) if model.streamed else 0)
        return extend(*arguments) + (spoils and model.streamed)

    monkeypatch.setattr(model, "extend", timed)
    monkeypatch.setattr("specdec_cli.llama.probe.time.perf_counter", lambda: now[0])
    found = probe(model, True, lambda amount: None)
    assert (found.streamed, model.streamed, found.bit_exact) == (chosen, chosen, True)
