"""ggml's FLASH_ATTN_EXT, as two products of float panels with a softmax between them.

An item is a batch of queries that share a KV head: the grouped heads of consecutive rows. Each key and value is read
once for all of them. A query's result depends only on the cells that it sees, in their order: the peak and the total of
its softmax are exact, and a masked cell adds an exact zero to the values' sum.
"""

import math
from typing import Any

from specdec_cli.kernels import steps
from specdec_cli.kernels.float_panels import ShortRowPanel
from specdec_cli.kernels.formats import FLOAT_BLOCK, FloatFormat
from specdec_cli.kernels.functions import exp, tanh
from specdec_cli.kernels.instruction_sets import InstructionSet
from specdec_cli.kernels.language import (
    CACHE_LINE,
    F16,
    F32,
    I16,
    I32,
    I64,
    Value,
    Variable,
    constant,
    divide_up,
    loop,
    maximum,
    minimum,
    reduce,
    select,
    stack,
    vector,
    when,
)
from specdec_cli.kernels.layouts import Tensor

SPAN = FLOAT_BLOCK  # Cells, and a head's dimensions, are taken this many at a time.
SPAN_BYTES = 4 * SPAN
MOST_QUERIES, FEWEST_QUERIES = 64, 8  # In a batch. A long context gets fewer, so that their scores fit in SCORE_BYTES.
SCORE_BYTES = 2 << 20
MASKED = -0x400  # The bits of a half float's minus infinity.
TOTAL_UNIT = 2.0**-30  # The softmax's total is a whole number of these.
SPANS_AHEAD = 2  # How far to prefetch.
_FLOATS = vector(F32, SPAN)


def scratch_bytes(cells: int, key_width: int, value_width: int) -> int:
    return max(SCORE_BYTES, 4 * FEWEST_QUERIES * cells) + 4 * MOST_QUERIES * (key_width + value_width + 1)


