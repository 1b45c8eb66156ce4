"""Products in every format, against numpy on the weights that gguf dequantises."""

import gguf
import numpy as np
import pytest

from specdec_cli.kernels.examples import Product, dequantize
from specdec_cli.kernels.formats import FORMATS
from specdec_cli.kernels.program import Workspace
from tests.kernel_problems import (
    QUANTS,
    TYPE_IDS,
    before_a_guard_page,
    extreme_product,
    needs_an_instruction_set,
    product,
    product_parts,
    same_bits,
    solve,
)

pytestmark = needs_an_instruction_set
every_format = pytest.mark.parametrize("name", TYPE_IDS)

ODD_SHAPES = [(1, 1, 1), (3, 2, 2), (31, 3, 7), (32, 8, 6), (33, 9, 13), (70, 1, 33)]  # Rows, blocks and inputs.


def solved(name, weights, inputs, experts=None, threads=1):
    problem = Product(Workspace(threads), TYPE_IDS[name], weights, inputs, experts)
    solve(problem, name, threads)
    return problem


def test_the_formats_are_those_of_published_files_at_their_ids_and_sizes():
    published = {"Q4_K", "Q5_K", "Q6_K", "Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS", "MXFP4", "F16", "BF16", "F32"}
    assert published <= set(TYPE_IDS)
    for type_id, format in FORMATS.items():
        values, size = gguf.GGML_QUANT_SIZES[kind := gguf.GGMLQuantizationType(type_id)]
        assert kind.name == format.name and format.block_bytes * values == format.block_values * size


@every_format
def test_unit_inputs_give_back_every_weight(name):
    """They survive the rounding of inputs, so no tolerance hides a misplaced bit."""
    weights, inputs = product_parts(name, 35, 2, (1, 1))
    expected = dequantize(TYPE_IDS[name], weights)[0].T
    output = solved(name, weights, np.eye(inputs.shape[-1], dtype=np.float32)[None]).output[0]
    assert (np.abs(output - expected) <= 1e-6 * np.abs(expected).max(axis=0)).all()


@every_format
def test_odd_shapes_that_end_at_the_last_byte_of_a_mapping(name):
    for rows, blocks, inputs in ODD_SHAPES:
        problem = product(Workspace(2, before_a_guard_page), name, rows, blocks, (1, inputs))
        solve(problem, name, threads=2)
        assert problem.is_right, (rows, blocks, inputs)


@every_format
@pytest.mark.parametrize("scale", [1e30, 1e-25])
def test_huge_and_tiny_inputs(name, scale):
    weights, inputs = product_parts(name, 19, 2, (1, 3))
    assert solved(name, weights, inputs * np.float32(scale)).is_right


@every_format
def test_inputs_of_zero_give_zero_and_denormal_ones_next_to_nothing(name):
    weights, inputs = product_parts(name, 19, 2, (1, 2))
    output = solved(name, weights, inputs * np.float32([[0], [1e-42]])).output[0]
    assert not output[0].any() and (np.abs(output[1]) < 1e-30).all()


@pytest.mark.parametrize("name", QUANTS)
def test_the_largest_codes_times_the_largest_inputs_overflow_nothing(name):
    problem = extreme_product(Workspace(1), name)
    error = np.abs(solve(problem, name) - problem.expected)
    assert (error <= 1e-3 * problem.tolerance).all() and problem.expected.any()


@every_format
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_an_input_that_is_not_finite_spoils_its_own_outputs_and_no_others(name, fault):
    weights, inputs = product_parts(name, 19, 3, (1, 3))
    expected = solved(name, weights, inputs).output[0]
    inputs[0, 1, 37] = fault
    with np.errstate(invalid="ignore"):
        output = solved(name, weights, inputs).output[0]
    assert not np.isfinite(output[1]).any() and same_bits(output[::2], expected[::2])


@every_format
@pytest.mark.parametrize("inputs_per_token", [1, 3])
def test_each_row_meets_its_own_expert_and_no_expert_gives_zeros(name, inputs_per_token):
    experts = np.random.default_rng(0).choice(np.int32([-1, 0, 0, 0, 2, 4]), (11, 3))
    problem = product(Workspace(2, before_a_guard_page), name, 37, 2, (11, inputs_per_token), 5, experts)
    output = solve(problem, name, threads=2)
    assert problem.is_right and (output.any(axis=-1) == (experts >= 0)).all()


@pytest.mark.parametrize("name", ["F16", "Q8_0", "Q4_K"])
@pytest.mark.parametrize("matrices", [1, 2, 6])
def test_a_stack_of_matrices_is_broadcast_over_a_stack_of_inputs(name, matrices):
    assert solved(name, *product_parts(name, 21, 2, (6, 5), matrices)).is_right


@every_format
def test_the_bits_of_a_row_depend_on_neither_the_width_nor_the_threads(name):
    weights, inputs = product_parts(name, 133, 9, (1, 33))
    expected = solved(name, weights, inputs).output
    for width in (*range(1, 10), 17, 33):
        output = solved(name, weights, inputs[:, -width:], threads=1 + width % 4).output
        assert same_bits(output, expected[:, -width:]), width


@pytest.mark.parametrize("name", ["F16", "Q8_0", "Q4_K", "MXFP4"])
def test_an_expert_gives_the_bits_of_a_plain_product_however_many_rows_reach_it(name):
    weights, inputs = product_parts(name, 37, 2, (20, 1), matrices=3)
    experts = np.random.default_rng(0).permutation(np.int32([0] + [1] * 7 + [2] * 12))
    output = solved(name, weights, inputs, experts[:, None]).output
    for row, expert in enumerate(experts):
        assert same_bits(output[row], solved(name, weights[[expert]], inputs[[row]]).output[0])
