"""Gives a lone row of a float model the rounding of a wider pass, for less than a second row would cost.

ggml's matrix kernel needs two rows of inputs. Here two rows of weights, a and b, are read as one of twice the length,
and the input x becomes [x, 0] and [0, x]. The zeros change no bit of a·x or b·x. Nothing but the products is doubled,
and longer rows suit the CPU's prefetcher.
"""

import numpy as np
from numpy.typing import NDArray

from specdec_cli.llama.ggml import TYPE_IDS
from specdec_cli.llama.graph import COPY, PRODUCT, Integers, Tensors, new_tensors
from specdec_cli.llama.splicing import F32, FLOAT_BYTES, TILE_ROWS, Splicer, Steps, interleaving

F16, BF16 = TYPE_IDS["f16"], TYPE_IDS["bf16"]
CACHE_LINE = 64
REGISTER_VALUES = 32  # At most.


class RowPairs(Splicer):
    def applies(self, weights: Tensors, widths: Integers) -> NDArray[np.bool_]:
        return np.asarray(np.isin(weights["type"], (F32, F16, BF16)) & (widths == 1))

    def steps(self, weights: Tensors, widths: Integers) -> Steps:
        (lengths, heights), (value_bytes, row_bytes) = weights["ne"][:, :2].T, weights["nb"][:, :2].T
        # Where pairs would not fill the kernel's tiles or its registers, the rows stay single and meet x and 0.
        joined = np.where((heights % (2 * TILE_ROWS) == 0) & (lengths % REGISTER_VALUES == 0), 2, 1)
        input_bytes, pairs = FLOAT_BYTES * lengths, heights // joined
        # x, 0, 0, x. Each length has memory of its own, where the zeros stay. A load across two cache lines is slow.
        zeros = {size: np.zeros(4 * size + CACHE_LINE, np.uint8) for size in set(input_bytes.tolist())}
        inputs_at = np.array([zeros[size].ctypes.data for size in input_bytes.tolist()])
        inputs_at += -inputs_at % CACHE_LINE
        results = np.empty(2 * heights.max(), np.float32)
        sums_at = np.full_like(heights, results.ctypes.data)

        strides = (FLOAT_BYTES, input_bytes, input_bytes)
        first = new_tensors(F32, inputs_at, (lengths, 1, 1), strides, COPY)
        second = new_tensors(F32, inputs_at + 3 * input_bytes, (lengths, 1, 1), strides, COPY, first)
        strides = (FLOAT_BYTES, joined * input_bytes, 2 * joined * input_bytes)
        inputs = new_tensors(F32, inputs_at, (joined * lengths, 2, 1), strides)
        strides = (value_bytes, joined * row_bytes, heights * row_bytes)
        paired = new_tensors(weights["type"], weights["data"], (joined * lengths, pairs, 1), strides)
        strides = (FLOAT_BYTES, FLOAT_BYTES * pairs, 2 * FLOAT_BYTES * pairs)
        sums = new_tensors(F32, sums_at, (pairs, 2, 1), strides, PRODUCT, paired, inputs)

        write, scattered = interleaving(sums_at, joined, pairs, widths)
        kept_alive = (*zeros.values(), results, inputs, paired, scattered)
        return Steps([first, second], sums, write, np.arange(len(weights)), kept_alive)
