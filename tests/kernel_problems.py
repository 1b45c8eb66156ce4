"""Seeded problems that the kernel tests share. Each is built in the workspace that it is given."""

import ctypes
import mmap

import numpy as np
import pytest

from specdec_cli.kernels.catalogue import catalogue_for
from specdec_cli.kernels.compiler import host_instruction_sets
from specdec_cli.kernels.examples import Attention, Product, dequantize, random_weights
from specdec_cli.kernels.formats import FORMATS, FloatFormat

TYPE_IDS = {format.name: type_id for type_id, format in FORMATS.items()}
FLOATS = [format.name for format in FORMATS.values() if isinstance(format, FloatFormat)]
QUANTS = [name for name in TYPE_IDS if name not in FLOATS]
# Where a block keeps its half floats, if not only at its start.
HALF_SCALES = dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)) | {
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
}

needs_an_instruction_set = pytest.mark.skipif(not host_instruction_sets(), reason="this CPU has no kernels of ours")


def product_parts(name, rows, blocks, inputs, matrices=1):
    """Stored weights, and inputs in an array of the shape `inputs`."""
    length, generator = blocks * FORMATS[TYPE_IDS[name]].block_values, np.random.default_rng([rows, blocks])
    weights = random_weights(TYPE_IDS[name], (matrices, rows, length), generator)
    return weights, generator.standard_normal((*inputs, length), np.float32)


def product(workspace, name, rows, blocks, inputs, matrices=1, experts=None):
    return Product(workspace, TYPE_IDS[name], *product_parts(name, rows, blocks, inputs, matrices), experts)


def extreme_product(workspace, name):
    """Blocks of one repeated byte with a scale of 1, times inputs that all round to 127 or -127."""
    format, blocks = FORMATS[TYPE_IDS[name]], []
    for fill in (0x00, 0xFF, 0x7F, 0x80, 0x77, 0x88):
        blocks.append(np.full(format.block_bytes, fill, np.uint8))
        for place in HALF_SCALES.get(name, (0,)):
            blocks[-1][place : place + 2] = np.float16([1.0]).view(np.uint8)
        if name == "MXFP4":
            blocks[-1][:2] = 127, fill
    weights = np.tile(np.stack(blocks), 9)[None]
    assert np.isfinite(dequantize(TYPE_IDS[name], weights)).all()
    signs = [np.resize(np.float32(pattern), 9 * format.block_values) for pattern in ([1], [-1], [1, -1])]
    return Product(workspace, TYPE_IDS[name], weights, np.stack(signs)[None])


def attention_parts(names, rows=5, heads=4, kv_heads=2, cells=96, widths=(64, 64), slices=1):
    """Queries, a cache, and a causal mask with gaps, in which each row sees at least its own cell."""
    generator = np.random.default_rng([rows, heads, cells])
    cache = [
        random_weights(TYPE_IDS[name], (kv_heads, cells, width), generator)
        for name, width in zip(names, widths, strict=True)
    ]
    own, columns = np.arange(cells - rows, cells)[:, None], np.arange(cells + -cells % 32)
    is_seen = (columns == own) | (columns < own) & (generator.random((slices, rows, len(columns))) < 0.8)
    queries = generator.standard_normal((slices, heads, rows, widths[0]), np.float32)
    return queries, cache, np.where(is_seen, 0, -np.inf).astype(np.float16)


def attention(workspace, names, queries, cache, mask, **options):
    return Attention(workspace, tuple(TYPE_IDS[name] for name in names), queries, cache, mask, **options)


def solve(problem, names, threads=1, isa=None):
    """`names` is a product's format, or the formats of attention's keys and values."""
    catalogue = catalogue_for(isa or host_instruction_sets()[0])
    if isinstance(problem, Product):
        return problem.run(catalogue.scheduler(), catalogue.product(TYPE_IDS[names]), threads)
    return problem.run(catalogue.scheduler(), catalogue.attention(tuple(TYPE_IDS[name] for name in names)), threads)


def same_bits(first, second):
    return np.array_equal(first.view(np.uint32), second.view(np.uint32))


def before_a_guard_page(size):
    """An allocator. Reading or writing one byte too far crashes the tests."""
    usable = size + -size % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE), np.uint8)
    no_access = 0
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + usable), mmap.PAGESIZE, no_access)
    return memory[usable - size : usable]
