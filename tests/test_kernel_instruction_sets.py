"""Every instruction set gives the same bits: those that this CPU has, and ARM's under qemu."""

import sys
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from specdec_cli.kernels.catalogue import attention_definition, product_definition
from specdec_cli.kernels.compiler import host_instruction_sets
from specdec_cli.kernels.examples import attention_trial, product_trial
from specdec_cli.kernels.program import Workspace
from tests.emulated_arm import ARM, MISSING_TOOLS, Arena, Executable, build_driver
from tests.kernel_problems import (
    FLOATS,
    QUANTS,
    TYPE_IDS,
    attention,
    attention_parts,
    before_a_guard_page,
    extreme_product,
    needs_an_instruction_set,
    product,
    same_bits,
    solve,
)

pytestmark = needs_an_instruction_set

# A product's format, or those of attention's keys and values.
every_kernel = pytest.mark.parametrize(
    "kernel", [*TYPE_IDS, *(pytest.param((name, name), id=f"attention-{name}") for name in FLOATS)]
)


def problems_for(kernel):
    """Each takes a workspace."""
    if kernel in TYPE_IDS:
        yield partial(product_trial, type_id=TYPE_IDS[kernel])
        yield partial(product, name=kernel, rows=33, blocks=9, inputs=(1, 13))
        yield partial(product, name=kernel, rows=3, blocks=1, inputs=(2, 1), experts=np.int32([[-1, 0], [0, -1]]))
        if kernel in QUANTS:
            yield partial(extreme_product, name=kernel)
        return
    for rows in (1, 2, 9):
        yield partial(attention_trial, type_ids=tuple(map(TYPE_IDS.get, kernel)), rows=rows)
    parts = attention_parts(kernel, rows=23, heads=6, cells=160, widths=(96, 32))
    yield lambda workspace: attention(workspace, kernel, *parts)


def usual_output(make, kernel):
    problem = make(Workspace(1))
    solve(problem, kernel)
    assert problem.is_right
    return problem.output


@pytest.fixture(scope="module")
def arm_driver(tmp_path_factory):
    if MISSING_TOOLS or sys.platform != "linux":
        pytest.skip("running ARM code needs Linux, with qemu-user and binutils-aarch64-linux-gnu")
    return build_driver(tmp_path_factory.mktemp("arm"))


@every_kernel
@pytest.mark.parametrize("isa", host_instruction_sets()[1:], ids=lambda isa: isa.name)
def test_a_slower_instruction_set_gives_the_bits_of_the_fastest(isa, kernel):
    for make in problems_for(kernel):
        assert same_bits(solve(make(Workspace(1, before_a_guard_page)), kernel, isa=isa), usual_output(make, kernel))


@every_kernel
def test_arm_code_gives_the_bits_of_this_cpu(arm_driver, tmp_path, kernel):
    if kernel in TYPE_IDS:
        define = product_definition(ARM, TYPE_IDS[kernel])
    else:
        define = attention_definition(ARM, tuple(map(TYPE_IDS.get, kernel)))
    executable = Executable(tmp_path, arm_driver, define)
    for make in problems_for(kernel):
        with closing(Arena(tmp_path / "arena")) as arena:
            output = executable.solve(make(Workspace(1, arena.allocate)), arena)
        assert same_bits(output, usual_output(make, kernel))
