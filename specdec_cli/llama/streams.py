"""Reorders the work of a narrow pass, so that the CPU's prefetcher can keep ahead of ggml's matrix kernel.

That kernel reads four rows of weights side by side, and then the next four. A row is a kilobyte or two, so the
prefetcher keeps starting afresh, and the kernel waits for memory. Here the same weights are viewed with a stride, so
that each of the four is a stream, which goes on into the rows that follow it in memory:

    as llama.cpp runs it:     0 1 2 3 | 4 5 6 7 | ...
    in streams of 32 rows:    0 32 64 96 | 1 33 65 97 | ...

Each sum is still made by the same kernel in the same order, and so has the same bits.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from specdec_cli.llama import graph
from specdec_cli.llama.graph import CONCAT, COPY, PRODUCT, Integers, Tensors, addresses_of, new_tensors, read_tensors

F32, Q5_0, Q8_0 = 0, 6, 8
STREAMED_TYPES = (Q5_0, Q8_0)  # The kernel's other types are repacked on loading, and are then read in order.
WIDEST_STREAMED = 12  # A wider pass waits for arithmetic.
TILE_ROWS, TILES_PER_THREAD = 4, 2
ROWS_PER_STREAM = 32
INPUT_BYTES = 400_000  # ggml wants a copy of the inputs for each row of a stream, and they should stay in the L2 cache.
FLOAT_BYTES, BLOCK_BYTES, BLOCK_VALUES = 4, 34, 32  # The kernel takes its inputs in Q8_0 blocks.

Scratch = NDArray[np.uint8]


class Streams:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._plans: dict[bytes, _Plan | None] = {}  # By the products: a few for each width.
        self._scratch = np.empty(0, np.uint8)

    def rewrite(self, addresses: Integers) -> Integers:
        nodes = read_tensors(addresses)
        places = np.flatnonzero(nodes["op"] == PRODUCT)
        key = np.concatenate([[len(nodes)], places, nodes["src"][places, 0], nodes["ne"][places, 1]]).tobytes()
        if key not in self._plans:
            if len(places):
                places = places[_can_stream(nodes[places])]
            self._plans[key] = _Plan(nodes, places, self._threads, self._scratch_of) if len(places) else None
        plan = self._plans[key]
        return plan.apply(nodes, addresses) if plan else addresses

    def _scratch_of(self, size: int) -> Scratch:
        if size > len(self._scratch):
            self._scratch = np.empty(2 * size, np.uint8)
        return self._scratch


def _can_stream(products: Tensors) -> NDArray[np.bool_]:
    """Plain products of a whole matrix of weights, as it lies in the file, with several rows of floats."""
    weights, inputs = map(read_tensors, products["src"][:, :2].T)
    conditions = (
        products["flags"] & graph.COMPUTE > 0,
        ~products["op_params"].any(axis=1),
        (products["ne"][:, 1] > 1) & (products["ne"][:, 2:] == 1).all(axis=1),
        (weights["op"] == graph.NO_OP) & (weights["extra"] == 0) & (weights["ne"][:, 1] % TILE_ROWS == 0),
        (weights["type"][:, None] == STREAMED_TYPES).any(axis=1),
        (inputs["type"] == F32) & (inputs["nb"][:, 0] == FLOAT_BYTES),
    )
    return np.asarray(np.all(conditions, axis=0))


@cache
def _rows_per_stream(height: int, most: int, threads: int) -> int:
    """The most that leave each thread whole tiles, or failing that, whole tiles at all."""
    for unit in (TILE_ROWS * threads, TILE_ROWS):
        for rows in range(most, most // 3, -1):
            if height % (rows * unit) == 0:
                return rows
    return 1


class _Plan:
    """The nodes that stand in for some products. Each array has an entry for each product, or for each of its parts."""

    def __init__(self, nodes: Tensors, places: Integers, threads: int, scratch_of: Callable[[int], Scratch]) -> None:
        weights, widths = read_tensors(nodes["src"][places, 0]), nodes["ne"][places, 1]
        (lengths, heights), (block_bytes, row_bytes) = weights["ne"][:, :2].T, weights["nb"][:, :2].T
        input_row_bytes = lengths // BLOCK_VALUES * BLOCK_BYTES
        input_bytes = input_row_bytes * widths
        most = np.minimum(ROWS_PER_STREAM, INPUT_BYTES // input_bytes)
        rows = np.array(
            [_rows_per_stream(*pair, threads) for pair in zip(heights.tolist(), most.tolist(), strict=True)]
        )
        streams = heights // rows

        # Products run one after another, so they all use the same memory.
        sum_bytes = FLOAT_BYTES * heights * widths
        self._scratch = scratch_of(int((sum_bytes + input_bytes * (rows + 1)).max()))
        sums_at = np.full_like(places, self._scratch.ctypes.data)
        inputs_at = sums_at + sum_bytes

        strides = (BLOCK_BYTES, input_row_bytes, input_bytes)
        self._quantised = new_tensors(Q8_0, inputs_at, (lengths, widths, 1), strides, COPY)
        repeated = new_tensors(Q8_0, inputs_at, (lengths, widths, rows), (*strides[:2], 0))
        copies = new_tensors(Q8_0, inputs_at + input_bytes, (lengths, widths, rows), strides, COPY)
        copies["src"][:, 0] = addresses_of(repeated)

        # A part is a few streams for each thread. ggml takes the first row of each, then the second, and so on.
        per_part = TILE_ROWS * TILES_PER_THREAD * threads
        of, first = np.nonzero(np.arange(0, streams.max(), per_part) < streams[:, None])
        first *= per_part
        count, stream_bytes = np.minimum(per_part, streams[of] - first), (rows * row_bytes)[of]
        parts = new_tensors(
            weights["type"][of],
            weights["data"][of] + first * stream_bytes,
            (lengths[of], count, rows[of]),
            (block_bytes[of], stream_bytes, row_bytes[of]),
        )
        by_input, by_row = FLOAT_BYTES * streams, FLOAT_BYTES * streams * widths
        strides = (FLOAT_BYTES, by_input[of], by_row[of])
        sums = new_tensors(F32, sums_at[of] + FLOAT_BYTES * first, (count, widths[of], rows[of]), strides, PRODUCT)
        sums["src"][:, 0], sums["src"][:, 1] = addresses_of(parts), addresses_of(copies)[of]

        # Back into the weights' order. A concatenation that ends with its first source is ggml's fastest strided copy.
        shape = (rows, streams, widths)
        scattered = new_tensors(F32, sums_at, shape, (by_row, FLOAT_BYTES, by_input))
        strides = (FLOAT_BYTES, FLOAT_BYTES * rows, FLOAT_BYTES * heights)
        self._gathered = new_tensors(F32, sums_at, shape, strides, CONCAT)
        self._gathered["src"][:, :2], self._gathered["op_params"][:, 0] = addresses_of(scattered)[:, None], 3

        self._kept_alive = (repeated, copies, parts, sums, scattered)
        self._places = places
        self._added = np.concatenate([addresses_of(step) for step in (self._quantised, copies, sums, self._gathered)])
        self._kept = np.setdiff1d(np.arange(len(nodes)), places, assume_unique=True)
        self._order = np.concatenate([self._kept, places, places, places[of], places]).argsort(kind="stable")

    def apply(self, nodes: Tensors, addresses: Integers) -> Integers:
        """llama.cpp builds its graph anew for each width, so the tensors and the memory around a product move."""
        self._quantised["src"][:, 0] = nodes["src"][self._places, 1]
        self._gathered["data"] = nodes["data"][self._places]
        return np.concatenate([addresses[self._kept], self._added])[self._order]
