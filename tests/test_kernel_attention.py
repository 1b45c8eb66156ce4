"""Attention, against numpy."""

import numpy as np
import pytest

from specdec_cli.kernels.program import Workspace
from tests.kernel_problems import (
    FLOATS,
    attention,
    attention_parts,
    before_a_guard_page,
    needs_an_instruction_set,
    same_bits,
    solve,
)

pytestmark = needs_an_instruction_set

HALVES = ("F16", "F16")
every_cache = pytest.mark.parametrize("names", [*zip(FLOATS, FLOATS, strict=True), ("BF16", "F16")], ids="-".join)


def solved(queries, cache, mask, names=HALVES, threads=1, **options):
    problem = attention(Workspace(threads, before_a_guard_page), names, queries, cache, mask, **options)
    solve(problem, names, threads)
    return problem


@every_cache
@pytest.mark.parametrize(
    "shape",
    [
        {"rows": 1, "heads": 1, "kv_heads": 1, "cells": 32, "widths": (32, 32)},
        {"rows": 1, "heads": 9, "kv_heads": 3},
        {"rows": 7, "heads": 8, "kv_heads": 1, "widths": (128, 128)},
        {"rows": 70, "heads": 3, "kv_heads": 3, "cells": 288},
        {"rows": 3, "widths": (96, 32), "slices": 2},
        {"rows": 33, "heads": 2, "kv_heads": 1, "cells": 8320, "widths": (32, 32)},  # Too long for a full batch.
    ],
    ids=["least", "one row", "one group", "a prompt", "slices", "long"],
)
def test_grouped_heads_on_a_cache_that_ends_at_the_last_byte_of_a_mapping(names, shape):
    assert solved(*attention_parts(names, **shape), names, threads=2).is_right


@pytest.mark.parametrize("options", [{"sinks": np.float32([-30, 0, 3, 30])}, {"soft_cap": 0.5}, {"soft_cap": 50.0}])
def test_sinks_and_a_soft_cap(options):
    parts = attention_parts(HALVES)
    problem = solved(*parts, **options)
    assert problem.is_right and not same_bits(problem.output, solved(*parts).output)


def test_a_mask_may_add_to_the_scores():
    queries, cache, mask = attention_parts(HALVES)
    assert solved(queries, cache, mask + np.linspace(-4, 4, 96, dtype=np.float16)).is_right


def test_scores_too_large_for_exp_pick_out_one_value():
    queries, cache, mask = attention_parts(HALVES, heads=1, kv_heads=1)
    keys, values = (part[0].view(np.float16).astype(np.float32) for part in cache)
    with np.errstate(all="ignore"):
        output = solved(queries * 1e6, cache, mask).output
    assert np.array_equal(output[0, :, 0], values[(queries[0, 0] @ keys.T + mask[0]).argmax(axis=-1)])


@pytest.mark.parametrize("hidden", [[2], [0, 1, 2, 3, 4]])
@pytest.mark.parametrize("sinks", [None, np.ones(4, np.float32)])
def test_a_row_that_sees_nothing_gives_zeros(hidden, sinks):
    queries, cache, mask = attention_parts(HALVES)
    mask[0, hidden] = -np.inf
    problem = solved(queries, cache, mask, sinks=sinks)
    assert problem.is_right and not problem.output[0, hidden].any()


def test_a_query_that_is_not_a_number_spoils_its_own_output_and_no_other():
    queries, cache, mask = attention_parts(HALVES)
    queries[0, 1, 2, 40] = np.nan
    assert np.argwhere(np.isnan(solved(queries, cache, mask).output).any(axis=-1)).tolist() == [[0, 2, 1]]


@every_cache
def test_listed_cells_give_the_bits_of_the_same_cells_in_order(names):
    """The list is padded with -1."""
    queries, cache, mask = attention_parts(names, slices=2)
    mask[..., 70:] = -np.inf
    order = np.random.default_rng(0).permutation(96)
    cells = np.tile(np.where(np.arange(96) < 70, order.argsort(), -1).astype(np.int32), (2, 1))
    listed = solved(queries, [part[:, order] for part in cache], mask, names, cells=cells)
    assert listed.is_right and same_bits(listed.output, solved(queries, cache, mask, names).output)


@every_cache
def test_gaps_in_the_cache_change_no_bit(names):
    queries, cache, mask = attention_parts(names)
    _, wide_cache, _ = attention_parts(names, cells=320)
    places = np.sort(np.random.default_rng(0).choice(np.r_[45:130, 200:290], 96, replace=False))
    wide_mask = np.full((1, 5, 320), -np.inf, np.float16)
    wide_mask[..., places], wide_cache[0][:, places], wide_cache[1][:, places] = mask, *cache
    assert same_bits(solved(queries, wide_cache, wide_mask, names).output, solved(queries, cache, mask, names).output)


def test_rubbish_in_the_cells_after_the_text_changes_no_bit():
    queries, cache, mask = attention_parts(HALVES)
    mask[..., 70:] = -np.inf
    expected = solved(queries, cache, mask).output
    for part in cache:
        part.view(np.float16)[:, 70:] = np.nan
    assert same_bits(solved(queries, cache, mask).output, expected)


@every_cache
def test_the_bits_of_a_row_depend_on_neither_the_width_nor_the_threads(names):
    queries, cache, mask = attention_parts(names, rows=70, cells=128)
    expected = solved(queries, cache, mask, names).output
    for width in (*range(1, 10), 17, 33):
        rows = slice(width, 2 * width)
        output = solved(queries[:, :, rows], cache, mask[:, rows], names, threads=1 + width % 5).output
        assert same_bits(output, expected[:, rows]), width
