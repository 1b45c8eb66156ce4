"""ggml's MUL_MAT and MUL_MAT_ID, as two steps: encode the inputs, then multiply.

Each row of the output has one input and one matrix, such as an expert's. The first step sorts the rows into a group for
each matrix, and lays their records out as [panel][sorted row]. Later products of the same inputs can use it again.
"""

from typing import Any

from specdec_cli.kernels import steps
from specdec_cli.kernels.float_panels import LongRowPanel
from specdec_cli.kernels.formats import FloatFormat, Format
from specdec_cli.kernels.instruction_sets import InstructionSet
from specdec_cli.kernels.language import (
    CACHE_LINE,
    F32,
    I32,
    I64,
    Value,
    Variable,
    constant,
    divide_up,
    loop,
    maximum,
    minimum,
    select,
    stack,
    vector,
    when,
)
from specdec_cli.kernels.layouts import GROUP, Struct, Tensor
from specdec_cli.kernels.panels import ProductPanel
from specdec_cli.kernels.quant_panel import QuantPanel

ENCODED_PER_ITEM = 4096  # Values. Fewer are not worth sharing between threads.
NO_MATRIX = -1  # An expert id that asks for a row of zeros.
_FRACTION_BITS = 12  # Of a prefetcher's pace.


def panel_for(isa: InstructionSet, format: Format) -> ProductPanel:
    return LongRowPanel(isa, format) if isinstance(format, FloatFormat) else QuantPanel(isa, format)


def define(module: Any, panel: ProductPanel) -> None:
    with steps.begin(module, "encode") as (call, _):
        rows = _rows(call.node)
        _sort_rows(call)
        call.step["items"] = minimum(rows, divide_up(rows * call.node.source(1).ne[0], ENCODED_PER_ITEM))
    with steps.work(module, "encode") as (call, item, _):
        _encode(panel, call, item)
    with steps.begin(module, "multiply") as (call, threads):
        call.step["threads"] = threads
        call.step["items"] = call.workspace["group_count"] * divide_up(call.node.ne[0], panel.rows)
    with steps.work(module, "multiply") as (call, item, scratch):
        _multiply(panel, call, item, scratch)


def _rows(node: Tensor) -> Value:
    return node.ne[1] * node.ne[2]


def _group(call: steps.Call, index: Value) -> Struct:
    return Struct(GROUP, call.workspace["groups"] + index * GROUP.itemsize)


