"""Reorders the work of a narrow pass, so that the CPU's prefetcher can keep ahead of ggml's matrix kernel.

That kernel reads four rows of weights side by side, and then the next four. A row is a kilobyte or two, so the
prefetcher keeps starting afresh, and the kernel waits for memory. Here the same weights are viewed with a stride, so
that each of the four is a stream, which goes on into the rows that follow it in memory:

    as llama.cpp runs it:     0 1 2 3 | 4 5 6 7 | ...
    in streams of 100 rows:   0 100 200 300 | 1 101 201 301 | ...

Each sum is still made by the same kernel in the same order, and so has the same bits.
"""

import mmap
from functools import cache

import numpy as np
from numpy.typing import NDArray

from specdec_cli.llama.ggml import TYPE_IDS
from specdec_cli.llama.graph import PRODUCT, SET_ROWS, Integers, Tensors, addresses_of, new_tensors
from specdec_cli.llama.mirrors import mirrored
from specdec_cli.llama.splicing import F32, FLOAT_BYTES, TILE_ROWS, Splicer, Steps, interleaving

Q5_0, Q8_0 = TYPE_IDS["q5_0"], TYPE_IDS["q8_0"]
STREAMED_TYPES = (Q5_0, Q8_0)  # The kernel's other types are repacked on loading, and are then read in order.
WIDEST_STREAMED = 16  # A wider pass waits for arithmetic.
ROWS_PER_STREAM = 128
TILES_PER_THREAD = 2
BLOCK_BYTES, BLOCK_VALUES = 34, 32  # The kernel takes its inputs in Q8_0 blocks.
_ROW_NUMBERS = np.arange(WIDEST_STREAMED, dtype=np.int32)


class Streams(Splicer):
    def __init__(self, threads: int) -> None:
        super().__init__()
        self._threads = threads
        # Products run one after another, so all use the same memory.
        self._sums = np.empty(0, np.float32)
        self._mirrors: dict[int, NDArray[np.uint8]] = {}  # By the size of one repeat.

    def applies(self, weights: Tensors, widths: Integers) -> NDArray[np.bool_]:
        fills_tiles = np.isin(weights["type"], STREAMED_TYPES) & (weights["ne"][:, 1] % TILE_ROWS == 0)
        return np.asarray(fills_tiles & (widths > 1) & (widths <= WIDEST_STREAMED))

    def steps(self, weights: Tensors, widths: Integers) -> Steps:
        (lengths, heights), (block_bytes, row_bytes) = weights["ne"][:, :2].T, weights["nb"][:, :2].T
        # A part is a few streams for each thread. ggml takes the first row of each, then the second, and so on.
        per_part = TILE_ROWS * TILES_PER_THREAD * self._threads
        longest = np.clip(heights // per_part, 1, ROWS_PER_STREAM).tolist()
        rows = np.array(
            [_rows_per_stream(*limits, self._threads) for limits in zip(heights.tolist(), longest, strict=True)]
        )
        streams = heights // rows
        if (size := (heights * widths).max()) > len(self._sums):
            self._sums = np.empty(2 * size, np.float32)
        sums_at = np.full_like(heights, self._sums.ctypes.data)
        quantise, inputs, row_numbers = self._inputs(lengths, widths, rows)

        of, part = np.nonzero(np.arange(0, streams.max(), per_part) < streams[:, None])
        first, stream_bytes = part * per_part, (rows * row_bytes)[of]
        counts = np.minimum(per_part, streams[of] - first)
        parts = new_tensors(
            weights["type"][of],
            weights["data"][of] + first * stream_bytes,
            (lengths[of], counts, rows[of]),
            (block_bytes[of], stream_bytes, row_bytes[of]),
        )
        strides = (FLOAT_BYTES, FLOAT_BYTES * streams[of], FLOAT_BYTES * (streams * widths)[of])
        sums = new_tensors(
            F32, sums_at[of] + FLOAT_BYTES * first, (counts, widths[of], rows[of]), strides, PRODUCT, parts
        )
        sums["src"][:, 1] = addresses_of(inputs)[of]

        write, scattered = interleaving(sums_at, rows, streams, widths)
        return Steps([quantise], sums, write, of, (self._sums, inputs, row_numbers, parts, scattered))

    def _inputs(self, lengths: Integers, widths: Integers, rows: Integers) -> tuple[Tensors, Tensors, Tensors]:
        """A node that quantises the inputs, the tensor that then holds them, and the node's row numbers.

        ggml wants them repeated, end to end, for each row of a stream. Copies would add a tenth to the pass, so
        the repeats are mirrors, and the rows are padded to whole pages. The kernel reads only a weight row's length.
        """
        unit = np.lcm(BLOCK_BYTES * widths, mmap.PAGESIZE)
        repeat_bytes = -(-lengths // BLOCK_VALUES * BLOCK_BYTES * widths // unit) * unit
        for size in set(repeat_bytes.tolist()) - self._mirrors.keys():
            self._mirrors[size] = mirrored(size, ROWS_PER_STREAM)
        inputs_at = np.array([self._mirrors[size].ctypes.data for size in repeat_bytes.tolist()])
        strides = (BLOCK_BYTES, repeat_bytes // widths, repeat_bytes)
        inputs = new_tensors(Q8_0, inputs_at, (strides[1] // BLOCK_BYTES * BLOCK_VALUES, widths, rows), strides)
        numbers_at, number_bytes = np.full_like(widths, _ROW_NUMBERS.ctypes.data), _ROW_NUMBERS.itemsize
        row_numbers = new_tensors(TYPE_IDS["i32"], numbers_at, (widths, 1, 1), (number_bytes, 0, 0))
        # Unlike a copy, this can quantise into rows that lie apart.
        quantise = new_tensors(Q8_0, inputs_at, (lengths, widths, 1), strides, SET_ROWS)
        quantise["src"][:, 1] = addresses_of(row_numbers)
        return quantise, inputs, row_numbers


@cache
def _rows_per_stream(height: int, most: int, threads: int) -> int:
    """The most that leave each thread whole tiles, or failing that, whole tiles at all."""
    for unit in (TILE_ROWS * threads, TILE_ROWS):
        for rows in range(most, most // 3, -1):
            if height % (rows * unit) == 0:
                return rows
    return 1
