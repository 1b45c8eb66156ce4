"""Reorders the work of a narrow pass, so that the CPU's prefetcher can keep ahead of ggml's matrix kernel.

That kernel reads four rows of weights side by side, and then the next four. A row is a kilobyte or two, so the
prefetcher keeps starting afresh, and the kernel waits for memory. Here the same weights are viewed with a stride, so
that each of the four is a stream, which goes on into the rows that follow it in memory:

    as llama.cpp runs it:     0 1 2 3 | 4 5 6 7 | ...
    in streams of 32 rows:    0 32 64 96 | 1 33 65 97 | ...

Each sum is still made by the same kernel in the same order, and so has the same bits.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from specdec_cli.llama.ggml import TYPE_IDS
from specdec_cli.llama.graph import COPY, PRODUCT, Integers, Tensors, addresses_of, new_tensors
from specdec_cli.llama.splicing import F32, FLOAT_BYTES, TILE_ROWS, Splicer, Steps, interleaving

Q5_0, Q8_0 = TYPE_IDS["q5_0"], TYPE_IDS["q8_0"]
STREAMED_TYPES = (Q5_0, Q8_0)  # The kernel's other types are repacked on loading, and are then read in order.
WIDEST_STREAMED = 12  # A wider pass waits for arithmetic.
ROWS_PER_STREAM = 32
TILES_PER_THREAD = 2
INPUT_BYTES = 400_000  # ggml wants a copy of the inputs for each row of a stream, and they should stay in the L2 cache.
BLOCK_BYTES, BLOCK_VALUES = 34, 32  # The kernel takes its inputs in Q8_0 blocks.


class Streams(Splicer):
    def __init__(self, threads: int) -> None:
        super().__init__()
        self._threads = threads
        self._scratch = np.empty(0, np.uint8)  # Products run one after another, so all use the same.

    def applies(self, weights: Tensors, widths: Integers) -> NDArray[np.bool_]:
        return np.asarray(
            np.isin(weights["type"], STREAMED_TYPES) & (weights["ne"][:, 1] % TILE_ROWS == 0) & (widths > 1)
        )

    def steps(self, weights: Tensors, widths: Integers) -> Steps:
        (lengths, heights), (block_bytes, row_bytes) = weights["ne"][:, :2].T, weights["nb"][:, :2].T
        input_row_bytes = lengths // BLOCK_VALUES * BLOCK_BYTES
        input_bytes, sum_bytes = input_row_bytes * widths, FLOAT_BYTES * heights * widths
        limits = zip(heights.tolist(), np.minimum(ROWS_PER_STREAM, INPUT_BYTES // input_bytes).tolist(), strict=True)
        rows = np.array([_rows_per_stream(height, most, self._threads) for height, most in limits])
        streams = heights // rows
        if (size := (sum_bytes + input_bytes * (rows + 1)).max()) > len(self._scratch):
            self._scratch = np.empty(2 * size, np.uint8)
        sums_at = np.full_like(heights, self._scratch.ctypes.data)
        inputs_at = sums_at + sum_bytes

        strides = (BLOCK_BYTES, input_row_bytes, input_bytes)
        quantise = new_tensors(Q8_0, inputs_at, (lengths, widths, 1), strides, COPY)
        repeated = new_tensors(Q8_0, inputs_at, (lengths, widths, rows), (*strides[:2], 0))
        copies = new_tensors(Q8_0, inputs_at + input_bytes, (lengths, widths, rows), strides, COPY, repeated)

        # A part is a few streams for each thread. ggml takes the first row of each, then the second, and so on.
        per_part = TILE_ROWS * TILES_PER_THREAD * self._threads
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
        sums["src"][:, 1] = addresses_of(copies)[of]

        write, scattered = interleaving(sums_at, rows, streams, widths)
        return Steps(quantise, copies, sums, write, of, (self._scratch, repeated, parts, scattered))


@cache
def _rows_per_stream(height: int, most: int, threads: int) -> int:
    """The most that leave each thread whole tiles, or failing that, whole tiles at all."""
    for unit in (TILE_ROWS * threads, TILE_ROWS):
        for rows in range(most, most // 3, -1):
            if height % (rows * unit) == 0:
                return rows
    return 1