def _matrix(node: Tensor, row: Value) -> Value:
    outer, inner = row // node.ne[1], row % node.ne[1]
    matrix = Variable(outer * node.source(0).ne[2] // node.ne[2])
    with when(node.source_address(2).differs(0)):
        ids = node.source(2)
        matrix.value = ids.data.load(I32, outer * ids.nb[1] + inner * ids.nb[0]).to(I64)
    return matrix.value


def _sort_rows(call: steps.Call) -> None:
    """A counting sort. Groups without rows are dropped at the end."""
    node, matrices = call.node, call.node.source(0).ne[2]
    with loop(NO_MATRIX, matrices) as matrix:
        _group(call, matrix - NO_MATRIX)["count"] = 0
    with loop(0, _rows(node)) as row:
        _group(call, _matrix(node, row) - NO_MATRIX)["count"] += 1
    end = Variable(0)
    with loop(NO_MATRIX, matrices) as matrix:
        group = _group(call, matrix - NO_MATRIX)
        end.value += group["count"]
        group["first"] = end.value
    with loop(0, _rows(node)) as row:
        group = _group(call, _matrix(node, row) - NO_MATRIX)
        group["first"] -= 1
        call.workspace["sorted_rows"].store(row, group["first"] * 8)
    kept = Variable(0)
    with loop(NO_MATRIX, matrices) as matrix:
        group, place = _group(call, matrix - NO_MATRIX), _group(call, kept.value)
        place["matrix"], place["first"], place["count"] = matrix, group["first"], group["count"]
        kept.value += (place["count"] > 0).to(I64, signed=False)
    call.workspace["group_count"] = kept.value


def _encode(panel: ProductPanel, call: steps.Call, item: Value) -> None:
    node, inputs, block_values = call.node, call.node.source(1), panel.format.block_values
    records, rows, blocks_per_panel = call.workspace["inputs"], _rows(node), panel.values // block_values
    with loop(*steps.share(rows, item, call.step["items"])) as place:
        row = call.workspace["sorted_rows"].load(I64, place * 8)
        floats = inputs.data + row // node.ne[1] * inputs.nb[2] + row % node.ne[1] % inputs.ne[1] * inputs.nb[1]
        with loop(0, inputs.ne[0] // block_values) as block:
            record = records + (block // blocks_per_panel * rows + place) * panel.record_bytes
            panel.encode(floats + block * (4 * block_values), record, block % blocks_per_panel)


class _Prefetcher:
    """Brings in the next tile while this one is multiplied.

    A tile's rows are short streams side by side, which the CPU's own prefetcher cannot follow. The requests keep pace
    with the work, because the multipliers would idle during a burst, and memory after it.
    """

    def __init__(self, start: Value, size: Value, work: Value) -> None:
        self._start, self._pace = start, (size << _FRACTION_BITS) // maximum(work, 1)
        self._asked, self._due = Variable(0), Variable(0)

    def tick(self, work: int) -> None:
        self._due.value += self._pace * work
        with loop(self._asked.value, self._due.value >> _FRACTION_BITS, CACHE_LINE) as offset:
            (self._start + offset).prefetch()
            self._asked.value = offset + CACHE_LINE


def _next_tile(call: steps.Call, item: Value, tile_end: Value) -> Value:
    """Where this thread will read next: after the last item of its share, in its share of the next weights."""
    step, threads = call.step, call.step["threads"]
    next_thread = divide_up((item + 1) * threads, step["items"])
    ends_share = steps.share(step["items"], next_thread, threads)[0].equals(item + 1) & step["next_weights"].differs(0)
    in_next_weights = step["next_weights"] + steps.share(step["next_weight_bytes"], next_thread - 1, threads)[0]
    return select(ends_share, in_next_weights, tile_end)


def _multiply(panel: ProductPanel, call: steps.Call, item: Value, sums: Value) -> None:
    node, weights, format = call.node, call.node.source(0), panel.format
    tiles, sums_stride, all_sums = divide_up(node.ne[0], panel.rows), 4 * panel.rows, vector(F32, panel.rows)
    group, first_row = _group(call, item // tiles), item % tiles * panel.rows
    matrix, first, count = group["matrix"], group["first"], group["count"]
    height = minimum(node.ne[0] - first_row, panel.rows)
    tile = weights.data + maximum(matrix, 0) * weights.nb[2] + first_row * weights.nb[1]
    row_addresses, unpacked = stack(8 * panel.rows), stack(panel.bytes)
    # A short tile repeats its last row.
    lanes = minimum(constant(vector(I64, panel.rows), list(range(panel.rows))), height - 1)
    row_addresses.store(lanes * weights.nb[1] + tile)
    with loop(0, count) as index:
        sums.store(constant(all_sums, 0.0), index * sums_stride)

    blocks_per_panel, tile_bytes = panel.values // format.block_values, height * weights.nb[1]
    all_blocks = select(matrix.differs(NO_MATRIX), weights.ne[0] // format.block_values, 0)
    prefetcher = _Prefetcher(_next_tile(call, item, tile + tile_bytes), tile_bytes, panel.work(weights.ne[0], count))
    records, panel_stride = call.workspace["inputs"] + first * panel.record_bytes, _rows(node) * panel.record_bytes
    with loop(0, all_blocks, blocks_per_panel) as block:
        blocks = minimum(all_blocks - block, blocks_per_panel)
        panel.unpack(row_addresses, block * format.block_bytes, blocks, unpacked, prefetcher.tick)
        own_records = records + block // blocks_per_panel * panel_stride
        panel.multiply(unpacked, blocks, own_records, count, sums, sums_stride, prefetcher.tick)

    with loop(0, count) as index:
        row = call.workspace["sorted_rows"].load(I64, (first + index) * 8)
        own_sums, outputs = sums + index * sums_stride, node.data + row * node.nb[1] + first_row * 4
        with when(height.equals(panel.rows)):
            outputs.store(own_sums.load(all_sums))
        with when(height < panel.rows), loop(0, height) as lane:
            outputs.store(own_sums.load(F32, lane * 4), lane * 4)