def define(module: Any, isa: InstructionSet, keys: FloatFormat, values: FloatFormat) -> None:
    with steps.begin(module, "attend") as (call, threads):
        queries, kv_heads, cells = call.node.source(0), call.node.source(1).ne[2], call.node.source(3).ne[0]
        per_head, heads = queries.ne[1] * queries.ne[2] // kv_heads, kv_heads * queries.ne[3]
        most = minimum(maximum(cells.like(SCORE_BYTES // 4) // cells, FEWEST_QUERIES), MOST_QUERIES)
        batches = maximum(divide_up(per_head, most), minimum(divide_up(threads, heads), per_head))
        call.step["items"] = heads * batches
    with steps.work(module, "attend") as (call, item, scratch):
        batch = _Batch(call, item, scratch)
        _score(batch, ShortRowPanel(isa, keys, SPAN))
        with loop(0, batch.count) as query:
            _softmax(batch, query)
        _weigh(batch, ShortRowPanel(isa, values, SPAN))


class _Batch:
    """One item's queries, the columns of the mask that any of them sees, and their places in the scratch memory."""

    def __init__(self, call: steps.Call, item: Value, scratch: Value) -> None:
        self.node = node = call.node
        self.queries, self.keys, self.values, self.mask = (node.source(index) for index in range(4))
        kv_heads, slices = self.keys.ne[2], self.queries.ne[3]
        batches = call.step["items"] // (kv_heads * slices)
        self.group_size = self.queries.ne[2] // kv_heads
        self.kv_head, self.slice = item // batches // slices, item // batches % slices
        self.first, end = steps.share(self.queries.ne[1] * self.group_size, item % batches, batches)
        self.count = end - self.first
        self._find_visible_columns()
        # The first three are laid out as [span][query][value].
        self.span_stride = self.count * SPAN_BYTES
        self.records = scratch
        self.results = self.records + self.queries.ne[0] // SPAN * self.span_stride
        self._scores = self.results + self.values.ne[0] // SPAN * self.span_stride
        self.reciprocals = self.scores(self.end_column)

    def row(self, query: Value) -> Value:
        return (self.first + query) // self.group_size

    def head(self, query: Value) -> Value:
        return self.kv_head * self.group_size + (self.first + query) % self.group_size

    def mask_of(self, row: Value) -> Value:
        return self.mask.data + row * self.mask.nb[1] + self.slice % self.mask.ne[3] * self.mask.nb[3]

    def scores(self, column: Value) -> Value:
        return self._scores + (column - self.first_column) // SPAN * self.span_stride

    def locate(self, cache: Tensor, column: Value, addresses: Value) -> None:
        """Lists the keys or values of a span of columns. Those past the last visible one, being padding, repeat it."""
        columns = constant(vector(I32, SPAN), list(range(SPAN))) + column.to(I32)
        cells = Variable(minimum(columns, self._last_visible.to(I32)))
        with when(self.node.source_address(5).differs(0)):  # llama.cpp lists the cell of each column.
            lists = self.node.source(5)
            listed = lists.data + self.slice * lists.nb[1]
            in_span = listed.load(columns.type, minimum(column, self.end_column - SPAN) * 4)
            cells.value = select(in_span < 0, in_span.like(listed.load(I32, self._last_visible * 4)), in_span)
        addresses.store(cells.value.to(I64) * cache.nb[1] + (cache.data + self.kv_head * cache.nb[2]))

    def _find_visible_columns(self) -> None:
        lanes = constant(vector(I32, SPAN), list(range(SPAN)))
        first, last = Variable(lanes.like(2**31 - 1)), Variable(lanes.like(-1))
        with loop(0, self.mask.ne[0], SPAN) as column:
            differences = Variable(constant(vector(I16, SPAN), 0))
            with loop(self.row(column.like(0)), self.row(self.count - 1) + 1) as row:
                differences.value |= self.mask_of(row).load(vector(I16, SPAN), column * 2) ^ MASKED
            is_seen, columns = differences.value.differs(0), lanes + column.to(I32)
            first.value = select(is_seen, minimum(first.value, columns), first.value)
            last.value = select(is_seen, columns, last.value)
        self._last_visible = reduce(last.value, maximum).to(I64)
        self.end_column = (self._last_visible + SPAN) // SPAN * SPAN
        self.first_column = minimum(reduce(first.value, minimum).to(I64) // SPAN * SPAN, self.end_column)


class _Prefetcher:
    """Brings in a later span's keys or values, one cell at a time."""

    def __init__(self, batch: _Batch, cache: Tensor, column: Value, format: FloatFormat) -> None:
        self._addresses, self._cell, self._bytes = stack(8 * SPAN), Variable(0), cache.ne[0] * format.value_bytes
        batch.locate(cache, column + SPANS_AHEAD * SPAN, self._addresses)

    def tick(self, work: int = 0) -> None:
        with when(self._cell.value < SPAN):
            address = self._addresses.load(I64, self._cell.value * 8)
            with loop(0, self._bytes, CACHE_LINE) as offset:
                (address + offset).prefetch()
            self._cell.value += 1

    def catch_up(self) -> None:
        with loop(self._cell.value, SPAN):
            self.tick()


def _score(batch: _Batch, panel: ShortRowPanel) -> None:
    queries, addresses, unpacked, one = batch.queries, stack(8 * SPAN), stack(panel.bytes), constant(I64, 1)
    spans = queries.ne[0] // SPAN
    with loop(0, batch.count) as query, loop(0, spans) as span:
        start = queries.data + batch.row(query) * queries.nb[1] + batch.head(query) * queries.nb[2]
        floats = start.load(_FLOATS, batch.slice * queries.nb[3] + span * SPAN_BYTES) * batch.node.parameter(0)
        batch.records.store(floats, span * batch.span_stride + query * SPAN_BYTES)
    with loop(batch.first_column, batch.end_column, SPAN) as column:
        batch.locate(batch.keys, column, addresses)
        prefetcher = _Prefetcher(batch, batch.keys, column, panel.format)
        _clear(batch.scores(column), batch.count)
        with loop(0, SPAN, panel.rows) as cell, loop(0, spans) as span:
            panel.unpack(addresses + cell * 8, span * panel.format.block_bytes, one, unpacked, prefetcher.tick)
            records, sums = batch.records + span * batch.span_stride, batch.scores(column) + cell * 4
            panel.multiply(unpacked, one, records, batch.count, sums, SPAN_BYTES, prefetcher.tick)
        prefetcher.catch_up()


def _softmax(batch: _Batch, query: Value) -> None:
    """Leaves each weight in the place of its score, and the reciprocal of their total beside them."""
    mask, soft_cap = batch.mask_of(batch.row(query)), batch.node.parameter(2)
    sink = Variable(constant(F32, -math.inf))  # A score that takes part in the total, and has no value.
    with when(batch.node.source_address(4).differs(0)):
        sink.value = batch.node.source(4).data.load(F32, batch.head(query) * 4)
    peaks = Variable(maximum(sink.value, -3e38).broadcast(SPAN))
    with loop(batch.first_column, batch.end_column, SPAN) as column:
        place, bias = batch.scores(column) + query * SPAN_BYTES, mask.load(vector(I16, SPAN), column * 2)
        with when(soft_cap.differs(0.0)):
            place.store(tanh(place.load(_FLOATS) / soft_cap) * soft_cap)
        scores = select(bias.differs(MASKED), place.load(_FLOATS) + bias.view(F16).to(F32), -math.inf)
        place.store(scores)
        peaks.value = maximum(scores, peaks.value)
    peak, totals = reduce(peaks.value, maximum), Variable(constant(vector(I64, SPAN // 2), 0))
    with loop(batch.first_column, batch.end_column, SPAN) as column:
        place = batch.scores(column) + query * SPAN_BYTES
        weights = exp(place.load(_FLOATS) - peak)
        place.store(weights)
        pairs = _in_units(weights).view(I64)
        totals.value += (pairs >> 32) + (pairs & 0xFFFFFFFF)
    of_sink = reduce(_in_units(exp((sink.value - peak).broadcast(1))), maximum).to(I64)
    total = (reduce(totals.value, Value.__add__) + of_sink).to(F32) * TOTAL_UNIT
    batch.reciprocals.store(select(total > 0.0, total.like(1.0) / total, 0.0), query * 4)


def _in_units(weights: Value) -> Value:
    return (minimum(weights, 1.0) * (1 / TOTAL_UNIT)).to(I32)


def _weigh(batch: _Batch, panel: ShortRowPanel) -> None:
    """Here a panel's lanes are dimensions and its values are cells, so it needs no transposing."""
    node, format, addresses, unpacked = batch.node, panel.format, stack(8 * SPAN), stack(panel.bytes)
    width, stored = batch.values.ne[0], vector(I16 if format.value_bytes == 2 else I32, panel.rows)
    _clear(batch.results, width // SPAN * batch.count)
    with loop(batch.first_column, batch.end_column, SPAN) as column:
        batch.locate(batch.values, column, addresses)
        prefetcher = _Prefetcher(batch, batch.values, column, format)
        with loop(0, width, panel.rows) as dimension:
            with loop(0, SPAN, 4) as first:
                prefetcher.tick()
                for cell in (first + index for index in range(4)):
                    values = addresses.load(I64, cell * 8).load(stored, dimension * format.value_bytes)
                    unpacked.store(format.widen(values), cell * panel.value_bytes)
            sums = batch.results + dimension // SPAN * batch.span_stride + dimension % SPAN * 4
            weights, one = batch.scores(column), column.like(1)
            panel.multiply(unpacked, one, weights, batch.count, sums, SPAN_BYTES, prefetcher.tick)
        prefetcher.catch_up()
    with loop(0, batch.count) as query, loop(0, width // SPAN) as span:
        sums = batch.results.load(_FLOATS, span * batch.span_stride + query * SPAN_BYTES)
        outputs = node.data + batch.head(query) * node.nb[1] + batch.row(query) * node.nb[2] + batch.slice * node.nb[3]
        outputs.store(sums * batch.reciprocals.load(F32, query * 4), span * SPAN_BYTES)


def _clear(address: Value, spans: Value) -> None:
    with loop(0, spans) as span:
        address.store(constant(_FLOATS, 0.0), span * SPAN_BYTES)
