"""The panels of F32, F16 and BF16: one for the short rows of a cache, and one for the long rows of weights."""

from itertools import product

from specdec_cli.kernels.formats import FloatFormat
from specdec_cli.kernels.instruction_sets import InstructionSet
from specdec_cli.kernels.language import (
    F32,
    I16,
    I32,
    I64,
    Value,
    Variable,
    constant,
    fma,
    loop,
    shuffle,
    stack,
    vector,
)
from specdec_cli.kernels.panels import TILE_VECTORS, ProductPanel, Tick, TransposedPanel
from specdec_cli.kernels.rows import Block

PARTIAL_SUMS = 16  # Of a long dot product, on every instruction set.


class ShortRowPanel(TransposedPanel):
    """For each value, a vector for each column of the tile. A record is plain floats."""

    format: FloatFormat

    def __init__(self, isa: InstructionSet, format: FloatFormat, values: int) -> None:
        super().__init__(isa, format)
        self.values, self.record_bytes = values, 4 * values
        self.value_bytes = TILE_VECTORS * self.vector_bytes
        self.bytes = values * self.value_bytes
        self.most_inputs = min(8, (isa.registers - 4) // TILE_VECTORS)

    def _unpack_block(self, source: Block, block: Value, panel: Value, tick: Tick) -> None:
        start = panel + block * (self.format.block_values * self.value_bytes)
        for index, floats in enumerate(self.format.unpack(source)):
            start.store(floats, index * self.value_bytes)
            if index % 8 == 0:
                tick(8)

    def _multiply(self, panel: Value, blocks: Value, records: list[Value], sums: list[Value], tick: Tick) -> None:
        totals, unrolled = self._load_sums(sums), 4
        with loop(0, blocks * self.format.block_values, unrolled) as first:
            tick(unrolled * TILE_VECTORS * len(records))
            for index in range(unrolled):
                weights = self._load_vectors(panel + first * self.value_bytes + index * self.value_bytes)
                for record, row in zip(records, totals, strict=True):
                    value = (record + first * 4).load(F32, 4 * index).broadcast(self.isa.lanes)
                    for column, total in zip(weights, row, strict=True):
                        total.value = fma(column, value, total.value)
        self._store_sums(sums, totals)


class LongRowPanel(ProductPanel):
    """Only the addresses of the tile's rows, since transposing floats would cost more than reading them from memory.

    So here alone, lanes share an output. Value i of a panel goes to partial sum i % PARTIAL_SUMS, and those are added
    up in one order. A record is plain floats.
    """

    format: FloatFormat
    values = encoding = 1024
    record_bytes = 4 * values
    most_inputs = 6

    def __init__(self, isa: InstructionSet, format: FloatFormat) -> None:
        super().__init__(isa, format)
        self.bytes = 8 * self.rows

    def encode(self, floats: Value, record: Value, block: Value) -> None:
        record.store(floats.load(vector(F32, self.format.block_values)), block * (4 * self.format.block_values))

    def work(self, values: Value, inputs: Value) -> Value:
        return values // self.format.block_values * (self.rows * PARTIAL_SUMS // self.isa.lanes) * inputs

    def unpack(self, row_addresses: Value, offset: Value, blocks: Value, panel: Value, tick: Tick) -> None:
        panel.store(row_addresses.load(vector(I64, self.rows)) + offset)

    def _multiply(self, panel: Value, blocks: Value, records: list[Value], sums: list[Value], tick: Tick) -> None:
        height = 4 if 4 * (len(records) + 1) < self.isa.registers else 2
        partials = [stack(4 * height * PARTIAL_SUMS) for _ in records]
        with loop(0, self.rows, height) as first:
            rows = [(panel + first * 8).load(I64, 8 * row) for row in range(height)]
            with loop(0, PARTIAL_SUMS, self.isa.lanes) as lane:
                totals = self._sweep(rows, records, lane, blocks, tick)
                for (address, own_totals), row in product(zip(partials, totals, strict=True), range(height)):
                    (address + lane * 4).store(own_totals[row].value, 4 * PARTIAL_SUMS * row)
            for address, own_sums in zip(partials, sums, strict=True):
                added = _add_up(address.load(vector(F32, height * PARTIAL_SUMS)), height)
                own_sums.store(own_sums.load(added.type, first * 4) + added, first * 4)

    def _sweep(
        self, rows: list[Value], records: list[Value], lane: Value, blocks: Value, tick: Tick
    ) -> list[list[Variable]]:
        """One vector of partial sums, from `lane` on, for each record and row."""
        format, totals = self.format, [[Variable(constant(self.floats, 0.0)) for _ in rows] for _ in records]
        stored, value_bytes = vector(I16 if format.value_bytes == 2 else I32, self.isa.lanes), format.value_bytes
        with loop(lane, blocks * format.block_values, format.block_values) as first:
            for offset in range(0, format.block_values, PARTIAL_SUMS):
                weights = [format.widen((row + first * value_bytes).load(stored, offset * value_bytes)) for row in rows]
                for record, own_totals in zip(records, totals, strict=True):
                    inputs = (record + first * 4).load(self.floats, 4 * offset)
                    for of_row, total in zip(weights, own_totals, strict=True):
                        total.value = fma(of_row, inputs, total.value)
            tick(len(rows) * len(records))
        return totals


def _add_up(partials: Value, rows: int) -> Value:
    """Halves each row's partial sums until one is left."""
    while (half := partials.lanes // rows // 2) > 0:
        lower = [lane for lane in range(partials.lanes) if not lane & half]
        partials = shuffle(partials, lower) + shuffle(partials, [lane + half for lane in lower])
    return partials
